//! Makes each of DataFusion's hash joins one of ours, that is safe to run as separate tasks.

use super::Plan;
use super::estimate::{estimated_bytes, estimated_rows, is_repeatable, row_bytes};
use super::hints::{Hint, Hinted};
use crate::scan::POSITION_COLUMN;
use datafusion::catalog::Session;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{JoinType, Result as PlanResult};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{LogicalPlan, UserDefinedLogicalNode};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::joins::{HashJoinExec, HashJoinExecBuilder, PartitionMode, SortMergeJoinExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};
use dredge_common::settings::{self, Settings};
use dredge_worker::Resources;
use dredge_worker::node::join::{JoinExec, JoinOptions, LEFT, Notes, RIGHT, keys, may_copy, replace_top_join};
use std::sync::Arc;

/// To keep a merge's untouched rows out of a shuffle, up to this many times the threshold is broadcast.
const SPARSE_FACTOR: u64 = 8;

/// One session's rules for joins.
#[derive(Debug)]
pub struct Joins {
    resources: Arc<Resources>,
    is_on_cluster: bool,
    /// 0 for never.
    pub broadcast_bytes: u64,
    pub(super) task_bytes: u64,
    pub(super) buckets: Option<u64>,
    pub notes: Notes,
}

/// Whether these are rows that a merge may change.
fn is_target(side: &Plan) -> bool {
    side.schema().index_of(POSITION_COLUMN).is_ok()
}

/// The side that has so few rows beside a merge's target, that hashing it in every slot is less work than
/// shuffling the target.
fn sparse_side(sides: &[Plan; 2], slots: usize) -> Option<usize> {
    let side = [LEFT, RIGHT].into_iter().find(|side| is_target(&sides[1 - side]))?;
    (estimated_rows(&sides[side])?.saturating_mul(2 * slots as u64) <= estimated_rows(&sides[1 - side])?)
        .then_some(side)
}

/// The rows of the other side that have one of the keys of `side`, which alone are broadcast.
fn matching(join: &HashJoinExec, side: usize) -> PlanResult<HashJoinExec> {
    let name = |index: usize| format!("key_{index}");
    let named = keys(join, side).into_iter().enumerate().map(|(index, key)| (key, name(index)));
    let sought = Arc::new(ProjectionExec::try_new(named, join.children()[side].clone())?);
    let columns = (0..).map(|index| Arc::new(Column::new(&name(index), index)) as Arc<dyn PhysicalExpr>);
    let on = columns.zip(keys(join, 1 - side)).collect();
    HashJoinExecBuilder::new(sought, join.children()[1 - side].clone(), on, JoinType::RightSemi)
        .with_null_equality(join.null_equality)
        .with_partition_mode(PartitionMode::CollectLeft)
        .build()
}

impl Joins {
    pub fn new(resources: &Arc<Resources>, settings: &Settings, is_on_cluster: bool) -> Self {
        Self {
            resources: resources.clone(),
            is_on_cluster,
            broadcast_bytes: settings.number(&settings::BROADCAST_SIZE).unwrap_or(0),
            task_bytes: settings.number(&settings::JOIN_TASK_SIZE).unwrap_or(u64::MAX).max(1),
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
        let may_copy = [LEFT, RIGHT].map(|side| may_copy(join.join_type, side) && !is_target(join.children()[side]));
        JoinOptions { resources: self.resources.clone(), notes: self.notes.clone(), may_copy, is_hinted }
    }

    /// DataFusion has put the smaller side on the left, and collects it if it is under the threshold.
    fn for_workers(&self, join: &HashJoinExec, slots: usize) -> PlanResult<Plan> {
        let (options, mut sides) = (self.options(join, false), [join.left().clone(), join.right().clone()]);
        let is_small = join.mode == PartitionMode::CollectLeft;
        let few = if is_small { Some(LEFT) } else { sparse_side(&sides, slots) };
        let fits = |bytes: u64| is_small || bytes < self.broadcast_bytes.saturating_mul(SPARSE_FACTOR);
        let mut mode = PartitionMode::Partitioned;
        if few == Some(LEFT) && options.may_copy[LEFT] && fits(estimated_bytes(&sides[LEFT])) {
            mode = PartitionMode::CollectLeft;
        } else if let Some(few) = few.filter(|few| may_copy(join.join_type, 1 - few) && !is_target(&sides[*few])) {
            // That side is too wide to broadcast, or keeps its unmatched rows, as in an upsert.
            let matching = matching(join, few)?;
            let sought = matching.left();
            let bytes = estimated_rows(sought).unwrap_or(u64::MAX).saturating_mul(row_bytes(&sought.schema()) as u64);
            if fits(bytes) && is_repeatable(sought) && estimated_bytes(&sides[1 - few]) > self.broadcast_bytes {
                self.notes.add("broadcast the keys of one side, and shuffled only the rows that match them".into());
                sides[1 - few] = JoinExec::plan(&matching, self.options(&matching, false))?;
            }
        }
        JoinExec::plan(&join.builder().with_partition_mode(mode).with_new_children(sides.into())?.build()?, options)
    }

    fn hinted(&self, join: &HashJoinExec, hint: Hint, side: usize) -> PlanResult<Plan> {
        let is_nested = |(key, _): &(Arc<dyn PhysicalExpr>, _)| {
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
        replace_top_join(turned, &|join| JoinExec::plan(join, self.options(join, true)))
    }
}

impl PhysicalOptimizerRule for Joins {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> PlanResult<Plan> {
        let replace = |plan: Plan| match plan.downcast_ref::<HashJoinExec>() {
            // NOT IN needs to see both sides whole.
            Some(join) if join.null_aware => Ok(Transformed::no(plan)),
            Some(join) if self.is_on_cluster => {
                self.for_workers(join, config.execution.target_partitions).map(Transformed::yes)
            }
            Some(join) => JoinExec::plan(join, self.options(join, false)).map(Transformed::yes),
            None => Ok(Transformed::no(plan)),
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
