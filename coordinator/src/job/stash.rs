//! Where planning leaves rows for tasks.

use dredge_common::Result;
use dredge_common::storage::{Location, Stores};
use dredge_worker::Resources;
use dredge_worker::node::{Shelf, Store, put_rows};
use std::io::Write;
use std::sync::Arc;

#[derive(Clone)]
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
    /// Its files go when it does, and not with the journal.
    is_temporary: bool,
    has_shelf: bool,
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
            is_temporary: !matches!(place, Place::Journal(_)),
            has_shelf: false,
            place,
            folder,
            temporary: Vec::new(),
            memory_bytes: 0,
            spilled: Vec::new(),
            files: 0,
        })
    }

    /// Another, for rows that only planning reads. Unless workers need them, they go to the spill disk.
    pub fn aside(&self, is_for_workers: bool) -> Result<Self> {
        let place = if is_for_workers { self.place.clone() } else { Place::Private };
        let mut aside = Self::new(&self.resources, &format!("{}s", self.stem), place)?;
        (aside.is_temporary, aside.memory_bytes) = (true, self.resources.memory);
        Ok(aside)
    }

    pub fn is_private(&self) -> bool {
        matches!(self.place, Place::Private)
    }

    /// The folder below `folder` that the files are in.
    fn within(&self) -> &'static str {
        if matches!(self.place, Place::Shared(_)) { "_dredge/" } else { "" }
    }

    /// It sorts before the journal's records, which keeps their listings short.
    fn prefix(&self) -> String {
        format!("-rows-{}-", self.stem)
    }

    /// Where workers can add to it.
    pub fn shelf(&mut self) -> Option<Shelf> {
        self.has_shelf = !self.is_private();
        self.has_shelf
            .then(|| Shelf { folder: self.folder.to_string(), prefix: format!("{}{}", self.within(), self.prefix()) })
    }

    /// The files that workers left, relative to `folder`.
    fn shelved(&self) -> Result<Vec<String>> {
        let folder = self.within().strip_suffix('/').map_or_else(|| self.folder.clone(), |name| self.folder.join(name));
        let ours = folder.list("")?.into_iter().filter(|entry| entry.name.starts_with(&self.prefix()));
        Ok(ours.map(|entry| format!("{}{}", self.within(), entry.name)).collect())
    }

    fn spill(&mut self, bytes: &[u8]) -> Result<String> {
        let folder = &self.resources.spill_dir;
        let failure = |error| self.resources.spill_failure(error);
        let mut file = tempfile::Builder::new().prefix("dredge-").tempfile_in(folder).map_err(failure)?;
        file.write_all(bytes).map_err(failure)?;
        let address = file.path().display().to_string();
        self.spilled.push(file.into_temp_path());
        Ok(address)
    }
}

impl Store for Stash {
    fn write(&mut self, bytes: Vec<u8>) -> Result<String> {
        self.files += 1;
        self.memory_bytes += bytes.len() as u64;
        if self.is_private() && self.memory_bytes > self.resources.memory / 8 {
            return self.spill(&bytes);
        }
        let name = format!("{}{}{}.arrows", self.within(), self.prefix(), self.files);
        let file = self.folder.join(&name);
        self.temporary.extend(self.is_temporary.then_some(name));
        put_rows(&file, bytes)
    }
}

impl Drop for Stash {
    fn drop(&mut self) {
        if self.is_temporary && self.has_shelf {
            self.temporary.extend(self.shelved().unwrap_or_default());
        }
        if !self.temporary.is_empty() {
            let _ = self.folder.delete(&self.temporary);
        }
    }
}
