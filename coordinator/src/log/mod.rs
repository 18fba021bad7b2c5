//! The Delta log: what a table is at some version, and how the next version comes to be.

mod checkpoint;
mod commit;
pub mod conflict;
mod definition;
pub mod features;
mod listing;
pub mod properties;
mod snapshot;
mod time_travel;

pub use checkpoint::write as write_checkpoint;
pub use commit::{Commit, CommitStamp};
pub use definition::{CLUSTERING_DOMAIN, Definition};
pub use listing::Log;
pub use snapshot::Snapshot;
pub use time_travel::version_at;
