//! Spares the probe side of a spilled join the disk, for as long as its keys come in order, as the ids of
//! facts that were appended do. The other side's run for the current range of keys is loaded as they reach it.

use super::spill::Joiner;
use crate::node::runs::{Batches, Dealer, Run, cost};
use arrow::array::RecordBatch;
use datafusion::common::Result;
use futures::{StreamExt, TryStreamExt, stream};
use std::collections::VecDeque;
use std::sync::Arc;
use tokio::sync::Mutex;

struct Probe {
    input: stream::Fuse<Batches>,
    dealer: Dealer,
    /// Of the latest batch, by run.
    pieces: VecDeque<(usize, RecordBatch)>,
    /// What may still be loaded. Each row that is spared the disk adds to it.
    credit: usize,
}

impl Probe {
    /// The run of the next rows. `None` at the end, or if they are in no order.
    async fn next_run(&mut self) -> Result<Option<usize>> {
        while self.pieces.is_empty()
            && let Some(batch) = self.input.try_next().await?
        {
            self.pieces = self.dealer.split(&batch)?.into();
        }
        Ok(self.pieces.front().filter(|_| self.pieces.len() <= 2).map(|(run, _)| *run))
    }
}

/// The next rows, for as long as they are of this run.
fn stretch(probe: Arc<Mutex<Probe>>, run: usize) -> Batches {
    let next = move |shared: Arc<Mutex<Probe>>| async move {
        let mut probe = shared.lock().await;
        let is_ours = probe.next_run().await? == Some(run);
        let piece = probe.pieces.pop_front_if(|_| is_ours).map(|(_, piece)| piece);
        probe.credit += piece.as_ref().map_or(0, cost);
        Ok(piece.map(|piece| (piece, shared.clone())))
    };
    stream::try_unfold(probe, next).fuse().boxed()
}

/// `built` are the runs of `side`, whose rows must not be given on their own account: a run may be joined many times.
pub fn join(joiner: Joiner, side: usize, built: Arc<Vec<Run>>, dealer: Dealer, input: Batches) -> Batches {
    let credit = 4 * built.iter().map(|run| run.cost).max().unwrap_or(0);
    let probe = Arc::new(Mutex::new(Probe { input: input.fuse(), dealer, pieces: VecDeque::new(), credit }));
    let step = move |shared: Option<Arc<Mutex<Probe>>>| {
        let (joiner, built) = (joiner.clone(), built.clone());
        async move {
            let Some(shared) = shared else { return Result::<_>::Ok(None) };
            let mut probe = shared.lock().await;
            if let Some(run) = probe.next_run().await?.filter(|run| built[*run].cost <= probe.credit) {
                probe.credit -= built[run].cost;
                let rows = joiner.run(side, built[run].read(), stretch(shared.clone(), run), 1);
                // A join does not read rows that can give nothing.
                let unread = stretch(shared.clone(), run).try_filter(|_| std::future::ready(false));
                return Ok(Some((rows.chain(unread).boxed(), Some(shared.clone()))));
            }
            if probe.pieces.is_empty() {
                return Ok(None);
            }
            joiner.note("spilled both sides to disk");
            let input = std::mem::replace(&mut probe.input, stream::empty().boxed().fuse());
            let rest = stream::iter(std::mem::take(&mut probe.pieces)).map(|(_, piece)| Ok(piece)).chain(input);
            let probed = probe.dealer.clone().deal(vec![rest.boxed()]).await?;
            let pairs: Vec<_> = built.iter().cloned().zip(probed).filter(|(_, probed)| probed.cost > 0).collect();
            let pairs = stream::iter(pairs).map(move |pair| joiner.clone().pair(super::spill::by_side(side, pair), 1));
            Ok(Some((pairs.flatten().boxed(), None)))
        }
    };
    stream::try_unfold(Some(probe), step).try_flatten().boxed()
}
