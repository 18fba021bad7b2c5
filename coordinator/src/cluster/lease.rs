//! A coordinator's place in the line of succession: a key in etcd that lasts as long as its lease.

use super::etcd::{Etcd, QUICKLY};
use dredge_common::{Error, Kind, Result};
use dredge_proto::etcd::{Change, Condition, Store, Transaction, change, condition::Subject};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tokio::time::{Instant, sleep, sleep_until};

/// The version of the JSON under a coordinator's key.
const FORMAT: u32 = 1;
const RETRY_AFTER: Duration = Duration::from_millis(200);

pub struct Lease {
    pub etcd: Arc<Etcd>,
    /// When the key was created. The lowest leads, so each leader's is higher than its predecessor's.
    pub revision: i64,
    id: i64,
    key: String,
    length: Duration,
    /// Counted from before each request, so it passes here before it does in etcd.
    expiry: Mutex<Instant>,
}

pub struct Candidate {
    pub revision: i64,
    pub url: String,
}

/// Every coordinator that has a lease, the leader first.
pub async fn candidates(etcd: &Etcd) -> Result<Vec<Candidate>> {
    let mut entries = etcd.list(&format!("{}/coordinators", etcd.prefix), QUICKLY).await?;
    entries.sort_by_key(|entry| entry.created);
    let url = |json: &[u8]| Some(serde_json::from_slice::<serde_json::Value>(json).ok()?["url"].as_str()?.to_string());
    let known =
        entries.iter().map(|entry| Candidate { revision: entry.created, url: url(&entry.value).unwrap_or_default() });
    Ok(known.collect())
}

pub fn lapsed() -> Error {
    Error::new(Kind::Storage, "its lease in etcd has ended")
}

impl Lease {
    /// Joins the end of the line.
    pub async fn take(etcd: &Arc<Etcd>, url: &str, length: Duration) -> Result<Self> {
        let asked = Instant::now();
        let granted = etcd.grant(length).await?;
        let (id, length) = (granted.id, Duration::from_secs(granted.seconds.max(0) as u64));
        let key = format!("{}/coordinators/{id:016x}", etcd.prefix);
        let value = serde_json::to_vec(&serde_json::json!({"format": FORMAT, "url": url}))?;
        let revision = etcd.put(Store { key: key.clone().into(), value, lease: id }).await?;
        Ok(Self { etcd: etcd.clone(), revision, id, key, length, expiry: Mutex::new(asked + length) })
    }

    fn expiry(&self) -> MutexGuard<'_, Instant> {
        self.expiry.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Once false, it stays so.
    pub fn is_held(&self) -> bool {
        let expiry = self.expiry();
        Instant::now() < *expiry
    }

    pub fn end(&self) {
        let mut expiry = self.expiry();
        *expiry = Instant::now().min(*expiry);
    }

    /// Lets the next in line lead at once. If this fails, the lease runs out by itself.
    pub async fn revoke(&self) {
        let _ = self.etcd.revoke(self.id).await;
    }

    /// Renews the lease until it is lost, and says why it was.
    pub async fn keep(&self) -> Error {
        let (mut pause, mut cause) = (Duration::ZERO, None);
        while self.is_held() {
            let expiry = *self.expiry();
            let renew = async {
                sleep(pause).await;
                (Instant::now(), self.etcd.renew(self.id).await)
            };
            tokio::select! {
                biased;
                () = sleep_until(expiry) => {}
                (asked, answer) = renew => match answer {
                    Ok(state) if state.seconds <= 0 => self.end(),
                    Ok(_) => {
                        let mut expiry = self.expiry();
                        if Instant::now() < *expiry {
                            *expiry = asked + self.length;
                        }
                        (pause, cause) = (self.length / 8, None);
                    }
                    Err(error) => (pause, cause) = (RETRY_AFTER, Some(error)),
                },
            }
        }
        cause.unwrap_or_else(lapsed)
    }

    /// Makes changes that do no harm if made twice. etcd itself refuses them once the key is gone, so
    /// no clock has to be right. Fails only if the lease has ended, or if etcd refuses.
    pub async fn apply(&self, changes: Vec<change::Kind>) -> Result<()> {
        let held =
            Condition { subject: Subject::Creation.into(), key: self.key.clone().into(), created: self.revision };
        let changes = changes.into_iter().map(|kind| Change { kind: Some(kind) }).collect();
        let transaction = Transaction { conditions: vec![held], changes };
        let mut is_in_doubt = false;
        while self.is_held() {
            match self.etcd.apply(transaction.clone()).await {
                Ok(true) => return Ok(()),
                Ok(false) => self.end(),
                Err(error) if error.kind == Kind::Request && !is_in_doubt => return Err(error),
                // An earlier try may have been applied, and only the next leader's reading will tell.
                Err(error) if error.kind == Kind::Request => self.end(),
                Err(_) => {
                    is_in_doubt = true;
                    sleep(RETRY_AFTER).await;
                }
            }
        }
        Err(lapsed())
    }
}
