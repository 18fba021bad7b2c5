//! CONVERT TO DELTA: a first commit that names the Parquet files already in a folder.

use super::Convert;
use super::files::{Folders, io_threads};
use super::revision::Revision;
use crate::job::{Job, Planning, now};
use arrow::array::{ArrayRef, StringArray};
use arrow::datatypes::{DataType, TimeUnit};
use dredge_common::schema::{Field, Matching, Naming, Schema, Shape, Type, conform, find};
use dredge_common::storage::{Entry, Location, encode_path};
use dredge_common::{Error, Kind, Result, fail, partition};
use dredge_proto::{Add, JobKind, Metadata, NullableMap, Operation, Plan, Protocol};
use dredge_worker::read::{DataFile, Prefetch, Table, footer};
use dredge_worker::side_by_side;
use serde_json::json;
use std::sync::Arc;

/// So many files' schemas are held at once.
const FOOTERS: usize = 1024;

fn data_files(root: &Location) -> Result<Vec<Entry>> {
    if root.stat()?.is_some() {
        fail!(Request, "{root} is a file; CONVERT TO DELTA takes the folder that holds the files");
    }
    let mut files = root.list("")?;
    if let Some(folder) = Folders::tables(&files).0.first() {
        fail!(Request, "{root} holds the Delta table {folder}, whose files include removed rows; move that out first");
    } else if files.iter().any(|file| file.name.starts_with("_spark_metadata/")) {
        fail!(Unsupported, "{root} is the sink of a Spark stream, and only its _spark_metadata says which files count");
    }
    let is_hidden = |name: &str| name.starts_with('.') || (name.starts_with('_') && !name.contains('='));
    files.retain(|file| file.size > 0 && !file.name.split('/').any(is_hidden));
    if files.is_empty() {
        fail!(Request, "there are no Parquet files in {root}");
    }
    Ok(files)
}

/// Whether Spark cannot read values that are stored so.
fn is_foreign(kind: &DataType) -> bool {
    match kind {
        DataType::Struct(fields) => fields.iter().any(|field| is_foreign(field.data_type())),
        DataType::List(part) | DataType::Map(part, _) => is_foreign(part.data_type()),
        other => matches!(other, DataType::Timestamp(TimeUnit::Nanosecond, _) | DataType::Float16),
    }
}

fn file_schema(file: &Location, size: u64) -> Result<Schema> {
    let (metadata, _) = footer(file, size, Prefetch::Footer)?;
    let fields = metadata.schema().fields();
    if let Some(field) = fields.iter().find(|field| is_foreign(field.data_type())) {
        fail!(
            Request,
            "the column `{}` of {file} is stored as {}, which a Delta table cannot hold; copy the rows with CREATE \
             TABLE … AS SELECT instead",
            field.name(),
            field.data_type()
        );
    }
    Schema::from_arrow(fields).map_err(|error| error.within(file))
}

/// Adds the fields that are new. Types must agree, since readers take every file to have the table's.
fn merge(known: &mut Type, other: &Type) -> Result<(), String> {
    match (&mut *known, other) {
        (Type::Struct(known), Type::Struct(fields)) => {
            for (place, field) in fields.iter().enumerate() {
                match find(known, &field.name) {
                    _ if find(fields, &field.name) != Some(place) => {
                        return Err(format!("`{}` comes twice", field.name));
                    }
                    Some(position) => merge(&mut known[position].kind, &field.kind)
                        .map_err(|cause| format!("`{}`: {cause}", field.name))?,
                    None => known.push(field.clone()),
                }
            }
            Ok(())
        }
        (Type::Array { element: known, .. }, Type::Array { element, .. }) => merge(known, element),
        (Type::Map { key: known_key, value: known_value, .. }, Type::Map { key, value, .. }) => {
            merge(known_key, key).and_then(|()| merge(known_value, value))
        }
        (known, _) if known == other => Ok(()),
        (known, _) => Err(format!("it is {other} here, but {known} in the files before")),
    }
}

