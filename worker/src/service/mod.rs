//! `dredge worker`: a Ballista executor in pull mode, with the shuffle's port and a heartbeat of our own.
//!
//! If a poll fails, its task statuses or its new tasks are lost, and Ballista would wait for them for
//! ever. So the worker then takes a new identity. The old one is declared dead, and its tasks run again.
//! It follows a new leader in the same way.

mod jobs;
mod shuffle;
mod stage;

pub use shuffle::shuffle_client;
pub use stage::carried_error;

use crate::Resources;
use crate::node::Codec;
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use ballista_core::serde::protobuf::{ExecutorRegistration, ExecutorStoppedParams};
use ballista_core::serde::scheduler::{ExecutorOperatingSystemSpecification, ExecutorSpecification};
use ballista_core::serde::{BallistaCodec, BallistaLogicalExtensionCodec};
use ballista_executor::executor::Executor;
use datafusion::execution::SessionState;
use datafusion::prelude::SessionConfig;
use dredge_common::network::{self, Coordinators, LARGEST_MESSAGE};
use dredge_common::{Error, Kind, Result};
use futures::FutureExt;
use jobs::Jobs;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;
use tonic::codegen::{Service, http};
use tonic::transport::Channel;

const HEARTBEAT: Duration = Duration::from_millis(250);
/// How long a worker looks for a leader before it says that it finds none.
const ELECTION: Duration = Duration::from_secs(15);
const LEAVE_WITHIN: Duration = Duration::from_secs(5);

pub struct WorkerOptions {
    /// URLs, split by commas.
    pub coordinator: String,
    pub slots: usize,
    /// For the shuffle.
    pub listen: String,
    /// The host, and perhaps the port, that the coordinator and other workers use, if not the one listened on.
    pub advertise: Option<String>,
    pub is_insecure: bool,
}

/// A connection that tells when a call has failed.
#[derive(Clone)]
struct Watched(Channel, Arc<Notify>);

impl Service<http::Request<tonic::body::Body>> for Watched {
    type Response = http::Response<tonic::body::Body>;
    type Error = tonic::transport::Error;
    type Future = futures::future::BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, context: &mut std::task::Context<'_>) -> std::task::Poll<Result<(), Self::Error>> {
        self.0.poll_ready(context)
    }

    fn call(&mut self, request: http::Request<tonic::body::Body>) -> Self::Future {
        let failed = self.1.clone();
        let watch = move |response: &Result<Self::Response, Self::Error>| {
            // A status among the headers is an error's; a success has it in the trailers.
            if !response.as_ref().is_ok_and(|response| !response.headers().contains_key("grpc-status")) {
                failed.notify_one();
            }
        };
        self.0.call(request).inspect(watch).boxed()
    }
}

struct Worker<'a> {
    resources: &'a Resources,
    state: &'a SessionState,
    slots: usize,
    host: String,
    port: u16,
    shuffle_dir: String,
}

/// Runs tasks until the resources' control is interrupted. `state` has the functions that plans use.
pub async fn serve(
    options: &WorkerOptions,
    resources: &Resources,
    state: &SessionState,
    log: &dyn Fn(String),
) -> Result<()> {
    let coordinators = Coordinators::new(&options.coordinator)?;
    let listener = network::listen(&options.listen, options.is_insecure).await?;
    let address = listener.local_addr()?;
    let (host, port) = network::advertised(options.advertise.as_deref(), address)?;
    let folder = tempfile::Builder::new().prefix("dredge-shuffle-").tempdir_in(&resources.spill_dir)?;
    let shuffle_dir = folder.path().display().to_string();
    shuffle::serve(listener, &shuffle_dir)?;
    let worker = Worker { resources, state, slots: options.slots, host, port, shuffle_dir };
    let mut is_reported = false;
    while resources.control.check().is_ok() {
        let joined = async {
            let leader = coordinators.leader(ELECTION, &resources.control).await?;
            let jobs = Arc::new(Jobs::new(resources, leader.channel.clone(), options.slots));
            jobs.heartbeat().await?;
            log(format!("joined {} with {} slots; shuffle on {address}", leader.url, options.slots));
            is_reported = false;
            worker.work(&leader.channel, &jobs).await
        };
        let ended = joined.await;
        // The files of an identity count as lost with it, and nobody will ask for their removal.
        for job in std::fs::read_dir(folder.path()).into_iter().flatten().flatten() {
            let _ = tokio::fs::remove_dir_all(job.path()).await;
        }
        match ended {
            Err(error) if error.kind == Kind::Request => return Err(error),
            Err(Error { kind: Kind::Interrupted(_), .. }) => {}
            Err(error) if !std::mem::replace(&mut is_reported, true) => {
                log(format!("waiting for a coordinator: {error}"))
            }
            _ => {}
        }
        tokio::time::sleep(HEARTBEAT).await;
    }
    Ok(())
}

