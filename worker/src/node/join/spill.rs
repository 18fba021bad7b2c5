//! A hash join in bounded memory. If the side to be hashed does not fit, both sides are dealt into
//! runs on disk, and each pair of runs is joined in the same way. The rows of a single key cannot be
//! dealt out, so they are hashed a part at a time.

use super::{JoinOptions, LEFT, RIGHT, follow, keys, may_copy, title};
use crate::node::Plan;
use crate::node::runs::{Batches, Dealer, Run, cost, fed, pool_bytes};
use crate::rows;
use arrow::array::RecordBatch;
use datafusion::common::{NullEquality, Result};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};
use datafusion::physical_plan::joins::{HashJoinExec, PartitionMode};
use dredge_common::{Error, fail};
use futures::stream::{self, Peekable};
use futures::{StreamExt, TryFutureExt, TryStreamExt};
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};

/// A join whose inputs have been seen to.
pub enum Prepared {
    InMemory {
        plan: Plan,
        _memory: MemoryReservation,
    },
    /// Whichever partition is free takes the next pair. `round` counts how often they were dealt.
    Spilled {
        pairs: Mutex<Vec<[Run; 2]>>,
        round: u64,
    },
    /// Only `side` is on disk. Each partition takes its own probe.
    ByRange {
        side: usize,
        built: Arc<Vec<Run>>,
        dealer: Dealer,
        probes: Mutex<Vec<Option<Batches>>>,
    },
}

/// `built` is a run of `side`.
pub fn by_side(side: usize, (built, probed): (Run, Run)) -> [Run; 2] {
    if side == LEFT { [built, probed] } else { [probed, built] }
}

struct Held {
    batches: Vec<RecordBatch>,
    memory: MemoryReservation,
    is_whole: bool,
}

#[derive(Clone)]
pub struct Joiner {
    pub join: Arc<HashJoinExec>,
    pub options: JoinOptions,
    pub context: Arc<TaskContext>,
}

impl Joiner {
    pub fn note(&self, text: &str) {
        self.options.notes.add(format!("{}: {text}", title(&self.join)));
    }

    /// Joins one partition. `build` holds the rows of `side`.
    pub fn run(self, side: usize, build: Batches, probe: Batches, round: u64) -> Batches {
        let prepared = async move {
            let prepared = self.prepare(side, build, vec![probe], round).await?;
            Ok(self.rows(prepared, 0))
        };
        prepared.try_flatten_stream().boxed()
    }

    pub async fn prepare(
        &self,
        side: usize,
        build: Batches,
        probes: Vec<Batches>,
        round: u64,
    ) -> Result<Arc<Prepared>> {
        let mut build = build.peekable();
        let held = self.hold(&mut build).await?;
        if held.is_whole {
            return self.in_memory(side, held, probes);
        }
        let nulls_match = self.join.null_equality == NullEquality::NullEqualsNull;
        let mut dealer = Dealer::new(&self.options.resources, keys(&self.join, side), nulls_match, round);
        if round == 0 {
            dealer.prefer_ranges(&held.batches)?;
        }
        let other = dealer.for_keys(keys(&self.join, 1 - side));
        drop(held.memory);
        let built = dealer.deal(vec![stream::iter(held.batches).map(Ok).chain(build).boxed()]).await?;
        if other.is_by_range() && may_copy(self.join.join_type, side) {
            self.note("spilled the hashed side by ranges of its key");
            let probes = Mutex::new(probes.into_iter().map(Some).collect());
            return Ok(Arc::new(Prepared::ByRange { side, built: Arc::new(built), dealer: other, probes }));
        }
        self.note("spilled both sides to disk");
        let probed = other.deal(probes).await?;
        let pairs = built.into_iter().zip(probed).filter(|(built, probed)| built.cost + probed.cost > 0);
        let pairs = pairs.map(|pair| by_side(side, pair));
        Ok(Arc::new(Prepared::Spilled { pairs: Mutex::new(pairs.collect()), round: round + 1 }))
    }

