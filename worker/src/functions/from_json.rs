//! `from_json` and `to_json`, a column at a time.

use super::call::{Call, list, lists, span, strings};
use super::cast::{cast, micros};
use super::json::{Json, Leniency, Reader, is_integer, quoted};
use super::spell::{self, enclosed};
use super::time_pattern::Pattern;
use super::types::{element, pair, timestamp};
use super::zone::{DAY, Zone};
use super::{Gives, Kernel, TEXT, kernel, maps, variant};
use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, Int64Array, StringViewArray, StructArray};
use arrow::datatypes::{DataType, Date32Type, TimestampMicrosecondType};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use dredge_common::{Result, fail};
use std::rc::Rc;
use std::sync::Arc;

pub fn kernels() -> Vec<Kernel> {
    // The second argument of the first is a null of the wanted type.
    vec![kernel("parse_as", "text any map", Gives::Like(1), from_json), kernel("to_json", "any map", TEXT, to_json)]
}

#[derive(Default)]
struct Options {
    fails_fast: bool,
    keeps_nulls: bool,
    date: Option<Rc<Pattern>>,
    instant: Option<Rc<Pattern>>,
    local: Option<Rc<Pattern>>,
}

impl Options {
    fn of(map: &ArrayRef) -> Result<Self> {
        let (names, values) = (spell::spell(map.as_map().keys())?, spell::spell(map.as_map().values())?);
        let mut options = Self::default();
        for (name, value) in names.as_string_view().iter().zip(values.as_string_view()) {
            let (name, value) = (name.unwrap_or_default(), value.unwrap_or_default());
            match (name.to_lowercase().as_str(), value.to_lowercase().as_str()) {
                ("mode", mode @ ("permissive" | "failfast")) => options.fails_fast = mode == "failfast",
                ("ignorenullfields", flag @ ("true" | "false")) => options.keeps_nulls = flag == "false",
                ("dateformat", _) => options.date = Some(Pattern::new(value)?),
                ("timestampformat", _) => options.instant = Some(Pattern::new(value)?),
                ("timestampntzformat", _) => options.local = Some(Pattern::new(value)?),
                _ => fail!(Request, "the option {name} = '{value}' is not supported"),
            }
        }
        Ok(options)
    }

    fn pattern(&self, kind: &DataType) -> Option<Rc<Pattern>> {
        match kind {
            DataType::Date32 => self.date.clone(),
            DataType::Timestamp(_, Some(_)) => self.instant.clone(),
            DataType::Timestamp(_, None) => self.local.clone(),
            _ => None,
        }
    }
}

/// A value that is missing or null is `None`.
type Values<'a> = [Option<&'a Json<'a>>];

fn given<'a>(json: &'a Json<'a>) -> Option<&'a Json<'a>> {
    Some(json).filter(|json| !matches!(json, Json::Null))
}

/// The texts of the values that may become a `kind`.
fn texts(values: &Values, kind: &DataType) -> Result<ArrayRef> {
    strings(values.len(), |row, out| {
        let text: &str = match values[row] {
            Some(json) if kind.is_string() => {
                json.write_bare(out, false);
                ""
            }
            Some(Json::Flag(flag)) if *kind == DataType::Boolean => {
                if *flag {
                    "true"
                } else {
                    "false"
                }
            }
            Some(Json::Number(number)) if kind.is_numeric() && (!kind.is_integer() || is_integer(number)) => number,
            Some(Json::Text(text)) if kind.is_decimal() => &text.replace(',', ""),
            Some(Json::Text(text)) if kind.is_floating() => match &**text {
                "NaN" | "Infinity" | "+Infinity" | "-Infinity" | "+INF" | "-INF" => text,
                _ => return Ok(false),
            },
            Some(Json::Text(text)) if kind.is_temporal() || kind.is_binary() => text,
            // A whole number counts seconds.
            Some(Json::Number(number)) if matches!(kind, DataType::Timestamp(_, Some(_))) => {
                let Some(time) = number.parse().ok().and_then(chrono::DateTime::from_timestamp_secs) else {
                    return Ok(false);
                };
                &time.to_rfc3339()
            }
            _ => return Ok(false),
        };
        out.push_str(text);
        Ok(true)
    })
}

