//! How clients and workers find the coordinator that leads.
//!
//! They ask every coordinator that they know of, side by side, so that a frozen one delays nobody.
//! Each answer names the others, so one URL is enough to start from.

use super::{channel, peer, root_cause, scheme};
use crate::control::Control;
use crate::{Error, Kind, Result};
use dredge_proto::api::election_client::ElectionClient;
use dredge_proto::api::{LocateRequest, Standing};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use tonic::Code;
use tonic::transport::Channel;

const ASK_EVERY: Duration = Duration::from_millis(250);
const REFRESH_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Coordinators {
    given: Vec<String>,
    /// `None` until a coordinator says that it has successors, or may get some.
    learned: Arc<Mutex<Option<Vec<String>>>>,
}

pub struct Leader {
    pub url: String,
    pub channel: Channel,
    /// If it is lost, another takes over its jobs.
    pub is_durable: bool,
    /// Learns of the standbys that start later.
    refresh: Option<tokio::task::AbortHandle>,
}

impl Drop for Leader {
    fn drop(&mut self) {
        self.refresh.iter().for_each(|task| task.abort());
    }
}

async fn locate(channel: &Channel) -> Result<Standing> {
    match ElectionClient::new(channel.clone()).locate(LocateRequest {}).await {
        Ok(standing) => Ok(standing.into_inner()),
        // A release that knows no elections.
        Err(status) if status.code() == Code::Unimplemented => Ok(Standing { is_leader: true, ..Standing::default() }),
        Err(status) => {
            let cause = root_cause(&status);
            let advice = match scheme() {
                _ if cause.contains("refused") || cause.contains("lookup") || cause.contains("timed out") => "",
                "http" => " (if it uses TLS, pass an https:// URL, --tls-cert, --tls-key and --tls-ca)",
                _ => {
                    " (both sides need TLS and certificates from --tls-ca, and its own must hold its host or --tls-name)"
                }
            };
            Err(Error::new(Kind::Storage, cause + advice))
        }
    }
}

async fn ask(url: String, delay: Duration) -> (String, Result<(Channel, Standing)>) {
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
    let answer = async {
        let channel = channel(&url)?;
        locate(&channel).await.map(|standing| (channel, standing))
    };
    let answer = answer.await;
    (url, answer)
}

impl Coordinators {
    /// From URLs split by commas.
    pub fn new(urls: &str) -> Result<Self> {
        let given = urls.split(',').map(|url| peer(url.trim()).map(|_| url.trim().to_string()));
        Ok(Self { given: given.collect::<Result<_>>()?, learned: Arc::default() })
    }

    fn learned(&self) -> MutexGuard<'_, Option<Vec<String>>> {
        self.learned.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn learn(&self, standing: &Standing) {
        if standing.is_durable {
            let mut learned = self.learned();
            let urls = learned.get_or_insert_default();
            // Only the leader's list is sure to be current.
            if standing.is_leader {
                urls.clear();
            }
            urls.retain(|url| !standing.coordinators.contains(url));
            urls.extend(standing.coordinators.iter().cloned());
        }
    }

    fn found(&self, url: String, channel: Channel, is_durable: bool) -> Leader {
        let (known, watched) = (self.clone(), channel.clone());
        let refresh = async move {
            loop {
                tokio::time::sleep(REFRESH_EVERY).await;
                if let Ok(standing) = locate(&watched).await {
                    known.learn(&standing);
                }
            }
        };
        Leader { url, channel, is_durable, refresh: is_durable.then(|| tokio::spawn(refresh).abort_handle()) }
    }

    /// Waits up to `patience` for an election, but not for a cluster that has never answered.
    pub async fn leader(&self, patience: Duration, control: &Control) -> Result<Leader> {
        let (started, mut asked, mut excuses) = (Instant::now(), BTreeSet::new(), BTreeMap::new());
        let mut answers = FuturesUnordered::new();
        loop {
            control.check()?;
            let learned = self.learned().clone();
            for url in self.given.iter().chain(learned.iter().flatten()) {
                if asked.insert(url.clone()) {
                    answers.push(ask(url.clone(), Duration::ZERO));
                }
            }
            if excuses.len() == asked.len() && (learned.is_none() || started.elapsed() > patience) {
                let excuses: Vec<String> = excuses.iter().map(|(url, excuse)| format!("{url}: {excuse}")).collect();
                return Err(Error::new(Kind::Storage, format!("cannot reach the coordinator {}", excuses.join("; "))));
            }
            let Ok(Some((url, answer))) = tokio::time::timeout(ASK_EVERY, answers.next()).await else { continue };
            let excuse = match answer.inspect(|(_, standing)| self.learn(standing)) {
                Ok((channel, standing)) if standing.is_leader => {
                    return Ok(self.found(url, channel, standing.is_durable));
                }
                Ok(_) => "it does not lead; its log says whether it reaches etcd".into(),
                Err(error) => error.message,
            };
            excuses.insert(url.clone(), excuse);
            answers.push(ask(url, ASK_EVERY));
        }
    }
}
