//! Measures what rows will weigh once dredge has encoded them. Small or badly compressed files
//! shrink a lot, and a plan that went by their sizes would miss its target.

use crate::read::{DataFile, Group, Prefetch, Rows};
use crate::side_by_side;
use crate::write::{ColumnEncoder, Target};
use dredge_common::Result;
use dredge_proto::Add;
use rayon::prelude::*;
use std::sync::Arc;

const FILES: usize = 64;
const ROWS: u64 = 64 << 10;

/// The size of some rows after encoding, as a share of the size of their files. Writes nothing.
pub fn shrinkage(target: &Target, files: &[&Arc<Add>]) -> Result<f64> {
    let table = &target.table;
    let typical_rows = files.get(files.len() / 2).and_then(|add| add.stored_rows()).unwrap_or(1).max(1);
    let wanted = (ROWS.div_ceil(typical_rows) as usize).clamp(2, FILES);
    let picked = files.iter().step_by(files.len().div_ceil(wanted).max(1));
    let opened = side_by_side(picked, table.io_threads(), |add| DataFile::open(table, add, Prefetch::Footer))?;
    let opened: Vec<_> = opened.into_iter().filter(|file| file.rows() > 0).collect();
    let groups = side_by_side(&opened, table.io_threads(), |file| Group::fetch(file, 0, &table.shape.stored))?;
    let share = (ROWS as usize / groups.len().max(1)).max(1);
    let batch_rows = |group: &Group| group.batch_rows(share).min(group.rows());
    let before: f64 = groups
        .iter()
        .map(|group| group.file.add.size as f64 * batch_rows(group) as f64 / group.file.rows() as f64)
        .sum();
    let encode = |&column: &usize| {
        let mut encoder = ColumnEncoder::new(target, column);
        for group in groups.iter().filter(|group| group.rows() > 0) {
            group.decode(column, Rows::All, batch_rows(group))?.take(1).try_for_each(|array| encoder.write(&array?))?;
        }
        Ok(encoder.finish()?.bytes())
    };
    let after: u64 = table.shape.stored.par_iter().map(encode).sum::<Result<_>>()?;
    Ok(if before > 0.0 { after as f64 / before } else { 1.0 })
}
