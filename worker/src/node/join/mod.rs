//! Equi-joins: DataFusion's hash join, in a node that spills and that adapts to what was shuffled.
//!
//! Ballista gives a stage its inputs by replacing the leaves of its plan, and only then counts its
//! tasks. The new leaves list every shuffled block with its size, so that is where this node deals
//! the blocks out afresh, by `layout`. As neither that nor spilling keeps rows in their place, the
//! node promises no partitioning and no order.

mod follow;
mod layout;
mod spill;

pub use layout::Limits;

use super::Plan;
use crate::Resources;
use ballista_core::execution_plans::{ShuffleReaderExec, UnresolvedShuffleExec};
use ballista_core::serde::scheduler::PartitionLocation;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, JoinType, Result, Statistics};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalExpr};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    ChildStats, DisplayAs, DisplayFormatType, ExecutionPlan, ExecutionPlanProperties, InputDistributionRequirements,
    PlanProperties, StatisticsArgs, replace_children_if_necessary,
};
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryFutureExt};
use spill::{Joiner, Prepared};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

/// Sides are indexes, so that the other one is `1 - side`.
pub const LEFT: usize = 0;
pub const RIGHT: usize = 1;

/// Whether a side may go to several tasks that each have a part of the other. It may not if its
/// rows are given on their own account, since no one task knows whether they have a match.
pub fn may_copy(kind: JoinType, side: usize) -> bool {
    match kind {
        JoinType::Inner => true,
        JoinType::Full => false,
        JoinType::Left | JoinType::LeftSemi | JoinType::LeftAnti | JoinType::LeftMark => side == RIGHT,
        JoinType::Right | JoinType::RightSemi | JoinType::RightAnti | JoinType::RightMark => side == LEFT,
    }
}

/// Replaces the hash join that is `plan`, or that lies below its projections.
pub fn replace_top_join(plan: Plan, replace: &dyn Fn(&HashJoinExec) -> Result<Plan>) -> Result<Plan> {
    if let Some(join) = plan.downcast_ref::<HashJoinExec>() {
        return replace(join);
    }
    let Some(input) = plan.downcast_ref::<ProjectionExec>().map(|projection| projection.input().clone()) else {
        return Ok(plan);
    };
    replace_children_if_necessary(plan, vec![replace_top_join(input, replace)?])
}

/// What was decided about a statement's joins, in words. The default keeps nothing.
#[derive(Debug, Clone, Default)]
pub struct Notes(Option<Arc<Mutex<Vec<String>>>>);

impl Notes {
    pub fn new(is_wanted: bool) -> Self {
        Self(is_wanted.then(Arc::default))
    }

    pub fn add(&self, note: String) {
        let notes = self.0.as_ref().map(|notes| notes.lock().unwrap_or_else(PoisonError::into_inner));
        if let Some(mut notes) = notes.filter(|notes| !notes.contains(&note)) {
            notes.push(note);
        }
    }

    pub fn take(&self) -> Vec<String> {
        let taken = |notes: &Mutex<_>| std::mem::take(&mut *notes.lock().unwrap_or_else(PoisonError::into_inner));
        self.0.as_deref().map(taken).unwrap_or_default()
    }
}

#[derive(Debug, Clone)]
pub struct JoinOptions {
    pub resources: Arc<Resources>,
    pub notes: Notes,
    /// By side. Never more than [`may_copy`] allows.
    pub may_copy: [bool; 2],
    /// A hint chose the strategy and the side that is hashed.
    pub is_hinted: bool,
}

#[derive(Debug, Clone, Copy)]
enum Phase {
    Fixed,
    /// For the two shuffles below it.
    Waiting(Limits),
    Adapted(Limits),
}

type SharedBuild = Shared<BoxFuture<'static, Result<Arc<Prepared>, Arc<DataFusionError>>>>;

#[derive(Debug)]
pub struct JoinExec {
    /// Holds the children and the conditions. It is copied to be run.
    join: Arc<HashJoinExec>,
    options: JoinOptions,
    phase: Phase,
    /// The side that is hashed.
    build: usize,
    properties: Arc<PlanProperties>,
    shared: OnceLock<SharedBuild>,
}

