//! Rows as JSON lines, CSV or Parquet.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::datatypes::{DataType, FieldRef, Float64Type, SchemaRef};
use arrow::error::ArrowError;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, LineDelimited, NullableEncoder, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use dredge_common::Result;
use dredge_coordinator::Batches;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::file::properties::WriterProperties;
use std::io::Write;
use std::sync::Arc;

/// Encodes what JSON has no form for as Spark does: NaN and infinities, and map keys, as strings.
#[derive(Debug)]
struct SparkJson;

struct WithClosure<F>(F);

impl<F: FnMut(usize, &mut Vec<u8>)> Encoder for WithClosure<F> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        self.0(row, out);
    }
}

impl EncoderFactory for SparkJson {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        options: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let encoder: Box<dyn Encoder> = match array.data_type() {
            DataType::Float32 | DataType::Float64 => {
                let (numbers, texts) = (
                    arrow::compute::cast(array, &DataType::Float64)?,
                    ArrayFormatter::try_new(array, &FormatOptions::new())?,
                );
                Box::new(WithClosure(move |row, out: &mut Vec<u8>| {
                    let text = texts.value(row).to_string();
                    let is_finite = numbers.as_primitive::<Float64Type>().value(row).is_finite();
                    out.extend(
                        if is_finite { text } else { format!("\"{}\"", text.replace("inf", "Infinity")) }.bytes(),
                    );
                }))
            }
            DataType::Map(..) => {
                let map = array.as_map();
                let (mut keys, mut values) =
                    (make_encoder(field, map.keys(), options)?, make_encoder(field, map.values(), options)?);
                Box::new(WithClosure(move |row, out: &mut Vec<u8>| {
                    out.push(b'{');
                    let entries = map.value_offsets()[row] as usize..map.value_offsets()[row + 1] as usize;
                    for entry in entries.clone() {
                        let mut key = Vec::new();
                        keys.encode(entry, &mut key);
                        let key = String::from_utf8_lossy(&key);
                        let key = if key.starts_with('"') {
                            key.into()
                        } else {
                            format!("\"{}\"", key.replace('\\', "\\\\").replace('"', "\\\""))
                        };
                        out.extend(format!("{}{key}:", if entry == entries.start { "" } else { "," }).bytes());
                        if values.is_null(entry) { out.extend(b"null") } else { values.encode(entry, out) }
                    }
                    out.push(b'}');
                }))
            }
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(encoder, array.nulls().cloned())))
    }
}

pub fn json(batches: Batches, out: &mut dyn Write) -> Result<()> {
    for batch in batches {
        let mut writer = arrow::json::WriterBuilder::new()
            .with_explicit_nulls(true)
            .with_encoder_factory(Arc::new(SparkJson))
            .build::<_, LineDelimited>(Vec::new());
        writer.write(&batch?)?;
        out.write_all(&writer.into_inner())?;
    }
    Ok(())
}

/// CSV has no nesting, so a nested value becomes its JSON.
fn flat(field: &FieldRef, array: &ArrayRef) -> Result<(String, ArrayRef)> {
    if !array.data_type().is_nested() {
        return Ok((field.name().clone(), array.clone()));
    }
    let options = EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(SparkJson));
    let mut encoder = make_encoder(field, array, &options)?;
    let text = |row| {
        let mut json = Vec::new();
        array
            .is_valid(row)
            .then(|| encoder.encode(row, &mut json))
            .map(|()| String::from_utf8_lossy(&json).into_owned())
    };
    Ok((field.name().clone(), Arc::new((0..array.len()).map(text).collect::<StringArray>())))
}

pub fn csv(schema: &SchemaRef, batches: Batches, mut header: bool, out: &mut dyn Write) -> Result<()> {
    // The empty batch at the end gives a result without rows its header.
    for batch in batches.chain([Ok(RecordBatch::new_empty(schema.clone()))]) {
        let batch = batch?;
        let columns = schema
            .fields()
            .iter()
            .zip(batch.columns())
            .map(|(field, array)| flat(field, array))
            .collect::<Result<Vec<_>>>()?;
        let mut writer = arrow::csv::WriterBuilder::new().with_header(std::mem::take(&mut header)).build(Vec::new());
        writer.write(&RecordBatch::try_from_iter(columns)?)?;
        out.write_all(&writer.into_inner())?;
    }
    Ok(())
}

pub fn parquet(schema: &SchemaRef, batches: Batches, out: &mut (dyn Write + Send)) -> Result<()> {
    let properties =
        WriterProperties::builder().set_compression(parquet::basic::Compression::SNAPPY).set_coerce_types(true);
    let options = ArrowWriterOptions::new()
        .with_properties(properties.set_max_row_group_bytes(Some(128 << 20)).build())
        .with_skip_arrow_metadata(true);
    let mut writer = ArrowWriter::try_new_with_options(out, schema.clone(), options)?;
    for batch in batches {
        writer.write(&batch?)?;
    }
    Ok(writer.close().map(drop)?)
}
