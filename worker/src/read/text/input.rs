//! A text file as a window of bytes that always holds a whole record, and knows its line.

use super::malformed;
use crate::read::unicode;
use bytes::{Buf, Bytes};
use dredge_common::storage::Location;
use dredge_common::{Error, Result, fail};
use dredge_proto::Dialect;
use std::io::{BufRead, BufReader, Read};

const RECORD_BYTES: usize = 64 << 20;
const WINDOW_BYTES: usize = 256 << 10;

pub struct Record {
    /// Where it starts, from 1.
    pub line: u64,
    pub text: String,
    /// Of a CSV record.
    pub fields: Vec<super::csv::Span>,
    pub fault: Option<String>,
}

/// Reads a file from start to end, a few megabytes at a time.
struct Sequential {
    file: Location,
    unread: std::ops::Range<u64>,
    buffer: Bytes,
}

impl Read for Sequential {
    fn read(&mut self, into: &mut [u8]) -> std::io::Result<usize> {
        if self.buffer.is_empty() && !self.unread.is_empty() {
            let end = self.unread.end.min(self.unread.start + (8 << 20));
            self.buffer = self.file.read_range(self.unread.start..end)?;
            self.unread.start = end;
        }
        (&mut self.buffer).reader().read(into)
    }
}

/// A failure of storage stays one; anything else is the file's fault.
fn unreadable(file: &Location, error: std::io::Error) -> Error {
    match error.downcast::<Error>() {
        Ok(ours) => ours,
        Err(other) => malformed(file, other),
    }
}

pub struct Input {
    pub file: Location,
    source: Box<dyn Read + Send>,
    buffer: Vec<u8>,
    start: usize,
    /// The window reaches the end of the file.
    pub is_all: bool,
    pub line: u64,
    follows_return: bool,
}

impl Input {
    pub fn open(file: &Location, size: u64, dialect: &Dialect) -> Result<Self> {
        let mut raw = BufReader::new(Sequential { file: file.clone(), unread: 0..size, buffer: Bytes::new() });
        let plain: Box<dyn Read + Send> = match raw.fill_buf()? {
            [0x1f, 0x8b, ..] => Box::new(flate2::read::MultiGzDecoder::new(raw)),
            [b'P', b'A', b'R', b'1', 0x15, ..] => fail!(Request, "{file} is a Parquet file; read it as parquet"),
            [b'P', b'K', 3, 4, ..] => return Err(malformed(file, "it is a ZIP archive or a workbook; save it as CSV")),
            [0x28, 0xb5, 0x2f, 0xfd, ..]
            | [0xfd, b'7', b'z', b'X', b'Z', ..]
            | [b'B', b'Z', b'h', b'1'..=b'9', b'1', ..] => {
                return Err(malformed(file, "it is compressed, and not with gzip"));
            }
            _ => Box::new(raw),
        };
        let encoding = unicode::encoding(dialect.encoding.as_deref().unwrap_or("utf-8"))?;
        let source = unicode::decoded(plain, encoding).map_err(|error| unreadable(file, error))?;
        let mut input = Self {
            file: file.clone(),
            source,
            buffer: Vec::new(),
            start: 0,
            is_all: false,
            line: 1,
            follows_return: false,
        };
        input.more()?;
        if input.rest().iter().take(16).any(|byte| *byte == 0) {
            return Err(malformed(file, "it is not text, or is UTF-16 without a byte order mark; save it as UTF-8"));
        }
        Ok(input)
    }

    pub fn rest(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    /// Widens the window. False if it has reached the end of the file, or the size of the largest record.
    pub fn more(&mut self) -> Result<bool> {
        if self.is_all || self.rest().len() > RECORD_BYTES {
            return Ok(false);
        }
        self.buffer.drain(..std::mem::take(&mut self.start));
        let wanted = self.buffer.len().max(WINDOW_BYTES).min(RECORD_BYTES + 2 - self.buffer.len());
        let read = self.source.by_ref().take(wanted as u64).read_to_end(&mut self.buffer);
        self.is_all = read.map_err(|error| unreadable(&self.file, error))? < wanted;
        Ok(true)
    }

    /// The byte this far ahead.
    pub fn peek(&mut self, ahead: usize) -> Result<Option<u8>> {
        while self.rest().len() <= ahead && self.more()? {}
        Ok(self.rest().get(ahead).copied())
    }

    /// A line ends in CR, LF or both.
    pub fn advance(&mut self, length: usize) {
        let passed = &self.buffer[self.start..self.start + length];
        let follows_return =
            |at: usize| at.checked_sub(1).map_or(self.follows_return, |before| passed[before] == b'\r');
        let ends = memchr::memchr2_iter(b'\r', b'\n', passed).filter(|at| passed[*at] == b'\r' || !follows_return(*at));
        let (lines, follows_return) = (ends.count() as u64, follows_return(length));
        self.line += lines;
        self.follows_return = follows_return;
        self.start += length;
    }

    /// Passes over these bytes, and returns the next.
    pub fn skip(&mut self, bytes: &[u8]) -> Result<Option<u8>> {
        loop {
            match self.peek(0)? {
                Some(byte) if bytes.contains(&byte) => {
                    self.advance(self.rest().iter().take_while(|byte| bytes.contains(byte)).count())
                }
                next => return Ok(next),
            }
        }
    }

    /// Where the line that goes on at `from` ends.
    pub fn line_end(&mut self, from: usize) -> Result<usize> {
        loop {
            if let Some(length) = memchr::memchr2(b'\r', b'\n', &self.rest()[from..]) {
                return Ok(from + length);
            } else if !self.more()? {
                return if self.is_all { Ok(self.rest().len()) } else { Err(self.too_large()) };
            }
        }
    }

    /// Where the line after the one that ends at `end` starts.
    pub fn next_line(&mut self, end: usize) -> Result<usize> {
        Ok(match (self.peek(end)?, self.peek(end + 1)?) {
            (None, _) => end,
            (Some(b'\r'), Some(b'\n')) => end + 2,
            _ => end + 1,
        })
    }

    pub fn too_large(&self) -> Error {
        malformed(&self.file, format!("line {}: a record may have at most {} MiB", self.line, RECORD_BYTES >> 20))
    }

    pub fn take(&mut self, length: usize, fault: Option<String>) -> Record {
        let bytes = &self.rest()[..length];
        let (text, fault) = match std::str::from_utf8(bytes) {
            Ok(text) => (text.into(), fault),
            Err(_) => (
                String::from_utf8_lossy(bytes).into_owned(),
                Some("it is not UTF-8; save the file as UTF-8, or load it with its `encoding`".into()),
            ),
        };
        let record = Record { line: self.line, text, fields: Vec::new(), fault };
        self.advance(length);
        record
    }
}
