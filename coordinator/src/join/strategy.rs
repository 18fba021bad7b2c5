//! Makes each of DataFusion's hash joins one of ours, that is safe to run as separate tasks.

use super::hints::{Hint, Hinted};
use crate::scan::POSITION_COLUMN;
use datafusion::catalog::Session;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{JoinType, Result as PlanResult};
use datafusion::datasource::source::DataSourceExec;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{LogicalPlan, UserDefinedLogicalNode};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode, SortMergeJoinExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::{
    ExecutionPlan, ExecutionPlanProperties, StatisticsArgs, StatisticsContext, replace_children_if_necessary,
};
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};
use dredge_common::Result;
use dredge_common::settings::{self, Settings};
use dredge_worker::Resources;
use dredge_worker::node::DredgeExec;
use dredge_worker::node::join::{JoinExec, JoinOptions, LEFT, Limits, Notes, RIGHT, may_copy, replace_top_join};
use std::sync::Arc;

type Plan = Arc<dyn ExecutionPlan>;

/// The scheduler holds a record of each bucket of each task, so their number is bounded.
const MOST_BUCKETS: u64 = 2048;

/// One session's rules for joins.
#[derive(Debug)]
pub struct Joins {
    resources: Arc<Resources>,
    is_on_cluster: bool,
    /// 0 for never.
    pub broadcast_bytes: u64,
    task_bytes: u64,
    buckets: Option<u64>,
    pub notes: Notes,
}

/// Of a plan's rows, or else of the files that it reads.
pub fn estimated_bytes(plan: &Plan) -> u64 {
    let statistics = StatisticsContext::new().compute(plan.as_ref(), &StatisticsArgs::new());
    let bytes = statistics.ok().and_then(|statistics| statistics.total_byte_size.get_value().copied());
    bytes.map_or_else(|| DredgeExec::coverage(plan).bytes, |bytes| bytes as u64)
}

/// Whether its partitions are those of an equi-join.
pub fn ends_in_equi_join(plan: &Plan) -> bool {
    let keeps_partitions = plan.is::<ProjectionExec>() || plan.is::<FilterExec>();
    plan.is::<JoinExec>() || (keeps_partitions && plan.children().into_iter().all(ends_in_equi_join))
}

