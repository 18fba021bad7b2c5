//! Counts the jobs and the attempts at tasks that end on this coordinator, and logs the attempts that fail.

use super::TaskAttempt;
use dredge_common::network::job_of_seat;
use dredge_proto::api::{Job, State};
use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Since the process started.
#[derive(Clone)]
pub struct Totals {
    pub jobs: BTreeMap<State, u64>,
    pub good_attempts: u64,
    pub failed_attempts: u64,
}

fn locked() -> MutexGuard<'static, Totals> {
    static TOTALS: Mutex<Totals> = Mutex::new(Totals { jobs: BTreeMap::new(), good_attempts: 0, failed_attempts: 0 });
    TOTALS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn totals() -> Totals {
    locked().clone()
}

pub fn job_ended(job: &Job) {
    *locked().jobs.entry(job.state()).or_default() += 1;
}

pub fn attempt_ended(seat: &str, attempt: &TaskAttempt, error: Option<&str>) {
    match error {
        None => locked().good_attempts += 1,
        Some(error) => {
            locked().failed_attempts += 1;
            let (job_id, stage_task, worker) = (job_of_seat(seat), &attempt.task, &attempt.worker);
            tracing::warn!(job_id, stage_task, worker, error, "attempt failed");
        }
    }
}
