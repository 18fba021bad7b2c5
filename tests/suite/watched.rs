//! A store in memory that lets a test step in before a commit, a journal record or a deletion.

use bytes::Bytes;
use dredge_common::Result;
use dredge_common::storage::{Entry, Memory, Put, Storage, Upload};

/// Is given the keys about to change. If it fails, they do not.
pub type Watcher = Box<dyn Fn(&[String]) -> Result<()> + Send + Sync>;

pub struct Watched {
    pub files: Memory,
    /// Called before each put-if-absent and each delete.
    pub before: Watcher,
}

impl Storage for Watched {
    fn read(&self, key: &str) -> Result<Bytes> {
        self.files.read(key)
    }

    fn read_ranges(&self, key: &str, ranges: &[std::ops::Range<u64>]) -> Result<Vec<Bytes>> {
        self.files.read_ranges(key, ranges)
    }

    fn stat(&self, key: &str) -> Result<Option<Entry>> {
        self.files.stat(key)
    }

    fn list(&self, folder: &str, after: &str) -> Result<Vec<Entry>> {
        self.files.list(folder, after)
    }

    fn put(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.files.put(key, bytes)
    }

    fn put_if_absent(&self, key: &str, bytes: Bytes) -> Result<Put> {
        (self.before)(&[key.into()]).and_then(|()| self.files.put_if_absent(key, bytes))
    }

    fn upload(&self, key: &str) -> Result<Box<dyn Upload>> {
        self.files.upload(key)
    }

    fn delete(&self, keys: &[String]) -> Result<()> {
        (self.before)(keys).and_then(|()| self.files.delete(keys))
    }
}
