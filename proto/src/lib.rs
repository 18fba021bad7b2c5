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

    impl State {
        /// As users see it: `queued`, `running` and so on.
        pub fn name(self) -> String {
            self.as_str_name().trim_start_matches("STATE_").to_lowercase()
        }
    }

    impl Job {
        /// `None` until the job has ended.
        pub fn final_exit_code(&self) -> Option<u32> {
            (!matches!(self.state(), State::Queued | State::Running)).then_some(self.exit_code)
        }
    }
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
