//! Jobs that write the rows of a query: INSERT in all its modes, and CREATE TABLE.

mod bounded;
mod create;
mod defaults;
pub mod identity;
mod insert;
mod rules;
mod structs;

pub use bounded::BOUNDED_TEXT;
pub use create::check_vacant;
pub use defaults::{is_computed, is_default};
pub use rules::{DEFAULT, GENERATED, Given, NewRows};
pub use structs::{grafted, padded};

use crate::job::Planning;
use crate::sql::Planner;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::source_as_provider;
use datafusion::logical_expr::{LogicalPlan, ScalarUDF};
use dredge_common::{Result, settings};
use dredge_proto::{Plan, Slice, Task};
use dredge_worker::node::DredgeExec;

/// A resumable job is cut into about this many tasks, within the limits below.
const TASKS: u64 = 32;
const SMALLEST_TASK: u64 = 8 << 20;
/// In target file sizes.
const LARGEST_TASK: u64 = 4;
/// What a row of `range` counts as, in bytes of input.
const RANGE_ROW_BYTES: u64 = 8;

/// Ends the message for rows that do not fit a table's schema.
pub const EVOLUTION_HINT: &str = "To let the schema change, write WITH SCHEMA EVOLUTION after INSERT or MERGE, or SET \
    spark.databricks.delta.schema.autoMerge.enabled = true";

/// The functions that plans for new rows call.
pub fn struct_functions() -> impl Iterator<Item = ScalarUDF> {
    structs::functions().into_iter().chain([bounded::function()])
}

/// Whether a statement may change its table's schema.
pub fn evolves(planner: &Planner, is_asked: bool) -> bool {
    is_asked || planner.session.settings.is(&settings::AUTO_MERGE, "true")
}

/// Whether the result is the union of the results for any parts of the query's one input.
fn is_splittable(plan: &LogicalPlan) -> bool {
    let has_subquery = plan.apply_subqueries(|_| Ok(TreeNodeRecursion::Stop));
    has_subquery.is_ok_and(|found| found != TreeNodeRecursion::Stop)
        && match plan {
            LogicalPlan::Projection(_)
            | LogicalPlan::Filter(_)
            | LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Unnest(_) => plan.inputs().into_iter().all(is_splittable),
            LogicalPlan::TableScan(scan) => source_as_provider(&scan.source)
                .is_ok_and(|table| table.get_logical_plan().is_none_or(|view| is_splittable(&view))),
            _ => false,
        }
}

/// Adds the tasks that write `rows`. Cutting them up makes smaller files, so it is done only for a
/// job that can be resumed or spread over workers.
pub fn add_query_tasks(planning: &Planning, rows: &LogicalPlan, plan: &mut Plan) -> Result<()> {
    plan.counts.query = DredgeExec::coverage(&planning.planner.engine.physical(rows)?);
    let bytes = plan.counts.query.bytes.saturating_add(planning.planner.range_rows().saturating_mul(RANGE_ROW_BYTES));
    let usual = (bytes / TASKS).min(plan.output.target_size.saturating_mul(LARGEST_TASK)).max(SMALLEST_TASK);
    let settings = &planning.session.settings;
    // Every task writes files of its own in each partition, so an optimized write takes fewer tasks.
    let usual = match planning
        .snapshot
        .as_ref()
        .is_some_and(|old| crate::optimize::optimizes_writes(settings, &old.definition))
    {
        true if plan.output.layout.partition_columns.is_empty() => plan.output.target_size.saturating_mul(LARGEST_TASK),
        true => u64::MAX,
        false => usual,
    };
    let task_bytes = settings.number(&settings::TASK_SIZE).or(planning.wants_small_tasks.then_some(usual));
    let count =
        task_bytes.filter(|_| is_splittable(rows)).map_or(1, |size| bytes.div_ceil(size).clamp(1, 100_000)) as usize;
    // Once a commit has change files, readers of the feed look at nothing else in it.
    let change_feed = plan.output.change_feed && !plan.tasks.is_empty();
    plan.tasks.extend((0..count).map(|index| Task::Query { slice: Slice { index, count }, change_feed }));
    Ok(())
}
