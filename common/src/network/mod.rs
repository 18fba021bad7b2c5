//! Listening and connecting, for a cluster.

mod leader;
mod tls;

pub use leader::{Coordinators, Leader};
pub use tls::Tls;

use crate::{Error, Kind, Result, fail};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;
use tokio::net::TcpListener;
use tonic::transport::{Channel, Endpoint, Server};

/// Coordinator and workers exchange plans, so they must be the same release.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Plans can hold a MERGE's source, and a batch of rows can be large.
pub const LARGEST_MESSAGE: usize = 1 << 30;

/// The metadata by which a coordinator knows a request that it, or its predecessor, has had before.
pub const IDEMPOTENCY_KEY: &str = "idempotency-key";

const PING_EVERY: Duration = Duration::from_secs(2);
const ANSWER_WITHIN: Duration = Duration::from_secs(6);

/// Of every URL in this process's cluster.
pub fn scheme() -> &'static str {
    if Tls::own().is_some() { "https" } else { "http" }
}

/// The name that a job's tasks carry. It is new for each run, and tells workers the job's id for their logs.
pub fn seat_name(job_id: &str) -> String {
    format!("{job_id}/{}", uuid::Uuid::new_v4())
}

pub fn job_of_seat(name: &str) -> &str {
    name.split_once('/').map_or(name, |(job_id, _)| job_id)
}

/// Any address but loopback needs mutual TLS, or has to be asked for.
pub async fn listen(address: &str, is_insecure: bool) -> Result<TcpListener> {
    let unusable = |error| Error::new(Kind::Request, format!("cannot listen on {address}: {error}"));
    let addresses: Vec<_> = tokio::net::lookup_host(address).await.map_err(unusable)?.collect();
    if !is_insecure && Tls::own().is_none() && !addresses.iter().all(|address| address.ip().is_loopback()) {
        fail!(
            Request,
            "{address} is not a loopback address, and whoever reaches it could read and write all that this process can. \
             Pass --tls-cert, --tls-key and --tls-ca or, if the network itself is safe, --insecure"
        );
    }
    TcpListener::bind(&addresses[..]).await.map_err(unusable)
}

/// The host, as a URL spells it, and the port at which others reach a listener.
pub fn advertised(given: Option<&str>, listening: SocketAddr) -> Result<(String, u16)> {
    if given.is_none() && listening.ip().is_unspecified() {
        fail!(Request, "others cannot reach this process at {}; give its host with --advertise", listening.ip());
    }
    let given = given.map_or_else(|| listening.ip().to_string(), String::from);
    let authority = given.parse::<Ipv6Addr>().map_or(given, |address| format!("[{address}]"));
    let url = url::Url::parse(&format!("tcp://{authority}")).ok().filter(|_| !authority.contains(['/', '@', '?', '#']));
    let found = url.and_then(|url| Some((url.host_str()?.to_string(), url.port().unwrap_or(listening.port()))));
    found.ok_or_else(|| Error::new(Kind::Request, format!("--advertise takes HOST or HOST:PORT, not '{authority}'")))
}

/// With TLS, it serves only those who show a certificate from the cluster's authority.
pub fn server() -> Result<Server> {
    Tls::own().map_or_else(|| Ok(Server::builder()), Tls::server)
}

/// Checks a URL that was given with `flag`. `tls` is used if its scheme is https.
pub fn endpoint(flag: &str, url: &str, tls: Option<&Tls>) -> Result<Endpoint> {
    let is_bare = |url: &url::Url| url.username().is_empty() && url.password().is_none() && url.path() == "/";
    let scheme = url::Url::parse(url).ok().filter(is_bare).map(|url| url.scheme().to_string());
    let endpoint = Endpoint::from_shared(url.to_string()).map(|endpoint| endpoint.connect_timeout(ANSWER_WITHIN));
    match (endpoint, scheme.as_deref(), tls) {
        (Ok(endpoint), Some("http"), _) => Ok(endpoint),
        (Ok(endpoint), Some("https"), Some(tls)) => tls.secure(endpoint),
        (Ok(_), Some("https"), None) => fail!(Request, "{flag} {url} needs --tls-cert, --tls-key and --tls-ca"),
        _ => fail!(Request, "{flag} takes URLs like http://host:port or https://host:port, split by commas"),
    }
}

pub fn is_loopback(endpoint: &Endpoint) -> bool {
    let host = endpoint.uri().host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// The way to a coordinator or a worker. It notices a silent peer within ten seconds.
pub fn peer(url: &str) -> Result<Endpoint> {
    let endpoint = endpoint("--coordinator", url, Tls::own())?;
    if endpoint.uri().scheme_str() != Some(scheme()) {
        fail!(Request, "{url} is not encrypted; with --tls-cert, a coordinator's URL starts with https://");
    }
    Ok(endpoint.http2_keep_alive_interval(PING_EVERY).keep_alive_timeout(ANSWER_WITHIN))
}

/// A connection to a coordinator that is made when first used.
pub fn channel(url: &str) -> Result<Channel> {
    Ok(peer(url)?.connect_lazy())
}

/// An error of the transport says what happened only in its innermost cause.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    match (error.source(), error.downcast_ref::<tonic::Status>()) {
        (Some(cause), _) => root_cause(cause),
        (None, Some(status)) => status.message().into(),
        (None, None) => error.to_string(),
    }
}
