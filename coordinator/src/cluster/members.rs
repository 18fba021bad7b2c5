//! Who is on the cluster now: workers, running jobs, and the jobs that change a table or wait to.

use super::ledger::Ledger;
use ballista_core::serde::protobuf::TaskStatus;
use dredge_common::control::Control;
use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Workers send several heartbeats a second.
pub const DEAD_AFTER: Duration = Duration::from_secs(8);
/// A connection that closes is a dead worker's, unless a proxy has merely grown tired of it.
const DEAD_AFTER_HANG_UP: Duration = Duration::from_secs(1);

pub struct Worker {
    pub slots: usize,
    pub memory: u64,
    /// When it counts as dead, unless it is heard from.
    deadline: Instant,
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
            let deadline = Instant::now() + DEAD_AFTER;
            let new = Worker { slots, memory, deadline, address: String::new() };
            self.workers.entry(id).or_insert(new).deadline = deadline;
        }
    }

    pub fn hung_up(&mut self, id: &str) {
        if let Some(worker) = self.workers.get_mut(id) {
            worker.deadline = worker.deadline.min(Instant::now() + DEAD_AFTER_HANG_UP);
        }
    }

    pub fn reported(&mut self, worker: &str, status: &TaskStatus) {
        self.ledger.reported(worker, status, |seat| self.jobs.get(seat).is_some_and(|job| job.check().is_ok()));
    }

    /// Drops the silent workers. Returns them, and any other that is gone and still has tasks.
    pub fn sweep(&mut self) -> BTreeSet<String> {
        let silent = self.workers.extract_if(|_, worker| worker.deadline <= Instant::now());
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
