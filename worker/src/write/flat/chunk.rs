//! What a flat column's chunk has whatever its type: definition levels, compression, headers and indexes.

use super::body::Body;
use super::hybrid;
use super::stored::StoredPages;
use arrow::buffer::NullBuffer;
use bytes::{Buf, Bytes};
use dredge_common::{Error, Result};
use parquet::basic::{Compression, Encoding, PageType};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, ColumnIndexBuilder, OffsetIndexBuilder, PageEncodingStats};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::statistics::Statistics;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem::discriminant;

const PAGE_ROWS: usize = 20_000;

/// A chunk's pages, headers included. It can be read only from its start.
#[derive(Clone, Default)]
pub struct Pages(VecDeque<Bytes>);

impl std::io::Read for Pages {
    fn read(&mut self, into: &mut [u8]) -> std::io::Result<usize> {
        self.0.pop_front_if(|page| page.is_empty());
        self.0.front_mut().map_or(Ok(0), |page| page.reader().read(into))
    }
}

impl Length for Pages {
    fn len(&self) -> u64 {
        self.0.iter().map(|page| page.len() as u64).sum()
    }
}

impl ChunkReader for Pages {
    type T = Self;

    fn get_read(&self, start: u64) -> Result<Self, ParquetError> {
        if start == 0 { Ok(self.clone()) } else { self.get_bytes(start, 0).map(|_| Self::default()) }
    }

    fn get_bytes(&self, _: u64, _: usize) -> Result<Bytes, ParquetError> {
        Err(ParquetError::General("a new chunk is read from its start".into()))
    }
}

/// One for each thread, since a table can have thousands of chunks open.
struct Compressor {
    snappy: snap::raw::Encoder,
    zstd: zstd::bulk::Compressor<'static>,
    scratch: Vec<u8>,
}

thread_local! {
    static COMPRESSOR: RefCell<Compressor> =
        RefCell::new(Compressor { snappy: snap::raw::Encoder::new(), zstd: Default::default(), scratch: Vec::new() });
}

impl Compressor {
    fn compress(&mut self, body: &[u8], compression: Compression) -> Result<Bytes> {
        self.scratch.resize(self.scratch.len().max(snap::raw::max_compress_len(body.len()) + 128), 0);
        let length = match compression {
            Compression::SNAPPY => self.snappy.compress(body, &mut self.scratch).map_err(Error::internal)?,
            Compression::ZSTD(level) => {
                self.zstd.set_compression_level(level.compression_level())?;
                self.zstd.compress_to_buffer(body, &mut self.scratch[..])?
            }
            other => return Err(Error::internal(format!("flat columns have no {other:?}"))),
        };
        Ok(Bytes::copy_from_slice(&self.scratch[..length]))
    }
}

/// Keeps enough of what is written to it to hold a page's header.
#[derive(Default)]
struct Start(Vec<u8>);

impl std::io::Write for Start {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.extend(bytes.iter().take(128 - self.0.len()));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

struct ClosedPage {
    /// With its header.
    bytes: usize,
    rows: usize,
    nulls: usize,
    encoding: Encoding,
    /// As in the column index.
    range: Option<(Vec<u8>, Vec<u8>)>,
}

pub struct ChunkWriter {
    pub leaf: ColumnDescPtr,
    compression: Compression,
    open_rows: usize,
    /// Empty until the open page has a null.
    levels: Vec<u8>,
    closed: Vec<ClosedPage>,
    pages: Pages,
    uncompressed_bytes: usize,
}

impl ChunkWriter {
    pub fn new(leaf: &ColumnDescPtr, compression: Compression) -> Self {
        let (levels, closed, pages) = Default::default();
        Self { leaf: leaf.clone(), compression, open_rows: 0, levels, closed, pages, uncompressed_bytes: 0 }
    }

    pub fn bytes(&self) -> u64 {
        self.pages.len()
    }

    pub fn page_count(&self) -> usize {
        self.closed.len()
    }

    pub fn nulls(&self) -> u64 {
        self.closed.iter().map(|page| page.nulls as u64).sum()
    }

    pub fn ranges(&self) -> impl Iterator<Item = &(Vec<u8>, Vec<u8>)> {
        self.closed.iter().filter_map(|page| page.range.as_ref())
    }

    /// How many more rows the open page takes.
    pub fn room(&self) -> usize {
        PAGE_ROWS - self.open_rows
    }

    /// A chunk without rows has a page all the same.
    pub fn has_open_page(&self) -> bool {
        self.open_rows > 0 || self.closed.is_empty()
    }

    pub fn has_open_rows(&self) -> bool {
        self.open_rows > 0
    }

    pub fn add_rows(&mut self, rows: usize, nulls: Option<NullBuffer>) {
        if let Some(nulls) = nulls.filter(|nulls| nulls.null_count() > 0) {
            self.levels.resize(self.open_rows, 1);
            self.levels.extend(nulls.iter().map(u8::from));
        }
        self.open_rows += rows;
    }

    /// A page's header, and what follows it.
    fn compressed(&mut self, body: &[u8], page: impl FnOnce(Bytes) -> Page) -> Result<[Bytes; 2]> {
        let bytes = COMPRESSOR.with_borrow_mut(|compressor| compressor.compress(body, self.compression))?;
        let mut sink = TrackedWrite::new(Start::default());
        let page = CompressedPage::new(page(bytes.clone()), body.len());
        self.uncompressed_bytes += SerializedPageWriter::new(&mut sink).write_page(page)?.uncompressed_size;
        let length = sink.bytes_written() - bytes.len();
        let start = sink.into_inner()?.0;
        let header = start.get(..length).ok_or_else(|| Error::internal("a page's header is too long"))?;
        Ok([Bytes::copy_from_slice(header), bytes])
    }

