//! The commits VACUUM START and VACUUM END, which put a VACUUM in order with the table's writers.
//!
//! A job that commits before the START has its files spared. One that would commit after it, though it
//! planned before, finds the START among the winners: if any of its files may be doomed, that is a
//! conflict, and it plans again. A RESTORE that plans between the two commits refuses doomed files.

use super::jobs::CLOCK_SLACK;
use super::needed::Needed;
use super::{Doomed, Sweep};
use crate::lifecycle::Removed;
use crate::lifecycle::revision::identity;
use crate::log::{Commit, CommitStamp, Snapshot, conflict, properties, write_checkpoint};
use dredge_common::storage::Entry;
use dredge_common::{Error, Kind, Result, fail};
use dredge_proto::{Add, Plan, Version};
use serde_json::{Value, json};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

const START: &str = "VACUUM START";
const END: &str = "VACUUM END";
/// A key in `commitInfo`. The START's says which files that no commit names are doomed; the END's, which START it ends.
const NOTICE: &str = "dredgeVacuum";
const NOTICE_FORMAT: u32 = 1;
const RACES: usize = 10_000;

pub struct Fence<'a> {
    snapshot: &'a Snapshot,
    stamp: CommitStamp,
    /// The version of the START, once it is committed.
    start: Option<Version>,
    now: i64,
}

fn changes_definition(commit: &Commit) -> bool {
    commit.actions.iter().any(|action| action.meta_data.is_some() || action.protocol.is_some())
}

impl<'a> Fence<'a> {
    /// Passes the commits that others have made since the last look.
    fn catch_up(&mut self, mut see: impl FnMut(&Commit) -> Result<()>) -> Result<()> {
        let log = &self.snapshot.log;
        for winner in log.commits(log.versions_after(self.stamp.seen)?) {
            let winner = winner?;
            if changes_definition(&winner) {
                return Err(conflict::lost(&winner, "changed the table's schema, properties or protocol", &[]));
            }
            see(&winner)?;
            self.stamp.pass(&winner);
        }
        Ok(())
    }

    /// Tries the next version.
    fn commit(&mut self, mut info: Value) -> Result<Option<Version>> {
        let (log, table) = (&self.snapshot.log, &self.snapshot.definition);
        info["readVersion"] = json!(self.stamp.seen);
        info["isolationLevel"] = "SnapshotIsolation".into();
        info["isBlindAppend"] = true.into();
        info["engineInfo"] = concat!("dredge/", env!("CARGO_PKG_VERSION")).into();
        info["txnId"] = uuid::Uuid::new_v4().to_string().into();
        let commit = self.stamp.apply(table, info, Vec::new(), self.now.max(crate::job::now()))?;
        // Either way the table's rows are unchanged, and running the VACUUM again is safe.
        if !commit.create(log).map_err(|error| Error::new(Kind::Storage, error))? {
            return Ok(None);
        }
        self.stamp.pass(&commit);
        if commit.version % properties::checkpoint_interval(&table.metadata) == 0 {
            // It only saves time, and the next one makes up for it.
            let _ =
                Snapshot::required(&log.root, Some(commit.version)).and_then(|new| write_checkpoint(&new, self.now));
        }
        Ok(Some(commit.version))
    }

    /// Commits the START, and strikes from `doomed` what was committed since the snapshot.
    pub fn raise(
        snapshot: &'a Snapshot,
        sweep: &Sweep,
        usual: Duration,
        (now, before): (i64, i64),
        doomed: &mut Doomed,
    ) -> Result<Self> {
        snapshot.log.root.check_put_if_absent()?;
        let mut fence = Self { snapshot, stamp: CommitStamp::after(Some(snapshot)), start: None, now };
        let mut parameters = json!({
            "retentionCheckEnabled": sweep.retain.is_none_or(|retain| retain >= usual).to_string(),
            "defaultRetentionMillis": usual.as_millis().to_string(),
        });
        sweep
            .retain
            .iter()
            .for_each(|retain| parameters["specifiedRetentionMillis"] = retain.as_millis().to_string().into());
        for _ in 0..RACES {
            let mut committed = Needed::default();
            fence.catch_up(|winner| committed.keep_new(winner))?;
            doomed.files.retain(|file| !committed.holds(&file.name));
            let Removed { files, bytes } = Removed::of(&doomed.files);
            let info = json!({
                "operation": START,
                "operationParameters": parameters,
                "operationMetrics": {"numFilesToDelete": files.to_string(), "sizeOfDataToDelete": bytes.to_string()},
                NOTICE: {"format": NOTICE_FORMAT, "before": (!sweep.is_lite).then_some(before), "spared": doomed.spared},
            });
            fence.start = fence.commit(info)?;
            if fence.start.is_some() {
                return Ok(fence);
            }
        }
        fail!(Storage, "other writers took the next version {RACES} times in a row")
    }

