//! A table's health, from its log, and the jobs that would improve it.

use super::overlap::{Spans, ideal_depth};
use super::policy::Policy;
use super::{Chore, tidy};
use crate::log::{Snapshot, properties};
use crate::optimize::{CLUSTERING_PROVIDER, bins, cubes};
use dredge_common::Result;
use dredge_common::settings::Settings;
use dredge_common::units::show_size;
use dredge_proto::{Add, ColumnPath, NullableMap, Task};
use dredge_worker::cluster::BY_TAG;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// Opening a file costs a reader about as much as scanning this many bytes; it is Spark's figure too.
pub const OPEN_BYTES: u64 = 4 << 20;
/// Files are clustered again once a point query reads this many times the ideal number.
const TOLERATED_OVERLAP: f64 = 2.0;

/// A job that a table needs.
#[derive(Debug, Clone, Serialize)]
pub struct Need {
    pub chore: Chore,
    /// The bytes that it rewrites.
    pub cost: u64,
    /// What it saves a reader, or the store, in bytes.
    pub gain: u64,
    /// For people.
    pub effect: String,
    /// Where a rewrite is worth it.
    #[serde(skip)]
    pub partitions: BTreeSet<NullableMap>,
}

#[derive(Debug, Clone, Default, Serialize)]
pub struct Health {
    pub table: String,
    pub version: u64,
    pub files: u64,
    pub bytes: u64,
    pub target_size: u64,
    /// Below half the target size.
    pub small_files: u64,
    pub deleted_rows: u64,
    /// Since the last checkpoint.
    pub log_commits: u64,
    pub reclaimable_bytes: u64,
    pub has_cluster_by: bool,
    /// The clustering columns, each as a list of names.
    pub keys: Vec<Vec<String>>,
    /// For each key, the share of its partition's files that a point query reads.
    pub overlap: Vec<f64>,
    pub needs: Vec<Need>,
}

/// What rewriting some partitions would come to.
#[derive(Default)]
struct Rewrite {
    partitions: BTreeSet<NullableMap>,
    bytes: u64,
    files_before: u64,
    files_after: u64,
    /// What a query reads in vain, before and after.
    waste: [f64; 2],
}

pub fn bytes(files: &[Arc<Add>]) -> u64 {
    files.iter().map(|add| add.size).sum()
}

pub fn partitions(snapshot: &Snapshot) -> BTreeMap<&NullableMap, Vec<Arc<Add>>> {
    let mut partitions: BTreeMap<_, Vec<_>> = BTreeMap::new();
    snapshot.files.iter().for_each(|add| partitions.entry(&add.partition_values).or_default().push(add.clone()));
    partitions
}

/// Those of CLUSTER BY, else of the policy, else of the last Z-order, which a compaction would undo.
pub fn clustering_keys(snapshot: &Snapshot, policy: &Policy) -> Vec<ColumnPath> {
    let table = &snapshot.definition;
    let last =
        snapshot.files.iter().rev().find_map(|add| serde_json::from_str::<Vec<ColumnPath>>(add.tag(BY_TAG)?).ok());
    let last = last.filter(|keys| keys.iter().all(|key| table.shape.follow(key).is_some())).unwrap_or_default();
    [&table.clustering, &policy.zorder_by].into_iter().find(|keys| !keys.is_empty()).cloned().unwrap_or(last)
}

impl Rewrite {
    fn add(&mut self, files: &[Arc<Add>], files_after: usize, waste: [f64; 2]) {
        self.partitions.extend(files.first().map(|add| add.partition_values.clone()));
        self.bytes += bytes(files);
        self.files_before += files.len() as u64;
        self.files_after += files_after as u64;
        self.waste = [self.waste[0] + waste[0], self.waste[1] + waste[1]];
    }

    fn compact(&mut self, files: &[Arc<Add>], target: u64, policy: &Policy) {
        let tasks = bins::pack(&bins::candidates(files, target), target, &|add| add.size);
        let bins = tasks.iter().map(Task::replaces).filter(|files| files.len() > 1);
        let bins: Vec<Vec<Arc<Add>>> = bins.map(|files| files.into_iter().cloned().collect()).collect();
        if bins.iter().map(|files| files.len()).sum::<usize>() >= policy.min_small_files {
            bins.iter().for_each(|files| self.add(files, 1, [0.0; 2]));
        }
    }

