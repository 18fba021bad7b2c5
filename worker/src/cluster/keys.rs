//! Turns key values of any orderable type into numbers in the same order. Null comes first.

use super::Source;
use super::tiles::{Sample, Tiling};
use crate::read::{Group, Rows};
use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::*;
use arrow::row::{OwnedRow, RowConverter, SortField};
use dredge_common::schema::Shape;
use dredge_common::{Error, Result};
use dredge_proto::ColumnPath;
use foldhash::HashSet;
use rand::{Rng, SeedableRng};
use rayon::prelude::*;

struct Key {
    column: usize,
    /// The struct fields that lead from the column to the key.
    below: Vec<String>,
    /// For types that do not fit a number: some values in order, with their ranks. Those are even, and
    /// any other value ranks one above the step below it.
    ladder: Option<(RowConverter, Vec<(OwnedRow, u64)>)>,
}

pub struct Keys(Vec<Key>);

fn direct(array: &dyn Array) -> Option<Vec<u64>> {
    fn map<T: ArrowPrimitiveType>(array: &dyn Array, signed: impl Fn(T::Native) -> i64) -> Option<Vec<u64>> {
        let mut numbers: Vec<u64> =
            array.as_primitive::<T>().values().iter().map(|value| (signed(*value) ^ i64::MIN) as u64).collect();
        if let Some(nulls) = array.nulls() {
            (!nulls.inner()).set_indices().for_each(|row| numbers[row] = 0);
        }
        Some(numbers)
    }
    let float = |value: f64| match value.to_bits() as i64 {
        _ if value.is_nan() => i64::MAX,
        bits if bits < 0 => bits ^ i64::MAX,
        bits => bits,
    };
    match array.data_type() {
        DataType::Int8 => map::<Int8Type>(array, i64::from),
        DataType::Int16 => map::<Int16Type>(array, i64::from),
        DataType::Int32 => map::<Int32Type>(array, i64::from),
        DataType::Int64 => map::<Int64Type>(array, |value| value),
        DataType::Date32 => map::<Date32Type>(array, i64::from),
        DataType::Timestamp(..) => map::<TimestampMicrosecondType>(array, |value| value),
        DataType::Decimal128(..=18, _) => map::<Decimal128Type>(array, |value| value as i64),
        DataType::Float32 => map::<Float32Type>(array, |value| float(value.into())),
        DataType::Float64 => map::<Float64Type>(array, float),
        _ => None,
    }
}

impl Key {
    fn within(&self, column: ArrayRef) -> Result<ArrayRef> {
        self.below.iter().try_fold(column, |array, name| {
            let field = array.as_struct_opt().and_then(|fields| fields.column_by_name(name));
            field.cloned().ok_or_else(|| Error::internal(format!("no field {name} to cluster by")))
        })
    }

    fn ranks(&self, values: &ArrayRef) -> Result<Vec<u64>> {
        let Some((converter, ladder)) = &self.ladder else { return Ok(direct(values).unwrap_or_default()) };
        let rank = |row| {
            let below = ladder[..ladder.partition_point(|(step, _)| step.row() <= row)].last();
            below.map_or(0, |(step, rank)| rank + u64::from(step.row() != row))
        };
        let rows = converter.convert_columns(std::slice::from_ref(values))?;
        Ok(rows.iter().map(rank).collect())
    }

    fn learn(&mut self, sample: &[&ArrayRef]) -> Result<()> {
        let Some(first) = sample.first().filter(|first| direct(&first.slice(0, 0)).is_none()) else { return Ok(()) };
        let converter = RowConverter::new(vec![SortField::new(first.data_type().clone())])?;
        let mut ladder = Vec::new();
        for values in sample {
            ladder.extend(converter.convert_columns(std::slice::from_ref(values))?.iter().map(|row| row.owned()));
        }
        ladder.par_sort_unstable();
        ladder.dedup();
        self.ladder = Some((converter, ladder.into_iter().zip((2..).step_by(2)).collect()));
        Ok(())
    }
}

impl Keys {
    /// Learns the keys from about `share` of the live rows, and returns those rows' ranks.
    pub fn sampled(shape: &Shape, sources: &[Source], by: &[ColumnPath], share: f64) -> Result<(Self, Sample)> {
        let key = |path: &ColumnPath| {
            let (column, _) =
                shape.follow(path).ok_or_else(|| Error::internal(format!("no column {path:?} to cluster by")))?;
            Ok(Key { column, below: path[1..].to_vec(), ladder: None })
        };
        let mut keys = Self(by.iter().map(key).collect::<Result<_>>()?);
        let draw = |(seed, (file, index)): (usize, &Source)| {
            let group = Group::fetch(file, *index, &keys.columns())?;
            let rows = pick(&group, share, seed as u64);
            let values =
                keys.0.iter().map(|key| key.within(group.gather(key.column, &rows)?)).collect::<Result<Vec<_>>>()?;
            Ok((crate::rows::detached_arrays(&values)?, rows, group.rows() as u64))
        };
        let drawn: Vec<(Vec<ArrayRef>, Vec<usize>, u64)> =
            sources.par_iter().enumerate().map(draw).collect::<Result<_>>()?;
        let mut sample = Sample::default();
        for (dimension, key) in keys.0.iter_mut().enumerate() {
            let values: Vec<&ArrayRef> = drawn.iter().map(|(values, ..)| &values[dimension]).collect();
            key.learn(&values)?;
            sample.ranks.push(values.iter().map(|values| key.ranks(values)).collect::<Result<Vec<_>>>()?.concat());
        }
        let mut first_row = 0;
        for (_, rows, count) in &drawn {
            sample.rows.extend(rows.iter().map(|row| first_row + *row as u64));
            first_row += count;
        }
        Ok((keys, sample))
    }

    /// Forgets the values that no tile is cut at, which makes ranking quick and changes no row's tile.
    pub fn narrow_to(&mut self, tiling: &Tiling) {
        let mut cuts = vec![HashSet::default(); self.0.len()];
        tiling.note_cuts(&mut cuts);
        for (key, cuts) in self.0.iter_mut().zip(cuts) {
            key.ladder.iter_mut().for_each(|(_, ladder)| ladder.retain(|(_, rank)| cuts.contains(rank)));
        }
    }

    pub fn columns(&self) -> Vec<usize> {
        self.0.iter().map(|key| key.column).collect()
    }

    /// For each batch of a group's live rows, the ranks by key.
    pub fn ranks(&self, group: &Group, batch_rows: usize) -> Result<impl Iterator<Item = Result<Vec<Vec<u64>>>>> {
        let mut columns =
            self.0.iter().map(|key| group.decode(key.column, Rows::Live, batch_rows)).collect::<Result<Vec<_>>>()?;
        Ok(std::iter::from_fn(move || {
            let batches: Option<Vec<_>> = columns.iter_mut().map(Iterator::next).collect();
            Some(self.0.iter().zip(batches?).map(|(key, array)| key.ranks(&key.within(array?)?)).collect())
        }))
    }
}

/// Each live row with probability `share`.
fn pick(group: &Group, share: f64, seed: u64) -> Vec<usize> {
    let mut random = rand::rngs::StdRng::seed_from_u64(seed);
    let mut gap = || if share >= 1.0 { 0 } else { ((1.0 - random.random::<f64>()).ln() / (1.0 - share).ln()) as usize };
    let rows =
        std::iter::successors(Some(gap()), |row| row.checked_add(1 + gap())).take_while(|row| *row < group.rows());
    rows.filter(|row| group.deleted.binary_search(row).is_err()).collect()
}
