//! The schema of plain files. Every row is looked at, and a type is chosen only if it loses nothing:
//! `007` is a string, and `0.10` a decimal.

use super::text::values::{self, Misfit};
use super::text::{self, Records, json, malformed};
use super::{Prefetch, footer};
use dredge_common::schema::{Field, Schema, Type, find};
use dredge_common::storage::Location;
use dredge_common::{Result, value};
use dredge_proto::{Dialect, Format};

/// Of objects and arrays in a JSON record, itself included.
const NESTING: usize = 32;
/// Of the different keys at one place in a file's JSON records.
const KEYS: usize = 10_000;

/// Values of a text column that are looked at, to tell whether it was meant as one.
const TALLIED: usize = 100;
/// In the metadata of a landing file's column that looks like numbers or dates, the value that made it text.
pub const DOUBT: &str = "doubt";

#[derive(Default)]
struct Tally {
    values: usize,
    /// The values that have a type, or have digits and no letters.
    figures: usize,
    first_text: Option<String>,
}

impl Tally {
    fn count(&mut self, text: &str, seen: &Type, column: &Type, line: u64) {
        let is_figure = || text.contains(char::is_numeric) && !text.contains(char::is_alphabetic);
        self.values += 1;
        self.figures += usize::from(*seen != Type::String || is_figure());
        // A code such as 007 is text beyond doubt.
        if *column == Type::String && self.first_text.is_none() && !text.bytes().all(|byte| byte.is_ascii_digit()) {
            self.first_text = Some(format!("'{}' in line {line}", text.chars().take(60).collect::<String>()));
        }
    }
}

/// Columns that hold nothing but nulls have the type `Void`.
pub fn schema(file: &Location, size: u64, format: Format) -> Result<Schema> {
    schema_in(file, size, format, &Dialect::default(), &[])
}

/// `known` are the columns of the table that the file goes to, if it has any yet.
pub fn schema_in(file: &Location, size: u64, format: Format, dialect: &Dialect, known: &[Field]) -> Result<Schema> {
    if format == Format::Parquet {
        return Schema::from_arrow(footer(file, size, Prefetch::Footer)?.0.schema().fields());
    }
    let mut records = Records::open(file, size, format, dialect, known)?;
    let mut fields: Vec<Field> = match &records {
        Records::Csv(csv) => csv.names.iter().map(|name| Field::new(name, Type::Void)).collect(),
        Records::Json(_) => Vec::new(),
    };
    let mut tallies: Vec<Tally> = fields.iter().map(|_| Tally::default()).collect();
    while let Some(record) = records.next()? {
        if let Some(fault) = &record.fault {
            match dialect.keeps_malformed {
                true => continue,
                false => return Err(malformed(file, format!("line {}: {fault}", record.line))),
            }
        } else if format == Format::Json {
            add_members(&mut fields, &record.text, 1, dialect)
                .map_err(|cause| malformed(file, format!("line {}: {cause}", record.line)))?;
            continue;
        }
        for (position, (field, tally)) in fields.iter_mut().zip(&mut tallies).enumerate() {
            let matters = field.kind != Type::String || (dialect.is_landing && tally.values < TALLIED);
            let Some(text) = matters.then(|| text::field(&record, position, dialect)).flatten() else { continue };
            let seen = of_field(text.trim(), dialect);
            field.kind = wider(&field.kind, &seen).unwrap_or(Type::String);
            tally.count(text.trim(), &seen, &field.kind, record.line);
        }
    }
    for (field, tally) in fields.iter_mut().zip(tallies).filter(|(_, tally)| 2 * tally.figures > tally.values) {
        field.metadata.extend(
            tally
                .first_text
                .filter(|_| dialect.is_landing)
                .map(|place| (DOUBT.to_string(), serde_json::Value::from(place))),
        );
    }
    fields.retain(|field| !field.name.is_empty());
    Ok(Schema(fields))
}

