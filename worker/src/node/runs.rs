//! Rows on the spill disk, dealt into runs by their keys. The runs share files that have no name,
//! and so go with the last of them.

use super::{Plan, blocking};
use crate::{Resources, rows};
use arrow::array::{Array, ArrayRef, AsArray, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, max, min, take_record_batch};
use arrow::datatypes::{Int32Type, Int64Type, SchemaRef};
use datafusion::common::Result as PlanResult;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::common::runtime::SpawnedTask;
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::streaming::{PartitionStream, StreamingTableExec};
use dredge_common::{Error, Result};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryStreamExt};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, PoisonError};

/// Both are powers of two.
const RUNS: usize = 32;
const RANGE_RUNS: usize = 128;
const PART_ROWS: usize = 8000;
/// Not a seed that DataFusion partitions by, or the rows of a partition would share their hashes' ends.
const SEED: u64 = 0x6472_6564_6765;

pub type Batches = BoxStream<'static, PlanResult<RecordBatch>>;

/// What hashing a batch takes: its rows, part of the copy that joins them up, and the table.
pub fn cost(batch: &RecordBatch) -> usize {
    rows::weight(batch) * 3 / 2 + 32 * batch.num_rows()
}

pub fn pool_bytes(context: &TaskContext) -> usize {
    match context.memory_pool().memory_limit() {
        MemoryLimit::Finite(bytes) => bytes,
        _ => usize::MAX / 4,
    }
}

/// Gives a running stream to a plan, once.
struct Feed(SchemaRef, Mutex<Option<Batches>>);

impl std::fmt::Debug for Feed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("rows")
    }
}

impl PartitionStream for Feed {
    fn schema(&self) -> &SchemaRef {
        &self.0
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let spent = || stream::iter([Err(dredge_common::Error::internal("a stream was read twice").into())]).boxed();
        let batches = self.1.lock().unwrap_or_else(PoisonError::into_inner).take().unwrap_or_else(spent);
        Box::pin(RecordBatchStreamAdapter::new(self.0.clone(), batches))
    }
}

/// A plan whose partitions are these streams.
pub fn fed(schema: SchemaRef, streams: Vec<Batches>) -> PlanResult<Plan> {
    let feed = |batches| Arc::new(Feed(schema.clone(), Mutex::new(Some(batches)))) as Arc<dyn PartitionStream>;
    let feeds = streams.into_iter().map(feed).collect();
    Ok(Arc::new(StreamingTableExec::try_new(schema, feeds, None, None, false, None)?))
}

#[derive(Clone, Default)]
pub struct Run {
    parts: Vec<(Arc<File>, Range<u64>)>,
    /// The memory that hashing it takes.
    pub cost: usize,
    first_hash: Option<u64>,
    /// Otherwise dealing it out again would not make it smaller.
    pub has_several_keys: bool,
}

impl Run {
    pub fn read(&self) -> Batches {
        let read = |(file, part): (Arc<File>, Range<u64>)| {
            blocking(move || {
                let mut bytes = vec![0; (part.end - part.start) as usize];
                file.read_exact_at(&mut bytes, part.start)?;
                rows::decode(bytes.into())
            })
        };
        let parts = stream::iter(self.parts.clone()).then(read);
        parts.map_ok(|batches| stream::iter(batches).map(Ok::<_, Error>)).try_flatten().map_err(Into::into).boxed()
    }

    fn note(&mut self, hash: u64) {
        self.has_several_keys |= *self.first_hash.get_or_insert(hash) != hash;
    }

    fn absorb(&mut self, other: Self) {
        other.first_hash.into_iter().for_each(|hash| self.note(hash));
        self.has_several_keys |= other.has_several_keys;
        self.cost += other.cost;
        self.parts.extend(other.parts);
    }
}

