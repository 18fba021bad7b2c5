//! Starts a plan's tasks on the engine, a few at a time, and hands on their outcomes.

use super::activity::Tasks;
use crate::sql::Engine;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use dredge_common::{Error, Result};
use dredge_proto::{Outcome, Plan, Slice, Task};
use dredge_worker::node;
use futures::StreamExt;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

/// Told of outcomes as they come.
pub trait Listener {
    fn accept(&mut self, task: usize, outcome: Outcome);

    /// Called after every outcome and every so often. An error stops the job.
    fn tick(&mut self) -> Result<()>;
}

/// The size of a task's input, for showing progress.
pub fn input_bytes(plan: &Plan, task: &Task) -> u64 {
    match task {
        Task::Query { slice, .. } => plan.counts.query.bytes / slice.count as u64,
        Task::Copy { files } => files.iter().map(|add| add.size).sum(),
        _ => task.replaces().iter().map(|add| add.size).sum(),
    }
}

pub struct Runner<'a> {
    pub engine: &'a Engine,
    /// How many tasks may run at once.
    pub slots: &'a dyn Fn() -> usize,
    /// Plans one slice of the job's query.
    pub query: &'a dyn Fn(Slice) -> Result<Arc<dyn ExecutionPlan>>,
}

impl Runner<'_> {
    /// How much of the memory for tasks a task claims. The others stream, and claim none.
    fn claim(&self, plan: &Plan, task: &Task) -> f64 {
        match task {
            _ if self.engine.seat.is_some() => 0.0,
            Task::Cluster { .. } => {
                input_bytes(plan, task) as f64 / crate::optimize::cube_bytes(&self.engine.resources) as f64
            }
            Task::Query { .. } => 0.5,
            _ => 0.0,
        }
    }

    /// Each partition of the rows gets a writer, and files, of its own. That pays only if each has
    /// enough to fill them.
    fn rows(&self, plan: &Plan, slice: Slice) -> Result<Arc<dyn ExecutionPlan>> {
        let rows = (self.query)(slice)?;
        let files_each = if plan.output.layout.partition_columns.is_empty() { 2 } else { 64 };
        let writers = rows.properties().partitioning.partition_count();
        let bytes_each = plan.counts.query.bytes / (slice.count * writers.max(1)) as u64;
        // On a cluster, the tasks of a large join write their own rows, or one worker would write them all.
        let is_spread = self.engine.seat.is_some() && bytes_each >= 8 << 20 && crate::join::ends_in_equi_join(&rows);
        Ok(if writers > 1 && !is_spread && bytes_each / files_each < plan.output.target_size {
            Arc::new(CoalescePartitionsExec::new(rows))
        } else {
            rows
        })
    }

    fn start(&self, plan: &Plan, number: usize) -> Result<impl Future<Output = Result<Outcome>> + use<>> {
        let resources = &self.engine.resources;
        let node = match &plan.tasks[number] {
            Task::Query { slice, change_feed } => {
                node::write(resources, &plan.output, number, *change_feed, self.rows(plan, *slice)?)?
            }
            task => node::tasks(resources, &plan.output, &[(number, task)])?,
        };
        let (batches, root) = (self.engine.stream(node)?, resources.stores.locate(&plan.output.layout.root)?);
        Ok(async move {
            // A query may have several writers. All are heard out, so that no file goes unnoticed.
            let (mut all, mut result) = (Outcome::default(), Ok(()));
            for batch in batches.collect::<Vec<_>>().await {
                let reports = batch.map_err(Error::from).and_then(|batch| node::reports(&batch));
                result =
                    result.and(reports.map(|reports| reports.into_iter().for_each(|(_, outcome)| all.absorb(outcome))));
            }
            if result.is_err() && !all.written.is_empty() {
                let _ = tokio::task::block_in_place(|| root.delete(&all.written));
            }
            result.map(|()| all)
        })
    }

    /// Returns only when no task is running any more, so that the caller knows of every file written.
    pub fn run(&self, plan: &Plan, pending: Vec<usize>, listener: &mut dyn Listener) -> Result<()> {
        let mut tasks = Tasks::default();
        let mut pending = VecDeque::from(pending);
        let (sender, receiver) = channel();
        let mut running: BTreeMap<usize, f64> = BTreeMap::new();
        let mut result = Ok(());
        loop {
            while let Some(&number) = pending.front().filter(|_| result.is_ok() && running.len() < (self.slots)()) {
                let claim = self.claim(plan, &plan.tasks[number]);
                if !running.is_empty() && running.values().sum::<f64>() + claim > 1.0 {
                    break;
                }
                pending.pop_front();
                result = self.engine.resources.control.check().and_then(|()| self.start(plan, number)).map(|task| {
                    let (sender, runtime) = (sender.clone(), &self.engine.runtime);
                    let task = runtime.spawn(task);
                    runtime.spawn(async move {
                        sender.send((number, task.await.map_err(Error::internal).flatten())).is_ok()
                    });
                    running.insert(number, claim);
                    tasks.started(number);
                });
            }
            self.engine.resources.control.set_tasks_left(pending.len() + running.len());
            if running.is_empty() {
                return result;
            }
            match receiver.recv_timeout(Duration::from_millis(100)) {
                Ok((number, outcome)) => {
                    running.remove(&number);
                    tasks.ended(number, &outcome);
                    result = result.and(outcome.map(|outcome| listener.accept(number, outcome)));
                }
                Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => {}
            }
            result = result.and_then(|()| listener.tick());
        }
    }
}
