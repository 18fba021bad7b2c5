//! Where a CSV file's table starts, and what separates its fields, judged by its first rows.

use super::csv::{Separator, split};
use super::input::Input;
use crate::read::infer::of_text;
use dredge_common::Result;
use dredge_common::schema::{self, Field, Type};
use dredge_proto::Dialect;

const SAMPLE_ROWS: usize = 32;

pub struct Top {
    pub separator: Separator,
    /// For each column, whether one of the first records has a value in it.
    pub is_used: Vec<bool>,
}

struct Row {
    offset: usize,
    cells: Vec<String>,
}

impl Row {
    fn values(&self) -> impl Iterator<Item = &str> {
        self.cells.iter().map(|cell| cell.trim()).filter(|cell| !cell.is_empty())
    }

    fn filled(&self) -> usize {
        self.values().count()
    }

    fn named(&self, known: &[Field]) -> usize {
        self.values().filter(|cell| schema::find(known, cell).is_some()).count()
    }
}

fn sample(bytes: &[u8], separator: Separator) -> Vec<Row> {
    let (mut rows, mut offset) = (Vec::new(), 0);
    while offset < bytes.len() && rows.len() < SAMPLE_ROWS {
        let rest = &bytes[offset..];
        let line = memchr::memchr2(b'\r', b'\n', rest).unwrap_or(rest.len());
        let (length, cells) = match split(rest, separator, true) {
            Ok((length, spans)) => {
                let text = String::from_utf8_lossy(&rest[..length]);
                (length, spans.iter().map(|span| span.of(&text).into_owned()).collect())
            }
            Err(_) => (line, vec![String::from_utf8_lossy(&rest[..line]).into_owned()]),
        };
        rows.push(Row { offset, cells });
        offset += length + if rest[length..].starts_with(b"\r\n") { 2 } else { 1 };
    }
    rows
}

/// Rows are taken for a title only if they are all emptier than the header, and the header either names
/// the table's columns, or is all words and stands apart: after a blank row, or between narrower rows and a
/// row with a number or a date.
fn header_among(rows: &[Row], known: &[Field]) -> Option<usize> {
    let first = rows.iter().position(|row| row.filled() > 0)?;
    let is_fuller = |at: &usize| rows[..*at].iter().all(|above| above.filled() < rows[*at].filled());
    let names_columns = |at: &usize| {
        2 * rows[*at].named(known) > rows[*at].filled() && rows[*at].named(known) > rows[first].named(known)
    };
    let stands_apart = |at: &usize| {
        let (row, next) = (&rows[*at], rows[at + 1..].iter().find(|row| row.filled() > 0));
        let is_word = |cell: &str| of_text(cell) == Type::String;
        let is_widest = rows[..*at].iter().all(|above| above.cells.len() < row.cells.len());
        (rows[at - 1].filled() == 0 || (is_widest && next.is_some_and(|next| !next.values().all(is_word))))
            // A record that is cut at the wrong separator still has the right one in it.
            && row.values().all(|cell| is_word(cell) && !cell.contains([',', ';', '\t', '|']))
            && next.is_some_and(|next| next.cells.len() == row.cells.len())
    };
    let mut lower = (first + 1..rows.len()).filter(is_fuller);
    Some(if known.is_empty() { lower.find(stands_apart) } else { lower.find(names_columns) }.unwrap_or(first))
}

/// Leaves `input` at the header, or at the first record of a file without one.
pub fn find(input: &mut Input, has_header: bool, dialect: &Dialect, known: &[Field]) -> Result<Top> {
    // Excel's way to name the separator.
    let declared = match input.rest() {
        [b's', b'e', b'p', b'=', byte, b'\r' | b'\n', ..] if byte.is_ascii() => Some(*byte),
        _ => None,
    };
    for _ in 0..dialect.skip_rows.unwrap_or(declared.is_some().into()) {
        let end = input.line_end(0)?;
        match input.next_line(end)? {
            0 => break,
            length => input.advance(length),
        }
    }
    input.peek(64 << 10)?;
    let read_with = |byte: u8, is_padded: bool| {
        let separator = Separator { byte, is_padded };
        let mut rows = sample(input.rest(), separator);
        let header = match has_header && dialect.skip_rows.is_none() {
            true => header_among(&rows, known),
            false => rows.iter().position(|row| row.cells != [""]),
        };
        (separator, rows.split_off(header.unwrap_or(rows.len())))
    };
    let (mut separator, mut rows) = match dialect.delimiter.or(declared) {
        Some(byte) => read_with(byte, false),
        // The last of equals wins, and that is the comma.
        None => (b"|\t;,".iter().map(|byte| read_with(*byte, false)))
            .max_by_key(|(_, rows)| rows.first().map(|header| (header.named(known), header.cells.len())))
            .unwrap_or_else(|| read_with(b',', false)),
    };
    let is_padded = |header: &Row| header.cells.len() > 1 && header.cells[1..].iter().all(|cell| cell.starts_with(' '));
    if has_header && rows.first().is_some_and(is_padded) {
        (separator, rows) = read_with(separator.byte, true);
    }
    input.advance(rows.first().map_or(0, |header| header.offset));
    let usual = |width: &usize| rows.iter().filter(|row| row.cells.len() == *width && row.filled() > 0).count();
    let mut widths = rows.iter().map(|row| row.cells.len());
    let width = if has_header { widths.next() } else { widths.rev().max_by_key(usual) }.unwrap_or(0);
    let records = || rows.iter().skip(has_header.into()).filter(|row| row.cells.len() == width);
    let is_used = (0..width).map(|column| records().any(|row| !row.cells[column].trim().is_empty())).collect();
    Ok(Top { separator, is_used })
}
