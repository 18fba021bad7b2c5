//! `DESCRIBE` and `SHOW`, with Spark's columns.

use crate::Session;
use crate::describe::table as rows;
use crate::log::{Definition, Log, Snapshot};
use crate::sql::{self, Planner, Query, Source, Statement, TableName};
use arrow::array::RecordBatch;
use dredge_common::schema::{Field, Schema, Type};
use dredge_common::storage::Location;
use dredge_common::{Error, Kind, Result};
use dredge_proto::{Inputs, Slice};
use dredge_worker::side_by_side;
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};

const DESCRIPTION: &str = "col_name STRING, data_type STRING, comment STRING";

/// Types in lower case, and names as they are.
fn spelled(kind: &Type) -> String {
    match kind {
        Type::Struct(fields) => {
            let fields: Vec<String> =
                fields.iter().map(|field| format!("{}:{}", field.name, spelled(&field.kind))).collect();
            format!("struct<{}>", fields.join(","))
        }
        Type::Array { element, .. } => format!("array<{}>", spelled(element)),
        Type::Map { key, value, .. } => format!("map<{},{}>", spelled(key), spelled(value)),
        plain => plain.to_string().to_lowercase(),
    }
}

fn column_row(field: &Field) -> Value {
    json!({"col_name": field.name, "data_type": spelled(&field.kind), "comment": field.note("comment")})
}

fn text_row(name: &str, text: &str) -> Value {
    json!({"col_name": name, "data_type": text, "comment": ""})
}

pub fn describe_query(session: &Session, source: &Source, query: &Query) -> Result<RecordBatch> {
    let planner = Planner::new(session, source, Inputs::default(), Slice::WHOLE)?;
    let logical = planner.plan(query)?;
    let mut schema = Schema::from_arrow(planner.engine.physical(&logical)?.schema().fields())?;
    schema.0.iter_mut().zip(planner.names(query, &logical)).for_each(|(field, name)| field.name = name);
    rows(DESCRIPTION, &schema.0.iter().map(column_row).collect::<Vec<_>>())
}

pub fn describe_relation(session: &Session, name: &str) -> Result<RecordBatch> {
    let source = Source::single(&format!("SELECT * FROM {name}"))?;
    let Statement::Query(query) = sql::parse(&source)? else { return Err(Error::internal("a query is none")) };
    describe_query(session, &source, &query)
}

pub fn describe(
    session: &Session,
    table: &TableName,
    column: Option<&[String]>,
    is_extended: bool,
) -> Result<RecordBatch> {
    if let Some(view) = session.view_name(table).filter(|_| column.is_none()) {
        return describe_relation(session, &sql::quote(&view));
    }
    let root = session.locate(table)?;
    let definition = Snapshot::required(&root, None)?.definition.clone();
    let shape = &definition.shape;
    if let Some(names) = column {
        let field = shape.resolve(names)?.1;
        let comment = field.note("comment").unwrap_or("NULL");
        // Spark shows a text's length only here.
        let kind = field.note(crate::write::BOUNDED_TEXT).map_or_else(|| spelled(&field.kind), String::from);
        let facts = [("col_name", names.join(".")), ("data_type", kind), ("comment", comment.into())];
        let facts = facts.map(|(name, value)| json!({"info_name": name, "info_value": value}));
        return rows("info_name STRING, info_value STRING", &facts);
    }
    let mut lines: Vec<Value> = shape.schema.0.iter().map(column_row).collect();
    if !shape.partitioning.is_empty() {
        lines.push(text_row("# Partition Information", ""));
        lines.push(json!({"col_name": "# col_name", "data_type": "data_type", "comment": "comment"}));
        lines.extend(shape.partitioning.iter().map(|position| column_row(&shape.schema.0[*position])));
    }
    if is_extended {
        let properties: Vec<String> =
            shown_properties(&definition).iter().map(|(name, value)| format!("{name}={value}")).collect();
        lines.extend([text_row("", ""), text_row("# Detailed Table Information", "")]);
        lines.push(text_row("Table", &table.default_alias()));
        lines.extend(definition.metadata.description.as_ref().map(|comment| text_row("Comment", comment)));
        lines.extend([text_row("Location", &root.to_string()), text_row("Provider", "delta")]);
        lines.push(text_row("Table Properties", &format!("[{}]", properties.join(","))));
    }
    rows(DESCRIPTION, &lines)
}

