//! Partition filters that follow from filters on the column that a partition column is generated from.
//!
//! Each formula known here keeps the order of its input, alone or after the year, month and day above it.
//! So a range of the input gives a range of the partition value.

use crate::write::GENERATED;
use chrono::{DateTime, Datelike, NaiveDateTime, Timelike};
use dredge_common::schema::{Shape, Type};
use dredge_proto::{ColumnPath, Filter, Value};
use regex::Regex;
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::sync::LazyLock;

const HOUR: i128 = 3_600_000_000;
const DAY: i128 = 24 * HOUR;
/// The day that a timestamp falls on depends on its writer's time zone, which the table does not record.
const WIDEST_OFFSET: i128 = 18 * HOUR;
const PARTS: [&str; 4] = ["year", "month", "day", "hour"];

#[derive(Debug, Clone, Copy, PartialEq)]
enum Formula {
    Same,
    /// The first characters.
    Prefix(usize),
    Date,
    /// Digits, in a `chrono` pattern that runs from the year down.
    Text(&'static str),
    /// Rounded down by at most this many microseconds.
    Truncated(i128),
    /// An index into [`PARTS`].
    Part(usize),
}

struct Derived {
    source: ColumnPath,
    source_kind: Type,
    partition: ColumnPath,
    kind: Type,
    formula: Formula,
}

/// The column that a formula reads, and what it does.
fn recognised(text: &str) -> Option<(&str, Formula)> {
    static CALL: LazyLock<Option<Regex>> = LazyLock::new(|| {
        let column = r"((?:`[^`]+`|\w+)(?:\.(?:`[^`]+`|\w+))*)";
        Regex::new(&format!(r#"^\s*(?:(\w+)\s*\(\s*(?:['"](\w+)['"]\s*,\s*)?{column}(.*)\)|{column})\s*$"#)).ok()
    });
    let call = CALL.as_ref()?.captures(text)?;
    let part = |index| call.get(index).map_or("", |part| part.as_str());
    if !part(5).is_empty() {
        return Some((part(5), Formula::Same));
    }
    let rest: String =
        part(4).split(',').map(|argument| argument.trim().trim_matches(['\'', '"'])).collect::<Vec<_>>().join(",");
    let truncated = |unit: &str| match unit.to_lowercase().as_str() {
        "year" | "yyyy" | "yy" => Some(Formula::Truncated(366 * DAY)),
        "quarter" => Some(Formula::Truncated(92 * DAY)),
        "month" | "mon" | "mm" => Some(Formula::Truncated(31 * DAY)),
        "week" => Some(Formula::Truncated(7 * DAY)),
        "day" | "dd" => Some(Formula::Truncated(DAY)),
        "hour" | "minute" | "second" => Some(Formula::Truncated(HOUR)),
        _ => None,
    };
    let formula = match (part(1).to_lowercase().as_str(), part(2), rest.as_str()) {
        ("cast", "", rest) if rest.to_lowercase().split_whitespace().eq(["as", "date"]) => Formula::Date,
        ("date" | "to_date", "", "") => Formula::Date,
        ("dayofmonth", "", "") => Formula::Part(2),
        ("date_format", "", ",yyyy-MM") => Formula::Text("%Y-%m"),
        ("date_format", "", ",yyyy-MM-dd") => Formula::Text("%Y-%m-%d"),
        ("date_format", "", ",yyyy-MM-dd-HH") => Formula::Text("%Y-%m-%d-%H"),
        ("date_trunc", unit, "") => truncated(unit)?,
        ("trunc", "", rest) => truncated(rest.strip_prefix(',')?)?,
        ("substring" | "substr", "", rest) => {
            Formula::Prefix(rest.strip_prefix(",1,").or(rest.strip_prefix(",0,"))?.parse().ok()?)
        }
        (name, "", "") => Formula::Part(PARTS.iter().position(|part| *part == name)?),
        _ => return None,
    };
    Some((part(3), formula))
}

fn derivations(shape: &Shape) -> Vec<Derived> {
    let derived = |&position: &usize| {
        let column = &shape.columns[position];
        let (names, formula) = recognised(column.field.note(GENERATED)?)?;
        let (source, field) = shape.resolve(crate::sql::parse_column_list(names).ok()?.first()?).ok()?;
        let is_time = |kind: &Type| matches!(kind, Type::Date | Type::Timestamp | Type::TimestampNtz);
        let kind = column.field.kind.clone();
        let fits = match formula {
            // Spark logs a timestamp partition value without its zone.
            Formula::Same => kind == field.kind && kind != Type::Timestamp,
            Formula::Prefix(_) => kind == Type::String && field.kind == Type::String,
            Formula::Date => is_time(&field.kind) && kind == Type::Date,
            Formula::Text(_) => is_time(&field.kind) && kind == Type::String,
            Formula::Truncated(_) => is_time(&field.kind) && is_time(&kind),
            Formula::Part(_) => is_time(&field.kind) && matches!(kind, Type::Integer | Type::Long),
        };
        let partition = vec![column.physical.name().clone()];
        fits.then(|| Derived { source, source_kind: field.kind.clone(), partition, kind, formula })
    };
    shape.partitioning.iter().filter_map(derived).collect()
}

impl Derived {
    /// A bound on the clock time, in microseconds, of the values at or beyond `value`.
    fn clock(&self, value: &Value, direction: i128) -> Option<i128> {
        let Value::Int(number) = value else { return None };
        Some(match self.source_kind {
            Type::Date => number * DAY,
            Type::Timestamp => number + direction * WIDEST_OFFSET,
            _ => *number,
        })
    }

    fn time(&self, value: &Value, direction: i128) -> Option<NaiveDateTime> {
        let time = DateTime::from_timestamp_micros(self.clock(value, direction)?.try_into().ok()?)?;
        Some(time.naive_utc()).filter(|time| (1..=9999).contains(&time.year()))
    }

    /// A lower bound on the partition value if `direction` is -1, and an upper one if it is 1.
    fn bound(&self, value: &Value, direction: i128) -> Option<Value> {
        Some(match (self.formula, value) {
            (Formula::Same, _) => value.clone(),
            (Formula::Prefix(length), Value::Text(text)) => Value::Text(text.chars().take(length).collect()),
            (Formula::Prefix(_), _) => return None,
            (Formula::Date, _) => Value::Int(self.clock(value, direction)?.div_euclid(DAY)),
            (Formula::Text(pattern), _) => Value::Text(self.time(value, direction)?.format(pattern).to_string()),
            (Formula::Truncated(span), _) => {
                let clock = self.clock(value, direction)? - if direction < 0 { span } else { 0 };
                Value::Int(match self.kind {
                    Type::Date => clock.div_euclid(DAY),
                    Type::Timestamp => clock + direction * WIDEST_OFFSET,
                    _ => clock,
                })
            }
            (Formula::Part(part), _) => {
                let time = self.time(value, direction)?;
                Value::Int([time.year() as u32, time.month(), time.day(), time.hour()][part].into())
            }
        })
    }

    fn beyond(&self, bound: Bound<Value>, direction: i128) -> Filter {
        let (low, high) = if direction < 0 { (bound, Unbounded) } else { (Unbounded, bound) };
        Filter::Between(self.partition.clone(), low, high)
    }
}

/// That the columns of `chain`, compared in order, are at or within one end of the input's range.
fn side(chain: &[&Derived], end: &Value, direction: i128) -> Filter {
    let Some((first, rest)) = chain.split_first() else { return Filter::EVERYTHING };
    let Some(bound) = first.bound(end, direction) else { return Filter::EVERYTHING };
    let at = Filter::All(vec![first.beyond(Included(bound.clone()), direction), side(rest, end, direction)]);
    Filter::Any(vec![first.beyond(Excluded(bound), direction), at])
}

fn within(all: &[Derived], column: &ColumnPath, low: Option<&Value>, high: Option<&Value>) -> Vec<Filter> {
    let own = || all.iter().filter(|derived| derived.source == *column);
    let calendar = (0..PARTS.len()).map_while(|part| own().find(|derived| derived.formula == Formula::Part(part)));
    let alone = own().filter(|derived| !matches!(derived.formula, Formula::Part(_))).map(|derived| vec![derived]);
    let filter = |chain: Vec<&Derived>| {
        let ends = [(low, -1), (high, 1)].into_iter();
        let range = Filter::All(ends.filter_map(|(end, direction)| Some(side(&chain, end?, direction))).collect());
        // An empty text is stored as null, and a year beyond 9999 is written with a sign, which sorts first.
        let mut others: Vec<Filter> = chain.iter().map(|derived| Filter::Null(derived.partition.clone())).collect();
        let signed = chain.iter().filter(|derived| matches!(derived.formula, Formula::Text(_)));
        others.extend(signed.map(|derived| derived.beyond(Excluded(Value::Text("0".into())), 1)));
        Filter::Any([vec![range], others].concat())
    };
    alone.chain([calendar.collect()]).filter(|chain| !chain.is_empty()).map(filter).collect()
}

fn narrowed(all: &[Derived], filter: Filter) -> Filter {
    /// More ranges than this are taken together with their neighbours.
    const MOST_RANGES: usize = 64;
    fn end(bound: &Bound<Value>) -> Option<&Value> {
        if let Included(value) | Excluded(value) = bound { Some(value) } else { None }
    }
    let each = |parts: Vec<Filter>| parts.into_iter().map(|part| narrowed(all, part)).collect();
    let implied = match filter {
        Filter::All(parts) => return Filter::All(each(parts)),
        Filter::Any(parts) => return Filter::Any(each(parts)),
        Filter::Null(ref column) => {
            let own = all.iter().filter(|derived| derived.source == *column);
            own.map(|derived| Filter::Null(derived.partition.clone())).collect()
        }
        Filter::Between(ref column, ref low, ref high) => within(all, column, end(low), end(high)),
        Filter::Within(ref column, ref ranges) if all.iter().any(|derived| derived.source == *column) => {
            let runs = ranges.chunks(ranges.len().div_ceil(MOST_RANGES).max(1));
            let run =
                |run: &[(Value, Value)]| Filter::All(within(all, column, Some(&run[0].0), Some(&run[run.len() - 1].1)));
            vec![Filter::Any(runs.map(run).collect())]
        }
        Filter::Within(..) => Vec::new(),
    };
    if implied.is_empty() { filter } else { Filter::All([implied, vec![filter]].concat()) }
}

/// The same condition, with what it implies for the table's generated partition columns.
pub fn with_partitions(filter: Filter, shape: &Shape) -> Filter {
    let all = derivations(shape);
    if all.is_empty() { filter } else { narrowed(&all, filter) }
}
