//! Which shuffled blocks each task of a join reads. A block is what one task of the stage before
//! wrote to one bucket, and equal keys are in the same bucket on both sides.

use super::{LEFT, RIGHT};
use crate::node::shares::packed;
use dredge_common::units::show_size;

/// A bucket is skewed if it is this many times the median, and more than a task should have.
const SKEW: u64 = 4;
/// Less work than this does not pay for a task.
const SMALLEST_TASK: u64 = 1 << 20;

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub buckets: usize,
    /// Of the whole cluster.
    pub slots: usize,
    /// A side of at most this size may go to every task. 0 for never.
    pub broadcast_bytes: u64,
    /// The most that a task should read.
    pub task_bytes: u64,
}

impl Limits {
    pub fn most_tasks(&self) -> usize {
        2 * self.buckets
    }
}

pub struct Layout<T> {
    /// At least one. The blocks of each, by side.
    pub tasks: Vec<[Vec<T>; 2]>,
    pub smaller: usize,
    pub summary: String,
}

/// `sides` have the blocks of each bucket.
pub fn plan<T: Clone>(
    sides: [&[Vec<T>]; 2],
    size: impl Fn(&T) -> u64 + Copy,
    may_copy: [bool; 2],
    limits: Limits,
) -> Layout<T> {
    let sizes = sides.map(|side| side.iter().map(|blocks| blocks.iter().map(size).sum()).collect::<Vec<u64>>());
    let totals = sizes.each_ref().map(|sizes| sizes.iter().sum::<u64>());
    let medians = sizes.clone().map(|mut sizes| {
        sizes.sort_unstable();
        sizes.get(sizes.len() / 2).copied().unwrap_or(0)
    });
    let smaller = if totals[RIGHT] < totals[LEFT] { RIGHT } else { LEFT };
    let is_broadcast = may_copy[smaller] && limits.broadcast_bytes > 0 && totals[smaller] <= limits.broadcast_bytes;
    // Each piece of one side meets all of the other.
    let split = |side: usize, blocks: Vec<T>, other: &[T], limit: u64| {
        let task = |piece| if side == LEFT { [piece, other.to_vec()] } else { [other.to_vec(), piece] };
        packed(blocks, size, limit).into_iter().map(task).collect::<Vec<_>>()
    };
    let deal = |limit: u64| {
        if is_broadcast {
            let tasks = split(1 - smaller, sides[1 - smaller].concat(), &sides[smaller].concat(), limit);
            let summary = format!("broadcast a side of {} to {} tasks", show_size(totals[smaller]), tasks.len());
            return (tasks, summary);
        }
        let (mut tasks, mut even, mut skews) = (Vec::new(), Vec::new(), String::new());
        for bucket in 0..sides[LEFT].len() {
            let side = if sizes[LEFT][bucket] < sizes[RIGHT][bucket] { RIGHT } else { LEFT };
            let (bytes, blocks) = (sizes[side][bucket], &sides[side][bucket]);
            if may_copy[1 - side] && blocks.len() > 1 && bytes > limit.max(SKEW * medians[side]) {
                let pieces = split(side, blocks.clone(), &sides[1 - side][bucket], limit);
                skews += &format!("; split a skewed partition of {} across {} tasks", show_size(bytes), pieces.len());
                tasks.extend(pieces);
            } else {
                even.push(bucket);
            }
        }
        let groups = packed(&even, |bucket| sizes[LEFT][**bucket] + sizes[RIGHT][**bucket], limit);
        let verb = if groups.len() < even.len() { "coalesced" } else { "shuffled" };
        let summary = format!("{verb} {} partitions into {} tasks{skews}", even.len(), groups.len());
        let blocks =
            |side: &[Vec<T>], group: &[&usize]| group.iter().flat_map(|bucket| side[**bucket].clone()).collect();
        tasks.extend(groups.iter().map(|group| sides.map(|side| blocks(side, group))));
        (tasks, summary)
    };
    // Two tasks a slot even out their ends.
    let share = (totals[LEFT] + totals[RIGHT]).div_ceil(2 * limits.slots as u64);
    let mut limit = share.max(SMALLEST_TASK).min(limits.task_bytes).max(1);
    loop {
        let (mut tasks, summary) = deal(limit);
        if tasks.len() <= limits.most_tasks() {
            tasks.resize_with(tasks.len().max(1), Default::default);
            return Layout { tasks, smaller, summary };
        }
        limit += limit.div_ceil(4);
    }
}
