//! JSON as Spark reads it, and the functions that look into a document.
//!
//! `serde_json` will not do: Spark takes single quotes and NaN, ignores what follows the value, keeps
//! repeated keys, and reads a decimal from a number's own digits.

use super::spell::{self, enclosed};
use super::zone::skip;
use super::{INT, Kernel, TEXT, TEXTS, kernel};
use arrow::datatypes::Int32Type;
use dredge_common::{Result, fail};
use std::borrow::Cow;
use std::fmt::Write;
use std::rc::Rc;

pub const MAX_DEPTH: usize = 200;

pub enum Json<'a> {
    Null,
    Flag(bool),
    /// As it is written.
    Number(Cow<'a, str>),
    Text(Cow<'a, str>),
    Array(Vec<Json<'a>>),
    Object(Vec<(Cow<'a, str>, Json<'a>)>),
}

pub fn kernels() -> Vec<Kernel> {
    vec![
        kernel("get_json_object", "text text", TEXT, |call| {
            let (texts, mut paths) = (call.text(0), super::time::remembering(call, 1, path));
            call.each_text(|row, out| {
                Ok(paths(row)?.zip(Json::read(texts.at(row))).is_some_and(|(path, json)| json.write_at(&path, out)))
            })
        }),
        kernel("json_member", "text text", TEXT, |call| {
            let (texts, names) = (call.text(0), call.text(1));
            call.each_text(|row, out| {
                let json = Json::read(texts.at(row));
                let found = json.as_ref().and_then(|json| json.members(names.at(row)).last());
                Ok(found.map(|found| found.write_bare(out, false)).is_some())
            })
        }),
        kernel("json_array_length", "text", INT, |call| {
            let texts = call.text(0);
            call.each::<Int32Type>(|row| match Json::read(texts.at(row)) {
                Some(Json::Array(items)) => Ok(Some(items.len() as i32)),
                _ => Ok(None),
            })
        }),
        kernel("json_object_keys", "text", TEXTS, |call| {
            let texts = call.text(0);
            call.each_texts(|row, out| {
                let Some(Json::Object(members)) = Json::read(texts.at(row)) else { return Ok(false) };
                members.iter().for_each(|(name, _)| out.append_value(name));
                Ok(true)
            })
        }),
    ]
}

pub struct Reader<'a> {
    pub rest: &'a str,
    pub leniency: Leniency,
}

/// What is taken beyond the standard. Each includes those before it.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Leniency {
    Nothing,
    /// And numbers that are not finite.
    SingleQuotes,
    /// Such as a line end within a string.
    ControlCharacters,
}

impl<'a> Reader<'a> {
    #[inline]
    fn peek(&mut self) -> Option<u8> {
        self.rest = self.rest.trim_ascii_start();
        self.rest.bytes().next()
    }

    #[inline]
    fn takes(&mut self, mark: char) -> bool {
        self.peek().is_some() && skip(&mut self.rest, mark)
    }

    fn unit(&mut self) -> Option<u16> {
        let (digits, rest) = self.rest.split_at_checked(4).filter(|(digits, _)| !digits.starts_with('+'))?;
        self.rest = rest;
        u16::from_str_radix(digits, 16).ok()
    }

    fn text(&mut self) -> Option<Cow<'a, str>> {
        let quote = self
            .peek()
            .filter(|quote| *quote == b'"' || (*quote == b'\'' && self.leniency >= Leniency::SingleQuotes))?;
        let mut text = Cow::Borrowed("");
        self.rest = &self.rest[1..];
        loop {
            let least = if self.leniency == Leniency::ControlCharacters { 0 } else { b' ' };
            let at = self.rest.bytes().position(|byte| byte == quote || byte == b'\\' || byte < least)?;
            let mark = self.rest.as_bytes()[at];
            text += &self.rest[..at];
            self.rest = &self.rest[at + 1..];
            if mark != b'\\' {
                return (mark == quote).then_some(text);
            }
            let (letter, rest) = self.rest.split_at_checked(1)?;
            self.rest = rest;
            let c = match letter {
                "u" => {
                    let first = self.unit()?;
                    let low = self.rest.strip_prefix("\\u").filter(|_| (0xd800..0xdc00).contains(&first));
                    self.rest = low.unwrap_or(self.rest);
                    let second = if low.is_some() { Some(self.unit()?) } else { None };
                    char::decode_utf16([first].into_iter().chain(second)).next()?.unwrap_or('?')
                }
                "'" if self.leniency >= Leniency::SingleQuotes => '\'',
                _ => char::from(b"\"\\/\x08\x0c\n\r\t"["\"\\/bfnrt".find(letter)?]),
            };
            text.to_mut().push(c);
        }
    }

    fn items<T>(&mut self, close: char, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        self.rest = &self.rest[1..];
        while !self.takes(close) {
            if !items.is_empty() && !self.takes(',') {
                return None;
            }
            items.push(item(self)?);
        }
        Some(items)
    }

    pub fn value(&mut self, depth: usize) -> Option<Json<'a>> {
        match self.peek().filter(|_| depth < MAX_DEPTH)? {
            b'"' | b'\'' => self.text().map(Json::Text),
            b'[' => self.items(']', |reader| reader.value(depth + 1)).map(Json::Array),
            b'{' => {
                let member =
                    |reader: &mut Self| Some((reader.text().filter(|_| reader.takes(':'))?, reader.value(depth + 1)?));
                self.items('}', member).map(Json::Object)
            }
            _ => {
                let length =
                    self.rest.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte)).count();
                let (word, rest) = self.rest.split_at(length);
                self.rest = rest;
                match word {
                    "null" => Some(Json::Null),
                    "true" | "false" => Some(Json::Flag(word == "true")),
                    "NaN" | "Infinity" | "-Infinity" if self.leniency >= Leniency::SingleQuotes => {
                        Some(Json::Number(word.into()))
                    }
                    _ => is_number(word).then(|| Json::Number(word.into())),
                }
            }
        }
    }
}

