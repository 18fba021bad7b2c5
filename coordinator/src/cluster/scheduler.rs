//! Ballista's scheduler, set up to share slots fairly and to notice lost workers soon.

use super::fairness::Fairness;
use super::members::{DEAD_AFTER, Members, Roster};
use ballista_core::config::TaskSchedulingPolicy;
use ballista_core::extension::SessionConfigExt;
use ballista_core::serde::protobuf::ExecutorStoppedParams;
use ballista_core::serde::protobuf::scheduler_grpc_server::SchedulerGrpc;
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::{SchedulerConfig, TaskDistributionPolicy};
use ballista_scheduler::scheduler_server::SchedulerServer;
use datafusion::prelude::SessionConfig;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use dredge_common::{Error, Result};
use dredge_worker::Resources;
use dredge_worker::node::Codec;
use std::sync::{Arc, MutexGuard};
use std::time::Duration;
use tokio::sync::Notify;

const SWEEP_EVERY: Duration = Duration::from_millis(250);

pub struct Scheduler {
    pub ballista: SchedulerServer<LogicalPlanNode, PhysicalPlanNode>,
    /// Wakes the polls of idle workers.
    pub new_work: Arc<Notify>,
    roster: Roster,
}

impl Scheduler {
    pub async fn start(resources: Arc<Resources>) -> Result<Arc<Self>> {
        let (roster, new_work) = (Roster::default(), Arc::new(Notify::new()));
        let waker = new_work.clone();
        let config = SchedulerConfig {
            scheduling_policy: TaskSchedulingPolicy::PullStaged,
            task_distribution: TaskDistributionPolicy::Custom(Arc::new(Fairness::new(&roster))),
            // Later than our own sweep, which notes what a worker was running. A busy one polls every five seconds.
            executor_timeout_seconds: DEAD_AFTER.as_secs() + 2,
            expire_dead_executor_interval_seconds: 1,
            executor_termination_grace_period: 0,
            // A job waits for workers until it is cancelled.
            no_executors_grace_period_seconds: u32::MAX.into(),
            finished_job_data_clean_up_interval_seconds: 0,
            finished_job_state_clean_up_interval_seconds: 5,
            override_physical_codec: Some(Arc::new(Codec::new(move |_| resources.clone()))),
            on_work_available: Some(Arc::new(move |_| waker.notify_waiters())),
            ..SchedulerConfig::default()
        };
        let builder = Arc::new(ballista_core::utils::default_session_builder);
        let cluster = BallistaCluster::new_memory(
            config.scheduler_endpoint(),
            builder,
            Arc::new(SessionConfig::new_with_ballista),
        );
        let ballista = ballista_scheduler::scheduler_process::create_scheduler(cluster, Arc::new(config))
            .await
            .map_err(Error::internal)?;
        let scheduler = Arc::new(Self { ballista, new_work, roster });
        tokio::spawn(scheduler.clone().sweep());
        Ok(scheduler)
    }

    pub fn members(&self) -> MutexGuard<'_, Members> {
        self.roster.lock()
    }

    /// Has the tasks of lost workers run again, even one that was handed out as its worker left.
    async fn sweep(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SWEEP_EVERY).await;
            let lost = self.members().sweep();
            for executor_id in lost {
                let stopped = ExecutorStoppedParams { executor_id, reason: "it is silent".into() };
                let _ = self.ballista.executor_stopped(tonic::Request::new(stopped)).await;
            }
        }
    }
}
