//! What the tasks of one process share.

use dredge_common::control::Control;
use dredge_common::storage::Stores;
use dredge_common::{Error, Result};
use rayon::prelude::*;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

#[derive(Clone)]
pub struct Resources {
    pub stores: Arc<Stores>,
    pub control: Arc<Control>,
    /// In bytes.
    pub memory: u64,
    pub threads: usize,
    pub spill_dir: PathBuf,
}

impl Resources {
    /// What one task may hold in each of its buffers.
    pub fn buffer_bytes(&self) -> usize {
        (self.memory / 8 / self.threads as u64).clamp(1 << 20, 256 << 20) as usize
    }

    pub fn spill_failure(&self, cause: std::io::Error) -> Error {
        Error::spill(self.spill_dir.display(), cause)
    }
}

impl std::fmt::Debug for Resources {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Resources").field("memory", &self.memory).field("threads", &self.threads).finish()
    }
}

/// Maps over work on rayon, keeping the order. The heaviest items start first, so that none is left to
/// run alone at the end.
pub fn heaviest_first<T: Send, U: Send>(
    items: impl IntoIterator<Item = T>,
    weight: impl Fn(&T) -> u64,
    work: impl Fn(T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let mut items: Vec<(usize, T)> = items.into_iter().enumerate().collect();
    items.sort_by_cached_key(|(_, item)| std::cmp::Reverse(weight(item)));
    let results = items.into_iter().par_bridge().map(|(index, item)| Ok((index, work(item)?)));
    let mut results: Vec<(usize, U)> = results.collect::<Result<_>>()?;
    results.sort_by_key(|(index, _)| *index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}

/// Hands each item to `take`, while another thread fetches the next.
pub fn one_ahead<T: Send>(
    items: impl Iterator<Item = Result<T>> + Send,
    mut take: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    let (sender, receiver) = std::sync::mpsc::sync_channel(0);
    std::thread::scope(|scope| {
        scope.spawn(move || items.into_iter().try_for_each(|item| sender.send(item).ok()));
        receiver.into_iter().try_for_each(|item| take(item?))
    })
}

/// Maps over work that waits for storage, on up to `threads` threads of its own, keeping the order.
/// It starts no further item once one has failed.
pub fn side_by_side<T: Send, U: Send>(
    items: impl IntoIterator<Item = T>,
    threads: usize,
    work: impl Fn(T) -> Result<U> + Sync,
) -> Result<Vec<U>> {
    let items: Vec<T> = items.into_iter().collect();
    let threads = threads.min(items.len());
    if threads <= 1 {
        return items.into_iter().map(work).collect();
    }
    let queue = Mutex::new(items.into_iter().enumerate());
    let queue = || queue.lock().unwrap_or_else(PoisonError::into_inner);
    let next = || queue().next();
    let drain = || {
        let results = std::iter::from_fn(next)
            .map(|(index, item)| (index, work(item).inspect_err(|_| queue().by_ref().for_each(drop))));
        results.collect::<Vec<_>>()
    };
    let mut results: Vec<_> = std::thread::scope(|scope| {
        let running: Vec<_> = (0..threads).map(|_| scope.spawn(drain)).collect();
        running
            .into_iter()
            .flat_map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
