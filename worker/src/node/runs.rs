//! Rows on the spill disk, dealt into runs by a hash of their keys. The runs share files that have no name,
//! and so go with the last of them.

use super::{Plan, blocking};
use crate::{Resources, rows};
use arrow::array::{Array, RecordBatch};
use arrow::compute::interleave_record_batch;
use arrow::datatypes::SchemaRef;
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

const RUNS: usize = 32;
const BATCH_ROWS: usize = 8192;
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
        Self { resources: resources.clone(), keys, hasher, nulls_match, nulls: 0, runs, end: 0 }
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
            self = blocking(move || self.write(&waiting, &file).map(|()| self)).await?;
            if bytes < limit {
                return Ok(self.runs);
            }
        }
    }

    pub fn hashes(&mut self, batch: &RecordBatch) -> Result<Vec<u64>> {
        let keys = self.keys.iter().map(|key| key.evaluate(batch)?.into_array(batch.num_rows()));
        let (keys, mut hashes) = (keys.collect::<PlanResult<Vec<_>>>()?, vec![0; batch.num_rows()]);
        create_hashes(&keys, &self.hasher, &mut hashes)?;
        // Rows that match nothing may go anywhere, so they are spread.
        for nulls in keys.iter().filter(|_| !self.nulls_match).filter_map(|key| key.logical_nulls()) {
            for (hash, _) in hashes.iter_mut().zip(&nulls).filter(|(_, is_valid)| !is_valid) {
                self.nulls += 1;
                *hash = self.nulls << 32;
            }
        }
        Ok(hashes)
    }

    fn write(&mut self, batches: &[RecordBatch], file: &Arc<File>) -> Result<()> {
        self.resources.control.check()?;
        let mut places = vec![Vec::new(); RUNS];
        for (number, batch) in batches.iter().enumerate() {
            for (row, hash) in self.hashes(batch)?.into_iter().enumerate() {
                let index = (hash >> 32) as usize % RUNS;
                self.runs[index].note(hash);
                places[index].push((number, row));
            }
        }
        let batches: Vec<&RecordBatch> = batches.iter().collect();
        for (run, places) in self.runs.iter_mut().zip(places) {
            for places in places.chunks(BATCH_ROWS) {
                let (batch, mut bytes) = (interleave_record_batch(&batches, places)?, Vec::new());
                run.cost += cost(&batch);
                rows::encode(&[batch], &mut bytes)?;
                file.write_all_at(&bytes, self.end).map_err(|error| self.resources.spill_failure(error))?;
                run.parts.push((file.clone(), self.end..self.end + bytes.len() as u64));
                self.end += bytes.len() as u64;
            }
        }
        Ok(())
    }
}
