//! DataFusion, set up for Spark's SQL, behind blocking calls.

use super::functions;
use arrow::array::RecordBatch;
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SendableRecordBatchStream, SessionState, SessionStateBuilder};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::{ExecutionPlan, execute_stream};
use datafusion::prelude::SessionConfig;
use dredge_common::settings::Settings;
use dredge_common::{Error, Result};
use dredge_worker::Resources;
use futures::StreamExt;
use std::sync::{Arc, OnceLock};
use tokio::runtime::{Handle, Runtime};

pub struct Engine {
    pub state: SessionState,
    pub runtime: Handle,
    pub resources: Arc<Resources>,
}

/// One for the process. Expression trees recurse, so its threads get deep stacks.
fn runtime(threads: usize) -> Result<Handle> {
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

impl Engine {
    pub fn new(resources: &Arc<Resources>, settings: &Settings) -> Result<Self> {
        let mut config = SessionConfig::new()
            .with_target_partitions(resources.threads)
            .with_create_default_catalog_and_schema(false);
        let options = config.options_mut();
        options.execution.time_zone = Some(settings.time_zone().into());
        options.execution.enable_ansi_mode = true;
        // Scans come balanced, and rows in their order compress and skip better.
        options.optimizer.enable_round_robin_repartition = false;
        // Our scans take no dynamic filters, so building them would be waste.
        options.optimizer.enable_dynamic_filter_pushdown = false;
        options.optimizer.enable_join_dynamic_filter_pushdown = false;
        // The rest of the memory is for the writers.
        let pool = Arc::new(FairSpillPool::new((resources.memory / 2) as usize));
        let environment = RuntimeEnvBuilder::new()
            .with_memory_pool(pool)
            .with_temp_file_path(&resources.spill_dir)
            .with_max_temp_directory_size(u64::MAX);
        let mut builder = SessionStateBuilder::new()
            .with_config(config)
            .with_runtime_env(environment.build_arc()?)
            .with_default_features();
        builder.expr_planners().get_or_insert_default().splice(..0, functions::planners());
        let mut state = builder.build();
        functions::register(&mut state)?;
        Ok(Self { state, runtime: runtime(resources.threads)?, resources: resources.clone() })
    }

    pub fn physical(&self, plan: &LogicalPlan) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self.runtime.block_on(self.state.create_physical_plan(plan))?)
    }

    pub fn stream(&self, plan: Arc<dyn ExecutionPlan>) -> Result<SendableRecordBatchStream> {
        let _inside = self.runtime.enter();
        Ok(execute_stream(plan, self.state.task_ctx())?)
    }

    /// Runs a plan as its batches are taken.
    pub fn batches(&self, plan: Arc<dyn ExecutionPlan>) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
        let (mut stream, runtime, control) = (self.stream(plan)?, self.runtime.clone(), self.resources.control.clone());
        Ok(std::iter::from_fn(move || {
            runtime.block_on(stream.next()).map(|batch| control.check().and_then(|()| Ok(batch?)))
        }))
    }
}
