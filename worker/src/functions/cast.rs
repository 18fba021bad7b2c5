//! Spark's casts. Each gives null for a value that does not fit; a strict cast then finds and names it.

use super::spell::spell;
use super::types::{is_variant, timestamp};
use super::zone::{self, DAY, SECOND, Zone};
use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, PrimitiveArray, StringViewArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::*;
use dredge_common::schema::{Matching, conform_with};
use dredge_common::{Result, fail};
use std::fmt::Write;
use std::sync::Arc;

const SECONDS: DataType = DataType::Decimal128(38, 6);

/// Between any two types. If `is_lenient`, a value that does not fit becomes null.
pub fn cast(array: &ArrayRef, wanted: &DataType, is_lenient: bool) -> Result<ArrayRef> {
    match array.data_type() {
        have if have == wanted => Ok(array.clone()),
        have if is_variant(have) => super::variant::cast(array, wanted, is_lenient),
        have if have.is_nested() && wanted.is_string() => arrows(&spell(array)?, wanted, false),
        _ if is_lenient => conform_with(array, wanted, Matching::Position, &|array, wanted| atoms(array, wanted, true)),
        _ => conform_with(array, wanted, Matching::Position, &convert),
    }
}

/// Strictly, between two types that have no parts.
pub fn convert(array: &ArrayRef, wanted: &DataType) -> Result<ArrayRef> {
    let result = atoms(array, wanted, false)?;
    // NaN and the infinities are null as a decimal, even in ANSI mode.
    if result.logical_null_count() > array.logical_null_count()
        && let Some(row) = (0..array.len()).find(|row| {
            array.is_valid(*row) && result.is_null(*row) && !(wanted.is_decimal() && is_unbounded(array, *row))
        })
    {
        let value = spell(&array.slice(row, 1))?;
        let value: String = value.as_string_view().value(0).chars().take(100).collect();
        fail!(Data, "'{value}' cannot become {}; try_cast gives null instead", super::spark_name(wanted));
    }
    Ok(result)
}

/// Whether no decimal has more digits than this. What lies under a null counts too.
pub fn fits(decimals: &ArrayRef, precision: u8) -> bool {
    let limit = 10u128.saturating_pow(precision.into());
    decimals.as_primitive::<Decimal128Type>().values().iter().all(|units| units.unsigned_abs() < limit)
}

fn is_unbounded(array: &ArrayRef, row: usize) -> bool {
    array.as_primitive_opt::<Float64Type>().is_some_and(|numbers| !numbers.value(row).is_finite())
        || array.as_primitive_opt::<Float32Type>().is_some_and(|numbers| !numbers.value(row).is_finite())
}

fn arrows(array: &dyn Array, wanted: &DataType, safe: bool) -> Result<ArrayRef> {
    Ok(cast_with_options(array, wanted, &CastOptions { safe, ..Default::default() })?)
}

/// The microseconds of a timestamp or a duration.
pub fn micros(array: &dyn Array) -> Result<PrimitiveArray<Int64Type>> {
    let kind = match array.data_type() {
        DataType::Timestamp(_, zone) => DataType::Timestamp(TimeUnit::Microsecond, zone.clone()),
        _ => DataType::Duration(TimeUnit::Microsecond),
    };
    Ok(arrows(&arrows(array, &kind, false)?, &DataType::Int64, false)?.as_primitive().clone())
}

fn times(micros: PrimitiveArray<Int64Type>, wanted: &DataType) -> Result<ArrayRef> {
    let zone = if let DataType::Timestamp(_, zone) = wanted { zone.as_deref() } else { None };
    arrows(&micros.reinterpret_cast::<TimestampMicrosecondType>().with_data_type(timestamp(zone)), wanted, false)
}

