//! Who a job is, and how to tell from a table's log that it has been applied.
//!
//! A job is one writing statement of a script. Its commit names it in `commitInfo`. If the caller
//! chose the id, the commit also has a `txn` action, which outlives log clean-up: its `appId` holds
//! the id, the statement's number and a digest of the request, and its `version` is the commit's own.

use super::JobResult;
use crate::log::{Commit, Snapshot};
use dredge_common::{Result, fail};
use dredge_proto::{Txn, Version};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

/// The version of the `dredge` object in `commitInfo`.
const RECEIPT_FORMAT: u32 = 1;

#[derive(Debug, Clone)]
pub struct Identity {
    pub id: String,
    /// Counts the script's writing statements, from 1.
    pub statement: usize,
    /// A digest of what the statement asks for.
    pub request: String,
    /// The id may be given again: by the caller, or by a coordinator that takes the job over.
    pub is_chosen: bool,
    /// This run made the id up, so its commit has no `txn`.
    pub is_generated: bool,
}

pub fn digest(text: &str) -> String {
    Sha256::digest(text)[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn random_name() -> String {
    uuid::Uuid::new_v4().simple().to_string()[..12].into()
}

/// An id becomes a folder's name, and part of a transaction id.
pub fn check_id(id: &str) -> Result<()> {
    if id.is_empty()
        || id.len() > 128
        || id.starts_with('.')
        || !id.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:+=@".contains(c))
    {
        fail!(
            Request,
            "'{id}' cannot be a job id: use 1 to 128 letters, digits and - _ . : + = @, not starting with a dot"
        );
    }
    Ok(())
}

/// A generated id has no `txn`. It says instead which statement it belongs to and from which version
/// on its commit may be, which is what a rerun after an unknown outcome needs.
pub fn generated_id(statement: usize, first_version: Version) -> String {
    named_id(&random_name(), statement, first_version)
}

/// A generated id with the first twelve characters of `name`.
pub(super) fn named_id(name: &str, statement: usize, first_version: Version) -> String {
    format!("auto-{name:.12}-s{statement}-v{first_version}")
}

/// The statement and the version in a generated id.
pub fn read_generated_id(id: &str) -> Option<(usize, Version)> {
    let (statement, version) = id.strip_prefix("auto-")?.get(12..)?.strip_prefix("-s")?.split_once("-v")?;
    Some((statement.parse().ok()?, version.parse().ok()?))
}

/// The statements of a job id that a table has recorded, each with the version of its commit.
pub fn applied(id: &str, snapshot: &Snapshot) -> Vec<(usize, i64)> {
    let prefix = format!("dredge/{id}/");
    let statement = |app: &str| app.strip_prefix(&prefix)?.split_once('/')?.0.parse().ok();
    snapshot.txns.iter().filter_map(|(app, txn)| Some((statement(app)?, txn.version))).collect()
}

impl Identity {
    fn app_prefix(&self) -> String {
        format!("dredge/{}/{}/", self.id, self.statement)
    }

    pub fn txn(&self, version: Version, now: i64) -> Option<Txn> {
        (!self.is_generated).then(|| Txn {
            app_id: self.app_prefix() + &self.request,
            version: version as i64,
            last_updated: Some(now),
        })
    }

    /// The `dredge` object of the job's `commitInfo`.
    pub fn receipt(&self, result: &JobResult) -> Value {
        json!({"format": RECEIPT_FORMAT, "jobId": self.id, "statement": self.statement, "request": self.request, "result": result})
    }

    pub fn check_request(&self, recorded: &str) -> Result<()> {
        if recorded != self.request {
            fail!(
                Request,
                "the job id '{}' was used for another request (its statement {}); use a new id",
                self.id,
                self.statement
            );
        }
        Ok(())
    }

    /// The job's first result, if this is its commit.
    pub fn result_in(&self, commit: &Commit) -> Result<Option<JobResult>> {
        let receipt = &commit.info()["dredge"];
        if receipt["jobId"] != self.id.as_str() || receipt["statement"] != self.statement {
            return Ok(None);
        }
        self.check_request(receipt["request"].as_str().unwrap_or_default())?;
        Ok(Some(serde_json::from_value(receipt["result"].clone())?))
    }

    /// The job's first result, if the snapshot includes its commit.
    pub fn result_by(&self, snapshot: &Snapshot) -> Result<Option<JobResult>> {
        let prefix = self.app_prefix();
        let bare = |version| JobResult {
            table: snapshot.log.root.to_string(),
            job_id: self.id.clone(),
            version,
            ..JobResult::default()
        };
        if let Some((request, txn)) =
            snapshot.txns.range(prefix.clone()..).next().and_then(|(app, txn)| Some((app.strip_prefix(&prefix)?, txn)))
        {
            self.check_request(request)?;
            let version = txn.version as Version;
            let recorded = match snapshot.log.commits([version]).next() {
                Some(Ok(commit)) => self.result_in(&commit)?,
                Some(Err(error)) if error.kind != dredge_common::Kind::Missing => return Err(error),
                _ => None,
            };
            // Log clean-up takes the counts with it, but not the fact.
            return Ok(Some(recorded.unwrap_or_else(|| bare(Some(version)))));
        }
        // A later statement of the script created this table, so this one wrote to a table that is dropped.
        if applied(&self.id, snapshot).iter().any(|&(statement, version)| statement > self.statement && version == 0) {
            return Ok(Some(bare(None)));
        }
        let Some((_, first)) =
            read_generated_id(&self.id).filter(|(statement, _)| self.is_chosen && *statement == self.statement)
        else {
            return Ok(None);
        };
        for commit in snapshot.log.commits(first..=snapshot.version) {
            let commit =
                commit.map_err(|error| error.within(format!("cannot tell whether the job {} was applied", self.id)))?;
            if let Some(result) = self.result_in(&commit)? {
                return Ok(Some(result));
            }
        }
        Ok(None)
    }
}
