//! Spark's rules for the type in which values meet, and for the types of a kernel's arguments.

use arrow::datatypes::{DataType, Field, Fields, TimeUnit};
use dredge_common::schema::{Naming, Type};
use dredge_common::{Error, Kind, Result, fail};

pub fn timestamp(zone: Option<&str>) -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, zone.map(Into::into))
}

pub fn list_of(element: DataType) -> DataType {
    DataType::List(Field::new("element", element, true).into())
}

pub fn map_of(key: DataType, value: DataType) -> DataType {
    let pair = Fields::from(vec![Field::new("key", key, false), Field::new("value", value, true)]);
    DataType::Map(Field::new("key_value", DataType::Struct(pair), false).into(), false)
}

pub fn struct_of<'a>(fields: impl IntoIterator<Item = (&'a str, DataType)>) -> DataType {
    DataType::Struct(fields.into_iter().map(|(name, kind)| Field::new(name, kind, true)).collect())
}

pub fn variant() -> DataType {
    Type::Variant.to_arrow(Naming::Logical("UTC"))
}

pub fn is_variant(kind: &DataType) -> bool {
    matches!(kind, DataType::Struct(fields) if fields.len() == 2 && *kind == variant())
}

/// Of an array, or of a null that stands for one.
pub fn element(kind: &DataType) -> Option<DataType> {
    match kind {
        DataType::List(element) | DataType::LargeList(element) | DataType::FixedSizeList(element, _) => {
            Some(element.data_type().clone())
        }
        _ => kind.is_null().then_some(DataType::Null),
    }
}

/// The types of a map's keys and values.
pub fn pair(kind: &DataType) -> Option<(DataType, DataType)> {
    match kind {
        DataType::Map(entry, _) if let DataType::Struct(pair) = entry.data_type() => {
            Some((pair[0].data_type().clone(), pair[1].data_type().clone()))
        }
        _ => kind.is_null().then_some((DataType::Null, DataType::Null)),
    }
}

/// As `typeof` gives it.
pub fn spark_name(kind: &DataType) -> String {
    match kind {
        _ if is_variant(kind) => "variant".into(),
        DataType::Null => "void".into(),
        DataType::Duration(_) => "interval day to second".into(),
        DataType::Interval(_) => "interval".into(),
        DataType::Struct(fields) => {
            let field = |field: &Field| format!("{}:{}", field.name(), spark_name(field.data_type()));
            format!("struct<{}>", fields.iter().map(|own| field(own)).collect::<Vec<_>>().join(","))
        }
        _ if let Some(element) = element(kind) => format!("array<{}>", spark_name(&element)),
        _ if let Some((key, value)) = pair(kind) => format!("map<{},{}>", spark_name(&key), spark_name(&value)),
        _ => Type::from_arrow(kind).map_or_else(|_| kind.to_string(), |kind| kind.to_string().to_lowercase()),
    }
}

/// The digits before and after the point.
pub fn digits(kind: &DataType) -> (i8, i8) {
    match kind {
        DataType::Decimal128(precision, scale) => (*precision as i8 - scale, *scale),
        DataType::Int8 => (3, 0),
        DataType::Int16 => (5, 0),
        DataType::Int32 => (10, 0),
        _ => (20, 0),
    }
}

fn wider_number(a: &DataType, b: &DataType) -> DataType {
    if a.is_floating() || b.is_floating() {
        DataType::Float64
    } else if a.is_decimal() || b.is_decimal() {
        let whole = digits(a).0.max(digits(b).0);
        let scale = digits(a).1.max(digits(b).1).min(38 - whole);
        DataType::Decimal128((whole + scale) as u8, scale)
    } else if a.is_unsigned_integer() || b.is_unsigned_integer() {
        DataType::Int64
    } else {
        std::cmp::max_by_key(a, b, |kind| digits(kind)).clone()
    }
}

