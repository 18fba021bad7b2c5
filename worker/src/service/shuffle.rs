//! The shuffle's port, and connections to that of other workers.

use arrow_flight::flight_service_server::FlightServiceServer;
use ballista_core::client::BallistaClient;
use ballista_core::error::BallistaError;
use ballista_core::extension::{BallistaConfigGrpcEndpoint, EndpointOverrideFn};
use ballista_executor::flight_service::BallistaFlightService;
use dredge_common::Result;
use dredge_common::network::{self, LARGEST_MESSAGE};
use std::sync::Arc;
use tokio::net::TcpListener;
use tonic::transport::Endpoint;
use tonic::transport::server::TcpIncoming;

/// Of a file that is under way, so that a distant worker's latency does not limit the rate.
const WINDOW_BYTES: u32 = 16 << 20;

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

/// For fetching a result from the worker that holds it.
pub async fn shuffle_client(host: &str, port: u16) -> Result<BallistaClient, BallistaError> {
    let connections = Arc::new(BallistaConfigGrpcEndpoint::new(connections()));
    BallistaClient::try_new(host, port, LARGEST_MESSAGE, false, Some(connections), 1, 100, 0, 0).await
}
