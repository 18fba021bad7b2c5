//! Time zones and the calendar, by Java's rules. Times count microseconds from 1970: an *instant* in
//! UTC, a *local* time on some wall clock.

use arrow::datatypes::DataType;
use chrono::{DateTime, Datelike, Months, NaiveDate, Offset, TimeZone};
use chrono_tz::Tz;
use dredge_common::{Error, Kind, Result};

pub const SECOND: i64 = 1_000_000;
pub const MINUTE: i64 = 60 * SECOND;
pub const HOUR: i64 = 60 * MINUTE;
pub const DAY: i64 = 24 * HOUR;

/// The days from the year 1 to 1970.
const EPOCH: i64 = 719_163;

/// Java's short names that the zone database lacks.
const SHORT_NAMES: [(&str, &str); 8] = [
    ("PST", "America/Los_Angeles"),
    ("CST", "America/Chicago"),
    ("IST", "Asia/Kolkata"),
    ("JST", "Asia/Tokyo"),
    ("AET", "Australia/Sydney"),
    ("CTT", "Asia/Shanghai"),
    ("ECT", "Europe/Paris"),
    ("BET", "America/Sao_Paulo"),
];

#[derive(Debug, Clone, Copy)]
pub enum Zone {
    Fixed(i64),
    Named(Tz),
}

pub fn out_of_range() -> Error {
    Error::new(Kind::Data, "a date or a time is out of range")
}

#[inline]
pub fn date(days: i64) -> Result<NaiveDate> {
    let days = i32::try_from(days.saturating_add(EPOCH)).ok();
    days.and_then(NaiveDate::from_num_days_from_ce_opt).ok_or_else(out_of_range)
}

#[inline]
pub fn days(date: NaiveDate) -> i64 {
    i64::from(date.num_days_from_ce()) - EPOCH
}

#[inline]
pub fn midnight(days: i64) -> Result<i64> {
    days.checked_mul(DAY).ok_or_else(out_of_range)
}

/// A day past the end of the month becomes its last.
pub fn add_months(day: i64, months: i64) -> Result<i64> {
    let (start, count) = (date(day)?, Months::new(months.unsigned_abs().min(u32::MAX.into()) as u32));
    let moved = if months < 0 { start.checked_sub_months(count) } else { start.checked_add_months(count) };
    moved.map(days).ok_or_else(out_of_range)
}

/// `+1`, `-08`, `+0530`, `+5:30` or `+05:30:00`
pub fn offset(text: &str) -> Option<i64> {
    let (sign, rest) =
        text.strip_prefix('+').map(|rest| (1, rest)).or(text.strip_prefix('-').map(|rest| (-1, rest)))?;
    let number = |part: &str| part.parse::<u32>().ok().filter(|_| part.starts_with(|c: char| c.is_ascii_digit()));
    let parts = match rest.len() {
        _ if rest.contains(':') => rest.split(':').map(number).collect::<Option<Vec<_>>>()?,
        1 | 2 => vec![number(rest)?],
        4 | 6 => (0..rest.len()).step_by(2).map(|at| number(rest.get(at..at + 2)?)).collect::<Option<_>>()?,
        _ => return None,
    };
    let total: i64 = parts.iter().zip([HOUR, MINUTE, SECOND]).map(|(part, unit)| i64::from(*part % 60) * unit).sum();
    (parts.len() <= 3 && parts.iter().all(|part| *part < 60) && total <= 18 * HOUR).then_some(sign * total)
}

/// The zone database ends with 2099. A later day is looked up in a year that has the same calendar.
fn within_rules(instant: i64) -> i64 {
    let Some(day) = Some(instant).filter(|at| *at >= 47_482 * DAY).and_then(|at| date(at / DAY).ok()) else {
        return instant;
    };
    let mut twins = (2070..2099).filter_map(|year| NaiveDate::from_ymd_opt(year, day.month(), day.day()));
    twins.find(|twin| twin.weekday() == day.weekday()).map_or(instant, |twin| days(twin) * DAY + instant % DAY)
}

impl Zone {
    pub const UTC: Self = Self::Fixed(0);