    /// Commits the END, with the files removed unless that failed.
    pub fn lower(self, removed: Option<&[Entry]>) -> Result<Version> {
        let files = removed.unwrap_or_default();
        let folders: BTreeSet<&str> =
            files.iter().map(|file| file.name.rsplit_once('/').unwrap_or_default().0).collect();
        let info = json!({
            "operation": END,
            "operationParameters": {"status": if removed.is_some() { "COMPLETED" } else { "FAILED" }},
            "operationMetrics": {
                "numDeletedFiles": files.len().to_string(),
                "numVacuumedDirectories": folders.len().to_string(),
            },
            NOTICE: {"format": NOTICE_FORMAT, "start": self.start},
        });
        let mut fence = self;
        for _ in 0..RACES {
            match fence.catch_up(|_| Ok(())) {
                // The commit must follow the table's new rules.
                Err(error) if error.kind == Kind::Conflict => {
                    let snapshot = Snapshot::required(&fence.snapshot.log.root, None)?;
                    crate::log::features::check_writable(&snapshot.definition)?;
                    let stamp = CommitStamp::after(Some(&snapshot));
                    return Fence { snapshot: &snapshot, stamp, start: fence.start, now: fence.now }.lower(removed);
                }
                caught_up => caught_up?,
            }
            if let Some(version) = fence.commit(info.clone())? {
                return Ok(version);
            }
        }
        fail!(Storage, "other writers took the next version {RACES} times in a row")
    }
}

/// A conflict if `winner` started a VACUUM that may take files which the plan is about to commit.
pub fn check(plan: &Plan, winner: &Commit) -> Result<()> {
    let (info, notice) = (winner.info(), &winner.info()[NOTICE]);
    let is_spared =
        notice["spared"].as_array().is_some_and(|stems| stems.iter().any(|stem| *stem == *plan.output.stem));
    let is_old = notice["before"].as_i64().is_some_and(|before| plan.inputs.clock / 1000 - CLOCK_SLACK <= before);
    if info["operation"] == START && (!plan.added.is_empty() || (is_old && !is_spared && !plan.tasks.is_empty())) {
        return Err(conflict::lost(winner, "may have removed files that this job was about to commit", &[]));
    }
    Ok(())
}

/// Fails if a VACUUM that has not ended is removing any of `files`, which left the table after `version`.
pub fn check_not_in_progress(latest: &Snapshot, version: Version, files: &[Arc<Add>]) -> Result<()> {
    let wanted: HashSet<_> = files.iter().map(|add| identity(&add.path, &add.deletion_vector)).collect();
    // When each of those left the table, and whether each VACUUM that has not ended takes any.
    let (mut removed, mut running) = (HashMap::new(), Vec::new());
    for commit in latest.log.commits((version + 1..=latest.version).filter(|_| !wanted.is_empty())) {
        let commit = match commit {
            // Only a table that has lost the middle of its log gets here; its files have been looked for.
            Err(error) if error.kind == Kind::Missing => continue,
            commit => commit?,
        };
        let (info, parameters) = (commit.info(), &commit.info()["operationParameters"]);
        let time = info["timestamp"].as_i64().unwrap_or(0);
        let removals =
            commit.removes().map(|file| (identity(&file.path, &file.deletion_vector), file.deletion_timestamp));
        removed.extend(removals.filter(|(file, _)| wanted.contains(file)));
        commit.adds().for_each(|add| _ = removed.remove(&identity(&add.path, &add.deletion_vector)));
        let millis = |name: &str| parameters[name].as_i64().or_else(|| parameters[name].as_str()?.parse().ok());
        if info["operation"] == START {
            let retention = millis("specifiedRetentionMillis").or(millis("defaultRetentionMillis")).unwrap_or(0);
            let is_expired = |left: &Option<i64>| left.unwrap_or(0) <= time.saturating_sub(retention);
            running.push((commit.version, removed.values().any(is_expired)));
        } else if let Some(start) = info[NOTICE]["start"].as_u64() {
            running.retain(|(own, _)| *own != start);
        } else if info["operation"] == END {
            running.pop();
        }
    }
    match running.iter().find(|(_, takes_files)| *takes_files) {
        None => Ok(()),
        Some((start, _)) => fail!(
            Request,
            "the files of version {version} of {} are being vacuumed: the VACUUM that started at version {start} has \
             not ended. Choose a later version",
            latest.log.root
        ),
    }
}
