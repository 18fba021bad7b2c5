//! Spark's readings and spellings of single values.

use arrow::array::{ArrayRef, AsArray, StringViewArray};
use arrow::datatypes::DataType;
use chrono::format::{Parsed, StrftimeItems};
use dredge_common::{Error, Kind, Result};
use std::borrow::Cow;
use std::sync::Arc;

/// A double as Java prints it, given Rust's shortest exponent form.
pub fn java_style(shortest: &str, number: f64) -> String {
    match shortest.split_once('e') {
        _ if number.is_infinite() => shortest.replace("inf", "Infinity"),
        Some((mantissa, exponent)) if number != 0.0 && !(1e-3..1e7).contains(&number.abs()) => {
            format!("{mantissa}{}E{exponent}", if mantissa.contains('.') { "" } else { ".0" })
        }
        _ => format!("{:?}", shortest.parse::<f64>().unwrap_or(number)),
    }
}

/// Text in the form in which Arrow reads it as `wanted`. Spark also takes a date without its day, a
/// date with a time after it, and a time without its seconds.
pub fn tidied<'a>(text: &'a str, wanted: &DataType) -> Cow<'a, str> {
    let text = text.trim();
    let (date, time) = text.split_once([' ', 'T']).unwrap_or((text, ""));
    let is_whole = date.len() == 10 && (time.is_empty() || time.len() >= 8);
    match wanted {
        DataType::Date32 if is_whole => date.into(),
        // A time without a zone is the one that is written, whatever zone follows it.
        DataType::Timestamp(_, None) if is_whole && let Some(zone) = time.find(['Z', '+', '-', ' ']) => {
            text[..11 + zone].into()
        }
        DataType::Date32 | DataType::Timestamp(..)
            if !is_whole && date.split('-').next().is_some_and(|year| year.len() == 4) =>
        {
            let padded = |text: &str, separator: &str, missing: &str| {
                let parts = text.split(separator).filter(|_| !text.is_empty()).chain(std::iter::repeat(missing));
                parts
                    .take(text.split(separator).count().max(3))
                    .map(|part| format!("{part:0>2}"))
                    .collect::<Vec<_>>()
                    .join(separator)
            };
            let date = padded(date, "-", "1");
            if *wanted == DataType::Date32 { date } else { format!("{date} {}", padded(time, ":", "0")) }.into()
        }
        _ => text.into(),
    }
}

pub fn initcap(texts: &ArrayRef) -> ArrayRef {
    let word =
        |word: &str| word.chars().take(1).flat_map(char::to_uppercase).chain(word.chars().skip(1)).collect::<String>();
    let capitalised = |text: &str| text.to_lowercase().split(' ').map(word).collect::<Vec<_>>().join(" ");
    Arc::new(texts.as_string_view().iter().map(|text| text.map(capitalised)).collect::<StringViewArray>())
}

/// Reads times by a `chrono` pattern, and spells them in ISO form. Missing parts start from 1970-01-01.
pub fn parse_times(texts: &ArrayRef, pattern: &str) -> Result<ArrayRef> {
    let parse = |text: &str| {
        let mut parsed = Parsed::new();
        chrono::format::parse(&mut parsed, text, StrftimeItems::new(pattern)).ok()?;
        if parsed.ordinal().is_none() {
            let _ = (parsed.set_month(1), parsed.set_day(1));
        }
        if parsed.hour_mod_12().is_none() {
            parsed.set_hour(0).ok()?;
        }
        let _ = (parsed.set_year(1970), parsed.set_ampm(false), parsed.set_minute(0), parsed.set_second(0));
        let time = parsed.to_naive_date().ok()?.and_time(parsed.to_naive_time().ok()?);
        Some(format!("{time:?}{}", parsed.to_fixed_offset().map(|offset| offset.to_string()).unwrap_or_default()))
    };
    let read = |text| {
        parse(text).ok_or_else(|| Error::new(Kind::Data, format!("'{text}' is not a time in the given pattern")))
    };
    Ok(Arc::new(
        texts.as_string_view().iter().map(|text| text.map(read).transpose()).collect::<Result<StringViewArray>>()?,
    ))
}

/// Rounds the number as it is printed, half away from zero: 1.005 is a little less in binary.
pub fn round(number: f64, digits: i64) -> f64 {
    let shifted = |number: f64, by: i64| {
        let text = format!("{number:e}");
        text.split_once('e').and_then(|(mantissa, exponent)| {
            format!("{mantissa}e{}", exponent.parse::<i64>().ok()? + by).parse::<f64>().ok()
        })
    };
    let rounded = shifted(number, digits)
        .filter(|scaled| scaled.abs() < 1e15)
        .and_then(|scaled| shifted(scaled.round(), -digits));
    rounded.unwrap_or(number)
}