pub fn columns(root: &Location) -> Result<RecordBatch> {
    let snapshot = Snapshot::required(root, None)?;
    let names = snapshot.definition.shape.schema.0.iter().map(|field| json!({"col_name": field.name}));
    rows("col_name STRING", &names.collect::<Vec<_>>())
}

/// The table's own, and those by which Spark shows its protocol and clustering.
fn shown_properties(table: &Definition) -> BTreeMap<String, String> {
    let (protocol, own) = (&table.protocol, table.metadata.configuration.iter());
    let mut shown: BTreeMap<String, String> =
        own.map(|(name, value)| (name.clone(), value.clone().unwrap_or_default())).collect();
    shown.insert("delta.minReaderVersion".into(), protocol.min_reader_version.to_string());
    shown.insert("delta.minWriterVersion".into(), protocol.min_writer_version.to_string());
    let features = protocol.writer_features.iter().chain(&protocol.reader_features).flatten();
    shown.extend(features.map(|name| (format!("delta.feature.{name}"), "supported".into())));
    if table.supports("clustering") {
        let columns: Vec<_> = table.clustering.iter().map(|path| table.shape.logical_path(path)).collect();
        shown.insert("clusteringColumns".into(), json!(columns).to_string());
    }
    shown
}

pub fn properties(root: &Location, name: Option<&str>) -> Result<RecordBatch> {
    let mut shown = shown_properties(&Snapshot::required(root, None)?.definition);
    if let Some(name) = name {
        let value = shown.remove(name).unwrap_or_else(|| format!("Table {root} does not have property: {name}"));
        shown = [(name.to_string(), value)].into();
    }
    let pairs = shown.iter().map(|(key, value)| json!({"key": key, "value": value}));
    rows("key STRING, value STRING", &pairs.collect::<Vec<_>>())
}

/// In a pattern, `*` stands for any text and `|` separates alternatives.
fn matcher(pattern: Option<&str>) -> Result<regex::Regex> {
    let choice = |choice: &str| choice.trim().split('*').map(regex::escape).collect::<Vec<_>>().join(".*");
    let choices: Vec<String> = pattern.unwrap_or("*").split('|').map(choice).collect();
    regex::Regex::new(&format!("(?is)^({})$", choices.join("|"))).map_err(|error| Error::new(Kind::Request, error))
}

pub fn tables(session: &Session, database: &[String], pattern: Option<&str>) -> Result<RecordBatch> {
    let (wanted, stores) = (matcher(pattern)?, &session.resources.stores);
    let warehouse = stores.locate(&session.options.warehouse)?;
    let spelled = database.join("/");
    let mut folder = warehouse.clone();
    if database.iter().any(|part| part.is_empty() || part.contains('/') || part.starts_with('.')) {
        dredge_common::fail!(Request, "`{}` is not a database's name", database.join("."));
    } else if !database.is_empty() {
        let as_given = warehouse.join(&spelled);
        folder = if as_given.folders()?.is_empty() { warehouse.join(&spelled.to_lowercase()) } else { as_given };
    }
    let candidates = folder.folders()?.into_iter().filter(|name| !name.starts_with('.') && wanted.is_match(name));
    let control = &session.resources.control;
    let found = side_by_side(candidates, if folder.is_remote() { 32 } else { 1 }, |name| {
        control.check()?;
        Ok(Log::new(&folder.join(&name)).exists()?.then_some(name))
    })?;
    let prefix: String = database.iter().map(|part| format!("{}.", part.to_lowercase())).collect();
    let named = session.options.tables.keys().filter_map(|name| name.strip_prefix(&prefix));
    let named = named.filter(|name| !name.contains('.') && wanted.is_match(name)).map(String::from);
    let names: BTreeSet<String> = found.into_iter().flatten().chain(named).collect();
    let views: BTreeSet<&String> = session.views.keys().filter(|name| wanted.is_match(name)).collect();
    let namespace = if database.is_empty() { "default".into() } else { database.join(".").to_lowercase() };
    let lines = names.iter().map(|name| json!({"namespace": namespace, "tableName": name, "isTemporary": false}));
    let views = views.iter().map(|name| json!({"namespace": "", "tableName": name, "isTemporary": true}));
    rows("namespace STRING, tableName STRING, isTemporary BOOLEAN", &lines.chain(views).collect::<Vec<_>>())
}
