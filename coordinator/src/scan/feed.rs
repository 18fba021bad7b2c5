//! `table_changes`: the change data feed, as one scan.
//!
//! A commit's changes are its change files, or if it has none, the rows of the files that it adds and
//! removes. What only the log knows of such a file (the version, the time, and whether its rows came or
//! went) is handed to the scan as partition values, so conditions on those skip files.

use super::Provider;
use crate::log::{Commit, Definition, FEED_COLUMNS, Snapshot, properties, version_at};
use crate::sql::{Planner, TableName, parse_column_list};
use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::{Column, DFSchema, ScalarValue};
use datafusion::datasource::{ViewTable, provider_as_source};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlanBuilder, TableSource, when};
use dredge_common::schema::{Field, Schema, Shape, Type};
use dredge_common::storage::{Location, decode_path};
use dredge_common::{Error, Kind, Result, deletion, fail};
use dredge_proto::{Add, DeletionVector, Format, Layout, Metadata, Remove, Version};
use roaring::RoaringTreemap;
use std::collections::HashMap;
use std::sync::Arc;

/// `insert` or `delete` for the rows of a data file; null for a change file, which says so itself.
const KIND_COLUMN: &str = "__dredge_change";

#[derive(Debug, Clone, Copy)]
enum End {
    Version(Version),
    /// In milliseconds.
    Time(i64),
}

/// The arguments of one call.
pub struct Feed {
    pub root: Location,
    from: End,
    to: Option<End>,
}

fn end(planner: &Planner, argument: Expr) -> Result<End> {
    let kind = match argument.get_type(&DFSchema::empty())? {
        kind if kind.is_integer() => DataType::Int64,
        kind if kind.is_string() || kind.is_temporal() => {
            DataType::Timestamp(TimeUnit::Microsecond, Some(planner.session.settings.time_zone().into()))
        }
        _ => fail!(Request, "table_changes runs between versions or timestamps"),
    };
    match planner.constant(argument, &kind).map_err(|error| Error::new(Kind::Request, error).within("table_changes"))? {
        ScalarValue::Int64(Some(version @ 0..)) => Ok(End::Version(version as Version)),
        ScalarValue::TimestampMicrosecond(Some(micros), _) => Ok(End::Time(micros.div_euclid(1000))),
        other => fail!(Request, "table_changes: {other} is neither a version nor a timestamp"),
    }
}

/// Whether files written for `old` can be read as `new`, with every column meaning what it meant.
fn is_readable_as(old: &Type, new: &Type, mapped: (bool, bool)) -> bool {
    match (old, new) {
        (Type::Struct(old), Type::Struct(new)) => old.iter().all(|old| {
            new.iter().any(|new| {
                old.name.eq_ignore_ascii_case(&new.name)
                    && old.physical_name(mapped.0).eq_ignore_ascii_case(new.physical_name(mapped.1))
                    && is_readable_as(&old.kind, &new.kind, mapped)
            })
        }),
        (Type::Array { .. }, Type::Array { .. }) | (Type::Map { .. }, Type::Map { .. }) => {
            old.parts().into_iter().zip(new.parts()).all(|((_, old), (_, new))| is_readable_as(old, new, mapped))
        }
        _ => old == new || *old == Type::Void || old.widens_to(new, false),
    }
}

impl Feed {
    pub fn new(planner: &Planner, arguments: Vec<Expr>, is_by_path: bool) -> Result<Self> {
        const USAGE: &str = "table_changes takes ('table', from[, to]), with versions or timestamps";
        let mut arguments = arguments.into_iter();
        let (Some(table), Some(from), to, None) =
            (arguments.next(), arguments.next(), arguments.next(), arguments.next())
        else {
            fail!(Request, "{USAGE}")
        };
        let ScalarValue::Utf8(Some(text)) = planner.constant(table, &DataType::Utf8)? else {
            fail!(Request, "{USAGE}")
        };
        let name = match parse_column_list(&text).as_deref() {
            _ if is_by_path => TableName::Address(text),
            Ok([parts]) if parts.len() == 2 && parts[0].eq_ignore_ascii_case("delta") => {
                TableName::Address(parts[1].clone())
            }
            Ok([parts]) => TableName::Named(parts.clone()),
            _ => fail!(Request, "'{text}' is not a table's name; give a path to table_changes_by_path"),
        };
        let (from, to) = (end(planner, from)?, to.map(|to| end(planner, to)).transpose()?);
        Ok(Self { root: planner.session.locate(&name)?, from, to })
    }

    /// The same for calls that give the same rows.
    pub fn key(&self, latest: &Snapshot) -> String {
        format!("changes {} {} {:?} {:?}", self.root, latest.version, self.from, self.to)
    }

