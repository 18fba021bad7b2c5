//! Functions of strings and bytes.

use super::call::{Call, length, strings};
use super::cast::cast;
use super::types::{element, list_of, widest};
use super::{Gives, INT, Kernel, TEXT, kernel};
use arrow::array::{Array, ArrayRef, AsArray, Int32Array, StringViewArray};
use arrow::buffer::MutableBuffer;
use arrow::datatypes::DataType;
use base64::Engine;
use base64::engine::general_purpose::{GeneralPurpose, NO_PAD, STANDARD};
use dredge_common::{Error, Kind, Result, fail};
use std::sync::Arc;

pub fn kernels() -> Vec<Kernel> {
    let binary = || Gives::Type(DataType::Binary);
    vec![
        kernel("concat", "any...", Gives::By(concat_type), concat),
        kernel("concat_ws", "text any...", TEXT, concat_ws),
        kernel("initcap", "text", TEXT, initcap),
        kernel("lower", "text", TEXT, |call| {
            recase(call, <[u8]>::make_ascii_lowercase, str::make_ascii_lowercase, str::to_lowercase)
        }),
        kernel("upper", "text", TEXT, |call| {
            recase(call, <[u8]>::make_ascii_uppercase, str::make_ascii_uppercase, str::to_uppercase)
        }),
        kernel("locate", "text text int", INT, locate),
        kernel("lpad", "any int text", Gives::By(pad_type), |call| pad(call, true)),
        kernel("rpad", "any int text", Gives::By(pad_type), |call| pad(call, false)),
        kernel("mask", "text text text text text", TEXT, mask),
        kernel("replace", "text text text", TEXT, replace),
        kernel("base64", "bytes", TEXT, base64),
        kernel("unbase64", "text", binary(), |call| {
            let texts = call.text(0);
            call.each_bytes(|row| unbase64(texts.at(row)).map(Some))
        }),
        kernel("encode", "text text", binary(), encode),
        kernel("decode_bytes", "bytes text", TEXT, decode),
        // The second argument says in which rows.
        kernel("raise_error", "text flag", Gives::Type(DataType::Null), |call| {
            match (0..call.rows).find(|row| call.flag(1).get(*row) == Some(true)) {
                Some(row) => fail!(Data, "{}", call.text(0).get(row).unwrap_or("null")),
                None => Ok(arrow::array::new_null_array(call.gives, call.rows)),
            }
        }),
        kernel("typeof", "any", TEXT, |call| {
            let name = super::spark_name(call.args[0].data_type());
            strings(call.rows, |_, out| {
                out.push_str(&name);
                Ok(true)
            })
        }),
    ]
}

fn concat_type(types: &[DataType]) -> Result<DataType> {
    if types.iter().any(DataType::is_nested) {
        let kind = widest(types.iter().cloned())?;
        element(&kind).map(list_of).ok_or_else(|| Error::new(Kind::Request, "it takes strings or arrays"))
    } else if !types.is_empty() && types.iter().all(DataType::is_binary) {
        Ok(DataType::Binary)
    } else {
        Ok(DataType::Utf8View)
    }
}

fn concat(call: &Call) -> Result<ArrayRef> {
    let args = call.args.iter().map(|part| cast(part, call.gives, false)).collect::<Result<_>>()?;
    let (call, positions) = (Call { args, ..*call }, 0..call.args.len());
    match call.gives {
        DataType::List(_) => super::arrays::concat(&call),
        DataType::Binary => {
            let parts: Vec<_> = positions.map(|position| call.bytes(position)).collect();
            call.each_bytes(|row| Ok(Some(parts.iter().flat_map(|part| part.at(row)).copied().collect())))
        }
        _ => {
            let parts: Vec<_> = positions.map(|position| call.text(position)).collect();
            call.each_text(|row, out| {
                out.extend(parts.iter().map(|part| part.at(row)));
                Ok(true)
            })
        }
    }
}

