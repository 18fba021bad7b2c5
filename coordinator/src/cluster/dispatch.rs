//! What passes between the workers and Ballista's scheduler.
//!
//! Only a worker's two calls are let through: Ballista's others would run plans that `--allow-path`
//! never sees. On the way, the end of each attempt at a task is noted.

use super::server::Node;
use ballista_core::serde::protobuf::scheduler_grpc_server::SchedulerGrpc;
use ballista_core::serde::protobuf::{ExecutorStoppedParams, ExecutorStoppedResult, PollWorkParams, PollWorkResult};
use dredge_common::network::LARGEST_MESSAGE;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use tonic::body::Body;
use tonic::codegen::{BoxFuture, Service, http};
use tonic::server::{Grpc, NamedService, UnaryService};
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;

const LARGEST_POLL: usize = 64 << 20;
/// How long the poll of a worker that runs nothing waits for a task. Nothing wakes it for one that is retried.
const IDLE_WAIT: Duration = Duration::from_millis(500);

async fn poll(node: Arc<Node>, request: Request<PollWorkParams>) -> Result<Response<PollWorkResult>, Status> {
    node.queue()?;
    let (mut poll, scheduler) = (request.into_inner(), &node.site.scheduler);
    let whole = poll.metadata.as_ref().filter(|worker| worker.specification.is_some() && worker.os_info.is_some());
    let Some((worker, host, port)) =
        whole.and_then(|worker| Some((worker.id.clone(), worker.host.clone()?, worker.port)))
    else {
        return Err(Status::invalid_argument("a poll must describe its worker"));
    };
    let is_idle = {
        let mut members = scheduler.members();
        if let Some(known) = members.workers.get_mut(&worker) {
            known.address = format!("{host}:{port}");
        }
        poll.task_status.iter().for_each(|status| members.reported(&worker, status));
        poll.num_free_vcores > 0 && members.ledger.running_on(&worker) == 0
    };
    let (deadline, mut jobs_to_clean) = (tokio::time::Instant::now() + IDLE_WAIT, Vec::new());
    loop {
        let (new_work, asked) = (scheduler.new_work.notified(), scheduler.clone());
        let task_status = std::mem::take(&mut poll.task_status);
        let request = Request::new(PollWorkParams { task_status, ..poll.clone() });
        // To its end even if the worker hangs up, so that Ballista and the ledger agree on who has which task.
        let polled = tokio::spawn(async move { asked.ballista.poll_work(request).await });
        let answer = polled.await.map_err(|error| Status::internal(error.to_string()))??.into_inner();
        jobs_to_clean.extend(answer.jobs_to_clean);
        if !answer.tasks.is_empty() {
            // Ballista does not announce a stage that a poll was the first to find.
            scheduler.new_work.notify_waiters();
        } else if is_idle && tokio::time::timeout_at(deadline, new_work).await.is_ok() {
            node.queue()?;
            if tokio::time::Instant::now() < deadline {
                continue;
            }
        }
        return Ok(Response::new(PollWorkResult { tasks: answer.tasks, jobs_to_clean }));
    }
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