impl Convert {
    fn schema(&self, planning: &Planning, files: &[Entry]) -> Result<Schema> {
        let (root, resources) = (planning.root, &planning.session.resources);
        let mut all = Type::Struct(Vec::new());
        for files in files.chunks(FOOTERS) {
            resources.control.check()?;
            let read = |file: &Entry| file_schema(&resources.stores.logged(root, &encode_path(&file.name))?, file.size);
            for (file, schema) in files.iter().zip(side_by_side(files, io_threads(resources, root), read)?) {
                merge(&mut all, &Type::Struct(schema.0)).map_err(|cause| {
                    Error::new(Kind::Request, format!("the columns of {} do not fit: {cause}", root.join(&file.name)))
                })?;
            }
        }
        let Type::Struct(mut fields) = all else { return Err(Error::internal("a schema is no struct")) };
        for (place, column) in self.partition_by.iter().enumerate() {
            if column.kind.is_nested() || find(&self.partition_by, &column.name) != Some(place) {
                fail!(
                    Request,
                    "cannot partition by `{}`: it is named twice, or its type is not a plain one",
                    column.name
                );
            }
            let field = Field::new(&column.name, column.kind.clone());
            match find(&fields, &column.name) {
                Some(position) => fields[position] = field,
                None => fields.push(field),
            }
        }
        let schema = Schema(fields);
        schema.check_names(false).map_err(|error| error.within("this takes CREATE TABLE … AS SELECT"))?;
        Ok(schema)
    }

    /// From the names of a file's folders. A time without a zone is in the session's.
    fn partition_values(&self, name: &str, shape: &Shape, naming: Naming) -> Result<NullableMap> {
        let found = crate::scan::partition_values(name);
        let is_match = |((name, _), field): (&(String, _), &Field)| name.to_lowercase() == field.name.to_lowercase();
        if found.len() != self.partition_by.len() || !found.iter().zip(&self.partition_by).all(is_match) {
            let names: Vec<&str> = found.iter().map(|(name, _)| name.as_str()).collect();
            fail!(
                Request,
                "the file {name} is partitioned by ({}), but PARTITIONED BY gives {}; it must name each of those \
                 columns, in order and with its type",
                names.join(", "),
                Schema(self.partition_by.clone())
            );
        }
        let value = |((_, text), position): (&(String, Option<String>), &usize)| {
            let column = &shape.columns[*position];
            let text = text.as_deref().filter(|text| !text.is_empty());
            let texts: ArrayRef = Arc::new(StringArray::from(vec![text]));
            let typed = conform(&texts, &column.field.kind.to_arrow(naming), Matching::Position)
                .map_err(|error| error.within(format!("the partition column `{}` of {name}", column.field.name)))?;
            Ok((column.field.name.clone(), partition::format(&typed, 0, column)?))
        };
        found.iter().zip(&shape.partitioning).map(value).collect()
    }
}

impl Job for Convert {
    fn name(&self) -> &'static str {
        "CONVERT"
    }

    fn takes_txn(&self) -> bool {
        false
    }

    fn plan(&self, planning: &mut Planning) -> Result<Plan> {
        let (root, session) = (planning.root, planning.session);
        let mut plan = Plan { operation: Operation::new(JobKind::Lifecycle, self.name(), []), ..Plan::default() };
        if let Some(snapshot) = &planning.snapshot {
            return Ok(Plan { output: snapshot.definition.output(&session.settings, planning.stem)?, ..plan });
        }
        let files = data_files(root)?;
        let partition_columns: Vec<String> = self.partition_by.iter().map(|field| field.name.clone()).collect();
        let parameters = [
            ("numFiles", files.len().to_string()),
            ("partitionedBy", json!(partition_columns).to_string()),
            ("collectStats", self.collects_stats.to_string()),
            ("sourceFormat", "parquet".into()),
        ];
        plan.operation = Operation::new(JobKind::Lifecycle, self.name(), parameters);
        plan.operation.metrics = vec![("numConvertedFiles".into(), files.len() as u64)];
        let metadata = Metadata {
            id: uuid::Uuid::new_v4().to_string(),
            schema_string: self.schema(planning, &files)?.to_json(),
            partition_columns,
            created_time: Some(now()),
            ..Metadata::default()
        };
        let protocol = Protocol { min_reader_version: 1, min_writer_version: 2, ..Protocol::default() };
        let definition = Revision { metadata, clustering: Vec::new(), protocol }.record(planning, &mut plan)?;

        let (table, naming) = (Table::new(&session.resources, &definition.layout)?, planning.planner.naming());
        let stats_columns = &plan.output.stats_columns;
        plan.added = side_by_side(&files, table.io_threads(), |file| {
            let mut add = Arc::new(Add {
                path: encode_path(&file.name),
                partition_values: self.partition_values(&file.name, &table.shape, naming)?,
                size: file.size,
                modification_time: file.modified,
                data_change: true,
                ..Add::default()
            });
            if self.collects_stats {
                let stats = DataFile::open(&table, &add, Prefetch::Footer)?.footer_stats(stats_columns);
                Arc::make_mut(&mut add).stats = Some(stats);
            }
            Ok(add)
        })?;
        plan.counts.bytes_read = table.take_bytes_read();
        Ok(plan)
    }
}
