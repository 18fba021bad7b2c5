//! A column that Parquet stores as INT32 or INT64: integers, dates, timestamps and short decimals.

use super::body::Body;
use super::chunk::{ChunkWriter, Pages};
use super::delta::Deltas;
use super::hybrid;
use super::wide::widely;
use crate::write::encoding::Choice;
use arrow::array::{Array, AsArray};
use arrow::datatypes::*;
use dredge_common::{Error, Result};
use parquet::basic::{Encoding, Type};
use parquet::column::writer::ColumnCloseResult;
use parquet::file::statistics::Statistics;

/// Rows are widened to 64 bits this many at a time, which stays in the first cache.
const STEP_ROWS: usize = 1024;
/// Past this, the rest of the chunk goes without a dictionary. One more step must still leave ids of 16 bits.
const MOST_ENTRIES: usize = 60_000;
const NO_RANGE: (i64, i64) = (i64::MAX, i64::MIN);

/// The distinct values of a chunk, in an open-addressed table that is at most a quarter full.
#[derive(Default)]
struct Distinct {
    values: Vec<i64>,
    slots: Vec<u16>,
}

const FREE: u16 = u16::MAX;

impl Distinct {
    /// Where the search for a value starts. Multiplying by the golden ratio spreads neighbours evenly.
    fn home(&self, value: i64) -> usize {
        ((value as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (self.slots.len().leading_zeros() + 1).min(63)) as usize
    }

    #[inline]
    fn id(&mut self, value: i64) -> u16 {
        match self.slots.get(self.home(value)) {
            Some(&id) if self.values.get(usize::from(id)) == Some(&value) => id,
            _ => self.search(value),
        }
    }

    #[inline(never)]
    fn search(&mut self, value: i64) -> u16 {
        if self.slots.len() <= 4 * self.values.len() {
            self.slots = vec![FREE; (2 * self.slots.len()).max(256)];
            std::mem::take(&mut self.values).into_iter().for_each(|known| _ = self.search(known));
        }
        let mut slot = self.home(value);
        while self.slots[slot] != FREE && self.values[usize::from(self.slots[slot])] != value {
            slot = (slot + 1) & (self.slots.len() - 1);
        }
        if self.slots[slot] == FREE {
            self.slots[slot] = self.values.len() as u16;
            self.values.push(value);
        }
        self.slots[slot]
    }
}

pub struct IntegerEncoder {
    chunk: ChunkWriter,
    choice: Choice,
    /// What follows a dictionary that has grown too large.
    fallback: Choice,
    distinct: Distinct,
    /// The open page's values. Ids, and the last few deltas, are not in its body yet.
    ids: Vec<u16>,
    deltas: Deltas,
    body: Body,
    page_range: (i64, i64),
    range: (i64, i64),
}

fn spell(values: &[i64], narrow: bool, out: &mut Vec<u8>) {
    match narrow {
        true => out.extend(values.iter().flat_map(|value| (*value as i32).to_le_bytes())),
        false => out.extend(values.iter().flat_map(|value| value.to_le_bytes())),
    }
}

#[inline]
fn widest((low, high): (i64, i64), (other_low, other_high): (i64, i64)) -> (i64, i64) {
    (low.min(other_low), high.max(other_high))
}

impl IntegerEncoder {
    pub fn new(chunk: ChunkWriter, choice: Choice, fallback: Choice) -> Self {
        let (distinct, ids, deltas, body) = Default::default();
        Self { chunk, choice, fallback, distinct, ids, deltas, body, page_range: NO_RANGE, range: NO_RANGE }
    }

    fn is_narrow(&self) -> bool {
        self.chunk.leaf.physical_type() == Type::INT32
    }

    pub fn estimated_bytes(&self) -> u64 {
        self.chunk.bytes() + (self.ids.len() + self.body.page().len() + 8 * self.distinct.values.len()) as u64
    }

