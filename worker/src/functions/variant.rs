//! VARIANT, in Parquet's binary encoding: a dictionary of names, and a value that refers to it.

use super::call::{Call, strings};
use super::json::{self, Json, Leniency, MAX_DEPTH, Reader, Step};
use super::{BOOLEAN, Gives, Kernel, kernel, spell, types};
use arrow::array::{Array, ArrayRef, AsArray, BinaryBuilder, BooleanArray, NullBufferBuilder, StructArray};
use arrow::datatypes::{DataType, Decimal128Type, DecimalType};
use dredge_common::{Error, Kind, Result, fail};
use std::collections::HashMap;
use std::sync::Arc;

// The two low bits of a value's first byte.
const PRIMITIVE: u8 = 0;
const SHORT_TEXT: u8 = 1;
const OBJECT: u8 = 2;
const ARRAY: u8 = 3;

pub fn kernels() -> Vec<Kernel> {
    vec![
        kernel("parse_json", "text", Gives::Type(types::variant()), |call| parse(call, false)),
        kernel("try_parse_json", "text", Gives::Type(types::variant()), |call| parse(call, true)),
        kernel("variant_at", "variant text", Gives::Like(0), at_path),
        kernel("is_variant_null", "variant", BOOLEAN, |call| {
            let is_null = |row| Some(Variant::at(&call.args[0], row).is_some_and(|own| own.value.first() == Some(&0)));
            Ok(Arc::new((0..call.rows).map(is_null).collect::<BooleanArray>()))
        }),
    ]
}

/// From each row's dictionary and value.
fn build<B: AsRef<[u8]>>(rows: impl Iterator<Item = Result<Option<[B; 2]>>>) -> Result<ArrayRef> {
    let (mut parts, mut nulls) = ([BinaryBuilder::new(), BinaryBuilder::new()], NullBufferBuilder::new(0));
    for row in rows {
        let row = row?;
        nulls.append(row.is_some());
        for (side, part) in parts.iter_mut().enumerate() {
            part.append_value(row.as_ref().map_or(&[][..], |row| row[side].as_ref()));
        }
    }
    let DataType::Struct(fields) = types::variant() else { return Err(Error::internal("a variant is a struct")) };
    Ok(Arc::new(StructArray::try_new(
        fields,
        parts.map(|mut part| Arc::new(part.finish()) as ArrayRef).into(),
        nulls.finish(),
    )?))
}

pub fn from_values<'a>(values: impl Iterator<Item = Option<&'a Json<'a>>>) -> Result<ArrayRef> {
    build(values.map(|json| Ok(json.and_then(encoded))))
}

fn parse(call: &Call, is_lenient: bool) -> Result<ArrayRef> {
    build(call.text(0).array.iter().map(|text| {
        let Some(text) = text else { return Ok(None) };
        match (Reader { rest: text, leniency: Leniency::Nothing }).value(0).as_ref().and_then(encoded) {
            None if !is_lenient => {
                fail!(Data, "'{text:.100}' is not JSON, or repeats a key; try_parse_json gives null instead")
            }
            encoded => Ok(encoded),
        }
    }))
}

/// The bytes that a number up to this one needs.
fn width(largest: usize) -> usize {
    (largest.max(1).ilog2() / 8 + 1) as usize
}

fn put(out: &mut Vec<u8>, numbers: impl IntoIterator<Item = usize>, width: usize) {
    numbers.into_iter().for_each(|number| out.extend(&number.to_le_bytes()[..width]));
}

/// `None` if an object repeats a key.
fn encoded(json: &Json) -> Option<[Vec<u8>; 2]> {
    let (mut ids, mut value) = (HashMap::new(), Vec::new());
    encode(json, &mut ids, &mut value)?;
    let mut names: Vec<&str> = ids.keys().copied().collect();
    names.sort_by_key(|name| ids[name]);
    let ends = names.iter().scan(0, |end, name| {
        *end += name.len();
        Some(*end)
    });
    let size = width(names.iter().map(|name| name.len()).sum::<usize>().max(names.len()));
    let mut metadata = vec![1 | (size as u8 - 1) << 6];
    put(&mut metadata, [names.len(), 0].into_iter().chain(ends), size);
    metadata.extend(names.iter().flat_map(|name| name.bytes()));
    Some([metadata, value])
}

