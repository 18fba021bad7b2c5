//! Encodes a top-level string column with snappy, which is where most jobs spend their time.
//!
//! The `parquet` crate hashes every row's text and compares it twice. This works on Arrow's views instead,
//! which settle the dictionary lookup and the bounds of nearly every row without its text.

mod dictionary;
mod hybrid;

use arrow::array::{Array, StringViewArray};
use bytes::{Buf, Bytes};
use dictionary::Dictionary;
use dredge_common::stats::shortened;
use dredge_common::{Error, Result};
use parquet::basic::{Compression, Encoding, PageType, Type};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, ColumnIndexBuilder, OffsetIndexBuilder, PageEncodingStats};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::statistics::{Statistics, ValueStatistics};
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;
use std::collections::VecDeque;

const PAGE_ROWS: usize = 20_000;
const PAGE_BYTES: usize = 256 << 10;
/// Past this, the rest of the chunk is written plain.
const DICTIONARY_BYTES: usize = 1 << 20;
const BOUND_CHARS: usize = 64;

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

#[derive(Default)]
struct Bounds {
    range: Option<(String, String)>,
    /// The first four bytes of the two, as numbers in the same order.
    prefixes: (u32, u32),
}

impl Bounds {
    #[inline]
    fn add<'a>(&mut self, view: u128, text: impl FnOnce() -> &'a str) {
        let prefix = ((view >> 32) as u32).swap_bytes();
        if self.prefixes.0 < prefix && prefix < self.prefixes.1 {
            return;
        }
        let text = text();
        match &mut self.range {
            None => (self.range, self.prefixes) = (Some((text.into(), text.into())), (prefix, prefix)),
            Some((min, _)) if text < min.as_str() => (_, self.prefixes.0) = (text.clone_into(min), prefix),
            Some((_, max)) if text > max.as_str() => (_, self.prefixes.1) = (text.clone_into(max), prefix),
            Some(_) => {}
        }
    }
}

fn bound(text: &str, upper: bool) -> String {
    shortened(text, BOUND_CHARS, upper).unwrap_or_else(|| text.into())
}

#[derive(Default)]
struct OpenPage {
    rows: usize,
    /// Empty until the page has a null.
    levels: Vec<u32>,
    ids: Vec<u32>,
    plain: Vec<u8>,
    bounds: Bounds,
}

struct ClosedPage {
    rows: usize,
    nulls: usize,
    encoding: Encoding,
    range: Option<(String, String)>,
}

pub struct TextEncoder {
    leaf: ColumnDescPtr,
    dictionary: Dictionary,
    uses_dictionary: bool,
    /// For each entry of the dictionary, the last page whose bounds have it.
    last_page: Vec<usize>,
    open: OpenPage,
    closed: Vec<ClosedPage>,
    pages: Pages,
    text_bytes: usize,
    uncompressed_bytes: usize,
    scratch: Vec<u8>,
}

impl TextEncoder {
    pub fn new(leaf: &ColumnDescPtr, uses_dictionary: bool) -> Self {
        let (last_page, open, closed, pages, scratch) = Default::default();
        Self {
            leaf: leaf.clone(),
            dictionary: Dictionary::new(),
            uses_dictionary,
            last_page,
            open,
            closed,
            pages,
            text_bytes: 0,
            uncompressed_bytes: 0,
            scratch,
        }
    }

    pub fn estimated_bytes(&self) -> u64 {
        self.pages.len() + (self.open.plain.len() + self.open.ids.len() + self.dictionary.page.len()) as u64
    }

    pub fn write(&mut self, array: &StringViewArray) -> Result<()> {
        self.dictionary.forget_views();
        for (row, &view) in array.views().iter().enumerate() {
            let open = &mut self.open;
            if array.is_null(row) {
                open.levels.resize(open.rows, 1);
                open.levels.push(0);
            } else if self.uses_dictionary {
                let id = self.dictionary.id(view, || array.value(row).as_bytes());
                open.ids.push(id);
                if self.last_page.get(id as usize) != Some(&self.closed.len()) {
                    self.last_page.resize(self.dictionary.entries(), 0);
                    self.last_page[id as usize] = self.closed.len();
                    open.bounds.add(view, || array.value(row));
                }
                self.text_bytes += view as u32 as usize;
            } else {
                let text = array.value(row);
                open.plain.extend((text.len() as u32).to_le_bytes());
                open.plain.extend_from_slice(text.as_bytes());
                open.bounds.add(view, || text);
                self.text_bytes += text.len();
            }
            open.rows += 1;
            let has_outgrown = self.uses_dictionary && self.dictionary.page.len() > DICTIONARY_BYTES;
            if open.rows == PAGE_ROWS || open.plain.len() >= PAGE_BYTES || has_outgrown {
                self.close_page()?;
                self.uses_dictionary &= !has_outgrown;
            }
        }
        Ok(())
    }

