//! Takes the changes as the query gives them, and turns them into tasks.

use super::clauses::{Clauses, NO_CLAUSE};
use super::prune::Key;
use crate::job::Stash;
use crate::sql::When;
use arrow::array::{Array, AsArray, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::datatypes::{UInt32Type, UInt64Type};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use dredge_common::{Error, Kind, Result};
use dredge_proto::{Add, Effect, Plan, StoredRows, Task, TouchedFile};
use dredge_worker::{Resources, rows};
use roaring::RoaringTreemap;
use std::collections::BTreeMap;
use std::sync::Arc;

/// The columns before the keys: file, position and clause.
const HEAD: usize = 3;
/// With deletion vectors a file is little work, and sharing a task lets files share their outputs.
const MASKED_FILES_PER_TASK: usize = 64;
/// An insert task takes rows that weigh this many target file sizes in memory.
const INSERT_TASK_SIZE: u64 = 8;

pub struct Collector<'a> {
    stash: &'a mut Stash,
    resources: &'a Resources,
    clauses: &'a Clauses<'a>,
    files: &'a [Arc<Add>],
    keys: &'a [Key],
    effects: Vec<Effect>,
    /// By file, the rows that have been matched.
    seen: Vec<RoaringTreemap>,
    /// By clause.
    counts: Vec<u64>,
    waiting_changes: Vec<RecordBatch>,
    waiting_inserts: Vec<RecordBatch>,
    waiting_bytes: usize,
    changes: BTreeMap<u32, Vec<StoredRows>>,
    inserts: Vec<StoredRows>,
}

impl<'a> Collector<'a> {
    pub fn new(
        stash: &'a mut Stash,
        resources: &'a Resources,
        clauses: &'a Clauses<'a>,
        files: &'a [Arc<Add>],
        keys: &'a [Key],
    ) -> Self {
        Self {
            effects: clauses.effects(),
            seen: vec![RoaringTreemap::new(); files.len()],
            counts: vec![0; clauses.clauses.len()],
            waiting_changes: Vec::new(),
            waiting_inserts: Vec::new(),
            waiting_bytes: 0,
            changes: BTreeMap::new(),
            inserts: Vec::new(),
            stash,
            resources,
            clauses,
            files,
            keys,
        }
    }

    fn ambiguity(&self, batch: &RecordBatch, row: usize, file: &Add, position: u64) -> Result<Error> {
        let shown = |(key, values): (&Key, _)| {
            Ok(format!(
                "{} = {}",
                key.name,
                ArrayFormatter::try_new(values, &FormatOptions::new().with_null("null"))?.value(row)
            ))
        };
        let keys = self
            .keys
            .iter()
            .zip(batch.columns()[HEAD..].iter().map(Arc::as_ref))
            .map(shown)
            .collect::<Result<Vec<_>>>()?;
        let which = if keys.is_empty() { format!("row {position} of {}", file.path) } else { keys.join(", ") };
        Ok(Error::new(
            Kind::Data,
            format!("multiple source rows match one target row ({which}); keep one source row for each key"),
        ))
    }

    pub fn take(&mut self, batch: &RecordBatch) -> Result<()> {
        let (files, positions) =
            (batch.column(0).as_primitive::<UInt32Type>(), batch.column(1).as_primitive::<UInt64Type>());
        let (mut changed, mut inserted) = (Vec::new(), Vec::new());
        for (row, &clause) in batch.column(2).as_primitive::<UInt32Type>().values().iter().enumerate() {
            let (file, position) = (files.value(row) as usize, positions.value(row));
            let list = if positions.is_null(row) {
                &mut inserted
            } else if self.seen[file].try_push(position).is_ok() || self.seen[file].insert(position) {
                &mut changed
            } else if self.clauses.refuses_second_match() {
                return Err(self.ambiguity(batch, row, &self.files[file], position)?);
            } else {
                continue;
            };
            if clause != NO_CLAUSE {
                self.counts[clause as usize] += 1;
                list.push(row as u32);
            }
        }
        let first_value = HEAD + self.keys.len();
        let change_columns =
            (0..HEAD).chain(Effect::columns(&self.effects).into_iter().map(|column| first_value + column));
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
        if self.waiting_bytes > self.resources.buffer_bytes() / 2 { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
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
        let mut stored = self.stash.store(&parts)?.into_iter();
        for (file, part) in files.into_iter().zip(stored.by_ref()) {
            self.changes.entry(file).or_default().push(part);
        }
        self.inserts.extend(stored);
        Ok(())
    }

    pub fn finish(mut self, plan: &mut Plan) -> Result<()> {
        self.flush()?;
        let counts = &mut plan.counts;
        for ((clause, effect), count) in self.clauses.clauses.iter().zip(&self.effects).zip(self.counts) {
            let (total, unmatched) = match effect {
                _ if clause.when == When::NotMatched => (&mut counts.inserted, &mut 0),
                Effect::Delete => (&mut counts.deleted, &mut counts.deleted_unmatched),
                Effect::Update(_) => (&mut counts.updated, &mut counts.updated_unmatched),
            };
            *total += count;
            *unmatched += if clause.when == When::NotMatchedBySource { count } else { 0 };
        }
        let touched: Vec<TouchedFile> = self
            .changes
            .into_iter()
            .map(|(file, changes)| TouchedFile { file: self.files[file as usize].clone(), changes })
            .collect();
        let per_task = if plan.output.deletion_vectors {
            touched.len().div_ceil(self.resources.threads).clamp(1, MASKED_FILES_PER_TASK)
        } else {
            1
        };
        plan.tasks.extend(
            touched
                .chunks(per_task)
                .map(|files| Task::Rewrite { files: files.to_vec(), effects: self.effects.clone() }),
        );
        let (change_feed, limit) =
            (plan.output.change_feed && !touched.is_empty(), plan.output.target_size.saturating_mul(INSERT_TASK_SIZE));
        let mut bytes = 0;
        let groups = self.inserts.split_inclusive(|part| {
            bytes = if bytes >= limit { 0 } else { bytes } + (part.bytes.end - part.bytes.start);
            bytes >= limit
        });
        plan.tasks.extend(groups.map(|rows| Task::Insert { rows: rows.to_vec(), change_feed }));
        Ok(())
    }
}
