//! Times written and read by Java's patterns, such as `yyyy-MM-dd`.

use super::call::Call;
use super::cast::cast;
use super::spell::{self, padded};
use super::time::remembering;
use super::zone::{self, DAY, HOUR, MINUTE, SECOND, Zone, number};
use super::{Gives, Kernel, TEXT, kernel};
use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{DataType, TimestampMicrosecondType as Micros};
use chrono::{Datelike, NaiveDate};
use dredge_common::{Result, fail};
use std::iter::Peekable;
use std::rc::Rc;
use std::str::Chars;

pub const DAYS: [&str; 7] = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];
const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];

pub fn kernels() -> Vec<Kernel> {
    vec![
        kernel("date_format", "zone instant text", TEXT, |call| {
            let (times, mut patterns) = (call.values::<Micros>(0), remembering(call, 1, Pattern::new));
            call.each_text(|row, out| patterns(row)?.write(out, times.at(row), call.zone).map(|()| true))
        }),
        // The third argument is a null of the wanted type.
        kernel("parse_time", "any text any", Gives::Like(2), |call| parse(call, false)),
        kernel("try_parse_time", "any text any", Gives::Like(2), |call| parse(call, true)),
    ]
}

fn parse(call: &Call, is_lenient: bool) -> Result<ArrayRef> {
    if !matches!(call.gives, DataType::Timestamp(..)) || call.args[0].data_type().is_temporal() {
        return cast(&call.full(0)?, call.gives, is_lenient);
    }
    let args = vec![cast(&call.args[0], &DataType::Utf8View, false)?, call.args[1].clone()];
    let call = Call { args, ..*call };
    let (texts, mut patterns) = (call.column(call.args[0].as_string_view()), remembering(&call, 1, Pattern::new));
    let (zone, has_zone) = (Zone::of(call.gives)?, matches!(call.gives, DataType::Timestamp(_, Some(_))));
    call.each::<Micros>(|row| match patterns(row)?.read(texts.at(row))? {
        Some((local, written)) => Ok(Some(written.filter(|_| has_zone).unwrap_or(zone).instant(local))),
        None if is_lenient => Ok(None),
        None => fail!(Data, "'{}' is not a time in the pattern '{}'", texts.at(row), call.text(1).at(row)),
    })
}

enum Piece {
    Plain(char),
    /// A letter, and how often it is repeated.
    Field(char, usize),
    Optional(Vec<Piece>),
}

pub struct Pattern {
    pieces: Vec<Piece>,
    is_readable: bool,
}

fn pieces(letters: &mut Peekable<Chars>, java: &str, depth: usize) -> Result<Vec<Piece>> {
    let (mut found, mut is_quoted) = (Vec::new(), false);
    while let Some(c) = letters.next() {
        match c {
            '\'' if letters.next_if_eq(&'\'').is_some() => found.push(Piece::Plain(c)),
            '\'' => is_quoted = !is_quoted,
            '[' if !is_quoted && depth < 32 => found.push(Piece::Optional(pieces(letters, java, depth + 1)?)),
            ']' if !is_quoted && depth > 0 => break,
            _ if is_quoted || !(c.is_ascii_alphabetic() || "[]#{}".contains(c)) => found.push(Piece::Plain(c)),
            _ => {
                let count = 1 + std::iter::from_fn(|| letters.next_if_eq(&c)).count();
                let most = match c {
                    'a' => 1,
                    'd' | 'H' | 'h' | 'K' | 'k' | 'm' | 's' => 2,
                    'D' | 'Q' | 'q' | 'X' | 'x' | 'Z' => 3,
                    'M' | 'L' | 'E' => 4,
                    'y' => 6,
                    'S' => 9,
                    _ => 0,
                };
                if count > most {
                    fail!(Request, "'{}' in the pattern '{java}' is not supported", c.to_string().repeat(count));
                }
                found.push(Piece::Field(c, count));
            }
        }
    }
    Ok(found)
}

