//! The row that a job prints.

use arrow::array::{ArrayRef, BooleanArray, Float64Array, Int64Array, RecordBatch, StringArray};
use dredge_common::Result;
use dredge_proto::{Plan, Version};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;

/// A note whose key starts with this is also a column of the row.
pub const COLUMN_NOTE: &str = "column.";

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobResult {
    pub operation: String,
    pub table: String,
    pub job_id: String,
    /// `None` if the table's contents did not change.
    pub version: Option<Version>,
    pub num_inserted_rows: u64,
    pub num_updated_rows: u64,
    pub num_deleted_rows: u64,
    pub files_added: u64,
    pub files_removed: u64,
    pub files_read: u64,
    pub files_skipped: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub bytes_copied: u64,
    pub bytes_skipped: u64,
    pub tasks: u64,
    pub tasks_reused: u64,
    pub seconds: f64,
    /// Nothing was written, and the files added and the bytes are estimates.
    pub dry_run: bool,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub notes: BTreeMap<String, String>,
}

impl JobResult {
    /// What is known before any task runs.
    pub fn planned(plan: &Plan, job_id: &str) -> Self {
        let coverage = plan.counts.target + plan.counts.query;
        Self {
            operation: plan.operation.name.clone(),
            table: plan.output.layout.root.clone(),
            job_id: job_id.into(),
            num_inserted_rows: plan.counts.inserted,
            num_updated_rows: plan.counts.updated,
            num_deleted_rows: plan.counts.deleted,
            files_read: coverage.files,
            files_skipped: coverage.files_skipped,
            bytes_read: plan.counts.bytes_read,
            bytes_skipped: coverage.bytes_skipped,
            tasks: plan.tasks.len() as u64,
            notes: plan.notes.clone(),
            ..Self::default()
        }
    }

    /// The columns that only this kind of job has.
    pub fn own_columns(&self) -> impl Iterator<Item = (&str, &str)> {
        self.notes.iter().filter_map(|(key, value)| Some((key.strip_prefix(COLUMN_NOTE)?, value.as_str())))
    }

    pub fn num_affected_rows(&self) -> u64 {
        self.num_inserted_rows + self.num_updated_rows + self.num_deleted_rows
    }

    pub fn to_batch(&self) -> Result<RecordBatch> {
        let text = |text: &str| Arc::new(StringArray::from(vec![text])) as ArrayRef;
        let optional =
            |count: Option<u64>| Arc::new(Int64Array::from(vec![count.map(|count| count as i64)])) as ArrayRef;
        let count = |count: u64| optional(Some(count));
        let own = self.own_columns().map(|(name, value)| (name, value.parse().map_or_else(|_| text(value), count)));
        let notes = crate::pipeline::result_columns(self).into_iter();
        let own = own.chain(notes.map(|(name, note)| (name, Arc::new(StringArray::from(vec![note])) as ArrayRef)));
        Ok(RecordBatch::try_from_iter(
            [
                ("operation", text(&self.operation)),
                ("table", text(&self.table)),
                ("job_id", text(&self.job_id)),
                ("version", optional(self.version)),
                ("num_affected_rows", count(self.num_affected_rows())),
                ("num_inserted_rows", count(self.num_inserted_rows)),
                ("num_updated_rows", count(self.num_updated_rows)),
                ("num_deleted_rows", count(self.num_deleted_rows)),
                ("files_added", count(self.files_added)),
                ("files_removed", count(self.files_removed)),
                ("files_read", count(self.files_read)),
                ("files_skipped", count(self.files_skipped)),
                ("bytes_read", count(self.bytes_read)),
                ("bytes_written", count(self.bytes_written)),
                ("bytes_copied", count(self.bytes_copied)),
                ("bytes_rewritten", count(self.bytes_written.saturating_sub(self.bytes_copied))),
                ("bytes_skipped", count(self.bytes_skipped)),
                ("tasks", count(self.tasks)),
                ("tasks_reused", count(self.tasks_reused)),
                ("seconds", Arc::new(Float64Array::from(vec![(self.seconds * 1000.0).round() / 1000.0]))),
                ("dry_run", Arc::new(BooleanArray::from(vec![self.dry_run]))),
            ]
            .into_iter()
            .chain(own),
        )?)
    }
}
