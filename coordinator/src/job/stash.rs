//! Where planning leaves rows for tasks.

use arrow::array::RecordBatch;
use dredge_common::storage::{Location, Stores};
use dredge_common::{Error, Kind, Result};
use dredge_proto::StoredRows;
use dredge_worker::{Resources, rows};
use std::io::Write;
use std::sync::Arc;

pub enum Place {
    /// The journal's folder, so that a resumed job sees the same changes.
    Journal(Location),
    /// Below this table, where workers reach them, until the job ends.
    Shared(Location),
    /// Memory, and past a budget the spill disk.
    Private,
}

pub struct Stash {
    resources: Arc<Resources>,
    stem: String,
    place: Place,
    /// Holds the files in `temporary`.
    folder: Location,
    temporary: Vec<String>,
    memory_bytes: u64,
    spilled: Vec<tempfile::TempPath>,
    files: usize,
}

impl Stash {
    pub fn new(resources: &Arc<Resources>, stem: &str, place: Place) -> Result<Self> {
        let folder = match &place {
            Place::Journal(folder) | Place::Shared(folder) => folder.clone(),
            Place::Private => resources.stores.locate(Stores::SCRATCH)?,
        };
        Ok(Self {
            resources: resources.clone(),
            stem: stem.into(),
            place,
            folder,
            temporary: Vec::new(),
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
        let within = if matches!(self.place, Place::Shared(_)) { "_dredge/" } else { "" };
        let name = format!("{within}-rows-{}-{}.arrows", self.stem, self.files);
        self.memory_bytes += bytes.len() as u64;
        let file = self.folder.join(&name);
        match self.place {
            Place::Private if self.memory_bytes > self.resources.memory / 8 => return self.spill(&bytes),
            Place::Private | Place::Shared(_) => self.temporary.push(name),
            Place::Journal(_) => {}
        }
        if file.is_remote() {
            let mut upload = file.upload()?;
            upload.write_all(&bytes)?;
            upload.finish()?;
        } else {
            file.put(bytes.into())?;
        }
        Ok(file.to_string())
    }

    fn spill(&mut self, bytes: &[u8]) -> Result<String> {
        let folder = &self.resources.spill_dir;
        let failure = |error| {
            Error::new(
                Kind::Storage,
                format!("cannot spill to {}: {error}; choose another --spill-dir", folder.display()),
            )
        };
        let mut file = tempfile::Builder::new().prefix("dredge-").tempfile_in(folder).map_err(failure)?;
        file.write_all(bytes).map_err(failure)?;
        let address = file.path().display().to_string();
        self.spilled.push(file.into_temp_path());
        Ok(address)
    }
}

impl Drop for Stash {
    fn drop(&mut self) {
        if !self.temporary.is_empty() {
            let _ = self.folder.delete(&self.temporary);
        }
    }
}
