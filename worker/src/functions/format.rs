//! `format_string`, as Java's formatter does it.

use super::call::{Call, length, strings};
use super::cast::cast;
use super::numbers::{fixed, grouped};
use super::time::remembering;
use super::zone::{number, skip};
use super::{Kernel, TEXT, kernel};
use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::DataType;
use dredge_common::{Error, Kind, Result, fail};
use std::rc::Rc;

pub fn kernels() -> Vec<Kernel> {
    vec![kernel("format_string", "text any...", TEXT, format)]
}

/// `%[argument$][flags][width][.precision]letter`
struct Slot {
    argument: usize,
    flags: String,
    width: usize,
    precision: Option<usize>,
    letter: char,
}

/// Plain texts, each with the slot that follows it.
type Pieces = Rc<[(String, Option<Slot>)]>;

fn slot(rest: &mut &str, used: &mut usize) -> Option<Slot> {
    let mut ahead = *rest;
    let named = number(&mut ahead, 1, 4).filter(|_| skip(&mut ahead, '$'));
    let text = if named.is_some() { ahead } else { *rest };
    let (flags, mut text) = text.split_at(text.find(|c| !"-+0, ".contains(c))?);
    let width = number(&mut text, 0, 4)? as usize;
    let precision = if skip(&mut text, '.') { Some(number(&mut text, 1, 2)? as usize) } else { None };
    let letter = text.chars().next().filter(|letter| "sSbdxXof".contains(*letter))?;
    (*rest, *used) = (&text[1..], *used + usize::from(named.is_none()));
    let argument = named.map_or(*used, |named| named as usize).checked_sub(1)?;
    Some(Slot { argument, flags: flags.into(), width, precision, letter })
}

fn pieces(pattern: &str) -> Result<Pieces> {
    let (mut pieces, mut rest, mut used) = (Vec::new(), pattern, 0);
    while let Some((plain, after)) = rest.split_once('%') {
        rest = after;
        pieces.push(if skip(&mut rest, '%') {
            (format!("{plain}%"), None)
        } else if skip(&mut rest, 'n') {
            (format!("{plain}\n"), None)
        } else if let Some(slot) = slot(&mut rest, &mut used) {
            (plain.into(), Some(slot))
        } else {
            fail!(Request, "the format '{pattern}' is not supported; it may have %s, %b, %d, %x, %o and %f")
        });
    }
    pieces.push((rest.into(), None));
    Ok(pieces.into())
}

impl Slot {
    /// Of a value that is given as its type and its text.
    fn number(&self, kind: &DataType, text: &str) -> Option<String> {
        let bits = || Some(text.parse::<i64>().ok()? as u64 & u64::MAX >> (64 - 8 * kind.primitive_width()?));
        let plain = match self.letter {
            'd' if kind.is_integer() => text.into(),
            'x' | 'X' if kind.is_integer() => return Some(format!("{:x}", bits()?)),
            'o' if kind.is_integer() => return Some(format!("{:o}", bits()?)),
            'f' if kind.is_floating() && text.ends_with(['N', 'y']) => return Some(text.into()),
            'f' if kind.is_floating() || kind.is_decimal() => fixed(text, self.precision.unwrap_or(6))?,
            _ => return None,
        };
        let mut out: String =
            self.flags.chars().filter(|flag| "+ ".contains(*flag) && !plain.starts_with('-')).take(1).collect();
        if self.flags.contains(',') {
            grouped(&mut out, &plain)
        } else {
            out.push_str(&plain)
        }
        Some(out)
    }

    fn write(&self, out: &mut String, kind: &DataType, text: Option<&str>) -> Result<()> {
        let cut = |text: &str| text.chars().take(self.precision.unwrap_or(usize::MAX)).collect::<String>();
        let wrong = || {
            Error::new(
                Kind::Request,
                format!("%{} cannot show this {}; cast it to a string", self.letter, super::spark_name(kind)),
            )
        };
        let value = match (self.letter, text) {
            ('b', _) => cut(if text.is_none() || (*kind == DataType::Boolean && text == Some("false")) {
                "false"
            } else {
                "true"
            }),
            (_, None) => cut("null"),
            // Spark would show the number that it keeps for a time.
            ('s' | 'S', Some(_)) if kind.is_temporal() || kind.is_nested() || kind.is_binary() => return Err(wrong()),
            ('s' | 'S', Some(text)) => cut(text),
            (_, Some(text)) => self.number(kind, text).ok_or_else(wrong)?,
        };
        let value = if self.letter.is_uppercase() { value.to_uppercase() } else { value };
        let missing = self.width.saturating_sub(value.encode_utf16().count());
        let (before, mark) = match text {
            _ if self.flags.contains('-') => (value.len(), ' '),
            Some(_) if self.flags.contains('0') => (usize::from(value.starts_with(['-', '+', ' '])), '0'),
            _ => (0, ' '),
        };
        out.push_str(&value[..before]);
        out.extend(std::iter::repeat_n(mark, missing));
        out.push_str(&value[before..]);
        length(out.len() as i128).map(drop)
    }
}

fn format(call: &Call) -> Result<ArrayRef> {
    let values = &call.args[1..];
    let texts = values.iter().map(|value| cast(value, &DataType::Utf8View, false)).collect::<Result<Vec<_>>>()?;
    let (mut patterns, present) = (remembering(call, 0, pieces), call.present(1));
    strings(call.rows, |row, out| {
        if !present(row) {
            return Ok(false);
        }
        for (plain, slot) in patterns(row)?.iter() {
            out.push_str(plain);
            let Some(slot) = slot else { continue };
            let Some(texts) = texts.get(slot.argument) else { fail!(Request, "the format needs more arguments") };
            slot.write(out, values[slot.argument].data_type(), call.column(texts.as_string_view()).get(row))?;
        }
        Ok(true)
    })
}
