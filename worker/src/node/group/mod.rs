//! A GROUP BY with more groups than fit in memory. Each of DataFusion's two steps is run on parts of its input,
//! one after another. Only plans that stay in this process get this node.

mod first;
mod last;

use super::Plan;
use super::runs::{Batches, fed};
use crate::Resources;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, InputOrderMode, PlanProperties, replace_children_if_necessary,
};
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use std::sync::Arc;

#[derive(Debug)]
struct GroupExec {
    aggregate: Plan,
    /// If it is the last step.
    keys: Option<Vec<Arc<dyn PhysicalExpr>>>,
    resources: Arc<Resources>,
}

pub fn group_in_runs(plan: Plan, resources: &Arc<Resources>) -> Result<Plan> {
    let suits = |aggregate: &&AggregateExec| {
        matches!(aggregate.mode(), AggregateMode::Partial | AggregateMode::Final | AggregateMode::FinalPartitioned)
            && *aggregate.input_order_mode() == InputOrderMode::Linear
            && aggregate.limit_options().is_none()
            && !aggregate.group_expr().is_empty()
            && aggregate.group_expr().is_single()
            // How these run depends on what is known of their input's order, which a part does not tell.
            && aggregate.aggr_expr().iter().all(|function| function.order_bys().is_empty())
    };
    let wrap = |plan: Plan| {
        let Some(step) = plan.downcast_ref::<AggregateExec>().filter(suits) else { return Ok(Transformed::no(plan)) };
        let keys = (*step.mode() != AggregateMode::Partial).then(|| step.group_expr().input_exprs());
        Ok(Transformed::yes(Arc::new(GroupExec { aggregate: plan, keys, resources: resources.clone() }) as Plan))
    };
    Ok(plan.transform_up(wrap)?.data)
}

impl DisplayAs for GroupExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.aggregate.fmt_as(format, f)
    }
}

impl ExecutionPlan for GroupExec {
    fn name(&self) -> &str {
        "GroupExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        self.aggregate.properties()
    }

    fn children(&self) -> Vec<&Plan> {
        self.aggregate.children()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.aggregate.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        let aggregate = replace_children_if_necessary(self.aggregate.clone(), children)?;
        Ok(Arc::new(Self { aggregate, keys: self.keys.clone(), resources: self.resources.clone() }))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let (aggregate, child) = (self.aggregate.clone(), self.children()[0]);
        let (input, schema) = (child.execute(partition, context.clone())?.boxed(), child.schema());
        let shared = context.clone();
        let group = move |part: Batches| {
            let input = fed(schema.clone(), vec![part])?;
            replace_children_if_necessary(aggregate.clone(), vec![input])?.execute(0, shared.clone())
        };
        let batches = match self.keys.clone() {
            Some(keys) => {
                let parts = last::parts(input, keys, self.resources.clone(), context);
                parts.map_ok(|parts| stream::iter(parts).map(group).try_flatten()).try_flatten_stream().boxed()
            }
            None => {
                let rounds = first::Rounds::new(input);
                let groups = stream::iter(rounds.clone()).map(group).try_flatten();
                groups.inspect_ok(move |batch| rounds.gave(batch.num_rows())).boxed()
            }
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
