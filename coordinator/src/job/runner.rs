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

/// By task.
type Outcomes = BTreeMap<usize, Outcome>;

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

/// How many of the pending tasks a worker gets at once, to run one after another.
///
/// Whatever Ballista hands out costs the coordinator the same few milliseconds, so the larger the cluster, the
/// longer the series. They shorten towards the end of a job, so that all workers finish together.
fn series_length(plan: &Plan, pending: &VecDeque<usize>, slots: usize) -> usize {
    const SLOTS_PER_STEP: usize = 128;
    // A failure repeats a whole series, and it has one `--task-timeout`.
    const MOST_TASKS: usize = 16;
    const MOST_BYTES: u64 = 4 << 30;
    let most = (slots / SLOTS_PER_STEP).min(pending.len().div_ceil(2 * slots)).min(MOST_TASKS);
    let mut bytes = 0;
    let fits = |task: &&Task| {
        bytes += input_bytes(plan, task);
        bytes <= MOST_BYTES && !matches!(task, Task::Query { .. } | Task::Insert { .. })
    };
    pending.iter().take(most).map(|number| &plan.tasks[*number]).take_while(fits).count().max(1)
}

pub struct Runner<'a> {
    pub engine: &'a Engine,
    /// How many tasks may run at once.
    pub slots: &'a dyn Fn() -> usize,
    /// Plans one slice of the job's query.
    pub query: &'a dyn Fn(Slice) -> Result<Arc<dyn ExecutionPlan>>,
}

impl Runner<'_> {
    /// How much of this process's memory for tasks a task claims. The others stream, and claim none.
    fn claim(&self, plan: &Plan, task: &Task) -> f64 {
        match task {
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

    /// Starts a series of tasks, of which a query is always alone.
    fn start(&self, plan: &Plan, series: &[usize]) -> Result<impl Future<Output = Result<Outcomes>> + use<>> {
        let resources = &self.engine.resources;
        let tasks: Vec<(usize, &Task)> = series.iter().map(|&number| (number, &plan.tasks[number])).collect();
        let mut all = Outcomes::new();
        let node = match tasks[0] {
            (number, Task::Query { slice, change_feed }) => {
                all.insert(number, Outcome::default());
                node::write(resources, &plan.output, number, *change_feed, self.rows(plan, *slice)?)?
            }
            _ => node::tasks(resources, &plan.output, &tasks)?,
        };
        let expected = series.len();
        let (batches, root) = (self.engine.stream(node)?, resources.stores.locate(&plan.output.layout.root)?);
        Ok(async move {
            // A query may have several writers. All are heard out, so that no file goes unnoticed.
            let mut result = Ok(());
            for batch in batches.collect::<Vec<_>>().await {
                let reports = batch.map_err(Error::from).and_then(|batch| node::reports(&batch));
                let absorb = |(number, outcome)| all.entry(number).or_default().absorb(outcome);
                result = result.and(reports.map(|reports| reports.into_iter().for_each(absorb)));
            }
            if result.is_ok() && all.len() != expected {
                result = Err(Error::internal("a task ended without a report"));
            }
            let written = || all.values().flat_map(|outcome| outcome.written.clone());
            if result.is_err() && written().next().is_some() {
                let _ = tokio::task::block_in_place(|| root.delete(&written().collect::<Vec<_>>()));
            }
            result.map(|()| all)
        })
    }

    /// Returns only when no task is running any more, so that the caller knows of every file written.
    pub fn run(&self, plan: &Plan, pending: Vec<usize>, listener: &mut dyn Listener) -> Result<()> {
        let mut tasks = Tasks::default();
        let mut pending = VecDeque::from(pending);
        let (sender, receiver) = channel();
        // The claim of each series, by its first task.
        let mut running: BTreeMap<usize, f64> = BTreeMap::new();
        let mut left = pending.len();
        let mut result = Ok(());
        loop {
            let slots = (self.slots)();
            while let Some(&number) = pending.front().filter(|_| result.is_ok() && running.len() < slots) {
                let claim = self.claim(plan, &plan.tasks[number]);
                if self.engine.seat.is_none() && !running.is_empty() && running.values().sum::<f64>() + claim > 1.0 {
                    break;
                }
                let length = if self.engine.seat.is_some() { series_length(plan, &pending, slots) } else { 1 };
                let series: Vec<usize> = pending.drain(..length).collect();
                result = self.engine.resources.control.check().and_then(|()| self.start(plan, &series)).map(|task| {
                    let (sender, runtime) = (sender.clone(), &self.engine.runtime);
                    let task = runtime.spawn(task);
                    series.iter().for_each(|number| tasks.started(*number));
                    runtime.spawn(async move {
                        sender.send((series, task.await.map_err(Error::internal).flatten())).is_ok()
                    });
                    running.insert(number, claim);
                });
            }
            self.engine.resources.control.set_tasks_left(left);
            if running.is_empty() {
                return result;
            }
            match receiver.recv_timeout(Duration::from_millis(100)) {
                Ok((series, outcomes)) => {
                    running.remove(&series[0]);
                    left -= series.len();
                    series.iter().for_each(|task| tasks.ended(*task, outcomes.as_ref().map(|all| &all[task])));
                    let accept = |(task, outcome)| listener.accept(task, outcome);
                    result = result.and(outcomes.map(|all| all.into_iter().for_each(accept)));
                }
                Err(RecvTimeoutError::Timeout | RecvTimeoutError::Disconnected) => {}
            }
            result = result.and_then(|()| listener.tick());
        }
    }
}
