//! Splits rows by partition, in bounded memory, without leaving small files.
//!
//! Rows wait in memory by partition. The first few partitions to gather enough get a writer, and
//! stream from then on. When the rest outgrow the buffer they go to a spill file, and at the end
//! each is read back and written on its own. So a partition gets no more files than its size asks for,
//! however many partitions there are. A writer whose rows have stopped coming gives up its place, so
//! that rows which arrive partition by partition never spill.

use super::{RollingWriter, Target};
use crate::{rows, side_by_side};
use arrow::array::{ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::row::{RowConverter, SortField};
use dredge_common::{Result, partition};
use dredge_proto::NullableMap;
use foldhash::HashMap;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;

const OPEN_WRITERS: usize = 16;
/// Rows are handed to the encoders in steps of this many, so that going parallel pays.
const STEP_ROWS: usize = 32 << 10;
/// A partition that has had no row in this many batches is taken to be complete.
const IDLE_BATCHES: u64 = 64;
const STEP_BYTES: usize = 8 << 20;

#[derive(Default)]
struct Partition<'t> {
    values: NullableMap,
    waiting: Vec<RecordBatch>,
    waiting_rows: usize,
    waiting_bytes: usize,
    last_batch: u64,
    spilled: Vec<Range<u64>>,
    writer: Option<RollingWriter<'t>>,
}

impl Partition<'_> {
    fn take_waiting(&mut self) -> Vec<RecordBatch> {
        (self.waiting_rows, self.waiting_bytes) = (0, 0);
        std::mem::take(&mut self.waiting)
    }
}

pub struct PartitionedWriter<'t> {
    target: &'t Target,
    partitions: Vec<Partition<'t>>,
    converter: RowConverter,
    by_key: HashMap<Box<[u8]>, usize>,
    by_number: HashMap<u32, usize>,
    /// Two keys can share a partition: an empty string is null.
    by_values: BTreeMap<NullableMap, usize>,
    /// The partitions that have a writer.
    streaming: Vec<usize>,
    waiting_bytes: usize,
    spill: Option<File>,
    spill_bytes: u64,
    batches: u64,
    /// Whether the last batch fell into tiny pieces. If so, several are gathered before they are split.
    is_scattered: bool,
    gathered: Vec<RecordBatch>,
    gathered_bytes: usize,
}

impl<'t> PartitionedWriter<'t> {
    pub fn new(target: &'t Target) -> Result<Self> {
        let shape = &target.table.shape;
        let keys =
            shape.partitioning.iter().map(|&column| SortField::new(shape.columns[column].physical.data_type().clone()));
        Ok(Self {
            target,
            partitions: Vec::new(),
            converter: RowConverter::new(keys.collect())?,
            by_key: HashMap::default(),
            by_number: HashMap::default(),
            by_values: BTreeMap::new(),
            streaming: Vec::new(),
            waiting_bytes: 0,
            spill: None,
            spill_bytes: 0,
            batches: 0,
            is_scattered: false,
            gathered: Vec::new(),
            gathered_bytes: 0,
        })
    }

