//! Takes a merge's changes as its query gives them, and sets them aside by file.
//!
//! A batch has the columns file, position and clause, then the keys, then the table's. One collector
//! must see all the matches of any target row, to notice a second one.

use super::Store;
use crate::{Resources, rows};
use arrow::array::{Array, AsArray, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::datatypes::{UInt32Type, UInt64Type};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use dredge_common::Result;
use dredge_proto::{Effect, StoredRows};
use roaring::RoaringTreemap;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The columns before the keys.
const HEAD: usize = 3;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ChangeRules {
    pub keys: usize,
    /// By clause. A row with any other number passed none, and only counts as a match.
    pub effects: Vec<Effect>,
    pub refuses_second_match: bool,
}

/// A target row that two source rows match.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Ambiguity {
    pub file: u32,
    pub position: u64,
    pub keys: Vec<String>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Collected {
    /// By clause.
    pub counts: Vec<u64>,
    /// By file.
    pub changes: BTreeMap<u32, Vec<StoredRows>>,
    pub inserts: Vec<StoredRows>,
    /// If there is one, the rest is incomplete.
    pub ambiguity: Option<Ambiguity>,
}

impl Collected {
    pub fn absorb(&mut self, other: Self) {
        self.counts.resize(other.counts.len(), 0);
        self.counts.iter_mut().zip(other.counts).for_each(|(count, more)| *count += more);
        other.changes.into_iter().for_each(|(file, parts)| self.changes.entry(file).or_default().extend(parts));
        self.inserts.extend(other.inserts);
        self.ambiguity = self.ambiguity.take().or(other.ambiguity);
    }
}

pub struct Collector {
    rules: ChangeRules,
    buffer_bytes: usize,
    /// By file, the rows that have been matched.
    seen: Vec<RoaringTreemap>,
    waiting_changes: Vec<RecordBatch>,
    waiting_inserts: Vec<RecordBatch>,
    waiting_bytes: usize,
    collected: Collected,
}

impl Collector {
    pub fn new(resources: &Resources, rules: ChangeRules) -> Self {
        Self {
            buffer_bytes: resources.buffer_bytes() / 2,
            seen: Vec::new(),
            waiting_changes: Vec::new(),
            waiting_inserts: Vec::new(),
            waiting_bytes: 0,
            collected: Collected { counts: vec![0; rules.effects.len()], ..Collected::default() },
            rules,
        }
    }

    fn is_first_match(&mut self, file: usize, position: u64) -> bool {
        if self.seen.len() <= file {
            self.seen.resize_with(file + 1, RoaringTreemap::new);
        }
        self.seen[file].try_push(position).is_ok() || self.seen[file].insert(position)
    }

    /// Returns whether it wants more, which it does not after an ambiguous match.
    pub fn take(&mut self, batch: &RecordBatch, store: &mut dyn Store) -> Result<bool> {
        let (files, positions) =
            (batch.column(0).as_primitive::<UInt32Type>(), batch.column(1).as_primitive::<UInt64Type>());
        let first_value = HEAD + self.rules.keys;
        let (mut changed, mut inserted) = (Vec::new(), Vec::new());
        for (row, &clause) in batch.column(2).as_primitive::<UInt32Type>().values().iter().enumerate() {
            let (file, position) = (files.value(row), positions.value(row));
            let list = if positions.is_null(row) {
                &mut inserted
            } else if self.is_first_match(file as usize, position) {
                &mut changed
            } else if self.rules.refuses_second_match {
                let options = FormatOptions::new().with_null("null");
                let keys = batch.columns()[HEAD..first_value].iter();
                let keys = keys.map(|values| Ok(ArrayFormatter::try_new(values, &options)?.value(row).to_string()));
                self.collected.ambiguity = Some(Ambiguity { file, position, keys: keys.collect::<Result<_>>()? });
                return Ok(false);
            } else {
                continue;
            };
            if let Some(count) = self.collected.counts.get_mut(clause as usize) {
                *count += 1;
                list.push(row as u32);
            }
        }
        let change_columns =
            (0..HEAD).chain(Effect::columns(&self.rules.effects).into_iter().map(|column| first_value + column));
        let parts = [
            (changed, change_columns.collect::<Vec<_>>(), &mut self.waiting_changes),
            (inserted, (first_value..batch.num_columns()).collect(), &mut self.waiting_inserts),
        ];
        for (rows, columns, waiting) in parts.into_iter().filter(|(rows, ..)| !rows.is_empty()) {
            let mut part = batch.project(&columns)?;
            if rows.len() < batch.num_rows() {
                part = take_record_batch(&part, &UInt32Array::from(rows))?;
            }
            self.waiting_bytes += rows::weight(&part);
            waiting.push(rows::detached(&part)?);
        }
        if self.waiting_bytes > self.buffer_bytes {
            self.flush(store)?;
        }
        Ok(true)
    }

    fn flush(&mut self, store: &mut dyn Store) -> Result<()> {
        let mut by_file: BTreeMap<u32, Vec<RecordBatch>> = BTreeMap::new();
        if let Some(first) = self.waiting_changes.first() {
            let mut batch = concat_batches(&first.schema(), &self.waiting_changes)?;
            let files = batch.remove_column(0);
            let mut rows: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
            files
                .as_primitive::<UInt32Type>()
                .values()
                .iter()
                .zip(0..)
                .for_each(|(file, row)| rows.entry(*file).or_default().push(row));
            for (file, rows) in rows {
                by_file.insert(file, vec![take_record_batch(&batch, &UInt32Array::from(rows))?]);
            }
        }
        let (files, mut parts): (Vec<u32>, Vec<Vec<RecordBatch>>) = by_file.into_iter().unzip();
        parts.extend(Some(std::mem::take(&mut self.waiting_inserts)).filter(|inserts| !inserts.is_empty()));
        (self.waiting_changes, self.waiting_bytes) = (Vec::new(), 0);
        let mut stored = store.store(&parts)?.into_iter();
        for (file, part) in files.into_iter().zip(stored.by_ref()) {
            self.collected.changes.entry(file).or_default().push(part);
        }
        self.collected.inserts.extend(stored);
        Ok(())
    }

    pub fn finish(mut self, store: &mut dyn Store) -> Result<Collected> {
        if self.collected.ambiguity.is_none() {
            self.flush(store)?;
        }
        Ok(self.collected)
    }
}
