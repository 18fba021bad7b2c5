//! Where planning leaves rows for tasks: beside the journal if there is one, so that a resumed job
//! sees the same changes; otherwise in memory, and past a budget on the spill disk.

use arrow::array::RecordBatch;
use dredge_common::storage::{Location, Stores};
use dredge_common::{Error, Kind, Result};
use dredge_proto::StoredRows;
use dredge_worker::{Resources, rows};
use std::io::Write;
use std::sync::Arc;

pub struct Stash {
    resources: Arc<Resources>,
    stem: String,
    durable: Option<Location>,
    memory: Location,
    in_memory: Vec<String>,
    memory_bytes: u64,
    spilled: Vec<tempfile::TempPath>,
    files: usize,
}

impl Stash {
    pub fn new(resources: &Arc<Resources>, stem: &str, durable: Option<Location>) -> Result<Self> {
        let memory = resources.stores.locate(Stores::SCRATCH)?;
        Ok(Self {
            resources: resources.clone(),
            stem: stem.into(),
            durable,
            memory,
            in_memory: Vec::new(),
            memory_bytes: 0,
            spilled: Vec::new(),
            files: 0,
        })
    }

    /// Stores the parts in one file, each readable on its own.
    pub fn store(&mut self, parts: &[Vec<RecordBatch>]) -> Result<Vec<StoredRows>> {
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

    fn write(&mut self, bytes: Vec<u8>) -> Result<String> {
        self.files += 1;
        // The name sorts before the journal's records, which keeps their listings short.
        let name = format!("-rows-{}-{}.arrows", self.stem, self.files);
        if let Some(folder) = &self.durable {
            let mut upload = folder.join(&name).upload()?;
            upload.write_all(&bytes)?;
            return upload.finish().map(|()| folder.join(&name).to_string());
        }
        self.memory_bytes += bytes.len() as u64;
        if self.memory_bytes <= self.resources.memory / 8 {
            let file = self.memory.join(&name);
            self.in_memory.push(name);
            return file.put(bytes.into()).map(|()| file.to_string());
        }
        let folder = &self.resources.spill_dir;
        let failure = |error| {
            Error::new(
                Kind::Storage,
                format!("cannot spill to {}: {error}; choose another --spill-dir", folder.display()),
            )
        };
        let mut file = tempfile::Builder::new().prefix("dredge-").tempfile_in(folder).map_err(failure)?;
        file.write_all(&bytes).map_err(failure)?;
        let address = file.path().display().to_string();
        self.spilled.push(file.into_temp_path());
        Ok(address)
    }
}

impl Drop for Stash {
    fn drop(&mut self) {
        let _ = self.memory.delete(&self.in_memory);
    }
}
