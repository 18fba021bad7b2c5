//! One commit: reading it, and creating it.

use super::listing::commit_name;
use super::{Definition, Log, Snapshot};
use dredge_common::{Error, Kind, Result, fail};
use dredge_proto::{Action, Add, DomainMetadata, Remove, Txn, Version};
use serde_json::{Value, json};
use std::sync::Arc;

const ROW_TRACKING_DOMAIN: &str = "delta.rowTracking";

#[derive(Debug, Clone, Default)]
pub struct Commit {
    pub version: Version,
    pub actions: Vec<Action>,
}

pub(super) fn parse_lines(json: &[u8]) -> serde_json::Result<Vec<Action>> {
    serde_json::Deserializer::from_slice(json).into_iter().collect()
}

impl Commit {
    pub(super) fn parse(log: &Log, version: Version, json: &[u8]) -> Result<Self> {
        let corrupt = |error| {
            Error::new(
                Kind::Storage,
                format!("the commit {} is corrupt: {error}", log.folder.join(&commit_name(version))),
            )
        };
        Ok(Self { version, actions: parse_lines(json).map_err(corrupt)? })
    }

    /// Its `commitInfo`, or null.
    pub fn info(&self) -> &Value {
        self.actions.iter().find_map(|action| action.commit_info.as_ref()).unwrap_or(&Value::Null)
    }

    pub fn adds(&self) -> impl Iterator<Item = &Arc<Add>> {
        self.actions.iter().filter_map(|action| action.add.as_ref())
    }

    pub fn removes(&self) -> impl Iterator<Item = &Remove> {
        self.actions.iter().filter_map(|action| action.remove.as_deref())
    }

    pub fn txns(&self) -> impl Iterator<Item = &Txn> {
        self.actions.iter().filter_map(|action| action.txn.as_ref())
    }

    /// Tries to become the table's next version. False if another commit has that number.
    pub fn create(&self, log: &Log) -> Result<bool> {
        let mut json = Vec::new();
        for action in &self.actions {
            serde_json::to_writer(&mut json, action)?;
            json.push(b'\n');
        }
        log.folder.join(&commit_name(self.version)).create(json.into())
    }
}

/// The parts of a commit that follow from the commits before it, and so change with every rebase.
#[derive(Debug, Clone, Default)]
pub struct CommitStamp {
    /// The newest version that has been taken into account.
    pub seen: Option<Version>,
    last_time: i64,
    next_row_id: i64,
    had_timestamps: bool,
}

fn next_row_id(domain: &DomainMetadata) -> Option<i64> {
    let state: Value =
        serde_json::from_str(&domain.configuration).ok().filter(|_| domain.domain == ROW_TRACKING_DOMAIN)?;
    Some(state["rowIdHighWaterMark"].as_i64()? + 1)
}

impl CommitStamp {
    pub fn after(snapshot: Option<&Snapshot>) -> Self {
        snapshot.map_or_else(Self::default, |snapshot| Self {
            seen: Some(snapshot.version),
            last_time: snapshot.time,
            next_row_id: snapshot.domains.values().find_map(next_row_id).unwrap_or(0),
            had_timestamps: snapshot.definition.has_commit_timestamps(),
        })
    }

    pub fn pass(&mut self, winner: &Commit) {
        self.seen = Some(winner.version);
        self.last_time = self.last_time.max(winner.info()["inCommitTimestamp"].as_i64().unwrap_or(0));
        let row_id = winner.actions.iter().find_map(|action| next_row_id(action.domain_metadata.as_ref()?));
        self.next_row_id = self.next_row_id.max(row_id.unwrap_or(0));
    }

    pub fn next_version(&self) -> Version {
        self.seen.map_or(0, |seen| seen + 1)
    }

    /// Makes the next commit of a table that will have `definition`, with `info` first.
    pub fn apply(
        &self,
        definition: &Definition,
        mut info: Value,
        mut actions: Vec<Action>,
        now: i64,
    ) -> Result<Commit> {
        let version = self.next_version();
        info["timestamp"] = now.into();
        if definition.has_commit_timestamps() {
            let time = now.max(self.last_time + 1);
            info["inCommitTimestamp"] = time.into();
            info["timestamp"] = time.into();
            for metadata in actions
                .iter_mut()
                .filter_map(|action| action.meta_data.as_mut())
                .filter(|_| version > 0 && !self.had_timestamps)
            {
                metadata
                    .configuration
                    .insert("delta.inCommitTimestampEnablementVersion".into(), Some(version.to_string()));
                metadata
                    .configuration
                    .insert("delta.inCommitTimestampEnablementTimestamp".into(), Some(time.to_string()));
            }
        }
        if definition.assigns_row_ids() {
            let mut next = self.next_row_id;
            for add in
                actions.iter_mut().filter_map(|action| action.add.as_mut()).filter(|add| add.base_row_id.is_none())
            {
                let Some(rows) = add.stored_rows() else {
                    fail!(Storage, "row tracking needs the row count of {}", add.path)
                };
                let add = Arc::make_mut(add);
                (add.base_row_id, add.default_row_commit_version) = (Some(next), Some(version as i64));
                next += rows as i64;
            }
            if next > self.next_row_id {
                let configuration = json!({"rowIdHighWaterMark": next - 1}).to_string();
                let domain = DomainMetadata { domain: ROW_TRACKING_DOMAIN.into(), configuration, removed: false };
                actions.push(Action { domain_metadata: Some(domain), ..Action::default() });
            }
            if definition.layout.row_tracking.is_some() {
                info["tags"] = json!({"delta.rowTracking.preserved": "true"});
            }
        }
        actions.insert(0, Action { commit_info: Some(info), ..Action::default() });
        Ok(Commit { version, actions })
    }
}
