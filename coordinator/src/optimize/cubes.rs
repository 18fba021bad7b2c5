//! Which files of one partition to cluster, and in which groups.
//!
//! A cube is the output of one clustering task. New files make a new cube. An old cube joins in only
//! if it is not much larger than what is being clustered anyway, so a small append costs little, each
//! row is rewritten a logarithmic number of times, and the cubes stay few.

use super::bins::is_riddled;
use dredge_proto::{Add, ColumnPath, Task};
use dredge_worker::cluster::{BY_TAG, CUBE_TAG};
use std::collections::BTreeMap;
use std::sync::Arc;

fn bytes(files: &[Arc<Add>]) -> u64 {
    files.iter().map(|add| add.size).sum()
}

pub fn candidates(files: &[Arc<Add>], keys: &[ColumnPath], target: u64, is_full: bool) -> Vec<Arc<Add>> {
    let by = serde_json::to_string(keys).unwrap_or_default();
    let mut chosen = Vec::new();
    let mut cubes: BTreeMap<&str, Vec<Arc<Add>>> = BTreeMap::new();
    for add in files {
        match add.tag(CUBE_TAG).filter(|_| {
            add.tag(BY_TAG) == Some(&by) && !is_full && !is_riddled(add) && add.size <= target.saturating_mul(4)
        }) {
            Some(cube) => cubes.entry(cube).or_default().push(add.clone()),
            None => chosen.push(add.clone()),
        }
    }
    let mut cubes: Vec<Vec<Arc<Add>>> = cubes.into_values().filter(|_| !chosen.is_empty()).collect();
    cubes.sort_by_key(|cube| bytes(cube));
    for cube in cubes {
        if bytes(&cube) <= (2 * bytes(&chosen)).max(target / 2) {
            chosen.extend(cube);
        }
    }
    chosen
}

/// Groups of nearly equal size, each within `limit` unless one file is larger.
pub fn group(
    files: &[Arc<Add>],
    keys: &[ColumnPath],
    target: u64,
    limit: u64,
    weigh: &dyn Fn(&Add) -> u64,
) -> Vec<Task> {
    let share = bytes(files).div_ceil(bytes(files).div_ceil(limit.max(1)).max(1)).max(1);
    let mut before = 0;
    let mut groups: BTreeMap<u64, Vec<Arc<Add>>> = BTreeMap::new();
    for add in files {
        groups.entry((before + add.size / 2) / share).or_default().push(add.clone());
        before += add.size;
    }
    let task = |files: Vec<Arc<Add>>| {
        let rows: u64 = files.iter().map(|add| add.live_rows().unwrap_or(add.size)).sum();
        let outputs = files.iter().map(|add| weigh(add)).sum::<u64>().div_ceil(target).clamp(1, rows.max(1));
        Task::Cluster { files, by: keys.to_vec(), outputs: outputs as usize }
    };
    groups.into_values().map(task).collect()
}