/// As the smallest integer or decimal that holds it, or else as a double.
fn encode_number(text: &str, out: &mut Vec<u8>) -> Option<()> {
    let scale = text.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    let is_exact = scale <= 38 && !text.contains(char::is_alphabetic);
    if let Ok(number) = text.parse::<i64>() {
        let class = [8, 16, 32].iter().take_while(|bits| number >> (**bits - 1) != number >> 63).count();
        out.push((3 + class as u8) << 2);
        out.extend(&number.to_le_bytes()[..1 << class]);
    } else if let Some(units) = is_exact.then(|| super::cast::read_decimal(text, 38, scale as i8)).flatten() {
        let class =
            [9, 18].iter().take_while(|digits| scale > **digits || units.abs() >= 10i128.pow(**digits as u32)).count();
        out.extend([(8 + class as u8) << 2, scale as u8]);
        out.extend(&units.to_le_bytes()[..4 << class]);
    } else {
        out.push(7 << 2);
        out.extend(text.parse::<f64>().ok()?.to_le_bytes());
    }
    Some(())
}

fn encode<'a>(json: &'a Json, ids: &mut HashMap<&'a str, usize>, out: &mut Vec<u8>) -> Option<()> {
    let (mut data, mut places) = (Vec::new(), Vec::new());
    let mut add = |name: Option<&'a str>, item: &'a Json| {
        let next = ids.len();
        places.push((name.unwrap_or_default(), name.map_or(0, |name| *ids.entry(name).or_insert(next)), data.len()));
        encode(item, ids, &mut data)
    };
    match json {
        Json::Null => out.push(0),
        Json::Flag(flag) => out.push(if *flag { 1 << 2 } else { 2 << 2 }),
        Json::Number(number) => encode_number(number, out)?,
        Json::Text(text) if text.len() < 64 => {
            out.extend([SHORT_TEXT | (text.len() as u8) << 2].into_iter().chain(text.bytes()))
        }
        Json::Text(text) => {
            out.extend([16 << 2].into_iter().chain((text.len() as u32).to_le_bytes()).chain(text.bytes()))
        }
        Json::Array(items) => items.iter().try_for_each(|item| add(None, item))?,
        Json::Object(members) => members.iter().try_for_each(|(name, item)| add(Some(name), item))?,
    }
    let (is_large, offset_size) = (places.len() > 255, width(data.len()));
    let id_size = match json {
        Json::Array(_) => {
            out.push(ARRAY | (u8::from(is_large) << 2 | (offset_size as u8 - 1)) << 2);
            0
        }
        Json::Object(_) => {
            // In the order in which Spark searches them.
            places.sort_by(|a, b| a.0.encode_utf16().cmp(b.0.encode_utf16()));
            places.windows(2).all(|pair| pair[0].0 != pair[1].0).then_some(())?;
            let id_size = width(places.iter().map(|(_, id, _)| *id).max().unwrap_or(0));
            out.push(OBJECT | (u8::from(is_large) << 4 | (id_size as u8 - 1) << 2 | (offset_size as u8 - 1)) << 2);
            id_size
        }
        _ => return Some(()),
    };
    put(out, [places.len()], if is_large { 4 } else { 1 });
    put(out, places.iter().map(|(_, id, _)| *id), id_size);
    put(out, places.iter().map(|(.., offset)| *offset).chain([data.len()]), offset_size);
    out.extend(data);
    Some(())
}

#[derive(Clone, Copy)]
struct Variant<'a> {
    metadata: &'a [u8],
    value: &'a [u8],
}

