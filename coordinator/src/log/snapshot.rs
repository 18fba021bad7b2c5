//! A table at one version, rebuilt from a checkpoint and the commits after it.

use super::{Definition, Log, checkpoint, features};
use dredge_common::replay::Replay;
use dredge_common::storage::Location;
use dredge_common::{Error, Kind, Result, fail};
use dredge_proto::{Add, DomainMetadata, Remove, Txn, Version};
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Debug)]
pub struct Snapshot {
    pub log: Log,
    pub version: Version,
    /// The version of the checkpoint that it was rebuilt from.
    pub checkpoint: Option<Version>,
    /// Of the last commit, in milliseconds.
    pub time: i64,
    pub definition: Arc<Definition>,
    /// Oldest first, in an order that does not depend on checkpoints.
    pub files: Vec<Arc<Add>>,
    pub tombstones: Vec<Remove>,
    pub txns: BTreeMap<String, Txn>,
    pub domains: BTreeMap<String, DomainMetadata>,
    /// The engines that made the last commits, as far back as the checkpoint.
    pub recent_engines: Vec<String>,
}

impl Snapshot {
    pub fn required(root: &Location, version: Option<Version>) -> Result<Arc<Self>> {
        Self::load(root, version)?.ok_or_else(|| Self::absent(root))
    }

    pub fn absent(root: &Location) -> Error {
        Error::new(Kind::Request, format!("there is no Delta table at {root}; check the name, --warehouse and --table"))
    }

    /// The wanted version, or else the latest. `None` if there is no table.
    pub fn load(root: &Location, wanted: Option<Version>) -> Result<Option<Arc<Self>>> {
        let log = Log::new(root);
        let mut listing = log.list_for(wanted)?;
        let Some(latest) = listing.latest() else { return Ok(None) };
        let version = wanted.unwrap_or(latest);
        if version > latest {
            fail!(Request, "{root} has no version {version}; the latest is {latest}");
        }
        let mut damage: Option<Error> = None;
        let mut newest_usable = Some(version);
        let (mut replay, first) = loop {
            let found = newest_usable.and_then(|newest| listing.checkpoints.range(..=newest).next_back());
            let first = found.map_or(0, |(version, _)| version + 1);
            if let Some(gap) = (first..=version).find(|version| !listing.commits.contains_key(version)) {
                return Err(damage.unwrap_or_else(|| {
                    match listing.earliest().filter(|earliest| version < *earliest) {
                        Some(earliest) => Error::new(
                            Kind::Request,
                            format!("version {version} of {root} was cleaned up; the earliest is {earliest}"),
                        ),
                        None => Error::new(
                            Kind::Storage,
                            format!("the log of {root} is corrupt: {} is missing", super::listing::commit_name(gap)),
                        ),
                    }
                }));
            }
            let mut replay = Replay::default();
            match found.map_or(Ok(()), |(_, parts)| checkpoint::read(&log, parts, &mut |action| replay.apply(action))) {
                Ok(()) => break (replay, first),
                // A checkpoint only saves time, so an older one and more commits serve as well.
                Err(error) => {
                    damage.get_or_insert(error);
                    newest_usable = first.checked_sub(2);
                    listing = log.list_from(0)?;
                }
            }
        };
        let mut time = listing.commits.get(&version).map_or(0, |entry| entry.modified);
        let mut recent_engines = Vec::new();
        // The last commit is read even if the checkpoint covers it, for what only `commitInfo` says.
        let start = if listing.commits.contains_key(&version) { first.min(version) } else { first };
        for commit in log.commits(start..=version) {
            let commit = commit?;
            recent_engines.extend(commit.info()["engineInfo"].as_str().map(String::from));
            if commit.version == version {
                time = commit.info()["inCommitTimestamp"].as_i64().unwrap_or(time);
            }
            if commit.version >= first {
                commit.actions.into_iter().for_each(|action| replay.apply(action));
            }
        }
        let (files, tombstones) = replay.take_files();
        let (Some(protocol), Some(metadata)) = (replay.protocol, replay.metadata) else {
            fail!(Storage, "the log of {root} is corrupt: it has no protocol or no metadata");
        };
        features::check_readable(&protocol).map_err(|error| error.within(root))?;
        let definition =
            Definition::new(root, protocol, metadata, replay.domains.values()).map_err(|error| error.within(root))?;
        Ok(Some(Arc::new(Self {
            definition: Arc::new(definition),
            checkpoint: first.checked_sub(1),
            txns: replay.txns,
            domains: replay.domains,
            log,
            version,
            time,
            files,
            tombstones,
            recent_engines,
        })))
    }
}
