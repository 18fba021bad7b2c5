//! From texts to arrays, a column at a time. A value that does not fit marks its record as malformed,
//! and leaves a null.

use super::json;
use super::values::{self, Misfit};
use crate::functions::zone::Zone;
use arrow::array::{
    ArrayRef, AsArray, BinaryArray, BooleanArray, ListArray, MapArray, PrimitiveArray, StringArray, StringViewArray,
    StructArray, new_null_array,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::*;
use dredge_common::Result;
use dredge_common::schema::{Matching, Type, conform};
use dredge_proto::Dialect;
use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

/// One value, at any depth, of the record with this number in its batch.
#[derive(Clone)]
pub struct Cell<'a> {
    pub record: usize,
    pub text: Option<Cow<'a, str>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Syntax {
    Plain,
    Json,
}

pub struct Decoder<'a> {
    pub dialect: &'a Dialect,
    /// The first of each record.
    pub faults: Vec<Option<String>>,
}

pub fn extra_column(name: &str) -> String {
    format!("the table has no column `{name}`; set `evolve` to add it, or `extra_columns` to ignore")
}

fn within(path: &str, name: &str) -> String {
    if path.is_empty() { name.into() } else { format!("{path}.{name}") }
}

fn json_cell(record: usize, value: &str) -> Cell<'_> {
    Cell { record, text: (value != "null").then_some(value.into()) }
}

