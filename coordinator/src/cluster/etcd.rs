//! The few calls that a coordinator makes to etcd, each to whichever of its members answers.

use dredge_common::network::{self, LARGEST_MESSAGE, Tls};
use dredge_common::{Error, Kind, Result, fail};
use dredge_proto::etcd::kv_client::KvClient;
use dredge_proto::etcd::lease_client::LeaseClient;
use dredge_proto::etcd::{Keys, LeaseName, LeaseState, LeaseWish, Store, Transaction, found::Entry};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use tokio::runtime::Handle;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Response, Status};

/// Short, so that a lease outlasts one member that hangs.
pub const QUICKLY: Duration = Duration::from_secs(3);

pub struct EtcdOptions {
    /// Split by commas.
    pub urls: String,
    /// Of all the cluster's keys.
    pub prefix: String,
    pub lease: Duration,
    pub tls: Option<Tls>,
}

pub struct Etcd {
    pub prefix: String,
    members: Vec<Endpoint>,
    /// Runs the connections.
    runtime: Handle,
    /// How often a member has been given up, and the connection to the next.
    current: Mutex<(usize, Option<Channel>)>,
}

/// Every key that starts with `folder` and a slash.
pub fn below(folder: &str) -> Keys {
    // The digit follows the slash in ASCII.
    Keys { first: format!("{folder}/").into(), end: format!("{folder}0").into() }
}

impl Etcd {
    pub fn new(options: &EtcdOptions, is_insecure: bool, runtime: Handle) -> Result<Self> {
        if !cfg!(feature = "etcd") {
            fail!(Request, "this dredge was built without the cargo feature `etcd`");
        }
        let member = |url: &str| {
            let endpoint = network::endpoint("--etcd", url.trim(), options.tls.as_ref())?;
            if endpoint.uri().scheme_str() == Some("http") && !network::is_loopback(&endpoint) && !is_insecure {
                fail!(
                    Request,
                    "--etcd {url} is neither encrypted nor on loopback, and whoever can write there can run jobs. Use \
                     https:// or, if the network itself is safe, pass --insecure"
                );
            }
            Ok(endpoint)
        };
        let members = options.urls.split(',').map(member).collect::<Result<_>>()?;
        Ok(Self { prefix: options.prefix.trim_end_matches('/').into(), members, runtime, current: Mutex::default() })
    }

    /// A `Request` error means that etcd refused the call. After any other, it may yet take effect.
    async fn call<T, F>(&self, limit: Duration, call: impl FnOnce(Channel) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let current = || self.current.lock().unwrap_or_else(PoisonError::into_inner);
        let (turn, member, channel) = {
            let (mut current, _within) = (current(), self.runtime.enter());
            let member = &self.members[current.0 % self.members.len()];
            (current.0, member, current.1.get_or_insert_with(|| member.connect_lazy()).clone())
        };
        let status = match tokio::time::timeout(limit, call(channel)).await {
            Ok(Ok(response)) => return Ok(response.into_inner()),
            Ok(Err(status)) => status,
            Err(_) => Status::unavailable("it does not answer"),
        };
        let mut current = current();
        if current.0 == turn {
            *current = (turn + 1, None);
        }
        let refusals = [Code::InvalidArgument, Code::PermissionDenied, Code::Unauthenticated, Code::ResourceExhausted];
        let kind = if refusals.contains(&status.code()) { Kind::Request } else { Kind::Storage };
        Err(Error::new(kind, format!("etcd {}: {}", member.uri(), network::root_cause(&status))))
    }

    pub async fn list(&self, folder: &str, limit: Duration) -> Result<Vec<Entry>> {
        let keys = below(folder);
        let list =
            |channel| async { KvClient::new(channel).max_decoding_message_size(LARGEST_MESSAGE).range(keys).await };
        Ok(self.call(limit, list).await?.entries)
    }

    /// Returns the revision that it made.
    pub async fn put(&self, store: Store) -> Result<i64> {
        let stored = self.call(QUICKLY, |channel| async { KvClient::new(channel).put(store).await }).await?;
        stored.header.map(|header| header.revision).ok_or_else(|| Error::internal("etcd sent no revision"))
    }

    /// Returns whether the conditions held.
    pub async fn apply(&self, transaction: Transaction) -> Result<bool> {
        Ok(self.call(QUICKLY, |channel| async { KvClient::new(channel).txn(transaction).await }).await?.is_applied)
    }

    pub async fn grant(&self, length: Duration) -> Result<LeaseState> {
        let wish = LeaseWish { seconds: length.as_secs() as i64 };
        self.call(QUICKLY, |channel| async move { LeaseClient::new(channel).lease_grant(wish).await }).await
    }

    pub async fn renew(&self, id: i64) -> Result<LeaseState> {
        let renew = |channel| async move {
            let mut answers =
                LeaseClient::new(channel).lease_keep_alive(futures::stream::iter([LeaseName { id }])).await?;
            let answer = answers.get_mut().message().await?;
            answer.map(Response::new).ok_or_else(|| Status::unavailable("it hung up"))
        };
        self.call(QUICKLY, renew).await
    }

    pub async fn revoke(&self, id: i64) -> Result<()> {
        let revoke = |channel| async move { LeaseClient::new(channel).lease_revoke(LeaseName { id }).await };
        self.call(QUICKLY, revoke).await.map(drop)
    }
}
