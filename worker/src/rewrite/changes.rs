//! The changes to some row groups of one file, in row order.

use crate::read::{Group, Table};
use crate::write::check_not_null;
use arrow::array::{Array, ArrayRef, AsArray, MutableArrayData, RecordBatch, UInt32Array, make_array, new_null_array};
use arrow::compute::{concat_batches, sort_to_indices, take, take_record_batch};
use arrow::datatypes::{UInt32Type, UInt64Type};
use dredge_common::schema::{Matching, Role, conform};
use dredge_common::{Error, Result, partition};
use dredge_proto::{Effect, TouchedFile};
use std::ops::Range;

pub struct Changes {
    /// Ascending. A change's index here is its index everywhere below.
    pub positions: Vec<u64>,
    effect_of: Vec<u32>,
    effects: Vec<Effect>,
    /// By column of the table; meaningful where the change's effect sets the column.
    values: Vec<Option<ArrayRef>>,
    /// The row's new values belong to another partition.
    moved: Vec<bool>,
}

pub fn rows_at(array: &ArrayRef, rows: &[usize]) -> Result<ArrayRef> {
    Ok(take(array, &rows.iter().map(|row| *row as u32).collect::<UInt32Array>(), None)?)
}

impl Changes {
    pub fn new(table: &Table, touched: &TouchedFile, effects: &[Effect], batches: Vec<RecordBatch>) -> Result<Self> {
        let schema = batches.first().ok_or_else(|| Error::internal("a touched file has no changes"))?.schema();
        let mut batch = concat_batches(&schema, &batches)?;
        drop(batches);
        if !batch.column(0).as_primitive::<UInt64Type>().values().is_sorted() {
            batch = take_record_batch(&batch, &sort_to_indices(batch.column(0), None, None)?)?;
        }
        let columns = &table.shape.columns;
        let mut changes = Self {
            positions: batch.column(0).as_primitive::<UInt64Type>().values().to_vec(),
            effect_of: batch.column(1).as_primitive::<UInt32Type>().values().to_vec(),
            effects: effects.to_vec(),
            values: vec![None; columns.len()],
            moved: vec![false; batch.num_rows()],
        };
        for (column, values) in Effect::columns(effects).into_iter().zip(&batch.columns()[2..]) {
            let values = conform(values, columns[column].physical.data_type(), Matching::Position)?;
            let set = changes.setting(column, 0..batch.num_rows());
            if !columns[column].field.nullable || columns[column].field.kind.is_nested() {
                check_not_null(&columns[column], &rows_at(&values, &set)?)?;
            }
            if columns[column].role == Role::Partition {
                let here = partition::array([&touched.file.partition_values], &columns[column])?;
                let differs = arrow::array::make_comparator(&values, &here, Default::default())?;
                set.iter().for_each(|&change| changes.moved[change] |= differs(change, 0).is_ne());
            }
            changes.values[column] = Some(values);
        }
        // An updated row takes the version of the commit that updates it, which null stands for.
        if let Some(column) = columns.iter().position(|column| column.role == Role::RowCommitVersion) {
            changes.values[column] = Some(new_null_array(columns[column].physical.data_type(), batch.num_rows()));
            for effect in &mut changes.effects {
                if let Effect::Update(columns) = effect {
                    columns.push(column);
                }
            }
        }
        Ok(changes)
    }

    /// The changes to the rows at some positions.
    pub fn within(&self, positions: &Range<u64>) -> Range<usize> {
        let before = |end: u64| self.positions.partition_point(|position| *position < end);
        before(positions.start)..before(positions.end)
    }

    pub fn is_delete(&self, change: usize) -> bool {
        self.effects[self.effect_of[change] as usize] == Effect::Delete
    }

    pub fn is_move(&self, change: usize) -> bool {
        self.moved[change]
    }

    /// Whether the row leaves its file.
    pub fn is_gone(&self, change: usize) -> bool {
        self.is_delete(change) || self.moved[change]
    }

    /// Those of some changes that set a column.
    pub fn setting(&self, column: usize, among: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let sets: Vec<bool> = self.effects.iter().map(|effect| effect.sets(column)).collect();
        among.into_iter().filter(|change| sets[self.effect_of[*change] as usize]).collect()
    }

    /// The stored values of the rows that some changes touch.
    pub fn old_values(&self, group: &Group, column: usize, changes: &[usize]) -> Result<ArrayRef> {
        let start = group.file.positions(group.index).start;
        group.gather(
            column,
            &changes.iter().map(|change| (self.positions[*change] - start) as usize).collect::<Vec<_>>(),
        )
    }

    /// The values of the same rows afterwards. `old` is asked for only if some row keeps its value.
    pub fn new_values(
        &self,
        column: usize,
        changes: &[usize],
        old: impl FnOnce() -> Result<ArrayRef>,
    ) -> Result<ArrayRef> {
        let set = self.setting(column, changes.iter().copied());
        match &self.values[column] {
            Some(values) if set.len() == changes.len() => rows_at(values, changes),
            Some(_) => {
                let edits = changes.iter().enumerate().filter(|(_, change)| set.binary_search(change).is_ok());
                self.edited(column, &old()?, edits.map(|(row, change)| (row, Some(*change))))
            }
            None => old(),
        }
    }

    /// Whether these changes leave every value of a column bit for bit as it is.
    pub fn keeps(&self, group: &Group, column: usize, changes: Range<usize>) -> Result<bool> {
        let (Some(values), set) = (&self.values[column], self.setting(column, changes)) else { return Ok(true) };
        // A column that changes mostly shows it at once, and then need not be decoded twice.
        let (first, rest) = set.split_at(set.len().min(4));
        for changes in [first, rest].into_iter().filter(|changes| !changes.is_empty()) {
            if self.old_values(group, column, changes)?.to_data() != rows_at(values, changes)?.to_data() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// `old` with some rows, ascending, replaced by a change's value or, for `None`, left out.
    pub fn edited(
        &self,
        column: usize,
        old: &ArrayRef,
        edits: impl Iterator<Item = (usize, Option<usize>)>,
    ) -> Result<ArrayRef> {
        let mut edits = edits.peekable();
        if edits.peek().is_none() {
            return Ok(old.clone());
        }
        let sources = [old.to_data(), self.values[column].as_ref().unwrap_or(old).to_data()];
        let mut result = MutableArrayData::new(sources.iter().collect(), true, old.len());
        let mut next = 0;
        for (row, change) in edits {
            result.try_extend(0, next, row)?;
            if let Some(change) = change {
                result.try_extend(1, change, change + 1)?;
            }
            next = row + 1;
        }
        result.try_extend(0, next, old.len())?;
        Ok(make_array(result.freeze()))
    }
}
