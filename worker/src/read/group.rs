//! The fetched column chunks of one row group, to be decoded or copied.

use super::file::{DataFile, corrupt, guarded, leaf_types};
use super::pages;
use arrow::array::{Array, ArrayRef, AsArray, Int64Array, UInt32Array, new_null_array};
use arrow::datatypes::{DataType, Date32Type, Int64Type, TimestampMicrosecondType};
use bytes::{Buf, Bytes};
use dredge_common::schema::{Matching, Role, conform};
use dredge_common::{Result, fail, partition};
use dredge_proto::Mapping;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder, RowSelection};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::ParquetError;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::{ChunkReader, Length};
use parquet::schema::types::ColumnDescPtr;
use std::ops::Range;
use std::sync::Arc;

/// Pieces of a file, by their offsets in it.
#[derive(Clone)]
pub struct Pieces(Arc<Vec<(u64, Bytes)>>);

impl Pieces {
    fn from(&self, offset: u64) -> Result<Bytes, ParquetError> {
        let piece = self.0[..self.0.partition_point(|(start, _)| *start <= offset)].last();
        match piece.map(|(start, bytes)| ((offset - start) as usize, bytes)) {
            Some((skip, bytes)) if skip <= bytes.len() => Ok(bytes.slice(skip..)),
            _ => Err(ParquetError::EOF("a page lies outside its column chunk".into())),
        }
    }
}

impl Length for Pieces {
    fn len(&self) -> u64 {
        self.0.last().map_or(0, |(start, bytes)| start + bytes.len() as u64)
    }
}

impl ChunkReader for Pieces {
    type T = bytes::buf::Reader<Bytes>;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        self.from(start).map(Buf::reader)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        let bytes = Some(self.from(start)?).filter(|bytes| bytes.len() >= length);
        bytes
            .map(|bytes| bytes.slice(..length))
            .ok_or_else(|| ParquetError::EOF("a page outruns its column chunk".into()))
    }
}

/// Which rows of a group to decode.
#[derive(Clone, Copy)]
pub enum Rows<'a> {
    /// Deleted ones too.
    All,
    Live,
    /// These, ascending, counted from the group's start.
    At(&'a [usize]),
}

pub struct Group {
    pub file: Arc<DataFile>,
    pub index: usize,
    pub pieces: Pieces,
    /// Counted from the group's start.
    pub deleted: Vec<usize>,
}

fn byte_range(chunk: &ColumnChunkMetaData) -> Range<u64> {
    let (start, length) = chunk.byte_range();
    start..start + length
}

impl Group {
    pub fn fetch(file: &Arc<DataFile>, index: usize, columns: &[usize]) -> Result<Self> {
        file.table.resources.control.check()?;
        let leaves = columns.iter().flat_map(|&column| file.leaves(column));
        let mut ranges: Vec<_> = leaves.map(|leaf| byte_range(file.group_metadata(index).column(leaf))).collect();
        ranges.sort_by_key(|range| (range.start, range.end));
        ranges.dedup();
        let pieces = ranges.iter().map(|range| range.start).zip(file.read(&ranges)?).collect();
        Ok(Self { file: file.clone(), index, pieces: Pieces(Arc::new(pieces)), deleted: file.deleted_in(index) })
    }

    /// Deleted ones included.
    pub fn rows(&self) -> usize {
        self.file.group_metadata(self.index).num_rows() as usize
    }

    pub fn live_rows(&self) -> usize {
        self.rows() - self.deleted.len()
    }

    /// At most `most`, and few enough that a batch of wide rows stays small. It is the same for
    /// every column of the group.
    pub fn batch_rows(&self, most: usize) -> usize {
        const BATCH_BYTES: usize = 32 << 20;
        let chunks = self.file.group_metadata(self.index).columns().iter();
        let bytes: i64 = chunks
            .map(|chunk| chunk.uncompressed_size().max(chunk.unencoded_byte_array_data_bytes().unwrap_or(0)))
            .sum();
        (BATCH_BYTES / (bytes as usize / self.rows().max(1)).max(1)).clamp(1, most)
    }

