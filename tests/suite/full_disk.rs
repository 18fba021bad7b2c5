//! A disk that fills up just as a job journals a finished task.

use crate::sandbox::{Sandbox, resources};
use bytes::Bytes;
use dredge_common::storage::{Entry, Memory, Put, Storage, Stores, Upload};
use dredge_common::{Result, fail};
use dredge_coordinator::Options;
use std::ops::Range;
use std::sync::Arc;

/// Has room for data files, but for no record that names one.
struct Full(Memory);

impl Storage for Full {
    fn put_if_absent(&self, key: &str, bytes: Bytes) -> Result<Put> {
        if String::from_utf8_lossy(&bytes).contains(".parquet") {
            fail!(Storage, "the disk is full");
        }
        self.0.put_if_absent(key, bytes)
    }

    fn read(&self, key: &str) -> Result<Bytes> {
        self.0.read(key)
    }

    fn read_ranges(&self, key: &str, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.0.read_ranges(key, ranges)
    }

    fn stat(&self, key: &str) -> Result<Option<Entry>> {
        self.0.stat(key)
    }

    fn list(&self, folder: &str, after: &str) -> Result<Vec<Entry>> {
        self.0.list(folder, after)
    }

    fn put(&self, key: &str, bytes: Bytes) -> Result<()> {
        self.0.put(key, bytes)
    }

    fn upload(&self, key: &str) -> Result<Box<dyn Upload>> {
        self.0.upload(key)
    }

    fn delete(&self, keys: &[String]) -> Result<()> {
        self.0.delete(keys)
    }
}

#[test]
fn files_that_the_journal_had_no_room_for_are_deleted() {
    let (disk, stores) = (Memory::default(), Stores::default());
    stores.mount("memory://disk", Arc::new(Full(disk.clone())));
    let options = Options { warehouse: "memory://disk".into(), job_id: Some("nightly".into()), ..Options::default() };
    let error = Sandbox::new(options, resources(stores, 1 << 30)).run("CREATE TABLE t AS SELECT 1 AS id").unwrap_err();
    assert_eq!(error.message, "the disk is full");
    let names: Vec<String> = disk.list("t", "").unwrap().into_iter().map(|file| file.name).collect();
    assert_eq!(names, ["_dredge/jobs/nightly/1/0000000000.json", "_dredge/jobs/nightly/1/0000000001.json"]);
}
