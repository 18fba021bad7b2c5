//! CSV and JSON files, as people save them: gzipped or not, in UTF-8 or, after a byte order mark,
//! UTF-16.

use super::Table;
use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, StringViewBuilder, new_null_array};
use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use bytes::{Buf, Bytes};
use dredge_common::schema::{Matching, Role, conform};
use dredge_common::storage::Location;
use dredge_common::{Error, Kind, Result, fail, partition};
use dredge_proto::{Add, Format};
use serde_json::value::RawValue;
use std::io::{BufRead, BufReader, Read};
use std::sync::Arc;

const BATCH_ROWS: usize = 8192;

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

fn open(file: &Location, size: u64) -> Result<impl BufRead + Send + use<>> {
    let mut raw = BufReader::new(Sequential { file: file.clone(), unread: 0..size, buffer: Bytes::new() });
    let plain: Box<dyn Read + Send> = match raw.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(flate2::read::MultiGzDecoder::new(raw)),
        [b'P', b'A', b'R', b'1', ..] => fail!(Request, "{file} is a Parquet file; read it as parquet.`…`"),
        _ => Box::new(raw),
    };
    let mut text = BufReader::with_capacity(1 << 16, super::as_utf8(plain).map_err(|error| unreadable(file, error))?);
    if text.fill_buf().map_err(|error| unreadable(file, error))?.contains(&0) {
        return Err(malformed(file, "it is not text, or is UTF-16 without a byte order mark; save it as UTF-8"));
    }
    Ok(text)
}

pub(super) fn malformed(file: &Location, cause: impl std::fmt::Display) -> Error {
    Error::new(Kind::Data, format!("the file {file} is malformed: {cause}"))
}

/// A failure of storage stays one; anything else is the file's fault.
fn unreadable(file: &Location, error: std::io::Error) -> Error {
    match error.downcast::<Error>() {
        Ok(ours) => ours,
        Err(other) => malformed(file, other),
    }
}

/// The separator that the first line uses most, outside quotes. A comma wins a tie.
fn delimiter(start: &[u8]) -> u8 {
    let unquoted = start.trim_ascii_start().split(|byte| *byte == b'"').step_by(2).flatten();
    let line: Vec<u8> = unquoted.copied().take_while(|byte| !b"\r\n".contains(byte)).collect();
    b"|\t;,"
        .iter()
        .copied()
        .max_by_key(|candidate| line.iter().filter(|byte| *byte == candidate).count())
        .unwrap_or(b',')
}

/// A CSV file's column names, and its records.
pub(super) fn csv(
    file: &Location,
    size: u64,
    header: bool,
    skips_empty_rows: bool,
) -> Result<(Vec<String>, impl Iterator<Item = Result<csv::StringRecord>> + Send + use<>)> {
    let mut text = open(file, size)?;
    let mut reader = csv::ReaderBuilder::new();
    let reader = reader.delimiter(delimiter(text.fill_buf()?)).has_headers(false).flexible(true);
    // The parser ends an open quote at the end of the file without a word, so a last line of our own
    // shows whether one was open.
    let (reader, named) = (reader.from_reader(text.chain(&b"\n\0"[..])), file.clone());
    let line = |position: Option<&csv::Position>| position.map_or(1, csv::Position::line);
    let records = reader.into_records().map(move |record| {
        let record = record.map_err(|error| match (line(error.position()), error.into_kind()) {
            (_, csv::ErrorKind::Io(error)) => unreadable(&named, error),
            (line, _) => malformed(&named, format!("line {line} is not UTF-8; save the file as UTF-8")),
        })?;
        match record.as_slice() {
            "\0" => Ok(None),
            all if all.ends_with("\n\0") => Err(malformed(
                &named,
                format!("a quote that opens in line {} is never closed", line(record.position())),
            )),
            _ => Ok(Some(record)),
        }
    });
    let mut records = records.filter_map(Result::transpose).peekable();
    let name = |(position, name): (usize, &str)| match name.trim() {
        name if header && !name.is_empty() => name.to_string(),
        _ => format!("_c{position}"),
    };
    let names: Vec<String> =
        records.peek().cloned().transpose()?.map_or(Vec::new(), |first| first.iter().enumerate().map(name).collect());
    let (width, file) = (names.len(), file.clone());
    let checked = move |record: csv::StringRecord| match record.len() {
        fields if record.as_slice().trim().is_empty() && (fields != width || skips_empty_rows) => Ok(None),
        fields if fields != width => Err(malformed(
            &file,
            format!("line {} has {fields} fields, but the first line has {width}", line(record.position())),
        )),
        _ => Ok(Some(record)),
    };
    Ok((names, records.skip(header.into()).filter_map(move |record| record.and_then(&checked).transpose())))
}

/// The objects of a file of JSON lines, or of JSON arrays, as text: a number keeps all its digits.
pub(super) fn json(file: &Location, size: u64) -> Result<impl Iterator<Item = Result<Box<RawValue>>> + Send + use<>> {
    let values = serde_json::Deserializer::from_reader(open(file, size)?).into_iter::<Box<RawValue>>();
    let file = file.clone();
    Ok(values.flat_map(move |value| {
        let object = |value: Box<RawValue>| match value.get().starts_with('{') {
            true => Ok(value),
            false => Err(malformed(&file, "a record is not a JSON object")),
        };
        match value.and_then(|value| {
            if value.get().starts_with('[') { serde_json::from_str(value.get()) } else { Ok(vec![value]) }
        }) {
            Ok(values) => values.into_iter().map(object).collect(),
            Err(error) if error.is_io() => vec![Err(unreadable(&file, error.into()))],
            Err(error) => vec![Err(malformed(&file, error))],
        }
    }))
}

