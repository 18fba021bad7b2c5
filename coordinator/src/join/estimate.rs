//! What is known of a plan before it runs.

use super::Plan;
use arrow::datatypes::Schema;
use datafusion::common::Statistics;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::source::DataSourceExec;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::{StatisticsArgs, StatisticsContext};
use dredge_worker::node::DredgeExec;
use dredge_worker::node::join::JoinExec;
use std::sync::Arc;

fn statistics(plan: &Plan) -> Option<Arc<Statistics>> {
    StatisticsContext::new().compute(plan.as_ref(), &StatisticsArgs::new()).ok()
}

/// Of a plan's rows, or else of the files that it reads.
pub fn estimated_bytes(plan: &Plan) -> u64 {
    let bytes = statistics(plan).and_then(|statistics| statistics.total_byte_size.get_value().copied());
    bytes.map_or_else(|| DredgeExec::coverage(plan).bytes, |bytes| bytes as u64)
}

/// The most that any step of a plan reads or gives.
pub fn largest_bytes(plan: &Plan) -> u64 {
    let own = estimated_bytes(plan).max(DredgeExec::coverage(plan).bytes);
    let is_leaf = plan.is::<DredgeExec>();
    plan.children().into_iter().filter(|_| !is_leaf).map(largest_bytes).fold(own, u64::max)
}

pub fn estimated_rows(plan: &Plan) -> Option<u64> {
    statistics(plan)?.num_rows.get_value().map(|rows| *rows as u64)
}

/// If its text is short.
pub fn row_bytes(schema: &Schema) -> usize {
    schema.fields().iter().map(|field| field.data_type().primitive_width().unwrap_or(16)).sum::<usize>().max(1)
}

/// Whether its partitions are those of an equi-join.
pub fn ends_in_equi_join(plan: &Plan) -> bool {
    let keeps_partitions = plan.is::<ProjectionExec>() || plan.is::<FilterExec>();
    plan.is::<JoinExec>() || (keeps_partitions && plan.children().into_iter().all(ends_in_equi_join))
}

/// Whether it gives the same rows each time.
pub fn is_repeatable(plan: &Plan) -> bool {
    let is_plain = plan.is::<DataSourceExec>()
        || plan.is::<DredgeExec>()
        || plan.is::<ProjectionExec>()
        || plan.is::<FilterExec>();
    let walked = plan.apply_expressions(&mut |expr| {
        Ok(if is_volatile(expr) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    });
    is_plain
        && walked.is_ok_and(|end| end == TreeNodeRecursion::Continue)
        && plan.children().into_iter().all(is_repeatable)
}