    /// The first and the last version. Between two times, there may be none.
    fn versions(&self, latest: &Snapshot, earliest: Version) -> Result<(Version, Version)> {
        let first = match self.from {
            End::Version(version) => version,
            End::Time(time) => match version_at(latest, time - 1) {
                Err(error) if error.kind == Kind::Request && time <= latest.time => earliest,
                before => before? + 1,
            },
        };
        let last = match self.to {
            None => latest.version,
            Some(End::Version(version)) => version.min(latest.version),
            Some(End::Time(time)) => version_at(latest, time)?,
        };
        let is_ordered = match (self.from, self.to) {
            (End::Time(from), Some(End::Time(to))) => from <= to,
            _ => first <= last,
        };
        if first > latest.version {
            fail!(Request, "{} has no version {first}; the latest is {}", self.root, latest.version);
        } else if !is_ordered {
            fail!(Request, "table_changes: the start (version {first}) is after the end (version {last})");
        }
        Ok((first, last))
    }

    fn check(&self, version: Version, metadata: &Metadata, read: &Definition) -> Result<()> {
        let root = &self.root;
        if !properties::has_change_feed(metadata) {
            fail!(
                Request,
                "{root} did not record its changes at version {version}, as delta.enableChangeDataFeed was off"
            );
        }
        let then = Definition::new(root, read.protocol.clone(), metadata.clone(), [])?.shape;
        let whole = |shape: &Shape| Type::Struct(shape.schema.0.clone());
        if metadata.partition_columns != read.metadata.partition_columns
            || !is_readable_as(&whole(&then), &whole(&read.shape), (then.is_mapped(), read.shape.is_mapped()))
        {
            fail!(
                Request,
                "the changes to {root} at version {version} cannot be read, since columns were dropped, renamed, \
                 retyped or repartitioned later; start after that\n  then: {}\n  now:  {}",
                then.schema,
                read.shape.schema
            );
        }
        Ok(())
    }

    /// A file that a commit removes. Old writers left its size out.
    fn removed(&self, planner: &Planner, remove: &Remove, is_partitioned: bool) -> Result<Add> {
        if is_partitioned && remove.partition_values.is_none() {
            fail!(
                Unsupported,
                "the log of {} does not give the partition of the removed file {}",
                self.root,
                remove.path
            );
        }
        let stat = || planner.session.resources.stores.logged(&self.root, &remove.path)?.stat();
        Ok(Add {
            path: remove.path.clone(),
            partition_values: remove.partition_values.clone().unwrap_or_default(),
            size: remove.size.map_or_else(|| stat().map(|entry| entry.map_or(0, |entry| entry.size)), Ok)?,
            deletion_vector: remove.deletion_vector.clone(),
            ..Add::default()
        })
    }

    /// For a file that stays under another deletion vector: views of just the rows that went, and that came back.
    fn remasked(&self, planner: &Planner, add: &Add, remove: &Remove) -> Result<Vec<(Add, Option<&'static str>)>> {
        let hidden = |vector: &Option<Box<DeletionVector>>| match vector {
            Some(vector) => deletion::read(vector, &self.root, &planner.session.resources.stores),
            None => Ok(RoaringTreemap::new()),
        };
        let (before, after) = (hidden(&remove.deletion_vector)?, hidden(&add.deletion_vector)?);
        let logged = || Add { stats: remove.stats.clone(), ..Add::default() }.stored_rows();
        let Some(rows) = add.stored_rows().or_else(logged) else {
            fail!(Storage, "the log of {} is corrupt: {} has a deletion vector but no row count", self.root, add.path)
        };
        let view = |(shown, kind): (RoaringTreemap, &'static str)| {
            let mut others = RoaringTreemap::new();
            others.insert_range(0..rows);
            // The file's bounds may be tight around its live rows, and these are not all live.
            let stats = Some(format!("{{\"numRecords\":{rows}}}"));
            Ok((
                Add { deletion_vector: Some(deletion::inline(others - shown)?.into()), stats, ..add.clone() },
                Some(kind),
            ))
        };
        let changes = [(&after - &before, "delete"), (&before - &after, "insert")];
        changes.into_iter().filter(|(shown, _)| !shown.is_empty()).map(view).collect()
    }

    fn files(
        &self,
        planner: &Planner,
        commit: &Commit,
        is_partitioned: bool,
    ) -> Result<Vec<(Add, Option<&'static str>)>> {
        let change_files = commit.actions.iter().filter_map(|action| action.cdc.clone());
        let as_add = |cdc: dredge_proto::Cdc| {
            (Add { path: cdc.path, partition_values: cdc.partition_values, size: cdc.size, ..Add::default() }, None)
        };
        let mut files: Vec<_> = change_files.map(as_add).collect();
        // Spark's MERGE may rewrite files without changing a row, and then writes no change file.
        let metrics = &commit.info()["operationMetrics"];
        let is_idle =
            ["Inserted", "Updated", "Deleted"].iter().all(|did| metrics[format!("numTargetRows{did}")] == "0");
        if !files.is_empty() || (is_idle && commit.info()["operation"] == "MERGE") {
            return Ok(files);
        }
        let removes = || commit.removes().filter(|remove| remove.data_change);
        let mut gone: HashMap<String, &Remove> = removes().map(|remove| (decode_path(&remove.path), remove)).collect();
        for add in commit.adds().filter(|add| add.data_change) {
            match gone.remove(&decode_path(&add.path)) {
                Some(remove) => files.extend(self.remasked(planner, add, remove)?),
                None => files.push((Add::clone(add), Some("insert"))),
            }
        }
        for remove in removes().filter(|remove| gone.contains_key(&decode_path(&remove.path))) {
            files.push((self.removed(planner, remove, is_partitioned)?, Some("delete")));
        }
        Ok(files)
    }

