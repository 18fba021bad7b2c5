//! Shares work out among tasks by its size.

use super::{DredgeExec, Plan, Work, json_items, json_source};
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::source::DataSourceExec;
use dredge_common::Result;
use dredge_proto::{Split, StoredRows};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Runs of neighbours that together weigh at most `limit`, unless one alone weighs more.
pub fn packed<T>(items: impl IntoIterator<Item = T>, weight: impl Fn(&T) -> u64, limit: u64) -> Vec<Vec<T>> {
    let (mut runs, mut sum): (Vec<Vec<T>>, u64) = (Vec::new(), 0);
    for item in items {
        sum += weight(&item);
        match runs.last_mut() {
            Some(run) if sum <= limit => run.push(item),
            _ => {
                sum = weight(&item);
                runs.push(vec![item]);
            }
        }
    }
    runs
}

fn cut<T: Serialize + DeserializeOwned>(work: &MemorySourceConfig, size: fn(&T) -> u64, limit: u64) -> Result<Plan> {
    let mut shares = Vec::new();
    for batch in work.partitions().iter().flatten() {
        let count = shares.len();
        shares.extend(packed(json_items(batch)?, size, limit));
        shares.resize_with(shares.len().max(count + 1), Vec::new);
    }
    json_source(&shares)
}

impl DredgeExec {
    /// A cautious guess at the memory that a row of any scan in the plan takes. 0 if all are of fixed width.
    pub fn widest_row(plan: &Plan) -> usize {
        /// How well text may have been compressed.
        const RATIO: usize = 16;
        /// Below this size, a table may be mostly footers.
        const FOOTERS: u64 = 1 << 20;
        let varies = plan.schema().fields().iter().any(|field| field.data_type().primitive_width().is_none());
        let own = match plan.downcast_ref::<Self>().filter(|_| varies).map(|node| &node.work) {
            Some(Work::Scan { scan, rows, .. }) => {
                RATIO * (scan.coverage.bytes.saturating_sub(FOOTERS) as usize / rows.max(&1))
            }
            Some(Work::Stored { rows, bytes, .. }) => bytes / rows.max(&1),
            _ => 0,
        };
        plan.children().into_iter().map(Self::widest_row).fold(own, usize::max)
    }

    /// The same scan in partitions of at most `limit` bytes, or of one file. `None` for other nodes, and for a
    /// scan of one partition, on which the plan above may rely.
    pub fn in_shares(&self, limit: u64) -> Result<Option<Plan>> {
        let source = self.child.downcast_ref::<DataSourceExec>();
        let work = source.and_then(|source| source.data_source().downcast_ref::<MemorySourceConfig>());
        let Some(work) = work.filter(|work| work.partitions().len() > 1) else { return Ok(None) };
        let child = match self.work {
            Work::Scan { .. } => {
                cut(work, |split: &Split| split.bytes.end.min(split.file.size).saturating_sub(split.bytes.start), limit)
            }
            Work::Stored { .. } => cut(work, |part: &StoredRows| part.bytes.end - part.bytes.start, limit),
            _ => return Ok(None),
        };
        Self::plan(self.work.clone(), child?, &self.resources).map(Some)
    }
}