fn atoms(values: &Values, kind: &DataType, options: &Options) -> Result<ArrayRef> {
    let array = texts(values, kind)?;
    let texts = array.as_string_view().iter();
    if kind.is_binary() {
        return Ok(Arc::new(texts.map(|text| STANDARD.decode(text?).ok()).collect::<BinaryArray>()));
    }
    let Some(pattern) = options.pattern(kind) else { return cast(&array, kind, true) };
    let zone = if let DataType::Timestamp(_, zone) = kind { zone.as_deref() } else { None };
    let own = Zone::of(kind)?;
    let time = |(text, json): (Option<&str>, &Option<&Json>)| {
        let read = match json {
            Some(Json::Number(_)) => text.and_then(super::zone::read_time),
            _ => text.map(|text| pattern.read(text)).transpose()?.flatten(),
        };
        Ok(read.map(|(local, written)| written.filter(|_| zone.is_some()).unwrap_or(own).instant(local)))
    };
    let times = texts.zip(values).map(time).collect::<Result<Int64Array>>()?;
    let times: ArrayRef =
        Arc::new(times.reinterpret_cast::<TimestampMicrosecondType>().with_data_type(timestamp(zone)));
    cast(&times, kind, true)
}

/// A value that does not fit becomes null. So does the array or the map that holds it, but not the struct.
fn build<'a>(values: &Values<'a>, kind: &DataType, options: &Options) -> Result<ArrayRef> {
    let misfit = |values: &Values, array: &ArrayRef, at: usize| values[at].is_some() && array.is_null(at);
    let array = match kind {
        _ if super::is_variant(kind) => variant::from_values(values.iter().copied())?,
        DataType::Struct(fields) => {
            let members =
                |json: &Option<&'a Json<'a>>| if let Some(Json::Object(own)) = json { Some(own) } else { None };
            let columns = fields.iter().map(|field| {
                let member = |json| given(&members(json)?.iter().rfind(|(name, _)| name == field.name())?.1);
                build(&values.iter().map(member).collect::<Vec<_>>(), field.data_type(), options)
            });
            let nulls = values.iter().map(|json| members(json).is_some()).collect();
            Arc::new(StructArray::try_new(fields.clone(), columns.collect::<Result<_>>()?, Some(nulls))?)
        }
        DataType::List(_) | DataType::Map(..) => {
            let mut names: Vec<&str> = Vec::new();
            let (offsets, nulls, items) = lists(values.len(), |row, out| {
                match (values[row], kind) {
                    (Some(Json::Array(items)), DataType::List(_)) => out.extend(items.iter().map(given)),
                    (Some(Json::Object(members)), DataType::Map(..)) => {
                        names.extend(members.iter().map(|(name, _)| &**name));
                        out.extend(members.iter().map(|(_, value)| given(value)));
                    }
                    _ => return Ok(false),
                }
                Ok(true)
            })?;
            let inner = element(kind).or(pair(kind).map(|(_, value)| value)).unwrap_or(DataType::Null);
            let built = build(&items, &inner, options)?;
            let fits = |row| {
                nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row))
                    && !span(&offsets, row).any(|at| misfit(&items, &built, at))
            };
            let nulls = Some((0..values.len()).map(fits).collect());
            let whole = match kind {
                DataType::List(_) => list(offsets, nulls, built)?,
                _ => maps::unchecked(offsets, nulls, Arc::new(StringViewArray::from(names)), built)?,
            };
            cast(&whole, kind, false)?
        }
        _ => atoms(values, kind, options)?,
    };
    if options.fails_fast && (0..values.len()).any(|at| misfit(values, &array, at)) {
        fail!(Data, "a value is not of type {}, and the mode is FAILFAST", super::spark_name(kind));
    }
    Ok(array)
}

fn from_json(call: &Call) -> Result<ArrayRef> {
    let (texts, options) = (call.text(0), Options::of(&call.args[2])?);
    let is_struct = |kind: &DataType| matches!(kind, DataType::Struct(_)) && !super::is_variant(kind);
    let holds_structs = element(call.gives).is_some_and(|element| is_struct(&element));
    if matches!(call.gives, DataType::Struct(fields) if fields.find("_corrupt_record").is_some()) {
        fail!(Request, "the field _corrupt_record is not supported; test the document with try_parse_json");
    }
    let document = |row| {
        let Some(text) = texts.get(row).filter(|text| !text.trim().is_empty()) else { return Ok(None) };
        Ok(match (Reader { rest: text, leniency: Leniency::SingleQuotes }).value(0) {
            Some(json @ Json::Object(_)) if holds_structs => Some(Json::Array(vec![json])),
            Some(json @ Json::Object(_)) => Some(json),
            None if options.fails_fast => fail!(Data, "'{text:.100}' is not JSON, and the mode is FAILFAST"),
            // What is no object gives a struct of nulls.
            _ if is_struct(call.gives) && !options.fails_fast => Some(Json::Object(Vec::new())),
            other => other,
        })
    };
    let documents = (0..call.rows).map(document).collect::<Result<Vec<_>>>()?;
    build(&documents.iter().map(Option::as_ref).collect::<Vec<_>>(), call.gives, &options)
}

