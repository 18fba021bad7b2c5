//! Reads splits for a query: storage is waited for on blocking threads, a little ahead, and pages
//! are decoded by whichever thread asks for the next batch.

use super::{blocking, json_stream};
use crate::Resources;
use crate::read::{DataFile, Group, Prefetch, Rows, Table, text};
use arrow::array::{ArrayRef, Int64Array, RecordBatch, RecordBatchOptions, UInt32Array, UInt64Array};
use arrow::datatypes::SchemaRef;
use datafusion::execution::SendableRecordBatchStream;
use dredge_common::schema::{Matching, conform};
use dredge_common::{Error, Kind, Result};
use dredge_proto::{Format, Scan, ScanColumn, Split, StoredRows};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use std::sync::Arc;

struct Scanner {
    table: Arc<Table>,
    scan: Arc<Scan>,
    /// The scan's columns that are the table's.
    columns: Vec<usize>,
    schema: SchemaRef,
    batch_rows: usize,
}

pub fn stream(
    resources: &Arc<Resources>,
    scan: Arc<Scan>,
    schema: SchemaRef,
    batch_rows: usize,
    splits: SendableRecordBatchStream,
) -> Result<BoxStream<'static, Result<RecordBatch>>> {
    let columns = scan
        .columns
        .iter()
        .filter_map(|column| if let ScanColumn::Table(column) = column { Some(*column) } else { None });
    let scanner = Arc::new(Scanner {
        table: Table::new(resources, &scan.layout)?,
        columns: columns.collect(),
        scan,
        schema,
        batch_rows,
    });
    let splits = json_stream::<Split>(splits);
    if scanner.scan.format != Format::Parquet {
        return Ok(splits.map_ok(move |split| scanner.clone().text(split)).try_flatten().boxed());
    }
    let (files_ahead, groups_ahead) = if scanner.table.root.is_remote() { (8, 4) } else { (2, 1) };
    let (opener, fetcher) = (scanner.clone(), scanner.clone());
    let opened = splits.map_ok(move |split| {
        let scanner = opener.clone();
        blocking(move || scanner.open(&split))
    });
    let fetched = opened
        .try_buffered(files_ahead)
        .map_ok(|groups| stream::iter(groups).map(Ok::<_, Error>))
        .try_flatten()
        .map_ok(move |(number, file, index)| {
            let scanner = fetcher.clone();
            blocking(move || Ok((number, Group::fetch(&file, index, &scanner.columns)?)))
        });
    let decoded = fetched
        .try_buffered(groups_ahead)
        .map(move |group| group.and_then(|(number, group)| scanner.clone().decode(number, &group)));
    Ok(decoded.map_ok(stream::iter).try_flatten().boxed())
}

/// Some columns of stored rows, in the types of `schema`.
pub fn stored(
    resources: Arc<Resources>,
    schema: SchemaRef,
    columns: Vec<usize>,
    parts: SendableRecordBatchStream,
) -> impl futures::Stream<Item = Result<RecordBatch>> + Send {
    let read = move |part: StoredRows| {
        let (resources, schema, columns) = (resources.clone(), schema.clone(), columns.clone());
        blocking(move || {
            resources.control.check()?;
            let batches = crate::rows::load(&resources, std::slice::from_ref(&part));
            batches.map(|batch| conformed(&batch?.project(&columns)?, &schema)).collect::<Result<Vec<_>>>()
        })
    };
    json_stream(parts).map_ok(read).try_buffered(2).map_ok(|batches| stream::iter(batches).map(Ok)).try_flatten()
}

/// The first columns of a batch, in the types of `schema`.
pub fn conformed(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns = batch.columns().iter().zip(schema.fields());
    let columns = columns.map(|(array, field)| conform(array, field.data_type(), Matching::Position));
    let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
    Ok(RecordBatch::try_new_with_options(schema.clone(), columns.collect::<Result<_>>()?, &options)?)
}

