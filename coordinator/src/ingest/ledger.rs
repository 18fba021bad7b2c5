//! The files that a table has loaded. A file is known by its address.

use crate::job::{Planning, state};
use crate::log::Snapshot;
use dredge_common::storage::{Entry, Location};
use dredge_common::{Error, Result};
use dredge_proto::Plan;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashSet};

const STATE: &str = "files";

/// Stored as JSON, compressed with zstd.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    format: u32,
    /// Where the table was.
    table: String,
    /// Sizes, by address.
    files: BTreeMap<String, u64>,
    /// Of the landing folder, with a final `/`.
    #[serde(skip)]
    folder: String,
}

/// The same for every spelling of a folder.
fn address(folder: &Location) -> String {
    format!("{}/", folder.resolved().trim_end_matches('/'))
}

/// The two addresses without the folders at their ends that they share.
fn moved<'a>(mut old: &'a str, mut new: &'a str) -> (&'a str, &'a str) {
    let parent = |address: &'a str| address.trim_end_matches('/').rfind('/').map(|slash| address.split_at(slash + 1));
    while let Some(((old_parent, old_name), (new_parent, new_name))) = parent(old).zip(parent(new))
        && old_name == new_name
    {
        (old, new) = (old_parent, new_parent);
    }
    (old, new)
}

impl Ledger {
    /// `entries` are the files now in `folder`.
    pub fn read(root: &Location, table: Option<&Snapshot>, folder: &Location, entries: &[Entry]) -> Result<Self> {
        let mut ledger = Self::default();
        if let Some(bytes) = table.map(|table| state::read_bytes(table, STATE)).transpose()?.flatten() {
            let parsed = zstd::decode_all(&bytes[..]).and_then(|json| Ok(serde_json::from_slice(&json)?));
            ledger = parsed.map_err(|error| {
                Error::from(error).within(format!("the record of what {root} has loaded is damaged"))
            })?;
            super::check_format(root, ledger.format)?;
        }
        let was = std::mem::replace(&mut ledger.table, address(root));
        (ledger.format, ledger.folder) = (1, address(folder));
        // A project that was moved, or mounted elsewhere, with its landing files must not load them again.
        let (old, new) = moved(&was, &ledger.table);
        if let Some(within) = ledger.folder.strip_prefix(new).filter(|_| old != new && !was.is_empty()) {
            for entry in entries {
                let former = format!("{old}{within}{}", entry.name);
                if ledger.files.get(&former) == Some(&entry.size) {
                    ledger.files.remove(&former);
                    ledger.files.insert(format!("{}{}", ledger.folder, entry.name), entry.size);
                }
            }
        }
        Ok(ledger)
    }

    fn key(&self, entry: &Entry) -> String {
        format!("{}{}", self.folder, entry.name)
    }

    /// The size that a file had when it was loaded.
    pub fn size_of(&self, entry: &Entry) -> Option<u64> {
        self.files.get(&self.key(entry)).copied()
    }

    /// The addresses of the loaded files that are not among these.
    pub fn others(&self, entries: &[Entry]) -> Vec<&str> {
        let present: HashSet<String> = entries.iter().map(|entry| self.key(entry)).collect();
        self.files.keys().filter(|file| !present.contains(*file)).map(String::as_str).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub fn record(mut self, planning: &Planning, plan: &mut Plan, loaded: &[Entry]) -> Result<()> {
        for entry in loaded {
            self.files.insert(self.key(entry), entry.size);
        }
        state::write_bytes(planning, plan, STATE, zstd::encode_all(&serde_json::to_vec(&self)?[..], 1)?.into())
    }
}