    fn compressed(&mut self, body: &[u8], page: impl FnOnce(Bytes) -> Page) -> Result<Bytes> {
        self.scratch.resize(self.scratch.len().max(snap::raw::max_compress_len(body.len())), 0);
        let length = snap::raw::Encoder::new().compress(body, &mut self.scratch).map_err(Error::internal)?;
        let mut sink = TrackedWrite::new(Vec::with_capacity(length + 64));
        let page = CompressedPage::new(page(Bytes::copy_from_slice(&self.scratch[..length])), body.len());
        self.uncompressed_bytes += SerializedPageWriter::new(&mut sink).write_page(page)?.uncompressed_size;
        Ok(sink.into_inner()?.into())
    }

    fn close_page(&mut self) -> Result<()> {
        let OpenPage { rows, mut levels, mut ids, mut plain, bounds } = std::mem::take(&mut self.open);
        let nulls = levels.iter().filter(|level| **level == 0).count();
        let mut body = Vec::with_capacity(plain.len() + ids.len() + 64);
        body.extend([0; 4]);
        if nulls == 0 {
            hybrid::run(1, rows, 1, &mut body);
        } else {
            levels.resize(rows, 1);
            hybrid::encode(&levels, 1, &mut body);
        }
        let length = body.len() as u32 - 4;
        body[..4].copy_from_slice(&length.to_le_bytes());
        let encoding = if self.uses_dictionary { Encoding::RLE_DICTIONARY } else { Encoding::PLAIN };
        if self.uses_dictionary {
            let width = self.dictionary.entries().max(2).next_power_of_two().ilog2();
            body.push(width as u8);
            hybrid::encode(&ids, width, &mut body);
        }
        body.extend_from_slice(&plain);
        let (def_level_encoding, rep_level_encoding) = (Encoding::RLE, Encoding::RLE);
        let page = self.compressed(&body, |buf| Page::DataPage {
            buf,
            num_values: rows as u32,
            encoding,
            def_level_encoding,
            rep_level_encoding,
            statistics: None,
        })?;
        self.pages.0.push_back(page);
        self.closed.push(ClosedPage {
            rows,
            nulls,
            encoding,
            range: bounds.range.map(|(min, max)| (bound(&min, false), bound(&max, true))),
        });
        ids.clear();
        plain.clear();
        self.open = OpenPage { ids, plain, ..OpenPage::default() };
        Ok(())
    }

    fn statistics(&self) -> Statistics {
        let ranges = || self.closed.iter().filter_map(|page| page.range.as_ref());
        let (min, max) = (ranges().map(|range| range.0.as_str()).min(), ranges().map(|range| range.1.as_str()).max());
        let nulls = self.closed.iter().map(|page| page.nulls as u64).sum();
        let is_exact = |bound: Option<&str>| bound.is_some_and(|text| text.chars().count() < BOUND_CHARS);
        let statistics = ValueStatistics::new(min.map(Into::into), max.map(Into::into), None, Some(nulls), false);
        Statistics::ByteArray(statistics.with_min_is_exact(is_exact(min)).with_max_is_exact(is_exact(max)))
    }

