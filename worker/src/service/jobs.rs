//! The jobs that a worker has tasks of: their progress goes to the coordinator, and their end comes back.

use crate::Resources;
use dredge_common::network::{self, VERSION};
use dredge_common::{Error, Kind, Result};
use dredge_proto::api::workers_client::WorkersClient;
use dredge_proto::api::{HeartbeatReply, HeartbeatRequest, Work, WorkerName};
use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tonic::transport::Channel;

const SIGTERM: u8 = 15;

#[derive(Default)]
struct State {
    running: HashMap<String, Arc<Resources>>,
    rules: HeartbeatReply,
    has_left: bool,
}

pub struct Jobs {
    /// The worker's current identity.
    pub worker: String,
    base: Resources,
    client: WorkersClient<Channel>,
    slots: usize,
    state: Mutex<State>,
}

impl Jobs {
    pub fn new(base: &Resources, channel: Channel, slots: usize) -> Self {
        Self {
            worker: uuid::Uuid::new_v4().to_string(),
            base: base.clone(),
            client: WorkersClient::new(channel),
            slots,
            state: Mutex::default(),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// What the tasks of one job run with.
    pub fn resources(&self, job: &str) -> Arc<Resources> {
        let mut state = self.state();
        let stores = Arc::new(self.base.stores.confined(&state.rules.allowed_paths, None));
        let fresh = || Arc::new(Resources { stores, control: Arc::default(), ..self.base.clone() });
        let resources = state.running.entry(job.into()).or_insert_with(fresh).clone();
        // A task that was on its way in when the worker left.
        if state.has_left {
            resources.control.interrupt(SIGTERM);
        }
        resources
    }

    pub fn task_timeout(&self) -> Duration {
        Duration::from_secs(self.state().rules.task_timeout_seconds)
    }

    /// Keeps a call open, which the end of this process closes.
    pub async fn attend(&self) -> std::convert::Infallible {
        loop {
            let _ = self.client.clone().attend(WorkerName { worker: self.worker.clone() }).await;
            tokio::time::sleep(super::HEARTBEAT).await;
        }
    }

    pub async fn heartbeat(&self) -> Result<()> {
        let request = {
            let state = self.state();
            let work = |(job, resources): (&String, &Arc<Resources>)| Work {
                job: job.clone(),
                bytes_done: resources.control.take_done(),
                bytes_scanned: resources.control.take_scanned(),
            };
            HeartbeatRequest {
                version: VERSION.into(),
                worker: self.worker.clone(),
                slots: if state.has_left { 0 } else { self.slots as u32 },
                memory: self.base.memory,
                work: state.running.iter().map(work).collect(),
            }
        };
        let refusal = |status: tonic::Status| {
            Error::new(
                if status.code() == tonic::Code::FailedPrecondition { Kind::Request } else { Kind::Storage },
                network::root_cause(&status),
            )
        };
        let reply = self.client.clone().heartbeat(request).await.map_err(refusal)?.into_inner();
        let mut state = self.state();
        reply
            .stopped
            .iter()
            .filter_map(|job| state.running.remove(job))
            .for_each(|resources| _ = resources.control.interrupt(SIGTERM));
        state.rules = reply;
        Ok(())
    }

    /// Stops every task. The future ends once they have removed their files.
    pub fn stop(&self) -> impl Future<Output = ()> + use<> {
        self.state().has_left = true;
        let running: Vec<Arc<Resources>> = self.state().running.drain().map(|(_, resources)| resources).collect();
        running.iter().for_each(|resources| _ = resources.control.interrupt(SIGTERM));
        async move {
            while running.iter().any(|resources| Arc::strong_count(resources) > 1) {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        }
    }
}
