//! A read-only view of a coordinator, for probes, metrics and the dashboard.

use super::ledger::TaskAttempt;
use super::server::Node;
use dredge_proto::api::{self, Event, SubmitRequest};
use std::sync::Arc;

#[derive(Clone)]
pub struct Monitor(pub(super) Arc<Node>);

#[derive(Debug, Clone, Default)]
pub struct Status {
    pub is_leader: bool,
    /// It leads or can send clients to the leader, and is not stopping.
    pub is_ready: bool,
    /// The leader's URL, if one is known.
    pub leader: Option<String>,
    /// Oldest first. Only the leader has any, as it has workers and a backlog.
    pub jobs: Vec<api::Job>,
    pub workers: Vec<WorkerStatus>,
    /// Tasks that wait or run. A job that has yet to plan counts as one.
    pub backlog: u64,
}

#[derive(Debug, Clone)]
pub struct WorkerStatus {
    pub id: String,
    /// Of its shuffle port.
    pub address: String,
    pub slots: usize,
    pub running: usize,
    /// In bytes.
    pub memory: u64,
}

#[derive(Debug, Clone)]
pub struct JobDetail {
    pub job: api::Job,
    /// Empty for a job that ended under an earlier leader.
    pub request: SubmitRequest,
    /// All but the rows of queries.
    pub events: Vec<Event>,
    /// Those under this leader, as far as they are among the latest of all its jobs.
    pub attempts: Vec<TaskAttempt>,
}

impl Monitor {
    fn workers(&self) -> Vec<WorkerStatus> {
        let members = self.0.site.scheduler.members();
        let all = members.workers.iter().map(|(id, worker)| WorkerStatus {
            id: id.clone(),
            address: worker.address.clone(),
            slots: worker.slots,
            running: members.ledger.running_on(id),
            memory: worker.memory,
        });
        let mut workers: Vec<_> = all.collect();
        workers.sort_by(|a, b| (&a.address, &a.id).cmp(&(&b.address, &b.id)));
        workers
    }

    pub fn status(&self) -> Status {
        let is_running = self.0.site.resources.control.check().is_ok();
        let Ok(queue) = self.0.queue() else {
            let leader = self.0.view().leader.clone();
            return Status { is_ready: is_running && leader.is_some(), leader, ..Status::default() };
        };
        let jobs = queue.jobs().clone();
        Status {
            is_leader: true,
            is_ready: is_running,
            leader: Some(self.0.url.clone()),
            jobs: jobs.iter().map(|job| job.status()).collect(),
            workers: self.workers(),
            backlog: jobs.iter().filter(|job| !job.is_over()).map(|job| job.control.tasks_left().max(1)).sum(),
        }
    }

    pub fn job(&self, id: &str) -> Option<JobDetail> {
        let job = self.0.queue().ok()?.find(id).ok()?;
        let (events, seat) = job.trace();
        let attempts = self.0.site.scheduler.members().ledger.attempts(&seat);
        Some(JobDetail { job: job.status(), request: job.request.clone(), events, attempts })
    }
}
