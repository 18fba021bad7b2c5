//! A string column. Arrow's views settle the dictionary lookup and the bounds of nearly every row without its text.

use super::body::Body;
use super::chunk::{ChunkWriter, Pages};
use super::dictionary::Dictionary;
use super::hybrid;
use super::stored::StoredPages;
use super::wide::prefetch;
use arrow::array::{Array, ByteView, StringViewArray};
use arrow::buffer::Buffer;
use dredge_common::stats::shortened;
use dredge_common::{Error, Result};
use parquet::basic::Encoding;
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::statistics::{Statistics, ValueStatistics};

const PAGE_BYTES: usize = 256 << 10;
/// Past this, the rest of the chunk is written plain.
const DICTIONARY_BYTES: usize = 1 << 20;
const BOUND_CHARS: usize = 64;
/// A view holds a string of up to this size itself, after its length, just as a plain page does.
const INLINE_BYTES: usize = 12;

#[derive(Default)]
struct Bounds {
    range: Option<(Vec<u8>, Vec<u8>)>,
    /// The first four bytes of the two, as numbers in the same order.
    prefixes: (u32, u32),
}

impl Bounds {
    #[inline]
    fn add(&mut self, view: u128, text: &[u8]) {
        let prefix = ((view >> 32) as u32).swap_bytes();
        if prefix <= self.prefixes.0 || self.prefixes.1 <= prefix {
            self.compare(prefix, text);
        }
    }

    #[inline(never)]
    fn compare(&mut self, prefix: u32, text: &[u8]) {
        match &mut self.range {
            None => (self.range, self.prefixes) = (Some((text.into(), text.into())), (prefix, prefix)),
            Some((min, _)) if text < min.as_slice() => (_, self.prefixes.0) = (text.clone_into(min), prefix),
            Some((_, max)) if text > max.as_slice() => (_, self.prefixes.1) = (text.clone_into(max), prefix),
            Some(_) => {}
        }
    }
}

/// A view's text, and whatever follows it in memory.
#[inline]
fn text_onwards<'a>(view: &'a [u8; 16], buffers: &'a [Buffer]) -> &'a [u8] {
    match ByteView::from(u128::from_le_bytes(*view)) {
        short if short.length as usize <= INLINE_BYTES => &view[4..],
        long => &buffers[long.buffer_index as usize][long.offset as usize..],
    }
}

/// Out of line, or the compiler would make one call of it and of the copy of a fixed size.
#[inline(never)]
fn append(page: &mut Vec<u8>, text: &[u8]) {
    page.extend_from_slice(text);
}

fn bound(text: &str, upper: bool) -> Vec<u8> {
    shortened(text, BOUND_CHARS, upper).unwrap_or_else(|| text.into()).into()
}

pub struct TextEncoder {
    chunk: ChunkWriter,
    dictionary: Dictionary,
    uses_dictionary: bool,
    /// For each entry of the dictionary, the last page whose bounds have it, counted from 1.
    last_page: Vec<u32>,
    /// The open page has either these, or its text in its body.
    ids: Vec<u32>,
    body: Body,
    bounds: Bounds,
    text_bytes: usize,
    /// If so, the length of the text is unknown, and its bounds may have been cut short.
    has_adopted: bool,
}

impl TextEncoder {
    pub fn new(chunk: ChunkWriter, uses_dictionary: bool) -> Self {
        let (last_page, ids, body, bounds, text_bytes, has_adopted) = Default::default();
        let dictionary = Dictionary::new();
        Self { chunk, dictionary, uses_dictionary, last_page, ids, body, bounds, text_bytes, has_adopted }
    }

    pub fn estimated_bytes(&self) -> u64 {
        self.chunk.bytes() + (self.body.page().len() + self.ids.len() + self.dictionary.page.len()) as u64
    }

