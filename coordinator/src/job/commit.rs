//! From a finished attempt to one commit: look at what others committed meanwhile, then try the next
//! version, until it is ours or a conflict says it cannot be.

use super::attempt::Attempt;
use super::metrics::{live_rows, metrics};
use super::{Identity, JobResult, now};
use crate::Session;
use crate::log::conflict::{self, Premises};
use crate::log::{Commit, CommitStamp, Definition, Log, checksum, properties};
use dredge_common::storage::decode_path;
use dredge_common::{Result, fail, partition, settings};
use dredge_proto::{Action, Add, JobKind, NullableMap, Outcome, Task, Txn};
use serde_json::json;
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Instant;

/// A lost race is retried this often. Each loss means that another writer got through.
const RACES: usize = 10_000;

pub enum Committed {
    /// By this run, at this version if there was anything to record.
    Now(JobResult, Option<dredge_proto::Version>),
    /// By another run of the same job.
    Already(JobResult),
}

pub struct Committer<'a> {
    pub session: &'a Session,
    pub log: Log,
    pub identity: &'a Identity,
    pub attempt: &'a Attempt,
    /// What the table will be once the commit is made.
    pub definition: &'a Definition,
    /// Spark's idempotent write, if the session asks for one.
    pub txn: Option<Txn>,
    pub started: Instant,
    pub bytes_scanned: u64,
    /// The tasks of an OPTIMIZE whose inputs another writer has changed.
    pub abandoned: BTreeSet<usize>,
}