impl Decoder<'_> {
    pub fn blame(&mut self, record: usize, fault: impl FnOnce() -> String) {
        self.faults[record].get_or_insert_with(fault);
    }

    /// The parts of a nested value. `None` for null.
    fn parts<'a, T>(&mut self, cell: &'a Cell, path: &str, read: impl Fn(&'a str) -> Result<T, String>) -> Option<T> {
        let parts = read(cell.text.as_deref()?);
        let place = |cause| if path.is_empty() { cause } else { format!("column `{path}`: {cause}") };
        parts.map_err(|cause| self.blame(cell.record, || place(cause))).ok()
    }

    /// The fields of JSON objects, and which objects are not null.
    pub fn fields(&mut self, cells: &[Cell], fields: &Fields, path: &str) -> Result<(Vec<ArrayRef>, NullBuffer)> {
        let positions: HashMap<String, usize> =
            fields.iter().map(|field| field.name().to_lowercase()).zip(0..).collect();
        let nulls: Vec<Cell> = cells.iter().map(|cell| Cell { record: cell.record, text: None }).collect();
        let (mut columns, mut is_valid) = (vec![nulls; fields.len()], Vec::new());
        for (row, cell) in cells.iter().enumerate() {
            let members = self.parts(cell, path, json::members);
            is_valid.push(members.is_some());
            let mut likely = 0;
            for (key, value) in members.into_iter().flatten() {
                let is_next = fields.get(likely).is_some_and(|field| *field.name() == key);
                let position = is_next.then_some(likely).or_else(|| positions.get(&key.to_lowercase()).copied());
                let Some(position) = position else {
                    if self.dialect.is_landing && !self.dialect.ignores_extra_columns && value != "null" {
                        self.blame(cell.record, || extra_column(&within(path, &key)));
                    }
                    continue;
                };
                let earlier = std::mem::replace(&mut columns[position][row], json_cell(cell.record, value));
                if earlier.text.is_some() && self.dialect.is_landing {
                    self.blame(cell.record, || format!("it has the key `{}` twice", within(path, &key)));
                }
                likely = position + 1;
            }
        }
        let array = |(cells, field): (&Vec<Cell>, &FieldRef)| {
            self.array(cells, Syntax::Json, field.data_type(), &within(path, field.name()))
        };
        Ok((columns.iter().zip(fields).map(array).collect::<Result<_>>()?, is_valid.into()))
    }

    /// A nested value is JSON, in a CSV file too.
    pub fn array(&mut self, cells: &[Cell], syntax: Syntax, kind: &DataType, path: &str) -> Result<ArrayRef> {
        let (mut lengths, mut is_valid) = (Vec::new(), Vec::new());
        Ok(match kind {
            DataType::Struct(fields) => {
                let (arrays, nulls) = self.fields(cells, fields, path)?;
                Arc::new(StructArray::try_new_with_length(fields.clone(), arrays, Some(nulls), cells.len())?)
            }
            DataType::List(element) => {
                let mut elements = Vec::new();
                for cell in cells {
                    let parts = self.parts(cell, path, json::elements);
                    lengths.push(parts.as_ref().map_or(0, Vec::len));
                    is_valid.push(parts.is_some());
                    elements.extend(parts.into_iter().flatten().map(|value| json_cell(cell.record, value)));
                }
                let values = self.array(&elements, Syntax::Json, element.data_type(), path)?;
                Arc::new(ListArray::try_new(
                    element.clone(),
                    OffsetBuffer::from_lengths(lengths),
                    values,
                    Some(is_valid.into()),
                )?)
            }
            DataType::Map(entry, sorted) if let DataType::Struct(pair) = entry.data_type() => {
                let (mut keys, mut values) = (Vec::new(), Vec::new());
                for cell in cells {
                    let parts = self.parts(cell, path, json::members);
                    is_valid.push(parts.is_some());
                    let mut own = Vec::new();
                    let mut seen = std::collections::HashSet::new();
                    for (key, value) in parts.into_iter().flatten() {
                        let key = Cell { record: cell.record, text: Some(key) };
                        // A map's key cannot be null, not even in a malformed record.
                        let is_readable = pair[0].data_type().is_string()
                            || self
                                .array(std::slice::from_ref(&key), Syntax::Plain, pair[0].data_type(), path)?
                                .is_valid(0);
                        if is_readable && seen.insert(key.text.clone()) {
                            own.push(key);
                            values.push(json_cell(cell.record, value));
                        } else {
                            self.blame(cell.record, || format!("column `{path}`: a key is empty, or is there twice"));
                        }
                    }
                    lengths.push(own.len());
                    keys.extend(own);
                }
                let keys = self.array(&keys, Syntax::Plain, pair[0].data_type(), path)?;
                let values = self.array(&values, Syntax::Json, pair[1].data_type(), path)?;
                let entries = StructArray::try_new(pair.clone(), vec![keys, values], None)?;
                let offsets = OffsetBuffer::from_lengths(lengths);
                Arc::new(MapArray::try_new(entry.clone(), offsets, entries, Some(is_valid.into()), *sorted)?)
            }
            _ => self.plain(cells, syntax, kind, path)?,
        })
    }

    fn text<'a>(&mut self, cell: &'a Cell, syntax: Syntax, path: &str) -> Option<Cow<'a, str>> {
        match syntax {
            Syntax::Plain => cell.text.as_deref().map(Cow::from),
            Syntax::Json => self.parts(cell, path, json::unquoted),
        }
    }

    fn parsed<T>(
        &mut self,
        cell: &Cell,
        (syntax, kind, path): (Syntax, &DataType, &str),
        parse: impl Fn(&str) -> Result<T, Misfit>,
    ) -> Option<T> {
        let text = self.text(cell, syntax, path)?;
        let text =
            Some(text.trim()).filter(|text| !text.is_empty() && self.dialect.null_value.as_deref() != Some(text))?;
        let is_landing = self.dialect.is_landing;
        let fault = |misfit| {
            let shown: String = text.chars().take(60).collect();
            let kind = Type::from_arrow(kind).unwrap_or(Type::String);
            match misfit {
                Misfit::Inexact => format!("column `{path}`: '{shown}' does not fit {kind}"),
                Misfit::DateOrder if is_landing => {
                    format!(
                        "column `{path}`: '{shown}' may have the day or the month first; set `date_order` to dmy or mdy"
                    )
                }
                _ => format!("column `{path}`: '{shown}' cannot be read as {kind}"),
            }
        };
        parse(text).map_err(|misfit| self.blame(cell.record, || fault(misfit))).ok()
    }

    fn primitive<T: ArrowPrimitiveType>(
        &mut self,
        cells: &[Cell],
        column: (Syntax, &DataType, &str),
        parse: impl Fn(&str) -> Result<T::Native, Misfit>,
    ) -> ArrayRef {
        let (kind, is_landing) = (column.1, self.dialect.is_landing);
        // Outside landing files, a value is cast: a decimal is rounded, and a date loses its time.
        let cast = |text: &str| {
            let array = conform(&(Arc::new(StringArray::from(vec![text])) as ArrayRef), kind, Matching::Position);
            Some(array.ok()?.as_primitive::<T>().value(0))
        };
        let read = |text: &str| parse(text).or_else(|misfit| (!is_landing).then(|| cast(text)).flatten().ok_or(misfit));
        let values: PrimitiveArray<T> = cells.iter().map(|cell| self.parsed(cell, column, read)).collect();
        Arc::new(values.with_data_type(kind.clone()))
    }

    fn plain(&mut self, cells: &[Cell], syntax: Syntax, kind: &DataType, path: &str) -> Result<ArrayRef> {
        fn whole<T: TryFrom<i128>>(number: &str) -> Result<T, Misfit> {
            values::scaled(number, 0)?.try_into().map_err(|_| Misfit::Inexact)
        }
        let (column, dialect) = ((syntax, kind, path), self.dialect);
        Ok(match kind {
            DataType::Utf8View => {
                Arc::new(cells.iter().map(|cell| self.text(cell, syntax, path)).collect::<StringViewArray>())
            }
            DataType::Binary => {
                let bytes = |cell| Some(self.text(cell, syntax, path)?.into_owned().into_bytes());
                Arc::new(cells.iter().map(bytes).collect::<BinaryArray>())
            }
            DataType::Boolean => {
                Arc::new(cells.iter().map(|cell| self.parsed(cell, column, values::truth)).collect::<BooleanArray>())
            }
            DataType::Int8 => self.primitive::<Int8Type>(cells, column, |text| whole(&values::number(text, dialect)?)),
            DataType::Int16 => {
                self.primitive::<Int16Type>(cells, column, |text| whole(&values::number(text, dialect)?))
            }
            DataType::Int32 => {
                self.primitive::<Int32Type>(cells, column, |text| whole(&values::number(text, dialect)?))
            }
            DataType::Int64 => {
                self.primitive::<Int64Type>(cells, column, |text| whole(&values::number(text, dialect)?))
            }
            DataType::Float32 => {
                self.primitive::<Float32Type>(cells, column, |text| values::float(&values::number(text, dialect)?))
            }
            DataType::Float64 => {
                self.primitive::<Float64Type>(cells, column, |text| values::float(&values::number(text, dialect)?))
            }
            DataType::Decimal128(precision, scale) => self.primitive::<Decimal128Type>(cells, column, |text| {
                let value = values::scaled(&values::number(text, dialect)?, *scale)?;
                Some(value)
                    .filter(|value| Decimal128Type::is_valid_decimal_precision(*value, *precision))
                    .ok_or(Misfit::Inexact)
            }),
            DataType::Date32 => self.primitive::<Date32Type>(cells, column, |text| {
                let time = Some(values::time(text, dialect)?).filter(|time| time.time() == chrono::NaiveTime::MIN);
                time.map(|time| Date32Type::from_naive_date(time.date())).ok_or(Misfit::Inexact)
            }),
            DataType::Timestamp(_, own) => {
                let zone = own.as_ref().and(dialect.time_zone.as_deref()).map_or(Ok(Zone::UTC), Zone::required)?;
                self.primitive::<TimestampMicrosecondType>(cells, column, |text| values::instant(text, dialect, zone))
            }
            _ => {
                cells.iter().for_each(|cell| _ = self.parsed(cell, column, |_| Err::<(), _>(Misfit::Inexact)));
                new_null_array(kind, cells.len())
            }
        })
    }
}
