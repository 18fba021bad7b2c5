//! What every job does, whatever its kind: plan, run the tasks, commit once.

mod activity;
mod attempt;
mod cleanup;
mod commit;
mod estimate;
pub mod identity;
mod journal;
pub mod lineage;
mod metrics;
mod result;
mod runner;
mod stash;
pub mod state;

pub use identity::Identity;
pub use result::{COLUMN_NOTE, JobResult};
pub use stash::Stash;

use crate::Session;
use crate::lifecycle;
use crate::log::{Definition, Log, Snapshot, properties, write_checkpoint};
use crate::sql::{Planner, Source};
use attempt::{Attempt, Recorder};
use commit::{Committed, Committer};
use datafusion::physical_plan::ExecutionPlan;
use dredge_common::storage::Location;
use dredge_common::{Error, Kind, Result, fail, settings};
use dredge_proto::{Inputs, JobKind, Plan, ReadSet, Slice, Txn, Version};
use journal::Journal;
use stash::Place;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A kind of job.
pub trait Job {
    /// Its name in the result, if it turns out to have been done before.
    fn name(&self) -> &'static str;

    fn plan(&self, planning: &mut Planning) -> Result<Plan>;

    /// Such a job need not wait for others on the same table.
    fn only_appends(&self) -> bool {
        false
    }

    /// Such a job applies once by a `txn` of its own, and takes neither the caller's job id nor Spark's.
    fn is_idempotent(&self) -> bool {
        false
    }

    /// As in Spark, `txnAppId` and `txnVersion` are for the jobs that write rows.
    fn takes_txn(&self) -> bool {
        self.name() != "OPTIMIZE"
    }

    /// The rows that the plan's query tasks write to `table`.
    fn query(&self, _planner: &Planner, _table: &Definition) -> Result<Arc<dyn ExecutionPlan>> {
        Err(Error::internal("this job has no query"))
    }
}

/// What a job plans with.
pub struct Planning<'a> {
    pub session: &'a Session,
    pub root: &'a Location,
    pub snapshot: Option<Arc<Snapshot>>,
    pub planner: Planner<'a>,
    pub stash: &'a mut Stash,
    /// For the plan's [`dredge_proto::Output`].
    pub stem: &'a str,
    /// The job can be resumed, or runs on a cluster.
    pub wants_small_tasks: bool,
}

impl Planning<'_> {
    pub fn table(&self) -> Result<Arc<Snapshot>> {
        self.snapshot.clone().ok_or_else(|| Snapshot::absent(self.root))
    }
}

thread_local! {
    /// Milliseconds that [`now`] adds on this thread, so that a simulation can let weeks pass.
    pub static CLOCK_SKEW: std::cell::Cell<i64> = const { std::cell::Cell::new(0) };
}

/// In milliseconds since the epoch.
pub fn now() -> i64 {
    chrono::Utc::now().timestamp_millis() + CLOCK_SKEW.get()
}

struct Driver<'a> {
    session: &'a Session,
    source: &'a Source,
    job: &'a dyn Job,
    root: &'a Location,
    identity: Identity,
    journal: Option<Journal>,
    txn: Option<Txn>,
    started: Instant,
}