fn batched<T>(mut records: impl Iterator<Item = Result<T>> + Send) -> impl Iterator<Item = Result<Vec<T>>> + Send {
    std::iter::from_fn(move || {
        let batch = records.by_ref().take(BATCH_ROWS).collect::<Result<Vec<T>>>();
        Some(batch).filter(|batch| !batch.as_ref().is_ok_and(Vec::is_empty))
    })
}

fn csv_batch(names: &[String], records: &[csv::StringRecord], schema: &SchemaRef) -> Result<RecordBatch> {
    let column = |field: &FieldRef| {
        let folded = field.name().to_lowercase();
        let Some(position) = names.iter().position(|name| name.to_lowercase() == folded) else {
            return Ok(new_null_array(field.data_type(), records.len()));
        };
        let is_text = *field.data_type() == DataType::Utf8View;
        let mut texts = StringViewBuilder::with_capacity(records.len());
        for text in records.iter().map(|record| &record[position]) {
            texts.append_option(Some(if is_text { text } else { text.trim() }).filter(|text| !text.is_empty()));
        }
        read_as(&(Arc::new(texts.finish()) as ArrayRef), field)
    };
    let options = RecordBatchOptions::new().with_row_count(Some(records.len()));
    Ok(RecordBatch::try_new_with_options(
        schema.clone(),
        schema.fields().iter().map(column).collect::<Result<_>>()?,
        &options,
    )?)
}

/// The same shape, with text in place of every plain value.
fn as_text(field: &FieldRef) -> FieldRef {
    let kind = match field.data_type() {
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(as_text).collect()),
        DataType::List(element) => DataType::List(as_text(element)),
        DataType::Map(entry, sorted) => DataType::Map(as_text(entry), *sorted),
        _ => DataType::Utf8,
    };
    Arc::new(field.as_ref().clone().with_data_type(kind))
}

fn read_as(texts: &ArrayRef, field: &FieldRef) -> Result<ArrayRef> {
    conform(texts, field.data_type(), Matching::Position)
        .map_err(|error| error.within(format!("column `{}`", field.name())))
}

/// Goes by way of text, because Arrow's own reading would cut 1.7 to the integer 1.
fn json_batch(records: &[Box<RawValue>], schema: &SchemaRef) -> Result<RecordBatch> {
    if schema.fields().is_empty() {
        return Ok(RecordBatch::try_new_with_options(
            schema.clone(),
            vec![],
            &RecordBatchOptions::new().with_row_count(Some(records.len())),
        )?);
    }
    let texts = Arc::new(Schema::new(schema.fields().iter().map(as_text).collect::<Vec<_>>()));
    let mut decoder = arrow::json::ReaderBuilder::new(texts.clone())
        .with_batch_size(BATCH_ROWS)
        .with_coerce_primitive(true)
        .build_decoder()?;
    records.iter().try_for_each(|record| decoder.decode(record.get().as_bytes()).map(drop))?;
    let texts = decoder.flush()?.unwrap_or_else(|| RecordBatch::new_empty(texts));
    let columns = texts.columns().iter().zip(schema.fields()).map(|(texts, field)| read_as(texts, field));
    Ok(RecordBatch::try_new(schema.clone(), columns.collect::<Result<_>>()?)?)
}

/// Some columns of a text file.
pub fn read(
    table: &Arc<Table>,
    add: &Arc<Add>,
    format: Format,
    columns: &[usize],
) -> Result<impl Iterator<Item = Result<RecordBatch>> + Send + use<>> {
    let file = table.resources.stores.logged(&table.root, &add.path)?;
    let schema = table.shape.physical_schema(columns);
    table.count_read(add.size);
    let batches: Box<dyn Iterator<Item = Result<RecordBatch>> + Send> = match format {
        Format::Csv { header, skips_empty_rows } => {
            let (names, records) = csv(&file, add.size, header, skips_empty_rows)?;
            Box::new(
                batched(records)
                    .map(move |records| csv_batch(&names, &records?, &schema).map_err(|error| malformed(&file, error))),
            )
        }
        _ => {
            let records = batched(json(&file, add.size)?);
            Box::new(
                records.map(move |records| json_batch(&records?, &schema).map_err(|error| malformed(&file, error))),
            )
        }
    };
    let (table, add, columns) = (table.clone(), add.clone(), columns.to_vec());
    Ok(batches.map(move |batch| {
        let (schema, mut arrays, rows) = batch?.into_parts();
        for (array, column) in arrays.iter_mut().zip(columns.iter().map(|&column| &table.shape.columns[column])) {
            if column.role == Role::Partition {
                *array = partition::array(std::iter::repeat_n(&add.partition_values, rows), column)?;
            }
        }
        Ok(RecordBatch::try_new_with_options(schema, arrays, &RecordBatchOptions::new().with_row_count(Some(rows)))?)
    }))
}