/// What a text has given so far.
#[derive(Clone, Copy, Default)]
struct Fields {
    year: Option<i64>,
    month: Option<i64>,
    day: Option<i64>,
    day_of_year: Option<i64>,
    hour: Option<i64>,
    /// Within half a day.
    half_hour: Option<i64>,
    is_afternoon: Option<bool>,
    within_hour: i64,
    zone: Option<Zone>,
}

/// Takes one of the names off the front, in any letter case, and gives its place.
fn name<'a>(text: &mut &str, names: impl IntoIterator<Item = &'a str>) -> Option<i64> {
    let starts = |name: &str| text.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name));
    let (place, name) = (0..).zip(names).find(|(_, name)| starts(name))?;
    *text = &text[name.len()..];
    Some(place)
}

fn read_offset(text: &mut &str, letter: char, count: usize) -> Option<Zone> {
    if letter == 'X' && name(text, ["Z"]).is_some() {
        return Some(Zone::UTC);
    }
    let has_minutes = text.get(3..5).is_some_and(|minutes| minutes.bytes().all(|byte| byte.is_ascii_digit()));
    let length = match (letter, count) {
        ('X' | 'x', 3) => 6,
        ('X' | 'x', 1) if !has_minutes => 3,
        _ => 5,
    };
    let (written, rest) = text.split_at_checked(length)?;
    *text = rest;
    zone::offset(written).filter(|_| written.contains(':') == (length == 6)).map(Zone::Fixed)
}

impl Fields {
    fn read(&mut self, pieces: &[Piece], text: &mut &str) -> Option<()> {
        for piece in pieces {
            let (letter, count) = match piece {
                Piece::Plain(c) => {
                    *text = text.strip_prefix(|own: char| own.eq_ignore_ascii_case(c))?;
                    continue;
                }
                Piece::Optional(pieces) => {
                    let (mut fields, mut rest) = (*self, *text);
                    if fields.read(pieces, &mut rest).is_some() {
                        (*self, *text) = (fields, rest);
                    }
                    continue;
                }
                Piece::Field(letter, count) => (*letter, *count),
            };
            let mut within = |low: i64, high: i64| number(text, count, 2).filter(|value| (low..=high).contains(value));
            match (letter, count) {
                ('y', 2) => self.year = Some(2000 + within(0, 99)?),
                ('y', _) => self.year = Some(number(text, count, count.max(4))?),
                ('M' | 'L', 3) => self.month = Some(name(text, MONTHS.map(|month| &month[..3]))? + 1),
                ('M' | 'L', 4) => self.month = Some(name(text, MONTHS)? + 1),
                ('M' | 'L', _) => self.month = Some(within(1, 12)?),
                ('d', _) => self.day = Some(within(1, 31)?),
                ('D', _) => self.day_of_year = Some(number(text, count, 3)?),
                ('H', _) => self.hour = Some(within(0, 23)?),
                ('k', _) => self.hour = Some(within(1, 24)? % 24),
                ('h', _) => self.half_hour = Some(within(1, 12)? % 12),
                ('K', _) => self.half_hour = Some(within(0, 11)?),
                ('a', _) => self.is_afternoon = Some(name(text, ["AM", "PM"])? == 1),
                ('m', _) => self.within_hour += within(0, 59)? * MINUTE,
                ('s', _) => self.within_hour += within(0, 59)? * SECOND,
                ('S', _) if text.starts_with(|c: char| c.is_ascii_digit()) => {
                    self.within_hour += zone::fraction(text, count)
                }
                ('X' | 'x' | 'Z', _) => self.zone = Some(read_offset(text, letter, count)?),
                _ => return None,
            }
        }
        Some(())
    }

