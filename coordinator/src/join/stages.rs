//! Readies a finished plan for Ballista, which starts a stage below each repartition and coalesce, and
//! makes a task of each partition of a stage.

use super::estimate::estimated_bytes;
use super::{Joins, Plan};
use datafusion::common::Result as PlanResult;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_expr::LexOrdering;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::joins::{CrossJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::windows::BoundedWindowAggExec;
use datafusion::physical_plan::{ExecutionPlanProperties, replace_children_if_necessary};
use dredge_common::Result;
use dredge_worker::node::DredgeExec;
use dredge_worker::node::join::{JoinExec, LEFT, Limits, RIGHT};
use std::sync::Arc;

/// The scheduler holds a record of each bucket of each task, so their number is bounded.
const MOST_BUCKETS: u64 = 2048;
/// A task scans files of this many times the size that it should read from a shuffle.
const SCAN_FACTOR: u64 = 8;
/// Every task hashes a broadcast side anew, so it scans at least this many times as much.
const PROBE_FACTOR: u64 = 64;

/// Whether it is a join whose every task takes all of its left side.
fn copies_left(plan: &Plan) -> bool {
    plan.is::<CrossJoinExec>()
        || plan.is::<NestedLoopJoinExec>()
        || plan.downcast_ref().is_some_and(JoinExec::is_broadcast)
}

/// Cuts scans into tasks of about `bytes`. With one task a slot, a large scan would keep other jobs
/// waiting, and leave nothing for a worker that joins.
fn in_shares(plan: Plan, bytes: u64) -> PlanResult<Plan> {
    if let Some(scan) = plan.downcast_ref::<DredgeExec>().map(|node| node.in_shares(bytes)).transpose()?.flatten() {
        return Ok(scan);
    }
    let share = |side: usize| match side {
        RIGHT if copies_left(&plan) => bytes.max(estimated_bytes(plan.children()[LEFT]).saturating_mul(PROBE_FACTOR)),
        // These tasks end early anyway.
        _ if plan.is::<LocalLimitExec>() => u64::MAX,
        _ => bytes,
    };
    let inputs = plan.children().into_iter().enumerate().map(|(side, input)| in_shares(input.clone(), share(side)));
    let inputs = inputs.collect::<PlanResult<_>>()?;
    replace_children_if_necessary(plan, inputs)
}

/// A stage runs to its end before the next begins, so it needs a limit of its own. And Ballista drops the
/// limit of rows in memory.
fn limited(plan: Plan) -> PlanResult<Transformed<Plan>> {
    let limit = |plan: &Plan, rows| Arc::new(LocalLimitExec::new(plan.clone(), rows)) as Plan;
    Ok(match plan.fetch() {
        Some(rows) if plan.is::<DataSourceExec>() => Transformed::yes(limit(&plan, rows)),
        Some(rows) if plan.is::<CoalescePartitionsExec>() => {
            let all = Arc::new(CoalescePartitionsExec::new(limit(plan.children()[0], rows)));
            Transformed::yes(Arc::new(GlobalLimitExec::new(all, 0, Some(rows))) as Plan)
        }
        _ => Transformed::no(plan),
    })
}

/// A window refuses rows that it does not know to be sorted, and a shuffle forgets which columns are constant.
/// A sort that finds its order already there costs nothing.
fn sorted_for_window(plan: Plan) -> PlanResult<Transformed<Plan>> {
    let Some(window) = plan.downcast_ref::<BoundedWindowAggExec>() else { return Ok(Transformed::no(plan)) };
    let (input, mut keys) = (window.input().clone(), window.partition_by_sort_keys()?);
    keys.extend(window.window_expr()[0].order_by().iter().cloned());
    keys.extend(input.output_ordering().into_iter().flatten().cloned());
    let Some(order) = LexOrdering::new(keys) else { return Ok(Transformed::no(plan)) };
    let sorted = Arc::new(SortExec::new(order, input).with_preserve_partitioning(true));
    replace_children_if_necessary(plan, vec![sorted]).map(Transformed::yes)
}

impl Joins {
    pub fn for_cluster(&self, plan: Plan, slots: usize) -> Result<Plan> {
        let plan = plan.transform_up(limited)?.data.transform_up(sorted_for_window)?.data;
        let plan = in_shares(plan, self.task_bytes.saturating_mul(SCAN_FACTOR))?;
        Ok(plan.transform_up(|plan| self.staged(plan, slots))?.data)
    }

    fn staged(&self, plan: Plan, slots: usize) -> PlanResult<Transformed<Plan>> {
        let [left, right] = plan.children()[..] else { return Ok(Transformed::no(plan)) };
        if plan.output_partitioning().partition_count() == 1 {
            return Ok(Transformed::no(plan));
        }
        let (left, right) = (left.clone(), right.clone());
        if copies_left(&plan) {
            // It is worked out once, so that all tasks see the same rows, unless those travel with each task.
            let is_carried = left.is::<DataSourceExec>() && estimated_bytes(&left) <= self.broadcast_bytes;
            let is_ready = is_carried || left.is::<CoalescePartitionsExec>();
            let left = if is_ready { left } else { Arc::new(CoalescePartitionsExec::new(left)) };
            return replace_children_if_necessary(plan, vec![left, right]).map(Transformed::yes);
        }
        let Some(join) = plan.downcast_ref::<JoinExec>() else { return Ok(Transformed::no(plan)) };
        let bytes = estimated_bytes(&left).saturating_add(estimated_bytes(&right));
        let buckets = self.buckets.unwrap_or((bytes / self.task_bytes).max(4 * slots as u64).max(16));
        // With fewer than the session's partitions, Ballista would partition them again.
        let buckets = (buckets.min(MOST_BUCKETS) as usize).max(slots).max(2);
        let (broadcast_bytes, task_bytes) = (self.broadcast_bytes, self.task_bytes);
        join.adaptive(Limits { buckets, slots, broadcast_bytes, task_bytes }).map(Transformed::yes)
    }
}
