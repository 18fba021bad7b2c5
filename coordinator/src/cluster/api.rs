//! A coordinator's gRPC services: for clients, for workers, and for finding the leader.

use super::queue::Queue;
use super::server::Node;
use super::submission::Submission;
use crate::job::identity;
use dredge_common::network::{IDEMPOTENCY_KEY, VERSION};
use dredge_proto::api::election_server::Election;
use dredge_proto::api::jobs_server::Jobs;
use dredge_proto::api::workers_server::Workers;
use dredge_proto::api::{self, Event, event};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use std::sync::Arc;
use std::time::Duration;
use tonic::{Request, Response, Status};

pub const PROGRESS_EVERY: Duration = Duration::from_millis(200);
const LONGEST_KEY: usize = 128;

type Reply<T> = Result<Response<T>, Status>;

/// Finishes a change to the queue even if the caller hangs up, so that etcd and memory agree.
async fn regardless(change: impl Future<Output = Result<Arc<Submission>, Status>> + Send + 'static) -> Reply<api::Job> {
    let job = tokio::spawn(change).await.map_err(|error| Status::internal(error.to_string()))??;
    Ok(Response::new(job.status()))
}

/// The event with this number or, while there is none, the progress; and the number to ask for next.
async fn event_at(
    queue: &Queue,
    job: &Submission,
    number: usize,
    takes_rows: bool,
) -> Result<(Event, Option<usize>), Status> {
    let mut changes = job.changed.subscribe();
    match job.event(number, takes_rows) {
        Some(event @ Event { kind: Some(event::Kind::Finished(_)), .. }) => Ok((event, None)),
        Some(event) => Ok((event, Some(number + 1))),
        None if !queue.is_led() => Err(Status::unavailable("this coordinator no longer leads")),
        None => {
            let is_quiet = tokio::time::timeout(PROGRESS_EVERY, changes.changed()).await.is_err();
            let kind = job.status().progress.filter(|_| is_quiet).map(event::Kind::Progress);
            Ok((Event { kind, is_last: false }, Some(number)))
        }
    }
}

#[tonic::async_trait]
impl Jobs for Node {
    async fn submit(&self, request: Request<api::SubmitRequest>) -> Reply<api::Job> {
        let key = request.metadata().get(IDEMPOTENCY_KEY).map_or(Ok(""), |key| key.to_str());
        let Some(key) = key.ok().filter(|key| key.len() <= LONGEST_KEY).map(String::from) else {
            return Err(Status::invalid_argument(format!(
                "an {IDEMPOTENCY_KEY} is at most {LONGEST_KEY} ASCII characters"
            )));
        };
        let request = request.into_inner();
        let checked = request.job_id.as_deref().map(identity::check_id).transpose();
        checked.map_err(|error| Status::invalid_argument(error.message))?;
        if request.command.is_none() {
            return Err(Status::invalid_argument(format!("the request has no command that dredge {VERSION} knows")));
        }
        regardless(self.queue()?.submit(request, key)).await
    }

    type WatchStream = BoxStream<'static, Result<Event, Status>>;

    async fn watch(&self, request: Request<api::WatchRequest>) -> Reply<Self::WatchStream> {
        let api::WatchRequest { id, takes_rows } = request.into_inner();
        let queue = self.queue()?;
        let job = queue.find(&id)?;
        let next = move |number: Option<usize>| {
            let (queue, job) = (queue.clone(), job.clone());
            async move {
                let Some(number) = number else { return Ok(None) };
                event_at(&queue, &job, number, takes_rows).await.map(Some)
            }
        };
        let events = futures::stream::try_unfold(Some(0), next);
        Ok(Response::new(events.try_filter(|event| std::future::ready(event.kind.is_some())).boxed()))
    }

    async fn get(&self, request: Request<api::JobName>) -> Reply<api::Job> {
        Ok(Response::new(self.queue()?.find(&request.get_ref().id)?.status()))
    }

    async fn list(&self, _: Request<api::ListRequest>) -> Reply<api::JobList> {
        let jobs = self.queue()?.jobs().iter().map(|job| job.status()).collect();
        Ok(Response::new(api::JobList { jobs }))
    }

    async fn cancel(&self, request: Request<api::JobName>) -> Reply<api::Job> {
        let queue = self.queue()?;
        let job = queue.find(&request.get_ref().id)?;
        regardless(queue.cancel(job)).await
    }
}

#[tonic::async_trait]
impl Election for Node {
    async fn locate(&self, _: Request<api::LocateRequest>) -> Reply<api::Standing> {
        let is_leader = self.queue().is_ok();
        let coordinators = self.view().coordinators.clone();
        Ok(Response::new(api::Standing { is_leader, is_durable: self.is_durable, coordinators }))
    }
}

/// Dropped with a worker's call, when its connection closes.
struct Attendance<'a>(&'a Node, String);

impl Drop for Attendance<'_> {
    fn drop(&mut self) {
        self.0.site.scheduler.members().hung_up(&self.1);
    }
}

#[tonic::async_trait]
impl Workers for Node {
    async fn attend(&self, request: Request<api::WorkerName>) -> Reply<api::WorkerName> {
        let _attendance = Attendance(self, request.into_inner().worker);
        std::future::pending().await
    }

    async fn heartbeat(&self, request: Request<api::HeartbeatRequest>) -> Reply<api::HeartbeatReply> {
        let beat = request.into_inner();
        self.queue()?;
        if beat.version != VERSION {
            let message = format!(
                "the worker is dredge {} and the coordinator {VERSION}; run the same release on both",
                beat.version
            );
            return Err(Status::failed_precondition(message));
        }
        let mut members = self.site.scheduler.members();
        members.heard_from(beat.worker, beat.slots as usize, beat.memory);
        let mut stopped = Vec::new();
        for work in beat.work {
            match members.jobs.get(&work.job).filter(|control| control.check().is_ok()) {
                Some(control) => {
                    control.advance(work.bytes_done);
                    control.count_scanned(work.bytes_scanned);
                }
                None => stopped.push(work.job),
            }
        }
        Ok(Response::new(api::HeartbeatReply {
            stopped,
            allowed_paths: self.site.allowed_paths.clone(),
            task_timeout_seconds: self.task_timeout.as_secs(),
        }))
    }
}
