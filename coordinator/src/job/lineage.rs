//! Generated ids that a coordinator which takes over a command can find again.
//!
//! A command such as a backfill runs many jobs, in no fixed order. The name in each one's id is
//! therefore made from the command, the table and the request, and not by chance.

use super::identity::{digest, named_id, read_generated_id};
use dredge_common::storage::Location;
use dredge_proto::Version;
use std::sync::{Arc, Mutex, PoisonError};

#[derive(Debug, Clone)]
pub struct Lineage {
    /// Unique to the command.
    name: String,
    /// The ids of earlier runs that this one has not yet taken up.
    inherited: Arc<Mutex<Vec<String>>>,
}

/// What the ids of all runs of one job start with. Any other id is its own stem.
pub fn stem(id: &str) -> &str {
    read_generated_id(id).and_then(|_| id.rsplit_once("-v")).map_or(id, |(stem, _)| stem)
}

impl Lineage {
    pub fn new(name: String, inherited: Vec<String>) -> Self {
        Self { name, inherited: Arc::new(Mutex::new(inherited)) }
    }

    pub fn new_id(&self, root: &Location, statement: usize, request: &str, first_version: Version) -> String {
        named_id(&digest(&format!("{} {root} {request}", self.name)), statement, first_version)
    }

    /// The id under which an earlier run started the same job. It is given only once, because a
    /// command that goes on may ask the same of the table again.
    pub fn take_earlier(&self, new_id: &str) -> Option<String> {
        let mut inherited = self.inherited.lock().unwrap_or_else(PoisonError::into_inner);
        inherited.extract_if(.., |id| stem(id) == stem(new_id)).last()
    }
}
