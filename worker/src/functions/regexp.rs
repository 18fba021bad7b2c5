//! The functions that take a regular expression.

use super::call::{Call, Column, lists};
use super::patterns::Pattern;
use super::{BOOLEAN, Gives, INT, Kernel, TEXT, TEXTS, kernel, types};
use arrow::array::{ArrayRef, StringViewArray};
use arrow::datatypes::{DataType, Int32Type};
use dredge_common::{Result, fail};
use std::cell::RefCell;
use std::sync::Arc;

pub fn kernels() -> Vec<Kernel> {
    let text_map = Gives::Type(types::map_of(DataType::Utf8View, DataType::Utf8View));
    vec![
        kernel("rlike", "text text", BOOLEAN, |call| {
            let (texts, mut patterns) = (call.text(0), Patterns::of(call, 1));
            call.each_flag(|row| Ok(Some(patterns.at(row)?.is_match(texts.at(row)))))
        }),
        kernel("regexp_extract", "text text int", TEXT, extract),
        kernel("regexp_extract_all", "text text int", TEXTS, extract_all),
        kernel("regexp_instr", "text text", INT, position),
        kernel("regexp_replace", "text text text int", TEXT, replace),
        kernel("split", "text text int", TEXTS, |call| {
            let (texts, mut patterns, limits) = (call.text(0), Patterns::of(call, 1), call.int(2));
            call.each_texts(|row, out| {
                split(patterns.at(row)?, texts.at(row), limits.at(row), |part| out.append_value(part));
                Ok(true)
            })
        }),
        kernel("str_to_map", "text text text", text_map, str_to_map),
    ]
}

thread_local! {
    /// Compiling a pattern can take longer than matching a batch.
    static RECENT: RefCell<Vec<Pattern>> = const { RefCell::new(Vec::new()) };
}

/// An argument that holds patterns, and the one that was last used.
struct Patterns<'a> {
    texts: Column<&'a StringViewArray>,
    last: Option<Pattern>,
}

impl<'a> Patterns<'a> {
    fn of(call: &'a Call, position: usize) -> Self {
        Self { texts: call.text(position), last: None }
    }

    fn at(&mut self, row: usize) -> Result<&mut Pattern> {
        let java = self.texts.at(row);
        if self.last.as_ref().is_some_and(|last| last.java != java) {
            self.keep();
        }
        match &mut self.last {
            Some(last) => Ok(last),
            empty => {
                let known = RECENT
                    .with_borrow_mut(|recent| Some(recent.remove(recent.iter().position(|own| own.java == java)?)));
                Ok(empty.insert(known.map_or_else(|| Pattern::new(java), Ok)?))
            }
        }
    }

    fn keep(&mut self) {
        RECENT.with_borrow_mut(|recent| {
            recent.splice(..0, self.last.take());
            recent.truncate(64);
        });
    }
}

impl Drop for Patterns<'_> {
    fn drop(&mut self) {
        self.keep();
    }
}

fn extract(call: &Call) -> Result<ArrayRef> {
    let (texts, mut patterns, groups) = (call.text(0), Patterns::of(call, 1), call.int(2));
    call.each_text(|row, out| {
        let pattern = patterns.at(row)?;
        let number = pattern.group(Ok(groups.at(row)))?;
        pattern.each(texts.at(row), number > 0, |_, group| {
            out.push_str(group(number));
            false
        });
        Ok(true)
    })
}

fn extract_all(call: &Call) -> Result<ArrayRef> {
    let (texts, mut patterns, groups) = (call.text(0), Patterns::of(call, 1), call.int(2));
    call.each_texts(|row, out| {
        let pattern = patterns.at(row)?;
        let number = pattern.group(Ok(groups.at(row)))?;
        pattern.each(texts.at(row), number > 0, |_, group| {
            out.append_value(group(number));
            true
        });
        Ok(true)
    })
}

/// Java counts UTF-16 units.
fn position(call: &Call) -> Result<ArrayRef> {
    let (texts, mut patterns) = (call.text(0), Patterns::of(call, 1));
    call.each::<Int32Type>(|row| {
        let (text, mut position) = (texts.at(row), 0);
        patterns.at(row)?.each(text, false, |found, _| {
            position = text[..found.start].encode_utf16().count() as i32 + 1;
            false
        });
        Ok(Some(position))
    })
}

