//! `dredge coordinator`: the job API, health checks, heartbeats and Ballista's scheduler, on one port.

use super::api::PROGRESS_EVERY;
use super::dispatch::Dispatch;
use super::election::Election;
use super::etcd::{Etcd, EtcdOptions};
use super::monitor::Monitor;
use super::queue::{Queue, Site};
use super::scheduler::Scheduler;
use dredge_common::network;
use dredge_common::{Error, Result};
use dredge_proto::api::election_server::ElectionServer;
use dredge_proto::api::jobs_server::JobsServer;
use dredge_proto::api::workers_server::WorkersServer;
use dredge_worker::Resources;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::runtime::{Handle, Runtime};
use tonic::Status;
use tonic::transport::server::TcpIncoming;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};

const LARGEST_REQUEST: usize = 4 << 20;

pub struct CoordinatorOptions {
    pub listen: String,
    /// The host, and perhaps the port, that the other coordinators send clients to.
    pub advertise: Option<String>,
    pub is_insecure: bool,
    /// If there are any, jobs can reach nothing outside these.
    pub allowed_paths: Vec<String>,
    pub task_timeout: Duration,
    pub etcd: Option<EtcdOptions>,
}

/// What a coordinator last saw of the election.
#[derive(Default)]
pub struct View {
    /// While it leads.
    queue: Option<Arc<Queue>>,
    /// The URL of another coordinator that leads.
    pub leader: Option<String>,
    pub coordinators: Vec<String>,
}

/// What the services of one coordinator share.
pub struct Node {
    pub site: Arc<Site>,
    pub url: String,
    pub is_durable: bool,
    pub task_timeout: Duration,
    health: HealthReporter,
    view: Mutex<View>,
}

impl Node {
    pub fn view(&self) -> MutexGuard<'_, View> {
        self.view.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails from the moment that the lease runs out, whether or not the election has noticed.
    pub fn queue(&self) -> Result<Arc<Queue>, Status> {
        let view = self.view();
        view.queue.clone().filter(|queue| queue.is_led()).ok_or_else(|| {
            let leader = view.leader.as_ref().map(|url| format!("; {url} does")).unwrap_or_default();
            Status::unavailable(format!("this coordinator does not lead{leader}"))
        })
    }

    /// Starts or stops leading, and returns the queue that it had.
    pub async fn lead(&self, queue: Option<Arc<Queue>>) -> Option<Arc<Queue>> {
        match queue {
            Some(_) => self.health.set_serving::<JobsServer<Self>>().await,
            None => self.health.set_not_serving::<JobsServer<Self>>().await,
        }
        std::mem::replace(&mut self.view().queue, queue)
    }

    pub async fn stop_asked(&self) {
        while self.site.resources.control.check().is_ok() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}

/// One that has its port, and has yet to serve.
pub struct Coordinator {
    node: Arc<Node>,
    listener: TcpListener,
    /// With the length of its lease.
    etcd: Option<(Etcd, Duration)>,
    /// The election has a thread to itself, so that no query can keep a lease from being renewed.
    election: Runtime,
}

impl Coordinator {
    pub fn bind(options: &CoordinatorOptions, resources: Resources, log: fn(String)) -> Result<Self> {
        let resolved = |path: &String| resources.stores.locate(path).map(|location| location.resolved());
        let allowed_paths = options.allowed_paths.iter().map(resolved).collect::<Result<_>>()?;
        let election = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let connect = |etcd: &EtcdOptions| {
            Etcd::new(etcd, options.is_insecure, election.handle().clone()).map(|client| (client, etcd.lease))
        };
        let etcd = options.etcd.as_ref().map(connect).transpose()?;
        let (runtime, resources) = (crate::sql::runtime(resources.threads)?, Arc::new(resources));
        let listener = runtime.block_on(network::listen(&options.listen, options.is_insecure))?;
        let address = listener.local_addr()?;
        let reached_at = match etcd.is_some() || options.advertise.is_some() {
            true => network::advertised(options.advertise.as_deref(), address)
                .map(|(host, port)| format!("{host}:{port}"))?,
            false => address.to_string(),
        };
        let scheduler = runtime.block_on(Scheduler::start(resources.clone()))?;
        let node = Node {
            site: Arc::new(Site { scheduler, resources, runtime, allowed_paths, log }),
            url: format!("{}://{reached_at}", network::scheme()),
            is_durable: etcd.is_some(),
            task_timeout: options.task_timeout,
            health: HealthReporter::new(),
            view: Mutex::default(),
        };
        election.block_on(node.lead(etcd.is_none().then(|| Queue::in_memory(&node.site))));
        log(format!("listening on {}://{address}", network::scheme()));
        Ok(Self { node: Arc::new(node), listener, etcd, election })
    }

    pub fn monitor(&self) -> Monitor {
        Monitor(self.node.clone())
    }

    /// The one that its port is served on.
    pub fn runtime(&self) -> &Handle {
        &self.node.site.runtime
    }

    /// Serves until the resources' control is interrupted. It then hands its jobs to the next leader or,
    /// without etcd, stops them as a signal would.
    pub fn serve(self) -> Result<()> {
        let Self { node, listener, etcd, election } = self;
        let routes = network::server()?
            .add_service(JobsServer::from_arc(node.clone()).max_decoding_message_size(LARGEST_REQUEST))
            .add_service(WorkersServer::from_arc(node.clone()))
            .add_service(ElectionServer::from_arc(node.clone()))
            .add_service(HealthServer::new(HealthService::from_health_reporter(node.health.clone())))
            .add_service(Dispatch(node.clone()));
        let connections = TcpIncoming::from(listener).with_nodelay(Some(true));
        let serving = node.site.runtime.spawn(routes.serve_with_incoming(connections));
        let leading = async {
            if let Some((etcd, lease)) = etcd {
                let (etcd, last_report) = (Arc::new(etcd), Default::default());
                Election { node: &node, etcd, url: &node.url, lease, last_report }.run().await;
            } else if let Ok(queue) = node.queue() {
                node.stop_asked().await;
                queue.stop();
                queue.idle().await;
            }
            // Watchers get their last events.
            tokio::time::sleep(PROGRESS_EVERY).await;
        };
        election.block_on(async {
            tokio::select! {
                ended = serving => ended.map_err(Error::internal)?.map_err(Error::internal),
                () = leading => Ok(()),
            }
        })
    }
}
