//! The [`Value`]s in Arrow arrays, Parquet footers and the log's text.

use crate::schema::Type;
use arrow::array::{Array, AsArray};
use arrow::compute::kernels::cast_utils::{Parser, parse_decimal, string_to_datetime};
use arrow::datatypes::*;
use dredge_proto::Value;
use parquet::file::statistics::Statistics;

/// The value in one row. `None` for null, NaN, and types that statistics do not cover.
pub fn at(array: &dyn Array, row: usize) -> Option<Value> {
    fn int<T: ArrowPrimitiveType<Native: Into<i128>>>(array: &dyn Array, row: usize) -> Option<Value> {
        Some(Value::Int(array.as_primitive::<T>().value(row).into()))
    }
    if array.is_null(row) {
        return None;
    }
    match array.data_type() {
        DataType::Boolean => Some(Value::Int(array.as_boolean().value(row).into())),
        DataType::Int8 => int::<Int8Type>(array, row),
        DataType::Int16 => int::<Int16Type>(array, row),
        DataType::Int32 => int::<Int32Type>(array, row),
        DataType::Int64 => int::<Int64Type>(array, row),
        DataType::Date32 => int::<Date32Type>(array, row),
        DataType::Decimal128(..) => int::<Decimal128Type>(array, row),
        DataType::Timestamp(TimeUnit::Microsecond, _) => int::<TimestampMicrosecondType>(array, row),
        DataType::Float32 => float(array.as_primitive::<Float32Type>().value(row).into()),
        DataType::Float64 => float(array.as_primitive::<Float64Type>().value(row)),
        DataType::Utf8 => Some(Value::Text(array.as_string::<i32>().value(row).into())),
        DataType::LargeUtf8 => Some(Value::Text(array.as_string::<i64>().value(row).into())),
        DataType::Utf8View => Some(Value::Text(array.as_string_view().value(row).into())),
        _ => None,
    }
}

fn float(number: f64) -> Option<Value> {
    (!number.is_nan()).then_some(Value::Float(number))
}

/// Reads a partition value or a statistic. A timestamp without a zone is in UTC.
pub fn parse(text: &str, kind: &Type) -> Option<Value> {
    match kind {
        Type::Boolean => text.parse::<bool>().ok().map(|value| Value::Int(value.into())),
        Type::Byte | Type::Short | Type::Integer | Type::Long => text.parse().ok().map(Value::Int),
        Type::Float => float(text.parse::<f32>().ok()?.into()),
        Type::Double => float(text.parse().ok()?),
        Type::Decimal(_, scale) => parse_decimal::<Decimal128Type>(text, 38, *scale as i8).ok().map(Value::Int),
        Type::String => Some(Value::Text(text.into())),
        Type::Date => Date32Type::parse(text).map(|days| Value::Int(days.into())),
        Type::Timestamp | Type::TimestampNtz => {
            string_to_datetime(&chrono::Utc, text).ok().map(|time| Value::Int(time.timestamp_micros().into()))
        }
        _ => None,
    }
}

/// The minimum and maximum in a footer, for a chunk stored in the physical form that dredge itself
/// gives `kind`. They leave NaN out, and a string's may be cut short, but they still bound the rest.
pub fn footer_range(stats: &Statistics, kind: &Type) -> Option<(Value, Value)> {
    fn both<T>(min: Option<T>, max: Option<T>, value: impl Fn(T) -> Option<Value>) -> Option<(Value, Value)> {
        Some((value(min?)?, value(max?)?))
    }
    match stats {
        Statistics::Boolean(stats) => both(stats.min_opt(), stats.max_opt(), |value| Some(Value::Int((*value).into()))),
        Statistics::Int32(stats) => both(stats.min_opt(), stats.max_opt(), |value| Some(Value::Int((*value).into()))),
        Statistics::Int64(stats) => both(stats.min_opt(), stats.max_opt(), |value| Some(Value::Int((*value).into()))),
        Statistics::Float(stats) => both(stats.min_opt(), stats.max_opt(), |value| float((*value).into())),
        Statistics::Double(stats) => both(stats.min_opt(), stats.max_opt(), |value| float(*value)),
        // Old writers compared bytes as signed numbers.
        _ if stats.is_min_max_deprecated() => None,
        Statistics::ByteArray(_) | Statistics::FixedLenByteArray(_) => {
            both(stats.min_bytes_opt(), stats.max_bytes_opt(), |bytes| match kind {
                Type::String => Some(Value::Text(std::str::from_utf8(bytes).ok()?.into())),
                Type::Decimal(..) if bytes.len() <= 16 => {
                    let sign = if *bytes.first()? >= 0x80 { -1 } else { 0 };
                    Some(Value::Int(bytes.iter().fold(sign, |number: i128, byte| number << 8 | i128::from(*byte))))
                }
                _ => None,
            })
        }
        Statistics::Int96(_) => None,
    }
}
