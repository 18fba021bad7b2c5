//! Who may see jobs, whose SQL and errors can hold anything that is in a table.

use super::api::refusal;
use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use dredge_common::{Result, fail};
use sha2::{Digest, Sha256};
use std::net::{IpAddr, SocketAddr};

const SHORTEST_TOKEN: usize = 16;

#[derive(Clone, Copy)]
pub enum Access {
    Loopback,
    /// Digests are compared, so the time that it takes tells nothing of the token.
    Token([u8; 32]),
}

impl Access {
    pub fn new(addresses: &[SocketAddr], token: Option<&str>) -> Result<Self> {
        // A secret made from a file often ends in a newline.
        match (token.map(str::trim), addresses.iter().find(|address| !address.ip().is_loopback())) {
            (Some(token), _) if token.len() < SHORTEST_TOKEN || !token.chars().all(|c| c.is_ascii_graphic()) => fail!(
                Request,
                "--http-token needs at least {SHORTEST_TOKEN} ASCII characters, without spaces; `openssl rand -hex 16` makes one"
            ),
            (Some(token), _) => Ok(Self::Token(Sha256::digest(token).into())),
            (None, Some(address)) => fail!(
                Request,
                "--http {address} is not a loopback address, and shows every job's SQL; set DREDGE_HTTP_TOKEN or --http-token"
            ),
            (None, None) => Ok(Self::Loopback),
        }
    }
}

/// Any web page can point a name of its own at loopback, and then read what is served there.
fn names_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost") || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
    })
}

fn holds_token(authorization: &str, digest: &[u8]) -> bool {
    authorization.split_once(' ').is_some_and(|(scheme, token)| {
        scheme.eq_ignore_ascii_case("bearer") && Sha256::digest(token.trim())[..] == *digest
    })
}

pub async fn guard(State(access): State<Access>, request: Request, next: Next) -> Response {
    let [host, authorization] = [header::HOST, header::AUTHORIZATION]
        .map(|name| request.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default());
    match access {
        Access::Loopback if !names_loopback(host) => {
            let message = "without --http-token, this server answers only to localhost and loopback addresses";
            refusal(StatusCode::FORBIDDEN, message).into_response()
        }
        Access::Token(digest) if !holds_token(authorization, &digest) => {
            let message = "send the coordinator's --http-token as `Authorization: Bearer TOKEN`";
            ([(header::WWW_AUTHENTICATE, "Bearer")], refusal(StatusCode::UNAUTHORIZED, message)).into_response()
        }
        _ => next.run(request).await,
    }
}
