//! What `--dry-run` prints: a plan's cost, judged from the log and from footers.

use super::JobResult;
use dredge_common::Result;
use dredge_proto::{Plan, Task};
use dredge_worker::{Resources, side_by_side};
use std::sync::Arc;

pub fn estimate(resources: &Arc<Resources>, plan: &Plan, job_id: &str) -> Result<JobResult> {
    let mut result =
        JobResult { dry_run: true, files_removed: plan.dropped.len() as u64, ..JobResult::planned(plan, job_id) };
    result.files_added = plan.added.len() as u64;
    let costs = side_by_side(&plan.tasks, 8, |task| dredge_worker::cost::of(resources, &plan.output, task))?;
    for (task, cost) in plan.tasks.iter().zip(costs) {
        result.files_removed += task.replaces().len() as u64;
        result.files_added += cost.files;
        result.bytes_read += cost.read;
        result.bytes_copied += cost.copied;
        result.bytes_written += cost.copied + cost.encoded;
    }
    if plan.tasks.iter().any(|task| matches!(task, Task::Query { .. })) {
        result.bytes_read += plan.counts.query.bytes;
    }
    Ok(result)
}