/// A table outlives its first files, so their numbers get the roomiest types.
fn of_field(text: &str, dialect: &Dialect) -> Type {
    if !dialect.is_landing {
        return of_text(text);
    }
    match values::number(text, dialect).map_or(Type::String, |number| of_text(&number)) {
        Type::Integer => Type::Long,
        Type::Decimal(_, 0) => Type::Decimal(38, 0),
        Type::Decimal(..) => Type::Double,
        Type::String if ["NaN", "Infinity", "-Infinity", "inf", "-inf"].contains(&text) => Type::Double,
        Type::String if text.contains(['+', '-']) && text.contains(['e', 'E']) && text.parse::<f64>().is_ok() => {
            Type::Double
        }
        Type::String => match values::time(text, dialect) {
            Ok(_) | Err(Misfit::DateOrder) if text.contains(':') => Type::Timestamp,
            Ok(_) | Err(Misfit::DateOrder) => Type::Date,
            Err(_) => Type::String,
        },
        other => other,
    }
}

/// The narrowest type that holds a CSV field or a partition folder's value.
pub fn of_text(text: &str) -> Type {
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).map_or((unsigned, None), |(m, e)| (m, Some(e)));
    let (whole, fraction) = mantissa.split_once('.').map_or((mantissa, None), |(w, f)| (w, Some(f)));
    let digits = |part: &str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    let is_number = digits(whole) && fraction.is_none_or(digits) && (whole == "0" || !whole.starts_with('0'));
    let scale = fraction.map_or(0, str::len);
    let dated = text.as_bytes().get(4) == Some(&b'-');
    match exponent {
        _ if text.is_empty() => Type::Void,
        None if is_number && scale == 0 && text.parse::<i32>().is_ok() => Type::Integer,
        None if is_number && scale == 0 && text.parse::<i64>().is_ok() => Type::Long,
        None if is_number => Type::decimal((whole.len() + scale) as u64, scale as u64).unwrap_or(Type::String),
        Some(_) if is_number && fraction.is_some() && text.parse::<f64>().is_ok() => Type::Double,
        _ if text.eq_ignore_ascii_case("true") || text.eq_ignore_ascii_case("false") => Type::Boolean,
        _ if dated && text.len() == 10 && value::parse(text, &Type::Date).is_some() => Type::Date,
        _ if dated && value::parse(text, &Type::Timestamp).is_some() => Type::Timestamp,
        _ => Type::String,
    }
}

/// A type that holds the values of both, if there is one.
pub fn wider(a: &Type, b: &Type) -> Option<Type> {
    // Digits before and after the point.
    let digits = |kind: &Type| match kind {
        Type::Byte => Some((3, 0)),
        Type::Short => Some((5, 0)),
        Type::Integer => Some((10, 0)),
        Type::Long => Some((19, 0)),
        Type::Decimal(precision, scale) => Some((precision - scale, *scale)),
        _ => None,
    };
    let floating = |kind: &Type| matches!(kind, Type::Float | Type::Double);
    Some(match (a, b) {
        _ if a == b => a.clone(),
        (Type::Void, other) | (other, Type::Void) => other.clone(),
        (Type::Date, Type::Timestamp) | (Type::Timestamp, Type::Date) => Type::Timestamp,
        (Type::Struct(a), Type::Struct(b)) => Type::Struct(union(a, b).ok()?),
        (Type::Array { element: a, .. }, Type::Array { element: b, .. }) => {
            Type::Array { element: wider(a, b)?.into(), nullable: true }
        }
        _ if [a, b].iter().all(|kind| floating(kind) || digits(kind).is_some()) && (floating(a) || floating(b)) => {
            Type::Double
        }
        (Type::Decimal(..), _) | (_, Type::Decimal(..)) => {
            let ((a_whole, a_scale), (b_whole, b_scale)) = (digits(a)?, digits(b)?);
            let scale = a_scale.max(b_scale);
            Type::decimal((a_whole.max(b_whole) + scale).into(), scale.into()).ok()?
        }
        _ => (if digits(a)? > digits(b)? { a } else { b }).clone(),
    })
}

