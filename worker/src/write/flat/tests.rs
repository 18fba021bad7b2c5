use super::*;
use arrow::array::{Array, Int64Array, StringViewArray};
use arrow::compute::{cast, concat, max, min};
use arrow::datatypes::{Field, Int64Type, Schema, TimeUnit};
use dredge_common::value::footer_range;
use dredge_proto::Value;
use parquet::arrow::ArrowSchemaConverter;
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
use parquet::file::metadata::PageIndexPolicy;
use parquet::file::statistics::Statistics;
use parquet::file::writer::SerializedFileWriter;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use std::sync::Arc;

/// Checks that the `parquet` crate reads back the same rows, and returns the chunk's statistics.
fn round_trip(rows: &ArrayRef, case: usize, encoder: impl FnOnce(ChunkWriter) -> FlatEncoder) -> Statistics {
    let schema = Arc::new(Schema::new(vec![Field::new("c", rows.data_type().clone(), true)]));
    let parquet = ArrowSchemaConverter::new().convert(&schema).unwrap();
    let compression = if case.is_multiple_of(5) { Compression::ZSTD(Default::default()) } else { Compression::SNAPPY };
    let mut encoder = encoder(ChunkWriter::new(&parquet.column(0), compression));
    let cuts = [0, 1, 30_012, rows.len()].map(|cut| cut.min(rows.len()));
    cuts.windows(2).for_each(|cut| encoder.write(&rows.slice(cut[0], cut[1] - cut[0])).unwrap());
    let (pages, close) = encoder.finish().unwrap();
    let statistics = close.metadata.statistics().unwrap().clone();
    let mut file = SerializedFileWriter::new(Vec::new(), parquet.root_schema_ptr(), Default::default()).unwrap();
    let mut group = file.next_row_group().unwrap();
    group.append_column(&pages, close).unwrap();
    group.close().unwrap();
    let options = ArrowReaderOptions::new().with_page_index_policy(PageIndexPolicy::Required).with_schema(schema);
    let reader =
        ParquetRecordBatchReaderBuilder::try_new_with_options(bytes::Bytes::from(file.into_inner().unwrap()), options);
    let read: Vec<_> = reader.unwrap().build().unwrap().map(|batch| batch.unwrap().column(0).clone()).collect();
    assert!(&concat(&read.iter().map(AsRef::as_ref).collect::<Vec<_>>()).unwrap() == rows, "case {case}");
    assert_eq!(statistics.null_count_opt(), Some(rows.null_count() as u64), "case {case}");
    statistics
}

/// Numbers of so many bits. Depending on the case some or all are null, and they come in runs.
fn numbers(case: usize, rows: usize, bits: u32) -> impl Iterator<Item = Option<i64>> {
    let (mut random, mut current) = (StdRng::seed_from_u64(case as u64), None);
    let (nulls, changes) = ([0.0, 0.3, 0.0, 1.0, 0.0, 0.01, 0.0][case % 7], if case % 11 < 8 { 1.0 } else { 0.03 });
    (0..rows).map(move |_| {
        if random.random_bool(changes) {
            current = (!random.random_bool(nulls)).then(|| random.random::<i64>() >> (64 - bits));
        }
        current
    })
}

#[test]
fn strings_read_back_with_their_bounds() {
    for case in 0..48 {
        let text = |number: i64| format!("{:x}", number as u32).repeat(number as usize % 7);
        let rows: StringViewArray = numbers(case, 45_012, [1, 2, 10, 30][case % 4]).map(|row| row.map(text)).collect();
        let encoder = |chunk| FlatEncoder::Text(TextEncoder::new(chunk, case < 24));
        let statistics = round_trip(&(Arc::new(rows.clone()) as ArrayRef), case, encoder);
        assert_eq!(statistics.min_bytes_opt(), rows.iter().flatten().min().map(str::as_bytes));
        assert_eq!(statistics.max_bytes_opt(), rows.iter().flatten().max().map(str::as_bytes));
    }
}

#[test]
fn integers_of_every_width_read_back_with_their_bounds() {
    let choices = [Choice::Dictionary, Choice::Delta, Choice::Plain];
    for (case, bits) in (1..=64).flat_map(|bits| [bits; 6]).enumerate() {
        let length = [1, 129, 1500, 21_000, 90_000][if case % 48 == 0 { 4 } else { case / 3 % 4 }];
        let values: Int64Array = numbers(case, length, bits).collect();
        let kind = match (bits, case % 2) {
            (..=8, 0) => DataType::Int8,
            (..=16, 0) => DataType::Int16,
            (..=29, 1) => DataType::Decimal128(9, 0),
            (..=32, 0) => DataType::Int32,
            (..=32, _) => DataType::Date32,
            (..=59, 1) => DataType::Decimal128(18, 0),
            (_, 1) => DataType::Timestamp(TimeUnit::Microsecond, None),
            _ => DataType::Int64,
        };
        let rows = cast(&values, &kind).unwrap();
        assert_eq!(cast(&rows, &DataType::Int64).unwrap().as_primitive::<Int64Type>(), &values);
        let (choice, fallback) = (choices[case % 3], choices[1 + case / 48 % 2]);
        let statistics =
            round_trip(&rows, case, |chunk| FlatEncoder::Integers(IntegerEncoder::new(chunk, choice, fallback)));
        let expected =
            min(&values).zip(max(&values)).map(|(low, high)| (Value::Int(low.into()), Value::Int(high.into())));
        assert_eq!(footer_range(&statistics, &dredge_common::schema::Type::Long), expected, "case {case}");
    }
}
