//! The line between a running statement and whoever watches it: stop requests go in, progress
//! comes out.

use crate::{Error, Kind, Result};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

#[derive(Debug, Default)]
pub struct Control {
    signal: AtomicU8,
    phase: Mutex<String>,
    done: AtomicU64,
    total: AtomicU64,
    scanned: AtomicU64,
    tasks_left: AtomicU64,
}

/// How far the current phase has come, in bytes of input.
#[derive(Debug, Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Progress {
    /// Empty while nothing runs.
    pub phase: String,
    pub done: u64,
    pub total: u64,
}

impl Control {
    /// Returns whether a stop had been asked for before.
    pub fn interrupt(&self, signal: u8) -> bool {
        self.signal.swap(signal, Relaxed) != 0
    }

    /// Withdraws a stop that this signal asked for, so that a prompt can run its next statement.
    pub fn forgive(&self, signal: u8) {
        let _ = self.signal.compare_exchange(signal, 0, Relaxed, Relaxed);
    }

    /// Long work calls this between steps.
    pub fn check(&self) -> Result<()> {
        match self.signal.load(Relaxed) {
            0 => Ok(()),
            signal => Err(Error::new(Kind::Interrupted(signal), "interrupted")),
        }
    }

    pub fn begin(&self, phase: &str, total: u64) {
        self.done.store(0, Relaxed);
        self.total.store(total, Relaxed);
        if let Ok(mut current) = self.phase.lock() {
            phase.clone_into(&mut current);
        }
    }

    pub fn advance(&self, bytes: u64) {
        self.done.fetch_add(bytes, Relaxed);
    }

    /// The progress since the last call.
    pub fn take_done(&self) -> u64 {
        self.done.swap(0, Relaxed)
    }

    pub fn count_scanned(&self, bytes: u64) {
        self.scanned.fetch_add(bytes, Relaxed);
    }

    /// The bytes that queries have fetched since the last call.
    pub fn take_scanned(&self) -> u64 {
        self.scanned.swap(0, Relaxed)
    }

    pub fn set_tasks_left(&self, tasks: usize) {
        self.tasks_left.store(tasks as u64, Relaxed);
    }

    /// Those of the current plan that wait or run.
    pub fn tasks_left(&self) -> u64 {
        self.tasks_left.load(Relaxed)
    }

    pub fn progress(&self) -> Progress {
        let total = self.total.load(Relaxed);
        let phase = self.phase.lock().map(|phase| phase.clone()).unwrap_or_default();
        Progress { phase, done: self.done.load(Relaxed).min(total), total }
    }
}
