//! One column of one row group: encoded afresh, or copied as it is stored.

use super::Target;
use super::encoding::{self, Choice};
use super::flat::{FlatEncoder, Pages, StoredPages};
use crate::read::{Group, Pieces, Rows};
use crate::rows::array_weight;
use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, Float32Type, Float64Type};
use dredge_common::schema::Type;
use dredge_common::stats::Summary;
use dredge_common::{Result, value};
use parquet::arrow::ArrowSchemaConverter;
use parquet::arrow::arrow_writer::{ArrowColumnChunk, ArrowColumnWriter, ArrowRowGroupWriterFactory, compute_leaves};
use parquet::basic::{Compression, Encoding};
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::properties::WriterProperties;
use parquet::file::statistics::Statistics;
use parquet::file::writer::SerializedFileWriter;
use std::sync::Arc;

pub(super) enum Chunk {
    Encoded(ArrowColumnChunk),
    Flat(Pages, ColumnCloseResult),
    Copied(Pieces, ColumnCloseResult),
}

/// The chunks of a column's leaves, each with whether it holds a NaN.
pub struct Chunks(pub(super) Vec<(Chunk, bool)>);

impl Chunk {
    /// Parquet's bounds leave NaN out, but Spark, to which it is the largest number, skips by them all
    /// the same. So a chunk that holds one gets none.
    pub(super) fn drop_bounds(&mut self) -> Result<()> {
        let close = match self {
            Self::Encoded(chunk) => chunk.close_mut(),
            Self::Flat(_, close) | Self::Copied(_, close) => close,
        };
        let nulls = close.metadata.statistics().and_then(Statistics::null_count_opt);
        let statistics = match close.metadata.column_type() {
            parquet::basic::Type::FLOAT => Statistics::float(None, None, None, nulls, false),
            _ => Statistics::double(None, None, None, nulls, false),
        };
        close.metadata = close.metadata.clone().into_builder().set_statistics(statistics).build()?;
        close.column_index = None;
        Ok(())
    }

    pub(super) fn metadata(&self) -> &ColumnChunkMetaData {
        match self {
            Self::Encoded(chunk) => &chunk.close().metadata,
            Self::Flat(_, close) | Self::Copied(_, close) => &close.metadata,
        }
    }
}

/// `None` if the footer does not tell how many values are null.
pub(super) fn summary(chunk: &ColumnChunkMetaData, kind: &Type, has_nan: bool) -> Option<Summary> {
    let stats = chunk.statistics()?;
    let (nulls, range) = (stats.null_count_opt()?, value::footer_range(stats, kind));
    let unbounded = range.is_none() && nulls < chunk.num_values() as u64;
    Some(Summary { nulls, range, open_above: unbounded || has_nan, open_below: unbounded })
}

fn has_floats(kind: &Type) -> bool {
    kind.contains(&|kind| matches!(kind, Type::Float | Type::Double))
}

fn note_nans(found: &mut [bool], array: &ArrayRef) {
    for (found, leaf) in found.iter_mut().zip(encoding::leaves(array)) {
        *found |= match leaf.data_type() {
            DataType::Float32 => {
                leaf.as_primitive::<Float32Type>().values().iter().fold(false, |nan, value| nan | value.is_nan())
            }
            DataType::Float64 => {
                leaf.as_primitive::<Float64Type>().values().iter().fold(false, |nan, value| nan | value.is_nan())
            }
            _ => false,
        };
    }
}

impl Chunks {
    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|(chunk, _)| chunk.metadata().compressed_size() as u64).sum()
    }

    /// All the rows of a group's column: copied if the stored bytes can serve, else encoded again.
    pub fn carried(target: &Target, group: &Group, column: usize) -> Result<Self> {
        if let Some(copied) = Self::copied(target, group, column)? {
            return Ok(copied);
        }
        let mut encoder = ColumnEncoder::new(target, column);
        encoder.write_all(group, Rows::All)?;
        encoder.finish()
    }

    fn copied(target: &Target, group: &Group, column: usize) -> Result<Option<Self>> {
        let shape = &target.table.shape;
        let serves = |close: &ColumnCloseResult| {
            let (chunk, path) = (&close.metadata, close.metadata.column_path().parts().to_vec());
            let compressed = match target.output.codec {
                Some(_) => std::mem::discriminant(&chunk.compression()) == std::mem::discriminant(&target.compression),
                None => chunk.compression() != Compression::UNCOMPRESSED,
            };
            let kind = shape.follow(&path).filter(|_| target.stats_columns.contains(&path)).map(|(_, kind)| kind);
            let bounded = |kind: &Type| {
                summary(chunk, kind, false).is_some_and(|summary| !summary.open_below || *kind == Type::Binary)
            };
            compressed && kind.is_none_or(|kind| kind.is_nested() || bounded(kind))
        };
        let Some(chunks) = group.chunks_as(column, target.leaves(column))?.filter(|chunks| chunks.iter().all(serves))
        else {
            return Ok(None);
        };
        let mut nans = vec![false; chunks.len()];
        if has_floats(&shape.columns[column].field.kind) {
            // A footer does not say whether there is a NaN, and the log's maximum depends on it.
            for array in group.decode(column, Rows::All, group.batch_rows(8192))? {
                note_nans(&mut nans, &array?);
            }
        }
        Ok(Some(Self(chunks.into_iter().map(|close| Chunk::Copied(group.pieces.clone(), close)).zip(nans).collect())))
    }
}

