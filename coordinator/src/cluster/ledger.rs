//! Every attempt at a task, and what follows from those that fail.
//!
//! Ballista would hand a failed task straight back to the worker that failed it, and would run a task
//! that kills its worker on one worker after another, for ever.

use crate::job::now;
use ballista_core::serde::protobuf::{TaskStatus, task_status};
use ballista_scheduler::state::execution_graph::TaskDescription;
use dredge_worker::service::carried_error;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::time::{Duration, Instant};

/// Of all jobs together.
const REMEMBERED_ATTEMPTS: usize = 20_000;
/// How long a worker that has failed a task gets nothing else, unless another takes the task up.
const REST: Duration = Duration::from_secs(10);
/// As many as Ballista allows failures.
pub const MOST_LOSSES: usize = 4;
const LOST: &str = "its worker was lost";

#[derive(Debug, Clone)]
pub struct TaskAttempt {
    /// The same for every attempt at one task.
    pub task: String,
    pub worker: String,
    pub started_ms: i64,
    pub ended_ms: Option<i64>,
    pub error: Option<String>,
}

/// A plan, which Ballista calls a job; its stage; and the attempt.
type Key = (String, usize, usize);

/// Each attempt is kept with the name of its job's seat.
#[derive(Default)]
pub struct Ledger {
    running: HashMap<Key, (String, TaskAttempt)>,
    ended: VecDeque<(String, TaskAttempt)>,
    /// By worker and plan, until another worker has taken a task of that plan.
    failures: HashMap<(String, String), Instant>,
    /// The plans with a task that too many workers have died on.
    deadly: HashSet<String>,
}

impl Ledger {
    pub fn attempts(&self, seat: &str) -> Vec<TaskAttempt> {
        let all = self.ended.iter().chain(self.running.values());
        let mut own: Vec<_> = all.filter(|(name, _)| name == seat).map(|(_, attempt)| attempt.clone()).collect();
        own.sort_by_key(|attempt| attempt.started_ms);
        own
    }

    pub fn running_on(&self, worker: &str) -> usize {
        self.running.values().filter(|(_, attempt)| attempt.worker == worker).count()
    }

    pub fn running_by_seat(&self) -> HashMap<String, usize> {
        let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
        self.running.values().for_each(|(seat, _)| *counts.entry(seat).or_default() += 1);
        counts.into_iter().map(|(seat, count)| (seat.into(), count)).collect()
    }

    /// Whether a plan's next task is for others than this worker. What all are as bad at is kept from none.
    pub fn withholds<'a>(&self, plan: &str, worker: &str, all: impl Iterator<Item = &'a String> + Clone) -> bool {
        let stands_out = |counts: &dyn Fn(&str, &Instant) -> bool| {
            let is_bad = |one: &str| self.failures.iter().any(|((by, plan), when)| by == one && counts(plan, when));
            is_bad(worker) && !all.clone().all(|other| is_bad(other))
        };
        stands_out(&|failed, _| failed == plan) || stands_out(&|_, when| when.elapsed() < REST)
    }

    pub fn is_deadly(&self, plan: &str) -> bool {
        self.deadly.contains(plan)
    }

    pub fn handed_out(&mut self, worker: &str, task: &TaskDescription) {
        let (plan, stage) = (task.key.job_id.to_string(), task.key.stage_id);
        self.failures.retain(|(_, failed), _| *failed != plan);
        let partition = task.global_input_partition_ids.first().unwrap_or(&0);
        let attempt = TaskAttempt {
            task: format!("{plan}/{stage}/{partition}"),
            worker: worker.into(),
            started_ms: now(),
            ended_ms: None,
            error: None,
        };
        self.running.insert((plan, stage, task.key.task_id), (task.session_id.clone(), attempt));
    }

    pub fn reported(&mut self, worker: &str, status: &TaskStatus, is_wanted: impl Fn(&str) -> bool) {
        let failure = match &status.status {
            Some(task_status::Status::Failed(failure)) => Some(failure),
            Some(task_status::Status::Successful(_)) => None,
            _ => return,
        };
        let key = (status.job_id.clone(), status.stage_id as usize, status.task_id as usize);
        let Some(attempt) = self.running.remove(&key) else { return };
        if failure.is_some_and(|failure| failure.retryable) && is_wanted(&attempt.0) {
            self.failures.insert((worker.into(), key.0), Instant::now());
        }
        self.end(attempt, failure.map(|failure| carried_error(&failure.error).message));
    }

    fn end(&mut self, (seat, attempt): (String, TaskAttempt), error: Option<String>) {
        super::logbook::attempt_ended(&seat, &attempt, error.as_deref());
        if self.ended.len() == REMEMBERED_ATTEMPTS {
            self.ended.pop_front();
        }
        self.ended.push_back((seat, TaskAttempt { ended_ms: Some(now()), error, ..attempt }));
    }

    fn end_all(&mut self, error: &str, is_over: impl Fn(&Key, &TaskAttempt) -> bool) -> Vec<(Key, TaskAttempt)> {
        let over: Vec<_> = self.running.extract_if(|key, (_, attempt)| is_over(key, attempt)).collect();
        over.iter().for_each(|(_, attempt)| self.end(attempt.clone(), Some(error.into())));
        over.into_iter().map(|(key, (_, attempt))| (key, attempt)).collect()
    }

    pub fn left(&mut self, worker: &str) {
        self.end_all("its worker left", |_, attempt| attempt.worker == worker);
    }

    /// Nobody waits for this plan any more.
    pub fn forget(&mut self, plan: &str) {
        self.end_all("its job or query ended first", |key, _| key.0 == plan);
        self.failures.retain(|(_, failed), _| failed != plan);
        self.deadly.remove(plan);
    }

    /// Ends the attempts of workers that are gone without a word, and returns those workers.
    pub fn sweep(&mut self, is_alive: impl Fn(&str) -> bool) -> BTreeSet<String> {
        let mut workers = BTreeSet::new();
        for ((plan, ..), lost) in self.end_all(LOST, |_, attempt| !is_alive(&attempt.worker)) {
            let is_loss = |attempt: &TaskAttempt| attempt.task == lost.task && attempt.error.as_deref() == Some(LOST);
            if self.ended.iter().filter(|(_, attempt)| is_loss(attempt)).count() >= MOST_LOSSES {
                self.deadly.insert(plan);
            }
            workers.insert(lost.worker);
        }
        workers
    }
}
