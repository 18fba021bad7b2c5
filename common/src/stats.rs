//! The statistics of an `add` action.
//!
//! Bounds that dredge writes always enclose the values. Bounds that it reads are widened by what
//! other writers are known to lose, so that skipping never drops a row.

use crate::schema::{Role, Shape, Type};
use crate::{partition, value};
use chrono::{DateTime, Datelike};
use dredge_proto::{Add, Bounds, ColumnPath, Filter, Value};
use serde::Deserialize;
use serde_json::value::RawValue;
use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::HashMap;

/// Every data file that dredge writes has this in its name.
pub const FILE_MARK: &str = "part-dredge-";

const STRING_PREFIX_CHARS: usize = 32;

type Object<'a> = HashMap<Cow<'a, str>, &'a RawValue>;

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Logged<'a> {
    num_records: Option<u64>,
    #[serde(borrow)]
    min_values: Option<Object<'a>>,
    #[serde(borrow)]
    max_values: Option<Object<'a>>,
    #[serde(borrow)]
    null_count: Option<Object<'a>>,
}

/// Whether a file may hold a row that passes the filter.
pub fn may_pass(filter: &Filter, file: &Add, shape: &Shape) -> bool {
    let logged = OnceCell::new();
    filter.may_pass(&|path| {
        let Some((position, kind)) = shape.follow(path) else { return Bounds::default() };
        let column = &shape.columns[position];
        if column.role == Role::Partition {
            let text = partition::text(&file.partition_values, column);
            let value = text.and_then(|text| value::parse(text, kind));
            return Bounds { min: value.clone(), max: value, no_nulls: text.is_some(), only_nulls: text.is_none() };
        }
        let parse = || file.stats.as_deref().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        logged_bounds(logged.get_or_init(parse), path, kind, file.path.contains(FILE_MARK))
    })
}

/// The bounds that a file's statistics give for some columns, exactly as logged: fit for judging a layout,
/// but not for skipping.
pub fn logged_ranges(file: &Add, columns: &[(&ColumnPath, &Type)]) -> Vec<Option<(Value, Value)>> {
    let logged: Logged = file.stats.as_deref().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let bounds = columns.iter().map(|(path, kind)| logged_bounds(&logged, path, kind, true));
    bounds.map(|bounds| bounds.min.zip(bounds.max)).collect()
}

fn text_at<'a>(object: &Option<Object<'a>>, path: &ColumnPath) -> Option<Cow<'a, str>> {
    let mut raw = *object.as_ref()?.get(path.first()?.as_str())?;
    for name in &path[1..] {
        raw = serde_json::from_str::<Object<'a>>(raw.get()).ok()?.get(name.as_str())?;
    }
    match raw.get() {
        "null" => None,
        text if text.starts_with('"') => serde_json::from_str::<String>(text).ok().map(Cow::Owned),
        text => Some(Cow::Borrowed(text)),
    }
}

fn logged_bounds(logged: &Logged, path: &ColumnPath, kind: &Type, ours: bool) -> Bounds {
    let bound = |object| text_at(object, path).and_then(|text| value::parse(&text, kind));
    let (mut min, mut max) = (bound(&logged.min_values), bound(&logged.max_values));
    // The column may have been a FLOAT then, whose shortest text can lie above its value.
    if let Some(Value::Float(number)) = min.as_mut().filter(|_| !ours) {
        *number = number.min(f64::from(*number as f32)).max(f64::MIN);
    }
    match (kind, &mut max) {
        _ if ours => {}
        // NaN is the largest number, and bounds taken from a Parquet footer leave it out.
        (Type::Float | Type::Double, _) => max = None,
        (Type::Timestamp | Type::TimestampNtz, Some(Value::Int(micros))) => *micros += 999,
        // The maximum may be only a prefix of the largest string.
        (Type::String, Some(Value::Text(text))) => text.push(char::MAX),
        // Some writers pass decimals through a double.
        (Type::Decimal(16.., _), _) => {
            for (bound, direction) in [(&mut min, -1), (&mut max, 1)] {
                if let Some(Value::Int(units)) = bound {
                    *units += direction * (units.abs() / 100_000_000_000_000);
                }
            }
        }
        _ => {}
    }
    let nulls = text_at(&logged.null_count, path).and_then(|text| text.parse::<u64>().ok());
    Bounds { min, max, no_nulls: nulls == Some(0), only_nulls: nulls.is_some() && nulls == logged.num_records }
}

