//! What a copied column chunk takes along: its metadata, page indexes and bloom filter.
//!
//! Every chunk that dredge writes has an offset index. Where the source has none, it is rebuilt
//! from the page headers, which the `parquet` crate reads without telling where they were.

use super::file::{DataFile, corrupt, guarded};
use bytes::Bytes;
use dredge_common::Result;
use parquet::DecodeResult;
use parquet::basic::Type as Physical;
use parquet::bloom_filter::Sbbf;
use parquet::column::page::PageReader;
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::ParquetError;
use parquet::file::metadata::{
    ColumnChunkMetaData, OffsetIndexBuilder, PageIndexPolicy, ParquetMetaData, ParquetMetaDataPushDecoder,
};
use parquet::file::page_index::column_index::ColumnIndexMetaData;
use parquet::file::page_index::offset_index::OffsetIndexMetaData;
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescPtr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Whether a chunk's levels and values are laid out as `wanted` lays them out.
pub fn same_form(chunk: &ColumnChunkMetaData, wanted: &ColumnDescPtr, by_id: bool) -> bool {
    let have = chunk.column_descr();
    let id = |leaf: &parquet::schema::types::ColumnDescriptor| {
        let info = leaf.self_type().get_basic_info();
        (by_id && info.has_id()).then(|| info.id())
    };
    have.path() == wanted.path()
        && have.physical_type() == wanted.physical_type()
        && (have.physical_type() != Physical::FIXED_LEN_BYTE_ARRAY || have.type_length() == wanted.type_length())
        && (have.max_def_level(), have.max_rep_level()) == (wanted.max_def_level(), wanted.max_rep_level())
        && id(have) == id(wanted)
        && chunk.file_path().is_none()
        && chunk.dictionary_page_offset().is_none_or(|offset| offset > 0 && offset < chunk.data_page_offset())
}

/// `None` if no offset index can be had for the chunk, whose stored bytes are `bytes`.
pub fn describe(
    file: &DataFile,
    group: usize,
    leaf: usize,
    wanted: &ColumnDescPtr,
    bytes: &Bytes,
) -> Result<Option<ColumnCloseResult>> {
    let (chunk, rows) = (file.group_metadata(group).column(leaf), file.group_metadata(group).num_rows() as usize);
    let (column_index, offset_index) = match stored_indexes(file, group, leaf) {
        Some(indexes) => indexes,
        // Without an index, only the values tell where the rows of a list begin.
        None if wanted.max_rep_level() > 0 => return Ok(None),
        None => match guarded(&file.location, || walk(chunk, bytes, rows))? {
            (offset_index, walked) if walked == rows => (None, offset_index),
            _ => return Err(corrupt(&file.location, "a column has another number of rows than the footer says")),
        },
    };
    let mut metadata = ColumnChunkMetaData::builder(wanted.clone())
        .set_compression(chunk.compression())
        .set_encodings_mask(*chunk.encodings_mask())
        .set_total_compressed_size(chunk.compressed_size())
        .set_total_uncompressed_size(chunk.uncompressed_size())
        .set_num_values(chunk.num_values())
        .set_data_page_offset(chunk.data_page_offset())
        .set_dictionary_page_offset(chunk.dictionary_page_offset())
        .set_unencoded_byte_array_data_bytes(chunk.unencoded_byte_array_data_bytes())
        .set_repetition_level_histogram(chunk.repetition_level_histogram().cloned())
        .set_definition_level_histogram(chunk.definition_level_histogram().cloned());
    if let Some(statistics) = chunk.statistics() {
        metadata = metadata.set_statistics(statistics.clone());
    }
    if let Some(encodings) = chunk.page_encoding_stats() {
        metadata = metadata.set_page_encoding_stats(encodings.clone());
    }
    Ok(Some(ColumnCloseResult {
        bytes_written: chunk.compressed_size() as u64,
        rows_written: rows as u64,
        metadata: metadata.build()?,
        bloom_filter: bloom_filter(file, chunk)?,
        column_index,
        offset_index: Some(offset_index),
    }))
}

fn stored_indexes(
    file: &DataFile,
    group: usize,
    leaf: usize,
) -> Option<(Option<ColumnIndexMetaData>, OffsetIndexMetaData)> {
    let indexed = file.indexed.get_or_init(|| load_indexes(file)).as_ref()?;
    let offsets = indexed.offset_index()?.get(group)?.get(leaf).filter(|index| !index.page_locations().is_empty())?;
    let bounds = indexed.column_index().and_then(|index| index.get(group)?.get(leaf));
    Some((bounds.filter(|index| !matches!(index, ColumnIndexMetaData::NONE)).cloned(), offsets.clone()))
}

/// Indexes are an extra: if they cannot be read, the chunk goes without them or is encoded afresh.
fn load_indexes(file: &DataFile) -> Option<ParquetMetaData> {
    let metadata = ParquetMetaData::clone(file.metadata.metadata());
    let decoder = ParquetMetaDataPushDecoder::try_new_with_metadata(file.add.size, metadata).ok()?;
    let mut decoder = decoder.with_page_index_policy(PageIndexPolicy::Optional);
    loop {
        match guarded(&file.location, || decoder.try_decode()).ok()? {
            DecodeResult::NeedsData(ranges) => decoder.push_ranges(ranges.clone(), file.read(&ranges).ok()?).ok()?,
            DecodeResult::Data(indexed) => return Some(indexed),
            DecodeResult::Finished => return None,
        }
    }
}

fn bloom_filter(file: &DataFile, chunk: &ColumnChunkMetaData) -> Result<Option<Sbbf>> {
    let Some((start, length)) = chunk.bloom_filter_offset().zip(chunk.bloom_filter_length()) else { return Ok(None) };
    let range = start as u64..(start as u64).saturating_add(length as u64);
    let bytes = file.read(std::slice::from_ref(&range))?.pop().unwrap_or_default();
    guarded(&file.location, || Sbbf::from_bytes(&bytes)).map(Some)
}

/// A chunk's bytes, noting where the page reader last looked for a header.
struct Watched {
    start: u64,
    bytes: Bytes,
    header_at: AtomicU64,
}

impl Length for Watched {
    fn len(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }
}

impl ChunkReader for Watched {
    type T = <Bytes as ChunkReader>::T;

    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        self.header_at.store(start, Relaxed);
        self.bytes.get_read(start - self.start)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        self.bytes.get_bytes(start - self.start, length)
    }
}

/// The offset index of a chunk that has one value for each row, and the rows that its pages hold.
fn walk(chunk: &ColumnChunkMetaData, bytes: &Bytes, rows: usize) -> Result<(OffsetIndexMetaData, usize), ParquetError> {
    let (start, length) = chunk.byte_range();
    let watched = Arc::new(Watched { start, bytes: bytes.clone(), header_at: AtomicU64::new(start) });
    let mut reader = SerializedPageReader::new(watched.clone(), chunk, rows, None)?;
    let mut pages = Vec::new();
    while let Some(page) = reader.peek_next_page()? {
        if !page.is_dict {
            pages.push((watched.header_at.load(Relaxed), page.num_levels.unwrap_or(0)));
        }
        reader.skip_next_page()?;
    }
    let mut index = OffsetIndexBuilder::new();
    let ends = pages.iter().skip(1).map(|(offset, _)| *offset).chain([start + length]);
    for ((offset, rows), end) in pages.iter().zip(ends) {
        index.append_offset_and_size(*offset as i64, (end - offset) as i32);
        index.append_row_count(*rows as i64);
    }
    Ok((index.build(), pages.iter().map(|(_, rows)| rows).sum()))
}
