//! From a statement to one commit: the SQL front end, a planner for each kind of job, the driver
//! that all jobs share, and the Delta log. Only this crate can write a log.

mod describe;
pub mod job;
pub mod log;
mod merge;
mod optimize;
mod scan;
mod session;
pub mod sql;
mod write;

pub use merge::Upsert;
pub use session::{Options, Outcome, Session};
