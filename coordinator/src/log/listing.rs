//! The files in `_delta_log`, and what their names say.

use super::Commit;
use dredge_common::storage::{Entry, Location};
use dredge_common::{Result, fail};
use dredge_proto::Version;
use std::collections::BTreeMap;

#[derive(Debug, Clone)]
pub struct Log {
    pub root: Location,
    pub folder: Location,
}

/// Part of a log, from some version on.
#[derive(Debug, Default)]
pub struct Listing {
    pub commits: BTreeMap<Version, Entry>,
    /// Only complete ones, each as the names of its parts.
    pub checkpoints: BTreeMap<Version, Vec<String>>,
}

pub fn commit_name(version: Version) -> String {
    format!("{version:020}.json")
}

impl Listing {
    fn new(entries: Vec<Entry>) -> Self {
        let mut listing = Self::default();
        let mut parts: BTreeMap<(Version, usize), Vec<String>> = BTreeMap::new();
        for entry in entries {
            let words: Vec<&str> = entry.name.split('.').collect();
            let Some(version) = words[0].parse().ok().filter(|_| words[0].len() == 20) else { continue };
            match words[1..] {
                ["json"] => _ = listing.commits.insert(version, entry),
                // A writer that died may have left an empty checkpoint.
                _ if entry.size == 0 => {}
                ["checkpoint", "parquet"] | ["checkpoint", _, "parquet" | "json"] => {
                    _ = listing.checkpoints.insert(version, vec![entry.name])
                }
                ["checkpoint", _, count, "parquet"] => {
                    parts.entry((version, count.parse().unwrap_or(0))).or_default().push(entry.name)
                }
                _ => {}
            }
        }
        for ((version, _), names) in parts.into_iter().filter(|((_, count), names)| *count == names.len()) {
            listing.checkpoints.entry(version).or_insert(names);
        }
        listing
    }

    pub fn latest(&self) -> Option<Version> {
        self.commits.keys().next_back().max(self.checkpoints.keys().next_back()).copied()
    }

    /// Of the commits. File times need not rise with the versions, so each is moved past the one before it.
    pub fn file_times(&self) -> impl Iterator<Item = (Version, i64)> {
        self.commits.iter().scan(i64::MIN, |last, (version, entry)| {
            *last = entry.modified.max(*last + 1);
            Some((*version, *last))
        })
    }

    /// The oldest version that can be rebuilt, in a listing of the whole log.
    pub fn earliest(&self) -> Option<Version> {
        if self.commits.contains_key(&0) { Some(0) } else { self.checkpoints.keys().next().copied() }
    }
}

impl Log {
    pub fn new(root: &Location) -> Self {
        Self { root: root.clone(), folder: root.join("_delta_log") }
    }

    pub fn list_from(&self, version: Version) -> Result<Listing> {
        let mut listing = Listing::new(self.folder.list(&format!("{version:020}"))?);
        // A listing of a folder can miss a commit made while it ran, and yet show a later one.
        if let Some((&first, &last)) = listing.commits.keys().next().zip(listing.commits.keys().next_back()) {
            for missing in (first..last).rev() {
                if let std::collections::btree_map::Entry::Vacant(place) = listing.commits.entry(missing) {
                    let Some(entry) = self.folder.join(&commit_name(missing)).stat()? else { break };
                    place.insert(entry);
                }
            }
        }
        Ok(listing)
    }

    /// Enough of the log to rebuild a version, or the latest. `_last_checkpoint` is only a hint.
    pub fn list_for(&self, wanted: Option<Version>) -> Result<Listing> {
        let hint = self.folder.join("_last_checkpoint").read_if_present()?;
        let hint = hint.and_then(|json| serde_json::from_slice::<serde_json::Value>(&json).ok()?["version"].as_u64());
        if let Some(hint) = hint.filter(|hint| wanted.is_none_or(|wanted| *hint <= wanted)) {
            let listing = self.list_from(hint)?;
            if listing.checkpoints.contains_key(&hint) {
                return Ok(listing);
            }
        }
        self.list_from(0)
    }

    pub fn exists(&self) -> Result<bool> {
        Ok(self.list_for(None)?.latest().is_some())
    }

    /// Reads commits in order, a few at a time.
    pub fn commits(&self, versions: impl IntoIterator<Item = Version>) -> impl Iterator<Item = Result<Commit>> {
        let versions: Vec<Version> = versions.into_iter().collect();
        let steps: Vec<Vec<Version>> = versions.chunks(32).map(<[_]>::to_vec).collect();
        steps.into_iter().flat_map(|versions| {
            let names: Vec<String> = versions.iter().map(|version| commit_name(*version)).collect();
            match self.folder.read_each(&names) {
                Ok(files) => {
                    versions.iter().zip(files).map(|(version, json)| Commit::parse(self, *version, &json)).collect()
                }
                Err(error) => vec![Err(error)],
            }
        })
    }

    /// The versions after `seen`, or all of them for `None`. It is a conflict if the log no longer
    /// connects to `seen`, since nobody can then tell what happened in between.
    pub fn versions_after(&self, seen: Option<Version>) -> Result<std::ops::Range<Version>> {
        let listing = self.list_from(seen.unwrap_or(0))?;
        let versions = seen.map_or(0, |seen| seen + 1)..listing.latest().map_or(0, |latest| latest + 1);
        let is_gone = seen.is_some() && listing.latest().is_none();
        if is_gone || !versions.clone().all(|version| listing.commits.contains_key(&version)) {
            fail!(Conflict, "the log of {} was cleaned up or deleted while the job ran", self.root);
        }
        Ok(versions)
    }
}
