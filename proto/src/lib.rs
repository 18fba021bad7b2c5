//! The plain data that crosses a process boundary: Delta log actions, plans, tasks, outcomes and
//! journal records. Everything here is serialised as JSON, and nothing here does I/O.

mod actions;
mod filter;
mod plan;
mod task;

pub use actions::*;
pub use filter::*;
pub use plan::*;
pub use task::*;
