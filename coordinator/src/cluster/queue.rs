//! One submitted command: its state, the events that watchers read, and the thread that runs it.

use super::scheduler::{Scheduler, Seat};
use crate::job::{identity, now};
use crate::{Outcome, Session};
use arrow::array::RecordBatch;
use dredge_common::control::Control;
use dredge_common::{Error, Kind, Result};
use dredge_proto::api::submit_request::Command;
use dredge_proto::api::{self, Event, State, SubmitRequest, event};
use dredge_worker::{Resources, rows};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// A query waits while this much of its result has not been taken, and gives up after a while.
const UNTAKEN_BYTES: usize = 32 << 20;
const PATIENCE: Duration = Duration::from_secs(600);
const DESCRIPTION_CHARS: usize = 100;

#[derive(Default)]
struct History {
    events: Vec<Event>,
    untaken_bytes: usize,
    /// The ids of its writing statements.
    ids: Vec<String>,
    end: Option<api::Job>,
}

pub struct Submission {
    pub id: String,
    pub request: SubmitRequest,
    pub control: Arc<Control>,
    /// Changes with every event.
    pub changed: tokio::sync::watch::Sender<()>,
    submitted_at: i64,
    history: Mutex<History>,
}

impl Submission {
    pub fn new(request: SubmitRequest) -> Self {
        let id = request.job_id.clone().unwrap_or_else(identity::random_name);
        Self {
            id,
            request,
            control: Arc::default(),
            changed: Default::default(),
            submitted_at: now(),
            history: Mutex::default(),
        }
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_named(&self, id: &str) -> bool {
        self.id == id || self.history().ids.iter().any(|known| known == id)
    }

    pub fn is_over(&self) -> bool {
        self.history().end.is_some()
    }

    pub fn status(&self) -> api::Job {
        let description = match &self.request.command {
            Some(Command::Sql(sql)) => sql.split_whitespace().take(DESCRIPTION_CHARS).collect::<Vec<_>>().join(" "),
            Some(Command::Verify(verify)) => format!("verify {} {}", verify.a, verify.b),
            Some(Command::Optimize(optimize)) => format!("optimize {}", optimize.table),
            Some(Command::Merge(merge)) => format!("merge {}", merge.table),
            None => String::new(),
        };
        let progress = self.control.progress();
        self.history().end.clone().unwrap_or_else(|| api::Job {
            id: self.id.clone(),
            state: if progress.phase.starts_with("waiting") { State::Queued } else { State::Running }.into(),
            description: description.chars().take(DESCRIPTION_CHARS).collect(),
            submitted_at_ms: self.submitted_at,
            seconds: (now() - self.submitted_at) as f64 / 1000.0,
            progress: Some(api::Progress { phase: progress.phase, done: progress.done, total: progress.total }),
            ..api::Job::default()
        })
    }

    /// The event with this number, if it has happened. Rows go only to the first who takes them.
    pub fn event(&self, number: usize, takes_rows: bool) -> Option<Event> {
        let history = &mut *self.history();
        let event = history.events.get_mut(number)?;
        Some(match &event.kind {
            Some(event::Kind::Rows(_) | event::Kind::RowsEnd(_)) if !takes_rows => Event::default(),
            Some(event::Kind::Rows(bytes)) => {
                history.untaken_bytes -= bytes.len();
                std::mem::take(event)
            }
            _ => event.clone(),
        })
    }

    fn push(&self, kind: event::Kind, is_last: bool) {
        let mut history = self.history();
        match &kind {
            event::Kind::Rows(bytes) => history.untaken_bytes += bytes.len(),
            event::Kind::Started(id) => history.ids.push(id.clone()),
            event::Kind::Finished(job) => history.end = Some(job.clone()),
            _ => {}
        }
        history.events.push(Event { kind: Some(kind), is_last });
        self.changed.send_replace(());
    }

    fn pass_on(&self, outcome: Outcome, is_last: bool) -> Result<()> {
        match outcome {
            Outcome::Nothing => {}
            Outcome::Job(result) => self.push(event::Kind::Result(serde_json::to_string(&result)?), is_last),
            Outcome::Rows(schema, batches) => {
                for batch in std::iter::once(Ok(RecordBatch::new_empty(schema))).chain(batches) {
                    let (mut bytes, since) = (Vec::new(), Instant::now());
                    rows::encode(&[batch?], &mut bytes)?;
                    while self.history().untaken_bytes > UNTAKEN_BYTES {
                        self.control.check()?;
                        if since.elapsed() > PATIENCE {
                            dredge_common::fail!(Storage, "nobody is reading the query's rows");
                        }
                        std::thread::sleep(Duration::from_millis(5));
                    }
                    self.push(event::Kind::Rows(bytes), is_last);
                }
                self.push(event::Kind::RowsEnd(true), is_last);
            }
        }
        Ok(())
    }

    fn execute(self: &Arc<Self>, scheduler: &Arc<Scheduler>, base: &Resources, allowed_paths: &[String]) -> Result<()> {
        let (announced, warned) = (self.clone(), self.clone());
        let seat =
            Seat::new(scheduler, &self.control, move |id| announced.push(event::Kind::Started(id.into()), false));
        let stores = Arc::new(base.stores.confined(allowed_paths, Some(self.request.working_dir.as_ref())));
        let resources = Resources {
            stores,
            control: self.control.clone(),
            memory: seat.task_memory()?.min(base.memory),
            threads: seat.slots(),
            ..base.clone()
        };
        self.control.begin("", 0);
        let mut session =
            Session::for_request(&self.request, resources, move |text| warned.push(event::Kind::Warning(text), false))?;
        session.seat = Some(Arc::new(seat));
        session.run_command(&self.request, |outcome, is_last| self.pass_on(outcome, is_last))
    }

    /// Runs the command to its end, on this thread.
    pub fn run(self: &Arc<Self>, scheduler: &Arc<Scheduler>, base: &Resources, allowed_paths: &[String]) {
        let result =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.execute(scheduler, base, allowed_paths)));
        self.finish(result.unwrap_or_else(|_| Err(Error::internal("the job crashed"))));
    }

    pub fn finish(&self, result: Result<()>) {
        let (state, exit_code, error) = match result {
            Ok(()) => (State::Succeeded, 0, String::new()),
            Err(error) => (
                if matches!(error.kind, Kind::Interrupted(_)) { State::Cancelled } else { State::Failed },
                error.kind.exit_code().into(),
                error.message,
            ),
        };
        self.push(
            event::Kind::Finished(api::Job { state: state.into(), exit_code, error, progress: None, ..self.status() }),
            true,
        );
    }
}
