//! The jobs of one table.

use super::Run;
use super::file::{ChangeLog, TableKind, values};
use super::graph::Vertex;
use super::refresh::{Input, Part, Refresh, Shared};
use super::report::{self, NAME, REASON, REFRESH, noted};
use super::upkeep;
use crate::Session;
use crate::ingest::{ApplyChanges, Ingest, Landing, OnFail, Report, Target, failures};
use crate::job::JobResult;
use crate::log::Snapshot;
use crate::sql::TableName;
use dredge_common::Result;
use std::cell::RefCell;

/// What one batch of a continuous run loads at most, unless the file says otherwise.
const BATCH_FILES: usize = 1000;
const BATCH_BYTES: u64 = 256 << 20;

/// What the tables below need to know.
#[derive(Debug, Clone, Copy, Default)]
pub struct Done {
    /// `--where` has replaced a slice here or above.
    pub is_sliced: bool,
    /// Landing files are left for another batch.
    pub has_more: bool,
    pub has_committed: bool,
}

pub struct Step<'a> {
    pub run: &'a Run<'a>,
    pub index: usize,
    pub follows_slice: bool,
    /// Told of each job as it ends.
    pub emit: &'a dyn Fn(JobResult),
}

fn target(vertex: &Vertex) -> Target {
    let table = vertex.table;
    let mut target = Target::new(TableName::Address(vertex.root.to_string()));
    target.quarantine = Some(TableName::Address(vertex.quarantine.to_string()));
    target.partition_by = values(&table.partition_by);
    target.cluster_by = table.cluster_by.iter().map(|name| name.value.split('.').map(String::from).collect()).collect();
    target.properties = table.properties.clone();
    target.comment = table.comment.clone();
    target.expect = table.expectations();
    target
}

pub fn ingest(run: &Run, index: usize, landing: &Landing) -> Result<Ingest> {
    let mut landing = landing.clone();
    landing.path = run.origin.resources.stores.absolute(&landing.path)?;
    if run.interval.is_some() {
        landing.max_files.get_or_insert(BATCH_FILES);
        landing.max_bytes.get_or_insert(BATCH_BYTES);
    }
    // Its landing files may be gone, so it is not rebuilt along with the rest.
    Ok(Ingest {
        target: target(&run.graph.vertices[index]),
        landing,
        full_refresh: run.is_full && run.named.contains(&index),
    })
}

pub fn apply_changes(run: &Run, index: usize, log: &ChangeLog) -> ApplyChanges {
    let vertex = &run.graph.vertices[index];
    ApplyChanges {
        target: target(vertex),
        from: TableName::Address(vertex.inputs[0].root.to_string()),
        keys: values(&log.keys),
        sequence_by: log.sequence_by.value.clone(),
        delete_when: log.delete_when.as_ref().map(|condition| condition.value.clone()),
        except: values(&log.except),
        keeps_history: log.keeps_history,
        full_refresh: run.is_full,
    }
}

/// For a table that has no job to run.
pub fn idle(vertex: &Vertex, refresh: &str, reason: String) -> JobResult {
    let result = JobResult { operation: "WRITE".into(), table: vertex.root.to_string(), ..JobResult::default() };
    noted(result, [(REFRESH, refresh.into()), (REASON, reason)])
}

impl<'a> Step<'a> {
    fn vertex(&self) -> &'a Vertex<'a> {
        &self.run.graph.vertices[self.index]
    }

    pub fn refresh<'b>(
        &self,
        session: &'b Session,
        sql: &'b str,
        part: Part,
        shared: &'b RefCell<Shared>,
    ) -> Refresh<'b>
    where
        'a: 'b,
    {
        let vertex = self.vertex();
        Refresh {
            session,
            table: vertex.table,
            sql,
            part,
            root: if part == Part::Accepted { &vertex.root } else { &vertex.quarantine },
            shared,
            is_full: self.run.is_full,
            slice: self.run.slice.as_deref(),
            follows_slice: self.follows_slice,
        }
    }

    pub fn run(&self, session: &mut Session) -> Result<Done> {
        let vertex = self.vertex();
        let mut done = Done { is_sliced: self.follows_slice, ..Done::default() };
        let mut inputs = Vec::new();
        for edge in &vertex.inputs {
            match Snapshot::load(&edge.root, None)? {
                Some(snapshot) => inputs.push(Input::of(&edge.name, snapshot, edge.is_direct)),
                None if edge.writer.is_none() => return Err(Snapshot::absent(&edge.root)),
                None => {
                    self.finish(session, idle(vertex, "none", format!("{} has no rows yet", edge.name)), &mut done);
                    return Ok(done);
                }
            }
        }
        upkeep::alter(session, vertex)?.into_iter().for_each(self.emit);
        match &vertex.table.kind {
            TableKind::Sql(sql) => {
                let shared = Shared::new(inputs);
                self.finish(session, self.refresh(session, &sql.value, Part::Accepted, &shared).run()?, &mut done);
                if vertex.table.quarantines() {
                    self.set_aside(self.refresh(session, &sql.value, Part::Quarantined, &shared).run()?);
                }
            }
            TableKind::Changes(log) => {
                self.loaded(session, apply_changes(self.run, self.index, log).run(session)?, &mut done)
            }
            TableKind::Ingest(landing) => {
                let job = ingest(self.run, self.index, landing)?;
                for number in 1.. {
                    self.loaded(session, job.run_batch(session, number)?, &mut done);
                    if !done.has_more || self.run.interval.is_some() {
                        break;
                    }
                }
            }
        }
        Ok(done)
    }

    fn loaded(&self, session: &Session, report: Report, done: &mut Done) {
        done.has_more = report.has_more;
        self.finish(session, report.result, done);
        report.quarantine.into_iter().for_each(|result| self.set_aside(result));
    }

    fn finish(&self, session: &Session, result: JobResult, done: &mut Done) {
        let (vertex, failures) = (self.vertex(), failures(&result));
        for check in vertex.table.expect.iter().filter(|check| matches!(check.on_fail, OnFail::Warn)) {
            if let Some(rows) = failures.get(&check.name).filter(|rows| **rows > 0) {
                session.warn(format!("{}: rows that fail the expectation `{}`: {rows}", vertex.name(), check.name));
            }
        }
        done.is_sliced |= report::note(&result, REFRESH) == "slice";
        done.has_committed |= result.version.is_some();
        (self.emit)(noted(result, [(NAME, vertex.name().into())]));
    }

    fn set_aside(&self, mut result: JobResult) {
        if result.num_affected_rows() > 0 {
            result.notes.entry(REFRESH.into()).or_insert_with(|| "append".into());
            (self.emit)(noted(result, [(NAME, self.vertex().table.quarantine_name())]));
        }
    }
}
