//! `hash`, which is Spark's variant of 32-bit Murmur3, and `xxhash64`. Each value's hash seeds the next.

use super::call::{Call, span};
use super::cast::{cast, micros};
use super::{INT, Kernel, LONG, kernel};
use arrow::array::{Array, ArrayRef, AsArray, Int32Array, Int64Array};
use arrow::datatypes::{DataType, Decimal128Type, Float32Type, Float64Type, Int32Type, Int64Type};
use dredge_common::fingerprint::XxHash64;
use dredge_common::{Result, fail};
use std::sync::Arc;

/// From a row and a seed.
type Hasher = Box<dyn Fn(usize, u64) -> u64>;

pub fn kernels() -> Vec<Kernel> {
    vec![
        kernel("hash", "any any...", INT, |call| {
            let hashes = of_rows(call, |bytes, seed| murmur(bytes, seed as u32).into())?;
            Ok(Arc::new(Int32Array::from_iter_values(hashes.into_iter().map(|hash| hash as i32))))
        }),
        kernel("xxhash64", "any any...", LONG, |call| {
            let hashes = of_rows(call, |bytes, seed| XxHash64::oneshot(seed, bytes))?;
            Ok(Arc::new(Int64Array::from_iter_values(hashes.into_iter().map(u64::cast_signed))))
        }),
    ]
}

fn of_rows(call: &Call, mix: impl Fn(&[u8], u64) -> u64 + Copy + 'static) -> Result<Vec<u64>> {
    let mut hashes = vec![42; call.rows];
    for position in 0..call.args.len() {
        let hasher = hasher(&call.full(position)?, mix)?;
        hashes.iter_mut().enumerate().for_each(|(row, hash)| *hash = hasher(row, *hash));
    }
    Ok(hashes)
}

/// Unlike in Murmur3 proper, each byte after the last whole word is a word of its own, with its sign.
#[inline]
fn murmur(bytes: &[u8], seed: u32) -> u32 {
    let (words, tail) = bytes.as_chunks::<4>();
    let words = words.iter().map(|word| u32::from_le_bytes(*word)).chain(tail.iter().map(|byte| *byte as i8 as u32));
    let mix = |hash: u32, word: u32| {
        let word = word.wrapping_mul(0xcc9e_2d51).rotate_left(15).wrapping_mul(0x1b87_3593);
        (hash ^ word).rotate_left(13).wrapping_mul(5).wrapping_add(0xe654_6b64)
    };
    let hash = words.fold(seed, mix) ^ bytes.len() as u32;
    let hash = (hash ^ hash >> 16).wrapping_mul(0x85eb_ca6b);
    let hash = (hash ^ hash >> 13).wrapping_mul(0xc2b2_ae35);
    hash ^ hash >> 16
}

fn hasher(array: &ArrayRef, mix: impl Fn(&[u8], u64) -> u64 + Copy + 'static) -> Result<Hasher> {
    fn of<A: 'static>(array: &ArrayRef, values: A, hash: impl Fn(&A, usize, u64) -> u64 + 'static) -> Result<Hasher> {
        let nulls = array.logical_nulls();
        Ok(Box::new(move |row, seed| match &nulls {
            Some(nulls) if nulls.is_null(row) => seed,
            _ => hash(&values, row, seed),
        }))
    }
    let long = |values| of(array, values, move |own: &Int64Array, row, seed| mix(&own.value(row).to_le_bytes(), seed));
    match array.data_type() {
        DataType::Null => of(array, (), |(), _, seed| seed),
        DataType::Boolean | DataType::Int8 | DataType::Int16 | DataType::Int32 | DataType::Date32 => {
            let values = arrow::compute::cast(array, &DataType::Int32)?.as_primitive::<Int32Type>().clone();
            of(array, values, move |own, row, seed| mix(&own.value(row).to_le_bytes(), seed))
        }
        DataType::Int64 => long(array.as_primitive::<Int64Type>().clone()),
        DataType::Timestamp(..) | DataType::Duration(_) => long(micros(array)?),
        DataType::Decimal128(..=18, _) => long(array.as_primitive::<Decimal128Type>().unary(|units| units as i64)),
        // As the fewest bytes that keep its sign.
        DataType::Decimal128(..) => of(array, array.as_primitive::<Decimal128Type>().clone(), move |own, row, seed| {
            let units = own.value(row);
            mix(&units.to_be_bytes()[((units ^ units >> 127).leading_zeros() as usize - 1) / 8..], seed)
        }),
        DataType::Float32 => of(array, array.as_primitive::<Float32Type>().clone(), move |own, row, seed| {
            mix(&if own.value(row).is_nan() { f32::NAN } else { own.value(row) + 0.0 }.to_le_bytes(), seed)
        }),
        DataType::Float64 => of(array, array.as_primitive::<Float64Type>().clone(), move |own, row, seed| {
            mix(&if own.value(row).is_nan() { f64::NAN } else { own.value(row) + 0.0 }.to_le_bytes(), seed)
        }),
        kind if kind.is_string() || kind.is_binary() => {
            let values = cast(array, &DataType::BinaryView, false)?.as_binary_view().clone();
            of(array, values, move |own, row, seed| mix(own.value(row), seed))
        }
        DataType::List(_) => {
            let lists = array.as_list::<i32>();
            of(array, (lists.offsets().clone(), hasher(lists.values(), mix)?), |(offsets, element), row, seed| {
                span(offsets, row).fold(seed, |seed, at| element(at, seed))
            })
        }
        kind @ DataType::Struct(_) if !super::is_variant(kind) => {
            let fields =
                array.as_struct().columns().iter().map(|field| hasher(field, mix)).collect::<Result<Vec<_>>>()?;
            of(array, fields, |fields, row, seed| fields.iter().fold(seed, |seed, field| field(row, seed)))
        }
        kind => fail!(Request, "a value of type {} has no hash", super::spark_name(kind)),
    }
}
