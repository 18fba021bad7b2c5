//! Bin packing for one partition.
//!
//! Files are packed oldest first, so rows that arrived together stay together. Outputs can come out
//! smaller than expected, and would then invite a second round. So each carries, as a tag, a digest of
//! the small files that its job left alone; a partition that still looks that way is done.

use crate::job::identity::digest;
use dredge_proto::{Add, Task};
use dredge_worker::{cluster, compact};
use std::collections::BTreeSet;
use std::sync::Arc;

/// How many unfinished bins a file may choose from.
const OPEN_BINS: usize = 8;

/// As in Delta Spark, a file is worth rewriting on its own once 5% of its rows are deleted.
pub fn is_riddled(add: &Add) -> bool {
    add.deleted_rows() > 0 && add.stored_rows().is_none_or(|rows| add.deleted_rows() * 20 > rows)
}

fn leftovers_tag<'a>(target: u64, leftovers: impl Iterator<Item = &'a Arc<Add>>) -> String {
    let paths: BTreeSet<&str> = leftovers.map(|add| add.path.as_str()).collect();
    digest(&format!("{target} {paths:?}"))
}

/// The files that are worth looking at.
pub fn candidates(files: &[Arc<Add>], target: u64) -> Vec<Arc<Add>> {
    // What an earlier job made stays, unless it is far too small: an append must not cost a large file.
    let is_made = |add: &Add| add.tag(compact::TAG).or(add.tag(cluster::CUBE_TAG)).is_some();
    let is_small = |add: &Add| add.size < if is_made(add) { target / 2 } else { target - target / 8 };
    let small: Vec<Arc<Add>> = files.iter().filter(|add| is_small(add) || is_riddled(add)).cloned().collect();
    let tags: BTreeSet<&str> = files.iter().filter_map(|add| add.tag(compact::TAG)).collect();
    let is_as_left =
        |tag: &&str| *tag == leftovers_tag(target, small.iter().filter(|add| add.tag(compact::TAG) != Some(tag)));
    if tags.iter().any(is_as_left) && !small.iter().any(|add| is_riddled(add)) { Vec::new() } else { small }
}

pub fn pack(files: &[Arc<Add>], target: u64, weigh: &dyn Fn(&Add) -> u64) -> Vec<Task> {
    let mut bins: Vec<(u64, Vec<Arc<Add>>)> = Vec::new();
    for add in files {
        let (weight, first_open) = (weigh(add), bins.len().saturating_sub(OPEN_BINS));
        match bins[first_open..].iter_mut().find(|(filled, _)| filled + weight <= target) {
            Some((filled, members)) => {
                *filled += weight;
                members.push(add.clone());
            }
            None => bins.push((weight, vec![add.clone()])),
        }
    }
    let (useful, idle): (Vec<_>, Vec<_>) =
        bins.into_iter().map(|(_, members)| members).partition(|members| members.len() > 1 || is_riddled(&members[0]));
    let tag = leftovers_tag(target, idle.iter().flatten());
    useful.into_iter().map(|files| Task::Compact { files, tag: tag.clone() }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(path: &str, size: u64, tag: Option<&str>) -> Arc<Add> {
        Arc::new(Add {
            path: path.into(),
            size,
            tags: Some([(compact::TAG.into(), tag.map(String::from))].into()),
            ..Add::default()
        })
    }

    #[test]
    fn outputs_that_shrank_are_left_alone_until_something_is_appended() {
        let files = [file("a", 50, None), file("b", 50, None), file("c", 60, None), file("full", 95, None)];
        let tasks = pack(&candidates(&files, 100), 100, &|add| add.size);
        let [Task::Compact { files: packed, tag }] = &tasks[..] else { panic!("{tasks:?}") };
        assert_eq!(packed, &files[..2]);
        let mut after = vec![file("ab", 10, Some(tag)), files[2].clone(), files[3].clone()];
        assert!(candidates(&after, 100).is_empty());
        after.push(file("new", 1, None));
        assert_eq!(candidates(&after, 100).len(), 3);
    }
}