/// The type for values of both types, if they have one.
pub fn wider(a: &DataType, b: &DataType) -> Option<DataType> {
    use DataType::*;
    Some(match (a, b) {
        _ if a == b => a.clone(),
        (Null, other) | (other, Null) => other.clone(),
        _ if a.is_numeric() && b.is_numeric() => wider_number(a, b),
        _ if a.is_string() && b.is_string() => Utf8View,
        _ if a.is_binary() && b.is_binary() => Binary,
        (text, other) | (other, text) if text.is_string() => match other {
            _ if other.is_integer() => Int64,
            _ if other.is_numeric() => Float64,
            Boolean | Date32 | Timestamp(..) | Binary => other.clone(),
            _ => return None,
        },
        (Timestamp(_, Some(zone)), Timestamp(..) | Date32) | (Timestamp(..) | Date32, Timestamp(_, Some(zone))) => {
            timestamp(Some(zone))
        }
        (Timestamp(..) | Date32, Timestamp(..) | Date32) => timestamp(None),
        (Duration(_), Duration(_) | Interval(_)) | (Interval(_), Duration(_)) => Duration(TimeUnit::Microsecond),
        (Struct(a), Struct(b)) if a.len() == b.len() => {
            let kinds = a.iter().zip(b).map(|(a, b)| Some((a.name().as_str(), wider(a.data_type(), b.data_type())?)));
            struct_of(kinds.collect::<Option<Vec<_>>>()?)
        }
        (Map(..), Map(..)) => {
            let (a, b) = (pair(a)?, pair(b)?);
            map_of(wider(&a.0, &b.0)?, wider(&a.1, &b.1)?)
        }
        _ => list_of(wider(&element(a)?, &element(b)?)?),
    })
}

pub fn widest(kinds: impl IntoIterator<Item = DataType>) -> Result<DataType> {
    kinds.into_iter().try_fold(DataType::Null, |all, kind| match wider(&all, &kind) {
        Some(wider) => Ok(if wider.is_string() { DataType::Utf8View } else { wider }),
        None => fail!(Request, "{} and {} have no common type; cast one", spark_name(&all), spark_name(&kind)),
    })
}

/// What arguments are cast to. The elements of every `list` and every `item` get
/// one type; an `array` and a `map` keep their own. A `time` is a timestamp of either kind.
pub fn of_arguments(takes: &[&str], given: &[DataType], instant: &DataType) -> Result<Vec<DataType>> {
    let words = || given.iter().enumerate().map(|(position, kind)| (takes[position.min(takes.len() - 1)], kind));
    let item = widest(words().filter_map(|(word, kind)| match word {
        "item" => Some(kind.clone()),
        "list" => element(kind),

        _ => None,
    }))?;
    let cast_to = |(position, (word, kind)): (usize, (&str, &DataType))| {
        let is_loose = kind.is_string() || kind.is_null();
        let is_time = is_loose || matches!(kind, DataType::Date32 | DataType::Timestamp(..));
        let wanted = match word {
            "any" => Some(if kind.is_string() { DataType::Utf8View } else { kind.clone() }),
            "text" => (!kind.is_nested()).then_some(DataType::Utf8View),
            "bytes" => (is_loose || kind.is_binary()).then_some(DataType::Binary),
            "flag" => (is_loose || *kind == DataType::Boolean).then_some(DataType::Boolean),
            "int" => (is_loose || kind.is_numeric()).then_some(DataType::Int64),
            "double" => (is_loose || kind.is_numeric()).then_some(DataType::Float64),
            "number" if kind.is_unsigned_integer() => Some(DataType::Int64),
            "number" => {
                if is_loose {
                    Some(DataType::Float64)
                } else {
                    kind.is_numeric().then(|| kind.clone())
                }
            }
            "decimal" => match kind {
                DataType::Float32 => Some(DataType::Decimal128(14, 7)),
                DataType::Float64 => Some(DataType::Decimal128(30, 15)),
                _ => kind.is_numeric().then(|| wider_number(kind, &DataType::Decimal128(1, 0))),
            },
            "date" => is_time.then_some(DataType::Date32),
            "time" if matches!(kind, DataType::Timestamp(_, None)) => Some(timestamp(None)),
            "time" | "instant" => is_time.then(|| instant.clone()),
            "variant" => (kind.is_null() || is_variant(kind)).then(variant),
            "item" => Some(item.clone()),
            "list" => element(kind).map(|_| list_of(item.clone())),
            "array" => element(kind).map(list_of),
            "texts" => element(kind).map(|_| list_of(DataType::Utf8View)),

            "map" => pair(kind).map(|(key, value)| map_of(key, value)),
            _ => None,
        };
        wanted.ok_or_else(|| {
            Error::new(Kind::Request, format!("argument {} cannot be of type {}", position + 1, spark_name(kind)))
        })
    };
    words().enumerate().map(cast_to).collect()
}
