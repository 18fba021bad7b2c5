//! Values as text, the way Spark casts them to STRING.

use super::call::{span, strings};
use super::cast::micros;
use super::zone::{self, DAY, HOUR, MINUTE, SECOND, Zone};
use arrow::array::{Array, ArrayRef, AsArray, StringViewArray};
use arrow::datatypes::{DataType, Date32Type, Float32Type, Float64Type};
use chrono::Datelike;
use dredge_common::Result;
use std::fmt::Write;

/// A number that is not negative, with zeros before it.
#[inline]
pub fn padded(text: &mut String, mut number: i64, width: usize) {
    let (mut digits, mut start) = ([b'0'; 20], 20);
    while number > 0 {
        start -= 1;
        digits[start] += (number % 10) as u8;
        number /= 10;
    }
    text.extend(digits[start.min(20 - width.clamp(1, 20))..].iter().map(|digit| char::from(*digit)));
}

pub fn year(text: &mut String, year: i32, width: usize) {
    if year < 0 || (year > 9999 && width >= 4) {
        text.push(if year < 0 { '-' } else { '+' });
    }
    padded(text, year.abs().into(), width);
}

pub fn date(text: &mut String, days: i64) -> Result<()> {
    let date = zone::date(days)?;
    year(text, date.year(), 4);
    for part in [date.month(), date.day()] {
        text.push('-');
        padded(text, part.into(), 2);
    }
    Ok(())
}

fn time_of_day(text: &mut String, time: i64) {
    for (part, mark) in [(time / HOUR, ' '), (time / MINUTE % 60, ':'), (time / SECOND % 60, ':')] {
        text.push(mark);
        padded(text, part, 2);
    }
    if time % SECOND != 0 {
        text.push('.');
        padded(text, time % SECOND, 6);
        text.truncate(text.trim_end_matches('0').len());
    }
}

/// As Java prints a float or a double.
pub fn float<T: Into<f64> + Copy + std::fmt::Debug + std::fmt::LowerExp>(text: &mut String, number: T) {
    let size = number.into().abs();
    let _ = if size.is_infinite() {
        write!(text, "{}Infinity", if number.into() < 0.0 { "-" } else { "" })
    } else if size == 0.0 || size.is_nan() || (1e-3..1e7).contains(&size) {
        write!(text, "{number:?}")
    } else {
        let shortest = format!("{number:e}");
        text.write_str(&shortest.replace('e', if shortest.contains('.') { "E" } else { ".0E" }))
    };
}

fn part(texts: &StringViewArray, row: usize) -> &str {
    if texts.is_valid(row) { texts.value(row) } else { "null" }
}

/// Writes the items between the first and the last of the marks, with the second between them.
pub fn enclosed<T>(
    text: &mut String,
    [open, comma, close]: [&str; 3],
    items: impl IntoIterator<Item = T>,
    mut write: impl FnMut(&mut String, T),
) {
    text.push_str(open);
    for (position, item) in items.into_iter().enumerate() {
        text.push_str(if position == 0 { "" } else { comma });
        write(text, item);
    }
    text.push_str(close);
}

/// `write` is called for the rows that are not null.
pub fn each(array: &dyn Array, mut write: impl FnMut(usize, &mut String) -> Result<()>) -> Result<ArrayRef> {
    strings(array.len(), |row, text| if array.is_valid(row) { write(row, text).map(|()| true) } else { Ok(false) })
}

/// The result holds string views.
pub fn spell(array: &ArrayRef) -> Result<ArrayRef> {
    let plain = |write: &dyn Fn(usize, &mut String)| {
        each(array, |row, text| {
            write(row, text);
            Ok(())
        })
    };
    match array.data_type() {
        DataType::Float32 => plain(&|row, text| float(text, array.as_primitive::<Float32Type>().value(row))),
        DataType::Float64 => plain(&|row, text| float(text, array.as_primitive::<Float64Type>().value(row))),
        DataType::Date32 => {
            let days = array.as_primitive::<Date32Type>();
            each(array, |row, text| date(text, days.value(row).into()))
        }
        kind @ DataType::Timestamp(..) => {
            let (times, zone) = (micros(array)?, Zone::of(kind)?);
            each(array, |row, text| {
                let local = zone.local(times.value(row));
                date(text, local.div_euclid(DAY)).map(|()| time_of_day(text, local.rem_euclid(DAY)))
            })
        }
        DataType::Duration(_) => {
            let lengths = micros(array)?;
            plain(&|row, text| {
                let length = lengths.value(row);
                let _ = write!(text, "INTERVAL '{}{}", if length < 0 { "-" } else { "" }, (length / DAY).abs());
                time_of_day(text, (length % DAY).abs());
                text.push_str("' DAY TO SECOND");
            })
        }
        DataType::Interval(_) => {
            dredge_common::fail!(Request, "an interval of this kind cannot become a string; add it to a date or a time")
        }
        kind if super::is_variant(kind) => super::variant::cast(array, &DataType::Utf8View, false),
        DataType::List(_) => {
            let (offsets, values) = (array.as_list::<i32>().value_offsets(), spell(array.as_list::<i32>().values())?);
            let values = values.as_string_view();
            plain(&|row, text| {
                enclosed(text, ["[", ", ", "]"], span(offsets, row), |text, at| *text += part(values, at))
            })
        }
        DataType::Map(..) => {
            let map = array.as_map();
            let (keys, values) = (spell(map.keys())?, spell(map.values())?);
            let entry = |text: &mut String, at| {
                text.extend([part(keys.as_string_view(), at), " -> ", part(values.as_string_view(), at)]);
            };
            plain(&|row, text| enclosed(text, ["{", ", ", "}"], span(map.value_offsets(), row), entry))
        }
        DataType::Struct(_) => {
            let fields = array.as_struct().columns().iter().map(spell).collect::<Result<Vec<_>>>()?;
            plain(&|row, text| {
                enclosed(text, ["{", ", ", "}"], &fields, |text, field| *text += part(field.as_string_view(), row));
            })
        }
        _ => Ok(arrow::compute::cast(array, &DataType::Utf8View)?),
    }
}