fn unsigned(bytes: &[u8], at: usize, size: usize) -> Option<usize> {
    Some(bytes.get(at..at + size)?.iter().rev().fold(0, |number, byte| number << 8 | usize::from(*byte)))
}

fn signed(bytes: &[u8]) -> i128 {
    let sign = -i128::from(bytes.last().is_some_and(|byte| *byte >= 128));
    bytes.iter().rev().fold(sign, |number, byte| number << 8 | i128::from(*byte))
}

fn unreadable() -> Error {
    Error::new(Kind::Data, "a variant is corrupt, or holds a timestamp, bytes or a UUID, which cannot be read")
}

impl<'a> Variant<'a> {
    fn at(array: &'a ArrayRef, row: usize) -> Option<Self> {
        let part = |side: usize| array.as_struct().column(side).as_binary::<i32>().value(row);
        array.is_valid(row).then(|| Self { metadata: part(0), value: part(1) })
    }

    fn name(self, id: usize) -> Option<&'a str> {
        let size = usize::from(self.metadata.first()? >> 6) + 1;
        let number = |place: usize| unsigned(self.metadata, 1 + place * size, size);
        let names = self.metadata.get(1 + (number(0)? + 2) * size..)?;
        str::from_utf8(names.get(number(id + 1)?..number(id + 2)?)?).ok()
    }

    /// Of an object, with their names, or of an array.
    fn parts(self) -> Option<Vec<(Option<&'a str>, Self)>> {
        let (kind, header) = (self.value.first()? & 3, usize::from(self.value[0] >> 2));
        let (is_large, id_size) = match kind {
            OBJECT => (header & 16 != 0, (header >> 2 & 3) + 1),
            ARRAY => (header & 4 != 0, 0),
            _ => return Some(Vec::new()),
        };
        let (ids, offset_size) = (if is_large { 5 } else { 2 }, (header & 3) + 1);
        let count = unsigned(self.value, 1, ids - 1)?;
        let offset = |place: usize| unsigned(self.value, ids + count * id_size + place * offset_size, offset_size);
        let data = self.value.get(ids + count * id_size + (count + 1) * offset_size..)?;
        let mut starts = (0..=count).map(offset).collect::<Option<Vec<_>>>()?;
        starts.sort_unstable();
        let part = |place: usize| {
            let name = if kind == OBJECT {
                Some(self.name(unsigned(self.value, ids + place * id_size, id_size)?)?)
            } else {
                None
            };
            let start = offset(place)?;
            let end = *starts.get(starts.partition_point(|other| *other <= start))?;
            Some((name, Self { value: data.get(start..end)?, ..self }))
        };
        (0..count).map(part).collect()
    }

    fn json(self, depth: usize) -> Option<Json<'a>> {
        let (first, rest) = self.value.split_first().filter(|_| depth < MAX_DEPTH)?;
        let (mut spelled, text) = (String::new(), |bytes| Some(Json::Text(str::from_utf8(bytes).ok()?.into())));
        match (first & 3, first >> 2) {
            (SHORT_TEXT, length) => return text(rest.get(..usize::from(length))?),
            (ARRAY, _) => {
                return self
                    .parts()?
                    .iter()
                    .map(|(_, part)| part.json(depth + 1))
                    .collect::<Option<_>>()
                    .map(Json::Array);
            }
            (OBJECT, _) => {
                let member = |(name, part): (Option<&'a str>, Self)| Some((name?.into(), part.json(depth + 1)?));
                return self.parts()?.into_iter().map(member).collect::<Option<_>>().map(Json::Object);
            }
            (PRIMITIVE, 0) => return Some(Json::Null),
            (PRIMITIVE, kind @ (1 | 2)) => return Some(Json::Flag(kind == 1)),
            (PRIMITIVE, kind @ 3..=6) => spelled = signed(rest.get(..1 << (kind - 3))?).to_string(),
            (PRIMITIVE, 7) => spell::float(&mut spelled, f64::from_le_bytes(*rest.first_chunk()?)),
            (PRIMITIVE, 14) => spell::float(&mut spelled, f32::from_le_bytes(*rest.first_chunk()?)),
            (PRIMITIVE, kind @ 8..=10) => {
                let scale = *rest.first().filter(|scale| **scale <= 38)?;
                spelled = Decimal128Type::format_decimal(signed(rest.get(1..1 + (4 << (kind - 8)))?), 38, scale as i8);
                if scale > 0 {
                    spelled.truncate(spelled.trim_end_matches('0').trim_end_matches('.').len());
                }
            }
            (PRIMITIVE, 11) => {
                spell::date(&mut spelled, signed(rest.get(..4)?) as i64).ok()?;
                return Some(Json::Text(spelled.into()));
            }
            (PRIMITIVE, 16) => return text(rest.get(4..4 + unsigned(rest, 0, 4)?)?),
            _ => return None,
        }
        Some(Json::Number(spelled.into()))
    }
}

