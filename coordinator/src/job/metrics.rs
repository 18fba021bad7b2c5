//! The metrics that a job's commit records.

use super::JobResult;
use dredge_proto::{Add, Counts, JobKind, Outcome, Plan};
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

pub fn live_rows<'a>(files: impl IntoIterator<Item = &'a Add>) -> u64 {
    files.into_iter().filter_map(Add::live_rows).sum()
}

fn size_spread(files: &[Add]) -> [(&'static str, u64); 5] {
    const NAMES: [&str; 5] = ["minFileSize", "p25FileSize", "p50FileSize", "p75FileSize", "maxFileSize"];
    let mut sizes: Vec<u64> = files.iter().map(|add| add.size).collect();
    sizes.sort_unstable();
    let quantile = |quarters: usize| sizes.get(sizes.len() * quarters / 4).or(sizes.last()).copied().unwrap_or(0);
    std::array::from_fn(|quarters| (NAMES[quarters], quantile(quarters)))
}

fn merged_rows(counts: &Counts) -> [(&'static str, u64); 9] {
    [
        ("numSourceRows", counts.source_rows),
        ("materializeSourceTimeMs", counts.source_ms),
        ("numTargetRowsInserted", counts.inserted),
        ("numTargetRowsUpdated", counts.updated),
        ("numTargetRowsMatchedUpdated", counts.updated - counts.updated_unmatched),
        ("numTargetRowsNotMatchedBySourceUpdated", counts.updated_unmatched),
        ("numTargetRowsDeleted", counts.deleted),
        ("numTargetRowsMatchedDeleted", counts.deleted - counts.deleted_unmatched),
        ("numTargetRowsNotMatchedBySourceDeleted", counts.deleted_unmatched),
    ]
}

/// `operationMetrics`, under Delta Spark's names.
pub fn metrics(plan: &Plan, result: &JobResult, work: &Outcome, removed: &[Arc<Add>]) -> BTreeMap<String, String> {
    let counts = &plan.counts;
    let masked_paths: HashSet<&str> = work.masked.iter().map(|add| add.path.as_str()).collect();
    let (masked, replaced): (Vec<_>, Vec<_>) = removed.iter().partition(|add| masked_paths.contains(add.path.as_str()));
    let vectors = |files: &[&Arc<Add>]| files.iter().filter(|add| add.deletion_vector.is_some()).count() as u64;
    let (files_added, bytes_added) = (work.added.len() as u64, work.added.iter().map(|add| add.size).sum());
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
            [&additions[..], &removals, &size_spread(&work.added), &[("numDeletionVectorsRemoved", vectors_removed)]]
                .concat()
        }
        JobKind::Merge => [
            ("numOutputRows", output_rows),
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
        .chain(merged_rows(counts))
        .chain(times)
        .collect(),
    };
    metrics.into_iter().map(|(name, value)| (name.into(), value.to_string())).collect()
}
