//! Encodes top-level string and integer columns, which is where most jobs spend their time.
//!
//! The `parquet` crate serves every type through one path, which hashes, compares and packs a value at a time.
//! These encoders work on runs of Arrow's own values. Nested, floating-point and binary columns, and the
//! rarer compressions, are left to the crate.

mod body;
mod chunk;
mod delta;
mod dictionary;
mod hybrid;
mod integers;
mod stored;
#[cfg(test)]
mod tests;
mod text;
mod wide;

pub use chunk::Pages;
pub use stored::StoredPages;

use super::encoding::{self, Choice};
use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::DataType;
use chunk::ChunkWriter;
use dredge_common::Result;
use integers::IntegerEncoder;
use parquet::basic::{Compression, Type};
use parquet::column::writer::ColumnCloseResult;
use parquet::schema::types::ColumnDescPtr;
use text::TextEncoder;

pub enum FlatEncoder {
    Text(TextEncoder),
    Integers(IntegerEncoder),
}

impl FlatEncoder {
    /// For a column of type `kind` whose first rows are `sample`; `None` if it is left to the crate.
    pub fn new(
        kind: &DataType,
        leaves: &[ColumnDescPtr],
        compression: Compression,
        sample: &[ArrayRef],
        allow_delta: bool,
    ) -> Option<Self> {
        let leaf = leaves.first().filter(|_| matches!(compression, Compression::SNAPPY | Compression::ZSTD(_)))?;
        let chunk = ChunkWriter::new(leaf, compression);
        let choice = || encoding::choose(&sample.iter().collect::<Vec<_>>(), allow_delta);
        let fallback = if allow_delta { Choice::Delta } else { Choice::Plain };
        match leaf.physical_type() {
            _ if *kind == DataType::Utf8View => {
                Some(Self::Text(TextEncoder::new(chunk, choice() == Choice::Dictionary)))
            }
            Type::INT32 | Type::INT64 if kind.is_primitive() => {
                Some(Self::Integers(IntegerEncoder::new(chunk, choice(), fallback)))
            }
            _ => None,
        }
    }

    pub fn write(&mut self, array: &ArrayRef) -> Result<()> {
        match self {
            Self::Text(encoder) => encoder.write(array.as_string_view()),
            Self::Integers(encoder) => encoder.write(array),
        }
    }

    pub fn estimated_bytes(&self) -> u64 {
        match self {
            Self::Text(encoder) => encoder.estimated_bytes(),
            Self::Integers(encoder) => encoder.estimated_bytes(),
        }
    }

    pub fn finish(self) -> Result<(Pages, ColumnCloseResult)> {
        match self {
            Self::Text(encoder) => encoder.finish(),
            Self::Integers(encoder) => encoder.finish(),
        }
    }
}
