//! `dredge coordinator`: the job API, health checks, heartbeats and Ballista's scheduler, on one port.

use super::queue::Submission;
use super::scheduler::{Scheduler, Worker};
use crate::job::identity;
use ballista_core::serde::protobuf::scheduler_grpc_server::SchedulerGrpcServer;
use dredge_common::network::{self, LARGEST_MESSAGE, VERSION};
use dredge_common::{Error, Result};
use dredge_proto::api::jobs_server::{Jobs, JobsServer};
use dredge_proto::api::workers_server::{Workers, WorkersServer};
use dredge_proto::api::{self, Event, event};
use dredge_worker::Resources;
use futures::StreamExt;
use futures::stream::BoxStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use tonic::transport::server::{Server, TcpIncoming};
use tonic::{Request, Response, Status};

const LARGEST_REQUEST: usize = 4 << 20;
const UNFINISHED_JOBS: usize = 256;
const FINISHED_JOBS: usize = 1000;
const PROGRESS_EVERY: Duration = Duration::from_millis(200);
const SIGTERM: u8 = 15;

pub struct CoordinatorOptions {
    pub listen: String,
    pub is_insecure: bool,
    /// If there are any, jobs can reach nothing outside these.
    pub allowed_paths: Vec<String>,
    pub task_timeout: Duration,
}

struct Shared {
    scheduler: Arc<Scheduler>,
    resources: Arc<Resources>,
    allowed_paths: Vec<String>,
    task_timeout: Duration,
    /// Oldest first.
    jobs: Mutex<Vec<Arc<Submission>>>,
    log: fn(String),
}

#[derive(Clone)]
struct Service(Arc<Shared>);

type Reply<T> = Result<Response<T>, Status>;

/// Serves until the resources' control is interrupted, and then stops every job as a signal would.
pub fn serve(options: &CoordinatorOptions, resources: Resources, log: fn(String)) -> Result<()> {
    let resolved = |path: &String| resources.stores.locate(path).map(|location| location.resolved());
    let allowed_paths = options.allowed_paths.iter().map(resolved).collect::<Result<_>>()?;
    let resources = Arc::new(resources);
    crate::sql::runtime(resources.threads)?.block_on(async {
        let listener = network::listen(&options.listen, options.is_insecure).await?;
        let scheduler = Arc::new(Scheduler::start(resources.clone()).await?);
        let ballista = SchedulerGrpcServer::new(scheduler.ballista.clone()).max_decoding_message_size(64 << 20).max_encoding_message_size(LARGEST_MESSAGE);
        let service = Service(Arc::new(Shared { scheduler, resources: resources.clone(), allowed_paths, task_timeout: options.task_timeout, jobs: Mutex::default(), log }));
        let (health, health_service) = tonic_health::server::health_reporter();
        health.set_serving::<JobsServer<Service>>().await;
        log(format!("listening on http://{}", listener.local_addr()?));
        let routes = Server::builder()
            .add_service(JobsServer::new(service.clone()).max_decoding_message_size(LARGEST_REQUEST))
            .add_service(WorkersServer::new(service.clone()))
            .add_service(health_service)
            .add_service(ballista);
        tokio::select! {
            ended = routes.serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true))) => ended.map_err(Error::internal),
            () = service.stopped() => Ok(()),
        }
    })
}

impl Service {
    fn jobs(&self) -> MutexGuard<'_, Vec<Arc<Submission>>> {
        self.0.jobs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn find(&self, id: &str) -> Result<Arc<Submission>, Status> {
        let found = self.jobs().iter().rev().find(|job| job.is_named(id)).cloned();
        found.ok_or_else(|| Status::not_found(format!("this coordinator knows no job '{id}'")))
    }

