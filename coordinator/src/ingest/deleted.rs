//! The keys that were deleted, and when, so that a late event cannot bring one back.
//!
//! A key may be the very value that someone asked to have erased. So the state, a Parquet file, holds only
//! the SHA-256 of the table's id and the key, and the deletion's sequence value.

use super::sequence::{LATEST, Sequence};
use super::{bind_file, plan_sql, state_writer};
use crate::job::{Planning, identity, state};
use crate::log::Snapshot;
use crate::sql::Planner;
use arrow::array::{AsArray, BooleanArray, RecordBatch};
use dredge_common::schema::{Field, Matching, Schema, Type, conform};
use dredge_common::{Error, Kind, Result};
use dredge_proto::Plan;
use std::collections::HashSet;
use std::sync::Arc;

/// The relation, if there are any.
pub const DELETED: &str = "__dredge_deleted";

pub struct Deleted<'a> {
    sequence: &'a Sequence<'a>,
    /// Of the state. Merges on other columns have other memories.
    name: String,
    salt: String,
    /// In an order that their spelling does not change.
    keys: Vec<(&'a [String], &'a Type)>,
    schema: Schema,
    pub are_any: bool,
}

fn digests(batch: &RecordBatch) -> impl Iterator<Item = &str> {
    batch.column(0).as_string_view().iter().flatten()
}

impl<'a> Deleted<'a> {
    pub fn none(sequence: &'a Sequence<'a>, table_id: &str) -> Result<Self> {
        let resolved = sequence.keys.iter().map(|key| Ok((sequence.shape.resolve(key)?, key.as_slice())));
        let mut keys = resolved.collect::<Result<Vec<_>>>()?;
        keys.sort_by(|((a, _), _), ((b, _), _)| a.cmp(b));
        let (by, field) = sequence.shape.resolve(sequence.by.as_deref().unwrap_or_default())?;
        let columns =
            serde_json::json!([keys.iter().map(|((path, _), _)| path).collect::<Vec<_>>(), by, sequence.keeps_history]);
        Ok(Self {
            sequence,
            name: format!("deleted-{}", identity::digest(&columns.to_string())),
            salt: identity::digest(table_id),
            keys: keys.into_iter().map(|((_, field), key)| (key, &field.kind)).collect(),
            schema: Schema(vec![
                Field::new("__dredge_digest", Type::String),
                Field::new("__dredge_at", field.kind.clone()),
            ]),
            are_any: false,
        })
    }

    pub fn read(planner: &Planner, sequence: &'a Sequence<'a>, table: &Snapshot) -> Result<Self> {
        let none = Self::none(sequence, &table.definition.metadata.id)?;
        let Some(file) = state::locate(table, &none.name) else { return Ok(none) };
        let entry = file.stat()?.ok_or_else(|| state::lost(table, &none.name))?;
        bind_file(planner, DELETED, &file, entry.size, &none.schema)?;
        Ok(Self { are_any: true, ..none })
    }

    /// The file may have been replaced while it was being read.
    pub fn explained(&self, table: &Snapshot, error: Error) -> Error {
        let is_gone =
            || state::locate(table, &self.name).is_some_and(|file| file.stat().is_ok_and(|entry| entry.is_none()));
        if error.kind == Kind::Missing && is_gone() { state::lost(table, &self.name) } else { error }
    }

    /// SQL for the digest of an event's key. It depends neither on the time zone nor on an integer's width.
    pub fn digest(&self, prefix: &str) -> String {
        let part = |(key, kind): &(&[String], &Type)| {
            let text = match (self.sequence.typed(prefix, key), kind) {
                (value, Type::Timestamp) => format!("CAST(CAST({value} AS DECIMAL(38,6)) AS STRING)"),
                (value, Type::Binary) => format!("hex({value})"),
                (value, _) => format!("CAST({value} AS STRING)"),
            };
            format!("coalesce(CAST(length({text}) AS STRING), '-'), ':', coalesce({text}, '')")
        };
        format!("sha2(concat('{}', {}), 256)", self.salt, self.keys.iter().map(part).collect::<Vec<_>>().join(", "))
    }

    /// Adds the deletions in [`LATEST`]. A history needs all those of a key, and current rows only the last.
    pub fn update(&self, planning: &Planning, plan: &mut Plan) -> Result<()> {
        let (planner, sequence) = (&planning.planner, self.sequence);
        plan.reads.txns.insert(state::app_id(&self.name));
        let Some(by) = sequence.by.as_ref().filter(|_| sequence.delete_when.is_some()) else { return Ok(()) };
        let (digest, at) = (self.digest(""), sequence.typed("", by));
        let mut news = format!(
            "SELECT {digest} AS __dredge_digest, {at} AS __dredge_at FROM {LATEST} WHERE __dredge_delete AND {at} IS NOT NULL"
        );
        if self.are_any {
            let covers = if sequence.keeps_history { "=" } else { ">=" };
            news = format!(
                "SELECT n.* FROM ({news}) n LEFT JOIN {DELETED} d \
                 ON n.__dredge_digest = d.__dredge_digest AND d.__dredge_at {covers} n.__dredge_at WHERE d.__dredge_digest IS NULL"
            );
        }
        let fields: Vec<_> = self.schema.0.iter().map(|field| field.to_arrow(planner.naming())).collect();
        let schema = Arc::new(arrow::datatypes::Schema::new(fields));
        let conformed = |batch: Result<RecordBatch>| -> Result<RecordBatch> {
            let batch = batch?;
            let columns = batch.columns().iter().zip(schema.fields());
            let columns = columns.map(|(array, field)| conform(array, field.data_type(), Matching::Position));
            Ok(RecordBatch::try_new(schema.clone(), columns.collect::<Result<_>>()?)?)
        };
        let rows = |query: &str| planner.engine.batches(planner.engine.physical(&plan_sql(planner, query)?)?);
        let news = rows(&news)?.map(conformed).collect::<Result<Vec<_>>>()?;
        if news.iter().all(|batch| batch.num_rows() == 0) {
            return Ok(());
        }
        let mut writer = state_writer(schema.clone(), &[])?;
        if self.are_any {
            let outdated: HashSet<&str> = news.iter().filter(|_| !sequence.keeps_history).flat_map(digests).collect();
            for batch in rows(&format!("SELECT * FROM {DELETED}"))?.map(conformed) {
                let batch = batch?;
                let stays: BooleanArray = digests(&batch).map(|digest| Some(!outdated.contains(digest))).collect();
                writer.write(&arrow::compute::filter_record_batch(&batch, &stays)?)?;
            }
        }
        news.iter().try_for_each(|batch| writer.write(batch))?;
        state::write_bytes(planning, plan, &self.name, writer.into_inner()?.into())
    }
}
