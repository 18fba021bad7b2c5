//! Who is on the cluster now: workers, running jobs, and the jobs that change a table or wait to.

use super::ledger::Ledger;
use ballista_core::serde::protobuf::TaskStatus;
use dredge_common::control::Control;
use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Workers send several heartbeats a second.
pub const DEAD_AFTER: Duration = Duration::from_secs(8);

pub struct Worker {
    pub slots: usize,
    pub memory: u64,
    pub seen: Instant,
    /// Of its shuffle port, once it has polled.
    pub address: String,
}

#[derive(Default)]
pub struct Members {
    pub workers: HashMap<String, Worker>,
    /// By the name that tasks carry.
    pub jobs: HashMap<String, Arc<Control>>,
    /// Tables, each with a job's ticket. The first for a table may change it.
    pub turns: Vec<(String, uuid::Uuid)>,
    pub ledger: Ledger,
}

impl Members {
    /// A worker that has no slots is leaving.
    pub fn heard_from(&mut self, id: String, slots: usize, memory: u64) {
        if slots == 0 {
            self.workers.remove(&id);
            self.ledger.left(&id);
        } else {
            let seen = Instant::now();
            self.workers.entry(id).or_insert(Worker { slots, memory, seen, address: String::new() }).seen = seen;
        }
    }

    pub fn reported(&mut self, worker: &str, status: &TaskStatus) {
        self.ledger.reported(worker, status, |seat| self.jobs.get(seat).is_some_and(|job| job.check().is_ok()));
    }

    /// Drops the silent workers. Returns them, and any other that is gone and still has tasks.
    pub fn sweep(&mut self) -> BTreeSet<String> {
        let silent = self.workers.extract_if(|_, worker| worker.seen.elapsed() >= DEAD_AFTER);
        let mut lost: BTreeSet<String> = silent.map(|(id, _)| id).collect();
        lost.extend(self.ledger.sweep(|worker| self.workers.contains_key(worker)));
        lost
    }
}

#[derive(Clone, Default)]
pub struct Roster(Arc<Mutex<Members>>);

impl Roster {
    pub fn lock(&self) -> MutexGuard<'_, Members> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
