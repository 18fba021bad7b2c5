//! Deciding what to read: which files a predicate leaves, and how they are shared out.

mod feed;
mod filter;
mod generated;
mod plain;
mod provider;
mod range;
mod selection;

pub use feed::Feed;
pub use filter::{Translator, partition_filter};
pub use plain::{PlainFiles, partition_values};
pub use provider::{FILE_COLUMN, POSITION_COLUMN, Provider};
pub use range::Range;
pub use selection::{Selection, coverage, whole_table};
