//! A running job's place on the cluster: its turn at a table, and its plans on the workers.

use super::ledger::MOST_LOSSES;
use super::members::{DEAD_AFTER, Members};
use super::scheduler::Scheduler;
use arrow::array::RecordBatch;
use ballista_core::JobId;
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::protobuf::{JobStatus, PartitionLocation, job_status::Status};
use datafusion::execution::{SendableRecordBatchStream, SessionState};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::prelude::{SessionConfig, SessionContext};
use dredge_common::control::Control;
use dredge_common::network::LARGEST_MESSAGE;
use dredge_common::{Error, Kind, Result, fail};
use dredge_worker::node::RESTART;
use dredge_worker::service::{carried_error, shuffle_client};
use futures::{StreamExt, TryStreamExt};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc;

/// How often a plan is run when workers that hold its shuffles or its result are lost.
const ATTEMPTS: usize = 8;
pub const WAITING_FOR_A_WORKER: &str = "waiting for a worker";

/// When it is dropped, workers stop the job's tasks.
pub struct Seat {
    pub name: String,
    scheduler: Arc<Scheduler>,
    control: Arc<Control>,
    /// Told the id of each writing statement as it starts.
    pub announce: Box<dyn Fn(&str) + Send + Sync>,
}

/// While it lives, no other job of this cluster rewrites the table.
pub struct TableTurn<'a>(&'a Scheduler, uuid::Uuid);

impl Drop for TableTurn<'_> {
    fn drop(&mut self) {
        self.0.members().turns.retain(|(_, ticket)| *ticket != self.1);
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.scheduler.members().jobs.remove(&self.name);
    }
}

/// Cancels a Ballista job, and has its shuffle files removed, however the wait for it ends.
struct Submitted {
    scheduler: Arc<Scheduler>,
    job: JobId,
    is_over: bool,
}

impl Submitted {
    /// Where the parts of the result are.
    async fn end(&mut self, mut statuses: mpsc::Receiver<JobStatus>) -> Result<Vec<PartitionLocation>> {
        while !self.scheduler.members().ledger.is_deadly(self.job.as_ref()) {
            let Ok(status) = tokio::time::timeout(Duration::from_millis(250), statuses.recv()).await else { continue };
            let parts = match status.ok_or_else(|| Error::internal("the scheduler dropped a job"))?.status {
                Some(Status::Successful(job)) => Ok(job.partition_location),
                Some(Status::Failed(job)) => Err(carried_error(&job.error)),
                _ => continue,
            };
            self.is_over = true;
            return parts;
        }
        fail!(
            Storage,
            "{MOST_LOSSES} workers died or froze while running the same task. If they ran out of memory, lower their \
             --memory or --slots"
        )
    }
}

impl Drop for Submitted {
    fn drop(&mut self) {
        let (scheduler, job, is_over) = (self.scheduler.clone(), self.job.clone(), self.is_over);
        tokio::spawn(async move {
            if !is_over {
                let _ = scheduler.ballista.cancel_job(job.clone()).await;
            }
            scheduler.members().ledger.forget(job.as_ref());
            scheduler.ballista.state.executor_manager.clean_up_job_data(job);
        });
    }
}

impl Seat {
    pub(super) fn new(
        scheduler: &Arc<Scheduler>,
        job_id: &str,
        control: &Arc<Control>,
        announce: impl Fn(&str) + Send + Sync + 'static,
    ) -> Self {
        let name = dredge_common::network::seat_name(job_id);
        scheduler.members().jobs.insert(name.clone(), control.clone());
        Self { name, scheduler: scheduler.clone(), control: control.clone(), announce: Box::new(announce) }
    }