/// What a writer knows of one column of a file.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Summary {
    pub nulls: u64,
    /// Of the values that are neither null nor NaN.
    pub range: Option<(Value, Value)>,
    /// Some values lie outside `range`: above it (NaN), or who knows where.
    pub open_above: bool,
    pub open_below: bool,
}

impl Summary {
    pub fn merge(&mut self, other: Self) {
        self.nulls += other.nulls;
        self.open_above |= other.open_above;
        self.open_below |= other.open_below;
        self.range = match (self.range.take(), other.range) {
            (Some((a, b)), Some((c, d))) => Some((if c < a { c } else { a }, if d > b { d } else { b })),
            (one, other) => one.or(other),
        };
    }
}

/// The JSON for a file with these columns, which come in schema order.
pub fn render(rows: u64, columns: &[(&ColumnPath, &Type, &Summary)], tight_mark: bool) -> String {
    let section = |value: &dyn Fn(&Type, &Summary) -> Option<String>| {
        let entries: Vec<_> =
            columns.iter().filter_map(|(path, kind, summary)| Some((path.as_slice(), value(kind, summary)?))).collect();
        nested(&entries)
    };
    let min =
        section(&|kind, summary| render_bound(&summary.range.as_ref().filter(|_| !summary.open_below)?.0, kind, false));
    let max =
        section(&|kind, summary| render_bound(&summary.range.as_ref().filter(|_| !summary.open_above)?.1, kind, true));
    let nulls = section(&|_, summary| Some(summary.nulls.to_string()));
    let tight = if tight_mark { ",\"tightBounds\":true" } else { "" };
    format!("{{\"numRecords\":{rows},\"minValues\":{min},\"maxValues\":{max},\"nullCount\":{nulls}{tight}}}")
}

/// The statistics of a file that has just lost rows to a deletion vector.
pub fn widened(stats: Option<&str>, rows: u64) -> String {
    let mut object: std::collections::BTreeMap<String, Box<RawValue>> =
        stats.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    for (key, json) in [("numRecords", rows.to_string()), ("tightBounds", "false".into())] {
        object.extend(RawValue::from_string(json).map(|json| (key.to_string(), json)));
    }
    serde_json::to_string(&object).unwrap_or_default()
}

fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

fn nested(entries: &[(&[String], String)]) -> String {
    let member = |group: &[(&[String], String)]| match group {
        [([name], json)] => format!("{}:{json}", quoted(name)),
        _ => {
            let below: Vec<_> = group.iter().map(|(path, json)| (&path[1..], json.clone())).collect();
            format!("{}:{}", quoted(&group[0].0[0]), nested(&below))
        }
    };
    format!("{{{}}}", entries.chunk_by(|a, b| a.0[0] == b.0[0]).map(member).collect::<Vec<_>>().join(","))
}

/// A bound of at most `chars` characters. `None` if no string that short lies above the text.
pub fn shortened(text: &str, chars: usize, upper: bool) -> Option<String> {
    let mut prefix: String = text.chars().take(chars).collect();
    if upper && prefix.len() < text.len() {
        let last = prefix.pop()?;
        prefix.push((last..=char::MAX).nth(1)?);
    }
    Some(prefix)
}

