//! What Ballista's tasks lack: a time limit, a way to stop, and errors that keep their kind.

use super::jobs::Jobs;
use super::shuffle::Pool;
use crate::node::RESTART;
use ballista_core::JobId;
use ballista_core::error::BallistaError;
use ballista_core::execution_plans::ShuffleReaderExec;
use ballista_core::serde::protobuf::ShuffleWritePartition;
use ballista_executor::execution_engine::{DefaultExecutionEngine, ExecutionEngine, QueryStageExecutor};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::metrics::MetricsSet;
use datafusion::prelude::SessionConfig;
use dredge_common::{Error, Kind};
use std::sync::Arc;
use std::time::Duration;

/// Ballista passes an error on as text, quoted any number of times. Hexadecimal JSON survives that.
const MARK: &str = "dredge-error-";

/// `None` for a lost shuffle file, which must reach the scheduler as it is, so that it is made again.
fn cause(error: &DataFusionError) -> Option<Error> {
    let DataFusionError::External(inner) = error.find_root() else { return Some(error.into()) };
    match inner.downcast_ref() {
        Some(BallistaError::FetchFailed(..)) => None,
        Some(BallistaError::DataFusionError(inner)) => cause(inner),
        Some(BallistaError::ArrowError(inner)) => Some(Error::from(&**inner)),
        _ => Some(error.into()),
    }
}

fn carry(error: DataFusionError) -> DataFusionError {
    let Some(error) = cause(&error) else { return error };
    let digits: String =
        serde_json::to_vec(&error).unwrap_or_default().iter().map(|byte| format!("{byte:02x}")).collect();
    match error.kind {
        // Ballista tries again only after this kind.
        Kind::Storage => DataFusionError::IoError(std::io::Error::other(format!("{MARK}{digits}"))),
        _ => DataFusionError::Execution(format!("{MARK}{digits}")),
    }
}

/// The error that made a Ballista job fail with this message.
pub fn carried_error(message: &str) -> Error {
    let digits = message.split_once(MARK).map_or("", |(_, rest)| rest).as_bytes().chunks_exact(2);
    let json: Vec<u8> = digits.map_while(|pair| u8::from_str_radix(std::str::from_utf8(pair).ok()?, 16).ok()).collect();
    serde_json::from_slice(&json)
        .unwrap_or_else(|_| Error::new(Kind::Storage, format!("the cluster failed: {message}")))
}

pub struct Stages {
    jobs: Arc<Jobs>,
    ballista: DefaultExecutionEngine,
}

impl Stages {
    pub fn new(jobs: &Arc<Jobs>) -> Self {
        Self { jobs: jobs.clone(), ballista: DefaultExecutionEngine::with_client_pool(Arc::new(Pool::default())) }
    }
}

impl ExecutionEngine for Stages {
    fn create_query_stage_exec(
        &self,
        job: JobId,
        stage: usize,
        task: usize,
        partitions: Vec<usize>,
        plan: Arc<dyn ExecutionPlan>,
        folder: &str,
        config: &SessionConfig,
    ) -> Result<Arc<dyn QueryStageExecutor>> {
        let reads_shuffle = plan.exists(|node| Ok(node.is::<ShuffleReaderExec>()))?;
        // A task that repartitions writes every partition. Until one fails, tasks are numbered as their inputs.
        let name = format!("{job}/{stage}/{}", if let [only] = partitions[..] { only } else { task });
        let inner = self.ballista.create_query_stage_exec(job, stage, task, partitions, plan, folder, config)?;
        Ok(Arc::new(Stage { inner, name, reads_shuffle, jobs: self.jobs.clone() }))
    }
}

struct Stage {
    inner: Arc<dyn QueryStageExecutor>,
    reads_shuffle: bool,
    /// As in the coordinator's timeline.
    name: String,
    jobs: Arc<Jobs>,
}

/// A task's id is `TID job/stage.attempt/task.attempt`.
fn is_first_attempt_of_stage(context: &TaskContext) -> bool {
    context.task_id().is_some_and(|id| id.rsplit('/').nth(1).is_some_and(|stage| stage.ends_with(".0")))
}

impl std::fmt::Debug for Stage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Debug::fmt(&self.inner, f)
    }
}

impl std::fmt::Display for Stage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(&self.inner, f)
    }
}

#[async_trait::async_trait]
impl QueryStageExecutor for Stage {
    async fn execute_query_stage(&self, task: usize, context: Arc<TaskContext>) -> Result<Vec<ShuffleWritePartition>> {
        // When a stage loses its input, Ballista runs all its tasks again, but keeps the output of those
        // that had finished, whose rows would so count twice.
        if self.reads_shuffle && !is_first_attempt_of_stage(&context) {
            return Err(carry(Error::new(Kind::Missing, RESTART).into()));
        }
        let (resources, limit) = (self.jobs.resources(&context.session_id()), self.jobs.task_timeout());
        let (seat, started) = (context.session_id(), std::time::Instant::now());
        let (job_id, stage_task) = (dredge_common::network::job_of_seat(&seat), &self.name);
        tracing::debug!(job_id, stage_task, "attempt started");
        let stopped = async {
            while resources.control.check().is_ok() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            Error::new(Kind::Storage, "the task was stopped")
        };
        let result = tokio::select! {
            result = self.inner.execute_query_stage(task, context) => result,
            error = stopped => Err(error.into()),
            () = tokio::time::sleep(limit) => {
                Err(Error::new(Kind::Storage, format!("a task ran for over {} s; raise the coordinator's --task-timeout", limit.as_secs())).into())
            }
        };
        let seconds = started.elapsed().as_secs_f64();
        match &result {
            Ok(_) => tracing::info!(job_id, stage_task, seconds, "attempt done"),
            Err(error) => tracing::warn!(job_id, stage_task, seconds, error = %Error::from(error), "attempt failed"),
        }
        // The job's result counts the bytes that this task read.
        let _ = self.jobs.heartbeat().await;
        result.map_err(carry)
    }

    /// The tasks of a union can have metrics of different shapes. Ballista's scheduler then fails to add them
    /// up, after it has marked the task as done and before it has noted its rows, which are so lost.
    fn collect_plan_metrics(&self) -> Vec<MetricsSet> {
        Vec::new()
    }
}