#[derive(Clone)]
pub struct Dealer {
    resources: Arc<Resources>,
    keys: Vec<Arc<dyn PhysicalExpr>>,
    hasher: RandomState,
    /// If rows are dealt by ranges: how many low bits of the key do not count.
    range_bits: Option<u32>,
    nulls_match: bool,
    nulls: u64,
    runs: Vec<Run>,
    /// Of its file.
    end: u64,
}

impl Dealer {
    /// Dealers of the same `round` put equal keys in the same run.
    pub fn new(resources: &Arc<Resources>, keys: Vec<Arc<dyn PhysicalExpr>>, nulls_match: bool, round: u64) -> Self {
        let (hasher, runs) = (RandomState::with_seed(SEED + round), vec![Run::default(); RUNS]);
        Self { resources: resources.clone(), keys, hasher, range_bits: None, nulls_match, nulls: 0, runs, end: 0 }
    }

    /// Takes the inputs side by side.
    pub async fn deal(mut self, inputs: Vec<Batches>) -> PlanResult<Vec<Run>> {
        let tasks: Vec<_> = inputs.into_iter().map(|batches| SpawnedTask::spawn(self.clone().take(batches))).collect();
        let ended = tasks.into_iter().map(|task| task.map(|ended| ended.map_err(Error::internal)?));
        for runs in futures::future::try_join_all(ended).await? {
            self.runs.iter_mut().zip(runs).for_each(|(run, more)| run.absorb(more));
        }
        Ok(self.runs)
    }

    async fn take(mut self, mut batches: Batches) -> PlanResult<Vec<Run>> {
        let file = tempfile::tempfile_in(&self.resources.spill_dir);
        let file = Arc::new(file.map_err(|error| self.resources.spill_failure(error))?);
        let limit = (self.resources.buffer_bytes() / 2).min(8 << 20);
        loop {
            let (mut waiting, mut bytes, file) = (Vec::new(), 0, file.clone());
            while bytes < limit
                && let Some(batch) = batches.try_next().await?
            {
                bytes += rows::weight(&batch);
                waiting.push(batch);
            }
            self = blocking(move || self.write(waiting, &file).map(|()| self)).await?;
            if bytes < limit {
                return Ok(self.runs);
            }
        }
    }

    fn key_values(&self, batch: &RecordBatch) -> PlanResult<Vec<ArrayRef>> {
        self.keys.iter().map(|key| key.evaluate(batch)?.into_array(batch.num_rows())).collect()
    }

    /// Deals by ranges of the key instead, if it is a number that counts up through these rows, as ids do. Then
    /// whole batches go to one run, and a run's keys can be looked up without hashing.
    pub fn prefer_ranges(&mut self, first_rows: &[RecordBatch]) -> PlanResult<()> {
        const WIDEST_STEP: u64 = 6;
        let (mut dense_rows, mut span) = (0, 0);
        for batch in first_rows {
            let Some(ids) = ids(&self.key_values(batch)?) else { return Ok(()) };
            let width = min(&ids).zip(max(&ids)).map_or(u64::MAX, |(low, high)| high.abs_diff(low));
            if (batch.num_rows() as u64 / 16..=batch.num_rows() as u64 * WIDEST_STEP).contains(&width) {
                (dense_rows, span) = (dense_rows + batch.num_rows(), span + width);
            }
        }
        if 2 * dense_rows > first_rows.iter().map(RecordBatch::num_rows).sum() {
            self.range_bits = (span / 8).checked_ilog2();
            self.runs.resize(RANGE_RUNS, Run::default());
        }
        Ok(())
    }

    pub fn is_by_range(&self) -> bool {
        self.range_bits.is_some()
    }

    /// The same, for the other side of a join.
    pub fn for_keys(&self, keys: Vec<Arc<dyn PhysicalExpr>>) -> Self {
        Self { keys, ..self.clone() }
    }

