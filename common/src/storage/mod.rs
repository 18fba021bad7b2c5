//! Files, wherever they are.
//!
//! Every call blocks, so that planning, journalling and committing read from top to bottom and can
//! be simulated. Concurrency comes from running several tasks, and from the calls that take many
//! keys or ranges at once.

mod aws;
mod cloud;
mod confined;
mod local;
mod location;
mod memory;
mod stores;

pub use location::{Location, decode_path, encode_path, encode_url};
pub use memory::Memory;
pub use stores::Stores;

use crate::Result;
use bytes::Bytes;
use std::ops::Range;

#[derive(Debug, Clone, PartialEq)]
pub struct Entry {
    /// Relative to the folder that was listed.
    pub name: String,
    pub size: u64,
    /// In milliseconds since the epoch.
    pub modified: i64,
}

/// The answer to a put-if-absent. A put that surely stored nothing is an `Err` instead.
#[derive(Debug)]
pub enum Put {
    Created,
    /// The key is taken: perhaps by this very call, if the client retried it.
    Taken,
    /// The request failed in a way that leaves open whether it was, or still will be, stored.
    Unknown(crate::Error),
}

/// A file being written. Dropping it unfinished leaves nothing behind.
pub trait Upload: std::io::Write + Send {
    /// Returns once the file is durable.
    fn finish(self: Box<Self>) -> Result<()>;
}

/// A key is a path with `/` between its parts, and is not encoded.
pub trait Storage: Send + Sync {
    fn read(&self, key: &str) -> Result<Bytes>;

    fn read_each(&self, keys: &[String]) -> Result<Vec<Bytes>> {
        keys.iter().map(|key| self.read(key)).collect()
    }

    fn read_ranges(&self, key: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>>;

    fn stat(&self, key: &str) -> Result<Option<Entry>>;

    /// Every file at any depth below a folder whose name sorts after `after`, in order.
    fn list(&self, folder: &str, after: &str) -> Result<Vec<Entry>>;

    /// The names of the folders directly within a folder, in order. Links are not followed.
    fn folders(&self, folder: &str) -> Result<Vec<String>> {
        let files = self.list(folder, "")?;
        let names = files.iter().filter_map(|file| Some(file.name.split_once('/')?.0.to_string()));
        Ok(names.collect::<std::collections::BTreeSet<_>>().into_iter().collect())
    }

    /// Atomically creates or replaces a file.
    fn put(&self, key: &str, bytes: Bytes) -> Result<()>;

    fn put_if_absent(&self, key: &str, bytes: Bytes) -> Result<Put>;

    fn upload(&self, key: &str) -> Result<Box<dyn Upload>>;

    /// A key that is not there counts as deleted.
    fn delete(&self, keys: &[String]) -> Result<()>;

    /// Removes a folder if it is empty, in a store that has folders.
    fn remove_empty_folder(&self, _folder: &str) {}

    /// Fails if the store would let a put-if-absent overwrite. May write a file below `folder`.
    fn check_put_if_absent(&self, _folder: &str) -> Result<()> {
        Ok(())
    }

    /// Requests wait on a network, so it pays to make few large ones, side by side.
    fn is_remote(&self) -> bool {
        false
    }
}
