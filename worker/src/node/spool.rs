//! Stores a MERGE's source as it comes, and sums up its keys, by which the target is pruned.

use super::Store;
use crate::{Resources, rows};
use arrow::array::{Array, RecordBatch};
use dredge_common::{Result, value};
use dredge_proto::{Filter, StoredRows, Value};
use serde::{Deserialize, Serialize};
use std::cmp::Ordering;

/// How many new values wait before they are merged into the ranges.
const LOOSE_VALUES: usize = 1 << 16;

/// A few thousand ranges that hold all the values of a key.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct KeyRanges {
    /// Sorted and disjoint.
    pub ranges: Vec<(Value, Value)>,
    pub has_nulls: bool,
    /// Some value is of a kind that statistics say nothing about.
    pub is_unknown: bool,
}

impl KeyRanges {
    fn holds(&self, value: &Value) -> bool {
        self.ranges.get(self.ranges.partition_point(|(_, high)| high < value)).is_some_and(|(low, _)| low <= value)
    }

    fn widen(&mut self, more: Vec<(Value, Value)>) {
        let mut all = std::mem::take(&mut self.ranges);
        all.extend(more);
        all.sort_by(|a, b| a.0.partial_cmp(&b.0).unwrap_or(Ordering::Equal));
        let mut disjoint: Vec<(Value, Value)> = Vec::new();
        for (low, high) in all {
            match disjoint.last_mut() {
                Some((_, end)) if high <= *end => {}
                Some((_, end)) if low <= *end => *end = high,
                _ => disjoint.push((low, high)),
            }
        }
        // The ranges are thinned by their starts, and each then ends where its last member does.
        let starts = Filter::ranges_around(disjoint.iter().map(|(low, _)| low.clone()).collect());
        let end = |last: &Value| disjoint[disjoint.partition_point(|(low, _)| low < last)].1.clone();
        self.ranges = starts.into_iter().map(|(first, last)| (first, end(&last))).collect();
    }
}

/// What a [`Spool`] stored.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Spooled {
    pub parts: Vec<StoredRows>,
    pub rows: u64,
    pub keys: Vec<KeyRanges>,
}

impl Spooled {
    pub fn bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.bytes.end - part.bytes.start).sum()
    }

    pub fn absorb(&mut self, other: Self) {
        self.parts.extend(other.parts);
        self.rows += other.rows;
        self.keys.resize_with(other.keys.len(), KeyRanges::default);
        for (key, more) in self.keys.iter_mut().zip(other.keys) {
            key.widen(more.ranges);
            key.has_nulls |= more.has_nulls;
            key.is_unknown |= more.is_unknown;
        }
    }
}

/// Takes batches whose last columns are the keys. Those are not stored.
pub struct Spool {
    part_bytes: usize,
    waiting: Vec<RecordBatch>,
    waiting_bytes: usize,
    /// By key, values that its ranges do not hold yet.
    loose: Vec<Vec<Value>>,
    spooled: Spooled,
}

impl Spool {
    pub fn new(resources: &Resources, keys: usize) -> Self {
        Self {
            part_bytes: (resources.buffer_bytes() / 2).min(16 << 20),
            waiting: Vec::new(),
            waiting_bytes: 0,
            loose: vec![Vec::new(); keys],
            spooled: Spooled { keys: vec![KeyRanges::default(); keys], ..Spooled::default() },
        }
    }

    pub fn take(&mut self, batch: &RecordBatch, store: &mut dyn Store) -> Result<()> {
        let width = batch.num_columns() - self.loose.len();
        for ((key, loose), values) in self.spooled.keys.iter_mut().zip(&mut self.loose).zip(&batch.columns()[width..]) {
            key.has_nulls |= values.logical_null_count() > 0;
            for row in (0..values.len()).filter(|row| values.is_valid(*row)) {
                // Reports are JSON, which has no infinity.
                match value::at(values, row).filter(|value| !matches!(value, Value::Float(x) if x.is_infinite())) {
                    Some(value) if key.holds(&value) => {}
                    Some(value) => loose.push(value),
                    None => key.is_unknown = true,
                }
            }
            if loose.len() >= LOOSE_VALUES {
                key.widen(Filter::ranges_around(std::mem::take(loose)));
            }
        }
        let batch = batch.project(&Vec::from_iter(0..width))?;
        self.spooled.rows += batch.num_rows() as u64;
        self.waiting_bytes += rows::weight(&batch);
        self.waiting.push(rows::detached(&batch)?);
        if self.waiting_bytes >= self.part_bytes { self.flush(store) } else { Ok(()) }
    }

    fn flush(&mut self, store: &mut dyn Store) -> Result<()> {
        if !self.waiting.is_empty() {
            self.spooled.parts.extend(store.store(&[std::mem::take(&mut self.waiting)])?);
        }
        self.waiting_bytes = 0;
        Ok(())
    }

    pub fn finish(mut self, store: &mut dyn Store) -> Result<Spooled> {
        self.flush(store)?;
        self.spooled.keys.iter_mut().zip(self.loose).for_each(|(key, loose)| key.widen(Filter::ranges_around(loose)));
        Ok(self.spooled)
    }
}