    pub fn write(&mut self, array: &StringViewArray) -> Result<()> {
        let mut start = 0;
        while start < array.len() {
            let mut rows = self.chunk.room().min(array.len() - start);
            let nulls = array.nulls().map(|nulls| nulls.slice(start, rows)).filter(|nulls| nulls.null_count() > 0);
            let (all, present): (_, Vec<u128>);
            all = &array.views()[start..start + rows];
            let views = match &nulls {
                Some(nulls) => {
                    present = nulls.valid_indices().map(|row| all[row]).collect();
                    &present
                }
                None => all,
            };
            let last = match self.uses_dictionary {
                true => self.look_up(views, array.data_buffers()),
                false => self.spell_out(views, array.data_buffers()),
            };
            let taken = &views[..last.map_or(views.len(), |last| last + 1)];
            self.text_bytes += taken.iter().map(|view| *view as u32 as usize).sum::<usize>();
            if let Some(last) = last {
                rows = 1 + nulls.as_ref().and_then(|nulls| nulls.valid_indices().nth(last)).unwrap_or(last);
            }
            self.chunk.add_rows(rows, nulls.map(|nulls| nulls.slice(0, rows)));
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

    /// Stops at the view that fills the dictionary, and returns its place.
    fn look_up(&mut self, views: &[u128], buffers: &[Buffer]) -> Option<usize> {
        // So each string of this page comes by its bounds at least once.
        self.dictionary.forget_views();
        let (first, page, mut at) = (self.ids.len(), self.chunk.page_count() as u32 + 1, 0);
        self.ids.resize(first + views.len(), 0);
        loop {
            at += self.dictionary.recall(&views[at..], &mut self.ids[first + at..]);
            let view = *views.get(at)?;
            let inline = view.to_le_bytes();
            let text = &text_onwards(&inline, buffers)[..view as u32 as usize];
            let id = self.dictionary.id(view, text);
            self.ids[first + at] = id;
            self.last_page.resize(self.dictionary.entries(), 0);
            if std::mem::replace(&mut self.last_page[id as usize], page) != page {
                self.bounds.add(view, text);
            }
            if self.dictionary.page.len() > DICTIONARY_BYTES {
                self.ids.truncate(first + at + 1);
                return Some(at);
            }
            at += 1;
        }
    }

    /// Stops at the view that fills the page, and returns its place.
    fn spell_out(&mut self, views: &[u128], buffers: &[Buffer]) -> Option<usize> {
        let (page, mut ahead) = (&mut self.body.bytes, views.iter().skip(16));
        views.iter().position(|view| {
            // Rows that were picked from others, as a partition's are, lie too far apart for the processor to guess.
            if let Some(later) = ahead.next() {
                prefetch(text_onwards(&later.to_le_bytes(), buffers));
            }
            let (inline, length) = (view.to_le_bytes(), *view as u32 as usize);
            let (onwards, end) = (text_onwards(&inline, buffers), page.len() + 4 + length);
            // Copying too much, of a fixed size, is quicker than a call, and lets the next rows' loads begin.
            page.extend_from_slice(&inline);
            if length > INLINE_BYTES {
                page.truncate(end - length);
                match onwards.first_chunk::<64>().filter(|more| length <= more.len()) {
                    Some(more) => page.extend_from_slice(more),
                    None => append(page, &onwards[..length]),
                }
            }
            page.truncate(end);
            self.bounds.add(*view, &onwards[..length]);
            end >= PAGE_BYTES
        })
    }

    fn close_page(&mut self) -> Result<()> {
        let text = |bytes: Vec<u8>| String::from_utf8(bytes).map_err(Error::internal);
        let range = match std::mem::take(&mut self.bounds).range {
            Some((min, max)) => Some((bound(&text(min)?, false), bound(&text(max)?, true))),
            None => None,
        };
        if !self.uses_dictionary {
            return self.chunk.close_page(Encoding::PLAIN, range, &mut self.body);
        }
        hybrid::encode_ids(&self.ids, self.dictionary.entries(), &mut self.body.bytes);
        self.ids.clear();
        self.chunk.close_page(Encoding::RLE_DICTIONARY, range, &mut self.body)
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