    /// The files of the feed, in a table whose newest version that counts is `latest`.
    pub fn provider(&self, planner: &Planner, latest: &Arc<Snapshot>) -> Result<Provider> {
        let whole = matches!(self.from, End::Time(_)).then(|| latest.log.list_from(0)).transpose()?;
        let (first, last) = self.versions(latest, whole.and_then(|listing| listing.earliest()).unwrap_or(0))?;
        let at = |version: Version| match version == latest.version {
            true => Ok(latest.definition.clone()),
            false => Snapshot::required(&self.root, Some(version)).map(|snapshot| snapshot.definition.clone()),
        };
        let (start, listing) = (at(first)?, latest.log.list_from(first.saturating_sub(1))?);
        if let Some(version) = (first..=last).find(|version| !listing.commits.contains_key(version)) {
            fail!(Request, "the changes to {} at version {version} were cleaned up; start later", self.root);
        }
        // As in Spark, mapped columns are read as they were at the end, and others as they are now.
        let is_mapped = latest.definition.shape.is_mapped() || start.shape.is_mapped();
        let read = at(if is_mapped { last } else { latest.version })?;
        self.check(first, &start.metadata, &read)?;

        let file_time = |version: Version| listing.commits.get(&version).map_or(0, |entry| entry.modified);
        let mut time = first.checked_sub(1).map_or(0, file_time);
        let mut files = Vec::new();
        for commit in latest.log.commits(first..=last) {
            let commit = commit?;
            let mut changed = commit.actions.iter().filter_map(|action| action.meta_data.as_deref());
            changed.try_for_each(|metadata| self.check(commit.version, metadata, &read))?;
            time = commit.info()["inCommitTimestamp"].as_i64().unwrap_or(file_time(commit.version).max(time + 1));
            let shown = chrono::DateTime::from_timestamp_millis(time).map(|time| time.to_rfc3339());
            for (mut add, kind) in self.files(planner, &commit, !read.shape.partitioning.is_empty())? {
                let known = [
                    (KIND_COLUMN, kind.map(String::from)),
                    (FEED_COLUMNS[1], Some(commit.version.to_string())),
                    (FEED_COLUMNS[2], shown.clone()),
                ];
                let own = add.partition_values.iter().map(|(name, value)| (name.clone(), value.clone()));
                add.partition_values = own.chain(known.map(|(name, value)| (name.to_string(), value))).collect();
                files.push(Arc::new(add));
            }
        }
        let layout = layout(&read);
        let mut provider = Provider::new(planner, layout.clone(), Shape::new(&layout)?, Format::Parquet, files);
        provider.is_historic = true;
        Ok(provider)
    }

    /// The scan of [`Self::provider`], with the columns that users see.
    pub fn relation(scan: Arc<dyn TableSource>) -> Result<Arc<dyn TableSource>> {
        let column = |name: &str| Expr::Column(Column::new_unqualified(name));
        let kind = when(column(KIND_COLUMN).is_null(), column(FEED_COLUMNS[0])).otherwise(column(KIND_COLUMN))?;
        let schema = scan.schema();
        let names = schema.fields().iter().map(|field| field.name().as_str()).filter(|name| *name != KIND_COLUMN);
        let columns = names.map(|name| if name == FEED_COLUMNS[0] { kind.clone() } else { column(name) }.alias(name));
        let plan = LogicalPlanBuilder::scan("changes", scan, None)?.project(columns)?.build()?;
        Ok(provider_as_source(Arc::new(ViewTable::new(plan, None))))
    }
}

fn layout(table: &Definition) -> Layout {
    let [kind, version, time] = FEED_COLUMNS;
    let added = [(kind, Type::String), (version, Type::Long), (time, Type::Timestamp), (KIND_COLUMN, Type::String)];
    let fields = table.shape.schema.0.iter().cloned().chain(added.map(|(name, kind)| Field::new(name, kind)));
    let mut layout = Layout { schema: Schema(fields.collect()).to_json(), row_tracking: None, ..table.layout.clone() };
    layout.partition_columns.extend([version, time, KIND_COLUMN].map(String::from));
    layout
}
