//! Chooses a column's encoding from a sample of its values.
//!
//! Parquet writers usually try a dictionary on every column and give up once it is large. That
//! wastes most of their time on keys, prices and free text.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::*;
use foldhash::HashMap;
use std::hash::Hash;

/// How many values a choice looks at.
pub const SAMPLE: usize = 4096;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Choice {
    Dictionary,
    /// Bit-packed differences between neighbours.
    Delta,
    Plain,
}

/// The arrays below `array` that become Parquet leaves, in order.
pub fn leaves(array: &ArrayRef) -> Vec<ArrayRef> {
    let used = |values: &dyn Array, offsets: &[i32]| {
        leaves(&values.slice(offsets[0] as usize, (offsets[offsets.len() - 1] - offsets[0]) as usize))
    };
    match array.data_type() {
        DataType::Struct(_) => array.as_struct().columns().iter().flat_map(leaves).collect(),
        DataType::List(_) => used(array.as_list::<i32>().values(), array.as_list::<i32>().offsets()),
        DataType::Map(..) => used(array.as_map().entries(), array.as_map().offsets()),
        _ => vec![array.clone()],
    }
}

/// For one leaf, given as consecutive arrays.
pub fn choose(arrays: &[&ArrayRef], allow_delta: bool) -> Choice {
    fn sample<T: ArrowPrimitiveType>(arrays: &[&ArrayRef], widen: impl Fn(T::Native) -> i64) -> Vec<i64> {
        arrays.iter().flat_map(|array| array.as_primitive::<T>().iter().flatten()).take(SAMPLE).map(widen).collect()
    }
    let integers = |values: Vec<i64>| if allow_delta { for_integers(&values) } else { by_repeats(values) };
    match arrays.first().map_or(&DataType::Null, |array| array.data_type()) {
        DataType::Int32 => integers(sample::<Int32Type>(arrays, i64::from)),
        DataType::Int64 => integers(sample::<Int64Type>(arrays, |value| value)),
        DataType::Date32 => integers(sample::<Date32Type>(arrays, i64::from)),
        DataType::Timestamp(..) => integers(sample::<TimestampMicrosecondType>(arrays, |value| value)),
        DataType::Decimal128(..=18, _) => integers(sample::<Decimal128Type>(arrays, |value| value as i64)),
        DataType::Decimal128(..) | DataType::Boolean => Choice::Plain,
        DataType::Float32 => by_repeats(sample::<Float32Type>(arrays, |value| value.to_bits().into())),
        DataType::Float64 => by_repeats(sample::<Float64Type>(arrays, |value| value.to_bits() as i64)),
        DataType::Utf8View => by_repeats(arrays.iter().flat_map(|array| array.as_string_view().iter().flatten())),
        DataType::Binary => by_repeats(arrays.iter().flat_map(|array| array.as_binary::<i32>().iter().flatten())),
        _ => Choice::Dictionary,
    }
}

/// How many distinct values the whole column has (Chao's estimate), and how many were sampled.
fn distinct<T: Hash + Eq>(values: impl IntoIterator<Item = T>) -> (f64, usize) {
    let mut counts = HashMap::<T, usize>::default();
    for value in values.into_iter().take(SAMPLE) {
        *counts.entry(value).or_default() += 1;
    }
    let seen = |times| counts.values().filter(|count| **count == times).count() as f64;
    (counts.len() as f64 + seen(1) * (seen(1) - 1.0) / (2.0 * (seen(2) + 1.0)), counts.values().sum())
}

fn by_repeats<T: Hash + Eq>(values: impl IntoIterator<Item = T>) -> Choice {
    // A short sample is the whole chunk, where a dictionary pays only if values repeat within it.
    let (distinct, sampled) = distinct(values);
    let affordable = if sampled < SAMPLE { sampled as f64 } else { 50_000.0 };
    if distinct <= affordable { Choice::Dictionary } else { Choice::Plain }
}

fn for_integers(values: &[i64]) -> Choice {
    const BLOCK: usize = 32;
    let steps: Vec<i64> = values.windows(2).map(|pair| pair[1].wrapping_sub(pair[0])).collect();
    let block_bits = |block: &[i64]| {
        let (low, high) =
            block.iter().fold((i64::MAX, i64::MIN), |(low, high), step| (low.min(*step), high.max(*step)));
        f64::from(64 - high.abs_diff(low).leading_zeros()) * block.len() as f64
    };
    let delta_bits = steps.chunks(BLOCK).map(block_bits).sum::<f64>() / steps.len().max(1) as f64;
    let (distinct, _) = distinct(values);
    // Differences are faster to write, so a dictionary must be clearly smaller.
    let clearly_smaller = distinct <= 50_000.0 && distinct.log2().ceil() < 0.8 * delta_bits;
    if distinct <= 16.0 || clearly_smaller { Choice::Dictionary } else { Choice::Delta }
}

#[cfg(test)]
mod tests {
    use super::*;
    use arrow::array::{Int64Array, StringViewArray};
    use rand::{Rng, SeedableRng};
    use std::sync::Arc;

    #[test]
    fn the_data_decides() {
        let mut random = rand::rngs::StdRng::seed_from_u64(1);
        let mut integers = |value: &dyn Fn(i64, i64) -> i64, allow_delta| {
            let array: ArrayRef =
                Arc::new((0..5000).map(|row| value(row, random.random_range(0..1 << 40))).collect::<Int64Array>());
            choose(&[&array], allow_delta)
        };
        assert_eq!(integers(&|row, _| row / 4, true), Choice::Delta);
        assert_eq!(integers(&|_, random| random % 50 * 1_000_003, true), Choice::Dictionary);
        assert_eq!(integers(&|_, random| random, false), Choice::Plain);
        let strings = |kinds: usize| {
            let array: ArrayRef =
                Arc::new(StringViewArray::from_iter_values((0..5000).map(|row| format!("s{}", row % kinds))));
            choose(&[&array], true)
        };
        assert_eq!((strings(7), strings(5000)), (Choice::Dictionary, Choice::Plain));
    }
}
