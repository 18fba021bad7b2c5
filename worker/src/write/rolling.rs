//! The files of one partition: cuts rows into row groups, and row groups into files.

use super::{Chunks, ColumnEncoder, FileWriter, Target};
use crate::heaviest_first;
use crate::rows::weight;
use arrow::array::RecordBatch;
use dredge_common::Result;
use dredge_proto::NullableMap;
use rayon::prelude::*;
use std::collections::VecDeque;

/// A row group is closed at about this many rows.
pub const GROUP_ROWS: usize = 1 << 19;
/// Or at this size: of all its columns once encoded, or of any one before.
const GROUP_BYTES: usize = 128 << 20;

pub struct RollingWriter<'t> {
    target: &'t Target,
    partition: NullableMap,
    /// Put on the files finished from now on.
    pub tags: Option<NullableMap>,
    file_bytes: u64,
    file: Option<FileWriter<'t>>,
    /// The open row group.
    encoders: Vec<ColumnEncoder<'t>>,
    open_rows: usize,
    closed_rows: u64,
    closed_bytes: u64,
}

impl<'t> RollingWriter<'t> {
    /// Starts a new file whenever one has reached about `file_bytes`.
    pub fn new(target: &'t Target, partition: NullableMap, file_bytes: u64) -> Self {
        Self {
            target,
            partition,
            tags: None,
            file_bytes,
            file: None,
            encoders: Vec::new(),
            open_rows: 0,
            closed_rows: 0,
            closed_bytes: 0,
        }
    }

    /// What the open row group holds in memory, roughly.
    pub fn open_bytes(&self) -> u64 {
        self.encoders.iter().map(ColumnEncoder::estimated_bytes).sum()
    }

    fn file_room(&self) -> u64 {
        self.file_bytes.saturating_sub(self.file.as_ref().map_or(0, FileWriter::bytes) + self.open_bytes())
    }

    /// Writes batches that have every column of the table.
    pub fn write(&mut self, batches: Vec<RecordBatch>) -> Result<()> {
        let mut batches: VecDeque<_> = batches.into_iter().filter(|batch| batch.num_rows() > 0).collect();
        while let Some(first) = batches.front() {
            let row_bytes = match (self.closed_rows, self.open_rows as u64) {
                (0, 0) => weight(first) as f64 / first.num_rows() as f64,
                (0, rows) => self.open_bytes() as f64 / rows as f64,
                (rows, _) => self.closed_bytes as f64 / rows as f64,
            };
            let fitting = self.file_room().max(self.file_bytes / 16) as f64 / row_bytes.max(0.01);
            let wanted = (fitting as usize).clamp(1, GROUP_ROWS.saturating_sub(self.open_rows).max(1));
            let (mut step, mut rows) = (Vec::new(), 0);
            while rows < wanted
                && let Some(batch) = batches.pop_front()
            {
                let taken = batch.num_rows().min(wanted - rows);
                if taken < batch.num_rows() {
                    batches.push_front(batch.slice(taken, batch.num_rows() - taken));
                }
                step.push(batch.slice(0, taken));
                rows += taken;
            }
            self.encode(rows, |encoder| step.iter().try_for_each(|batch| encoder.write(batch.column(encoder.column))))?;
        }
        Ok(())
    }

    /// Adds `rows` rows to the open row group, by feeding all its columns in parallel.
    pub fn encode(&mut self, rows: usize, feed: impl Fn(&mut ColumnEncoder) -> Result<()> + Sync) -> Result<()> {
        let table = &self.target.table;
        table.resources.control.check()?;
        if rows == 0 {
            return Ok(());
        }
        if self.encoders.is_empty() {
            self.encoders = table.shape.stored.iter().map(|&column| ColumnEncoder::new(self.target, column)).collect();
        }
        heaviest_first(
            &mut self.encoders,
            |encoder| encoder.estimated_bytes(),
            |encoder| feed(encoder).and_then(|()| encoder.start()),
        )?;
        self.open_rows += rows;
        let group_bytes = GROUP_BYTES.min(table.resources.buffer_bytes()) as u64;
        let is_bulky = self.encoders.iter().any(|encoder| encoder.raw_bytes >= GROUP_BYTES);
        if self.open_rows >= GROUP_ROWS || self.open_bytes() >= group_bytes || is_bulky || self.file_room() == 0 {
            self.close_group()?;
        }
        Ok(())
    }

    pub fn close_group(&mut self) -> Result<()> {
        if self.encoders.is_empty() {
            return Ok(());
        }
        let columns: Vec<Chunks> =
            std::mem::take(&mut self.encoders).into_par_iter().map(ColumnEncoder::finish).collect::<Result<_>>()?;
        self.closed_rows += std::mem::take(&mut self.open_rows) as u64;
        self.closed_bytes += columns.iter().map(Chunks::bytes).sum::<u64>();
        self.append(columns)
    }

    /// Adds a finished row group, ahead of the open one.
    pub fn append(&mut self, columns: Vec<Chunks>) -> Result<()> {
        let mut file = match self.file.take() {
            Some(file) => file,
            None => FileWriter::create(self.target, &self.partition)?,
        };
        file.append(columns)?;
        if file.bytes() >= self.file_bytes - self.file_bytes / 8 {
            return file.finish(self.tags.clone());
        }
        self.file = Some(file);
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.close_group()?;
        self.file.map_or(Ok(()), |file| file.finish(self.tags))
    }
}
