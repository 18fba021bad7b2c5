//! Jobs on a cluster.
//!
//! The coordinator runs each submitted command in a [`crate::Session`] of its own, exactly as the
//! command line does: same planning, journal and commit. Only the engine differs. It hands every
//! physical plan to Ballista, which cuts it into stages, schedules them, shuffles and retries.
//!
//! A request passes from `client` through `api` to the `queue`, becomes a `submission`, and is followed
//! by a `watch`. Its `execution` takes a `seat`, whose plans get slots by `fairness`. With etcd, the
//! `election` gives the queue to one coordinator, which keeps its `records` there.

mod api;
mod client;
mod dispatch;
mod election;
mod etcd;
mod execution;
mod fairness;
mod lease;
mod ledger;
pub(crate) mod logbook;
mod members;
mod monitor;
mod queue;
mod records;
mod scheduler;
mod seat;
mod server;
mod submission;
mod watch;

pub use client::Client;
pub use etcd::EtcdOptions;
pub use ledger::TaskAttempt;
pub use monitor::{JobDetail, Monitor, Status, WorkerStatus};
pub use seat::Seat;
pub use server::{Coordinator, CoordinatorOptions};

use crate::sql::Engine;
use dredge_common::Result;
use dredge_common::settings::Settings;
use dredge_worker::Resources;
use dredge_worker::service::WorkerOptions;
use std::sync::Arc;

/// Runs a worker until the resources' control is interrupted.
pub fn work(options: &WorkerOptions, resources: Resources, log: &dyn Fn(String)) -> Result<()> {
    let engine = Engine::new(&Arc::new(resources), &Settings::default(), None)?;
    engine.runtime.block_on(dredge_worker::service::serve(options, &engine.resources, &engine.state, log))
}