fn to_json(call: &Call) -> Result<ArrayRef> {
    if !call.args[0].data_type().is_nested() {
        fail!(Request, "it takes a struct, an array, a map or a variant");
    }
    written(&call.full(0)?, &Options::of(&call.args[1])?)
}

/// Each value as JSON.
fn written(array: &ArrayRef, options: &Options) -> Result<ArrayRef> {
    let each = |write: &dyn Fn(usize, &mut String)| {
        spell::each(array, |row, out| {
            write(row, out);
            Ok(())
        })
    };
    let part = |out: &mut String, texts: &ArrayRef, at: usize| {
        out.push_str(if texts.is_valid(at) { texts.as_string_view().value(at) } else { "null" });
    };
    let member = |out: &mut String, name: &str, texts: &ArrayRef, at: usize| {
        quoted(out, name);
        out.push(':');
        part(out, texts, at);
    };
    match array.data_type() {
        kind if super::is_variant(kind) => variant::to_json(array),
        DataType::Struct(fields) => {
            let columns = array
                .as_struct()
                .columns()
                .iter()
                .map(|column| written(column, options))
                .collect::<Result<Vec<_>>>()?;
            each(&|row, out| {
                let kept =
                    fields.iter().zip(&columns).filter(|(_, column)| options.keeps_nulls || column.is_valid(row));
                enclosed(out, ["{", ",", "}"], kept, |out, (field, column)| member(out, field.name(), column, row));
            })
        }
        DataType::List(_) => {
            let (offsets, items) =
                (array.as_list::<i32>().value_offsets(), written(array.as_list::<i32>().values(), options)?);
            each(&|row, out| enclosed(out, ["[", ",", "]"], span(offsets, row), |out, at| part(out, &items, at)))
        }
        DataType::Map(..) if !array.as_map().key_type().is_temporal() && !array.as_map().key_type().is_nested() => {
            let map = array.as_map();
            let (names, values) = (spell::spell(map.keys())?, written(map.values(), options)?);
            let entry = |out: &mut String, at| member(out, names.as_string_view().value(at), &values, at);
            each(&|row, out| enclosed(out, ["{", ",", "}"], span(map.value_offsets(), row), entry))
        }
        DataType::Date32 | DataType::Timestamp(..) => written_times(array, options),
        kind if kind.is_nested() => {
            fail!(Request, "a value of type {} cannot be written as JSON", super::spark_name(kind))
        }
        DataType::Binary => each(&|row, out| quoted(out, &STANDARD.encode(array.as_binary::<i32>().value(row)))),
        _ => written_atoms(array),
    }
}

fn written_times(array: &ArrayRef, options: &Options) -> Result<ArrayRef> {
    let kind = array.data_type();
    let (usual, times) = match kind {
        DataType::Date32 => {
            ("yyyy-MM-dd", array.as_primitive::<Date32Type>().unary(|day| i64::from(day).saturating_mul(DAY)))
        }
        DataType::Timestamp(_, None) => ("yyyy-MM-dd'T'HH:mm:ss.SSS", micros(array)?),
        _ => ("yyyy-MM-dd'T'HH:mm:ss.SSSXXX", micros(array)?),
    };
    let (pattern, zone, mut text) =
        (options.pattern(kind).map_or_else(|| Pattern::new(usual), Ok)?, Zone::of(kind)?, String::new());
    spell::each(array, |row, out| {
        text.clear();
        pattern.write(&mut text, times.value(row), zone).map(|()| quoted(out, &text))
    })
}

/// Java gives a decimal under a millionth an exponent.
fn tiny_decimal(text: &str) -> Option<String> {
    let (sign, fraction) = text.split_once("0.").filter(|(sign, _)| ["", "-"].contains(sign))?;
    let zeros = fraction.find(|digit| digit != '0').unwrap_or(fraction.len() - 1);
    let (first, rest) = fraction[zeros..].split_at(1);
    (zeros >= 6).then(|| format!("{sign}{first}{}{rest}E-{}", if rest.is_empty() { "" } else { "." }, zeros + 1))
}

fn written_atoms(array: &ArrayRef) -> Result<ArrayRef> {
    let (kind, texts) = (array.data_type(), spell::spell(array)?);
    let (texts, is_bare) = (texts.as_string_view(), kind.is_numeric() || *kind == DataType::Boolean);
    spell::each(texts, |row, out| {
        match texts.value(row) {
            text if kind.is_decimal() => out.push_str(tiny_decimal(text).as_deref().unwrap_or(text)),
            // NaN and Infinity are strings.
            text if is_bare && !text.ends_with(['N', 'y']) => out.push_str(text),
            text => quoted(out, text),
        }
        Ok(())
    })
}
