//! The row that a job prints, and the metrics that its commit records.

use arrow::array::{ArrayRef, BooleanArray, Float64Array, Int64Array, RecordBatch, StringArray};
use dredge_common::Result;
use dredge_proto::{Add, JobKind, Outcome, Plan, Version};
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

pub fn live_rows<'a>(files: impl IntoIterator<Item = &'a Add>) -> u64 {
    files.into_iter().filter_map(Add::live_rows).sum()
}

/// `operationMetrics`, under Delta Spark's names.
pub fn metrics(plan: &Plan, result: &JobResult, work: &Outcome, removed: &[Arc<Add>]) -> BTreeMap<String, String> {
    let counts = &plan.counts;
    let mut sizes: Vec<u64> = work.added.iter().map(|add| add.size).collect();
    sizes.sort_unstable();
    let quantile = |quarters: usize| {
        sizes.get((sizes.len() * quarters / 4).min(sizes.len().saturating_sub(1))).copied().unwrap_or(0)
    };
    let is_masked = |add: &&Arc<Add>| work.masked.iter().any(|masked| masked.path == add.path);
    let (masked, replaced): (Vec<_>, Vec<_>) = removed.iter().partition(is_masked);
    let vectors = |files: &[&Arc<Add>]| files.iter().filter(|add| add.deletion_vector.is_some()).count() as u64;
    let (files_added, bytes_added) = (sizes.len() as u64, sizes.iter().sum());
    let (files_removed, bytes_removed) = (replaced.len() as u64, replaced.iter().map(|add| add.size).sum());
    let (vectors_added, vectors_updated, vectors_removed) =
        (masked.len() as u64, vectors(&masked), vectors(&masked) + vectors(&replaced));
    let output_rows = live_rows(&work.added);
    let copied = output_rows.saturating_sub(result.num_inserted_rows + result.num_updated_rows);
    let change_files = work.change_files.len() as u64;
    let elapsed = (result.seconds * 1000.0) as u64;
    let times = [
        ("executionTimeMs", elapsed),
        ("scanTimeMs", counts.planning_ms),
        ("rewriteTimeMs", elapsed.saturating_sub(counts.planning_ms)),
    ];
    let removals = [("numRemovedFiles", files_removed), ("numRemovedBytes", bytes_removed)];
    let additions = [("numAddedFiles", files_added), ("numAddedBytes", bytes_added)];
    let row_changes = [
        ("numCopiedRows", copied),
        ("numAddedChangeFiles", change_files),
        ("numDeletionVectorsAdded", vectors_added),
        ("numDeletionVectorsRemoved", vectors_removed),
        ("numDeletionVectorsUpdated", vectors_updated),
    ];
    let written = [("numFiles", files_added), ("numOutputBytes", bytes_added), ("numOutputRows", output_rows)];
    let deleted = [("numDeletedRows", result.num_deleted_rows)];
    let metrics = match plan.operation.kind {
        JobKind::Write if plan.operation.parameters.contains_key("predicate") => {
            [&written[..], &removals, &deleted, &row_changes[..2]].concat()
        }
        JobKind::Write if removed.is_empty() => written.to_vec(),
        JobKind::Write => [&written[..], &removals].concat(),
        JobKind::Lifecycle => plan.operation.metrics.iter().map(|(name, value)| (name.as_str(), *value)).collect(),
        JobKind::Delete => [&additions[..], &removals, &deleted, &row_changes, &times].concat(),
        JobKind::Update => {
            [&additions[..], &removals, &[("numUpdatedRows", counts.updated)], &row_changes, &times].concat()
        }
        JobKind::Optimize => {
            let spread = ["minFileSize", "p25FileSize", "p50FileSize", "p75FileSize", "maxFileSize"]
                .into_iter()
                .zip((0..5).map(quantile));
            additions
                .into_iter()
                .chain(removals)
                .chain(spread)
                .chain([("numDeletionVectorsRemoved", vectors_removed)])
                .collect()
        }
        JobKind::Merge => [
            ("numSourceRows", counts.source_rows),
            ("materializeSourceTimeMs", counts.source_ms),
            ("numOutputRows", output_rows),
            ("numTargetRowsInserted", counts.inserted),
            ("numTargetRowsUpdated", counts.updated),
            ("numTargetRowsMatchedUpdated", counts.updated - counts.updated_unmatched),
            ("numTargetRowsNotMatchedBySourceUpdated", counts.updated_unmatched),
            ("numTargetRowsDeleted", counts.deleted),
            ("numTargetRowsMatchedDeleted", counts.deleted - counts.deleted_unmatched),
            ("numTargetRowsNotMatchedBySourceDeleted", counts.deleted_unmatched),
            ("numTargetRowsCopied", copied),
            ("numTargetFilesAdded", files_added),
            ("numTargetBytesAdded", bytes_added),
            ("numTargetFilesRemoved", files_removed),
            ("numTargetBytesRemoved", bytes_removed),
            ("numTargetChangeFilesAdded", change_files),
            ("numTargetDeletionVectorsAdded", vectors_added),
            ("numTargetDeletionVectorsRemoved", vectors_removed),
            ("numTargetDeletionVectorsUpdated", vectors_updated),
        ]
        .into_iter()
        .chain(times)
        .collect(),
    };
    metrics.into_iter().map(|(name, value)| (name.into(), value.to_string())).collect()
}