    pub fn write(&mut self, array: &dyn Array) -> Result<()> {
        match array.data_type() {
            DataType::Int8 => self.widened::<Int8Type>(array, i64::from),
            DataType::Int16 => self.widened::<Int16Type>(array, i64::from),
            DataType::Int32 => self.widened::<Int32Type>(array, i64::from),
            DataType::Date32 => self.widened::<Date32Type>(array, i64::from),
            DataType::Int64 => self.widened::<Int64Type>(array, |value| value),
            DataType::Timestamp(TimeUnit::Microsecond, _) => {
                self.widened::<TimestampMicrosecondType>(array, |value| value)
            }
            DataType::Decimal128(..=18, _) => self.widened::<Decimal128Type>(array, |value| value as i64),
            other => Err(Error::internal(format!("{other} is not stored as integers"))),
        }
    }

    fn widened<T: ArrowPrimitiveType>(&mut self, array: &dyn Array, widen: impl Fn(T::Native) -> i64) -> Result<()> {
        let (all, mut values, mut start) = (array.as_primitive::<T>().values(), Vec::new(), 0);
        while start < all.len() {
            let step = &all[start..all.len().min(start + self.chunk.room().min(STEP_ROWS))];
            let nulls = array.nulls().map(|nulls| nulls.slice(start, step.len()));
            values.clear();
            match nulls.as_ref().filter(|nulls| nulls.null_count() > 0) {
                Some(nulls) => values.extend(nulls.valid_indices().map(|row| widen(step[row]))),
                None => values.extend(step.iter().map(|value| widen(*value))),
            }
            self.chunk.add_rows(step.len(), nulls);
            self.encode(&values)?;
            start += step.len();
        }
        Ok(())
    }

    fn encode(&mut self, values: &[i64]) -> Result<()> {
        self.page_range =
            widely(|| values.iter().fold(self.page_range, |range, value| widest(range, (*value, *value))));
        let narrow = self.is_narrow();
        match self.choice {
            Choice::Dictionary => self.ids.extend(values.iter().map(|value| self.distinct.id(*value))),
            Choice::Delta => self.deltas.write(values, narrow, &mut self.body),
            Choice::Plain => spell(values, narrow, &mut self.body.bytes),
        }
        if self.choice == Choice::Dictionary && self.distinct.values.len() > MOST_ENTRIES {
            self.close_page()?;
            self.choice = self.fallback;
        } else if self.chunk.room() == 0 {
            self.close_page()?;
        }
        Ok(())
    }

    fn close_page(&mut self) -> Result<()> {
        let (low, high) = std::mem::replace(&mut self.page_range, NO_RANGE);
        self.range = widest(self.range, (low, high));
        let bytes = |value: i64| value.to_le_bytes()[..if self.is_narrow() { 4 } else { 8 }].to_vec();
        let range = (low <= high).then(|| (bytes(low), bytes(high)));
        let encoding = match self.choice {
            Choice::Dictionary => {
                hybrid::encode_ids(&self.ids, self.distinct.values.len(), &mut self.body.bytes);
                self.ids.clear();
                Encoding::RLE_DICTIONARY
            }
            Choice::Delta => {
                std::mem::take(&mut self.deltas).finish(&mut self.body);
                Encoding::DELTA_BINARY_PACKED
            }
            Choice::Plain => Encoding::PLAIN,
        };
        self.chunk.close_page(encoding, range, &mut self.body)
    }

    pub fn finish(mut self) -> Result<(Pages, ColumnCloseResult)> {
        if self.chunk.has_open_page() {
            self.close_page()?;
        }
        let ((min, max), nulls) =
            (Some(self.range).filter(|(low, high)| low <= high).unzip(), Some(self.chunk.nulls()));
        let statistics = match self.is_narrow() {
            true => Statistics::int32(min.map(|min| min as i32), max.map(|max| max as i32), None, nulls, false),
            false => Statistics::int64(min, max, None, nulls, false),
        };
        let mut page = Vec::new();
        spell(&self.distinct.values, self.is_narrow(), &mut page);
        self.chunk.finish((&page, self.distinct.values.len()), statistics, None)
    }
}
