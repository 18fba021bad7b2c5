//! Joins small files. A row group that is already a good size is copied; small ones, and those with
//! deleted rows, are decoded and encoded together, so that readers come out faster.

use crate::read::{DataFile, Group, Prefetch};
use crate::resources::{one_ahead, side_by_side};
use crate::write::{Chunks, RollingWriter, Target};
use dredge_common::Result;
use dredge_proto::Add;
use rayon::prelude::*;
use std::sync::Arc;

/// Marks the output of a compaction. Its value is the planner's.
pub const TAG: &str = "dredge.compacted";

/// Files, and small row groups, are read in steps of about this size.
const STEP_BYTES: u64 = 8 << 20;
const STEP_FILES: usize = 256;

/// Whether a row group is large enough to be worth keeping.
pub fn is_good_size(rows: u64, bytes: u64) -> bool {
    rows >= 100_000 || bytes >= 32 << 20
}

/// Whether a row group stays as it is.
pub fn is_kept(file: &DataFile, group: usize) -> bool {
    let metadata = file.group_metadata(group);
    is_good_size(metadata.num_rows() as u64, metadata.compressed_size() as u64) && file.deleted_in(group).is_empty()
}

/// Cuts items into runs that each weigh about a step.
fn steps<T>(items: &[T], weight: impl Fn(&T) -> u64) -> impl Iterator<Item = &[T]> {
    let mut gathered = 0;
    items.split_inclusive(move |item| {
        gathered += weight(item).max(STEP_BYTES / STEP_FILES as u64);
        let full = gathered >= STEP_BYTES;
        if full {
            gathered = 0;
        }
        full
    })
}

pub fn run(target: &Target, files: &[Arc<Add>], tag: &str) -> Result<()> {
    let table = &target.table;
    let Some(first) = files.first() else { return Ok(()) };
    // The planner sized the bin for one file; the limit only catches a bad estimate.
    let mut writer =
        RollingWriter::new(target, first.partition_values.clone(), target.output.target_size.saturating_mul(2));
    writer.tags = Some([(TAG.to_string(), Some(tag.to_string()))].into());
    let prefetch = |add: &Add| if add.size <= STEP_BYTES { Prefetch::Whole } else { Prefetch::Footer };
    let open =
        |step| side_by_side(step, table.io_threads(), |add: &Arc<Add>| DataFile::open(table, add, prefetch(add)));
    let mut take = |opened: Vec<Arc<DataFile>>| write(target, &mut writer, &opened);
    let mut opened = steps(files, |add| add.size).map(open);
    match table.root.is_remote() {
        true => one_ahead(opened, take)?,
        false => opened.try_for_each(|files| take(files?))?,
    }
    writer.finish()
}

fn write(target: &Target, writer: &mut RollingWriter, files: &[Arc<DataFile>]) -> Result<()> {
    let (stored, control) = (&target.table.shape.stored, &target.table.resources.control);
    let mut small = Vec::new();
    for (file, index) in files.iter().flat_map(|file| (0..file.group_count()).map(move |index| (file, index))) {
        let bytes = file.stored_bytes(index, stored);
        if !is_kept(file, index) {
            small.push((file, index, bytes));
            continue;
        }
        let group = Group::fetch(file, index, stored)?;
        writer
            .append(stored.par_iter().map(|&column| Chunks::carried(target, &group, column)).collect::<Result<_>>()?)?;
        control.advance(bytes);
    }
    for run in steps(&small, |(.., bytes)| *bytes) {
        let groups =
            run.iter().map(|(file, index, _)| Group::fetch(file, *index, stored)).collect::<Result<Vec<_>>>()?;
        let rows = groups.iter().map(Group::live_rows).sum();
        writer.encode(rows, |encoder| groups.iter().try_for_each(|group| encoder.join(group)))?;
        control.advance(run.iter().map(|(.., bytes)| bytes).sum());
    }
    Ok(())
}