/// The batches of a range.
pub fn count(
    resources: Arc<Resources>,
    schema: SchemaRef,
    (start, step): (i64, i64),
    rows: std::ops::Range<u64>,
    batch_rows: usize,
) -> impl Iterator<Item = Result<RecordBatch>> {
    rows.clone().step_by(batch_rows).map(move |first| {
        resources.control.check()?;
        let length = (rows.end - first).min(batch_rows as u64) as usize;
        let ids = || (first..first + length as u64).map(|row| start.wrapping_add(step.wrapping_mul(row as i64)));
        let columns =
            schema.fields().iter().map(|_| Arc::new(Int64Array::from_iter_values(ids())) as ArrayRef).collect();
        Ok(RecordBatch::try_new_with_options(
            schema.clone(),
            columns,
            &RecordBatchOptions::new().with_row_count(Some(length)),
        )?)
    })
}

impl Scanner {
    /// The row groups of a split that the filter cannot rule out.
    fn open(&self, split: &Split) -> Result<Vec<(u32, Arc<DataFile>, usize)>> {
        let file = DataFile::open(&self.table, &split.file, Prefetch::Footer).map_err(|error| match error.kind {
            Kind::Missing if self.scan.historic => Error::new(
                Kind::Request,
                format!("this version can no longer be read, since its files were vacuumed: {error}"),
            ),
            _ => error,
        })?;
        let mut wanted = Vec::new();
        for index in 0..file.group_count() {
            let metadata = file.group_metadata(index);
            let start = metadata.columns().first().map_or(0, |chunk| chunk.byte_range().0);
            if split.bytes.contains(&start) && file.may_pass(index, &self.scan.filter) {
                wanted.push((split.number, file.clone(), index));
            } else if split.bytes.contains(&start) {
                self.table.resources.control.advance(metadata.compressed_size() as u64);
            }
        }
        self.table.resources.control.count_scanned(self.table.take_bytes_read());
        Ok(wanted)
    }

    fn logical(&self, arrays: impl Iterator<Item = Result<ArrayRef>>, rows: usize) -> Result<RecordBatch> {
        self.table.resources.control.check()?;
        let columns = arrays
            .zip(self.schema.fields())
            .map(|(array, field)| conform(&array?, field.data_type(), Matching::Position));
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        Ok(RecordBatch::try_new_with_options(self.schema.clone(), columns.collect::<Result<_>>()?, &options)?)
    }

    fn decode(
        self: Arc<Self>,
        number: u32,
        group: &Group,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + Send + use<>> {
        let control = &self.table.resources.control;
        control.count_scanned(self.table.take_bytes_read());
        control.advance(group.file.group_metadata(group.index).compressed_size() as u64);
        let (rows, batch_rows) = (group.live_rows(), group.batch_rows(self.batch_rows));
        let mut decoders = self
            .columns
            .iter()
            .map(|&column| group.decode(column, Rows::Live, batch_rows))
            .collect::<Result<Vec<_>>>()?;
        let mut positions = group.positions(Rows::Live);
        Ok((0..rows).step_by(batch_rows).map(move |done| {
            let length = batch_rows.min(rows - done);
            let mut decoded = decoders.iter_mut().filter_map(Iterator::next);
            let array = |column: &ScanColumn| -> Result<ArrayRef> {
                match column {
                    ScanColumn::Table(_) => {
                        decoded.next().unwrap_or_else(|| Err(Error::internal("a column ended early")))
                    }
                    ScanColumn::File => Ok(Arc::new(UInt32Array::from_value(number, length))),
                    ScanColumn::Position => {
                        let mut values = Vec::with_capacity(length);
                        positions.by_ref().take(length).for_each(|position| values.push(position));
                        Ok(Arc::new(UInt64Array::from(values)))
                    }
                }
            };
            self.logical(self.scan.columns.iter().map(array), length)
        }))
    }

    fn text(self: Arc<Self>, split: Split) -> impl futures::Stream<Item = Result<RecordBatch>> + Send {
        let (sender, mut receiver) = tokio::sync::mpsc::channel(2);
        let reading = tokio::task::spawn_blocking(move || {
            for batch in text::read(&self.table, &split.file, self.scan.format, &self.columns)? {
                let (_, arrays, rows) = batch?.into_parts();
                if sender.blocking_send(self.logical(arrays.into_iter().map(Ok), rows)).is_err() {
                    break;
                }
            }
            self.table.resources.control.count_scanned(self.table.take_bytes_read());
            self.table.resources.control.advance(split.file.size);
            Ok(())
        });
        let failure =
            stream::once(reading).filter_map(async |ended| ended.map_err(Error::internal).flatten().err().map(Err));
        stream::poll_fn(move |context| receiver.poll_recv(context)).chain(failure)
    }
}
