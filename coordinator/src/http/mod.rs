//! `dredge coordinator --http`: probes, metrics, a JSON view of the jobs, and a dashboard over it.
//!
//! Nothing here changes anything. The probes and the dashboard's own files hold no data, and are open to
//! all; `access` guards the rest.

mod access;
mod api;
mod metrics;

use crate::cluster::{Coordinator, Monitor};
use access::Access;
use axum::Router;
use axum::extract::State;
use axum::http::{HeaderValue, StatusCode, header};
use axum::middleware::{from_fn_with_state, map_response};
use axum::response::Response;
use axum::routing::{MethodRouter, get};
use dredge_common::{Error, Kind, Result};
use std::net::{SocketAddr, ToSocketAddrs};
use tokio::net::TcpListener;

/// The page runs no script but its own, even if a user's text should ever reach it as markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// One whose address and token have been checked.
pub struct Server {
    given: String,
    addresses: Vec<SocketAddr>,
    access: Access,
}

impl Server {
    pub fn new(address: &str, token: Option<&str>) -> Result<Self> {
        let unusable = |error| Error::new(Kind::Request, format!("--http takes HOST:PORT, not '{address}': {error}"));
        let addresses: Vec<_> = address.to_socket_addrs().map_err(unusable)?.collect();
        Ok(Self { access: Access::new(&addresses, token)?, addresses, given: address.into() })
    }

    /// Serves until the process ends, and returns where.
    pub fn start(self, coordinator: &Coordinator) -> Result<SocketAddr> {
        let listener = coordinator
            .runtime()
            .block_on(TcpListener::bind(&self.addresses[..]))
            .map_err(|error| Error::new(Kind::Request, format!("cannot listen on --http {}: {error}", self.given)))?;
        let address = listener.local_addr()?;
        let routes = routes(self.access).with_state(coordinator.monitor());
        coordinator.runtime().spawn(axum::serve(listener, routes).into_future());
        Ok(address)
    }
}

fn routes(access: Access) -> Router<Monitor> {
    const SCRIPT: &str = "text/javascript; charset=utf-8";
    Router::new()
        .route("/metrics", get(metrics::page))
        .route("/api/v1/cluster", get(api::cluster))
        .route("/api/v1/jobs", get(api::jobs))
        .route("/api/v1/jobs/{id}", get(api::job))
        .route_layer(from_fn_with_state(access, access::guard))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .route("/", file("text/html; charset=utf-8", include_str!("dashboard/index.html")))
        .route("/style.css", file("text/css; charset=utf-8", include_str!("dashboard/style.css")))
        .route("/main.js", file(SCRIPT, include_str!("dashboard/main.js")))
        .route("/elements.js", file(SCRIPT, include_str!("dashboard/elements.js")))
        .route("/timeline.js", file(SCRIPT, include_str!("dashboard/timeline.js")))
        .route("/graph.js", file(SCRIPT, include_str!("dashboard/graph.js")))
        .fallback(async || api::refusal(StatusCode::NOT_FOUND, "there is no such page; jobs are at /api/v1/jobs"))
        .method_not_allowed_fallback(async || api::refusal(StatusCode::METHOD_NOT_ALLOWED, "this port is read-only"))
        .layer(map_response(with_policy))
}

fn file(kind: &'static str, text: &'static str) -> MethodRouter<Monitor> {
    get(move || std::future::ready(([(header::CONTENT_TYPE, kind)], text)))
}

/// A standby is ready too: it sends clients on, and a rollout must not wait for it to lead.
async fn readiness(State(monitor): State<Monitor>) -> (StatusCode, &'static str) {
    let status = monitor.status();
    match (status.is_ready, status.is_leader) {
        (true, true) => (StatusCode::OK, "leading\n"),
        (true, false) => (StatusCode::OK, "standing by\n"),
        (false, _) => (StatusCode::SERVICE_UNAVAILABLE, "stopping, or no leader is known\n"),
    }
}

async fn with_policy(mut response: Response) -> Response {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