fn atoms(array: &ArrayRef, wanted: &DataType, safe: bool) -> Result<ArrayRef> {
    use DataType::*;
    match (array.data_type(), wanted) {
        (have, _) if have == wanted => Ok(array.clone()),
        (Dictionary(_, values), _) => atoms(&arrows(array, values, safe)?, wanted, safe),
        // Arrow's direct cast drops the high bits.
        (Decimal256(..), _) if wanted.is_integer() => arrows(&arrows(array, &Decimal128(38, 0), safe)?, wanted, safe),
        (have, _) if have.is_string() && !wanted.is_string() && !wanted.is_binary() => {
            read(arrows(array, &Utf8View, safe)?.as_string_view(), wanted, safe)
        }
        (have, _) if wanted.is_string() && !have.is_string() => arrows(&spell(array)?, wanted, safe),
        (Timestamp(_, Some(_)), Timestamp(_, Some(_))) => times(micros(array)?, wanted),
        (have @ Timestamp(..), Timestamp(..)) => {
            let (from, to) = (Zone::of(have)?, Zone::of(wanted)?);
            times(micros(array)?.unary(|time| to.instant(from.local(time))), wanted)
        }
        (have @ Timestamp(..), Date32) => {
            let zone = Zone::of(have)?;
            Ok(Arc::new(micros(array)?.unary::<_, Date32Type>(|time| zone.local(time).div_euclid(DAY) as i32)))
        }
        (Date32, Timestamp(..)) => {
            let (zone, days) = (Zone::of(wanted)?, array.as_primitive::<Date32Type>());
            times(days.unary_opt(|day| Some(zone.instant(i64::from(day).checked_mul(DAY)?))), wanted)
        }
        // As a number, a time counts seconds.
        (Timestamp(..), _) if wanted.is_integer() => {
            arrows(&micros(array)?.unary::<_, Int64Type>(|time| time.div_euclid(SECOND)), wanted, safe)
        }
        (Timestamp(..) | Duration(_), _) if wanted.is_numeric() => {
            arrows(&micros(array)?.unary::<_, Decimal128Type>(i128::from).with_data_type(SECONDS), wanted, safe)
        }
        (have, Timestamp(..)) if have.is_floating() => {
            let seconds = arrows(array, &Float64, safe)?;
            let whole = |seconds: f64| seconds.is_finite().then_some((seconds * 1e6) as i64);
            times(seconds.as_primitive::<Float64Type>().unary_opt(whole), wanted)
        }
        (have, Timestamp(..)) if have.is_numeric() => {
            let seconds = arrows(array, &Decimal128(38, 18), safe)?;
            let whole = |seconds: i128| i64::try_from(seconds / 10i128.pow(12)).ok();
            times(seconds.as_primitive::<Decimal128Type>().unary_opt(whole), wanted)
        }
        // Intervals of months only ever meet each other, so any length of a month will do.
        (Interval(IntervalUnit::MonthDayNano), Duration(TimeUnit::Microsecond)) => {
            let length = |interval: IntervalMonthDayNano| {
                let days = i64::from(interval.months) * 30 + i64::from(interval.days);
                days.checked_mul(DAY)?.checked_add(interval.nanoseconds / 1000)
            };
            let intervals = array.as_primitive::<IntervalMonthDayNanoType>();
            Ok(Arc::new(intervals.unary_opt::<_, DurationMicrosecondType>(length)))
        }
        // By its shortest text: 1.005 is a little less in binary.
        (have, Decimal128(precision, scale)) if have.is_floating() => {
            let (numbers, mut text) = (arrows(array, &Float64, safe)?, String::new());
            let decimals = numbers.as_primitive::<Float64Type>().iter().map(|number| {
                text.clear();
                write!(text, "{:e}", number?).ok()?;
                read_decimal(&text, *precision, *scale)
            });
            Ok(Arc::new(decimals.collect::<PrimitiveArray<Decimal128Type>>().with_data_type(wanted.clone())))
        }
        (Decimal128(_, have), Decimal128(precision, scale)) if have == scale && fits(array, *precision) => {
            Ok(Arc::new(array.as_primitive::<Decimal128Type>().clone().with_data_type(wanted.clone())))
        }
        (Decimal128(..), Boolean) => {
            Ok(Arc::new(BooleanArray::from_unary(array.as_primitive::<Decimal128Type>(), |units| units != 0)))
        }
        (Boolean, Decimal128(..)) => arrows(&arrows(array, &Int8, safe)?, wanted, safe),
        // Dividing gives the nearest double only while both sides are exact.
        (Decimal128(precision, scale), Float64) if *precision > 15 && *scale > 0 => {
            let power = 10f64.powi((*scale).into());
            let nearest = |units: i128| match units.unsigned_abs() < 1 << 53 && *scale <= 22 {
                true => units as i64 as f64 / power,
                false => format!("{units}e-{scale}").parse().unwrap_or(f64::NAN),
            };
            Ok(Arc::new(array.as_primitive::<Decimal128Type>().unary::<_, Float64Type>(nearest)))
        }
        _ => arrows(array, wanted, safe),
    }
}