fn with_sides(join: &HashJoinExec, sides: Vec<Plan>) -> Result<HashJoinExec> {
    join.builder().reset_state().recompute_properties().with_new_children(sides)?.build()
}

pub fn keys(join: &HashJoinExec, side: usize) -> Vec<Arc<dyn PhysicalExpr>> {
    join.on().iter().map(|(left, right)| [left, right][side].clone()).collect()
}

/// How notes begin.
fn title(join: &HashJoinExec) -> String {
    let key = |(key, _): &(Arc<dyn PhysicalExpr>, _)| {
        datafusion::physical_expr_common::physical_expr::fmt_sql(key.as_ref()).to_string()
    };
    format!("join on {}", join.on().iter().map(key).collect::<Vec<_>>().join(", "))
}

impl JoinExec {
    /// A `CollectLeft` join gives all of its left side to every partition of its right.
    pub fn plan(join: &HashJoinExec, options: JoinOptions) -> Result<Plan> {
        Self::restored(join, vec![join.left().clone(), join.right().clone()], options, LEFT)
    }

    pub(super) fn restored(join: &HashJoinExec, sides: Vec<Plan>, options: JoinOptions, build: usize) -> Result<Plan> {
        Ok(Self::node(with_sides(join, sides)?, options, Phase::Fixed, build))
    }

    fn node(join: HashJoinExec, options: JoinOptions, phase: Phase, build: usize) -> Plan {
        let partitions = match phase {
            // The next stage reads this many, of which some will be missing.
            Phase::Waiting(limits) => limits.most_tasks(),
            _ => join.right().output_partitioning().partition_count(),
        };
        let properties = Arc::new(PlanProperties::new(
            EquivalenceProperties::new(join.schema()),
            Partitioning::UnknownPartitioning(partitions),
            EmissionType::Both,
            Boundedness::Bounded,
        ));
        Arc::new(Self { join: Arc::new(join), options, phase, build, properties, shared: OnceLock::new() })
    }

    pub fn is_broadcast(&self) -> bool {
        self.join.mode == PartitionMode::CollectLeft
    }

    /// The join without its inputs, and the side that is hashed.
    pub(super) fn outline(&self) -> Result<(Plan, usize)> {
        let empty = |side: &Plan| Arc::new(datafusion::physical_plan::empty::EmptyExec::new(side.schema())) as Plan;
        Ok((Arc::new(with_sides(&self.join, self.children().into_iter().map(empty).collect())?), self.build))
    }

    /// The same partitioned join with both sides shuffled, to be adapted by Ballista's scheduler.
    pub fn adaptive(&self, limits: Limits) -> Result<Plan> {
        let shuffled = |(side, child): (usize, &Plan)| {
            let input = child.downcast_ref::<RepartitionExec>().map_or(child, RepartitionExec::input).clone();
            let partitioning = Partitioning::Hash(keys(&self.join, side), limits.buckets);
            Ok(Arc::new(RepartitionExec::try_new(input, partitioning)?) as Plan)
        };
        let sides = self.children().into_iter().enumerate().map(shuffled).collect::<Result<_>>()?;
        Ok(Self::node(with_sides(&self.join, sides)?, self.options.clone(), Phase::Waiting(limits), LEFT))
    }

    fn adapted(&self, readers: [&ShuffleReaderExec; 2], limits: Limits) -> Result<Plan> {
        let size = |block: &PartitionLocation| block.partition_stats.num_bytes().unwrap_or(0);
        let broadcast_bytes = if self.options.is_hinted { 0 } else { limits.broadcast_bytes };
        let layout = layout::plan(
            readers.map(|reader| reader.partition.as_slice()),
            size,
            self.options.may_copy,
            Limits { broadcast_bytes, ..limits },
        );
        self.options.notes.add(format!("{}: {}", title(&self.join), layout.summary));
        let reader = |side: usize| {
            let blocks = layout.tasks.iter().map(|task| task[side].clone()).collect();
            let partitioning = Partitioning::UnknownPartitioning(layout.tasks.len());
            let reader =
                ShuffleReaderExec::try_new(readers[side].stage_id, blocks, readers[side].schema(), partitioning);
            reader.map(|reader| Arc::new(reader) as Plan)
        };
        let join = with_sides(&self.join, vec![reader(LEFT)?, reader(RIGHT)?])?;
        let build = if self.options.is_hinted { LEFT } else { layout.smaller };
        Ok(Self::node(join, self.options.clone(), Phase::Adapted(limits), build))
    }

