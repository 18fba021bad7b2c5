//! Files of rows that planning sets aside, whether the coordinator writes them or a worker.

use crate::{Resources, rows};
use arrow::array::RecordBatch;
use dredge_common::Result;
use dredge_common::storage::Location;
use dredge_proto::StoredRows;
use serde::{Deserialize, Serialize};
use std::io::Write;

/// Somewhere to leave files.
pub trait Store {
    /// Returns the file's address.
    fn write(&mut self, bytes: Vec<u8>) -> Result<String>;

    /// Stores the parts in one file, each readable on its own.
    fn store(&mut self, parts: &[Vec<RecordBatch>]) -> Result<Vec<StoredRows>> {
        if parts.is_empty() {
            return Ok(Vec::new());
        }
        let mut bytes = Vec::with_capacity(parts.iter().flatten().map(|batch| rows::weight(batch) + 4096).sum());
        let mut ranges = Vec::new();
        for batches in parts {
            let start = bytes.len() as u64;
            rows::encode(batches, &mut bytes)?;
            ranges.push(start..bytes.len() as u64);
        }
        let address = self.write(bytes)?;
        Ok(ranges.into_iter().map(|bytes| StoredRows { address: address.clone(), bytes }).collect())
    }
}

/// Where workers leave files: in a folder that all can reach, under names that start alike, so that
/// the coordinator also finds those of attempts that it never heard of.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Shelf {
    pub folder: String,
    pub prefix: String,
}

pub(super) struct OpenShelf {
    folder: Location,
    prefix: String,
}

impl Shelf {
    pub(super) fn open(&self, resources: &Resources) -> Result<OpenShelf> {
        Ok(OpenShelf { folder: resources.stores.locate(&self.folder)?, prefix: self.prefix.clone() })
    }
}

impl Store for OpenShelf {
    fn write(&mut self, bytes: Vec<u8>) -> Result<String> {
        put_rows(&self.folder.join(&format!("{}{}.arrows", self.prefix, uuid::Uuid::new_v4())), bytes)
    }
}

/// Returns the file's address.
pub fn put_rows(file: &Location, bytes: Vec<u8>) -> Result<String> {
    if file.is_remote() {
        let mut upload = file.upload()?;
        upload.write_all(&bytes)?;
        upload.finish()?;
    } else {
        file.put(bytes.into())?;
    }
    Ok(file.to_string())
}