    /// `body` has the page's encoded values, and is left empty.
    pub fn close_page(&mut self, encoding: Encoding, range: Option<(Vec<u8>, Vec<u8>)>, body: &mut Body) -> Result<()> {
        let (rows, mut levels) = (std::mem::take(&mut self.open_rows), std::mem::take(&mut self.levels));
        let nulls = levels.iter().filter(|level| **level == 0).count();
        let mut head = vec![0; 4];
        if nulls == 0 {
            hybrid::run(1, rows, 1, &mut head);
        } else {
            levels.resize(rows, 1);
            hybrid::encode(&levels, 1, &mut head);
        }
        let length = head.len() as u32 - 4;
        head[..4].copy_from_slice(&length.to_le_bytes());
        body.prepend(&head);
        let page = self.compressed(body.page(), |buf| Page::DataPage {
            buf,
            num_values: rows as u32,
            encoding,
            def_level_encoding: Encoding::RLE,
            rep_level_encoding: Encoding::RLE,
            statistics: None,
        })?;
        body.clear();
        self.closed.push(ClosedPage { bytes: page.iter().map(Bytes::len).sum(), rows, nulls, encoding, range });
        self.pages.0.extend(page);
        Ok(())
    }

    /// Whether a stored chunk's pages can go among ours as they are.
    pub fn can_adopt(&self, stored: &ColumnChunkMetaData) -> bool {
        let is_plain =
            |pages: &PageEncodingStats| (pages.page_type, pages.encoding) == (PageType::DATA_PAGE, Encoding::PLAIN);
        discriminant(&stored.compression()) == discriminant(&self.compression)
            && stored.num_values() as usize >= PAGE_ROWS / 10
            && stored.page_encoding_stats().is_some_and(|kinds| !kinds.is_empty() && kinds.iter().all(is_plain))
    }

    /// Takes such pages, when none is open. Each gets the `range` of them all.
    pub fn adopt(&mut self, stored: StoredPages, range: (Vec<u8>, Vec<u8>)) {
        for (bytes, rows) in stored.pages {
            let (nulls, range) = (stored.nulls, Some(range.clone()));
            self.closed.push(ClosedPage { bytes: bytes.len(), rows, nulls, encoding: Encoding::PLAIN, range });
            self.pages.0.push_back(bytes);
        }
        self.uncompressed_bytes += stored.uncompressed_bytes;
    }

    /// `dictionary` is the body of the dictionary page and its number of entries, which count if a page refers to them.
    pub fn finish(
        mut self,
        dictionary: (&[u8], usize),
        statistics: Statistics,
        text_bytes: Option<i64>,
    ) -> Result<(Pages, ColumnCloseResult)> {
        let counted = |pages: &[ClosedPage]| PageEncodingStats {
            page_type: PageType::DATA_PAGE,
            encoding: pages[0].encoding,
            count: pages.len() as i32,
        };
        let mut kinds: Vec<_> = self.closed.chunk_by(|a, b| a.encoding == b.encoding).map(counted).collect();
        let mut first = None;
        if self.closed[0].encoding == Encoding::RLE_DICTIONARY {
            let (num_values, encoding) = (dictionary.1 as u32, Encoding::PLAIN);
            let page = |buf| Page::DictionaryPage { buf, num_values, encoding, is_sorted: false };
            first = Some(self.compressed(dictionary.0, page)?);
            kinds.insert(0, PageEncodingStats { page_type: PageType::DICTIONARY_PAGE, encoding, count: 1 });
        }
        let data_start = first.iter().flatten().map(|part| part.len() as i64).sum();
        let (mut column_index, mut offset_index, mut end) =
            (ColumnIndexBuilder::new(self.leaf.physical_type()), OffsetIndexBuilder::new(), data_start);
        let rows: usize = self.closed.iter().map(|page| page.rows).sum();
        for page in self.closed {
            let is_null = page.range.is_none();
            let (min, max) = page.range.unwrap_or_default();
            column_index.append(is_null, min, max, page.nulls as i64);
            offset_index.append_offset_and_size(end, page.bytes as i32);
            offset_index.append_row_count(page.rows as i64);
            end += page.bytes as i64;
        }
        let metadata = ColumnChunkMetaData::builder(self.leaf)
            .set_compression(self.compression)
            .set_encodings(kinds.iter().map(|kind| kind.encoding).chain([Encoding::RLE]).collect())
            .set_page_encoding_stats(kinds)
            .set_total_compressed_size(end)
            .set_total_uncompressed_size(self.uncompressed_bytes as i64)
            .set_num_values(rows as i64)
            .set_dictionary_page_offset(first.is_some().then_some(0))
            .set_data_page_offset(data_start)
            .set_unencoded_byte_array_data_bytes(text_bytes)
            .set_statistics(statistics)
            .build()?;
        first.into_iter().flatten().rev().for_each(|part| self.pages.0.push_front(part));
        let close = ColumnCloseResult {
            bytes_written: end as u64,
            rows_written: rows as u64,
            metadata,
            bloom_filter: None,
            column_index: Some(column_index.build()?),
            offset_index: Some(offset_index.build()),
        };
        Ok((self.pages, close))
    }
}
