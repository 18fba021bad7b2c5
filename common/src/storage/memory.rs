//! Files in this process's memory.

use super::{Entry, Put, Storage, Upload};
use crate::{Result, fail};
use bytes::Bytes;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Clones share their files.
#[derive(Clone, Default)]
pub struct Memory(Arc<Mutex<BTreeMap<String, (Bytes, i64)>>>);

impl Memory {
    fn files(&self) -> MutexGuard<'_, BTreeMap<String, (Bytes, i64)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn stamped(bytes: Bytes) -> (Bytes, i64) {
    (bytes, chrono::Utc::now().timestamp_millis())
}

struct Buffered {
    store: Memory,
    key: String,
    bytes: Vec<u8>,
}

impl std::io::Write for Buffered {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.bytes.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

impl Upload for Buffered {
    fn finish(self: Box<Self>) -> Result<()> {
        self.store.put(&self.key, self.bytes.into())
    }
}

impl Storage for Memory {
    fn read(&self, key: &str) -> Result<Bytes> {
        match self.files().get(key) {
            Some((bytes, _)) => Ok(bytes.clone()),
            None => fail!(Missing, "the file {key} is missing"),
        }
    }

    fn read_ranges(&self, key: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let bytes = self.read(key)?;
        if ranges.iter().any(|range| range.start > range.end || range.end > bytes.len() as u64) {
            fail!(Storage, "cannot read {key}: it is shorter than expected");
        }
        Ok(ranges.iter().map(|range| bytes.slice(range.start as usize..range.end as usize)).collect())
    }

    fn stat(&self, key: &str) -> Result<Option<Entry>> {
        let files = self.files();
        Ok(files.get(key).map(|(bytes, time)| Entry { name: String::new(), size: bytes.len() as u64, modified: *time }))
    }

    fn list(&self, folder: &str, after: &str) -> Result<Vec<Entry>> {
        let prefix = if folder.is_empty() { String::new() } else { format!("{folder}/") };
        let files = self.files();
        let below = files.range(prefix.clone()..).map_while(|(key, (bytes, time))| {
            Some(Entry { name: key.strip_prefix(&prefix)?.into(), size: bytes.len() as u64, modified: *time })
        });
        Ok(below.filter(|entry| entry.name.as_str() > after).collect())
    }

    fn put(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.files().insert(key.into(), stamped(bytes));
        Ok(())
    }

    fn put_if_absent(&self, key: &str, bytes: Bytes) -> Result<Put> {
        let mut files = self.files();
        if files.contains_key(key) {
            return Ok(Put::Taken);
        }
        files.insert(key.into(), stamped(bytes));
        Ok(Put::Created)
    }

    fn upload(&self, key: &str) -> Result<Box<dyn Upload>> {
        Ok(Box::new(Buffered { store: self.clone(), key: key.into(), bytes: Vec::new() }))
    }

    fn delete(&self, keys: &[String]) -> Result<()> {
        let mut files = self.files();
        for key in keys {
            files.remove(key);
        }
        Ok(())
    }
}