    pub fn finish(mut self) -> Result<(Pages, ColumnCloseResult)> {
        if self.open.rows > 0 || self.closed.is_empty() {
            self.close_page()?;
        }
        let counted = |encoding| {
            let count = self.closed.iter().filter(|page| page.encoding == encoding).count() as i32;
            (count > 0).then_some(PageEncodingStats { page_type: PageType::DATA_PAGE, encoding, count })
        };
        let mut kinds: Vec<_> = [Encoding::RLE_DICTIONARY, Encoding::PLAIN].into_iter().filter_map(counted).collect();
        let mut dictionary = None;
        if self.closed[0].encoding == Encoding::RLE_DICTIONARY {
            let (body, num_values) = (std::mem::take(&mut self.dictionary.page), self.dictionary.entries() as u32);
            dictionary = Some(self.compressed(&body, |buf| Page::DictionaryPage {
                buf,
                num_values,
                encoding: Encoding::PLAIN,
                is_sorted: false,
            })?);
            kinds.insert(
                0,
                PageEncodingStats { page_type: PageType::DICTIONARY_PAGE, encoding: Encoding::PLAIN, count: 1 },
            );
        }
        let first_page = dictionary.as_ref().map_or(0, |page| page.len() as i64);
        let (mut column_index, mut offset_index, mut end) =
            (ColumnIndexBuilder::new(Type::BYTE_ARRAY), OffsetIndexBuilder::new(), first_page);
        for (page, bytes) in self.closed.iter().zip(&self.pages.0) {
            let (min, max) = page.range.clone().unwrap_or_default();
            column_index.append(page.range.is_none(), min.into(), max.into(), page.nulls as i64);
            offset_index.append_offset_and_size(end, bytes.len() as i32);
            offset_index.append_row_count(page.rows as i64);
            end += bytes.len() as i64;
        }
        let rows: usize = self.closed.iter().map(|page| page.rows).sum();
        let metadata = ColumnChunkMetaData::builder(self.leaf.clone())
            .set_compression(Compression::SNAPPY)
            .set_encodings(kinds.iter().map(|kind| kind.encoding).chain([Encoding::RLE]).collect())
            .set_page_encoding_stats(kinds)
            .set_total_compressed_size(end)
            .set_total_uncompressed_size(self.uncompressed_bytes as i64)
            .set_num_values(rows as i64)
            .set_dictionary_page_offset(dictionary.is_some().then_some(0))
            .set_data_page_offset(first_page)
            .set_unencoded_byte_array_data_bytes(Some(self.text_bytes as i64))
            .set_statistics(self.statistics())
            .build()?;
        dictionary.into_iter().for_each(|page| self.pages.0.push_front(page));
        let (column_index, offset_index) = (Some(column_index.build()?), Some(offset_index.build()));
        Ok((
            self.pages,
            ColumnCloseResult {
                bytes_written: end as u64,
                rows_written: rows as u64,
                metadata,
                bloom_filter: None,
                column_index,
                offset_index,
            },
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use arrow::array::AsArray;
    use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};
    use parquet::file::metadata::PageIndexPolicy;
    use parquet::file::writer::SerializedFileWriter;
    use rand::{Rng, SeedableRng};
    use std::sync::Arc;

    #[test]
    fn the_parquet_crate_reads_back_the_same_rows_and_bounds() {
        let schema =
            Arc::new(parquet::schema::parser::parse_message_type("message m { optional binary s (UTF8); }").unwrap());
        let mut random = rand::rngs::StdRng::seed_from_u64(5);
        for case in 0..48 {
            let (kinds, null_share) = ([1, 3, 700, 1 << 30][case % 4], [0.0, 0.3, 1.0][case / 4 % 3]);
            let mut current = None;
            let mut next = || {
                // Values repeat for a while, so that there are runs.
                if random.random_bool([1.0, 0.03][case / 12 % 2]) {
                    let number: u32 = random.random_range(0..kinds);
                    current = (!random.random_bool(null_share))
                        .then(|| format!("{:x}", number.reverse_bits()).repeat(number as usize % 7));
                }
                current.clone()
            };
            let arrays: Vec<StringViewArray> =
                [1, 30_011, 15_000].map(|rows| (0..rows).map(|_| next()).collect()).into();
            let mut file = SerializedFileWriter::new(Vec::new(), schema.clone(), Default::default()).unwrap();
            let mut encoder = TextEncoder::new(&file.schema_descr().column(0), case < 24);
            arrays.iter().for_each(|array| encoder.write(array).unwrap());
            let (pages, close) = encoder.finish().unwrap();
            let expected: Vec<Option<&str>> = arrays.iter().flatten().collect();
            let statistics = close.metadata.statistics().unwrap();
            assert_eq!(statistics.min_bytes_opt(), expected.iter().flatten().min().map(|text| text.as_bytes()));
            assert_eq!(statistics.max_bytes_opt(), expected.iter().flatten().max().map(|text| text.as_bytes()));
            let mut group = file.next_row_group().unwrap();
            group.append_column(&pages, close).unwrap();
            group.close().unwrap();
            let options = ArrowReaderOptions::new().with_page_index_policy(PageIndexPolicy::Required);
            let reader =
                ParquetRecordBatchReaderBuilder::try_new_with_options(Bytes::from(file.into_inner().unwrap()), options)
                    .unwrap();
            let batch = reader.with_batch_size(1 << 16).build().unwrap().next().unwrap().unwrap();
            assert!(batch.column(0).as_string::<i32>().iter().eq(expected), "case {case}");
        }
    }
}
