//! The plain data that crosses a process boundary: Delta log actions, plans, tasks, outcomes and
//! journal records. These are serialised as JSON; the job API is gRPC.

mod actions;
mod filter;
mod map;
mod plan;
mod task;

/// Generated from `api.proto`.
pub mod api {
    tonic::include_proto!("dredge.v1");
}

pub use actions::*;
pub use filter::*;
pub use map::*;
pub use plan::*;
pub use task::*;
