//! One submitted command: its state, and the events that watchers read.

use super::records::LARGEST_RECORD;
use crate::Outcome;
use crate::job::{lineage, now};
use arrow::array::RecordBatch;
use dredge_common::Result;
use dredge_common::control::Control;
use dredge_proto::api::submit_request::Command;
use dredge_proto::api::{self, Event, JobRecord, State, SubmitRequest, event};
use dredge_worker::rows;
use prost::Message;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// A query waits while this much of its result has not been taken, and gives up after a while.
const UNTAKEN_BYTES: usize = 32 << 20;
const PATIENCE: Duration = Duration::from_secs(600);
/// A job that never ends keeps at least this many of its latest events.
const KEPT_EVENTS: usize = 5000;
const DESCRIPTION_CHARS: usize = 100;
/// Stands for rows that another watcher has taken, or that an earlier leader held.
const ROWS_GONE: event::Kind = event::Kind::RowsEnd(false);

#[derive(Default)]
struct History {
    events: Vec<Event>,
    /// How many came before those.
    dropped: usize,
    untaken_bytes: usize,
    /// The ids of its writing statements.
    ids: Vec<String>,
    end: Option<api::Job>,
    /// The name that its tasks carry.
    seat: String,
}

fn is_rows(event: &Event) -> bool {
    matches!(event.kind, Some(event::Kind::Rows(_) | event::Kind::RowsEnd(_)))
}

impl History {
    fn trim(&mut self) {
        if self.events.len() == 2 * KEPT_EVENTS && !self.events[..KEPT_EVENTS].iter().any(is_rows) {
            self.events.drain(..KEPT_EVENTS);
            self.ids.drain(..self.ids.len().saturating_sub(KEPT_EVENTS));
            self.dropped += KEPT_EVENTS;
        }
    }
}

pub struct Submission {
    pub id: String,
    /// In the queue. Unlike an id, it is never used again.
    pub place: String,
    pub idempotency_key: String,
    pub request: SubmitRequest,
    /// An earlier leader accepted it.
    pub is_inherited: bool,
    pub is_cancelled: AtomicBool,
    pub control: Arc<Control>,
    /// Changes with every event.
    pub changed: tokio::sync::watch::Sender<()>,
    pub submitted_at: i64,
    history: Mutex<History>,
}

impl Submission {
    pub fn new(place: String, record: JobRecord, is_inherited: bool) -> Self {
        let job = Self {
            id: record.id,
            place,
            idempotency_key: record.idempotency_key,
            request: record.request.unwrap_or_default(),
            is_inherited,
            is_cancelled: record.is_cancelled.into(),
            control: Arc::default(),
            changed: Default::default(),
            submitted_at: record.submitted_at_ms,
            history: Mutex::new(History { ids: record.started, ..History::default() }),
        };
        for Event { kind, is_last } in record.events {
            kind.into_iter().for_each(|kind| job.push(kind, is_last));
        }
        job
    }

    fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_named(&self, id: &str) -> bool {
        self.id == id || self.history().ids.iter().any(|known| known == id)
    }

    /// Those of its writing statements.
    pub fn ids(&self) -> Vec<String> {
        self.history().ids.clone()
    }

    pub fn set_seat(&self, name: &str) {
        name.clone_into(&mut self.history().seat);
    }

    pub fn is_over(&self) -> bool {
        self.history().end.is_some()
    }

    pub fn status(&self) -> api::Job {
        let description = match &self.request.command {
            Some(Command::Sql(sql)) => sql.split_whitespace().take(DESCRIPTION_CHARS).collect::<Vec<_>>().join(" "),
            Some(Command::Maintain(maintain)) => format!("maintain {}", maintain.root),
            Some(Command::Verify(verify)) => format!("verify {} {}", verify.a, verify.b),
            Some(Command::Backfill(backfill)) => format!("backfill {}", backfill.name),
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
        let Some(index) = number.checked_sub(history.dropped) else {
            let gap =
                (number + 1 == history.dropped).then(|| event::Kind::Warning("the oldest results are left out".into()));
            return Some(Event { kind: gap, is_last: false });
        };
        let event = history.events.get_mut(index)?;
        Some(match &event.kind {
            Some(event::Kind::Rows(_) | event::Kind::RowsEnd(_)) if !takes_rows => Event::default(),
            Some(event::Kind::Rows(bytes)) => {
                history.untaken_bytes -= bytes.len();
                std::mem::replace(event, Event { kind: Some(ROWS_GONE), is_last: false })
            }
            _ => event.clone(),
        })
    }

    /// Every event but the rows, and the name that the job's tasks carry.
    pub fn trace(&self) -> (Vec<Event>, String) {
        let history = self.history();
        (history.events.iter().filter(|event| !is_rows(event)).cloned().collect(), history.seat.clone())
    }

    /// What the next leader gets of a job that has come to this end.
    pub fn record(&self, end: &api::Job) -> JobRecord {
        let only = |kind| Event { kind: Some(kind), is_last: false };
        let (mut events, mut bytes) = (Vec::new(), 0);
        for event in &self.history().events {
            match event.kind {
                Some(event::Kind::RowsEnd(true)) => events.extend([only(ROWS_GONE), event.clone()]),
                Some(event::Kind::Rows(_) | event::Kind::RowsEnd(_)) => {}
                _ => {
                    bytes += event.encoded_len();
                    events.extend((bytes <= LARGEST_RECORD / 2).then(|| event.clone()));
                }
            }
        }
        if bytes > LARGEST_RECORD / 2 {
            events.push(only(event::Kind::Warning("the job gave more results than etcd keeps".into())));
        }
        events.push(Event { kind: Some(event::Kind::Finished(end.clone())), is_last: true });
        JobRecord {
            id: self.id.clone(),
            idempotency_key: self.idempotency_key.clone(),
            submitted_at_ms: self.submitted_at,
            events,
            ..JobRecord::default()
        }
    }

    pub fn push(&self, kind: event::Kind, is_last: bool) {
        let mut history = self.history();
        match &kind {
            event::Kind::Rows(bytes) => history.untaken_bytes += bytes.len(),
            event::Kind::Started(id) => {
                history.ids.retain(|known| lineage::stem(known) != lineage::stem(id));
                history.ids.push(id.clone());
            }
            event::Kind::Finished(job) => history.end = Some(job.clone()),
            _ => {}
        }
        history.events.push(Event { kind: Some(kind), is_last });
        history.trim();
        self.changed.send_replace(());
    }

    pub fn pass_on(&self, outcome: Outcome, is_last: bool) -> Result<()> {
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
}
