//! DataFusion, set up for Spark's SQL, behind blocking calls.

use super::{functions, lambdas, subqueries};
use crate::cluster::Seat;
use crate::join::{self, Joins};
use arrow::array::RecordBatch;
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, SessionState, SessionStateBuilder};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::aggregates::AggregateExec;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::windows::{
    BoundedWindowAggExec, StandardWindowExpr, WindowAggExec, WindowExpr, WindowUDFExpr,
};
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::prelude::SessionConfig;
use dredge_common::settings::Settings;
use dredge_common::{Error, Result};
use dredge_worker::Resources;
use dredge_worker::node::join::{LEFT, may_copy};
use dredge_worker::node::{DredgeExec, group_in_runs};
use futures::StreamExt;
use std::sync::{Arc, OnceLock};
use tokio::runtime::{Handle, Runtime};

pub struct Engine {
    pub state: SessionState,
    pub runtime: Handle,
    pub resources: Arc<Resources>,
    /// If plans run on a cluster.
    pub seat: Option<Arc<Seat>>,
    pub(crate) joins: Arc<Joins>,
}

/// One for the process. Expression trees recurse, so its threads get deep stacks.
pub fn runtime(threads: usize) -> Result<Handle> {
    static RUNTIME: OnceLock<std::io::Result<Runtime>> = OnceLock::new();
    let build = || {
        tokio::runtime::Builder::new_multi_thread()
            .worker_threads(threads)
            .thread_stack_size(16 << 20)
            .enable_all()
            .build()
    };
    RUNTIME.get_or_init(build).as_ref().map(|runtime| runtime.handle().clone()).map_err(Error::internal)
}

/// Numbering rows depends on nothing but their order.
fn only_numbers_rows(functions: &[Arc<dyn WindowExpr>]) -> bool {
    functions.iter().all(|function| {
        let standard = function.as_any().downcast_ref::<StandardWindowExpr>();
        let call =
            standard.and_then(|function| function.get_standard_func_expr().as_any().downcast_ref::<WindowUDFExpr>());
        call.is_some_and(|call| matches!(call.fun().name(), "row_number" | "rank" | "dense_rank"))
    })
}

/// Whether a plan means the same on workers. If not, it stays on the coordinator.
fn is_portable(plan: &Arc<dyn ExecutionPlan>) -> bool {
    // Once serialised, window functions and ordered aggregates lose their direction and their treatment of nulls.
    let is_ordered = |aggregate: &AggregateExec| {
        aggregate.aggr_expr().iter().any(|function| function.ignore_nulls() || !function.order_bys().is_empty())
    };
    let loses_meaning = plan.is::<WindowAggExec>()
        || plan.downcast_ref::<BoundedWindowAggExec>().is_some_and(|window| !only_numbers_rows(window.window_expr()))
        || plan.downcast_ref().is_some_and(is_ordered);
    // The partitions of these joins tell each other what they matched, which separate tasks cannot.
    let shares_state = plan.is::<HashJoinExec>()
        || plan.downcast_ref::<NestedLoopJoinExec>().is_some_and(|join| !may_copy(*join.join_type(), LEFT));
    let stays = loses_meaning || shares_state || plan.downcast_ref().is_some_and(DredgeExec::is_private);
    !stays && plan.children().into_iter().all(is_portable)
}

impl Drop for Engine {
    /// The tasks of a failed plan can outlive the process, and then never remove DataFusion's spill folder.
    fn drop(&mut self) {
        for folder in self.state.runtime_env().disk_manager.temp_dir_paths() {
            let _ = std::fs::remove_dir_all(folder);
        }
    }
}