    fn ranges(&self, rows: Rows) -> Vec<Range<usize>> {
        match rows {
            Rows::All => std::iter::once(0..self.rows()).collect(),
            Rows::At(rows) => rows.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len()).collect(),
            Rows::Live => {
                let starts = std::iter::once(0).chain(self.deleted.iter().map(|row| row + 1));
                let ends = self.deleted.iter().copied().chain([self.rows()]);
                starts.zip(ends).map(|(start, end)| start..end).filter(|range| !range.is_empty()).collect()
            }
        }
    }

    /// The positions in the file of the chosen rows.
    pub fn positions(&self, rows: Rows) -> impl Iterator<Item = u64> + Send + use<> {
        let start = self.file.positions(self.index).start;
        self.ranges(rows).into_iter().flatten().map(move |row| start + row as u64)
    }

    fn reader(&self, root: usize, ranges: Vec<Range<usize>>, batch_rows: usize) -> Result<ParquetRecordBatchReader> {
        let metadata = &self.file.metadata;
        let mut builder = ParquetRecordBatchReaderBuilder::new_with_metadata(self.pieces.clone(), metadata.clone())
            .with_row_groups(vec![self.index])
            .with_projection(ProjectionMask::roots(metadata.parquet_schema(), [root]))
            .with_batch_size(batch_rows);
        if ranges.first() != Some(&(0..self.rows())) {
            builder =
                builder.with_row_selection(RowSelection::from_consecutive_ranges(ranges.into_iter(), self.rows()));
        }
        guarded(&self.file.location, || builder.build())
    }

    /// One column of the table, in arrays of `batch_rows` rows. It is null where the file lacks it.
    pub fn decode(
        &self,
        column: usize,
        rows: Rows,
        batch_rows: usize,
    ) -> Result<impl Iterator<Item = Result<ArrayRef>> + Send + use<>> {
        let file = self.file.clone();
        let ranges = self.ranges(rows);
        let count: usize = ranges.iter().map(Range::len).sum();
        let mut reader =
            file.roots[column].filter(|_| count > 0).map(|root| self.reader(root, ranges, batch_rows)).transpose()?;
        let mut positions = (file.table.shape.columns[column].role == Role::RowId).then(|| self.positions(rows));
        Ok((0..count).step_by(batch_rows).map(move |done| {
            let length = batch_rows.min(count - done);
            let stored = match &mut reader {
                None => new_null_array(file.table.shape.columns[column].physical.data_type(), length),
                Some(reader) => match guarded(&file.location, || reader.next().transpose())? {
                    Some(batch) if batch.num_rows() == length => physical(&file, column, batch.column(0))?,
                    _ => return Err(corrupt(&file.location, "a column has fewer rows than the footer says")),
                },
            };
            completed(&file, column, stored, positions.iter_mut().flatten())
        }))
    }

    /// The chosen rows of a column, in one array.
    pub fn gather(&self, column: usize, rows: &[usize]) -> Result<ArrayRef> {
        let array = self.decode(column, Rows::At(rows), rows.len().max(1))?.next().transpose()?;
        Ok(array.unwrap_or_else(|| new_null_array(self.file.table.shape.columns[column].physical.data_type(), 0)))
    }

    /// One for each leaf of a column.
    pub fn stored(&self, column: usize) -> &[ColumnChunkMetaData] {
        &self.file.group_metadata(self.index).columns()[self.file.leaves(column)]
    }

    /// A column's chunks, described for a file whose leaves for that column are `wanted`; `None` if
    /// the stored bytes would mean something else there.
    pub fn chunks_as(&self, column: usize, wanted: &[ColumnDescPtr]) -> Result<Option<Vec<ColumnCloseResult>>> {
        let file = &self.file;
        let ours = &file.table.shape.columns[column];
        let Some(root) = file.roots[column].filter(|_| ours.role == Role::Data) else { return Ok(None) };
        let types = leaf_types(file.metadata.schema().field(root).data_type());
        let recalendared = file.legacy_calendar && types.iter().any(|kind| kind.is_temporal());
        if types != leaf_types(ours.physical.data_type()) || recalendared {
            return Ok(None);
        }
        let chunks = self.stored(column);
        let by_id = file.table.shape.mapping == Mapping::Id;
        if !chunks.iter().zip(wanted).all(|(chunk, wanted)| pages::same_form(chunk, wanted, by_id)) {
            return Ok(None);
        }
        let describe = |((leaf, chunk), wanted): ((usize, &ColumnChunkMetaData), &ColumnDescPtr)| {
            let bytes = guarded(&file.location, || self.pieces.from(byte_range(chunk).start))?;
            pages::describe(file, self.index, leaf, wanted, &bytes)
        };
        file.leaves(column).zip(chunks).zip(wanted).map(describe).collect()
    }
}

fn physical(file: &DataFile, column: usize, stored: &ArrayRef) -> Result<ArrayRef> {
    let ours = &file.table.shape.columns[column];
    let matching = if file.table.shape.mapping == Mapping::Id { Matching::Id } else { Matching::Name };
    let array = conform(stored, ours.physical.data_type(), matching)
        .map_err(|error| error.within(format!("column `{}` of the file {}", ours.field.name, file.location)))?;
    if file.legacy_calendar && is_ancient(&array) {
        fail!(
            Unsupported,
            "column `{}` of the file {} has dates before 1582 or times before 1900 in Spark's legacy calendar; \
             rewrite it in Spark with spark.sql.parquet.datetimeRebaseModeInWrite=CORRECTED",
            ours.field.name,
            file.location
        );
    }
    Ok(array)
}

/// Whether it holds a value on which the hybrid and the proleptic calendar disagree.
fn is_ancient(array: &ArrayRef) -> bool {
    const OCTOBER_15_1582: i32 = -141_427;
    const JANUARY_1_1900: i64 = -2_208_988_800_000_000;
    match array.data_type() {
        DataType::Date32 => array.as_primitive::<Date32Type>().iter().flatten().any(|day| day < OCTOBER_15_1582),
        DataType::Timestamp(_, Some(_)) => {
            array.as_primitive::<TimestampMicrosecondType>().iter().flatten().any(|time| time < JANUARY_1_1900)
        }
        _ => array.to_data().child_data().iter().any(|child| is_ancient(&arrow::array::make_array(child.clone()))),
    }
}

/// Fills in what the log knows of a column.
fn completed(
    file: &DataFile,
    column: usize,
    stored: ArrayRef,
    positions: impl Iterator<Item = u64>,
) -> Result<ArrayRef> {
    let ours = &file.table.shape.columns[column];
    let values = || stored.as_primitive::<Int64Type>().iter();
    Ok(match ours.role {
        Role::Data => stored,
        Role::Partition => {
            let value = partition::array([&file.add.partition_values], ours)?;
            arrow::compute::take(&value, &UInt32Array::from(vec![0; stored.len()]), None)?
        }
        Role::RowId => {
            let id = |(stored, position): (Option<i64>, u64)| {
                stored.or(file.add.base_row_id.map(|base| base + position as i64))
            };
            Arc::new(values().zip(positions).map(id).collect::<Int64Array>())
        }
        Role::RowCommitVersion => {
            Arc::new(values().map(|stored| stored.or(file.add.default_row_commit_version)).collect::<Int64Array>())
        }
    })
}
