//! The schema of plain files. Every row is looked at, and a type is chosen only if it loses nothing:
//! `007` is a string, and `0.10` a decimal.

use super::text::{self, malformed};
use super::{Prefetch, footer};
use dredge_common::schema::{Field, Schema, Type, find};
use dredge_common::storage::Location;
use dredge_common::{Result, value};
use dredge_proto::Format;
use serde_json::Value;

/// Columns that hold nothing but nulls have the type `Void`.
pub fn schema(file: &Location, size: u64, format: Format) -> Result<Schema> {
    match format {
        Format::Parquet => Schema::from_arrow(footer(file, size, Prefetch::Footer)?.0.schema().fields()),
        Format::Csv { header, skips_empty_rows } => {
            let (names, records) = text::csv(file, size, header, skips_empty_rows)?;
            let mut fields: Vec<Field> = Vec::new();
            for name in names {
                if find(&fields, &name).is_some() {
                    return Err(malformed(file, format!("its header names the column `{name}` twice")));
                }
                fields.push(Field::new(name, Type::Void));
            }
            for record in records {
                for (field, text) in fields.iter_mut().zip(&record?).filter(|(field, _)| field.kind != Type::String) {
                    field.kind = wider(&field.kind, &of_text(text.trim())).unwrap_or(Type::String);
                }
            }
            Ok(Schema(fields))
        }
        Format::Json => {
            let mut kind = Type::Struct(Vec::new());
            for (index, record) in text::json(file, size)?.enumerate() {
                let value = serde_json::from_str(record?.get()).map_err(|error| error.to_string());
                let widened = value.and_then(|value| add_json(&mut kind, &value));
                widened.map_err(|cause| malformed(file, format!("record {}: {cause}", index + 1)))?;
            }
            Ok(Schema(if let Type::Struct(fields) = kind { fields } else { Vec::new() }))
        }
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

fn add_json(kind: &mut Type, value: &Value) -> Result<(), String> {
    let seen = match value {
        Value::Null => return Ok(()),
        Value::Bool(_) => Type::Boolean,
        Value::Number(number) if number.is_i64() => Type::Long,
        Value::Number(number) if number.is_u64() => Type::Decimal(20, 0),
        Value::Number(_) => Type::Double,
        Value::String(_) => Type::String,
        Value::Array(_) => Type::Array { element: Type::Void.into(), nullable: true },
        Value::Object(_) => Type::Struct(Vec::new()),
    };
    if *kind == Type::Void {
        *kind = seen.clone();
    }
    match (&mut *kind, value) {
        (Type::Array { element, .. }, Value::Array(values)) => {
            values.iter().try_for_each(|value| add_json(element, value))
        }
        (Type::Struct(fields), Value::Object(members)) => members.iter().try_for_each(|(name, value)| {
            let position = match fields.iter().position(|field| field.name == *name) {
                Some(position) => position,
                None if find(fields, name).is_some() => {
                    return Err(format!("the key `{name}` is also spelled in another letter case"));
                }
                None => {
                    fields.push(Field::new(name, Type::Void));
                    fields.len() - 1
                }
            };
            add_json(&mut fields[position].kind, value).map_err(|cause| format!("`{name}`: {cause}"))
        }),
        (kind, _) if kind.is_nested() || seen.is_nested() => Err(format!("it was {kind} before, and now is {seen}")),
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