    async fn stopped(&self) {
        while self.0.resources.control.check().is_ok() || !self.jobs().iter().all(|job| job.is_over()) {
            if self.0.resources.control.check().is_err() {
                self.jobs().iter().for_each(|job| _ = job.control.interrupt(SIGTERM));
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        // Watchers get their last events.
        tokio::time::sleep(PROGRESS_EVERY).await;
    }

    fn start(&self, job: &Arc<Submission>) {
        let (shared, started) = (self.0.clone(), job.clone());
        let run = move || {
            (shared.log)(format!("job {} started", started.id));
            started.run(&shared.scheduler, &shared.resources, &shared.allowed_paths);
            let status = started.status();
            (shared.log)(format!("job {} ended with exit code {} {}", started.id, status.exit_code, status.error));
        };
        if let Err(error) = std::thread::Builder::new().stack_size(crate::STACK_BYTES).spawn(run) {
            job.finish(Err(error.into()));
        }
    }
}

#[tonic::async_trait]
impl Jobs for Service {
    async fn submit(&self, request: Request<api::SubmitRequest>) -> Reply<api::Job> {
        let request = request.into_inner();
        request
            .job_id
            .as_deref()
            .map(identity::check_id)
            .transpose()
            .map_err(|error| Status::invalid_argument(error.message))?;
        if request.command.is_none() {
            return Err(Status::invalid_argument("the request has no command"));
        }
        let mut jobs = self.jobs();
        let unfinished: Vec<&Arc<Submission>> = jobs.iter().filter(|job| !job.is_over()).collect();
        if let Some(running) = unfinished.iter().find(|job| request.job_id.as_ref() == Some(&job.id)) {
            return match running.request.command == request.command && running.request.dry_run == request.dry_run {
                true => Ok(Response::new(running.status())),
                false => {
                    Err(Status::invalid_argument(format!("the job id '{}' is in use for another request", running.id)))
                }
            };
        } else if unfinished.len() >= UNFINISHED_JOBS || self.0.resources.control.check().is_err() {
            return Err(Status::resource_exhausted("the coordinator is full or stopping; try again later"));
        }
        let mut surplus = (jobs.len() - unfinished.len()).saturating_sub(FINISHED_JOBS);
        jobs.retain(|job| {
            let is_forgotten = surplus > 0 && job.is_over();
            surplus -= usize::from(is_forgotten);
            !is_forgotten
        });
        let job = Arc::new(Submission::new(request));
        jobs.push(job.clone());
        self.start(&job);
        Ok(Response::new(job.status()))
    }

    type WatchStream = BoxStream<'static, Result<Event, Status>>;

    async fn watch(&self, request: Request<api::WatchRequest>) -> Reply<Self::WatchStream> {
        let api::WatchRequest { id, takes_rows } = request.into_inner();
        let job = self.find(&id)?;
        let next = move |number: Option<usize>| {
            let job = job.clone();
            async move {
                let (number, mut changes) = (number?, job.changed.subscribe());
                Some(match job.event(number, takes_rows) {
                    Some(event @ Event { kind: Some(event::Kind::Finished(_)), .. }) => (event, None),
                    Some(event) => (event, Some(number + 1)),
                    None => {
                        let is_quiet = tokio::time::timeout(PROGRESS_EVERY, changes.changed()).await.is_err();
                        (
                            Event {
                                kind: job.status().progress.filter(|_| is_quiet).map(event::Kind::Progress),
                                is_last: false,
                            },
                            Some(number),
                        )
                    }
                })
            }
        };
        Ok(Response::new(
            futures::stream::unfold(Some(0), next)
                .filter(|event| std::future::ready(event.kind.is_some()))
                .map(Ok)
                .boxed(),
        ))
    }

    async fn get(&self, request: Request<api::JobName>) -> Reply<api::Job> {
        Ok(Response::new(self.find(&request.get_ref().id)?.status()))
    }

    async fn list(&self, _: Request<api::ListRequest>) -> Reply<api::JobList> {
        Ok(Response::new(api::JobList { jobs: self.jobs().iter().map(|job| job.status()).collect() }))
    }

    async fn cancel(&self, request: Request<api::JobName>) -> Reply<api::Job> {
        let job = self.find(&request.get_ref().id)?;
        job.control.interrupt(SIGTERM);
        Ok(Response::new(job.status()))
    }
}

#[tonic::async_trait]
impl Workers for Service {
    async fn heartbeat(&self, request: Request<api::HeartbeatRequest>) -> Reply<api::HeartbeatReply> {
        let beat = request.into_inner();
        if beat.version != VERSION {
            let message = format!(
                "the worker is dredge {} and the coordinator {VERSION}; run the same release on both",
                beat.version
            );
            return Err(Status::failed_precondition(message));
        }
        let mut members = self.0.scheduler.members();
        members
            .workers
            .insert(beat.worker, Worker { slots: beat.slots as usize, memory: beat.memory, seen: Instant::now() });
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
            allowed_paths: self.0.allowed_paths.clone(),
            task_timeout_seconds: self.0.task_timeout.as_secs(),
        }))
    }
}
