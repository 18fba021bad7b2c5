//! From a statement to one commit: the SQL front end, a planner for each kind of job, the driver
//! that all jobs share, and the Delta log. Only this crate can write a log.

pub mod cluster;
mod command;
mod describe;
pub mod http;
pub mod ingest;
pub mod job;
mod join;
pub mod lifecycle;
pub mod log;
pub mod maintain;
mod merge;
mod optimize;
pub mod pipeline;
mod scan;
mod session;
pub mod sql;
mod verify;
mod write;

pub use session::{Batches, Options, Outcome, Session};

/// For a thread that runs a session: planning recurses as deep as a statement's expressions nest.
pub const STACK_BYTES: usize = 512 << 20;
