//! Which job a free slot goes to: the one that has the fewest tasks running.
//!
//! Ballista's own policies run a stage to its end before they look at another plan. This one only
//! chooses the plan, and leaves the choice of its task to Ballista.

use super::members::Roster;
use ballista_core::JobId;
use ballista_core::error::BallistaError;
use ballista_core::serde::protobuf::AvailableVcores;
use ballista_core::serde::scheduler::{ExecutorData, ExecutorMetadata};
use ballista_scheduler::cluster::memory::InMemoryClusterState;
use ballista_scheduler::cluster::{BoundTask, ClusterState, DistributionPolicy};
use ballista_scheduler::config::TaskDistributionPolicy;
use ballista_scheduler::state::task_manager::JobInfoCache;
use datafusion::error::DataFusionError;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Instant;

pub struct Fairness {
    roster: Roster,
    /// When each seat last got a slot. Among equals, the one that has waited longest is next.
    served: tokio::sync::Mutex<HashMap<String, Instant>>,
}

/// A plan that has a task to run.
struct Ready<'a> {
    id: &'a JobId,
    plan: &'a JobInfoCache,
    seat: String,
    started: u64,
}

impl Ready<'_> {
    /// Ballista binds tasks only to the workers of a cluster, so it is shown one with a single slot.
    async fn next_task(&self, worker: &str) -> Result<Option<BoundTask>, BallistaError> {
        let described = ExecutorMetadata {
            id: worker.into(),
            host: String::new(),
            port: 0,
            grpc_port: 0,
            specification: Default::default(),
            os_info: Default::default(),
        };
        let (cluster, slot) = (
            InMemoryClusterState::default(),
            ExecutorData { executor_id: worker.into(), total_vcores: 1, available_vcores: 1 },
        );
        cluster.register_executor(described, slot).await?;
        let only = Arc::new(HashMap::from([(self.id.clone(), self.plan.clone())]));
        Ok(cluster.bind_schedulable_tasks(TaskDistributionPolicy::Bias, only, None).await?.pop())
    }
}

impl Fairness {
    pub fn new(roster: &Roster) -> Self {
        Self { roster: roster.clone(), served: Default::default() }
    }

    async fn fill(
        &self,
        worker: &str,
        slots: usize,
        mut ready: Vec<Ready<'_>>,
    ) -> Result<Vec<BoundTask>, BallistaError> {
        let (mut served, mut tasks) = (self.served.lock().await, Vec::new());
        let mut running = {
            let members = self.roster.lock();
            served.retain(|seat, _| members.jobs.contains_key(seat));
            ready.retain(|plan| {
                members.workers.contains_key(worker)
                    && !members.ledger.withholds(plan.id.as_ref(), worker, members.workers.keys())
            });
            members.ledger.running_by_seat()
        };
        // Each seat's oldest plan comes last.
        ready.sort_by_key(|plan| std::cmp::Reverse(plan.started));
        let mut seats: BTreeMap<String, Vec<Ready>> = BTreeMap::new();
        ready.into_iter().for_each(|plan| seats.entry(plan.seat.clone()).or_default().push(plan));
        while tasks.len() < slots {
            let rank = |plan: &Ready| (running.get(&plan.seat).copied(), served.get(&plan.seat).copied(), plan.started);
            let waiting = seats.values_mut().filter(|plans| !plans.is_empty());
            let Some(plans) = waiting.min_by_key(|plans| plans.last().map(rank)) else { break };
            let Some(plan) = plans.pop() else { break };
            let Some(task) = plan.next_task(worker).await? else { continue };
            self.roster.lock().ledger.handed_out(worker, &task.1);
            *running.entry(plan.seat.clone()).or_default() += 1;
            served.insert(plan.seat.clone(), Instant::now());
            tasks.push(task);
            plans.push(plan);
        }
        Ok(tasks)
    }
}

impl std::fmt::Debug for Fairness {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

#[async_trait::async_trait]
impl DistributionPolicy for Fairness {
    async fn bind_tasks(
        &self,
        budgets: Vec<&mut AvailableVcores>,
        plans: Arc<HashMap<JobId, JobInfoCache>>,
    ) -> datafusion::error::Result<Vec<BoundTask>> {
        // In pull mode there is only the worker that polls.
        let Some(budget) = budgets.into_iter().find(|budget| budget.vcores > 0) else { return Ok(Vec::new()) };
        let mut ready = Vec::new();
        for (id, plan) in plans.iter() {
            let mut graph = plan.execution_graph.write().await;
            if graph.fetch_running_stage(&[]).is_some() {
                ready.push(Ready { id, plan, seat: graph.session_id().into(), started: graph.start_time() });
            }
        }
        if ready.is_empty() {
            return Ok(Vec::new());
        }
        let filled = self.fill(&budget.executor_id, budget.vcores as usize, ready).await;
        filled.map_err(|error| DataFusionError::External(error.into()))
    }

    fn name(&self) -> &str {
        "fairness"
    }
}
