//! What passes between the workers and Ballista's scheduler.
//!
//! Only a worker's two calls are let through: Ballista's others would run plans that `--allow-path`
//! never sees. On the way, each attempt at a task is noted, and a task that failed on one worker is
//! steered to another.

use super::server::Node;
use crate::job::now;
use ballista_core::serde::protobuf::scheduler_grpc_server::SchedulerGrpc;
use ballista_core::serde::protobuf::{
    ExecutorStoppedParams, ExecutorStoppedResult, PollWorkParams, PollWorkResult, TaskDefinition, TaskStatus,
    task_status,
};
use dredge_common::network::LARGEST_MESSAGE;
use dredge_worker::service::carried_error;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};
use tonic::body::Body;
use tonic::codegen::{BoxFuture, Service, http};
use tonic::server::{Grpc, NamedService, UnaryService};
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;

const LARGEST_POLL: usize = 64 << 20;
/// Of all jobs together.
const REMEMBERED_ATTEMPTS: usize = 20_000;
/// How long a failed task waits for another worker to have a free slot.
const REST: Duration = Duration::from_secs(10);

#[derive(Debug, Clone)]
pub struct TaskAttempt {
    /// The same for every attempt at one task.
    pub task: String,
    /// How often the task had failed before.
    pub attempt: u32,
    pub worker: String,
    pub started_ms: i64,
    pub ended_ms: Option<i64>,
    pub error: Option<String>,
}

/// Each attempt is kept with the name of its job's seat.
#[derive(Default)]
pub struct Ledger {
    /// By Ballista's job, stage and task.
    running: HashMap<(String, u32, u32), (String, TaskAttempt)>,
    ended: VecDeque<(String, TaskAttempt)>,
    /// A worker gets nothing until another has taken a task of each Ballista job that it failed.
    resting: HashMap<(String, String), Instant>,
    /// Of the workers' shuffle ports.
    pub addresses: HashMap<String, String>,
}

impl Ledger {
    pub fn attempts(&self, seat: &str) -> Vec<TaskAttempt> {
        let all = self.ended.iter().chain(self.running.values());
        let mut own: Vec<_> = all.filter(|(name, _)| name == seat).map(|(_, attempt)| attempt.clone()).collect();
        own.sort_by_key(|attempt| attempt.started_ms);
        own
    }

    pub fn running_on(&self, worker: &str) -> usize {
        self.running.values().filter(|(_, attempt)| attempt.worker == worker).count()
    }

    fn is_resting(&self, worker: &str) -> bool {
        self.resting.keys().any(|(resting, _)| resting == worker)
    }

    fn end(&mut self, (seat, attempt): (String, TaskAttempt), error: Option<String>) {
        super::logbook::attempt_ended(&seat, &attempt, error.as_deref());
        if self.ended.len() == REMEMBERED_ATTEMPTS {
            self.ended.pop_front();
        }
        self.ended.push_back((seat, TaskAttempt { ended_ms: Some(now()), error, ..attempt }));
    }

    /// Forgets the workers that are gone.
    pub fn sweep(&mut self, is_alive: impl Fn(&str) -> bool) {
        self.addresses.retain(|worker, _| is_alive(worker));
        self.resting.retain(|(worker, _), since| is_alive(worker) && since.elapsed() < REST);
        let lost: Vec<_> = self.running.extract_if(|_, (_, attempt)| !is_alive(&attempt.worker)).collect();
        lost.into_iter().for_each(|(_, attempt)| self.end(attempt, Some("its worker left or was lost".into())));
    }

    fn reported(&mut self, worker: &str, status: &TaskStatus, is_wanted: impl Fn(&str) -> bool) {
        let failure = match &status.status {
            Some(task_status::Status::Failed(failure)) => Some(failure),
            Some(task_status::Status::Successful(_)) => None,
            _ => return,
        };
        let Some(attempt) = self.running.remove(&(status.job_id.clone(), status.stage_id, status.task_id)) else {
            return;
        };
        if failure.is_some_and(|failure| failure.retryable) && is_wanted(&attempt.0) {
            self.resting.insert((worker.into(), status.job_id.clone()), Instant::now());
        }
        self.end(attempt, failure.map(|failure| carried_error(&failure.error).message));
    }