    pub fn rows(self, prepared: Arc<Prepared>, partition: usize) -> Batches {
        if let Prepared::InMemory { plan, .. } = &*prepared {
            // Its memory is reserved already, so the hash join gets a pool without a limit.
            let context = TaskContext::default().with_session_config(self.context.session_config().clone());
            let batches = std::future::ready(plan.execute(partition, Arc::new(context))).try_flatten_stream();
            // The stream owns the reservation.
            return batches.inspect(move |_| _ = &prepared).boxed();
        }
        if let Prepared::ByRange { side, built, dealer, probes } = &*prepared {
            return match probes.lock().unwrap_or_else(PoisonError::into_inner)[partition].take() {
                Some(probe) => follow::join(self, *side, built.clone(), dealer.clone(), probe),
                None => stream::iter([Err(Error::internal("a join ran twice").into())]).boxed(),
            };
        }
        let next = move || match &*prepared {
            Prepared::Spilled { pairs, round } => {
                let pair = pairs.lock().unwrap_or_else(PoisonError::into_inner).pop()?;
                Some(self.clone().pair(pair, *round))
            }
            _ => None,
        };
        stream::iter(std::iter::from_fn(next)).flatten().boxed()
    }

    /// What a join may hold however full the pool is, so that it always gets on.
    fn assured_bytes(&self) -> usize {
        pool_bytes(&self.context) / 8 / self.options.resources.threads
    }

    /// Takes as many batches as fit, and at least one. Part of the pool is left for the sorts and
    /// aggregates around the join.
    async fn hold(&self, rows: &mut Peekable<Batches>) -> Result<Held> {
        let (pool, limit) = (self.context.memory_pool(), pool_bytes(&self.context));
        let (memory, mut batches) = (MemoryConsumer::new("a join").register(pool), Vec::new());
        while let Some(mut batch) = rows.try_next().await? {
            if batch.get_array_memory_size() > 4 * rows::weight(&batch) {
                batch = rows::detached(&batch)?;
            }
            memory.grow(cost(&batch));
            batches.push(batch);
            if memory.size() > self.assured_bytes() && (memory.size() > limit / 2 || pool.reserved() > limit / 4 * 3) {
                break;
            }
        }
        Ok(Held { batches, memory, is_whole: Pin::new(rows).peek().await.is_none() })
    }

    fn in_memory(&self, side: usize, held: Held, probes: Vec<Batches>) -> Result<Arc<Prepared>> {
        let fed = |side: usize, streams| fed([self.join.left(), self.join.right()][side].schema(), streams);
        let mut sides = vec![fed(side, vec![stream::iter(held.batches).map(Ok).boxed()])?, fed(1 - side, probes)?];
        sides.swap(LEFT, side);
        let join = self.join.builder().reset_state().with_partition_mode(PartitionMode::CollectLeft);
        let join = join.with_new_children(sides)?.build()?;
        let plan = if side == LEFT { Arc::new(join) } else { join.swap_inputs(PartitionMode::CollectLeft)? };
        Ok(Arc::new(Prepared::InMemory { plan, _memory: held.memory }))
    }

    pub fn pair(self, runs: [Run; 2], round: u64) -> Batches {
        let smaller = if runs[RIGHT].cost < runs[LEFT].cost { RIGHT } else { LEFT };
        if runs[smaller].has_several_keys || runs[smaller].cost <= self.assured_bytes() / 2 {
            return self.run(smaller, runs[smaller].read(), runs[1 - smaller].read(), round);
        }
        // Each part of one side meets all of the other, which is read again every time.
        let kind = self.join.join_type;
        let side = if may_copy(kind, smaller) && !may_copy(kind, 1 - smaller) { 1 - smaller } else { smaller };
        let rest = Some(runs[side].read().peekable());
        let part = move |rest: Option<Peekable<Batches>>| {
            let (joiner, other) = (self.clone(), runs[1 - side].clone());
            async move {
                let Some(mut rest) = rest else { return Result::<_>::Ok(None) };
                let held = joiner.hold(&mut rest).await?;
                if !held.is_whole && !may_copy(kind, 1 - side) {
                    let join = title(&joiner.join);
                    fail!(
                        Storage,
                        "a full outer {join} has more rows of one key than fit on either side; raise --memory"
                    );
                }
                let rest = (!held.is_whole).then_some(rest);
                let prepared = joiner.in_memory(side, held, vec![other.read()])?;
                Ok(Some((joiner.rows(prepared, 0), rest)))
            }
        };
        stream::try_unfold(rest, part).try_flatten().boxed()
    }
}
