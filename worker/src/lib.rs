//! Parquet in, Parquet out. A task reads some data files and writes new ones under names that no
//! other attempt uses. Nothing in this crate touches a table's log.
//!
//! A task runs on a thread of its own, which waits for storage; it hands decoding and encoding to
//! rayon, one column at a time. Inside this crate, arrays always have their physical types.

pub mod cluster;
pub mod compact;
pub mod cost;
pub mod functions;
pub mod node;
pub mod read;
mod resources;
mod rewrite;
pub mod rows;
pub mod sample;
pub mod service;
pub mod write;

pub use resources::{Resources, heaviest_first, side_by_side};

use dredge_common::{Error, Result};
use dredge_proto::{Output, Task};
use std::sync::Arc;
use write::Target;

/// Runs a task that needs no query. Its files go with the result, unless that is finished.
fn run_task(resources: &Arc<Resources>, output: &Output, task: &Task) -> Result<Target> {
    let target = Target::new(resources, output)?;
    match task {
        Task::Compact { files, tag } => compact::run(&target, files, tag)?,
        Task::Cluster { files, by, outputs } => cluster::run(&target, files, by, *outputs)?,
        Task::Rewrite { files, effects } => rewrite::run(&target, files, effects)?,
        Task::Insert { rows, change_feed } => write::insert(&target, rows::load(resources, rows), *change_feed)?,
        Task::Copy { files } => write::copy(&target, files)?,
        Task::Query { .. } => return Err(Error::internal("a query task has no input")),
    }
    Ok(target)
}
