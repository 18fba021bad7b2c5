//! The last step of a GROUP BY, when there are more groups than fit in memory.
//!
//! DataFusion would sort what it spills. Dealing the rows into runs by a hash, and grouping each run on its own,
//! is several times quicker. Only plans that stay in this process get this node.

use super::Plan;
use super::runs::{Batches, Dealer, fed, pool_bytes};
use crate::{Resources, rows};
use arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, InputOrderMode, PlanProperties, replace_children_if_necessary,
};
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use std::sync::Arc;

/// Not a round of any join, whose runs may be what the rows come in.
const ROUND: u64 = 1 << 16;

#[derive(Debug)]
struct GroupExec {
    aggregate: Plan,
    keys: Vec<Arc<dyn PhysicalExpr>>,
    resources: Arc<Resources>,
}

pub fn group_in_runs(plan: Plan, resources: &Arc<Resources>) -> Result<Plan> {
    let suits = |aggregate: &&AggregateExec| {
        matches!(aggregate.mode(), AggregateMode::Final | AggregateMode::FinalPartitioned)
            && *aggregate.input_order_mode() == InputOrderMode::Linear
            && aggregate.limit_options().is_none()
            && !aggregate.group_expr().is_empty()
    };
    let wrap = |plan: Plan| {
        let keys = plan.downcast_ref::<AggregateExec>().filter(suits).map(|last| last.group_expr().input_exprs());
        Ok(match keys {
            Some(keys) => {
                Transformed::yes(Arc::new(GroupExec { aggregate: plan, keys, resources: resources.clone() }) as Plan)
            }
            None => Transformed::no(plan),
        })
    };
    Ok(plan.transform_up(wrap)?.data)
}

/// Whether most rows are of a group that another is of too. If so, the groups may well fit however many rows follow.
fn mostly_repeat(dealer: &mut Dealer, batches: &[RecordBatch]) -> Result<bool> {
    let mut sample = Vec::new();
    for batch in batches {
        sample.extend(dealer.hashes(batch)?.into_iter().filter(|hash| hash >> 60 == 0));
    }
    sample.sort_unstable();
    Ok(2 * sample.chunk_by(|a, b| a == b).count() < sample.len())
}

/// The rows, in parts that share no group.
async fn parts(mut input: Batches, mut dealer: Dealer, context: &TaskContext, limit: usize) -> Result<Vec<Batches>> {
    let (memory, mut held) = (MemoryConsumer::new("a GROUP BY").register(context.memory_pool()), Vec::new());
    while memory.size() < limit {
        let Some(batch) = input.try_next().await? else { return Ok(vec![stream::iter(held).map(Ok).boxed()]) };
        memory.grow(rows::weight(&batch));
        held.push(batch);
    }
    drop(memory);
    let has_few_groups = mostly_repeat(&mut dealer, &held)?;
    let all = vec![stream::iter(held).map(Ok).chain(input).boxed()];
    if has_few_groups {
        return Ok(all);
    }
    Ok(dealer.deal(all).await?.iter().filter(|run| run.cost > 0).map(|run| run.read()).collect())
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
        let dealer = Dealer::new(&self.resources, self.keys.clone(), true, ROUND);
        // Groups take a few times the room of their rows.
        let limit = pool_bytes(&context) / 4 / self.resources.threads;
        let batches = async move {
            let parts = parts(input, dealer, &context, limit).await?;
            let group = move |part: Batches| {
                let input = fed(schema.clone(), vec![part])?;
                replace_children_if_necessary(aggregate.clone(), vec![input])?.execute(0, context.clone())
            };
            Result::<_>::Ok(stream::iter(parts).map(group).try_flatten())
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches.try_flatten_stream().boxed())))
    }
}
