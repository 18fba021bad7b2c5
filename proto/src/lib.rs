//! The plain data that crosses a process boundary: Delta log actions, plans, tasks, outcomes and
//! journal records. These are serialised as JSON; the job API is gRPC.

mod actions;
mod dialect;
mod filter;
mod map;
mod plan;
mod task;

/// Generated from `api.proto` and `leader.proto`.
pub mod api {
    tonic::include_proto!("dredge.v1");
}

/// Generated from `etcd.proto`.
pub mod etcd {
    tonic::include_proto!("etcdserverpb");
}

pub use actions::*;
pub use dialect::*;
pub use filter::*;
pub use map::*;
pub use plan::*;
pub use task::*;
