//! The queue as etcd keeps it, below `<prefix>/jobs/<place>/`:
//!
//! - `open/request`, before the client hears that the job is accepted;
//! - `open/started/<stem>`, before a job with a generated id writes anything;
//! - `open/cancelled`, before the job is told to stop;
//! - `ended`, which replaces them all, before any watcher hears of the end.
//!
//! Each step has a key of its own, so a write that arrives late cannot undo a later step.
//!
//! Below `<prefix>/takeovers/`, each new leader leaves a key until it has survived the jobs it inherited.

use super::etcd::below;
use super::lease::Lease;
use crate::job::lineage;
use dredge_common::{Error, Kind, Result};
use dredge_proto::api::JobRecord;
use dredge_proto::etcd::{Store, change::Kind as Change};
use prost::Message;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub const FORMAT: u32 = 1;
/// By default, etcd takes no request over 1.5 MiB.
pub const LARGEST_RECORD: usize = 1 << 20;
const LOAD_WITHIN: Duration = Duration::from_secs(60);

pub struct Records {
    pub lease: Arc<Lease>,
}

impl Records {
    fn folder(&self) -> String {
        format!("{}/jobs", self.lease.etcd.prefix)
    }

    /// For this leader's `number`th job. Places sort in the order of submission.
    pub fn place(&self, number: u64) -> String {
        format!("{:020}-{number:012}", self.lease.revision)
    }

    fn store(&self, place: &str, part: &str, record: JobRecord) -> Change {
        let value = JobRecord { format: FORMAT, ..record }.encode_to_vec();
        Change::Store(Store { key: format!("{}/{place}/{part}", self.folder()).into(), value, lease: 0 })
    }

    /// Every job, by its place.
    pub async fn load(&self) -> Result<BTreeMap<String, Result<JobRecord>>> {
        let (folder, mut jobs) = (self.folder(), BTreeMap::new());
        for entry in self.lease.etcd.list(&folder, LOAD_WITHIN).await? {
            let key = String::from_utf8_lossy(&entry.key);
            let place = key.get(folder.len() + 1..).and_then(|rest| rest.split('/').next()).unwrap_or_default();
            let job = jobs.entry(place.to_string()).or_insert_with(|| Ok(JobRecord::default()));
            if let Ok(record) = job {
                let is_merged = record.merge(&entry.value[..]).is_ok();
                if !is_merged || record.format != FORMAT {
                    let message = format!("the record {key} in etcd is damaged, or is a newer dredge's");
                    *job = Err(Error::new(Kind::Unsupported, message));
                }
            }
        }
        Ok(jobs)
    }

    fn takeovers(&self) -> String {
        format!("{}/takeovers", self.lease.etcd.prefix)
    }

    /// Notes that this leader begins, and returns a place for each of those before it that never settled.
    pub async fn take_over(&self) -> Result<Vec<String>> {
        let (folder, own) = (self.takeovers(), self.place(0));
        let keys = self.lease.etcd.list(&folder, LOAD_WITHIN).await?;
        let value = JobRecord { format: FORMAT, ..JobRecord::default() }.encode_to_vec();
        let note = Change::Store(Store { key: format!("{folder}/{own}").into(), value, lease: 0 });
        // A full etcd must not keep the jobs from running, and a lost lease is noticed elsewhere.
        let _ = self.lease.apply(vec![note]).await;
        let places = keys.iter().map(|entry| String::from_utf8_lossy(&entry.key[folder.len() + 1..]).into_owned());
        Ok(places.filter(|place| *place != own).collect())
    }

    pub async fn settled(&self) {
        let _ = self.lease.apply(vec![Change::Delete(below(&self.takeovers()))]).await;
    }

    /// Also removes the jobs in the `forgotten` places.
    pub async fn submitted(&self, place: &str, record: JobRecord, forgotten: &[String]) -> Result<()> {
        let forgotten = forgotten.iter().map(|place| Change::Delete(below(&format!("{}/{place}", self.folder()))));
        self.lease.apply(forgotten.chain([self.store(place, "open/request", record)]).collect()).await
    }

    pub async fn started(&self, place: &str, id: &str) -> Result<()> {
        let record = JobRecord { started: vec![id.into()], ..JobRecord::default() };
        self.lease.apply(vec![self.store(place, &format!("open/started/{}", lineage::stem(id)), record)]).await
    }

    pub async fn cancelled(&self, place: &str) -> Result<()> {
        let record = JobRecord { is_cancelled: true, ..JobRecord::default() };
        self.lease.apply(vec![self.store(place, "open/cancelled", record)]).await
    }

    pub async fn ended(&self, place: &str, record: JobRecord) -> Result<()> {
        let open = Change::Delete(below(&format!("{}/{place}/open", self.folder())));
        self.lease.apply(vec![open, self.store(place, "ended", record)]).await
    }
}