fn is_number(word: &str) -> bool {
    let digits = |text: &mut &str| {
        let count = text.bytes().take_while(u8::is_ascii_digit).count();
        *text = &text[count..];
        count > 0
    };
    let rest = &mut word.strip_prefix('-').unwrap_or(word);
    (skip(rest, '0') || digits(rest))
        && (!skip(rest, '.') || digits(rest))
        && (!(skip(rest, 'e') || skip(rest, 'E')) || (skip(rest, '+') || skip(rest, '-'), digits(rest)).1)
        && rest.is_empty()
}

pub fn is_integer(number: &str) -> bool {
    number.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-')
}

pub fn quoted(out: &mut String, text: &str) {
    out.push('"');
    let mut rest = text;
    while let Some(at) = rest.bytes().position(|byte| byte == b'"' || byte == b'\\' || byte < b' ') {
        let byte = rest.as_bytes()[at];
        let _ = match b"\"\\\x08\x0c\n\r\t".iter().position(|own| *own == byte) {
            Some(known) => write!(out, "{}\\{}", &rest[..at], &"\"\\bfnrt"[known..=known]),
            None => write!(out, "{}\\u{byte:04X}", &rest[..at]),
        };
        rest = &rest[at + 1..];
    }
    out.extend([rest, "\""]);
}

pub enum Step {
    Member(String),
    Index(usize),
    Each,
}

/// `$.a['b'][0][*]`; `None` if it is not a path.
pub fn path(text: &str) -> Result<Option<Rc<[Step]>>> {
    let steps = || {
        let (mut steps, mut rest) = (Vec::new(), text.strip_prefix('$')?);
        while !rest.is_empty() {
            let (step, after) = if let Some(after) = rest.strip_prefix('.') {
                let (name, after) = after.split_at(after.find(['.', '[']).unwrap_or(after.len()));
                (Step::Member(Some(name).filter(|name| !name.is_empty())?.into()), after)
            } else if let Some(after) = rest.strip_prefix("['") {
                after.split_once("']").map(|(name, after)| (Step::Member(name.into()), after))?
            } else {
                let (index, after) = rest.strip_prefix('[')?.split_once(']')?;
                (if index == "*" { Step::Each } else { Step::Index(index.parse().ok()?) }, after)
            };
            steps.push(step);
            rest = after;
        }
        Some(steps)
    };
    if text.matches('*').count() > text.matches("[*]").count().min(1) {
        fail!(Request, "the path '{text}' is not supported: it may have one [*], and no other wildcard");
    }
    Ok(steps().map(Into::into))
}

impl<'a> Json<'a> {
    fn read(text: &'a str) -> Option<Self> {
        Reader { rest: text, leniency: Leniency::ControlCharacters }.value(0)
    }

    /// The values of this name that are not null.
    fn members(&self, name: &str) -> impl Iterator<Item = &Self> {
        let members = if let Self::Object(members) = self { &members[..] } else { &[] };
        members.iter().filter(move |(own, value)| own == name && !matches!(value, Self::Null)).map(|(_, value)| value)
    }

    /// Unless `as_written`, a number with a fraction is spelled as a double.
    pub fn write(&self, out: &mut String, as_written: bool) {
        match self {
            Self::Null => out.push_str("null"),
            Self::Flag(flag) => out.push_str(if *flag { "true" } else { "false" }),
            Self::Number(number) if as_written || is_integer(number) => out.push_str(number),
            Self::Number(number) => spell::float(out, number.parse().unwrap_or(f64::NAN)),
            Self::Text(text) => quoted(out, text),
            Self::Array(items) => enclosed(out, ["[", ",", "]"], items, |out, item| item.write(out, as_written)),
            Self::Object(members) => enclosed(out, ["{", ",", "}"], members, |out, (name, value)| {
                quoted(out, name);
                out.push(':');
                value.write(out, as_written);
            }),
        }
    }

    /// A string loses its quotes.
    pub fn write_bare(&self, out: &mut String, as_written: bool) {
        if let Self::Text(text) = self { out.push_str(text) } else { self.write(out, as_written) }
    }

    fn at(&self, path: &[Step]) -> Option<&Self> {
        path.iter().try_fold(self, |json, step| match (step, json) {
            (Step::Member(name), _) => json.members(name).next(),
            (Step::Index(index), Self::Array(items)) => items.get(*index),
            _ => None,
        })
    }

    /// Several matches of `[*]` make an array; a single one stands alone, and keeps its quotes.
    fn write_at(&self, path: &[Step], out: &mut String) -> bool {
        let Some(each) = path.iter().position(|step| matches!(step, Step::Each)) else {
            return self.at(path).map(|found| found.write_bare(out, false)).is_some();
        };
        let Some(Self::Array(items)) = self.at(&path[..each]) else { return false };
        let found: Vec<&Self> = items.iter().filter_map(|item| item.at(&path[each + 1..])).collect();
        let is_array = found.len() > 1 || (each > 0 && matches!(path[each - 1], Step::Index(_)));
        enclosed(out, if is_array { ["[", ",", "]"] } else { [""; 3] }, &found, |out, item| item.write(out, false));
        !found.is_empty()
    }
}
