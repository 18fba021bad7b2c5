//! The Delta log: what a table is at some version, and how the next version comes to be.

mod checkpoint;
pub mod checksum;
mod commit;
pub mod conflict;
mod definition;
mod evolution;
pub mod features;
mod listing;
pub mod properties;
mod snapshot;
mod time_travel;
mod typed_stats;

pub use checkpoint::write as write_checkpoint;
pub use commit::{Commit, CommitStamp};
pub use definition::{CLUSTERING_DOMAIN, Definition};
pub use evolution::{FEED_COLUMNS, check_feed_columns};
pub use listing::Log;
pub use snapshot::Snapshot;
pub use time_travel::version_at;
