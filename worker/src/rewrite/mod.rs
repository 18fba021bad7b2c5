//! Applies updates and deletes to files, touching as few bytes as it can.
//!
//! With deletion vectors, the changed rows are hidden and their new versions written. Without, the
//! file is written again with its rows in place: every column chunk whose values all stay the same
//! is copied, and only the others are encoded.

mod changes;
mod windows;

pub use changes::Changes;
pub use windows::Windows;

use crate::cluster::BY_TAG;
use crate::heaviest_first;
use crate::read::{DataFile, Group, Prefetch, Rows};
use crate::write::{ChangeKind, Chunks, ColumnEncoder, PartitionedWriter, RollingWriter, Target};
use arrow::array::{ArrayRef, RecordBatch};
use dredge_common::deletion::VectorFile;
use dredge_common::{Error, Result, stats};
use dredge_proto::{Add, ColumnPath, Effect, NullableMap, Output, TouchedFile};
use rayon::prelude::*;
use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

struct Rewriter<'t> {
    target: &'t Target,
    /// For updated rows that do not stay in place.
    displaced: PartitionedWriter<'t>,
    feed: Option<(&'t Target, PartitionedWriter<'t>)>,
    vectors: VectorFile,
}

/// Whether a file gets a deletion vector. Past half its rows, one costs every reader more than a
/// rewrite costs once.
pub fn hides_rows(output: &Output, file: &DataFile, windows: &Windows) -> bool {
    output.deletion_vectors && 2 * (file.deleted.len() + windows.count) <= file.rows()
}

pub fn run(target: &Target, files: &[TouchedFile], effects: &[Effect]) -> Result<()> {
    let table = &target.table;
    let feed = target.output.change_feed.then(|| target.change_feed()).transpose()?;
    let mut rewriter = Rewriter {
        target,
        displaced: PartitionedWriter::new(target)?,
        feed: feed.as_ref().map(|feed| PartitionedWriter::new(feed).map(|writer| (feed, writer))).transpose()?,
        vectors: VectorFile::default(),
    };
    for touched in files {
        let file = DataFile::open(table, &touched.file, Prefetch::Footer)?;
        let windows = Windows::new(&file, touched, effects)?;
        match hides_rows(&target.output, &file, &windows) {
            true => rewriter.mask(&touched.file, &file, windows)?,
            false => rewriter.replace(&file, windows)?,
        }
    }
    rewriter.finish()?;
    target.adopt_changes(feed);
    Ok(())
}