pub struct ColumnEncoder<'t> {
    target: &'t Target,
    pub column: usize,
    /// The first rows, held until there are enough to choose encodings by.
    sample: Vec<ArrayRef>,
    /// What all the rows so far take in memory.
    pub(super) raw_bytes: usize,
    /// Once encoding has started, there are either these, one for each leaf, or `flat`.
    writers: Vec<ArrowColumnWriter>,
    flat: Option<FlatEncoder>,
    nans: Vec<bool>,
}

impl<'t> ColumnEncoder<'t> {
    pub fn new(target: &'t Target, column: usize) -> Self {
        Self {
            target,
            column,
            sample: Vec::new(),
            raw_bytes: 0,
            writers: Vec::new(),
            flat: None,
            nans: vec![false; target.leaves(column).len()],
        }
    }

    fn has_started(&self) -> bool {
        self.flat.is_some() || !self.writers.is_empty()
    }

    pub fn write(&mut self, array: &ArrayRef) -> Result<()> {
        self.raw_bytes += array_weight(array);
        if self.has_started() {
            return self.encode(array);
        }
        self.sample.push(array.clone());
        let rows: usize = self.sample.iter().map(|array| array.len()).sum();
        if rows >= encoding::SAMPLE || self.sample.len() >= 256 || self.raw_bytes >= 1 << 20 {
            self.start()?;
        }
        Ok(())
    }

    pub fn write_all(&mut self, group: &Group, rows: Rows) -> Result<()> {
        group.decode(self.column, rows, group.batch_rows(16 << 10))?.try_for_each(|array| self.write(&array?))
    }

    /// Adds the live rows of a small group. Text that is stored just as it would be encoded is copied.
    pub fn join(&mut self, group: &Group) -> Result<()> {
        if let Some(FlatEncoder::Text(text)) = &mut self.flat
            && group.deleted.is_empty()
            && group.stored(self.column).first().is_some_and(|chunk| text.can_adopt(chunk))
            && let Some([chunk]) = group.chunks_as(self.column, self.target.leaves(self.column))?.as_deref()
            && let Some(pages) = StoredPages::of(chunk, &group.pieces)
        {
            self.raw_bytes += pages.uncompressed_bytes;
            self.target.outcome().bytes_copied += chunk.bytes_written;
            return text.adopt(pages);
        }
        self.write_all(group, Rows::Live)
    }

    /// Chooses the encodings, if that is still to do, and encodes the rows held for it.
    pub(super) fn start(&mut self) -> Result<()> {
        if self.has_started() {
            return Ok(());
        }
        let sample = std::mem::take(&mut self.sample);
        let (target, allow_delta) = (self.target, !self.target.output.plain_integers);
        let kind = target.table.shape.columns[self.column].physical.data_type();
        self.flat = FlatEncoder::new(kind, target.leaves(self.column), target.compression, &sample, allow_delta);
        if self.flat.is_some() {
            return sample.iter().try_for_each(|array| self.encode(array));
        }
        let leaves: Vec<Vec<ArrayRef>> = sample.iter().map(encoding::leaves).collect();
        let mut properties =
            WriterProperties::builder().set_compression(self.target.compression).set_write_batch_size(4096);
        for (index, leaf) in self.target.leaves(self.column).iter().enumerate() {
            let arrays: Vec<&ArrayRef> = leaves.iter().map(|leaves| &leaves[index]).collect();
            let choice = encoding::choose(&arrays, allow_delta);
            properties = properties.set_column_dictionary_enabled(leaf.path().clone(), choice == Choice::Dictionary);
            if choice == Choice::Delta {
                properties = properties.set_column_encoding(leaf.path().clone(), Encoding::DELTA_BINARY_PACKED);
            }
        }
        // Column writers can only be had from a file writer; this one's file has just our column.
        let schema = self.target.table.shape.physical_schema(&[self.column]);
        let root = ArrowSchemaConverter::new().convert(&schema)?.root_schema_ptr();
        let file = SerializedFileWriter::new(std::io::sink(), root, Arc::new(properties.build()))?;
        self.writers = ArrowRowGroupWriterFactory::new(&file, schema).create_column_writers(0)?;
        sample.iter().try_for_each(|array| self.encode(array))
    }

    fn encode(&mut self, array: &ArrayRef) -> Result<()> {
        if let Some(flat) = &mut self.flat {
            return flat.write(array);
        }
        let column = &self.target.table.shape.columns[self.column];
        if has_floats(&column.field.kind) {
            note_nans(&mut self.nans, array);
        }
        let leaves = compute_leaves(&column.physical, array)?;
        Ok(self.writers.iter_mut().zip(&leaves).try_for_each(|(writer, leaf)| writer.write(leaf))?)
    }

    /// Too high rather than too low, since the open pages are not compressed yet.
    pub(super) fn estimated_bytes(&self) -> u64 {
        let leaves = self.writers.iter().map(|writer| writer.get_estimated_total_bytes() as u64);
        leaves.chain(self.flat.as_ref().map(FlatEncoder::estimated_bytes)).sum()
    }

    pub fn finish(mut self) -> Result<Chunks> {
        self.start()?;
        if let Some((pages, close)) = self.flat.map(FlatEncoder::finish).transpose()? {
            return Ok(Chunks(vec![(Chunk::Flat(pages, close), false)]));
        }
        let chunks =
            self.writers.into_iter().zip(self.nans).map(|(writer, nan)| Ok((Chunk::Encoded(writer.close()?), nan)));
        chunks.collect::<Result<_>>().map(Chunks)
    }
}
