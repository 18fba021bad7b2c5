//! `dredge worker`: a Ballista executor in pull mode, with the shuffle's port and a heartbeat of our own.
//!
//! If a poll fails, its task statuses or its new tasks are lost, and Ballista would wait for them for
//! ever. So the worker then takes a new identity. The old one is declared dead, and its tasks run again.

mod jobs;
mod stage;

pub use stage::carried_error;

use crate::Resources;
use crate::node::Codec;
use arrow_flight::flight_service_server::FlightServiceServer;
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use ballista_core::serde::protobuf::{ExecutorRegistration, ExecutorStoppedParams};
use ballista_core::serde::scheduler::{ExecutorOperatingSystemSpecification, ExecutorSpecification};
use ballista_core::serde::{BallistaCodec, BallistaLogicalExtensionCodec};
use ballista_executor::executor::Executor;
use ballista_executor::flight_service::BallistaFlightService;
use datafusion::execution::SessionState;
use datafusion::prelude::SessionConfig;
use dredge_common::network::{self, LARGEST_MESSAGE};
use dredge_common::{Error, Kind, Result};
use futures::FutureExt;
use jobs::Jobs;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Notify;
use tonic::codegen::{Service, http};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};

const HEARTBEAT: Duration = Duration::from_millis(250);

pub struct WorkerOptions {
    pub coordinator: String,
    pub slots: usize,
    /// For the shuffle.
    pub listen: String,
    /// The host that the coordinator and other workers use, if not the one listened on.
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
    channel: Channel,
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
    let channel = network::channel(&options.coordinator)?;
    let listener = network::listen(&options.listen, options.is_insecure).await?;
    let address = listener.local_addr()?;
    if address.ip().is_unspecified() && options.advertise.is_none() {
        dredge_common::fail!(
            Request,
            "others cannot reach a worker at {}; give its host with --advertise",
            address.ip()
        );
    }
    let folder = tempfile::Builder::new().prefix("dredge-shuffle-").tempdir_in(&resources.spill_dir)?;
    let shuffle_dir = folder.path().display().to_string();
    let shuffle = FlightServiceServer::new(BallistaFlightService::new(shuffle_dir.clone()))
        .max_encoding_message_size(LARGEST_MESSAGE);
    tokio::spawn(
        Server::builder()
            .add_service(shuffle)
            .serve_with_incoming(TcpIncoming::from(listener).with_nodelay(Some(true))),
    );
    let host = options.advertise.clone().unwrap_or_else(|| address.ip().to_string());
    let worker = Worker { resources, state, channel, slots: options.slots, host, port: address.port(), shuffle_dir };
    let mut is_reported = false;
    while resources.control.check().is_ok() {
        let jobs = Arc::new(Jobs::new(resources, worker.channel.clone(), options.slots));
        let ended = match jobs.heartbeat().await {
            Ok(()) => {
                log(format!("joined {} with {} slots; shuffle on {address}", options.coordinator, options.slots));
                is_reported = false;
                worker.work(&jobs).await
            }
            failed => failed,
        };
        match ended {
            Err(error) if error.kind == Kind::Request => return Err(error),
            Err(error) if !std::mem::replace(&mut is_reported, true) => {
                log(format!("waiting for {}: {error}", options.coordinator))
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
            Arc::new(SessionConfig::new_with_ballista),
            Arc::new(self.state.into()),
            Arc::new(ballista_executor::metrics::LoggingMetricsCollector::default()),
            self.slots,
            Arc::new(stage::Stages(jobs.clone())),
        )
    }

    /// Works under one identity, until contact is lost or the process is asked to stop.
    async fn work(&self, jobs: &Arc<Jobs>) -> Result<()> {
        let failed = Arc::new(Notify::new());
        let scheduler = SchedulerGrpcClient::new(Watched(self.channel.clone(), failed.clone()));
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
            () = failed.notified() => Err(Error::new(Kind::Storage, "a poll for work failed")),
        };
        // Polling stops first, so that the tasks are handed back and not reported as failed.
        polling.abort();
        jobs.leave().await;
        let _ = scheduler
            .clone()
            .executor_stopped(ExecutorStoppedParams { executor_id: jobs.worker.clone(), reason: "it left".into() })
            .await;
        ended
    }
}