    pub fn named(name: &str) -> Option<Self> {
        let rest = ["UTC", "GMT", "UT"].iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name);
        if name == "Z" || (rest.is_empty() && !name.is_empty()) {
            return Some(Self::UTC);
        }
        offset(rest).map(Self::Fixed).or_else(|| {
            let full = SHORT_NAMES.iter().find(|(short, _)| *short == name).map_or(name, |(_, full)| full);
            full.parse().ok().map(Self::Named)
        })
    }

    pub fn required(name: &str) -> Result<Self> {
        let unknown = || format!("'{name}' is not a time zone; write one like Europe/Paris or +02:00");
        Self::named(name).ok_or_else(|| Error::new(Kind::Data, unknown()))
    }

    /// In which a value of this type reads as its local time.
    pub fn of(kind: &DataType) -> Result<Self> {
        if let DataType::Timestamp(_, Some(name)) = kind { Self::required(name) } else { Ok(Self::UTC) }
    }

    #[inline]
    pub fn offset(self, instant: i64) -> i64 {
        match self {
            Self::Fixed(offset) => offset,
            Self::Named(zone) => DateTime::from_timestamp_micros(within_rules(instant)).map_or(0, |at| {
                i64::from(zone.offset_from_utc_datetime(&at.naive_utc()).fix().local_minus_utc()) * SECOND
            }),
        }
    }

    #[inline]
    pub fn local(self, instant: i64) -> i64 {
        instant.saturating_add(self.offset(instant))
    }

    /// A time that the clocks skip moves on by the gap, and one that they repeat is the earlier.
    #[inline]
    pub fn instant(self, local: i64) -> i64 {
        let (before, after) = (self.offset(local.saturating_sub(DAY)), self.offset(local.saturating_add(DAY)));
        let holds = |offset: i64| self.offset(local.saturating_sub(offset)) == offset;
        local.saturating_sub(if before == after || holds(before) || !holds(after) { before } else { after })
    }

    /// Changes the local time of an instant, and keeps its offset if the new time can have it.
    pub fn adjust(self, instant: i64, change: impl FnOnce(i64) -> Result<i64>) -> Result<i64> {
        let offset = self.offset(instant);
        let local = change(instant.saturating_add(offset))?;
        let kept = local.saturating_sub(offset);
        Ok(if self.offset(kept) == offset { kept } else { self.instant(local) })
    }

    /// Months and whole days move the wall clock; the rest is time that passes.
    pub fn add(self, mut instant: i64, months: i64, micros: i64) -> Result<i64> {
        let sum = |a: i64, b: i64| a.checked_add(b).ok_or_else(out_of_range);
        if months != 0 {
            instant =
                self.adjust(instant, |at| sum(midnight(add_months(at.div_euclid(DAY), months)?)?, at.rem_euclid(DAY)))?;
        }
        sum(self.adjust(instant, |local| sum(local, micros - micros % DAY))?, micros % DAY)
    }
}

/// Takes a number of so many digits off the front.
#[inline]
pub fn number(text: &mut &str, least: usize, most: usize) -> Option<i64> {
    let count = text.bytes().take(most).take_while(u8::is_ascii_digit).count();
    let (digits, rest) = text.split_at(count);
    *text = rest;
    (count >= least).then(|| digits.bytes().fold(0, |value, digit| value * 10 + i64::from(digit - b'0')))
}

/// Takes the digits of a second's fraction off the front.
pub fn fraction(text: &mut &str, most: usize) -> i64 {
    let count = text.bytes().take(most).take_while(u8::is_ascii_digit).count();
    let micros = number(&mut &text[..count], 0, 6).unwrap_or(0) * 10i64.pow(6 - count.min(6) as u32);
    *text = &text[count..];
    micros
}

#[inline]
pub fn skip(text: &mut &str, mark: char) -> bool {
    text.strip_prefix(mark).map(|rest| *text = rest).is_some()
}

/// Reads `y`, `y-m` or `y-m-d`. Only the last may have a space or a T after it, and the text after that.
pub fn read_date(mut text: &str) -> Option<(i64, Option<&str>)> {
    let text = &mut text;
    let sign = if skip(text, '-') { -1 } else { (skip(text, '+'), 1).1 };
    let year = sign * number(text, 4, 7)?;
    let mut part = || if skip(text, '-') { number(text, 1, 2).map(Some) } else { Some(None) };
    let (month, day) = (part()?, part()?);
    let date = NaiveDate::from_ymd_opt(year as i32, month.unwrap_or(1) as u32, day.unwrap_or(1) as u32)?;
    let rest = text.strip_prefix([' ', 'T']).filter(|_| day.is_some());
    (text.is_empty() || rest.is_some()).then(|| (days(date), rest))
}

/// The local time, and its zone if one is written.
pub fn read_time(text: &str) -> Option<(i64, Option<Zone>)> {
    let (day, rest) = read_date(text)?;
    let mut local = day * DAY;
    let Some(mut rest) = rest else { return Some((local, None)) };
    for (unit, limit) in [(HOUR, 24), (MINUTE, 60), (SECOND, 60)] {
        local += number(&mut rest, 1, 2).filter(|part| *part < limit)? * unit;
        if rest.is_empty() {
            return Some((local, None));
        } else if unit != SECOND && !skip(&mut rest, ':') {
            return None;
        }
    }
    if skip(&mut rest, '.') {
        local += fraction(&mut rest, usize::MAX);
    }
    Some((local, if rest.is_empty() { None } else { Some(Zone::named(rest.trim())?) }))
}