/// A bound as JSON, rounded outwards where the format is coarser than the value.
fn render_bound(value: &Value, kind: &Type, upper: bool) -> Option<String> {
    let time = |millis: i128, pattern: &str| {
        let time = DateTime::from_timestamp_millis(millis.try_into().ok()?)
            .filter(|time| (1..=9999).contains(&time.year()))?;
        Some(quoted(&time.format(pattern).to_string()))
    };
    let millis = |micros: i128| (micros + if upper { 999 } else { 0 }).div_euclid(1000);
    match (value, kind) {
        (Value::Int(number), Type::Byte | Type::Short | Type::Integer | Type::Long) => Some(number.to_string()),
        (Value::Int(units), Type::Decimal(_, scale)) => {
            Some(<arrow::datatypes::Decimal128Type as arrow::datatypes::DecimalType>::format_decimal(
                *units,
                38,
                *scale as i8,
            ))
        }
        (Value::Int(days), Type::Date) => time(days * 86_400_000, "%Y-%m-%d"),
        (Value::Int(micros), Type::Timestamp) => time(millis(*micros), "%Y-%m-%dT%H:%M:%S%.3fZ"),
        (Value::Int(micros), Type::TimestampNtz) => time(millis(*micros), "%Y-%m-%dT%H:%M:%S%.3f"),
        (Value::Float(number), _) => serde_json::Number::from_f64(*number).map(|number| number.to_string()),
        (Value::Text(text), _) => shortened(text, STRING_PREFIX_CHARS, upper).map(|text| quoted(&text)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounds_round_outwards() {
        let both = |value: Value, kind: Type| {
            [false, true].map(|upper| render_bound(&value, &kind, upper).unwrap_or_default())
        };
        assert_eq!(
            both(Value::Int(-1), Type::Timestamp),
            ["\"1969-12-31T23:59:59.999Z\"", "\"1970-01-01T00:00:00.000Z\""]
        );
        assert_eq!(both(Value::Int(253_402_300_799_999_999), Type::Timestamp), ["\"9999-12-31T23:59:59.999Z\"", ""]);
        assert_eq!(both(Value::Float(f64::INFINITY), Type::Double), ["", ""]);
        assert_eq!(both(Value::Int(-(10i128.pow(38) - 1)), Type::Decimal(38, 37))[0], format!("-9.{}", "9".repeat(37)));
        let long = both(Value::Text("é".repeat(40)), Type::String);
        assert_eq!(long, [quoted(&"é".repeat(32)), quoted(&("é".repeat(31) + "ê"))]);
    }

    #[test]
    fn a_dotted_name_is_not_a_nested_field() {
        let (dotted, inner) = (vec!["m.n".to_string()], vec!["m".to_string(), "n".to_string()]);
        let summary = |n| Summary { range: Some((Value::Int(n), Value::Int(n))), ..Summary::default() };
        let json = render(1, &[(&dotted, &Type::Long, &summary(5)), (&inner, &Type::Long, &summary(900))], false);
        assert!(json.contains(r#""minValues":{"m.n":5,"m":{"n":900}}"#), "{json}");
        let logged = serde_json::from_str(&json).unwrap();
        assert_eq!(logged_bounds(&logged, &inner, &Type::Long, true).max, Some(Value::Int(900)));
    }

    #[test]
    fn bounds_of_other_writers_are_widened() {
        let json = r#"{"maxValues":{"x":2.5,"s":"abc","t":"1970-01-01T00:00:00.001Z","d":1.2345678901234568e19}}"#;
        let logged = serde_json::from_str(json).unwrap();
        let max = |name: &str, kind| logged_bounds(&logged, &vec![name.into()], &kind, false).max;
        assert_eq!(max("x", Type::Double), None);
        assert!(max("s", Type::String) > Some(Value::Text("abczzz".into())));
        assert_eq!(max("t", Type::Timestamp), Some(Value::Int(1999)));
        assert!(max("d", Type::Decimal(20, 0)) > Some(Value::Int(12_345_678_901_234_568_900)));
    }
}