/// Runs the `statement`th job of a script, whose request has the digest `request`.
pub fn run(
    session: &Session,
    source: &Source,
    job: &dyn Job,
    root: &Location,
    statement: usize,
    request: String,
) -> Result<JobResult> {
    let started = Instant::now();
    let seat = session.seat.as_ref().filter(|_| !session.options.dry_run);
    let _turn = seat.filter(|_| !job.only_appends()).map(|seat| seat.turn_at(root.to_string())).transpose()?;
    let snapshot = Snapshot::load(root, None)?;
    let (lineage, first_version) =
        (&session.options.lineage, snapshot.as_ref().map_or(0, |snapshot| snapshot.version + 1));
    let generated = || {
        let Some(lineage) = lineage else { return identity::generated_id(statement, first_version) };
        let id = lineage.new_id(root, statement, &request, first_version);
        lineage.take_earlier(&id).filter(|_| !job.is_idempotent()).unwrap_or(id)
    };
    let chosen = session.options.job_id.clone().filter(|_| !job.is_idempotent());
    let is_chosen = chosen.is_some() || (lineage.is_some() && !job.is_idempotent());
    let is_generated = chosen.is_none();
    let identity = Identity { is_chosen, is_generated, id: chosen.unwrap_or_else(generated), statement, request };
    seat.inspect(|seat| (seat.announce)(&identity.id));
    let txn = match (session.settings.get(&settings::TXN_APP_ID), session.settings.number(&settings::TXN_VERSION)) {
        (Some(app_id), Some(version)) => {
            Some(Txn { app_id: app_id.into(), version: version as i64, last_updated: Some(now()) })
        }
        (None, None) => None,
        _ => fail!(Request, "set both {} and {}, or neither", settings::TXN_APP_ID.name, settings::TXN_VERSION.name),
    };
    let txn = txn.filter(|_| job.takes_txn() && !job.is_idempotent());
    let _span = activity::started(&identity, root, job.name());
    let result = Driver { session, source, job, root, identity, journal: None, txn, started }.run(snapshot.clone());
    result.iter().for_each(activity::done);
    if let (Some(before), Ok(result)) = (&snapshot, &result)
        && let Some(job) = &crate::optimize::AutoCompact::after(&session.settings, before, result)
    {
        let id = identity::generated_id(statement, first_version);
        let identity = Identity { is_chosen: false, is_generated: true, id, statement, request: String::new() };
        let mut driver = Driver { session, source, job, root, identity, journal: None, txn: None, started };
        if let Err(error) = Snapshot::load(root, None).and_then(|snapshot| driver.run(snapshot)) {
            session.warn(format!("the write is committed, but the auto compaction after it failed: {error}"));
        }
    }
    session.resources.control.begin("", 0);
    result
}