impl Committer<'_> {
    pub fn commit(&mut self) -> Result<Committed> {
        let plan = &self.attempt.plan;
        let (dropped, filter) = self.dropped()?;
        let mut files: HashSet<String> =
            plan.reads.files.iter().chain(dropped.iter().map(|add| &add.path)).map(|path| decode_path(path)).collect();
        if plan.operation.kind != JobKind::Optimize {
            files.extend(plan.tasks.iter().flat_map(Task::replaces).map(|add| decode_path(&add.path)));
        }
        let app_ids: Vec<String> = self.txn.iter().chain(&plan.txns).map(|txn| txn.app_id.clone()).collect();
        let premises = Premises {
            shape: self.attempt.base.as_ref().map_or(&self.definition.shape, |base| &base.definition.shape),
            creates_table: plan.read_version.is_none(),
            filter: filter.as_ref(),
            passes_blind_appends: self.is_write_serializable(),
            files,
            app_ids: app_ids.iter().chain(&plan.reads.txns).map(String::as_str).collect(),
            domains: plan.domains.iter().map(|domain| domain.domain.as_str()).collect(),
        };
        let mut stamp = CommitStamp::after(self.attempt.base.as_deref());
        for _ in 0..RACES {
            // Look through all the winners for our own job first: it may follow one that conflicts.
            let mut verdict = Ok(());
            let log = self.log.clone();
            for winner in log.commits(log.versions_after(stamp.seen)?) {
                let winner = winner?;
                if let Some(result) = self.identity.result_in(&winner)? {
                    return Ok(Committed::Already(result));
                }
                verdict = verdict
                    .and_then(|()| conflict::check(&premises, &winner))
                    .and_then(|()| crate::lifecycle::check_fence(plan, &winner))
                    .and_then(|()| self.abandon_tasks(&winner));
                stamp.pass(&winner);
            }
            verdict?;
            self.session.resources.control.check()?;
            let (result, commit) = self.draft(&stamp, &dropped)?;
            match commit {
                Some(commit) if !commit.create(&self.log)? => {}
                commit => {
                    commit.iter().for_each(|commit| self.write_checksum(commit));
                    return Ok(Committed::Now(result, commit.map(|commit| commit.version)));
                }
            }
        }
        fail!(Conflict, "other writers took the next version {RACES} times in a row")
    }

    fn is_write_serializable(&self) -> bool {
        properties::is_write_serializable(&self.definition.metadata) && self.attempt.plan.metadata.is_none()
    }

    /// The commit stands, and every reader manages, whether or not this works.
    fn write_checksum(&self, commit: &Commit) {
        if self.session.settings.is(&settings::WRITE_CHECKSUM, "true")
            && let Err(error) = checksum::write(&self.log, self.attempt.base.as_deref(), commit, self.definition)
        {
            self.session.warn(format!("version {} is committed, but has no .crc file: {error}", commit.version));
        }
    }

    /// The files that leave unread, and the filter on concurrent appends. Both grow by the partitions
    /// written, for a dynamic overwrite.
    fn dropped(&self) -> Result<(Vec<Arc<Add>>, Option<dredge_proto::Filter>)> {
        let (plan, shape) = (&self.attempt.plan, &self.definition.shape);
        let Some(base) = self.attempt.base.as_ref().filter(|_| plan.replaces_partitions) else {
            return Ok((plan.dropped.clone(), plan.reads.filter.clone()));
        };
        let added = self.attempt.outcomes.values().flat_map(|outcome| &outcome.added);
        let written: BTreeSet<NullableMap> = added.map(|add| add.partition_values.clone()).collect();
        let mut dropped = Vec::new();
        for add in &base.files {
            if written.contains(&partition::normalised(&add.partition_values, shape)?) {
                dropped.push(add.clone());
            }
        }
        let filters =
            written.iter().map(|values| crate::scan::partition_filter(values, shape)).chain(plan.reads.filter.clone());
        Ok((dropped, Some(dredge_proto::Filter::Any(filters.collect()))))
    }

    /// An OPTIMIZE gives up only the tasks whose inputs the winner touched. A purge must be complete.
    fn abandon_tasks(&mut self, winner: &Commit) -> Result<()> {
        let plan = &self.attempt.plan;
        let removed: HashSet<String> = winner.removes().map(|remove| decode_path(&remove.path)).collect();
        if plan.operation.kind != JobKind::Optimize || removed.is_empty() {
            return Ok(());
        }
        let mut lost = Vec::new();
        for (number, task) in plan.tasks.iter().enumerate() {
            for add in task.replaces().into_iter().filter(|add| removed.contains(&decode_path(&add.path))) {
                self.abandoned.insert(number);
                lost.push(add.path.as_str());
            }
        }
        match !lost.is_empty()
            && (self.abandoned.len() == plan.tasks.len() || plan.operation.name == crate::optimize::PURGE)
        {
            true => Err(conflict::lost(winner, "changed or removed files that this job read", &lost)),
            false => Ok(()),
        }
    }

    /// The result, and the commit for the stamp's next version unless there is nothing to record.
    fn draft(&self, stamp: &CommitStamp, dropped: &[Arc<Add>]) -> Result<(JobResult, Option<Commit>)> {
        let (plan, now) = (&self.attempt.plan, now());
        let mut result = JobResult::planned(plan, &self.identity.id);
        let mut work = Outcome::default();
        let mut removed = dropped.to_vec();
        for (number, outcome) in self.attempt.outcomes.iter().filter(|(number, _)| !self.abandoned.contains(number)) {
            removed.extend(plan.tasks[*number].replaces().into_iter().cloned());
            if let Task::Query { .. } = plan.tasks[*number] {
                result.num_inserted_rows += live_rows(&outcome.added);
            }
            work.absorb(outcome.clone());
        }
        if plan.replaces_partitions {
            result.num_deleted_rows += live_rows(dropped.iter().map(Arc::as_ref));
        }
        let is_change =
            !(removed.is_empty() && work.added.is_empty() && plan.metadata.is_none() && plan.txns.is_empty());
        let result = JobResult {
            version: is_change.then(|| stamp.next_version()),
            files_added: (work.added.len() + work.masked.len() + plan.added.len()) as u64,
            files_removed: removed.len() as u64,
            bytes_read: result.bytes_read + work.bytes_read + self.bytes_scanned,
            bytes_written: work.bytes_written,
            bytes_copied: work.bytes_copied,
            tasks_reused: self.attempt.reused as u64,
            seconds: self.started.elapsed().as_secs_f64(),
            ..result
        };
        // A statement that changed nothing is recorded too, or a rerun could find something to change.
        let txns: Vec<Txn> = self.identity.txn(stamp.next_version(), now).into_iter().chain(self.txn.clone()).collect();
        if !is_change && txns.is_empty() {
            return Ok((result, None));
        }
        let info = self.info(&result, &work, &removed, now);
        let actions = self.actions(work, &removed, txns, now)?;
        Ok((result, Some(stamp.apply(self.definition, info, actions, now)?)))
    }

    /// The `commitInfo`.
    fn info(&self, result: &JobResult, work: &Outcome, removed: &[Arc<Add>], now: i64) -> serde_json::Value {
        let plan = &self.attempt.plan;
        let level = if self.is_write_serializable() { "WriteSerializable" } else { "Serializable" };
        let mut info = json!({
            "timestamp": now,
            "operation": plan.operation.name,
            "operationParameters": plan.operation.parameters,
            "isolationLevel": if plan.operation.kind == JobKind::Optimize { "SnapshotIsolation" } else { level },
            "isBlindAppend": plan.operation.kind == JobKind::Write && plan.reads.filter.is_none() && removed.is_empty(),
            "operationMetrics": metrics(plan, result, work, removed),
            "engineInfo": concat!("dredge/", env!("CARGO_PKG_VERSION")),
            "txnId": uuid::Uuid::new_v4().to_string(),
            "dredge": self.identity.receipt(result),
        });
        plan.metadata
            .iter()
            .filter(|_| plan.operation.name.contains("TABLE"))
            .for_each(|metadata| info["operationParameters"]["description"] = json!(metadata.description));
        plan.read_version.into_iter().for_each(|version| info["readVersion"] = version.into());
        self.session
            .settings
            .get(&settings::USER_METADATA)
            .into_iter()
            .for_each(|text| info["userMetadata"] = text.into());
        info
    }

    fn actions(&self, work: Outcome, removed: &[Arc<Add>], txns: Vec<Txn>, now: i64) -> Result<Vec<Action>> {
        let plan = &self.attempt.plan;
        let data_change = plan.operation.kind != JobKind::Optimize;
        let metadata = crate::write::identity::advanced(self.definition, &plan.inputs, &work.added)?;
        let is_clustered = |add: &Add| {
            !data_change
                && !self.definition.clustering.is_empty()
                && add.tag(dredge_worker::cluster::CUBE_TAG).is_some()
        };
        let provider = |add: &Add| is_clustered(add).then(|| crate::optimize::CLUSTERING_PROVIDER.to_string());
        let new_files = work.added.into_iter().map(|add| Add { clustering_provider: provider(&add), ..add });
        let none = Action::default;
        let actions = std::iter::empty()
            .chain(plan.protocol.clone().map(|protocol| Action { protocol: Some(protocol), ..none() }))
            .chain(
                metadata
                    .or(plan.metadata.clone())
                    .map(|metadata| Action { meta_data: Some(metadata.into()), ..none() }),
            )
            .chain(plan.domains.iter().map(|domain| Action { domain_metadata: Some(domain.clone()), ..none() }))
            .chain(txns.into_iter().chain(plan.txns.clone()).map(|txn| Action { txn: Some(txn), ..none() }))
            .chain(removed.iter().map(|add| Action { remove: Some(add.removal(now, data_change).into()), ..none() }))
            .chain(
                new_files
                    .chain(work.masked)
                    .map(|add| Action { add: Some(Arc::new(Add { data_change, ..add })), ..none() }),
            )
            .chain(plan.added.iter().map(|add| Action { add: Some(add.clone()), ..none() }))
            .chain(work.change_files.into_iter().map(|cdc| Action { cdc: Some(cdc), ..none() }));
        Ok(actions.collect())
    }
}
