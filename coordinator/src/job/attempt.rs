//! One plan on its way to a commit: the outcomes accepted so far, and what may be deleted.

use super::journal::{Journal, Unfinished};
use super::runner::Listener;
use crate::log::{Snapshot, properties};
use dredge_common::storage::{Location, Stores};
use dredge_common::{Kind, Result};
use dredge_proto::{Outcome, Plan};
use dredge_worker::side_by_side;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub struct Attempt {
    pub plan: Plan,
    /// The version that the plan read.
    pub base: Option<Arc<Snapshot>>,
    pub outcomes: BTreeMap<usize, Outcome>,
    /// The tasks whose outcomes no journal has heard of, or may have heard of.
    unrecorded: Vec<usize>,
    pub reused: usize,
    pub is_resumed: bool,
    /// Another run may still commit this plan, so its files must stay.
    pub is_shared: bool,
}

impl Attempt {
    pub fn new(plan: Plan, base: Option<Arc<Snapshot>>) -> Self {
        Self {
            plan,
            base,
            outcomes: BTreeMap::new(),
            unrecorded: Vec::new(),
            reused: 0,
            is_resumed: false,
            is_shared: false,
        }
    }

    pub fn resumed(unfinished: Unfinished) -> Self {
        let Unfinished { plan, outcomes, may_be_committing } = unfinished;
        Self {
            reused: outcomes.len(),
            outcomes,
            is_resumed: true,
            is_shared: may_be_committing,
            ..Self::new(plan, None)
        }
    }

    /// Finds the version that a resumed plan read. A `Missing` error means: start afresh.
    pub fn find_base(&mut self, root: &Location, latest: Option<&Arc<Snapshot>>) -> Result<()> {
        self.base = match (self.plan.read_version, latest) {
            (None, _) => None,
            (Some(version), Some(latest)) if latest.version == version => Some(latest.clone()),
            (Some(version), _) => match Snapshot::load(root, Some(version)) {
                Err(error) if error.kind == Kind::Request => None,
                base => base?,
            },
        };
        if self.base.as_ref().map(|base| &base.definition.metadata.id) != self.plan.table_id.as_ref() {
            dredge_common::fail!(Missing, "the version that the job read is gone");
        }
        // Once its files are as old as the retention, a VACUUM may take them between our check and the commit.
        let metadata = latest.map(|latest| &latest.definition.metadata).or(self.plan.metadata.as_ref());
        let retention = metadata.map(properties::tombstone_retention).transpose()?;
        let age = Duration::from_millis((super::now() - self.plan.inputs.clock / 1000).max(0) as u64);
        if retention.is_some_and(|retention| age >= retention / 2) {
            dredge_common::fail!(Missing, "the journal is older than half of delta.deletedFileRetentionDuration");
        }
        Ok(())
    }

    /// Forgets the outcomes whose files are gone, since another engine's VACUUM knows no journal.
    /// Returns whether there were any.
    pub fn forget_lost(&mut self, root: &Location) -> Result<bool> {
        let files =
            self.outcomes.iter().flat_map(|(task, outcome)| outcome.written.iter().map(move |path| (*task, path)));
        let threads = if root.is_remote() { 32 } else { 1 };
        let lost = side_by_side(files, threads, |(task, path)| Ok(root.join(path).stat()?.is_none().then_some(task)))?;
        let before = self.outcomes.len();
        lost.into_iter().flatten().for_each(|task| _ = self.outcomes.remove(&task));
        self.reused = self.reused.min(self.outcomes.len());
        Ok(self.outcomes.len() < before)
    }

    pub fn pending(&self) -> Vec<usize> {
        (0..self.plan.tasks.len()).filter(|task| !self.outcomes.contains_key(task)).collect()
    }

    /// Fails with `Missing` if rows that a pending task needs are gone.
    pub fn check_stored_rows(&self, stores: &Stores) -> Result<()> {
        let parts = self.pending().into_iter().flat_map(|task| self.plan.tasks[task].stored_rows());
        for address in parts.map(|part| &part.address).collect::<std::collections::BTreeSet<_>>() {
            if stores.locate(address)?.stat()?.is_none() {
                dredge_common::fail!(Missing, "the file {address} is missing");
            }
        }
        Ok(())
    }

    pub fn files(&self) -> Vec<String> {
        self.outcomes.values().flat_map(|outcome| outcome.written.clone()).collect()
    }

    /// The files that only this run knows of. Nobody else can commit them.
    pub fn unrecorded_files(&self) -> Vec<String> {
        self.unrecorded
            .iter()
            .filter_map(|task| self.outcomes.get(task))
            .flat_map(|outcome| outcome.written.clone())
            .collect()
    }

    pub fn record(&mut self, journal: &mut Journal) -> Result<()> {
        if self.unrecorded.is_empty() {
            return Ok(());
        }
        let outcomes =
            self.unrecorded.iter().filter_map(|task| Some((*task, self.outcomes.get(task)?.clone()))).collect();
        let recorded = journal.finished(&self.plan, outcomes);
        // After a lost race or a refusal, such as a full disk's, the files are still this run's to delete.
        if recorded.is_ok() || journal.is_in_doubt {
            self.unrecorded.clear();
        }
        recorded
    }
}

/// Journals outcomes in batches, spending about a fiftieth of its time on it, but at least once a second.
pub struct Recorder<'a> {
    pub attempt: &'a mut Attempt,
    pub journal: Option<&'a mut Journal>,
    /// Journals every outcome at once instead.
    pub is_eager: bool,
    pub next_record: Instant,
}

impl Listener for Recorder<'_> {
    fn accept(&mut self, task: usize, outcome: Outcome) {
        self.attempt.outcomes.insert(task, outcome);
        self.attempt.unrecorded.push(task);
    }

    fn tick(&mut self) -> Result<()> {
        let start = Instant::now();
        if let Some(journal) = self.journal.as_mut().filter(|_| self.is_eager || start >= self.next_record) {
            self.attempt.record(journal)?;
            self.next_record = Instant::now() + (50 * start.elapsed()).min(Duration::from_secs(1));
        }
        Ok(())
    }
}