/// Whether it gives the same rows each time.
fn is_repeatable(plan: &Plan) -> bool {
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

impl Joins {
    pub fn new(resources: &Arc<Resources>, settings: &Settings, is_on_cluster: bool) -> Self {
        Self {
            resources: resources.clone(),
            is_on_cluster,
            broadcast_bytes: settings.number(&settings::BROADCAST_SIZE).unwrap_or(0),
            task_bytes: settings.number(&settings::JOIN_TASK_SIZE).unwrap_or(u64::MAX),
            buckets: settings.number(&settings::SHUFFLE_PARTITIONS),
            notes: Notes::new(settings.is(&settings::EXPLAIN_JOINS, "true")),
        }
    }

    /// The most that a side which is run first may weigh.
    pub fn held_bytes(&self) -> usize {
        (self.resources.memory / 32).min(64 << 20) as usize
    }

    /// DataFusion's rules, with this one after the choice of sides and before anything relies on how a
    /// join's rows are laid out.
    pub fn among_rules(self: &Arc<Self>) -> Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>> {
        let mut rules = PhysicalOptimizer::new().rules;
        let after = rules.iter().position(|rule| rule.name() == "join_selection").map_or(0, |index| index + 1);
        rules.insert(after, self.clone());
        rules
    }

    fn options(&self, join: &HashJoinExec, is_hinted: bool) -> JoinOptions {
        // All the matches of a row that a merge changes must meet in one task, which notices a second.
        let is_target = |side: usize| join.children()[side].schema().index_of(POSITION_COLUMN).is_ok();
        let may_copy = [LEFT, RIGHT].map(|side| may_copy(join.join_type, side) && !is_target(side));
        JoinOptions { resources: self.resources.clone(), notes: self.notes.clone(), may_copy, is_hinted }
    }

    fn ours(&self, join: &HashJoinExec, is_hinted: bool) -> PlanResult<Plan> {
        let options = self.options(join, is_hinted);
        if !self.is_on_cluster || join.mode != PartitionMode::CollectLeft || options.may_copy[LEFT] {
            return JoinExec::plan(join, options);
        }
        // The small side cannot be broadcast, as in an upsert. Its keys can, and then only the rows that
        // match are shuffled.
        let (left, mut right) = (join.left().clone(), join.right().clone());
        if options.may_copy[RIGHT] || join.join_type == JoinType::Left {
            let is_worth = estimated_bytes(&right) > self.broadcast_bytes && is_repeatable(&left);
            let matching = join.builder().with_type(JoinType::RightSemi).with_filter(None).with_projection(None);
            let matching = matching.build()?;
            if is_worth && self.options(&matching, false).may_copy[LEFT] {
                right = self.ours(&matching, false)?;
            }
        }
        let shuffled = join.builder().with_partition_mode(PartitionMode::Partitioned);
        JoinExec::plan(&shuffled.with_new_children(vec![left, right])?.build()?, options)
    }

    fn hinted(&self, join: &HashJoinExec, hint: Hint, side: usize) -> PlanResult<Plan> {
        let is_nested = |(key, _): &(Arc<dyn datafusion::physical_expr::PhysicalExpr>, _)| {
            key.data_type(&join.left().schema()).is_ok_and(|kind| kind.is_nested())
        };
        if hint == Hint::SortMerge && !join.on.iter().any(is_nested) {
            return Ok(Arc::new(SortMergeJoinExec::try_new(
                join.left().clone(),
                join.right().clone(),
                join.on.clone(),
                join.filter.clone(),
                join.join_type,
                vec![Default::default(); join.on.len()],
                join.null_equality,
            )?));
        }
        let mode = if hint == Hint::Broadcast { PartitionMode::CollectLeft } else { PartitionMode::Partitioned };
        let turned = match side {
            LEFT => join.builder().with_partition_mode(mode).build_exec()?,
            _ => join.swap_inputs(mode)?,
        };
        replace_top_join(turned, &|join| self.ours(join, true))
    }

    /// Readies a finished plan for Ballista, which starts a stage below each repartition and coalesce.
    pub fn for_cluster(&self, plan: Plan, slots: usize) -> Result<Plan> {
        let ready = |plan: Plan| {
            let Some(join) = plan.downcast_ref::<JoinExec>() else { return Ok(Transformed::no(plan)) };
            let (left, right) = (plan.children()[LEFT].clone(), plan.children()[RIGHT].clone());
            if plan.output_partitioning().partition_count() == 1 {
                return Ok(Transformed::no(plan));
            } else if join.is_broadcast() {
                // It is worked out once, unless it is small enough to travel with each task.
                let is_carried = left.is::<DataSourceExec>() && estimated_bytes(&left) <= self.broadcast_bytes;
                let is_ready = is_carried || left.is::<CoalescePartitionsExec>();
                let left = if is_ready { left } else { Arc::new(CoalescePartitionsExec::new(left)) };
                return replace_children_if_necessary(plan, vec![left, right]).map(Transformed::yes);
            }
            let bytes = estimated_bytes(&left).saturating_add(estimated_bytes(&right));
            let buckets = self.buckets.unwrap_or((bytes / self.task_bytes).max(4 * slots as u64).max(16));
            // With fewer than the session's partitions, Ballista would partition them again.
            let buckets = (buckets.min(MOST_BUCKETS) as usize).max(slots).max(2);
            let (broadcast_bytes, task_bytes) = (self.broadcast_bytes, self.task_bytes);
            join.adaptive(Limits { buckets, slots, broadcast_bytes, task_bytes }).map(Transformed::yes)
        };
        Ok(plan.transform_up(ready)?.data)
    }
}

impl PhysicalOptimizerRule for Joins {
    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> PlanResult<Plan> {
        let replace = |plan: Plan| match plan.downcast_ref::<HashJoinExec>() {
            // NOT IN needs to see both sides whole.
            Some(join) if !join.null_aware => self.ours(join, false).map(Transformed::yes),
            _ => Ok(Transformed::no(plan)),
        };
        Ok(plan.transform_up(replace)?.data)
    }

    fn name(&self) -> &str {
        "dredge's joins"
    }

    fn schema_check(&self) -> bool {
        true
    }
}

#[async_trait::async_trait]
impl ExtensionPlanner for Joins {
    async fn plan_extension(
        &self,
        _: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        inputs: &[Plan],
        _: &dyn Session,
        _: &PhysicalPlanningContext,
    ) -> PlanResult<Option<Plan>> {
        let follow =
            |node: &Hinted| replace_top_join(inputs[0].clone(), &|join| self.hinted(join, node.hint, node.side));
        node.as_any().downcast_ref().map(follow).transpose()
    }
}
