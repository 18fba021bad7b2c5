//! One side of a join on the spill disk, dealt into runs by a hash of its keys. All the runs share
//! one file, which has no name and so goes with the last of them.

use super::super::blocking;
use super::spill::{Batches, cost};
use crate::{Resources, rows};
use arrow::array::{Array, RecordBatch};
use arrow::compute::interleave_record_batch;
use datafusion::common::Result as PlanResult;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::physical_expr::PhysicalExpr;
use dredge_common::{Error, Result};
use futures::{StreamExt, TryStreamExt, stream};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

const RUNS: usize = 32;
const BATCH_ROWS: usize = 8192;
/// Not a seed that DataFusion partitions by, or the rows of a partition would share their hashes' ends.
const SEED: u64 = 0x6472_6564_6765;

#[derive(Clone)]
pub struct Run {
    file: Arc<File>,
    parts: Vec<Range<u64>>,
    /// The memory that hashing it takes.
    pub cost: usize,
    first_hash: Option<u64>,
    /// Dealing it out again would not make it smaller.
    pub is_one_key: bool,
}

impl Run {
    pub fn read(&self) -> Batches {
        let file = self.file.clone();
        let read = move |part: Range<u64>| {
            let file = file.clone();
            blocking(move || {
                let mut bytes = vec![0; (part.end - part.start) as usize];
                file.read_exact_at(&mut bytes, part.start)?;
                rows::decode(bytes.into())
            })
        };
        let parts = stream::iter(self.parts.clone()).then(read);
        parts.map_ok(|batches| stream::iter(batches).map(Ok::<_, Error>)).try_flatten().map_err(Into::into).boxed()
    }
}

pub struct Dealer {
    resources: Arc<Resources>,
    keys: Vec<Arc<dyn PhysicalExpr>>,
    hasher: RandomState,
    nulls_match: bool,
    nulls: u64,
    runs: Vec<Run>,
    end: u64,
}

impl Dealer {
    /// Dealers of the same `round` put equal keys in the same run.
    pub fn new(
        resources: &Arc<Resources>,
        keys: Vec<Arc<dyn PhysicalExpr>>,
        nulls_match: bool,
        round: u64,
    ) -> Result<Self> {
        let file =
            Arc::new(tempfile::tempfile_in(&resources.spill_dir).map_err(|error| resources.spill_failure(error))?);
        let runs = vec![Run { file, parts: Vec::new(), cost: 0, first_hash: None, is_one_key: true }; RUNS];
        let hasher = RandomState::with_seed(SEED + round);
        Ok(Self { resources: resources.clone(), keys, hasher, nulls_match, nulls: 0, runs, end: 0 })
    }

    pub async fn deal(mut self, mut batches: Batches) -> PlanResult<Vec<Run>> {
        let limit = (self.resources.buffer_bytes() / 2).min(32 << 20);
        loop {
            let (mut waiting, mut bytes) = (Vec::new(), 0);
            while bytes < limit
                && let Some(batch) = batches.try_next().await?
            {
                bytes += rows::weight(&batch);
                waiting.push(batch);
            }
            self = blocking(move || self.write(&waiting).map(|()| self)).await?;
            if bytes < limit {
                return Ok(self.runs);
            }
        }
    }

    fn hashes(&mut self, batch: &RecordBatch) -> Result<Vec<u64>> {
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

    fn write(&mut self, batches: &[RecordBatch]) -> Result<()> {
        self.resources.control.check()?;
        let mut places = vec![Vec::new(); RUNS];
        for (number, batch) in batches.iter().enumerate() {
            for (row, hash) in self.hashes(batch)?.into_iter().enumerate() {
                let index = (hash >> 32) as usize % RUNS;
                let run = &mut self.runs[index];
                run.is_one_key &= *run.first_hash.get_or_insert(hash) == hash;
                places[index].push((number, row));
            }
        }
        let batches: Vec<&RecordBatch> = batches.iter().collect();
        for (run, places) in self.runs.iter_mut().zip(places) {
            for places in places.chunks(BATCH_ROWS) {
                let (batch, mut bytes) = (interleave_record_batch(&batches, places)?, Vec::new());
                run.cost += cost(&batch);
                rows::encode(&[batch], &mut bytes)?;
                run.file.write_all_at(&bytes, self.end).map_err(|error| self.resources.spill_failure(error))?;
                run.parts.push(self.end..self.end + bytes.len() as u64);
                self.end += bytes.len() as u64;
            }
        }
        Ok(())
    }
}
