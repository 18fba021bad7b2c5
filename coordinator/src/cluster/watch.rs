//! Follows a job's events, from one leader to the next.
//!
//! A new leader tells the job from its start again, so whatever has been shown is left out. Rows are
//! not kept, and a second run may give them in another order: a query that is cut short is an error.

use super::client::{Client, unknown};
use crate::Outcome;
use crate::job::JobResult;
use dredge_common::{Error, Kind, Result};
use dredge_proto::api::{self, Event, event};
use dredge_worker::rows;
use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use tonic::Streaming;

/// How often in a row a stream may break before it has caught up with the job.
const BREAKS: usize = 20;

/// How often something has been shown, and how often the current telling has had it.
#[derive(Default)]
struct Count {
    shown: usize,
    told: usize,
}

impl Count {
    fn is_next_new(&self) -> bool {
        self.told >= self.shown
    }

    /// Returns whether this one is new.
    fn tell(&mut self) -> bool {
        let is_new = self.is_next_new();
        self.told += 1;
        self.shown = self.shown.max(self.told);
        is_new
    }
}

pub struct Watch {
    client: Client,
    id: String,
    events: Option<Streaming<Event>>,
    breaks: usize,
    /// The watcher submitted the job, so stopping the watcher cancels it.
    is_owner: bool,
    is_cancelled: bool,
    /// With this id, the command can be run again safely.
    rerun_id: Option<String>,
    is_writing: bool,
    /// Warnings and results.
    notes: HashMap<String, Count>,
    queries: Count,
    is_within_query: bool,
}

impl Watch {
    pub fn new(client: &Client, id: &str) -> Self {
        Self {
            client: client.clone(),
            id: id.into(),
            events: None,
            breaks: 0,
            is_owner: false,
            is_cancelled: false,
            rerun_id: None,
            is_writing: false,
            notes: HashMap::new(),
            queries: Count::default(),
            is_within_query: false,
        }
    }

    pub fn owning(client: &Client, id: &str, rerun_id: Option<String>, is_writing: bool) -> Self {
        Self { is_owner: true, rerun_id, is_writing, ..Self::new(client, id) }
    }

    fn lost(&self, cause: Error) -> Error {
        if self.is_writing { unknown(&cause, self.rerun_id.as_deref()) } else { cause }
    }

    fn start_again(&mut self) {
        self.notes.values_mut().chain([&mut self.queries]).for_each(|count| count.told = 0);
    }

    fn receive(&mut self) -> Result<Event> {
        loop {
            if let Some(events) = &mut self.events {
                if let Ok(Some(event)) = self.client.runtime.block_on(events.message()) {
                    return Ok(event);
                }
                let leader = self.client.leader()?;
                self.breaks += 1;
                if !leader.is_durable || self.is_within_query || self.breaks > BREAKS {
                    dredge_common::fail!(Storage, "lost contact with the coordinator {}", leader.url);
                }
                (self.client.warn)(format!("lost contact with {}; following the job to the next leader", leader.url));
                self.client.replace_leader()?;
                self.start_again();
            }
            let request = &api::WatchRequest { id: self.id.clone(), takes_rows: self.is_owner };
            self.events = Some(self.client.call(|mut jobs| async move { jobs.watch(request.clone()).await })?);
        }
    }

    /// Whether an event is yet to be shown.
    fn is_new(&mut self, kind: &event::Kind) -> Result<bool> {
        Ok(match kind {
            event::Kind::Warning(text) => self.notes.entry(text.clone()).or_default().tell(),
            event::Kind::Result(json) => {
                let JobResult { operation, table, version, .. } = serde_json::from_str(json)?;
                self.notes.entry(format!("{operation} {table} {version:?}")).or_default().tell()
            }
            event::Kind::Rows(_) => {
                self.is_within_query = self.queries.is_next_new();
                self.is_within_query
            }
            event::Kind::RowsEnd(true) => {
                self.is_within_query = false;
                self.queries.tell()
            }
            event::Kind::RowsEnd(false) if self.queries.is_next_new() => {
                dredge_common::fail!(Storage, "a query's rows went to another client, or were lost with the connection")
            }
            event::Kind::RowsEnd(false) => false,
            event::Kind::Restarted(_) => {
                self.start_again();
                false
            }
            _ => true,
        })
    }

    /// The next event that gives something; `None` once the job has succeeded.
    fn next(&mut self) -> Result<Option<(event::Kind, bool)>> {
        let control = self.client.control.clone();
        loop {
            if !self.is_owner {
                control.check()?;
            } else if control.check().is_err() && !std::mem::replace(&mut self.is_cancelled, true) {
                let _ = self.client.cancel(&self.id);
            }
            let Event { kind: Some(kind), is_last } = self.receive().map_err(|cause| self.lost(cause))? else {
                continue;
            };
            if !self.is_new(&kind).map_err(|cause| self.lost(cause))? {
                continue;
            }
            match kind {
                event::Kind::Warning(text) => (self.client.warn)(text),
                event::Kind::Started(id) => self.rerun_id = Some(id),
                event::Kind::Progress(progress) => {
                    self.breaks = 0;
                    control.begin(&progress.phase, progress.total);
                    control.advance(progress.done);
                }
                event::Kind::Finished(job) => {
                    control.begin("", 0);
                    // A job that this process's own signal stopped exits as a local one would.
                    let own =
                        control.check().err().map(|error| error.kind).filter(|_| job.state() == api::State::Cancelled);
                    return Kind::of_exit_code(job.exit_code as u8)
                        .map_or(Ok(None), |kind| Err(Error::new(own.unwrap_or(kind), job.error)));
                }
                kind => {
                    control.begin("", 0);
                    return Ok(Some((kind, is_last)));
                }
            }
        }
    }

    pub fn follow(self, mut take: impl FnMut(Outcome, bool) -> Result<()>) -> Result<()> {
        let watch = Rc::new(RefCell::new(self));
        let mut is_within_rows = false;
        loop {
            let next = watch.borrow_mut().next()?;
            match next {
                None => return Ok(()),
                Some((event::Kind::Result(json), is_last)) => {
                    take(Outcome::Job(serde_json::from_str(&json)?), is_last)?
                }
                // Whoever took the rows may have stopped early; the rest are skipped here.
                Some((event::Kind::Rows(_), _)) if is_within_rows => {}
                Some((event::Kind::Rows(stream), is_last)) => {
                    let schema = rows::decode(stream.into())?
                        .first()
                        .map(|batch| batch.schema())
                        .ok_or_else(|| Error::internal("rows have no schema"))?;
                    let (source, ended) = (watch.clone(), Rc::new(std::cell::Cell::new(false)));
                    let has_ended = ended.clone();
                    let next = move || match source.borrow_mut().next() {
                        Ok(Some((event::Kind::Rows(stream), _))) => {
                            Some(rows::decode(stream.into()).map(|mut batches| batches.swap_remove(0)))
                        }
                        other => {
                            has_ended.set(true);
                            other.err().map(Err)
                        }
                    };
                    take(Outcome::Rows(schema, Box::new(std::iter::from_fn(next).fuse())), is_last)?;
                    is_within_rows = !ended.get();
                }
                Some(_) => is_within_rows = false,
            }
        }
    }
}
