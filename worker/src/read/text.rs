//! CSV and JSON files, as people save them: gzipped or not, in UTF-8 or, after a byte order mark,
//! UTF-16.

use super::Table;
use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, StringViewBuilder, new_null_array};
use arrow::datatypes::SchemaRef;
use bytes::{Buf, Bytes};
use dredge_common::schema::{Matching, Role, conform};
use dredge_common::storage::Location;
use dredge_common::{Error, Kind, Result, fail, partition};
use dredge_proto::{Add, Format};
use serde_json::Value;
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
) -> Result<(Vec<String>, impl Iterator<Item = Result<csv::StringRecord>> + Send + use<>)> {
    let mut text = open(file, size)?;
    let mut reader =
        csv::ReaderBuilder::new().delimiter(delimiter(text.fill_buf()?)).has_headers(header).from_reader(text);
    let file = file.clone();
    let explain = move |error: csv::Error| {
        let line = error.position().map_or(1, csv::Position::line);
        match error.into_kind() {
            csv::ErrorKind::Io(error) => unreadable(&file, error),
            csv::ErrorKind::UnequalLengths { expected_len, len, .. } => {
                malformed(&file, format!("line {line} has {len} fields, but the first line has {expected_len}"))
            }
            _ => malformed(&file, format!("line {line} is not UTF-8; save the file as UTF-8")),
        }
    };
    let name = |(position, name): (usize, &str)| match name.trim() {
        name if header && !name.is_empty() => name.to_string(),
        _ => format!("_c{position}"),
    };
    let names = reader.headers().map_err(&explain)?.iter().enumerate().map(name).collect();
    Ok((names, reader.into_records().map(move |record| record.map_err(&explain))))
}

/// The objects of a file of JSON lines, or of JSON arrays.
pub(super) fn json(file: &Location, size: u64) -> Result<impl Iterator<Item = Result<Value>> + Send + use<>> {
    let values = serde_json::Deserializer::from_reader(open(file, size)?).into_iter::<Value>();
    let file = file.clone();
    Ok(values.flat_map(move |value| {
        let object = |value: Value| match value {
            Value::Object(_) => Ok(value),
            _ => Err(malformed(&file, "a record is not a JSON object")),
        };
        match value {
            Ok(Value::Array(values)) => values.into_iter().map(object).collect(),
            Ok(value) => vec![object(value)],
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
    let column = |field: &arrow::datatypes::FieldRef| {
        let folded = field.name().to_lowercase();
        let Some(position) = names.iter().position(|name| name.to_lowercase() == folded) else {
            return Ok(new_null_array(field.data_type(), records.len()));
        };
        let is_text = *field.data_type() == arrow::datatypes::DataType::Utf8View;
        let mut texts = StringViewBuilder::with_capacity(records.len());
        for text in records.iter().map(|record| &record[position]) {
            texts.append_option(Some(if is_text { text } else { text.trim() }).filter(|text| !text.is_empty()));
        }
        conform(&(Arc::new(texts.finish()) as ArrayRef), field.data_type(), Matching::Name)
    };
    let options = RecordBatchOptions::new().with_row_count(Some(records.len()));
    Ok(RecordBatch::try_new_with_options(
        schema.clone(),
        schema.fields().iter().map(column).collect::<Result<_>>()?,
        &options,
    )?)
}

fn json_batch(records: &[Value], schema: &SchemaRef) -> Result<RecordBatch> {
    if schema.fields().is_empty() {
        return Ok(RecordBatch::try_new_with_options(
            schema.clone(),
            vec![],
            &RecordBatchOptions::new().with_row_count(Some(records.len())),
        )?);
    }
    let mut decoder = arrow::json::ReaderBuilder::new(schema.clone()).with_coerce_primitive(true).build_decoder()?;
    decoder.serialize(records)?;
    Ok(decoder.flush()?.unwrap_or_else(|| RecordBatch::new_empty(schema.clone())))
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
        Format::Csv { header } => {
            let (names, records) = csv(&file, add.size, header)?;
            Box::new(batched(records).map(move |records| csv_batch(&names, &records?, &schema)))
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