impl Worker<'_> {
    fn executor(&self, jobs: &Arc<Jobs>) -> Executor {
        let registration = ExecutorRegistration {
            id: jobs.worker.clone(),
            host: Some(self.host.clone()),
            port: self.port.into(),
            // Only push mode has a second port. Calls to this one are refused, and do no harm.
            grpc_port: self.port.into(),
            specification: Some(ExecutorSpecification::default().with_vcores(self.slots as u32).into()),
            os_info: Some(ExecutorOperatingSystemSpecification::default().into()),
            ballista_protocol_version: ballista_core::BALLISTA_PROTOCOL_VERSION,
        };
        let environment = self.state.runtime_env().clone();
        Executor::new(
            registration,
            &self.shuffle_dir,
            Arc::new(move |_| Ok(environment.clone())),
            Arc::new(|| {
                SessionConfig::new_with_ballista()
                    .with_ballista_override_create_grpc_client_endpoint(shuffle::connections())
            }),
            Arc::new(self.state.into()),
            Arc::new(ballista_executor::metrics::LoggingMetricsCollector::default()),
            self.slots,
            Arc::new(stage::Stages::new(jobs)),
        )
    }

    /// Works under one identity, until contact is lost or the process is asked to stop.
    async fn work(&self, channel: &Channel, jobs: &Arc<Jobs>) -> Result<()> {
        let failed = Arc::new(Notify::new());
        let scheduler = SchedulerGrpcClient::new(Watched(channel.clone(), failed.clone()));
        let scheduler = scheduler.max_decoding_message_size(LARGEST_MESSAGE).max_encoding_message_size(LARGEST_MESSAGE);
        let known = jobs.clone();
        let nodes = Codec::new(move |context| known.resources(&context.session_id()));
        let codec: BallistaCodec =
            BallistaCodec::new(Arc::new(BallistaLogicalExtensionCodec::default()), Arc::new(nodes));
        let health = ballista_executor::health::ExecutorHealth::new();
        let polling = tokio::spawn(ballista_executor::execution_loop::poll_loop(
            scheduler.clone(),
            Arc::new(self.executor(jobs)),
            codec,
            None,
            None,
            health,
        ));
        let beating = async {
            while self.resources.control.check().is_ok() && !polling.is_finished() {
                tokio::time::sleep(HEARTBEAT).await;
                jobs.heartbeat().await?;
            }
            Ok(())
        };
        let ended = tokio::select! {
            ended = beating => ended,
            never = jobs.attend() => match never {},
            () = failed.notified() => Err(Error::new(Kind::Storage, "a poll for work failed")),
        };
        // Polling stops first, so that the tasks are handed back and not reported as failed.
        polling.abort();
        let stopping = jobs.stop();
        let (mut scheduler, jobs) = (scheduler, jobs.clone());
        let farewell = tokio::spawn(async move {
            let _ = jobs.heartbeat().await;
            let stopped = ExecutorStoppedParams { executor_id: jobs.worker.clone(), reason: "it left".into() };
            let _ = scheduler.executor_stopped(stopped).await;
        });
        // A worker that goes on must not wait for a coordinator that may be frozen.
        if self.resources.control.check().is_err() {
            let _ = tokio::time::timeout(LEAVE_WITHIN, futures::future::join(stopping, farewell)).await;
        }
        ended
    }
}
