//! What has happened to a table since some version, as its log tells it.

use crate::log::{Commit, Snapshot};
use dredge_common::storage::{Stores, decode_path};
use dredge_common::{Kind, Result};
use dredge_proto::{Add, Remove, Version};
use dredge_worker::side_by_side;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

/// In the result of a job after which the tables below start afresh too.
pub const REBUILT_NOTE: &str = "rebuilt";

/// Commits that only move rows, as OPTIMIZE does, leave no trace here.
#[derive(Debug, Default, Clone)]
pub struct Changes {
    pub added: Vec<Arc<Add>>,
    /// With the deletion vectors that they had.
    pub removed: Vec<Arc<Add>>,
    /// Files of the change feed, which stand in for the files that their commits added and removed.
    pub fed: Vec<Arc<Add>>,
}

/// Why the changes cannot be told. Each completes a sentence that starts with the table's name.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Gap {
    Rebuilt,
    Cleaned,
    Vacuumed,
    Vague,
}

impl Gap {
    pub fn told(self) -> &'static str {
        match self {
            Self::Rebuilt => "was rebuilt",
            Self::Cleaned => "has had the history needed cleaned from its log",
            Self::Vacuumed => "has had the history needed vacuumed",
            Self::Vague => "does not log enough about the files that it lost",
        }
    }
}

fn changes_rows(commit: &Commit) -> bool {
    commit.adds().any(|add| add.data_change) || commit.removes().any(|remove| remove.data_change)
}

/// Whether a commit from `first` on has changed rows without setting the transaction `app_id`. `None`
/// if the log no longer says.
pub fn has_foreign_write(table: &Snapshot, first: Version, app_id: &str) -> Result<Option<bool>> {
    for commit in table.log.commits(first..=table.version) {
        match commit {
            Err(error) if error.kind == Kind::Missing => return Ok(None),
            Err(error) => return Err(error),
            Ok(commit) if changes_rows(&commit) && !commit.txns().any(|txn| txn.app_id == app_id) => {
                return Ok(Some(true));
            }
            Ok(_) => {}
        }
    }
    Ok(Some(false))
}

fn as_it_was(remove: &Remove, table: &Snapshot) -> Option<Arc<Add>> {
    let is_partitioned = !table.definition.shape.partitioning.is_empty();
    let values = remove.partition_values.clone().filter(|values| !values.is_empty());
    Some(Arc::new(Add {
        path: remove.path.clone(),
        partition_values: values.or_else(|| (!is_partitioned).then(Default::default))?,
        size: remove.size?,
        deletion_vector: remove.deletion_vector.clone(),
        ..Add::default()
    }))
}

fn identity(file: &Add) -> (String, Option<String>) {
    (decode_path(&file.path), file.deletion_vector.as_ref().map(|vector| vector.unique_id()))
}

impl Changes {
    /// Those after the version `since`.
    pub fn read(table: &Snapshot, since: Version) -> Result<Result<Self, Gap>> {
        let mut changes = Self::default();
        for commit in table.log.commits(since + 1..=table.version) {
            let commit = match commit {
                Err(error) if error.kind == Kind::Missing => return Ok(Err(Gap::Cleaned)),
                commit => commit?,
            };
            if let Err(gap) = changes.take(&commit, table) {
                return Ok(Err(gap));
            }
        }
        Ok(Ok(changes))
    }

    fn take(&mut self, commit: &Commit, table: &Snapshot) -> Result<(), Gap> {
        let removes: Vec<&Remove> = commit.removes().filter(|remove| remove.data_change).collect();
        let feed: Vec<_> = commit.actions.iter().filter_map(|action| action.cdc.as_ref()).collect();
        let is_rebuild = commit.info()["dredge"]["result"]["notes"][REBUILT_NOTE].is_string()
            || commit.actions.iter().any(|action| action.meta_data.is_some());
        if is_rebuild && !removes.is_empty() {
            return Err(Gap::Rebuilt);
        } else if removes.is_empty() || feed.is_empty() {
            self.added.extend(commit.adds().filter(|add| add.data_change).cloned());
            for remove in removes {
                self.removed.push(as_it_was(remove, table).ok_or(Gap::Vague)?);
            }
            return Ok(());
        }
        self.fed.extend(feed.into_iter().map(|file| {
            let (path, partition_values) = (file.path.clone(), file.partition_values.clone());
            Arc::new(Add { path, partition_values, size: file.size, ..Add::default() })
        }));
        Ok(())
    }

    /// Forgets the files that both came and went.
    pub fn net(mut self) -> Self {
        let mut balance: HashMap<_, i64> = HashMap::new();
        self.added.iter().for_each(|file| *balance.entry(identity(file)).or_default() += 1);
        self.removed.iter().for_each(|file| *balance.entry(identity(file)).or_default() -= 1);
        for (files, sign) in [(&mut self.added, 1), (&mut self.removed, -1)] {
            files.retain(|file| {
                let left = balance.entry(identity(file)).or_default();
                let is_kept = *left * sign > 0;
                *left -= sign * i64::from(is_kept);
                is_kept
            });
        }
        self
    }

    pub fn files(&self) -> impl Iterator<Item = &Arc<Add>> {
        self.added.iter().chain(&self.removed).chain(&self.fed)
    }

    pub fn is_empty(&self) -> bool {
        self.files().next().is_none()
    }

    pub fn only_appends(&self) -> bool {
        self.removed.is_empty() && self.fed.is_empty()
    }

    /// Whether a file that has left the table has left storage too.
    pub fn is_vacuumed(&self, table: &Snapshot, stores: &Stores) -> Result<bool> {
        if self.is_empty() {
            return Ok(false);
        }
        let live: HashSet<&str> = table.files.iter().map(|add| add.path.as_str()).collect();
        let former = self.files().filter(|file| !live.contains(file.path.as_str()));
        let root = &table.log.root;
        let is_gone = |file: &Arc<Add>| Ok(stores.logged(root, &file.path)?.stat()?.is_none());
        Ok(side_by_side(former, if root.is_remote() { 32 } else { 1 }, is_gone)?.contains(&true))
    }
}