    fn wait_until<T>(&self, phase: &str, is_ready: impl Fn(&mut Members) -> Option<T>) -> Result<T> {
        loop {
            if let Some(value) = is_ready(&mut self.scheduler.members()) {
                return Ok(value);
            }
            self.control.begin(phase, 0);
            self.control.check()?;
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// Waits for a worker, and returns the memory that any one task can count on.
    pub fn task_memory(&self) -> Result<u64> {
        self.wait_until(WAITING_FOR_A_WORKER, |members| {
            members.workers.values().map(|worker| worker.memory / worker.slots as u64).min()
        })
    }

    /// Jobs that rewrite one table would undo each other's work, so they take turns, in the order that they ask.
    pub fn turn_at(&self, table: String) -> Result<TableTurn<'_>> {
        let turn = TableTurn(&self.scheduler, uuid::Uuid::new_v4());
        self.scheduler.members().turns.push((table.clone(), turn.1));
        self.wait_until("waiting for another job on the table", |members| {
            members.turns.iter().find(|(other, _)| *other == table).filter(|(_, first)| *first == turn.1).map(drop)
        })?;
        self.control.begin("planning", 0);
        Ok(turn)
    }

    /// Of all the workers together.
    pub fn slots(&self) -> usize {
        self.scheduler.members().workers.values().map(|worker| worker.slots).sum::<usize>().max(1)
    }

    /// How many of its tasks a job offers the cluster at once: enough to fill it, should no other want a slot.
    pub fn share(&self) -> usize {
        self.slots() + 1
    }

    /// Adapts a session to what Ballista can run.
    pub fn configure(&self, config: SessionConfig) -> SessionConfig {
        let mut config = config
            .with_option_extension(ballista_core::config::BallistaConfig::default())
            .with_target_partitions(self.slots().max(2));
        config.options_mut().optimizer.enable_physical_uncorrelated_scalar_subquery = false;
        config
            .set_str("ballista.scheduler.max_partitions_per_task", "1")
            .with_ballista_grpc_client_max_message_size(LARGEST_MESSAGE)
    }

    /// Runs a plan on the workers.
    pub fn stream(self: Arc<Self>, plan: Arc<dyn ExecutionPlan>, state: &SessionState) -> SendableRecordBatchStream {
        let (schema, context) = (plan.schema(), Arc::new(SessionContext::new_with_state(state.clone())));
        let (sender, receiver) = mpsc::channel(2);
        tokio::spawn(async move {
            let stopped = async {
                while self.control.check().is_ok() && !sender.is_closed() {
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
                self.control.check()
            };
            let result = tokio::select! {
                result = self.run(plan, context, &sender) => result,
                result = stopped => result,
            };
            // The end is a message too, so that a crash here cannot pass for the end of the rows.
            let _ = sender.send(result.map(|()| None)).await;
        });
        let batches = futures::stream::try_unfold(receiver, async |mut receiver| {
            let next = receiver.recv().await.unwrap_or_else(|| Err(Error::internal("a plan was dropped")));
            next.map(|batch| batch.map(|batch| (batch, receiver)))
        });
        Box::pin(RecordBatchStreamAdapter::new(schema, batches.fuse().map_err(Into::into)))
    }

    async fn run(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        context: Arc<SessionContext>,
        sender: &mpsc::Sender<Result<Option<RecordBatch>>>,
    ) -> Result<()> {
        let mut fetched = Ok(());
        for _ in 0..ATTEMPTS {
            let (subscriber, statuses) = mpsc::channel(64);
            let job = self
                .scheduler
                .ballista
                .submit_physical_plan(&self.name, context.clone(), plan.clone(), Some(subscriber))
                .await
                .map_err(Error::internal)?;
            let mut submitted = Submitted { scheduler: self.scheduler.clone(), job, is_over: false };
            let parts = submitted.end(statuses).await;
            let mut has_sent = false;
            fetched = match parts {
                Err(error) if error.message == RESTART => Err(Error::new(Kind::Storage, RESTART)),
                parts => fetch(latest(parts?), sender, &mut has_sent).await,
            };
            if fetched.is_ok() || has_sent {
                break;
            }
        }
        fetched
    }
}

/// In order, and each once: Ballista also lists what a task wrote before its worker was lost.
fn latest(parts: Vec<PartitionLocation>) -> Vec<PartitionLocation> {
    let numbered = parts.into_iter().map(|part| (part.partition_id.as_ref().map(|id| id.partition_id), part));
    numbered.collect::<BTreeMap<_, _>>().into_values().collect()
}

async fn fetch(
    parts: Vec<PartitionLocation>,
    sender: &mpsc::Sender<Result<Option<RecordBatch>>>,
    has_sent: &mut bool,
) -> Result<()> {
    /// A frozen worker never answers, and never hangs up.
    async fn patiently<T, E: std::fmt::Display>(call: impl Future<Output = Result<T, E>>) -> Result<T> {
        let lost =
            |cause: String| Error::new(Kind::Storage, format!("a worker was lost with part of the result: {cause}"));
        let answer = tokio::time::timeout(DEAD_AFTER, call).await;
        answer.map_err(|error| lost(error.to_string()))?.map_err(|error| lost(error.to_string()))
    }
    // The latest batch is held back, so that a result of one batch is passed on whole or not at all.
    let mut held = None;
    for part in parts {
        let layout = part.layout();
        let (worker, partition) =
            part.executor_meta.zip(part.partition_id).ok_or_else(|| Error::internal("a result has no place"))?;
        let advice = |error| {
            let message = format!("{error}\nIf it is running, check its --advertise: {}:{}", worker.host, worker.port);
            Error::new(Kind::Storage, message)
        };
        let mut client = patiently(shuffle_client(&worker.host, worker.port as u16)).await.map_err(advice)?;
        let mut batches =
            patiently(client.fetch_partition(&worker.id, &partition.into(), part.file_id, layout, false)).await?;
        while let Some(batch) = patiently(batches.try_next()).await? {
            if let Some(earlier) = held.replace(batch) {
                *has_sent = true;
                sender.send(Ok(Some(earlier))).await.map_err(Error::internal)?;
            }
        }
    }
    match held {
        Some(last) => sender.send(Ok(Some(last))).await.map_err(Error::internal),
        None => Ok(()),
    }
}