/// Nulls are left out, and an array gives its elements.
fn concat_ws(call: &Call) -> Result<ArrayRef> {
    let as_text = |part: &ArrayRef| {
        let kind = if part.data_type().is_nested() { list_of(DataType::Utf8View) } else { DataType::Utf8View };
        cast(part, &kind, false)
    };
    let parts = call.args[1..].iter().map(as_text).collect::<Result<Vec<_>>>()?;
    let parts: Vec<_> = parts
        .iter()
        .map(|part| match part.as_list_opt::<i32>() {
            Some(lists) => (call.column(lists.values().as_string_view()), Some(call.column(lists))),
            None => (call.column(part.as_string_view()), None),
        })
        .collect();
    let separators = call.text(0);
    strings(call.rows, |row, out| {
        let Some(separator) = separators.get(row) else { return Ok(false) };
        let mut before = "";
        let mut add = |text: &str| out.extend([std::mem::replace(&mut before, separator), text]);
        for (texts, lists) in &parts {
            match lists {
                None => texts.get(row).into_iter().for_each(&mut add),
                Some(lists) if lists.get(row).is_some() => {
                    lists.span(row).filter(|at| texts.array.is_valid(*at)).for_each(|at| add(texts.array.value(at)));
                }
                Some(_) => {}
            }
        }
        Ok(true)
    })
}

/// Changes the letter case, by the quickest of three ways that serves.
fn recase(call: &Call, bytes: impl Fn(&mut [u8]), ascii: fn(&mut str), any: fn(&str) -> String) -> Result<ArrayRef> {
    let texts = call.text(0);
    let views = texts.array.views();
    // A view holds a string of up to 12 bytes itself, after a length that is no letter.
    if views.iter().all(|view| *view as u32 <= 12 && view & u128::from_le_bytes([0x80; 16]) == 0) {
        let mut changed = MutableBuffer::from(views.to_vec());
        bytes(changed.as_slice_mut());
        // SAFETY: the views are as valid as before, since ASCII letters have only become others.
        let changed = unsafe { StringViewArray::new_unchecked(changed.into(), [], texts.array.nulls().cloned()) };
        return Ok(Arc::new(changed));
    }
    call.each_text(|row, out| {
        match texts.at(row) {
            text if text.is_ascii() => {
                out.push_str(text);
                ascii(out);
            }
            text => *out = any(text),
        }
        Ok(true)
    })
}

fn initcap(call: &Call) -> Result<ArrayRef> {
    let texts = call.text(0);
    call.each_text(|row, out| {
        for c in texts.at(row).to_lowercase().chars() {
            if out.is_empty() || out.ends_with(' ') {
                // The capital of a ligature is several letters, and only the first stays one.
                let mut capitals = c.to_uppercase();
                out.extend(capitals.next().into_iter().chain(capitals.map(|rest| rest.to_ascii_lowercase())));
            } else {
                out.push(c);
            }
        }
        Ok(true)
    })
}

fn locate(call: &Call) -> Result<ArrayRef> {
    let (needles, texts, starts) = (call.text(0), call.text(1), call.int(2));
    let position = |row| {
        let Some(start) = starts.get(row) else { return Some(0) };
        let (needle, text) = (needles.get(row)?, texts.get(row)?);
        if start < 1 || needle.is_empty() {
            return Some(i32::from(start >= 1));
        }
        let found = text.char_indices().nth(start as usize - 1).and_then(|(at, _)| Some(at + text[at..].find(needle)?));
        Some(found.map_or(0, |at| text[..at].chars().count() as i32 + 1))
    };
    Ok(Arc::new((0..call.rows).map(position).collect::<Int32Array>()))
}

fn pad_type(types: &[DataType]) -> Result<DataType> {
    if types[0].is_binary() || types[0].is_nested() {
        fail!(Request, "it takes a string, not {}", super::spark_name(&types[0]));
    }
    Ok(DataType::Utf8View)
}

fn pad(call: &Call, is_left: bool) -> Result<ArrayRef> {
    let texts = cast(&call.args[0], call.gives, false)?;
    let (texts, widths, marks) = (call.column(texts.as_string_view()), call.int(1), call.text(2));
    call.each_text(|row, out| {
        let (text, width) = (texts.at(row), length(widths.at(row).into())?);
        let filling = marks.at(row).chars().cycle().take(width.saturating_sub(text.chars().count()));
        let kept = text.chars().take(width);
        if is_left {
            out.extend(filling.chain(kept))
        } else {
            out.extend(kept.chain(filling))
        }
        Ok(true)
    })
}