/// The fields of both, or the name of one whose two types do not go together.
pub fn union(a: &[Field], b: &[Field]) -> Result<Vec<Field>, String> {
    let mut fields = a.to_vec();
    for field in b {
        match find(&fields, &field.name) {
            Some(known) => {
                fields[known].kind = wider(&fields[known].kind, &field.kind).ok_or_else(|| field.name.clone())?
            }
            None => fields.push(field.clone()),
        }
    }
    Ok(fields)
}

fn add_members(fields: &mut Vec<Field>, object: &str, depth: usize, dialect: &Dialect) -> Result<(), String> {
    // Reading marks the record as malformed in its turn.
    let members =
        json::members(object).or_else(|cause| if dialect.keeps_malformed { Ok(Vec::new()) } else { Err(cause) })?;
    let mut likely = 0;
    for (name, value) in &members {
        let exact = (likely..fields.len()).chain(0..likely).find(|position| fields[*position].name == *name);
        let is_respelled =
            |(other, _): &(std::borrow::Cow<str>, &str)| other != name && other.to_lowercase() == name.to_lowercase();
        let position = match exact.or_else(|| find(fields, name)) {
            Some(_) if exact.is_none() && !dialect.is_landing && members.iter().any(is_respelled) => {
                return Err(format!("the key `{name}` is also spelled in another letter case"));
            }
            Some(position) => position,
            None if name.is_empty() => continue,
            None if fields.len() == KEYS => {
                return Err(format!("its objects have over {KEYS} different keys; declare a `schema` with a MAP"));
            }
            None => {
                fields.push(Field::new(name.as_ref(), Type::Void));
                fields.len() - 1
            }
        };
        add_json(&mut fields[position].kind, value, depth, dialect)?;
        likely = position + 1;
    }
    Ok(())
}

/// Values that no one type holds are kept as their JSON text. So is what lies too deep.
fn add_json(kind: &mut Type, value: &str, depth: usize, dialect: &Dialect) -> Result<(), String> {
    let seen = match value.bytes().next() {
        None | Some(b'n') => return Ok(()),
        Some(b't' | b'f') => Type::Boolean,
        Some(b'[') if depth < NESTING => Type::Array { element: Type::Void.into(), nullable: true },
        Some(b'{') if depth < NESTING => Type::Struct(Vec::new()),
        Some(b'"' | b'[' | b'{') => Type::String,
        _ if value.parse::<i64>().is_ok() => Type::Long,
        _ if value.contains(['.', 'e', 'E']) => Type::Double,
        _ if value.parse::<u64>().is_ok() && !dialect.is_landing => Type::Decimal(20, 0),
        _ if value.len() <= 38 => Type::Decimal(38, 0),
        _ => Type::String,
    };
    if *kind == Type::Void {
        *kind = seen.clone();
    }
    match (&mut *kind, &seen) {
        (Type::Array { element, .. }, Type::Array { .. }) => {
            json::elements(value)?.into_iter().try_for_each(|value| add_json(element, value, depth + 1, dialect))
        }
        (Type::Struct(fields), Type::Struct(_)) => add_members(fields, value, depth + 1, dialect),
        (kind, _) => {
            *kind = wider(kind, &seen).unwrap_or(Type::String);
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_text_loses_anything_to_its_type() {
        let expected = [
            ("007", Type::String),
            ("12e3", Type::String),
            ("-12", Type::Integer),
            ("3000000000", Type::Long),
            ("0.10", Type::Decimal(3, 2)),
            ("1.5e3", Type::Double),
            ("2030-01-02", Type::Date),
            ("2030-01-02 03:04:05", Type::Timestamp),
            ("01/02/2030", Type::String),
        ];
        for (text, kind) in expected {
            assert_eq!(of_text(text), kind, "{text}");
        }
        assert_eq!(wider(&Type::Integer, &Type::Decimal(3, 2)), Some(Type::Decimal(12, 2)));
        assert_eq!(wider(&Type::Integer, &Type::Date), None);
    }
}
