//! The shuffle's port, and connections to that of other workers.

use arrow_flight::flight_service_server::FlightServiceServer;
use ballista_core::client::BallistaClient;
use ballista_core::client_pool::{BallistaClientPool, PooledClient};
use ballista_core::error::BallistaError;
use ballista_core::extension::{BallistaConfigGrpcEndpoint, EndpointOverrideFn};
use ballista_core::utils::GrpcClientConfig;
use ballista_executor::flight_service::BallistaFlightService;
use dredge_common::Result;
use dredge_common::network::{self, LARGEST_MESSAGE};
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tokio::net::TcpListener;
use tonic::transport::Endpoint;
use tonic::transport::server::TcpIncoming;

/// Of a file that is under way, so that a distant worker's latency does not limit the rate.
const WINDOW_BYTES: u32 = 16 << 20;
const IDLE_CONNECTIONS: usize = 128;

/// Serves the files in `folder`, for as long as the process lives.
pub fn serve(listener: TcpListener, folder: &str) -> Result<()> {
    let files =
        FlightServiceServer::new(BallistaFlightService::new(folder.into())).max_encoding_message_size(LARGEST_MESSAGE);
    let connections = TcpIncoming::from(listener).with_nodelay(Some(true));
    tokio::spawn(network::server()?.add_service(files).serve_with_incoming(connections));
    Ok(())
}

/// Replaces Ballista's way to a worker by ours, which has this process's certificates and notices a
/// frozen peer. No setting that comes with a task can then turn TLS off.
pub fn connections() -> EndpointOverrideFn {
    Arc::new(|endpoint: Endpoint| {
        let authority = endpoint.uri().authority().map_or("", |authority| authority.as_str());
        let endpoint = network::peer(&format!("{}://{authority}", network::scheme()))?;
        Ok(endpoint.initial_stream_window_size(WINDOW_BYTES).initial_connection_window_size(4 * WINDOW_BYTES))
    })
}

/// For fetching a result or a shuffle's block from the worker that holds it.
pub async fn shuffle_client(host: &str, port: u16) -> Result<BallistaClient, BallistaError> {
    let connections = Arc::new(BallistaConfigGrpcEndpoint::new(connections()));
    BallistaClient::try_new(host, port, LARGEST_MESSAGE, false, Some(connections), 1, 100, 0, 0).await
}

/// Keeps the latest connections to other workers, or every block of a shuffle would cost a TLS handshake.
#[derive(Clone, Default)]
pub struct Pool(Arc<Mutex<Idle>>);

/// With the host and the port of each, oldest first.
type Idle = VecDeque<(String, u16, BallistaClient)>;

impl Pool {
    fn idle(&self) -> MutexGuard<'_, Idle> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take(&self, host: &str, port: u16) -> Option<BallistaClient> {
        let mut idle = self.idle();
        let index = idle.iter().rposition(|peer| peer.0 == host && peer.1 == port)?;
        idle.remove(index).map(|peer| peer.2)
    }

    fn keep(&self, host: String, port: u16, client: BallistaClient) {
        let mut idle = self.idle();
        if idle.len() == IDLE_CONNECTIONS {
            idle.pop_front();
        }
        idle.push_back((host, port, client));
    }
}

impl std::fmt::Debug for Pool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("dredge's connections")
    }
}

#[async_trait::async_trait]
impl BallistaClientPool for Pool {
    async fn acquire(
        &self,
        host: &str,
        port: u16,
        _: &GrpcClientConfig,
        _: Option<Arc<BallistaConfigGrpcEndpoint>>,
    ) -> Result<PooledClient, BallistaError> {
        let client = match self.take(host, port) {
            Some(client) => client,
            None => shuffle_client(host, port).await?,
        };
        let (pool, host) = (self.clone(), host.to_string());
        Ok(PooledClient::new(client, Box::new(move |client| pool.keep(host, port, client))))
    }

    async fn evict_idle(&self) {
        self.idle().clear();
    }
}