    fn recluster(
        &mut self,
        snapshot: &Snapshot,
        files: &[Arc<Add>],
        keys: &[ColumnPath],
        target: u64,
        policy: &Policy,
    ) {
        let files = cubes::candidates(files, keys, target, false);
        let depth = Spans::of(&files, keys, &snapshot.definition.shape).iter().map(Spans::depth).fold(0.0, f64::max);
        let after = bytes(&files).div_ceil(target).max(1) as usize;
        let is_scattered = after > 1 && depth > TOLERATED_OVERLAP * ideal_depth(files.len(), keys.len());
        let small = files.iter().filter(|add| add.size < target / 2).count();
        if is_scattered || (small >= policy.min_small_files && after < files.len()) {
            let shares = [depth / files.len() as f64, ideal_depth(after, keys.len()) / after as f64];
            self.add(&files, after, shares.map(|share| share * bytes(&files) as f64));
        }
    }

    fn purge(&mut self, files: &[Arc<Add>], policy: &Policy) {
        let deleted =
            |add: &Arc<Add>| add.stored_rows().map_or(1.0, |rows| add.deleted_rows() as f64 / rows.max(1) as f64);
        let masked: Vec<Arc<Add>> = files.iter().filter(|add| add.deleted_rows() > 0).cloned().collect();
        if masked.iter().any(|add| 100.0 * deleted(add) >= policy.purge_at_percent) {
            self.add(&masked, masked.len(), [masked.iter().map(|add| deleted(add) * add.size as f64).sum(), 0.0]);
        }
    }

    fn need(self, chore: Chore) -> Option<Need> {
        let files = format!("{} files into about {}", self.files_before, self.files_after);
        let [before, after] = self.waste.map(|bytes| show_size(bytes as u64));
        let effect = match chore {
            Chore::Recluster => format!("{files}, and a point query reads about {after} of them, not {before}"),
            Chore::Purge => format!("drops about {before} of deleted rows from {} files", self.files_before),
            _ => files,
        };
        let gain = self.files_before.saturating_sub(self.files_after) * OPEN_BYTES
            + (self.waste[0] - self.waste[1]).max(0.0) as u64;
        (self.files_before > 0).then_some(Need { chore, cost: self.bytes, gain, effect, partitions: self.partitions })
    }
}

impl Need {
    /// One that rewrites no data.
    pub fn light(chore: Chore, gain: u64, effect: String) -> Self {
        Self { chore, cost: 0, gain, effect, partitions: BTreeSet::new() }
    }

    pub fn payoff(&self) -> f64 {
        self.gain as f64 / (self.cost + OPEN_BYTES) as f64
    }
}

impl Health {
    /// `now` is in milliseconds.
    pub fn of(snapshot: &Snapshot, policy: &Policy, settings: &Settings, now: i64) -> Result<Self> {
        let table = &snapshot.definition;
        let (target, keys) = (table.target_size(settings)?, clustering_keys(snapshot, policy));
        let (mut layout, mut purge) = (Rewrite::default(), Rewrite::default());
        let mut depths = vec![0.0; keys.len()];
        for mut files in partitions(snapshot).into_values() {
            depths
                .iter_mut()
                .zip(Spans::of(&files, &keys, &table.shape))
                .for_each(|(sum, spans)| *sum += spans.depth());
            purge.purge(&files, policy);
            files.retain(|add| {
                add.clustering_provider.as_deref().is_none_or(|provider| provider == CLUSTERING_PROVIDER)
            });
            match keys.is_empty() {
                true => layout.compact(&files, target, policy),
                false => layout.recluster(snapshot, &files, &keys, target, policy),
            }
        }
        let log_commits = snapshot.checkpoint.map_or(snapshot.version + 1, |checkpoint| snapshot.version - checkpoint);
        let checkpoint = (log_commits > properties::checkpoint_interval(&table.metadata)).then(|| {
            Need::light(Chore::Checkpoint, log_commits * OPEN_BYTES, format!("readers skip {log_commits} commits"))
        });
        let reclaimable_bytes = tidy::reclaimable_bytes(snapshot, now)?;
        let needs = [
            layout.need(if keys.is_empty() { Chore::Compact } else { Chore::Recluster }),
            purge.need(Chore::Purge),
            checkpoint,
            tidy::clean_up_need(snapshot, now)?,
            tidy::vacuum_need(snapshot, policy, reclaimable_bytes, now)?,
        ];
        Ok(Self {
            table: snapshot.log.root.to_string(),
            version: snapshot.version,
            files: snapshot.files.len() as u64,
            bytes: bytes(&snapshot.files),
            target_size: target,
            small_files: snapshot.files.iter().filter(|add| add.size < target / 2).count() as u64,
            deleted_rows: snapshot.files.iter().map(|add| add.deleted_rows()).sum(),
            log_commits,
            reclaimable_bytes,
            has_cluster_by: !table.clustering.is_empty(),
            keys: keys.iter().map(|key| table.shape.logical_path(key)).collect(),
            overlap: depths.iter().map(|sum| sum / snapshot.files.len().max(1) as f64).collect(),
            needs: needs.into_iter().flatten().filter(|need| !policy.skipped.contains(&need.chore)).collect(),
        })
    }
}
