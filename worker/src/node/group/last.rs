//! The last step of a GROUP BY. DataFusion would sort what it spills; dealing the rows into runs by a hash, and
//! grouping each run on its own, is quicker.

use crate::node::runs::{Batches, Dealer, Run, pool_bytes};
use crate::{Resources, rows};
use arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::physical_expr::PhysicalExpr;
use futures::{StreamExt, TryStreamExt, stream};
use std::sync::Arc;

/// Not a round of any join, whose runs may be what the rows come in.
const ROUND: u64 = 1 << 16;

/// Whether most rows are of a group that another is of too. If so, the groups may well fit however many rows follow.
fn mostly_repeat(dealer: &mut Dealer, batches: &[RecordBatch]) -> Result<bool> {
    let mut sample = Vec::new();
    for batch in batches {
        sample.extend(dealer.hashes(batch)?.into_iter().filter(|hash| hash >> 60 == 0));
    }
    sample.sort_unstable();
    Ok(2 * sample.chunk_by(|a, b| a == b).count() < sample.len())
}

/// The rows, in parts that share no group.
pub async fn parts(
    mut input: Batches,
    keys: Vec<Arc<dyn PhysicalExpr>>,
    resources: Arc<Resources>,
    context: Arc<TaskContext>,
) -> Result<Vec<Batches>> {
    // Groups take a few times the room of their rows.
    let limit = pool_bytes(&context) / 4 / resources.threads;
    let (memory, mut held) = (MemoryConsumer::new("a GROUP BY").register(context.memory_pool()), Vec::new());
    while memory.size() < limit {
        let Some(batch) = input.try_next().await? else { return Ok(vec![stream::iter(held).map(Ok).boxed()]) };
        memory.grow(rows::weight(&batch));
        held.push(batch);
    }
    drop(memory);
    let mut dealer = Dealer::new(&resources, keys, true, ROUND);
    let has_few_groups = mostly_repeat(&mut dealer, &held)?;
    let all = vec![stream::iter(held).map(Ok).chain(input).boxed()];
    if has_few_groups {
        return Ok(all);
    }
    Ok(dealer.deal(all).await?.iter().filter(|run| run.cost > 0).map(Run::read).collect())
}
