//! How joins run. Three things decide it, in this order:
//!
//! 1. `hints`: what the user asked for.
//! 2. `prune` runs a filtered side before the rest is planned. If it turns out small, its rows take
//!    its place in the plan, and its keys rule out files of the other side.
//! 3. `strategy` broadcasts or shuffles, by the estimated sizes. `stages` lets a shuffled join adapt
//!    once more when its real sizes are known, in [`dredge_worker::node::join`].

mod estimate;
mod hints;
mod prune;
mod stages;
mod strategy;
mod width;

pub use estimate::{ends_in_equi_join, largest_bytes};
pub use hints::mark_hints;
pub use strategy::Joins;
pub use width::in_batches_that_fit;

use crate::sql::Engine;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use dredge_common::Result;
use std::sync::Arc;

type Plan = Arc<dyn ExecutionPlan>;

/// Plans an optimised query, running its small filtered sides on the way.
pub fn physical(engine: &Engine, plan: LogicalPlan) -> Result<Plan> {
    let plan = prepared(engine, plan)?;
    let planner = DefaultPhysicalPlanner::with_extension_planners(vec![engine.joins.clone()]);
    Ok(engine.runtime.block_on(planner.create_physical_plan(&plan, &engine.state))?)
}

/// Works from the top down, so that every dimension of a star finds the fact table still a scan.
fn prepared(engine: &Engine, plan: LogicalPlan) -> Result<LogicalPlan> {
    let (plan, hint) = match plan {
        // Its parts cannot run on their own.
        LogicalPlan::RecursiveQuery(_) => return Ok(plan),
        LogicalPlan::Join(join) if !join.on.is_empty() && !join.null_aware => {
            let hint = hints::choose(&join, &engine.joins.notes);
            (LogicalPlan::Join(prune::apply(engine, join)?), hint)
        }
        other => (other, None),
    };
    let plan = plan.map_children(|input| Ok(Transformed::yes(prepared(engine, input)?)))?.data;
    Ok(hint.into_iter().fold(plan, hints::attach))
}
