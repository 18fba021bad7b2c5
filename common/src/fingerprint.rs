//! Hashes of rows, which depend on the values and not on how they are stored.
//!
//! Equal numbers hash alike whatever their width or scale, as do times in any unit, strings in any
//! layout, and maps in any order. A null counts, and so does the column that it is in.

use crate::{Result, fail};
use arrow::array::{Array, ArrayRef, AsArray, downcast_integer_array};
use arrow::compute::cast;
use arrow::datatypes::*;
use std::ops::Range;
pub use twox_hash::XxHash64;

/// Keeps values of different kinds apart.
#[derive(Clone, Copy)]
enum Class {
    Null = 1,
    Boolean,
    Float,
    Bytes,
    Date,
    Time,
    List,
    Map,
    /// Comes last, because the scale is added to it.
    Number,
}

fn of_bytes(class: Class, bytes: &[u8]) -> u64 {
    XxHash64::oneshot(class as u64, bytes)
}

fn chained(so_far: u64, next: u64) -> u64 {
    XxHash64::oneshot(so_far, &next.to_le_bytes())
}

fn of_number(mut units: i128, mut scale: u8) -> u64 {
    while scale > 0 && units % 10 == 0 {
        (units, scale) = (units / 10, scale - 1);
    }
    XxHash64::oneshot(Class::Number as u64 + u64::from(scale), &units.to_le_bytes())
}

fn of_float(number: f64) -> u64 {
    match number {
        _ if number.fract() == 0.0 && number.abs() < 1e38 => of_number(number as i128, 0),
        _ if number.is_nan() => of_bytes(Class::Float, &[]),
        _ => of_bytes(Class::Float, &number.to_le_bytes()),
    }
}

fn each<T>(values: impl IntoIterator<Item = Option<T>>, hash: impl Fn(T) -> u64) -> Vec<u64> {
    values.into_iter().map(|value| value.map_or(Class::Null as u64, &hash)).collect()
}

fn each_span(array: &dyn Array, offsets: &[i32], hash: impl Fn(Range<usize>) -> u64) -> Vec<u64> {
    each(
        (0..array.len()).map(|row| array.is_valid(row).then(|| offsets[row] as usize..offsets[row + 1] as usize)),
        hash,
    )
}

fn of_values(array: &dyn Array) -> Result<Vec<u64>> {
    let text = |text: &str| of_bytes(Class::Bytes, text.as_bytes());
    let as_type = |kind: &DataType| of_values(&cast(array, kind)?);
    Ok(downcast_integer_array!(
        array => each(array, |number| of_number(number.into(), 0)),
        DataType::Null => vec![Class::Null as u64; array.len()],
        DataType::Boolean => each(array.as_boolean(), |value| of_bytes(Class::Boolean, &[value.into()])),
        DataType::Float64 => each(array.as_primitive::<Float64Type>(), of_float),
        DataType::Float16 | DataType::Float32 => as_type(&DataType::Float64)?,
        DataType::Decimal128(_, scale @ 0..) => each(array.as_primitive::<Decimal128Type>(), |units| of_number(units, *scale as u8)),
        DataType::Date32 => each(array.as_primitive::<Date32Type>(), |days| of_bytes(Class::Date, &days.to_le_bytes())),
        DataType::Timestamp(unit, _) => {
            let nanos: i128 = match unit {
                TimeUnit::Second => 1_000_000_000,
                TimeUnit::Millisecond => 1_000_000,
                TimeUnit::Microsecond => 1_000,
                TimeUnit::Nanosecond => 1,
            };
            let counts = cast(array, &DataType::Int64)?;
            each(counts.as_primitive::<Int64Type>(), |count| of_bytes(Class::Time, &(i128::from(count) * nanos).to_le_bytes()))
        }
        DataType::Utf8View => each(array.as_string_view(), text),
        DataType::Utf8 | DataType::LargeUtf8 => as_type(&DataType::Utf8View)?,
        DataType::BinaryView => each(array.as_binary_view(), |bytes| of_bytes(Class::Bytes, bytes)),
        DataType::Binary | DataType::LargeBinary => as_type(&DataType::BinaryView)?,
        DataType::Dictionary(_, values) => as_type(values)?,
        DataType::LargeList(item) | DataType::FixedSizeList(item, _) => as_type(&DataType::List(item.clone()))?,
        DataType::Struct(_) => {
            let rows = of_rows(array.as_struct().columns(), array.len())?;
            each(rows.into_iter().enumerate().map(|(row, hash)| array.is_valid(row).then_some(hash)), |hash| hash)
        }
        DataType::List(_) => {
            let lists = array.as_list::<i32>();
            let items = of_values(lists.values())?;
            each_span(array, lists.value_offsets(), |span| items[span].iter().copied().fold(Class::List as u64, chained))
        }
        DataType::Map(..) => {
            let maps = array.as_map();
            let entries = of_values(maps.entries())?;
            let sum = |span: Range<usize>| entries[span].iter().copied().fold(0, u64::wrapping_add);
            each_span(array, maps.value_offsets(), |span| chained(Class::Map as u64, sum(span)))
        }
        other => fail!(Request, "values of type {other} cannot be compared"),
    ))
}

/// One hash for each of `rows` rows.
pub fn of_rows(columns: &[ArrayRef], rows: usize) -> Result<Vec<u64>> {
    let mut hashes = vec![0; rows];
    for column in columns {
        hashes.iter_mut().zip(of_values(column)?).for_each(|(hash, next)| *hash = chained(*hash, next));
    }
    Ok(hashes)
}
