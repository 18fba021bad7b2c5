//! Runs tasks inside a plan node.

use super::{ChangeRules, Collector, Shelf, Spool, blocking, json_batch, json_items, json_schema};
use crate::Resources;
use crate::write::{Target, insert};
use arrow::array::RecordBatch;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use dredge_common::{Error, Result};
use dredge_proto::{Outcome, Output, Task};
use futures::StreamExt;
use std::sync::Arc;

/// A task's number, and what it did.
pub type Report = (usize, Outcome);

/// Reads the output of a task node.
pub fn reports(batch: &RecordBatch) -> Result<Vec<Report>> {
    json_items(batch)
}

/// Runs tasks one after another. If one fails, none leaves a file behind.
pub async fn run(resources: Arc<Resources>, output: Arc<Output>, tasks: Vec<(usize, Task)>) -> Result<RecordBatch> {
    blocking(move || {
        let done = tasks.iter().map(|(number, task)| Ok((*number, crate::run_task(&resources, &output, task)?)));
        let done = done.collect::<Result<Vec<_>>>()?;
        json_batch::<Report>(&done.into_iter().map(|(number, target)| (number, target.finish())).collect::<Vec<_>>())
    })
    .await
}

/// The one batch that a partition gives. An error of its input goes on unchanged: Ballista mends a
/// lost shuffle file by it.
pub fn report(
    batch: impl Future<Output = datafusion::common::Result<RecordBatch>> + Send + 'static,
) -> SendableRecordBatchStream {
    Box::pin(RecordBatchStreamAdapter::new(json_schema(), futures::stream::once(batch)))
}

pub async fn spool(
    resources: Arc<Resources>,
    shelf: Shelf,
    keys: usize,
    mut rows: SendableRecordBatchStream,
) -> datafusion::common::Result<RecordBatch> {
    let (mut spool, mut shelf) = (Spool::new(&resources, keys), shelf.open(&resources)?);
    while let Some(batch) = rows.next().await.transpose()? {
        resources.control.check()?;
        (spool, shelf) = blocking(move || spool.take(&batch, &mut shelf).map(|()| (spool, shelf))).await?;
    }
    Ok(json_batch(&[blocking(move || spool.finish(&mut shelf)).await?])?)
}

pub async fn collect(
    resources: Arc<Resources>,
    shelf: Shelf,
    rules: ChangeRules,
    mut rows: SendableRecordBatchStream,
) -> datafusion::common::Result<RecordBatch> {
    let (mut collector, mut shelf, mut wants_more) = (Collector::new(&resources, rules), shelf.open(&resources)?, true);
    while wants_more && let Some(batch) = rows.next().await.transpose()? {
        resources.control.check()?;
        (wants_more, collector, shelf) =
            blocking(move || collector.take(&batch, &mut shelf).map(|more| (more, collector, shelf))).await?;
    }
    Ok(json_batch(&[blocking(move || collector.finish(&mut shelf)).await?])?)
}

pub async fn write(
    resources: Arc<Resources>,
    output: Arc<Output>,
    number: usize,
    change_feed: bool,
    mut rows: SendableRecordBatchStream,
) -> datafusion::common::Result<RecordBatch> {
    // The end of the rows is a message, so that a query that failed or was dropped cannot pass for a
    // finished one.
    let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
    // The query runs this far ahead, so that it fills the processors that the writer leaves idle.
    let ahead_bytes = resources.buffer_bytes().min(32 << 20);
    let room = Arc::new(tokio::sync::Semaphore::new(ahead_bytes));
    let feed = async move {
        loop {
            let next = rows.next().await.transpose()?;
            let bytes = next.as_ref().map_or(0, crate::rows::weight).clamp(ahead_bytes / 256, ahead_bytes / 2);
            let (is_last, permit) = (next.is_none(), room.clone().acquire_many_owned(bytes as u32).await);
            if sender.send((next, permit)).is_err() || is_last {
                return datafusion::common::Result::<()>::Ok(());
            }
        }
    };
    let written = blocking(move || {
        let target = Target::new(&resources, &output)?;
        let dropped = || Some(Err(Error::internal("the query was dropped")));
        let batches = std::iter::from_fn(|| receiver.blocking_recv().map_or_else(dropped, |(next, _)| next.map(Ok)));
        insert(&target, batches.map(|batch| resources.control.check().and(batch)), change_feed)?;
        Ok(target.finish())
    });
    let (outcome, fed) = futures::join!(written, feed);
    fed.and_then(|()| Ok(json_batch(&[(number, outcome?)])?))
}