impl Driver<'_> {
    fn run(&mut self, mut snapshot: Option<Arc<Snapshot>>) -> Result<JobResult> {
        let mut retries = self.session.settings.number(&settings::CONFLICT_RETRIES).unwrap_or(0);
        let mut pause = Duration::from_millis(10);
        loop {
            if let Some(result) = self.earlier_result(snapshot.as_deref())? {
                return Ok(result);
            }
            let stem = identity::random_name();
            if self.session.options.dry_run {
                let mut stash = Stash::new(&self.session.resources, &stem, Place::Private)?;
                let result = estimate::estimate(
                    &self.session.resources,
                    &self.plan(snapshot, &stem, &mut stash)?,
                    &self.identity.id,
                )?;
                return Ok(JobResult { seconds: self.started.elapsed().as_secs_f64(), ..result });
            }
            let mut attempt = None;
            let error = match self.attempt(snapshot, &stem, &mut attempt) {
                Ok(result) => return Ok(result),
                Err(error) => error,
            };
            // What a resumed plan rests on may have gone in the meantime.
            let is_stale = error.kind == Kind::Missing && attempt.as_ref().is_some_and(|attempt| attempt.is_resumed);
            if let Some(result) = self.give_up(attempt, &error, is_stale)? {
                return Ok(result);
            } else if error.kind == Kind::Conflict && retries > 0 {
                retries -= 1;
                self.session.warn(format!("{error}; planning again"));
                if !self.session.options.is_simulated {
                    std::thread::sleep(pause.mul_f64(rand::random()));
                }
                pause = (2 * pause).min(Duration::from_secs(2));
            } else if is_stale {
                self.session.warn(format!("cannot resume: {error}; starting afresh"));
            } else {
                return Err(self.explained(error));
            }
            snapshot = Snapshot::load(self.root, None)?;
        }
    }

    fn explained(&self, error: Error) -> Error {
        let (root, id) = (self.root, &self.identity.id);
        let message = match error.kind {
            Kind::CommitUnknown => format!(
                "it is unknown whether the commit to {root} was made: {error}\nRun the same command with --job-id {id}, which applies it exactly once."
            ),
            Kind::Conflict => format!(
                "{root}: {error}\nThe table is unchanged; run the job again, or raise {}.",
                settings::CONFLICT_RETRIES.name
            ),
            Kind::Interrupted(_) if self.journal.is_some() => {
                format!("interrupted; {root} is unchanged, and the same --job-id resumes the job")
            }
            Kind::Interrupted(_) => format!("interrupted; {root} is unchanged"),
            Kind::Data => format!("{root}: {error}"),
            _ => error.message,
        };
        Error::new(error.kind, message)
    }

    /// The result, if this job, or Spark's idempotent write, has been applied before.
    fn earlier_result(&self, snapshot: Option<&Snapshot>) -> Result<Option<JobResult>> {
        let Some(snapshot) = snapshot else { return Ok(None) };
        let name = self.job.name().to_string();
        if let Some(result) = self.identity.result_by(snapshot)? {
            self.remove_journal();
            return Ok(Some(if result.operation.is_empty() {
                JobResult { operation: name, ..result }
            } else {
                result
            }));
        }
        let is_applied =
            |txn: &&Txn| snapshot.txns.get(&txn.app_id).is_some_and(|applied| applied.version >= txn.version);
        let skipped = || JobResult {
            operation: name,
            table: self.root.to_string(),
            job_id: self.identity.id.clone(),
            ..JobResult::default()
        };
        Ok(self.txn.as_ref().filter(is_applied).map(|_| skipped()))
    }

    fn plan(&self, snapshot: Option<Arc<Snapshot>>, stem: &str, stash: &mut Stash) -> Result<Plan> {
        let (session, started) = (self.session, Instant::now());
        session.resources.control.begin("planning", 0);
        session.resources.control.take_scanned();
        let planner = Planner::new(
            session,
            self.source,
            Inputs { clock: chrono::Utc::now().timestamp_micros(), ..Inputs::default() },
            Slice::WHOLE,
        )?;
        planner.share(snapshot.as_ref());
        let mut planning = Planning {
            session,
            root: self.root,
            snapshot,
            planner,
            stash,
            stem,
            wants_small_tasks: self.identity.is_chosen || session.seat.is_some(),
        };
        let mut plan = self.job.plan(&mut planning)?;
        if let Some(snapshot) = &planning.snapshot {
            (plan.read_version, plan.table_id) =
                (Some(snapshot.version), Some(snapshot.definition.metadata.id.clone()));
            if planning.planner.has_read(snapshot) {
                plan.reads = ReadSet { txns: plan.reads.txns, ..crate::scan::whole_table(snapshot) };
            }
            let removes_rows = !plan.dropped.is_empty()
                || plan.replaces_partitions
                || plan.tasks.iter().any(|task| !task.replaces().is_empty());
            let is_refused = matches!(plan.operation.kind, JobKind::Update | JobKind::Delete)
                || (removes_rows && plan.operation.kind != JobKind::Optimize);
            if is_refused && snapshot.definition.is_on("delta.appendOnly") {
                fail!(Request, "{} only takes new rows, because it has delta.appendOnly=true", self.root);
            }
        }
        plan.inputs = planning.planner.into_inputs();
        plan.counts.bytes_read += session.resources.control.take_scanned();
        plan.counts.planning_ms = started.elapsed().as_millis() as u64;
        Ok(plan)
    }

    /// Takes one plan, resumed or new, to its commit. `slot` tells the caller what there is to clean up.
    fn attempt(
        &mut self,
        snapshot: Option<Arc<Snapshot>>,
        stem: &str,
        slot: &mut Option<Attempt>,
    ) -> Result<JobResult> {
        let resources = &self.session.resources;
        self.root.check_put_if_absent()?;
        if snapshot.as_ref().is_some_and(|snapshot| {
            self.root.is_s3() && snapshot.recent_engines.iter().any(|engine| engine.contains("Spark"))
        }) {
            self.session.warn(format!(
                "Spark has recently written to {}. Its S3 log stores do not use conditional put, and can overwrite another engine's \
                 commit: never let Spark and dredge write to it at the same time. docs/storage.md lists the safe set-ups",
                self.root
            ));
        }
        if self.identity.is_chosen {
            let mut journal = Journal::new(self.root, &self.identity);
            *slot = journal.claim()?.map(Attempt::resumed);
            self.journal = Some(journal);
        }
        let place = match &self.journal {
            Some(journal) => Place::Journal(journal.folder()),
            None if self.session.seat.is_some() => Place::Shared(self.root.clone()),
            None => Place::Private,
        };
        let mut stash = Stash::new(resources, stem, place)?;
        let attempt = match slot {
            Some(attempt) => {
                attempt.find_base(self.root, snapshot.as_ref())?;
                attempt.forget_lost(self.root)?;
                attempt.check_stored_rows(&resources.stores)?;
                attempt
            }
            None => {
                let attempt = slot.insert(Attempt::new(self.plan(snapshot.clone(), stem, &mut stash)?, snapshot));
                self.journal.as_mut().map(|journal| journal.planned(&attempt.plan)).transpose()?;
                attempt
            }
        };
        let definition = self.definition(attempt)?;
        lifecycle::check_manifest(&definition)?;
        self.execute(attempt, &definition)?;
        // A long run gives a VACUUM time to strike again.
        while attempt.is_resumed && attempt.forget_lost(self.root)? {
            self.execute(attempt, &definition)?;
        }
        if let Some(journal) = &mut self.journal {
            attempt.record(journal)?;
            journal.committing(&attempt.plan)?;
        }
        self.commit(attempt, &definition)
    }

    /// What the table will be once the plan has committed.
    fn definition(&self, attempt: &Attempt) -> Result<Arc<Definition>> {
        let (plan, old) = (&attempt.plan, attempt.base.as_ref().map(|base| &base.definition));
        let Some(metadata) = plan.metadata.clone() else {
            return old.cloned().ok_or_else(|| Snapshot::absent(self.root));
        };
        let protocol = plan.protocol.as_ref().or(old.map(|old| &old.protocol)).cloned().unwrap_or_default();
        Definition::new(self.root, protocol, metadata, &plan.domains).map(Arc::new)
    }

    fn execute(&mut self, attempt: &mut Attempt, definition: &Definition) -> Result<()> {
        let (session, plan, pending) = (self.session, attempt.plan.clone(), attempt.pending());
        let resources = &session.resources;
        resources.control.begin(
            &plan.operation.name,
            pending.iter().map(|task| runner::input_bytes(&plan, &plan.tasks[*task])).sum(),
        );
        let query =
            |slice| self.job.query(&Planner::new(session, self.source, plan.inputs.clone(), slice)?, definition);
        // More tasks than threads keep the processors busy while some wait for storage.
        let slots = || match &session.seat {
            _ if session.options.is_simulated => 1,
            Some(seat) => seat.share(),
            None if self.root.is_remote() => 2 * resources.threads + 4,
            None => resources.threads + 1,
        };
        let mut recorder = Recorder {
            attempt,
            journal: self.journal.as_mut(),
            is_eager: session.options.is_simulated,
            next_record: Instant::now(),
        };
        runner::Runner { engine: session.engine()?, slots: &slots, query: &query }.run(&plan, pending, &mut recorder)
    }

    fn commit(&self, attempt: &Attempt, definition: &Definition) -> Result<JobResult> {
        let mut committer = Committer {
            session: self.session,
            log: Log::new(self.root),
            identity: &self.identity,
            txn: self.txn.clone(),
            started: self.started,
            bytes_scanned: self.session.resources.control.take_scanned(),
            abandoned: Default::default(),
            attempt,
            definition,
        };
        let (result, version) = match committer.commit()? {
            Committed::Now(result, version) => (result, version),
            Committed::Already(result) => return Ok(self.committed_elsewhere(Some(attempt), result)),
        };
        if !committer.abandoned.is_empty() {
            let (lost, all) = (committer.abandoned.len(), attempt.plan.tasks.len());
            self.session.warn(format!(
                "another writer changed files of {lost} of the {all} groups; those are left for the next OPTIMIZE"
            ));
        }
        let unused = committer
            .abandoned
            .iter()
            .filter_map(|task| attempt.outcomes.get(task))
            .flat_map(|outcome| outcome.written.clone());
        self.remove(&unused.collect::<Vec<_>>());
        self.remove_journal();
        if let Err(error) = state::sweep(self.root, &attempt.plan.txns, version) {
            self.session.warn(format!("unused files are left behind: {error}"));
        }
        let refresh = |version| lifecycle::refresh_manifest(&self.session.resources, self.root, definition, version);
        if let Some(Err(error)) = version.map(refresh) {
            self.session.warn(format!(
                "the job is committed, but the manifest is out of date: {error}; run GENERATE symlink_format_manifest"
            ));
        }
        if let Some(version) = version
            .filter(|version| *version > 0 && version % properties::checkpoint_interval(&definition.metadata) == 0)
        {
            self.checkpoint(version);
        }
        Ok(result)
    }

    /// The commit stands whether or not this works.
    fn checkpoint(&self, version: Version) {
        let written = Snapshot::required(self.root, Some(version))
            .and_then(|snapshot| write_checkpoint(&snapshot, now()).map(|()| snapshot))
            .map_err(|error| error.within("its checkpoint could not be written"));
        let clean = |snapshot: Arc<Snapshot>| {
            lifecycle::clean_log(&snapshot, now()).map_err(|error| error.within("the log could not be cleaned up"))
        };
        if let Err(error) = written.and_then(clean) {
            self.session.warn(format!("version {version} is committed, but {error}"));
        }
    }
}