    /// Missing parts start from 1970-01-01.
    fn local(&self) -> Option<i64> {
        let year = self.year.unwrap_or(1970) as i32;
        let date = match self.day_of_year {
            Some(day) => NaiveDate::from_yo_opt(year, day as u32)?,
            None => NaiveDate::from_ymd_opt(year, self.month.unwrap_or(1) as u32, self.day.unwrap_or(1) as u32)?,
        };
        let hour = self.hour.unwrap_or(self.half_hour.unwrap_or(0) + 12 * i64::from(self.is_afternoon == Some(true)));
        let agrees = self.month.is_none_or(|month| month == i64::from(date.month()))
            && self.day.is_none_or(|day| day == i64::from(date.day()))
            && self.is_afternoon.is_none_or(|is_afternoon| is_afternoon == (hour >= 12));
        agrees.then(|| zone::days(date) * DAY + hour * HOUR + self.within_hour)
    }
}

fn write(pieces: &[Piece], out: &mut String, date: NaiveDate, time: i64, offset: i64) {
    for piece in pieces {
        let hour = time / HOUR;
        let named = |out: &mut String, name: &str, count| out.push_str(if count == 4 { name } else { &name[..3] });
        match *piece {
            Piece::Plain(c) => out.push(c),
            Piece::Optional(ref pieces) => write(pieces, out, date, time, offset),
            Piece::Field('y', 2) => padded(out, date.year().rem_euclid(100).into(), 2),
            Piece::Field('y', count) => spell::year(out, date.year(), count),
            Piece::Field('M' | 'L', count @ 3..) => named(out, MONTHS[date.month0() as usize], count),
            Piece::Field('E', count) => named(out, DAYS[date.weekday().num_days_from_monday() as usize], count),
            Piece::Field('Q' | 'q', 3) => out.push_str(["Q1", "Q2", "Q3", "Q4"][date.month0() as usize / 3]),
            Piece::Field('a', _) => out.push_str(if hour < 12 { "AM" } else { "PM" }),
            Piece::Field('S', count) => padded(out, time % SECOND * 1000 / 10i64.pow(9 - count as u32), count),
            Piece::Field('X', _) if offset == 0 => out.push('Z'),
            Piece::Field(letter @ ('X' | 'x' | 'Z'), count) => {
                let (count, minutes) = (if letter == 'Z' { 2 } else { count }, offset.abs() / MINUTE % 60);
                out.push(if offset < 0 { '-' } else { '+' });
                padded(out, offset.abs() / HOUR, 2);
                if count > 1 || minutes != 0 {
                    out.push_str(if count == 3 { ":" } else { "" });
                    padded(out, minutes, 2);
                }
            }
            Piece::Field(letter, count) => {
                let value = match letter {
                    'M' | 'L' => date.month().into(),
                    'd' => date.day().into(),
                    'D' => date.ordinal().into(),
                    'Q' | 'q' => date.quarter().into(),
                    'H' => hour,
                    'k' => (hour + 23) % 24 + 1,
                    'h' => (hour + 11) % 12 + 1,
                    'K' => hour % 12,
                    'm' => time / MINUTE % 60,
                    _ => time / SECOND % 60,
                };
                padded(out, value, count);
            }
        }
    }
}

impl Pattern {
    pub fn new(java: &str) -> Result<Rc<Self>> {
        let pieces = pieces(&mut java.chars().peekable(), java, 0)?;
        let is_readable = !pieces.iter().any(|piece| matches!(piece, Piece::Field('E' | 'Q' | 'q', _)));
        Ok(Rc::new(Self { pieces, is_readable }))
    }

    pub fn write(&self, out: &mut String, instant: i64, zone: Zone) -> Result<()> {
        let offset = zone.offset(instant);
        let local = instant.saturating_add(offset);
        write(&self.pieces, out, zone::date(local.div_euclid(DAY))?, local.rem_euclid(DAY), offset);
        Ok(())
    }

    /// The local time, and its zone if one is written.
    pub fn read(&self, mut text: &str) -> Result<Option<(i64, Option<Zone>)>> {
        if !self.is_readable {
            fail!(Request, "the letters E and Q are only for writing times");
        }
        let mut fields = Fields::default();
        let is_whole = fields.read(&self.pieces, &mut text).is_some() && text.is_empty();
        Ok(fields.local().filter(|_| is_whole).map(|local| (local, fields.zone)))
    }
}