    fn handed_out(&mut self, worker: &str, task: &TaskDefinition) {
        self.resting.retain(|(_, job), _| *job != task.job_id);
        let partition = task.global_output_partition_ids.first().unwrap_or(&0);
        let attempt = TaskAttempt {
            task: format!("{}/{}/{partition}", task.job_id, task.stage_id),
            attempt: task.task_attempt_num,
            worker: worker.into(),
            started_ms: now(),
            ended_ms: None,
            error: None,
        };
        self.running.insert((task.job_id.clone(), task.stage_id, task.task_id), (task.session_id.clone(), attempt));
    }
}

async fn poll(node: Arc<Node>, mut request: Request<PollWorkParams>) -> Result<Response<PollWorkResult>, Status> {
    node.queue()?;
    let poll = request.get_mut();
    let whole = poll.metadata.as_ref().filter(|worker| worker.specification.is_some() && worker.os_info.is_some());
    let Some((worker, host, port)) =
        whole.and_then(|worker| Some((worker.id.clone(), worker.host.clone()?, worker.port)))
    else {
        return Err(Status::invalid_argument("a poll must describe its worker"));
    };
    {
        let (members, mut ledger) = (node.site.scheduler.members(), node.ledger());
        ledger.addresses.entry(worker.clone()).or_insert_with(|| format!("{host}:{port}"));
        for status in &poll.task_status {
            ledger.reported(&worker, status, |seat| members.jobs.get(seat).is_some_and(|job| job.check().is_ok()));
        }
        ledger.sweep(|worker| members.workers.contains_key(worker));
        if ledger.is_resting(&worker) && !members.workers.keys().all(|worker| ledger.is_resting(worker)) {
            poll.num_free_vcores = 0;
        }
    }
    let response = node.site.scheduler.ballista.poll_work(request).await?;
    response.get_ref().tasks.iter().for_each(|task| node.ledger().handed_out(&worker, task));
    Ok(response)
}

#[derive(Clone)]
pub struct Dispatch(pub Arc<Node>);

impl NamedService for Dispatch {
    const NAME: &'static str = "ballista.protobuf.SchedulerGrpc";
}

impl Service<http::Request<Body>> for Dispatch {
    type Response = http::Response<Body>;
    type Error = std::convert::Infallible;
    type Future = BoxFuture<Self::Response, Self::Error>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        let dispatch = self.clone();
        match request.uri().path().rsplit('/').next() {
            Some("PollWork") => Box::pin(async move {
                let mut grpc = Grpc::new(ProstCodec::<PollWorkResult, PollWorkParams>::default())
                    .apply_max_message_size_config(Some(LARGEST_POLL), Some(LARGEST_MESSAGE));
                Ok(grpc.unary(dispatch, request).await)
            }),
            Some("ExecutorStopped") => Box::pin(async move {
                let mut grpc = Grpc::new(ProstCodec::<ExecutorStoppedResult, ExecutorStoppedParams>::default());
                Ok(grpc.unary(dispatch, request).await)
            }),
            _ => Box::pin(async { Ok(Status::unimplemented("jobs are submitted through dredge.v1.Jobs").into_http()) }),
        }
    }
}

impl UnaryService<PollWorkParams> for Dispatch {
    type Response = PollWorkResult;
    type Future = BoxFuture<Response<PollWorkResult>, Status>;

    fn call(&mut self, request: Request<PollWorkParams>) -> Self::Future {
        Box::pin(poll(self.0.clone(), request))
    }
}

impl UnaryService<ExecutorStoppedParams> for Dispatch {
    type Response = ExecutorStoppedResult;
    type Future = BoxFuture<Response<ExecutorStoppedResult>, Status>;

    fn call(&mut self, request: Request<ExecutorStoppedParams>) -> Self::Future {
        let scheduler = self.0.site.scheduler.clone();
        Box::pin(async move { scheduler.ballista.executor_stopped(request).await })
    }
}
