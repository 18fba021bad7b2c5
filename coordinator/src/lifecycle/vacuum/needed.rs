//! The files that retained versions need. In doubt, a file counts as needed.

use crate::lifecycle::files::{Folders, real, relative};
use crate::log::{Commit, Log, Snapshot};
use dredge_common::storage::{Entry, Location, decode_path};
use dredge_common::{Result, deletion};
use dredge_proto::{Action, DeletionVector, Remove};
use dredge_worker::Resources;
use rayon::prelude::*;
use std::collections::HashSet;

#[derive(Default)]
pub struct Needed {
    /// Decoded, and relative to the table.
    paths: HashSet<String>,
    /// Of the files whose place in the table is not certain. Every file of such a name is spared.
    names: HashSet<String>,
}

fn last_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The paths of a logical file, as the log spells them.
pub fn parts(path: &str, vector: Option<&DeletionVector>) -> Result<impl Iterator<Item = String> + use<>> {
    Ok(vector.map(deletion::path).transpose()?.flatten().into_iter().chain([path.to_string()]))
}

/// In milliseconds. `written` is the time of its file, which changes when a table is copied.
pub fn commit_time(commit: &Commit, written: i64) -> i64 {
    let info = commit.info();
    info["inCommitTimestamp"].as_i64().or(info["timestamp"].as_i64()).unwrap_or(written)
}

impl Needed {
    /// The files of the latest version, and those that it remembers removing after `before`.
    pub fn of(snapshot: &Snapshot, before: i64) -> Result<Self> {
        let mut needed = Self::default();
        snapshot.files.iter().try_for_each(|add| needed.keep(&add.path, add.deletion_vector.as_deref()))?;
        snapshot.tombstones.iter().try_for_each(|remove| needed.keep_removed(remove, 0, before))?;
        Ok(needed)
    }

    /// A nested table may be a shallow clone of this one. If it does not open, it may need any file that its
    /// commits have ever added.
    fn of_nested(root: &Location, before: i64) -> Result<Self> {
        let mut needed = Self::default();
        let cause = match Snapshot::load(root, None) {
            Ok(snapshot) => return snapshot.map_or(Ok(needed), |snapshot| Self::of(&snapshot, before)),
            Err(cause) => cause,
        };
        let log = Log::new(root);
        let listing = log.list_from(0)?;
        if !listing.checkpoints.is_empty() && !listing.commits.keys().copied().eq(0..listing.commits.len() as u64) {
            return Err(cause.within("cannot tell which files a nested table needs; mend it, or move it out"));
        }
        for &version in listing.commits.keys() {
            let json = log.folder.join(&format!("{version:020}.json")).read()?;
            let actions = serde_json::Deserializer::from_slice(&json).into_iter::<Action>().map_while(Result::ok);
            needed.keep_new(&Commit { version, actions: actions.collect() })?;
        }
        Ok(needed)
    }

    fn keep(&mut self, path: &str, vector: Option<&DeletionVector>) -> Result<()> {
        for logged in parts(path, vector)? {
            match relative(&logged) {
                Some(path) => self.paths.insert(path),
                None => self.names.insert(last_name(&decode_path(&logged)).into()),
            };
            // Some writers have logged paths without encoding them.
            if last_name(&logged).contains('%') {
                self.names.insert(last_name(&logged).into());
            }
        }
        Ok(())
    }

    fn keep_removed(&mut self, remove: &Remove, committed: i64, before: i64) -> Result<()> {
        match remove.deletion_timestamp.unwrap_or(committed) > before {
            true => self.keep(&remove.path, remove.deletion_vector.as_deref()),
            false => Ok(()),
        }
    }

    /// Everything that a commit brings in.
    pub fn keep_new(&mut self, commit: &Commit) -> Result<()> {
        commit.adds().try_for_each(|add| self.keep(&add.path, add.deletion_vector.as_deref()))?;
        self.keep_changes(commit)
    }

    fn keep_changes(&mut self, commit: &Commit) -> Result<()> {
        commit.actions.iter().filter_map(|action| action.cdc.as_ref()).try_for_each(|cdc| self.keep(&cdc.path, None))
    }

    /// A needed file that the listing lacks may be there under another spelling of its folders: file
    /// systems fold letter case and normalise Unicode.
    pub fn allow_for_other_spellings(&mut self, listing: &[Entry]) {
        let listed: HashSet<&str> = listing.iter().map(|file| file.name.as_str()).collect();
        let unlisted = self.paths.iter().filter(|path| !listed.contains(path.as_str()));
        self.names.extend(unlisted.map(|path| last_name(path).to_string()));
    }

    pub fn holds(&self, name: &str) -> bool {
        self.paths.contains(name) || self.names.contains(last_name(name))
    }

    /// Strikes the candidates that are needed for a reason that takes reading to find.
    pub fn strike(
        mut self,
        resources: &Resources,
        snapshot: &Snapshot,
        before: i64,
        nested: &Folders,
        candidates: &mut Vec<Entry>,
    ) -> Result<()> {
        if candidates.is_empty() {
            return Ok(());
        }
        // Checkpoints hold no change files, and forget removals sooner than a long RETAIN does.
        let (log, root) = (&snapshot.log, &snapshot.log.root);
        let commits = log.list_from(0)?.commits;
        let recent = commits.range(..=snapshot.version).skip_while(|(_, file)| file.modified <= before);
        for commit in log.commits(recent.map(|(version, _)| *version)) {
            resources.control.check()?;
            let commit = commit?;
            let time = commit_time(&commit, commits[&commit.version].modified);
            commit.removes().try_for_each(|remove| self.keep_removed(remove, time, before))?;
            if time > before {
                self.keep_changes(&commit)?;
            }
        }
        for folder in &nested.0 {
            self.names.extend(Self::of_nested(&root.join(folder), before)?.names);
        }
        candidates.retain(|file| !self.holds(&file.name));
        if !root.is_remote() && !candidates.is_empty() {
            // The log may name a symbolic link, whose target is then needed too.
            let prefix = real(root) + "/";
            let target = |path: &String| {
                Some(real(&root.join(path)).strip_prefix(&prefix)?.to_string()).filter(|target| target != path)
            };
            let targets: HashSet<String> = self.paths.par_iter().filter_map(target).collect();
            candidates.retain(|file| !targets.contains(&file.name));
        }
        Ok(())
    }
}