    /// Takes a batch that has every column of the table.
    pub fn write(&mut self, batch: RecordBatch) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        if !self.is_scattered {
            return self.share_out(batch);
        }
        self.gathered_bytes += rows::weight(&batch);
        self.gathered.push(batch);
        if self.gathered_bytes < self.target.table.resources.buffer_bytes() / 2 {
            Ok(())
        } else {
            self.share_gathered()
        }
    }

    fn share_gathered(&mut self) -> Result<()> {
        let Some(first) = self.gathered.first() else { return Ok(()) };
        let all = concat_batches(&first.schema(), &self.gathered)?;
        (self.gathered, self.gathered_bytes) = (Vec::new(), 0);
        self.share_out(all)
    }

    fn share_out(&mut self, batch: RecordBatch) -> Result<()> {
        self.batches += 1;
        let (rows, pieces) = (batch.num_rows(), self.split(batch)?);
        self.is_scattered = pieces.len() > OPEN_WRITERS && rows < 256 * pieces.len();
        pieces.into_iter().try_for_each(|(index, rows)| self.accept(index, rows))?;
        let budget = self.target.table.resources.buffer_bytes();
        if self.waiting_bytes > budget {
            self.spill()?;
        }
        let writers = self
            .streaming
            .iter()
            .filter_map(|&index| Some((self.partitions[index].writer.as_ref()?.open_bytes(), index)));
        if writers.clone().map(|(bytes, _)| bytes).sum::<u64>() > 2 * budget as u64
            && let Some(writer) = writers.max().and_then(|(_, largest)| self.partitions[largest].writer.as_mut())
        {
            writer.close_group()?;
        }
        Ok(())
    }

    fn partition_of(&mut self, batch: &RecordBatch, row: usize) -> Result<usize> {
        let shape = &self.target.table.shape;
        let value = |&position: &usize| {
            let column = &shape.columns[position];
            let text = partition::format(batch.column(position), row, column)?;
            if text.is_none() && !column.field.nullable {
                dredge_common::fail!(
                    Data,
                    "column `{}` is NOT NULL, and an empty partition value counts as null",
                    column.field.name
                );
            }
            Ok((column.physical.name().clone(), text))
        };
        let values: NullableMap = shape.partitioning.iter().map(value).collect::<Result<_>>()?;
        Ok(*self.by_values.entry(values.clone()).or_insert_with(|| {
            self.partitions.push(Partition { values, ..Partition::default() });
            self.partitions.len() - 1
        }))
    }

    fn partitions_of(&mut self, batch: &RecordBatch, keys: &[ArrayRef]) -> Result<Vec<usize>> {
        let mut indexes = Vec::with_capacity(batch.num_rows());
        // Most tables are partitioned by one date or number, which needs no converting.
        if let [key] = keys
            && key.data_type().primitive_width() == Some(4)
            && key.null_count() == 0
        {
            for (row, &number) in key.to_data().buffer::<u32>(0)[..key.len()].iter().enumerate() {
                indexes.push(match self.by_number.get(&number) {
                    Some(index) => *index,
                    None => {
                        self.partition_of(batch, row).map(|index| *self.by_number.entry(number).or_insert(index))?
                    }
                });
            }
            return Ok(indexes);
        }
        for (row, key) in self.converter.convert_columns(keys)?.iter().enumerate() {
            indexes.push(match self.by_key.get(key.data()) {
                Some(index) => *index,
                None => {
                    self.partition_of(batch, row).map(|index| *self.by_key.entry(key.data().into()).or_insert(index))?
                }
            });
        }
        Ok(indexes)
    }

    fn split(&mut self, batch: RecordBatch) -> Result<Vec<(usize, RecordBatch)>> {
        let keys: Vec<_> =
            self.target.table.shape.partitioning.iter().map(|&column| batch.column(column).clone()).collect();
        if keys.is_empty() {
            return Ok(vec![(self.partition_of(&batch, 0)?, batch)]);
        }
        let mut members: Vec<Vec<u32>> = Vec::new();
        for (row, index) in self.partitions_of(&batch, &keys)?.into_iter().enumerate() {
            if index >= members.len() {
                members.resize(index + 1, Vec::new());
            }
            members[index].push(row as u32);
        }
        let part = |(index, rows): (usize, Vec<u32>)| match rows.len() == batch.num_rows() {
            true => Ok((index, batch.clone())),
            false => Ok((index, take_record_batch(&batch, &UInt32Array::from(rows))?)),
        };
        members.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty()).map(part).collect()
    }

    fn accept(&mut self, index: usize, mut batch: RecordBatch) -> Result<()> {
        const ARRAY_OVERHEAD: usize = 200;
        let partition = &mut self.partitions[index];
        // A few rows that wait long must not keep whole pages of other rows alive.
        if partition.writer.is_none() || batch.num_rows() < 256 {
            batch = rows::detached(&batch)?;
        }
        let bytes = rows::weight(&batch) + ARRAY_OVERHEAD * batch.num_columns();
        partition.waiting_rows += batch.num_rows();
        partition.waiting_bytes += bytes;
        partition.waiting.push(batch);
        partition.last_batch = self.batches;
        self.waiting_bytes += bytes;
        if partition.waiting_rows < STEP_ROWS && partition.waiting_bytes < STEP_BYTES {
            return Ok(());
        }
        if partition.writer.is_none() && self.streaming.len() == OPEN_WRITERS {
            self.retire_idle_writer()?;
        }
        let partition = &mut self.partitions[index];
        if partition.writer.is_none() && self.streaming.len() < OPEN_WRITERS {
            partition.writer =
                Some(RollingWriter::new(self.target, partition.values.clone(), self.target.output.target_size));
            self.streaming.push(index);
        }
        if let Some(mut writer) = partition.writer.take() {
            self.waiting_bytes -= partition.waiting_bytes;
            writer.write(partition.take_waiting())?;
            partition.writer = Some(writer);
        }
        Ok(())
    }

    fn retire_idle_writer(&mut self) -> Result<()> {
        let is_idle = |index: &usize| self.partitions[*index].last_batch + IDLE_BATCHES < self.batches;
        let Some(place) = self.streaming.iter().position(is_idle) else { return Ok(()) };
        let partition = &mut self.partitions[self.streaming.remove(place)];
        let Some(mut writer) = partition.writer.take() else { return Ok(()) };
        self.waiting_bytes -= partition.waiting_bytes;
        writer.write(partition.take_waiting())?;
        writer.finish()
    }

    fn spill(&mut self) -> Result<()> {
        let resources = &self.target.table.resources;
        let failure = |error| resources.spill_failure(error);
        let file = match &mut self.spill {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(&resources.spill_dir).map_err(failure)?),
        };
        for partition in self.partitions.iter_mut().filter(|partition| partition.waiting_rows > 0) {
            let batches = partition.take_waiting();
            let mut stream = Vec::new();
            rows::encode(&[concat_batches(&batches[0].schema(), &batches)?], &mut stream)?;
            file.write_all(&stream).map_err(failure)?;
            partition.spilled.push(self.spill_bytes..self.spill_bytes + stream.len() as u64);
            self.spill_bytes += stream.len() as u64;
        }
        self.waiting_bytes = 0;
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.share_gathered()?;
        let (target, spill) = (self.target, self.spill.as_ref());
        let finish = |mut partition: Partition<'t>| {
            let waiting = partition.take_waiting();
            let mut writer = partition
                .writer
                .unwrap_or_else(|| RollingWriter::new(target, partition.values, target.output.target_size));
            let mut step = Vec::new();
            for (range, file) in partition.spilled.iter().zip(spill.into_iter().cycle()) {
                let mut stream = vec![0; (range.end - range.start) as usize];
                file.read_exact_at(&mut stream, range.start)?;
                step.extend(rows::decode(stream.into())?);
                if step.iter().map(rows::weight).sum::<usize>() >= STEP_BYTES {
                    writer.write(std::mem::take(&mut step))?;
                }
            }
            step.extend(waiting);
            writer.write(step)?;
            writer.finish()
        };
        side_by_side(self.partitions, target.table.io_threads().max(4), finish).map(drop)
    }
}
