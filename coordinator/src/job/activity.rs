//! What statements and their tasks log.

use super::{Identity, JobResult};
use dredge_common::Error;
use dredge_common::storage::Location;
use dredge_proto::Outcome;
use std::collections::HashMap;
use std::time::Instant;
use tracing::span::EnteredSpan;

/// While the result lives, all that this thread logs names the job.
pub fn started(identity: &Identity, table: &Location, operation: &str) -> EnteredSpan {
    let span = tracing::info_span!("job", job_id = identity.id, statement = identity.statement, %table).entered();
    tracing::info!(operation, "statement started");
    span
}

pub fn done(result: &JobResult) {
    tracing::info!(
        version = result.version,
        rows = result.num_affected_rows(),
        tasks = result.tasks,
        tasks_reused = result.tasks_reused,
        seconds = result.seconds,
        "statement done"
    );
}

/// The running tasks of one plan.
#[derive(Default)]
pub struct Tasks(HashMap<usize, Instant>);

impl Tasks {
    pub fn started(&mut self, task_id: usize) {
        self.0.insert(task_id, Instant::now());
        tracing::debug!(task_id, "task started");
    }

    pub fn ended(&mut self, task_id: usize, outcome: Result<&Outcome, &Error>) {
        let seconds = self.0.remove(&task_id).map(|start| start.elapsed().as_secs_f64());
        match outcome {
            Ok(outcome) => tracing::info!(task_id, seconds, files = outcome.written.len(), "task done"),
            // The job reports the error itself, so this is no warning.
            Err(error) => tracing::info!(task_id, seconds, %error, "task failed"),
        }
    }
}