    /// The upper half of a row's hash picks its run.
    pub fn hashes(&mut self, batch: &RecordBatch) -> Result<Vec<u64>> {
        let (keys, mut hashes) = (self.key_values(batch)?, vec![0; batch.num_rows()]);
        match self.range_bits {
            Some(bits) => {
                let ids = ids(&keys).ok_or_else(|| Error::internal("the keys of a join differ in type"))?;
                let place = |id: i64| ((id >> bits) as u64) << 32 | u64::from(id as u32);
                hashes.iter_mut().zip(ids.values()).for_each(|(hash, id)| *hash = place(*id));
                ids.nulls().iter().for_each(|nulls| (!nulls.inner()).set_indices().for_each(|row| hashes[row] = 0));
            }
            None => _ = create_hashes(&keys, &self.hasher, &mut hashes)?,
        }
        // Rows that match nothing may go anywhere, so they are spread.
        for nulls in keys.iter().filter(|_| !self.nulls_match).filter_map(|key| key.logical_nulls()) {
            for (hash, _) in hashes.iter_mut().zip(&nulls).filter(|(_, is_valid)| !is_valid) {
                self.nulls += 1;
                *hash = self.nulls << 32;
            }
        }
        Ok(hashes)
    }

    /// A batch's rows, by their runs.
    pub fn split(&mut self, batch: &RecordBatch) -> Result<Vec<(usize, RecordBatch)>> {
        let (hashes, mask) = (self.hashes(batch)?, self.runs.len() - 1);
        let run_of = |hash: u64| (hash >> 32) as usize & mask;
        let Some(&first) = hashes.first() else { return Ok(Vec::new()) };
        let differing = hashes.iter().fold(0, |bits, hash| bits | (hash ^ first));
        if run_of(differing) == 0 {
            self.runs[run_of(first)].note(first);
            self.runs[run_of(first)].has_several_keys |= differing != 0;
            return Ok(vec![(run_of(first), batch.clone())]);
        }
        let mut members = vec![Vec::with_capacity(2 * hashes.len() / self.runs.len()); self.runs.len()];
        hashes.iter().zip(0u32..).for_each(|(hash, row)| members[run_of(*hash)].push(row));
        let (ordered, mut start) = (take_record_batch(batch, &UInt32Array::from(members.concat()))?, 0);
        let mut pieces = Vec::new();
        for (index, rows) in members.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
            let run = &mut self.runs[index];
            if !run.has_several_keys {
                rows.iter().for_each(|row| run.note(hashes[*row as usize]));
            }
            pieces.push((index, ordered.slice(start, rows.len())));
            start += rows.len();
        }
        Ok(pieces)
    }

    fn write(&mut self, batches: Vec<RecordBatch>, file: &Arc<File>) -> Result<()> {
        self.resources.control.check()?;
        let (mut shares, mut bytes) = (vec![Vec::new(); self.runs.len()], Vec::new());
        for batch in batches {
            self.split(&batch)?.into_iter().for_each(|(run, piece)| shares[run].push(piece));
        }
        for (run, share) in self.runs.iter_mut().zip(shares) {
            let mut gathered = 0;
            let is_full = |piece: &RecordBatch| {
                gathered = if gathered >= PART_ROWS { 0 } else { gathered } + piece.num_rows();
                gathered >= PART_ROWS
            };
            for pieces in share.split_inclusive(is_full) {
                let batch = concat_batches(&pieces[0].schema(), pieces)?;
                run.cost += cost(&batch);
                bytes.clear();
                rows::encode(&[batch], &mut bytes)?;
                file.write_all_at(&bytes, self.end).map_err(|error| self.resources.spill_failure(error))?;
                run.parts.push((file.clone(), self.end..self.end + bytes.len() as u64));
                self.end += bytes.len() as u64;
            }
        }
        Ok(())
    }
}

/// The values of a key that is one integer.
fn ids(keys: &[ArrayRef]) -> Option<Int64Array> {
    let [key] = keys else { return None };
    let widened = || Some(key.as_primitive_opt::<Int32Type>()?.unary(i64::from));
    key.as_primitive_opt::<Int64Type>().cloned().or_else(widened)
}
