//! Filters, joins and shuffles gather rows into batches by their number. So a plan that reads very wide
//! rows gets a smaller number.

use super::Plan;
use crate::sql::Engine;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::execution::SessionState;
use datafusion::physical_plan::filter::FilterExec;
use dredge_common::Result;
use dredge_worker::node::DredgeExec;
use std::borrow::Cow;
use std::sync::Arc;

/// The plan, and the session to run it in.
pub fn in_batches_that_fit(engine: &Engine, plan: Plan) -> Result<(Plan, Cow<'_, SessionState>)> {
    let rows = (engine.resources.buffer_bytes() / 4 / DredgeExec::widest_row(&plan).max(1)).max(2);
    if rows >= engine.state.config().batch_size() {
        return Ok((plan, Cow::Borrowed(&engine.state)));
    }
    let mut state = engine.state.clone();
    let mut config = state.config().clone().with_batch_size(rows);
    if engine.seat.is_some() {
        config = config.set_usize(ballista_core::config::BALLISTA_SHUFFLE_SORT_BASED_BATCH_SIZE, rows);
    }
    *state.config_mut() = config;
    let resized = plan.transform_up(|plan| match plan.downcast_ref::<FilterExec>() {
        Some(filter) => Ok(Transformed::yes(Arc::new(filter.with_batch_size(rows)?) as Plan)),
        None => Ok(Transformed::no(plan)),
    });
    Ok((resized?.data, Cow::Owned(state)))
}