/// The marks are for capitals, small letters, digits and the rest. A null one keeps them.
fn mask(call: &Call) -> Result<ArrayRef> {
    let (texts, marks) = (call.text(0), [1, 2, 3, 4].map(|position| call.text(position)));
    strings(call.rows, |row, out| {
        let marks = marks.map(|mark| mark.get(row).and_then(|mark| mark.chars().next()));
        let class =
            |c: char| [c.is_uppercase(), c.is_lowercase(), c.is_numeric()].iter().position(|is| *is).unwrap_or(3);
        Ok(texts.get(row).map(|text| out.extend(text.chars().map(|c| marks[class(c)].unwrap_or(c)))).is_some())
    })
}

fn replace(call: &Call) -> Result<ArrayRef> {
    let (texts, old, new) = (call.text(0), call.text(1), call.text(2));
    call.each_text(|row, out| {
        let (mut rest, old, new) = (texts.at(row), old.at(row), new.at(row));
        let find = |text: &str| match old.as_bytes() {
            [] => None,
            [byte] => memchr::memchr(*byte, text.as_bytes()),
            bytes => memchr::memmem::find(text.as_bytes(), bytes),
        };
        while let Some(at) = find(rest) {
            out.extend([&rest[..at], new]);
            rest = &rest[at + old.len()..];
            length(out.len() as i128)?;
        }
        out.push_str(rest);
        Ok(true)
    })
}

/// In lines of 76 characters, as in MIME.
fn base64(call: &Call) -> Result<ArrayRef> {
    let values = call.bytes(0);
    call.each_text(|row, out| {
        super::spell::enclosed(out, ["", "\r\n", ""], values.at(row).chunks(57), |out, line| {
            STANDARD.encode_string(line, out)
        });
        Ok(true)
    })
}

const LENIENT: GeneralPurpose =
    GeneralPurpose::new(&base64::alphabet::STANDARD, NO_PAD.with_decode_allow_trailing_bits(true));

/// Skips what is not of the alphabet, as in MIME.
fn unbase64(text: &str) -> Result<Vec<u8>> {
    let letters: Vec<u8> = text.bytes().filter(|byte| byte.is_ascii_alphanumeric() || b"+/".contains(byte)).collect();
    LENIENT.decode(letters).map_err(|_| Error::new(Kind::Data, format!("'{text}' is not in base 64")))
}

fn unknown_charset(name: &str) -> Error {
    Error::new(Kind::Request, format!("'{name}' is not one of UTF-8, UTF-16BE, UTF-16LE, US-ASCII and ISO-8859-1"))
}

fn encode(call: &Call) -> Result<ArrayRef> {
    let (texts, charsets) = (call.text(0), call.text(1));
    call.each_bytes(|row| {
        let (text, charset) = (texts.at(row), charsets.at(row));
        let bytes = match charset.to_uppercase().as_str() {
            "UTF-8" => Some(text.into()),
            "US-ASCII" => text.is_ascii().then(|| text.into()),
            "ISO-8859-1" => text.chars().map(|c| u8::try_from(c).ok()).collect(),
            "UTF-16BE" => Some(text.encode_utf16().flat_map(u16::to_be_bytes).collect()),
            "UTF-16LE" => Some(text.encode_utf16().flat_map(u16::to_le_bytes).collect()),
            _ => return Err(unknown_charset(charset)),
        };
        if bytes.is_none() { fail!(Data, "'{text}' cannot be written in {charset}") } else { Ok(bytes) }
    })
}

fn decode(call: &Call) -> Result<ArrayRef> {
    let (values, charsets) = (call.bytes(0), call.text(1));
    call.each_text(|row, out| {
        let (bytes, charset) = (values.at(row), charsets.at(row));
        let wide = |unit: fn([u8; 2]) -> u16| {
            let (pairs, []) = bytes.as_chunks::<2>() else { return None };
            char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>().ok()
        };
        let text = match charset.to_uppercase().as_str() {
            "UTF-8" => String::from_utf8(bytes.into()).ok(),
            "US-ASCII" => String::from_utf8(bytes.into()).ok().filter(|text| text.is_ascii()),
            "ISO-8859-1" => Some(bytes.iter().copied().map(char::from).collect()),
            "UTF-16BE" => wide(u16::from_be_bytes),
            "UTF-16LE" => wide(u16::from_le_bytes),
            _ => return Err(unknown_charset(charset)),
        };
        let Some(text) = text else { fail!(Data, "the bytes are not in {charset}") };
        *out = text;
        Ok(true)
    })
}
