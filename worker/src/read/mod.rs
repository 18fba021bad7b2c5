//! Reading data files, whoever wrote them, into the table's physical types.

mod file;
mod footer_stats;
mod group;
pub mod infer;
mod pages;
pub mod text;
mod unicode;

pub use file::{DataFile, Prefetch, footer, parse_footer};
pub use group::{Group, Pieces, Rows};
pub use unicode::{as_utf8, encoding};

use crate::Resources;
use dredge_common::Result;
use dredge_common::schema::Shape;
use dredge_common::storage::Location;
use dredge_proto::Layout;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A table, as one task or scan reads it.
#[derive(Debug)]
pub struct Table {
    pub resources: Arc<Resources>,
    pub root: Location,
    pub shape: Shape,
    dialect: dredge_proto::Dialect,
    bytes_read: AtomicU64,
}

impl Table {
    pub fn new(resources: &Arc<Resources>, layout: &Layout) -> Result<Arc<Self>> {
        let root = resources.stores.locate(&layout.root)?;
        Ok(Arc::new(Self {
            resources: resources.clone(),
            root,
            shape: Shape::new(layout)?,
            dialect: layout.dialect.as_deref().cloned().unwrap_or_default(),
            bytes_read: AtomicU64::new(0),
        }))
    }

    /// The bytes fetched since the last call.
    pub fn take_bytes_read(&self) -> u64 {
        self.bytes_read.swap(0, Relaxed)
    }

    pub(crate) fn count_read(&self, bytes: u64) {
        self.bytes_read.fetch_add(bytes, Relaxed);
    }

    /// How many files it pays to read or write at once.
    pub fn io_threads(&self) -> usize {
        if self.root.is_remote() { 32 } else { self.resources.threads }
    }
}
