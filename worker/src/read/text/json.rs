//! The records of a JSON file: objects one after another, or in arrays. They stay text, so that a number
//! keeps all its digits.

use super::input::{Input, Record};
use super::malformed;
use dredge_common::Result;
use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;
use std::borrow::Cow;

const SPACE: &[u8] = b" \t\r\n";

/// Without serde's place, which counts from the start of the record.
fn cause(error: &serde_json::Error) -> String {
    let text = error.to_string();
    text.rsplit_once(" at line ").map_or(text.as_str(), |(cause, _)| cause).replace("EOF", "the text ends")
}

/// The keys of an object, in order and with any repeats, and the text of their values.
pub fn members(object: &str) -> Result<Vec<(Cow<'_, str>, &str)>, String> {
    #[derive(serde::Deserialize)]
    struct Key<'a>(#[serde(borrow)] Cow<'a, str>);
    struct Members;

    impl<'a> Visitor<'a> for Members {
        type Value = Vec<(Cow<'a, str>, &'a str)>;

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'a>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let mut members = Vec::with_capacity(16);
            while let Some((Key(key), value)) = map.next_entry::<Key<'a>, &'a RawValue>()? {
                members.push((key, value.get()));
            }
            Ok(members)
        }
    }

    let mut reader = serde_json::Deserializer::from_str(object);
    reader.deserialize_map(Members).and_then(|members| reader.end().map(|()| members)).map_err(|error| cause(&error))
}

pub fn elements(array: &str) -> Result<Vec<&str>, String> {
    let values: Vec<&RawValue> = serde_json::from_str(array).map_err(|error| cause(&error))?;
    Ok(values.into_iter().map(RawValue::get).collect())
}

/// A string's contents, and any other value as it is written.
pub fn unquoted(value: &str) -> Result<Cow<'_, str>, String> {
    match value.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        None => Ok(value.into()),
        Some(plain) if !plain.contains('\\') => Ok(plain.into()),
        Some(_) => serde_json::from_str::<String>(value).map(Cow::from).map_err(|error| cause(&error)),
    }
}

pub struct Json {
    input: Input,
    is_in_array: bool,
}

impl Json {
    pub fn new(input: Input) -> Self {
        Self { input, is_in_array: false }
    }

    /// A line such as `[INFO] started` is a bad record, not an array of records.
    fn opens_array(&mut self) -> Result<bool> {
        let mut ahead = 1;
        while self.input.peek(ahead)?.is_some_and(|byte| SPACE.contains(&byte)) {
            ahead += 1;
        }
        Ok(matches!(self.input.peek(ahead)?, Some(b'{' | b']')))
    }

    /// The length of the next value.
    fn value(&mut self) -> Result<serde_json::Result<usize>> {
        loop {
            let rest = self.input.rest();
            let mut values = serde_json::Deserializer::from_slice(rest).into_iter::<IgnoredAny>();
            let value =
                values.next().unwrap_or_else(|| IgnoredAny::deserialize(&mut serde_json::Deserializer::from_str("")));
            // A number that the window cuts may seem whole, or wrong, at the window's very end.
            let is_cut = match &value {
                Ok(_) => values.byte_offset() == rest.len(),
                Err(error) => error.is_eof() || rest.last().is_some_and(|byte| b"-+.eE".contains(byte)),
            };
            let length = values.byte_offset();
            if !is_cut || self.input.is_all {
                return Ok(value.map(|_| length));
            } else if !self.input.more()? {
                return value
                    .as_ref()
                    .is_err_and(|error| !error.is_eof())
                    .then(|| value.map(|_| length))
                    .ok_or_else(|| self.input.too_large());
            }
        }
    }

    /// A bad record is its line, and those after it that are indented or close something.
    fn bad_length(&mut self) -> Result<usize> {
        let mut end = self.input.line_end(0)?;
        loop {
            let next = self.input.next_line(end)?;
            let mut first = next;
            while matches!(self.input.peek(first)?, Some(b' ' | b'\t')) {
                first += 1;
            }
            let is_spread = self.input.rest()[..end].trim_ascii_end().ends_with(b"[");
            match self.input.peek(first)? {
                Some(b'{') if !is_spread && self.input.rest().starts_with(b"{\"") => return Ok(end),
                Some(byte) if first > next || b"}]".contains(&byte) => end = self.input.line_end(first)?,
                _ => return Ok(end),
            }
        }
    }

    pub fn next(&mut self) -> Result<Option<Record>> {
        loop {
            match self.input.skip(if self.is_in_array { b" \t\r\n," } else { SPACE })? {
                None if self.is_in_array => return Err(malformed(&self.input.file, "it ends within its array")),
                None => return Ok(None),
                Some(b']') if self.is_in_array => self.is_in_array = false,
                Some(b'[') if !self.is_in_array && self.opens_array()? => self.is_in_array = true,
                Some(first) => return self.record(first).map(Some),
            }
            self.input.advance(1);
        }
    }

    /// With the text at which the next value goes wrong.
    fn shown(&self, error: &serde_json::Error) -> String {
        let line =
            self.input.rest().split(|byte| *byte == b'\n').nth(error.line().saturating_sub(1)).unwrap_or_default();
        let rest = line.get(error.column().saturating_sub(1)..).unwrap_or_default();
        match String::from_utf8_lossy(&rest[..rest.len().min(20)]).trim() {
            near if near.is_empty() || error.is_eof() => cause(error),
            near => format!("{} at '{near}'", cause(error)),
        }
    }

    fn record(&mut self, first: u8) -> Result<Record> {
        let fault = match self.value()? {
            Ok(length) if first == b'{' => return Ok(self.input.take(length, None)),
            Ok(length) if self.is_in_array => {
                return Ok(self.input.take(length, Some("it is not a JSON object".into())));
            }
            Ok(_) => "it is not a JSON object".into(),
            // Nothing says where the array's next record starts.
            Err(error) if self.is_in_array => {
                let line = self.input.line + (error.line() as u64).saturating_sub(1);
                return Err(malformed(
                    &self.input.file,
                    format!("line {line}: it is not JSON: {}", self.shown(&error)),
                ));
            }
            Err(error) => format!("it is not JSON: {}", self.shown(&error)),
        };
        let length = self.bad_length()?;
        Ok(self.input.take(length, Some(fault)))
    }
}