impl Rewriter<'_> {
    fn mask(&mut self, add: &Add, file: &Arc<DataFile>, windows: Windows) -> Result<()> {
        let mut deleted = file.deleted.clone();
        for window in windows {
            let (groups, changes) = &window?;
            deleted.extend(&changes.positions);
            let touched = groups.clone().map(|index| (index, changes.within(&file.positions(index))));
            for (index, within) in touched.filter(|(_, within)| !within.is_empty()) {
                let updates: Vec<usize> = within.clone().filter(|change| !changes.is_delete(*change)).collect();
                let unknown = |column: &usize| {
                    self.feed.is_some() || changes.setting(*column, updates.iter().copied()).len() < updates.len()
                };
                let columns: Vec<usize> = file.table.shape.every_column().into_iter().filter(unknown).collect();
                self.emit(&Group::fetch(file, index, &columns)?, changes, within, &updates)?;
            }
        }
        let vector = Some(Box::new(self.vectors.push(&deleted)?));
        let stats = Some(stats::widened(add.stats.as_deref(), file.rows()));
        self.target.outcome().masked.push(Add { deletion_vector: vector, stats, ..add.clone() });
        file.table.resources.control.advance(add.size);
        Ok(())
    }

    fn replace(&mut self, file: &Arc<DataFile>, windows: Windows) -> Result<()> {
        let mut writer = RollingWriter::new(self.target, file.add.partition_values.clone(), u64::MAX);
        let mut altered = BTreeSet::new();
        for window in windows {
            let (groups, changes) = window?;
            for index in groups {
                altered.extend(self.replace_group(&mut writer, file, index, &changes)?);
            }
        }
        writer.tags = surviving_tags(self.target, &file.add, &altered);
        writer.finish()
    }

    /// Returns the columns that got new values.
    fn replace_group(
        &mut self,
        writer: &mut RollingWriter,
        file: &Arc<DataFile>,
        index: usize,
        changes: &Changes,
    ) -> Result<Vec<usize>> {
        let (target, stored) = (self.target, &self.target.table.shape.stored);
        let mut altered = Vec::new();
        let within = changes.within(&file.positions(index));
        let group = Group::fetch(file, index, stored)?;
        let moves: Vec<usize> = within.clone().filter(|change| changes.is_move(*change)).collect();
        self.emit(&group, changes, within.clone(), &moves)?;
        let staying = group.live_rows() - within.clone().filter(|change| changes.is_gone(*change)).count();
        if staying > 0 {
            let column =
                |&column: &usize| match staying == group.rows() && changes.keeps(&group, column, within.clone())? {
                    true => Ok((Chunks::carried(target, &group, column)?, None)),
                    false => {
                        let is_set = !changes.setting(column, within.clone()).is_empty();
                        Ok((encode_edited(target, &group, column, changes, within.clone())?, is_set.then_some(column)))
                    }
                };
            let (columns, set): (Vec<Chunks>, Vec<Option<usize>>) =
                heaviest_first(stored, |column| file.stored_bytes(index, &[**column]), column)?.into_iter().unzip();
            altered.extend(set.into_iter().flatten());
            writer.append(columns)?;
        }
        file.table.resources.control.advance(file.stored_bytes(index, stored));
        Ok(altered)
    }

    /// Writes the new versions of the `displaced` rows, and the change data of all the rows.
    fn emit(&mut self, group: &Group, changes: &Changes, within: Range<usize>, displaced: &[usize]) -> Result<()> {
        let shape = &self.target.table.shape;
        let batch = |values: &(dyn Fn(usize) -> Result<ArrayRef> + Sync)| {
            let columns = shape.every_column().into_par_iter().map(values).collect::<Result<_>>()?;
            Ok::<_, Error>(RecordBatch::try_new(shape.physical_schema(&shape.every_column()), columns)?)
        };
        // Steps keep a large update's rows from all being in memory at once.
        let step = group.batch_rows(256 << 10);
        for rows in displaced.chunks(step) {
            self.displaced.write(batch(&|column| {
                changes.new_values(column, rows, || changes.old_values(group, column, rows))
            })?)?;
        }
        let Some((feed, writer)) = &mut self.feed else { return Ok(()) };
        let (deletes, updates): (Vec<usize>, Vec<usize>) = within.partition(|change| changes.is_delete(*change));
        for rows in deletes.chunks(step) {
            writer
                .write(feed.changes(&batch(&|column| changes.old_values(group, column, rows))?, ChangeKind::Delete)?)?;
        }
        for rows in updates.chunks(step) {
            let old = batch(&|column| changes.old_values(group, column, rows))?;
            let new = batch(&|column| changes.new_values(column, rows, || Ok(old.column(column).clone())))?;
            writer.write(feed.changes(&old, ChangeKind::Preimage)?)?;
            writer.write(feed.changes(&new, ChangeKind::Postimage)?)?;
        }
        Ok(())
    }

    fn finish(self) -> Result<()> {
        self.displaced.finish()?;
        self.feed.map(|(_, writer)| writer.finish()).transpose()?;
        let Some((name, bytes)) = self.vectors.finish() else { return Ok(()) };
        self.target.outcome().written.push(name.clone());
        self.target.outcome().bytes_written += bytes.len() as u64;
        self.target.table.root.join(&name).put(bytes.into())
    }
}

/// A column of a row group, with new values put in and the rows that are gone left out.
fn encode_edited(
    target: &Target,
    group: &Group,
    column: usize,
    changes: &Changes,
    within: Range<usize>,
) -> Result<Chunks> {
    let first = group.file.positions(group.index).start;
    let row = |change: usize| (changes.positions[change] - first) as usize;
    let mut edits: Vec<(usize, Option<usize>)> = group.deleted.iter().map(|row| (*row, None)).collect();
    edits.extend(within.clone().filter(|change| changes.is_gone(*change)).map(|change| (row(change), None)));
    let staying = within.filter(|change| !changes.is_gone(*change));
    edits.extend(changes.setting(column, staying).into_iter().map(|change| (row(change), Some(change))));
    edits.sort();
    let mut encoder = ColumnEncoder::new(target, column);
    let (mut start, mut rest) = (0, edits.as_slice());
    for array in group.decode(column, Rows::All, group.batch_rows(16 << 10))? {
        let array = array?;
        let here;
        (here, rest) = rest.split_at(rest.partition_point(|(row, _)| *row < start + array.len()));
        encoder.write(&changes.edited(column, &array, here.iter().map(|(row, change)| (row - start, *change)))?)?;
        start += array.len();
    }
    encoder.finish()
}

/// A file stays clustered while its rows keep their keys.
fn surviving_tags(target: &Target, old: &Add, altered: &BTreeSet<usize>) -> Option<NullableMap> {
    let by: Vec<ColumnPath> = serde_json::from_str(old.tag(BY_TAG)?).ok()?;
    let intact = |path| target.table.shape.follow(path).is_some_and(|(column, _)| !altered.contains(&column));
    old.tags.clone().filter(|_| by.iter().all(intact))
}