fn at_path(call: &Call) -> Result<ArrayRef> {
    let (present, mut paths) = (call.present(2), super::time::remembering(call, 1, json::path));
    build((0..call.rows).map(|row| {
        let Some(mut found) = Variant::at(&call.args[0], call.place(0, row)).filter(|_| present(row)) else {
            return Ok(None);
        };
        let Some(path) = paths(row)?.filter(|path| !path.iter().any(|step| matches!(step, Step::Each))) else {
            fail!(Request, "'{}' is not a path like $.a[0]", call.text(1).at(row))
        };
        for step in path.iter() {
            let is_wanted = |(place, (name, _)): &(usize, (Option<&str>, Variant))| match step {
                Step::Member(wanted) => *name == Some(wanted.as_str()),
                Step::Index(index) => name.is_none() && place == index,
                Step::Each => false,
            };
            let Some((_, (_, part))) = found.parts().ok_or_else(unreadable)?.into_iter().enumerate().find(is_wanted)
            else {
                return Ok(None);
            };
            found = part;
        }
        Ok(Some([found.metadata, found.value]))
    }))
}

fn json_at(array: &ArrayRef, row: usize) -> Result<Option<Json<'_>>> {
    Variant::at(array, row).map(|own| own.json(0).ok_or_else(unreadable)).transpose()
}

pub fn to_json(array: &ArrayRef) -> Result<ArrayRef> {
    strings(array.len(), |row, out| Ok(json_at(array, row)?.map(|json| json.write(out, true)).is_some()))
}

/// By way of text. A number loses its fraction on its way to an integer.
pub fn cast(array: &ArrayRef, wanted: &DataType, is_lenient: bool) -> Result<ArrayRef> {
    if wanted.is_nested() {
        fail!(Request, "a variant cannot become {}; use from_json(to_json(…))", super::spark_name(wanted));
    }
    let texts = strings(array.len(), |row, out| {
        let double = |number: &str| number.parse().unwrap_or(f64::NAN);
        match json_at(array, row)? {
            None | Some(Json::Null) => return Ok(false),
            Some(Json::Flag(flag)) if wanted.is_numeric() => out.push(if flag { '1' } else { '0' }),
            Some(Json::Number(number)) if *wanted == DataType::Boolean => {
                out.push(if double(&number) == 0.0 { '0' } else { '1' })
            }
            Some(Json::Number(number)) if wanted.is_integer() && number.contains('E') => {
                *out = double(&number).trunc().to_string()
            }
            Some(Json::Number(number)) if wanted.is_integer() => out.extend(number.split('.').next()),
            Some(Json::Number(number)) if wanted.is_temporal() => {
                let time = chrono::DateTime::from_timestamp_micros((double(&number) * 1e6).round() as i64);
                let time = time.filter(|_| matches!(wanted, DataType::Timestamp(_, Some(_))));
                *out = time.map_or_else(|| format!("the number {number}"), |time| time.to_rfc3339());
            }
            Some(json) => json.write_bare(out, true),
        }
        Ok(true)
    })?;
    super::cast(&texts, wanted, is_lenient)
}
