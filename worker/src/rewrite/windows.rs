//! The changes to one file, a run of row groups at a time, so that they need not all fit in memory.

use super::Changes;
use crate::read::DataFile;
use crate::rows;
use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::UInt64Type;
use dredge_common::{Error, Result};
use dredge_proto::{Effect, StoredRows, TouchedFile};
use std::ops::Range;

pub struct Windows<'a> {
    file: &'a DataFile,
    touched: &'a TouchedFile,
    effects: &'a [Effect],
    /// How many rows change.
    pub count: u64,
    /// The changes, if they are few enough to keep.
    kept: Option<Vec<RecordBatch>>,
    /// For each stored part, the positions that it spans.
    spans: Vec<Range<u64>>,
    runs: std::vec::IntoIter<Range<usize>>,
}

fn positions(batch: &RecordBatch) -> &[u64] {
    batch.column(0).as_primitive::<UInt64Type>().values()
}

impl<'a> Windows<'a> {
    pub fn new(file: &'a DataFile, touched: &'a TouchedFile, effects: &'a [Effect]) -> Result<Self> {
        let resources = &file.table.resources;
        let (size, budget) = (|part: &StoredRows| part.bytes.end - part.bytes.start, resources.buffer_bytes() as u64);
        let mut kept = (touched.changes.iter().map(size).sum::<u64>() <= budget).then(Vec::new);
        let ends: Vec<u64> = (0..file.group_count()).map(|group| file.positions(group).end).collect();
        let (mut count, mut spans, mut weights) = (0, Vec::new(), vec![0; ends.len()]);
        for part in &touched.changes {
            let batches = rows::load(resources, std::slice::from_ref(part)).collect::<Result<Vec<_>>>()?;
            let all = || batches.iter().flat_map(positions).copied();
            let (rows, span) = (all().count() as u64, all().min().unwrap_or(0)..all().max().map_or(0, |last| last + 1));
            if span.end > file.rows() {
                return Err(Error::internal(format!("a change lies beyond the end of {}", file.location)));
            }
            match &mut kept {
                Some(kept) => kept.extend(batches),
                None => all().for_each(|at| weights[ends.partition_point(|end| *end <= at)] += size(part) / rows),
            }
            count += rows;
            spans.push(span);
        }
        let (mut runs, mut start, mut filled) = (Vec::new(), 0, 0);
        for (group, weight) in weights.into_iter().enumerate() {
            if filled > 0 && weight > 0 && filled + weight > budget {
                runs.push(start..group);
                (start, filled) = (group, 0);
            }
            filled += weight;
        }
        runs.push(start..ends.len());
        Ok(Self { file, touched, effects, count, kept, spans, runs: runs.into_iter() })
    }

    fn load(&self, groups: &Range<usize>) -> Result<Vec<RecordBatch>> {
        let wanted = self.file.positions(groups.start).start..self.file.positions(groups.end - 1).end;
        let overlaps = |span: &Range<u64>| span.start < wanted.end && wanted.start < span.end;
        let parts = self.touched.changes.iter().zip(&self.spans).filter(|(_, span)| overlaps(span));
        let parts: Vec<StoredRows> = parts.map(|(part, _)| part.clone()).collect();
        let within = |batch: Result<RecordBatch>| {
            let batch = batch?;
            let is_wanted: BooleanArray = positions(&batch).iter().map(|at| Some(wanted.contains(at))).collect();
            rows::detached(&filter_record_batch(&batch, &is_wanted)?)
        };
        rows::load(&self.file.table.resources, &parts).map(within).collect()
    }
}

impl Iterator for Windows<'_> {
    /// Some row groups, in order, with their changes.
    type Item = Result<(Range<usize>, Changes)>;

    fn next(&mut self) -> Option<Self::Item> {
        let groups = self.runs.next()?;
        let batches = self.kept.take().map_or_else(|| self.load(&groups), Ok);
        let changes = batches.and_then(|batches| Changes::new(&self.file.table, self.touched, self.effects, batches));
        Some(changes.map(|changes| (groups, changes)))
    }
}