impl Engine {
    pub fn new(resources: &Arc<Resources>, settings: &Settings, seat: Option<Arc<Seat>>) -> Result<Self> {
        let mut config = SessionConfig::new()
            .with_target_partitions(resources.threads)
            .with_create_default_catalog_and_schema(false);
        let options = config.options_mut();
        options.execution.time_zone = Some(settings.time_zone().into());
        options.execution.enable_ansi_mode = true;
        // A repartition that spills can wait for ever on one open file while its next batch is in another. This
        // closes each file after one batch.
        options.execution.max_spill_file_size_bytes = "1".parse()?;
        // Our scans read whole columns, and moving `s.field` towards them makes columns clash by name.
        options.optimizer.enable_leaf_expression_pushdown = false;
        options.sql_parser.enable_subquery_sort_elimination = false;
        // The logical and the physical plan of a UNION can disagree on whether a column may be null.
        options.execution.skip_physical_aggregate_schema_check = true;
        // Scans come balanced, and rows in their order compress and skip better.
        options.optimizer.enable_round_robin_repartition = false;
        // Our scans take no dynamic filters, so building them would be waste.
        options.optimizer.enable_dynamic_filter_pushdown = false;
        options.optimizer.enable_join_dynamic_filter_pushdown = false;
        let joins = Arc::new(Joins::new(resources, settings, seat.is_some()));
        if seat.is_some() {
            options.optimizer.hash_join_single_partition_threshold = joins.broadcast_bytes as usize;
            options.optimizer.hash_join_single_partition_threshold_rows = joins.broadcast_bytes as usize / 80;
        } else if resources.threads <= 4 {
            // With few threads, building one hash table costs less than repartitioning both sides.
            options.optimizer.hash_join_single_partition_threshold = usize::MAX;
        }
        let config = seat.iter().fold(config, |config, seat| seat.configure(config));
        // The rest of the memory is for the writers.
        let pool = Arc::new(FairSpillPool::new((resources.memory / 2) as usize));
        let environment = RuntimeEnvBuilder::new()
            .with_memory_pool(pool)
            .with_temp_file_path(&resources.spill_dir)
            .with_max_temp_directory_size(u64::MAX);
        let mut builder = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(environment.build_arc()?)
            .with_default_features()
            .with_optimizer_rules(subqueries::optimizer_rules())
            .with_physical_optimizer_rules(lambdas::sparing(joins.among_rules()));
        builder.expr_planners().get_or_insert_default().splice(..0, functions::planners());
        // Tasks carry the session's id, and by it workers know their job.
        let mut state = seat.iter().fold(builder, |builder, seat| builder.with_session_id(seat.name.clone())).build();
        functions::register(&mut state)?;
        Ok(Self { state, runtime: runtime(resources.threads)?, resources: resources.clone(), seat, joins })
    }

    /// Into how many parts to share out one scan. On a cluster, a slice is a task already.
    pub fn scan_partitions(&self, slice: dredge_proto::Slice) -> usize {
        if self.seat.is_some() && slice.count > 1 { 1 } else { self.state.config().target_partitions() }
    }

    pub fn physical(&self, plan: &LogicalPlan) -> Result<Arc<dyn ExecutionPlan>> {
        // A subquery that is left after optimising has not become a join.
        let is_left = |error: &Error| error.to_string().contains("Physical plan does not support logical expression");
        join::physical(self, self.state.optimize(plan)?)
            .map_err(|error| if is_left(&error) { subqueries::unsupported() } else { error })
    }

    pub fn stream(&self, plan: Arc<dyn ExecutionPlan>) -> Result<SendableRecordBatchStream> {
        let _inside = self.runtime.enter();
        // Workers have their functions set up for UTC.
        let is_utc = self.state.config_options().execution.time_zone.as_deref() == Some("UTC");
        let (plan, state) = join::in_batches_that_fit(self, plan)?;
        match &self.seat {
            Some(seat) if is_utc && is_portable(&plan) => {
                let plan = self.joins.for_cluster(plan, self.state.config().target_partitions())?;
                Ok(seat.clone().stream(plan, &state))
            }
            _ => Ok(execute_stream(group_in_runs(plan, &self.resources)?, state.task_ctx())?),
        }
    }

    /// Runs a plan as its batches are taken.
    pub fn batches(&self, plan: Arc<dyn ExecutionPlan>) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        let (mut stream, runtime, control) = (self.stream(plan)?, self.runtime.clone(), self.resources.control.clone());
        Ok(std::iter::from_fn(move || {
            runtime.block_on(stream.next()).map(|batch| control.check().and_then(|()| Ok(batch?)))
        }))
    }
}