    /// When a worker is lost, Ballista takes the inputs back, as it last saw them partitioned.
    fn waiting_again(&self, inputs: [&UnresolvedShuffleExec; 2], limits: Limits) -> Result<Plan> {
        let input = |side: usize| {
            let partitioning = Partitioning::Hash(keys(&self.join, side), limits.buckets);
            Arc::new(UnresolvedShuffleExec::new(inputs[side].stage_id, inputs[side].schema(), partitioning)) as Plan
        };
        let join = with_sides(&self.join, vec![input(LEFT), input(RIGHT)])?;
        Ok(Self::node(join, self.options.clone(), Phase::Waiting(limits), LEFT))
    }
}

fn both<T: ExecutionPlan>(sides: &[Plan]) -> Option<[&T; 2]> {
    Some([sides.get(LEFT)?.downcast_ref()?, sides.get(RIGHT)?.downcast_ref()?])
}

impl DisplayAs for JoinExec {
    fn fmt_as(&self, format: DisplayFormatType, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.join.fmt_as(format, f)
    }
}

impl ExecutionPlan for JoinExec {
    fn name(&self) -> &str {
        "JoinExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        self.join.children()
    }

    fn input_distribution_requirements(&self) -> InputDistributionRequirements {
        self.join.input_distribution_requirements()
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.join.apply_expressions(visit)
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        match self.phase {
            Phase::Waiting(limits) if let Some(readers) = both(&children) => self.adapted(readers, limits),
            Phase::Adapted(limits) if let Some(inputs) = both(&children) => self.waiting_again(inputs, limits),
            phase => Ok(Self::node(with_sides(&self.join, children)?, self.options.clone(), phase, self.build)),
        }
    }

    fn try_swapping_with_projection(&self, projection: &ProjectionExec) -> Result<Option<Plan>> {
        let swapped = self.join.try_swapping_with_projection(projection)?;
        swapped.map(|plan| replace_top_join(plan, &|join| Self::plan(join, self.options.clone()))).transpose()
    }

    fn child_stats_requests(&self, _: Option<usize>) -> Vec<ChildStats> {
        self.join.child_stats_requests(None)
    }

    fn statistics_from_inputs(&self, inputs: &[Arc<Statistics>], args: &StatisticsArgs) -> Result<Arc<Statistics>> {
        Ok(Arc::new(Arc::unwrap_or_clone(self.join.statistics_from_inputs(inputs, args)?).to_inexact()))
    }

    fn execute(&self, partition: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let joiner = Joiner { join: self.join.clone(), options: self.options.clone(), context: context.clone() };
        let (join, partitions) = (self.join.clone(), self.properties.partitioning.partition_count());
        let batches = if self.is_broadcast() {
            let preparing = joiner.clone();
            let prepare = async move {
                let probes = (0..partitions).map(|index| Ok(join.right().execute(index, context.clone())?.boxed()));
                let probes = probes.collect::<Result<_>>()?;
                preparing.prepare(LEFT, join.left().execute(0, context)?.boxed(), probes, 0).await
            };
            let shared = self.shared.get_or_init(|| prepare.map_err(Arc::new).boxed().shared()).clone();
            let rows = shared.map_err(DataFusionError::Shared).map_ok(move |prepared| joiner.rows(prepared, partition));
            rows.try_flatten_stream().boxed()
        } else {
            let side = |side: usize| join.children()[side].execute(partition, context.clone()).map(StreamExt::boxed);
            joiner.run(self.build, side(self.build)?, side(1 - self.build)?, 0)
        };
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
