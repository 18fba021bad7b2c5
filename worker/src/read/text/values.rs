//! Numbers, truth values and times, as people spell them. Nothing here rounds or guesses.

use crate::functions::zone::Zone;
use arrow::compute::kernels::cast_utils::string_to_datetime;
use chrono::{FixedOffset, Month, NaiveDate, NaiveDateTime, NaiveTime};
use dredge_proto::Dialect;
use std::borrow::Cow;

/// Why a text is no value of a type.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Misfit {
    Spelling,
    /// The type would lose part of it.
    Inexact,
    /// Either of its first two numbers could be the month.
    DateOrder,
}

/// With a point for decimals, and a hyphen for minus.
pub fn number<'a>(text: &'a str, dialect: &Dialect) -> Result<Cow<'a, str>, Misfit> {
    let text: Cow<str> = text.strip_prefix('−').map_or(text.into(), |rest| format!("-{rest}").into());
    match dialect.has_decimal_comma {
        true if text.contains('.') => Err(Misfit::Spelling),
        true => Ok(text.replace(',', ".").into()),
        false => Ok(text),
    }
}

/// The number times ten to the `scale`, if that is whole.
pub fn scaled(number: &str, scale: i8) -> Result<i128, Misfit> {
    if let Some(whole) = number.parse::<i64>().ok().filter(|_| scale == 0) {
        return Ok(whole.into());
    }
    let (mantissa, exponent) = number.split_once(['e', 'E']).unwrap_or((number, "0"));
    let exponent: i16 = exponent.parse().map_err(|_| Misfit::Spelling)?;
    let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let digits = || whole.bytes().chain(fraction.bytes());
    if digits().next().is_none() || !digits().all(|digit| digit.is_ascii_digit()) {
        return Err(Misfit::Spelling);
    }
    let kept = (whole.len() as i64 + i64::from(exponent) + i64::from(scale)).max(0) as usize;
    let push = |value: i128, digit: u8| value.checked_mul(10)?.checked_add((digit - b'0').into());
    let value = digits().chain(std::iter::repeat(b'0')).take(kept).try_fold(0, push);
    let value = value.filter(|_| digits().skip(kept).all(|digit| digit == b'0')).ok_or(Misfit::Inexact)?;
    Ok(if mantissa.starts_with('-') { -value } else { value })
}

pub fn float<T: std::str::FromStr + Into<f64> + Copy>(number: &str) -> Result<T, Misfit> {
    let value: T = number.parse().map_err(|_| Misfit::Spelling)?;
    let overflows = value.into().is_infinite() && number.bytes().any(|byte| byte.is_ascii_digit());
    if overflows { Err(Misfit::Inexact) } else { Ok(value) }
}

pub fn truth(text: &str) -> Result<bool, Misfit> {
    let is_among = |words: [&str; 6]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    match (is_among(["true", "t", "yes", "y", "on", "1"]), is_among(["false", "f", "no", "n", "off", "0"])) {
        (false, false) => Err(Misfit::Spelling),
        (is_true, _) => Ok(is_true),
    }
}

/// A run of digits or of letters, and what follows.
fn word(text: &str) -> (&str, &str) {
    let is_number = text.starts_with(|c: char| c.is_ascii_digit());
    let is_other = |c: char| if is_number { !c.is_ascii_digit() } else { !c.is_ascii_alphabetic() };
    text.split_at(text.find(is_other).unwrap_or(text.len()))
}

/// The date that a text starts with, and the rest.
fn date(text: &str, is_day_first: Option<bool>) -> Result<(NaiveDate, &str), Misfit> {
    const BETWEEN: [char; 5] = ['-', '/', '.', ',', ' '];
    let (a, after_a) = word(text);
    let (b, rest) = word(after_a.trim_start_matches(BETWEEN));
    let is_numeric = after_a.starts_with(['-', '/', '.']) && after_a.get(..1) == rest.get(..1);
    let (c, rest) = word(rest.trim_start_matches(BETWEEN));
    let small = |word: &str| word.parse::<u32>().ok().filter(|_| word.len() <= 2);
    let named = |word: &str| word.parse::<Month>().ok().map(|month| month.number_from_month());
    let (year, month, day) = match (small(a), small(b)) {
        (None, month) if a.len() == 4 && named(a).is_none() => (a, month.filter(|_| is_numeric).or(named(b)), small(c)),
        (None, day) => (c, named(a), day),
        (day, None) => (c, named(b), day),
        (Some(x), Some(y)) if is_numeric && c.len() == 4 => {
            // Nobody who writes dates with dots puts the month first.
            let is_evident =
                (x > 12 || x == y || after_a.starts_with('.')).then_some(true).or((y > 12).then_some(false));
            let is_day_first = is_day_first.or(is_evident).ok_or(Misfit::DateOrder)?;
            if is_day_first { (c, Some(y), Some(x)) } else { (c, Some(x), Some(y)) }
        }
        _ => return Err(Misfit::Spelling),
    };
    let whole = || NaiveDate::from_ymd_opt(year.parse().ok().filter(|_| year.len() == 4)?, month?, day?);
    whole().map(|date| (date, rest)).ok_or(Misfit::Spelling)
}

/// In UTC, which is also the zone of a time that names none.
pub fn time(text: &str, dialect: &Dialect) -> Result<NaiveDateTime, Misfit> {
    time_assuming(0, text, dialect)
}

/// In microseconds. A time that names no zone is in `zone`.
pub fn instant(text: &str, dialect: &Dialect, zone: Zone) -> Result<i64, Misfit> {
    let time = time(text, dialect)?;
    let is_settled = matches!(zone, Zone::Fixed(0)) || time_assuming(3600, text, dialect)? == time;
    let micros = time.and_utc().timestamp_micros();
    Ok(if is_settled { micros } else { zone.instant(micros) })
}

/// In UTC. A time that names no zone is so many `seconds` ahead of it.
fn time_assuming(seconds: i32, text: &str, dialect: &Dialect) -> Result<NaiveDateTime, Misfit> {
    let offset = FixedOffset::east_opt(seconds).ok_or(Misfit::Spelling)?;
    let iso = |text: &str| string_to_datetime(&offset, text).ok().map(|time| time.naive_utc());
    if let Some(time) = (text.as_bytes().get(4) == Some(&b'-')).then(|| iso(text)).flatten() {
        return Ok(time);
    }
    let (date, rest) = date(text, dialect.is_day_first)?;
    let clock = rest.trim_start_matches(['T', ',', ' ']);
    if clock.is_empty() {
        return Ok(NaiveDateTime::from(date) - offset);
    }
    let patterns = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p"];
    let plain = patterns.iter().find_map(|pattern| NaiveTime::parse_from_str(clock, pattern).ok());
    let zoned = || match clock.split_at_checked(5)? {
        (minutes, zone) if !zone.starts_with(':') => iso(&format!("{date} {minutes}:00{zone}")),
        _ => iso(&format!("{date} {clock}")),
    };
    plain.map(|time| date.and_time(time) - offset).or_else(zoned).ok_or(Misfit::Spelling)
}
