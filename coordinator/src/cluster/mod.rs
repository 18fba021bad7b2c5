//! Jobs on a cluster.
//!
//! The coordinator runs each submitted command in a [`crate::Session`] of its own, exactly as the
//! command line does: same planning, journal and commit. Only the engine differs. It hands every
//! physical plan to Ballista, which cuts it into stages, schedules them, shuffles and retries.

mod client;
mod queue;
mod scheduler;
mod server;

pub use client::Client;
pub use scheduler::Seat;
pub use server::{CoordinatorOptions, serve};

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
