//! A string column. Arrow's views settle the dictionary lookup and the bounds of nearly every row without its text.

use super::chunk::{ChunkWriter, Pages};
use super::dictionary::Dictionary;
use super::hybrid;
use super::stored::StoredPages;
use arrow::array::{Array, StringViewArray};
use dredge_common::Result;
use dredge_common::stats::shortened;
use parquet::basic::Encoding;
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::statistics::{Statistics, ValueStatistics};

const PAGE_BYTES: usize = 256 << 10;
/// Past this, the rest of the chunk is written plain.
const DICTIONARY_BYTES: usize = 1 << 20;
const BOUND_CHARS: usize = 64;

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

fn bound(text: &str, upper: bool) -> Vec<u8> {
    shortened(text, BOUND_CHARS, upper).unwrap_or_else(|| text.into()).into()
}

pub struct TextEncoder {
    chunk: ChunkWriter,
    dictionary: Dictionary,
    uses_dictionary: bool,
    /// For each entry of the dictionary, the last page whose bounds have it.
    last_page: Vec<u32>,
    /// The open page has either these or `plain`.
    ids: Vec<u32>,
    plain: Vec<u8>,
    bounds: Bounds,
    text_bytes: usize,
    /// If so, the length of the text is unknown, and its bounds may have been cut short.
    has_adopted: bool,
}

impl TextEncoder {
    pub fn new(chunk: ChunkWriter, uses_dictionary: bool) -> Self {
        let (last_page, ids, plain, bounds, text_bytes, has_adopted) = Default::default();
        let dictionary = Dictionary::new();
        Self { chunk, dictionary, uses_dictionary, last_page, ids, plain, bounds, text_bytes, has_adopted }
    }

    pub fn estimated_bytes(&self) -> u64 {
        self.chunk.bytes() + (self.plain.len() + self.ids.len() + self.dictionary.page.len()) as u64
    }

    pub fn write(&mut self, array: &StringViewArray) -> Result<()> {
        self.dictionary.forget_views();
        let mut start = 0;
        while start < array.len() {
            let end = array.len().min(start + self.chunk.room());
            let mut present = (start..end).filter(|row| array.is_valid(*row));
            let last = match self.uses_dictionary {
                true => self.look_up(array, &mut present),
                false => self.spell_out(array, &mut present),
            };
            let rows = last.map_or(end, |row| row + 1) - start;
            self.chunk.add_rows(rows, array.nulls().map(|nulls| nulls.slice(start, rows)));
            start += rows;
            if last.is_some() || self.chunk.room() == 0 {
                self.close_page()?;
                self.uses_dictionary &= last.is_none();
            }
        }
        Ok(())
    }

    /// Not while it has a dictionary, whose smaller pages are worth the work.
    pub fn can_adopt(&self, stored: &ColumnChunkMetaData) -> bool {
        !self.uses_dictionary && self.chunk.can_adopt(stored)
    }

    pub fn adopt(&mut self, stored: StoredPages) -> Result<()> {
        if self.chunk.has_open_rows() {
            self.close_page()?;
        }
        let range = (bound(&stored.range.0, false), bound(&stored.range.1, true));
        self.chunk.adopt(stored, range);
        self.has_adopted = true;
        Ok(())
    }

    /// Stops at the row that fills the dictionary, and returns it.
    fn look_up(&mut self, array: &StringViewArray, rows: &mut impl Iterator<Item = usize>) -> Option<usize> {
        let (views, page) = (&array.views()[..], self.chunk.page_count() as u32);
        rows.find(|&row| {
            let id = self.dictionary.id(views[row], || array.value(row).as_bytes());
            self.ids.push(id);
            self.text_bytes += views[row] as u32 as usize;
            if self.last_page.get(id as usize) == Some(&page) {
                return false;
            }
            self.last_page.resize(self.dictionary.entries(), 0);
            self.last_page[id as usize] = page;
            self.bounds.add(views[row], || array.value(row));
            self.dictionary.page.len() > DICTIONARY_BYTES
        })
    }

    /// Stops at the row that fills the page, and returns it.
    fn spell_out(&mut self, array: &StringViewArray, rows: &mut impl Iterator<Item = usize>) -> Option<usize> {
        let views = &array.views()[..];
        rows.find(|&row| {
            let text = array.value(row);
            self.plain.extend((text.len() as u32).to_le_bytes());
            self.plain.extend_from_slice(text.as_bytes());
            self.bounds.add(views[row], || text);
            self.text_bytes += text.len();
            self.plain.len() >= PAGE_BYTES
        })
    }

    fn close_page(&mut self) -> Result<()> {
        let range = std::mem::take(&mut self.bounds).range.map(|(min, max)| (bound(&min, false), bound(&max, true)));
        match self.uses_dictionary {
            true => self.chunk.close_page(Encoding::RLE_DICTIONARY, range, |body| {
                hybrid::encode_ids(&self.ids, self.dictionary.entries(), body)
            }),
            false => self.chunk.close_page(Encoding::PLAIN, range, |body| body.extend_from_slice(&self.plain)),
        }?;
        self.ids.clear();
        self.plain.clear();
        Ok(())
    }

    pub fn finish(mut self) -> Result<(Pages, ColumnCloseResult)> {
        if self.chunk.has_open_page() {
            self.close_page()?;
        }
        let min = self.chunk.ranges().map(|range| &range.0).min().cloned();
        let max = self.chunk.ranges().map(|range| &range.1).max().cloned();
        let exact = [&min, &max].map(|bound| {
            let is_whole = |text: &Vec<u8>| String::from_utf8_lossy(text).chars().count() < BOUND_CHARS;
            !self.has_adopted && bound.as_ref().is_some_and(is_whole)
        });
        let statistics =
            ValueStatistics::new(min.map(Into::into), max.map(Into::into), None, Some(self.chunk.nulls()), false);
        let statistics = Statistics::ByteArray(statistics.with_min_is_exact(exact[0]).with_max_is_exact(exact[1]));
        let text_bytes = (!self.has_adopted).then_some(self.text_bytes as i64);
        self.chunk.finish((&self.dictionary.page, self.dictionary.entries()), statistics, text_bytes)
    }
}