/// Plain texts, each with the group that follows it.
fn replacement(java: &str, pattern: &Pattern) -> Result<Vec<(String, Option<usize>)>> {
    let (mut pieces, mut plain, mut letters) = (Vec::new(), String::new(), java.chars().peekable());
    while let Some(letter) = letters.next() {
        let group = match (letter, if "\\$".contains(letter) { letters.next() } else { Some(letter) }) {
            ('$', Some('{')) => pattern.group(Err(&letters.by_ref().take_while(|c| *c != '}').collect::<String>()))?,
            ('$', Some(digit)) if let Some(first) = digit.to_digit(10) => {
                let mut number = pattern.group(Ok(first.into()))?;
                let longer =
                    |number: usize, c: &char| pattern.group(Ok(number as i64 * 10 + i64::from(c.to_digit(10)?))).ok();
                while let Some(longer) = letters.peek().and_then(|c| longer(number, c)) {
                    (number, _) = (longer, letters.next());
                }
                number
            }
            ('$', _) | (_, None) => fail!(Data, "in the replacement '{java}', write \\$ for $ and \\\\ for \\"),
            (_, Some(c)) => {
                plain.push(c);
                continue;
            }
        };
        pieces.push((std::mem::take(&mut plain), Some(group)));
    }
    pieces.push((plain, None));
    Ok(pieces)
}

fn replace(call: &Call) -> Result<ArrayRef> {
    let (texts, mut patterns, replacements, starts) = (call.text(0), Patterns::of(call, 1), call.text(2), call.int(3));
    let (mut pieces, mut made_for) = (Vec::new(), None);
    call.each_text(|row, out| {
        let (text, key) = (texts.at(row), Some((patterns.texts.at(row), replacements.at(row))));
        let pattern = patterns.at(row)?;
        if made_for != key {
            (pieces, made_for) = (replacement(replacements.at(row), pattern)?, key);
        }
        let start = match starts.at(row) {
            ..1 => fail!(Request, "the position must be at least 1"),
            1 => Some(0),
            start => text.char_indices().nth(start as usize - 1).map(|(at, _)| at),
        };
        let (kept, text) = text.split_at(start.unwrap_or(text.len()));
        let mut done = 0;
        out.push_str(kept);
        if start.is_some() {
            pattern.each(text, pieces.len() > 1, |found, group| {
                out.push_str(&text[done..found.start]);
                out.extend(pieces.iter().flat_map(|(plain, number)| [plain.as_str(), number.map_or("", group)]));
                done = found.end;
                true
            });
        }
        out.push_str(&text[done..]);
        Ok(true)
    })
}

fn split<'a>(pattern: &mut Pattern, text: &'a str, limit: i64, mut take: impl FnMut(&'a str)) {
    let (mut done, mut count, by_letter) = (0, 1, pattern.java.is_empty());
    pattern.each(text, false, |found, _| {
        if count == limit || (by_letter && found.end == text.len()) {
            return false;
        } else if found.end > 0 {
            take(&text[done..found.start]);
            (done, count) = (found.end, count + 1);
        }
        true
    });
    take(&text[done..]);
}

fn str_to_map(call: &Call) -> Result<ArrayRef> {
    let (texts, present) = (call.text(0), call.present(3));
    let (mut between, mut within) = (Patterns::of(call, 1), Patterns::of(call, 2));
    let (offsets, nulls, pairs) = lists(call.rows, |row, pairs| {
        if present(row) {
            let within = within.at(row)?;
            split(between.at(row)?, texts.at(row), -1, |entry| {
                let mut pair = [None; 2];
                split(within, entry, 2, |part| pair[usize::from(pair[0].is_some())] = Some(part));
                pairs.push(pair);
            });
        }
        Ok(present(row))
    })?;
    let part = |side: usize| Arc::new(pairs.iter().map(|pair| pair[side]).collect::<StringViewArray>()) as ArrayRef;
    super::maps::checked(offsets, nulls, part(0), part(1))
}
