//! Listening and connecting, for a cluster.

use crate::{Error, Kind, Result, fail};
use std::time::Duration;
use tokio::net::TcpListener;
use tonic::transport::{Channel, Endpoint};

/// Coordinator and workers exchange plans, so they must be the same release.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Plans can hold a MERGE's source, and a batch of rows can be large.
pub const LARGEST_MESSAGE: usize = 1 << 30;

/// The ports have neither encryption nor authentication, so any address but loopback must be asked for.
pub async fn listen(address: &str, is_insecure: bool) -> Result<TcpListener> {
    let unusable = |error| Error::new(Kind::Request, format!("cannot listen on {address}: {error}"));
    let addresses: Vec<_> = tokio::net::lookup_host(address).await.map_err(unusable)?.collect();
    if !is_insecure && !addresses.iter().all(|address| address.ip().is_loopback()) {
        fail!(
            Request,
            "{address} is not a loopback address. Whoever reaches it can read and write all that this process can, since \
             dredge has no TLS; if the network itself is safe, pass --insecure"
        );
    }
    TcpListener::bind(&addresses[..]).await.map_err(unusable)
}

/// A connection that is made when first used, and that notices a silent peer within ten seconds.
pub fn channel(url: &str) -> Result<Channel> {
    let is_plain = url::Url::parse(url).is_ok_and(|url| url.scheme() == "http" && url.username().is_empty());
    let Some(endpoint) = Endpoint::from_shared(url.to_string()).ok().filter(|_| is_plain) else {
        fail!(Request, "--coordinator takes a URL like http://127.0.0.1:7878");
    };
    let wait = Duration::from_secs(5);
    Ok(endpoint.connect_timeout(wait).http2_keep_alive_interval(wait).keep_alive_timeout(wait).connect_lazy())
}
