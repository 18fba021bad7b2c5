//! The pages of a small chunk of text, to be joined with others without being decoded.

use crate::read::Pieces;
use bytes::Bytes;
use dredge_common::schema::Type;
use dredge_common::value::footer_range;
use dredge_proto::Value;
use parquet::column::writer::ColumnCloseResult;
use parquet::file::reader::ChunkReader;

pub struct StoredPages {
    /// Each with its header, and its number of rows.
    pub pages: Vec<(Bytes, usize)>,
    /// Only a lone page may have any, since a footer does not tell which has how many.
    pub nulls: usize,
    pub range: (String, String),
    pub uncompressed_bytes: usize,
}

impl StoredPages {
    /// `None` unless the footer tells all that the new chunk's indexes need.
    pub fn of(chunk: &ColumnCloseResult, file: &Pieces) -> Option<Self> {
        let (statistics, places) = (chunk.metadata.statistics()?, chunk.offset_index.as_ref()?.page_locations());
        let nulls = statistics.null_count_opt().filter(|nulls| *nulls == 0 || places.len() == 1)? as usize;
        let (Value::Text(min), Value::Text(max)) = footer_range(statistics, &Type::String)? else { return None };
        let ((mut at, length), mut row) = (chunk.metadata.byte_range(), 0);
        let (end, mut pages) = (at + length, Vec::new());
        let row_ends = places.iter().skip(1).map(|next| next.first_row_index as u64).chain([chunk.rows_written]);
        for (place, row_end) in places.iter().zip(row_ends) {
            let size = usize::try_from(place.compressed_page_size).ok().filter(|_| place.offset as u64 == at)?;
            // A copy, so that the rest of the file can be freed.
            let bytes = Bytes::copy_from_slice(&file.get_bytes(at, size).ok()?);
            pages.push((bytes, row_end.checked_sub(row).filter(|rows| *rows > 0)? as usize));
            (at, row) = (at + size as u64, row_end);
        }
        let uncompressed_bytes = usize::try_from(chunk.metadata.uncompressed_size()).ok()?;
        (at == end).then_some(Self { pages, nulls, range: (min, max), uncompressed_bytes })
    }
}
