//! The first step of a GROUP BY, which only has to make the rows fewer. When its table fills the memory, and the
//! rows of a group come together anyway, a table that stays in the cache does as well in far less time.

use crate::node::runs::Batches;
use futures::{StreamExt, stream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Poll, ready};

const SHORT_ROUND: usize = 1 << 17;

#[derive(Clone, Copy)]
enum Round {
    /// Until the table has had to be emptied.
    First,
    /// For as long as a group has at least so many rows in each.
    Short(f64),
    Rest,
}

struct State {
    input: Option<Batches>,
    round: Option<Round>,
    taken: usize,
    given: usize,
}

/// The input, in parts that are each grouped on their own. One must be finished before the next is asked for.
#[derive(Clone)]
pub struct Rounds(Arc<Mutex<State>>);

impl Rounds {
    pub fn new(input: Batches) -> Self {
        Self(Arc::new(Mutex::new(State { input: Some(input), round: None, taken: 0, given: 0 })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The current round has given this many more groups.
    pub fn gave(&self, groups: usize) {
        self.state().given += groups;
    }
}

impl Iterator for Rounds {
    type Item = Batches;

    fn next(&mut self) -> Option<Batches> {
        let (mut state, rounds) = (self.state(), self.clone());
        state.input.as_ref()?;
        let rows_each = std::mem::take(&mut state.taken) as f64 / std::mem::take(&mut state.given).max(1) as f64;
        let round = match state.round {
            None => Round::First,
            Some(Round::First) if rows_each >= 2.0 => Round::Short(0.75 * rows_each),
            Some(Round::Short(least)) if rows_each >= least => Round::Short(least),
            Some(_) => Round::Rest,
        };
        state.round = Some(round);
        let part = stream::poll_fn(move |context| {
            let state = &mut *rounds.state();
            let is_over = match round {
                Round::First => state.given > 0,
                Round::Short(_) => state.taken >= SHORT_ROUND,
                Round::Rest => false,
            };
            let Some(input) = state.input.as_mut().filter(|_| !is_over) else { return Poll::Ready(None) };
            let next = ready!(input.poll_next_unpin(context));
            match &next {
                Some(Ok(batch)) => state.taken += batch.num_rows(),
                _ => state.input = None,
            }
            Poll::Ready(next)
        });
        Some(part.boxed())
    }
}
