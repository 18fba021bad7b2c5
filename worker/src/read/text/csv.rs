//! The records of a CSV file.
//!
//! Fields are split here, and not by the `csv` crate or Arrow's reader on top of it. That parser never
//! reports bad quoting: a stray quote silently swallows the rows after it, where here it spoils one line
//! and reading goes on with the next. Nor does it give a record's own text, which a quarantine keeps,
//! bound a record's size, or count the lines of a file that ends them with CR.

use super::input::{Input, Record};
use super::{header, malformed};
use dredge_common::Result;
use dredge_common::schema::{Field, find};
use dredge_proto::Dialect;
use std::borrow::Cow;

/// A field within its record, without its quotes.
pub struct Span {
    bytes: std::ops::Range<usize>,
    has_quotes: bool,
}

impl Span {
    pub fn of<'a>(&self, record: &'a str) -> Cow<'a, str> {
        let text = record.get(self.bytes.clone()).unwrap_or_default();
        if self.has_quotes { text.replace("\"\"", "\"").into() } else { text.into() }
    }
}

#[derive(Clone, Copy)]
pub struct Separator {
    pub byte: u8,
    /// Spaces follow it.
    pub is_padded: bool,
}

pub enum Stop {
    /// The bytes end before the record does.
    Short,
    OpenQuote,
    TextAfterQuote,
}

/// The length and the fields of the record that `bytes` start with.
pub fn split(bytes: &[u8], separator: Separator, is_all: bool) -> Result<(usize, Vec<Span>), Stop> {
    let spaces = |from: usize| bytes[from..].iter().take_while(|byte| **byte == b' ' && separator.byte != b' ').count();
    let (mut at, mut fields) = (0, Vec::with_capacity(16));
    loop {
        let start = if separator.is_padded { at + spaces(at) } else { at };
        if bytes.get(start) == Some(&b'"') {
            let (mut end, mut has_quotes) = (start + 1, false);
            loop {
                end += memchr::memchr(b'"', &bytes[end..]).ok_or(Stop::OpenQuote)?;
                if bytes.get(end + 1) != Some(&b'"') {
                    break;
                }
                (end, has_quotes) = (end + 2, true);
            }
            fields.push(Span { bytes: start + 1..end, has_quotes });
            at = end + 1 + spaces(end + 1);
        } else {
            at = memchr::memchr3(separator.byte, b'\r', b'\n', &bytes[start..]).map_or(bytes.len(), |end| start + end);
            fields.push(Span { bytes: start..at, has_quotes: false });
        }
        match bytes.get(at) {
            Some(byte) if *byte == separator.byte => at += 1,
            None if !is_all => return Err(Stop::Short),
            None | Some(b'\r' | b'\n') => return Ok((at, fields)),
            Some(_) => return Err(Stop::TextAfterQuote),
        }
    }
}

pub struct Csv {
    input: Input,
    separator: Separator,
    /// Empty for a column that must hold no values.
    pub names: Vec<String>,
    skips_empty_rows: bool,
    is_landing: bool,
}

impl Csv {
    /// `known` are the columns of the table that landing files go to, if it has any yet.
    pub fn open(
        mut input: Input,
        has_header: bool,
        skips_empty_rows: bool,
        dialect: &Dialect,
        known: &[Field],
    ) -> Result<Self> {
        let top = header::find(&mut input, has_header, dialect, known)?;
        let mut csv = Self {
            input,
            separator: top.separator,
            names: Vec::new(),
            skips_empty_rows,
            is_landing: dialect.is_landing,
        };
        let numbered = |position: usize| format!("_c{position}");
        if !has_header {
            let name =
                |position| known.get(position).map_or_else(|| numbered(position), |field: &Field| field.name.clone());
            csv.names = (0..top.is_used.len()).map(name).collect();
            return Ok(csv);
        }
        let Some(record) = csv.any_record()? else { return Ok(csv) };
        let file = csv.input.file.clone();
        let refusal = |cause: String| malformed(&file, format!("line {}, its header: {cause}", record.line));
        record.fault.clone().map_or(Ok(()), |fault| Err(refusal(fault)))?;
        let mut seen = std::collections::HashSet::new();
        for (position, span) in record.fields.iter().enumerate() {
            let name = match span.of(&record.text).trim() {
                // Data frames are saved with an index that has no name.
                "" if !dialect.is_landing || (position == 0 && top.is_used.first() == Some(&true)) => {
                    numbered(position)
                }
                "" if top.is_used.get(position) == Some(&true) && !dialect.ignores_extra_columns => {
                    return Err(refusal(format!(
                        "column {} has no name. If this is a title, set `skip_rows`",
                        position + 1
                    )));
                }
                "" if dialect.ignores_extra_columns && !known.is_empty() => numbered(position),
                name => name.to_string(),
            };
            if !name.is_empty() && !seen.insert(name.to_lowercase()) {
                return Err(refusal(format!("it names the column `{name}` twice")));
            }
            csv.names.push(name);
        }
        if !known.is_empty() && csv.names.iter().all(|name| find(known, name).is_none()) {
            let shown: String = record.text.chars().take(80).collect();
            return Err(refusal(format!(
                "'{shown}' names no column of the table; check `header`, `delimiter` and `skip_rows`"
            )));
        }
        Ok(csv)
    }

    fn any_record(&mut self) -> Result<Option<Record>> {
        if self.input.skip(b"\r\n")?.is_none() {
            return Ok(None);
        }
        let fault = loop {
            match split(self.input.rest(), self.separator, self.input.is_all) {
                Ok((length, fields)) => return Ok(Some(Record { fields, ..self.input.take(length, None) })),
                Err(Stop::TextAfterQuote) => break "a quote is never closed, or one within a field is not doubled",
                Err(_) if self.input.more()? => {}
                Err(Stop::OpenQuote) => break "a quote is never closed",
                Err(Stop::Short) => return Err(self.input.too_large()),
            }
        };
        let length = self.input.line_end(0)?;
        Ok(Some(self.input.take(length, Some(fault.into()))))
    }

    pub fn next(&mut self) -> Result<Option<Record>> {
        while let Some(mut record) = self.any_record()? {
            let is_blank = |span: &Span| span.of(&record.text).trim().is_empty();
            let (count, width) = (record.fields.len(), self.names.len());
            let is_named = |position: usize| self.names.get(position).is_some_and(|name| !name.is_empty());
            let fits = match self.is_landing {
                true => (0..count.max(width)).all(|position| match record.fields.get(position) {
                    Some(span) => is_named(position) || is_blank(span),
                    None => !is_named(position),
                }),
                false => count == width,
            };
            if record.fault.is_none() && (self.skips_empty_rows || !fits) && record.fields.iter().all(is_blank) {
                continue;
            } else if record.fault.is_none() && !fits {
                record.fault = Some(match width {
                    _ if count == width => "it has a value in a column without a name".into(),
                    1 => {
                        format!("it has {count} fields, but the first line has 1. If that is a title, set `skip_rows`")
                    }
                    _ => format!("it has {count} fields, but the first line has {width}"),
                });
            }
            return Ok(Some(record));
        }
        Ok(None)
    }
}