#[inline]
pub fn trimmed(text: &str) -> &str {
    text.trim_matches(|c: char| c <= ' ' || c == '\u{7f}')
}

fn read(texts: &StringViewArray, wanted: &DataType, safe: bool) -> Result<ArrayRef> {
    fn each<T: ArrowPrimitiveType>(
        texts: &StringViewArray,
        read: impl Fn(&str) -> Option<T::Native>,
    ) -> PrimitiveArray<T> {
        texts.iter().map(|text| read(trimmed(text?))).collect()
    }
    // Java lets a number end in the letter of its type.
    fn float<T: std::str::FromStr>(text: &str) -> Option<T> {
        let bare = || text.strip_suffix(['d', 'D', 'f', 'F']).filter(|bare| !bare.ends_with(char::is_alphabetic));
        text.parse().ok().or_else(|| bare()?.parse().ok())
    }
    Ok(match wanted {
        DataType::Int32 => Arc::new(each::<Int32Type>(texts, |text| text.parse().ok())),
        _ if wanted.is_integer() => arrows(&each::<Int64Type>(texts, |text| text.parse().ok()), wanted, true)?,
        DataType::Float32 => Arc::new(each::<Float32Type>(texts, float)),
        DataType::Float64 => Arc::new(each::<Float64Type>(texts, float)),
        DataType::Decimal128(precision, scale) => Arc::new(
            each::<Decimal128Type>(texts, |text| read_decimal(text, *precision, *scale)).with_data_type(wanted.clone()),
        ),
        DataType::Date32 => Arc::new(each::<Date32Type>(texts, |text| Some(zone::read_date(text)?.0 as i32))),
        // A time without a zone is the one that is written, whatever zone follows it.
        DataType::Timestamp(_, None) => times(each(texts, |text| Some(zone::read_time(text)?.0)), wanted)?,
        DataType::Timestamp(..) => {
            let own = Zone::of(wanted)?;
            let instant = |text: &str| zone::read_time(text).map(|(local, zone)| zone.unwrap_or(own).instant(local));
            times(each(texts, instant), wanted)?
        }
        DataType::Boolean => {
            let flag = |text: &str| {
                let is = |words: [&str; 5]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
                let is_true = is(["true", "t", "yes", "y", "1"]);
                (is_true || is(["false", "f", "no", "n", "0"])).then_some(is_true)
            };
            Arc::new(texts.iter().map(|text| flag(trimmed(text?))).collect::<BooleanArray>())
        }
        _ => arrows(texts, wanted, safe)?,
    })
}

/// In units of the scale, rounded half away from zero.
pub fn read_decimal(text: &str, precision: u8, scale: i8) -> Option<i128> {
    let (mantissa, exponent) = match text.bytes().position(|byte| byte | 0x20 == b'e') {
        Some(at) => (&text[..at], text[at + 1..].parse::<i32>().ok()?),
        None => (text, 0),
    };
    let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let (count, kept) =
        ((whole.len() + fraction.len()) as i64, whole.len() as i64 + i64::from(exponent) + i64::from(scale));
    let mut units = 0u128;
    for (place, digit) in (0..).zip(whole.bytes().chain(fraction.bytes())) {
        let digit = digit.checked_sub(b'0').filter(|digit| *digit < 10)?;
        if place < kept {
            units = units.checked_mul(10)?.checked_add(digit.into())?;
        } else if place == kept && digit >= 5 {
            units = units.checked_add(1)?;
        }
    }
    if units != 0 && kept > count {
        units = units.checked_mul(10u128.checked_pow(u32::try_from(kept - count).ok()?)?)?;
    }
    let fits = count > 0 && units < 10u128.pow(precision.into());
    fits.then(|| if text.starts_with('-') { -(units as i128) } else { units as i128 })
}
