//! Runs a submitted command in a session of its own, or takes it up where an earlier leader left it.

use super::queue::Site;
use super::seat::{Seat, WAITING_FOR_A_WORKER};
use super::submission::Submission;
use crate::Session;
use crate::job::identity;
use crate::job::lineage::Lineage;
use dredge_common::{Error, Kind, Result};
use dredge_proto::api::submit_request::Command;
use dredge_proto::api::{self, State, SubmitRequest, event};
use dredge_worker::Resources;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// A job that so many leaders in a row have not survived may be what kills them.
const MOST_TAKEOVERS: usize = 8;
/// How long an inherited job lets older ones ask for their tables first.
const HEAD_START: Duration = Duration::from_secs(3);

/// How a job comes to this leader. The default is a new job's.
#[derive(Default)]
pub struct Inheritance {
    /// The unfinished job that was submitted before it.
    pub elder: Option<Arc<Submission>>,
    /// How many leaders in a row were lost soon after they took it over.
    pub takeovers: usize,
}

impl Submission {
    /// The job id with which a script goes on from the last statement that it started. Those before it
    /// must not run again even if they changed nothing, and so left no commit.
    fn resuming_id(&self) -> Option<String> {
        let statement = |id: &String| Some((identity::read_generated_id(id)?.0, id.clone()));
        let latest = self.ids().iter().filter_map(statement).max().map(|(_, id)| id);
        self.request.job_id.clone().or(latest.filter(|_| matches!(self.request.command, Some(Command::Sql(_)))))
    }

    /// The job that had a table's turn must get it again, or the other's commit would void its finished tasks.
    fn give_way_to(&self, elder: &Self) {
        let has_begun = || elder.is_over() || !["", WAITING_FOR_A_WORKER].contains(&&*elder.control.progress().phase);
        let since = Instant::now();
        while !has_begun() && since.elapsed() < HEAD_START && self.control.check().is_ok() {
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    fn execute(
        self: &Arc<Self>,
        site: &Site,
        is_durable: bool,
        elder: Option<&Self>,
        announce: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<()> {
        let (base, warned) = (&site.resources, self.clone());
        let seat = Seat::new(&site.scheduler, &self.id, &self.control, announce);
        self.set_seat(&seat.name);
        // A dry run may write nothing near its table, so it needs a folder of its own among the allowed paths.
        let is_cramped = self.request.dry_run && !site.allowed_paths.is_empty();
        let spill = is_cramped.then(|| tempfile::Builder::new().prefix("dredge-").tempdir_in(&base.spill_dir));
        let spill = spill.transpose()?;
        let spill_dir = spill.as_ref().map(|folder| folder.path().canonicalize()).transpose()?;
        let mut allowed = site.allowed_paths.clone();
        allowed.extend(spill_dir.iter().map(|folder| folder.display().to_string()));
        let resources = Resources {
            stores: Arc::new(base.stores.confined(&allowed, Some(self.request.working_dir.as_ref()))),
            spill_dir: spill_dir.unwrap_or_else(|| base.spill_dir.clone()),
            control: self.control.clone(),
            memory: seat.task_memory()?.min(base.memory),
            threads: seat.slots(),
        };
        self.control.begin("", 0);
        elder.inspect(|elder| self.give_way_to(elder));
        let request = SubmitRequest { job_id: self.resuming_id(), ..self.request.clone() };
        let mut session =
            Session::for_request(&request, resources, move |text| warned.push(event::Kind::Warning(text), false))?;
        let name = format!("{} {}", self.id, self.submitted_at);
        session.options.lineage = is_durable.then(|| Lineage::new(name, self.ids()));
        session.seat = Some(Arc::new(seat));
        session.run_command(&request, |outcome, is_last| self.pass_on(outcome, is_last))
    }

    /// Ends an inherited job without finding out how far it got.
    fn abandoned(&self, cause: Error) -> Error {
        let rerun_id = self.resuming_id();
        let may_have_written = rerun_id.is_some() || !self.ids().is_empty();
        if may_have_written { super::client::unknown(&cause, rerun_id.as_deref()) } else { cause }
    }

    /// Runs the command to its end, on this thread. `announce` is told the id of each writing statement.
    pub fn run(
        self: &Arc<Self>,
        site: &Site,
        is_durable: bool,
        Inheritance { elder, takeovers }: Inheritance,
        announce: impl Fn(&str) + Clone + Send + Sync + 'static,
    ) -> Result<()> {
        if self.request.command.is_none() {
            dredge_common::fail!(Unsupported, "the job has a command that this release of dredge does not know");
        } else if self.is_inherited && self.is_cancelled.load(SeqCst) {
            return Err(self.abandoned(Error::new(Kind::Interrupted(15), "it was cancelled as the leader changed")));
        } else if takeovers >= MOST_TAKEOVERS {
            let cause = format!("{takeovers} leaders in a row were lost soon after resuming it; see their logs");
            return Err(self.abandoned(Error::new(Kind::Storage, cause)));
        }
        let attempt = || {
            let run =
                std::panic::AssertUnwindSafe(|| self.execute(site, is_durable, elder.as_deref(), announce.clone()));
            std::panic::catch_unwind(run).unwrap_or_else(|_| Err(Error::internal("the job crashed")))
        };
        let result = attempt();
        // A deposed leader that wakes may claim a journal once more, before it sees that its lease is over.
        let is_contested = self.is_inherited && result.as_ref().is_err_and(|error| error.kind == Kind::Conflict);
        if is_contested {
            self.push(event::Kind::Restarted(true), false);
            return attempt();
        }
        result
    }

    pub fn ending(&self, result: Result<()>) -> api::Job {
        let (state, exit_code, error) = match result {
            Ok(()) => (State::Succeeded, 0, String::new()),
            Err(error) => (
                if matches!(error.kind, Kind::Interrupted(_)) { State::Cancelled } else { State::Failed },
                error.kind.exit_code().into(),
                error.message,
            ),
        };
        api::Job { state: state.into(), exit_code, error, progress: None, ..self.status() }
    }
}
