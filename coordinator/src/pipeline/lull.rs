//! Spares a continuous run the jobs that it knows to have nothing to do, so that a quiet poll only lists folders.

use super::file::TableKind;
use super::{Run, step};
use crate::Session;
use crate::log::Log;
use crate::sql::Source;
use dredge_common::Result;
use dredge_common::storage::{Entry, Location};
use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The last commit of a table, of its quarantine and of each of its inputs.
pub type Heads = Vec<Option<Entry>>;

/// By table, how things stood when it last turned out to be up to date.
#[derive(Default)]
pub struct Lull(Mutex<HashMap<usize, Heads>>);

/// `None` if the table may have work that no log shows.
pub fn heads(run: &Run, index: usize, session: &Session) -> Result<Option<Heads>> {
    let vertex = &run.graph.vertices[index];
    let is_hidden = match &vertex.table.kind {
        TableKind::Ingest(landing) => step::ingest(run, index, landing)?.pending(session)? > 0,
        TableKind::Sql(sql) => {
            Source::single(&sql.value)?.words().any(|word| ["parquet", "csv", "json"].contains(&&*word))
        }
        TableKind::Changes(_) => false,
    };
    let head = |root: &Location| Ok(Log::new(root).list_for(None)?.commits.pop_last().map(|(_, entry)| entry));
    let roots = [&vertex.root, &vertex.quarantine].into_iter().chain(vertex.inputs.iter().map(|edge| &edge.root));
    (!is_hidden).then(|| roots.map(head).collect()).transpose()
}

impl Lull {
    fn known(&self) -> MutexGuard<'_, HashMap<usize, Heads>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn lasts(&self, index: usize, heads: &Heads) -> bool {
        self.known().get(&index) == Some(heads)
    }

    /// `heads` must be from before the job that found nothing to do.
    pub fn begin(&self, index: usize, heads: Heads) {
        self.known().insert(index, heads);
    }
}
