//! One Parquet file: its footer, its deleted rows, and how its columns map to the table's.

use super::Table;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, TimeUnit};
use bytes::Bytes;
use dredge_common::schema::{Matching, Role, Type};
use dredge_common::storage::Location;
use dredge_common::{Error, Kind, Result, deletion, fail, value};
use dredge_proto::{Add, Bounds, ColumnPath, Filter, Mapping};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::Type as Physical;
use parquet::file::metadata::{ParquetMetaData, ParquetMetaDataOptions, ParquetMetaDataReader, RowGroupMetaData};
use parquet::schema::types::ColumnDescPtr;
use roaring::RoaringTreemap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

const TAIL_BYTES: u64 = 64 << 10;

/// How much of a file to read on opening it.
#[derive(Clone, Copy, PartialEq)]
pub enum Prefetch {
    Footer,
    Whole,
}

pub struct DataFile {
    pub table: Arc<Table>,
    pub add: Arc<Add>,
    pub location: Location,
    pub metadata: ArrowReaderMetadata,
    pub deleted: RoaringTreemap,
    /// For each column of the table, the file's top-level column that holds it.
    pub(super) roots: Vec<Option<usize>>,
    /// The position of each row group's first row, and then the number of rows.
    starts: Vec<u64>,
    /// The end of the file, as read on opening it.
    tail: Bytes,
    /// Spark wrote it in the hybrid Julian calendar.
    pub(super) legacy_calendar: bool,
    /// The footer with its page indexes, which only copying needs.
    pub(super) indexed: OnceLock<Option<ParquetMetaData>>,
}

pub(super) fn corrupt(file: &Location, cause: impl std::fmt::Display) -> Error {
    Error::new(Kind::Storage, format!("the file {file} is corrupt, or is not Parquet: {cause}"))
}

/// Turns a panic of the Parquet decoder, which damaged bytes can cause, into an error.
pub(super) fn guarded<T, E: std::fmt::Display>(file: &Location, decode: impl FnOnce() -> Result<T, E>) -> Result<T> {
    match std::panic::catch_unwind(std::panic::AssertUnwindSafe(decode)) {
        Ok(result) => result.map_err(|error| corrupt(file, error)),
        Err(_) => Err(corrupt(file, "it cannot be decoded")),
    }
}

/// The length of the footer that `tail` ends in.
fn footer_length(file: &Location, tail: &[u8]) -> Result<usize> {
    match tail.last_chunk::<8>().copied() {
        Some([a, b, c, d, b'P', b'A', b'R', b'1']) => Ok(u32::from_le_bytes([a, b, c, d]) as usize + 8),
        _ => Err(corrupt(file, "it does not end in a Parquet footer")),
    }
}

/// A file's metadata, and the end of the file that was read for it.
pub fn footer(file: &Location, size: u64, prefetch: Prefetch) -> Result<(ArrowReaderMetadata, Bytes)> {
    let start = if prefetch == Prefetch::Whole { 0 } else { size.saturating_sub(TAIL_BYTES) };
    let mut tail = file.read_range(start..size)?;
    let length = footer_length(file, &tail)?;
    if length > tail.len() {
        tail = file.read_range(size.saturating_sub(length as u64)..size)?;
    }
    Ok((parse_footer(file, &tail)?, tail))
}

/// The metadata at the end of `tail`, set up to decode strings as views and INT96 as microseconds.
pub fn parse_footer(file: &Location, tail: &[u8]) -> Result<ArrowReaderMetadata> {
    let start = tail
        .len()
        .checked_sub(footer_length(file, tail)?)
        .ok_or_else(|| corrupt(file, "its footer is longer than the file"))?;
    guarded(file, || {
        let options = ParquetMetaDataOptions::new().with_encoding_stats_as_mask(false);
        let encoded = &tail[start..tail.len() - 8];
        let parquet = Arc::new(ParquetMetaDataReader::decode_metadata_with_options(encoded, Some(&options))?);
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let plain = ArrowReaderMetadata::try_new(parquet.clone(), options.clone())?;
        let mut leaves = plain.parquet_schema().columns().iter();
        let fields: Fields = plain.schema().fields().iter().map(|field| hinted(field, &mut leaves)).collect();
        ArrowReaderMetadata::try_new(parquet, options.with_schema(Arc::new(Schema::new(fields))))
    })
}

fn hinted(field: &Field, leaves: &mut std::slice::Iter<ColumnDescPtr>) -> FieldRef {
    let kind = match field.data_type() {
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(|field| hinted(field, leaves)).collect()),
        DataType::List(element) => DataType::List(hinted(element, leaves)),
        DataType::Map(entry, sorted) => DataType::Map(hinted(entry, leaves), *sorted),
        kind => match (leaves.next().map(|leaf| leaf.physical_type()), kind) {
            // Nanoseconds, the default, end in the year 2262.
            (Some(Physical::INT96), _) => DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into())),
            (_, DataType::Utf8) => DataType::Utf8View,
            _ => kind.clone(),
        },
    };
    Arc::new(field.clone().with_data_type(kind))
}

/// The types of the Parquet leaves below a type, in order.
pub(super) fn leaf_types(kind: &DataType) -> Vec<&DataType> {
    match kind {
        DataType::Struct(fields) => fields.iter().flat_map(|field| leaf_types(field.data_type())).collect(),
        DataType::List(part) | DataType::Map(part, _) => leaf_types(part.data_type()),
        leaf => vec![leaf],
    }
}

fn uses_legacy_calendar(metadata: &ParquetMetaData) -> bool {
    metadata.file_metadata().key_value_metadata().into_iter().flatten().any(|pair| match pair.key.as_str() {
        "org.apache.spark.legacyDateTime" | "org.apache.spark.legacyINT96" => true,
        "org.apache.spark.version" => pair.value.as_ref().is_some_and(|version| version.starts_with("2.")),
        _ => false,
    })
}

impl DataFile {
    pub fn open(table: &Arc<Table>, add: &Arc<Add>, prefetch: Prefetch) -> Result<Arc<Self>> {
        table.resources.control.check()?;
        let stores = &table.resources.stores;
        let location = stores.logged(&table.root, &add.path)?;
        let (metadata, tail, add) = match footer(&location, add.size, prefetch) {
            Ok((metadata, tail)) => (metadata, tail, add.clone()),
            // Some writers log a wrong size, and Spark's readers put up with it.
            Err(error) => {
                let actual = location.stat().ok().flatten().map(|entry| entry.size).filter(|size| *size != add.size);
                let Some(size) = actual else { return Err(error) };
                let (metadata, tail) = footer(&location, size, prefetch)?;
                (metadata, tail, Arc::new(Add { size, ..Add::clone(add) }))
            }
        };
        table.count_read(tail.len() as u64);
        let deleted =
            add.deletion_vector.as_ref().map(|vector| deletion::read(vector, &table.root, stores)).transpose()?;
        let groups = metadata.metadata().row_groups();
        let sane = |group: &RowGroupMetaData| {
            let mut chunks = group.columns().iter();
            group.num_rows() >= 0
                && chunks.all(|chunk| {
                    chunk.compressed_size() >= 0
                        && chunk.data_page_offset().min(chunk.dictionary_page_offset().unwrap_or(0)) >= 0
                })
        };
        if !groups.iter().all(sane) {
            return Err(corrupt(&location, "its footer holds a negative size"));
        }
        let mut starts = vec![0];
        starts.extend(groups.iter().scan(0, |rows, group| {
            *rows += group.num_rows() as u64;
            Some(*rows)
        }));
        let file = Self {
            roots: Self::find_roots(table, metadata.schema().fields(), &location)?,
            legacy_calendar: uses_legacy_calendar(metadata.metadata()),
            indexed: OnceLock::new(),
            table: table.clone(),
            deleted: deleted.unwrap_or_default(),
            add,
            location,
            metadata,
            starts,
            tail,
        };
        match file.add.stored_rows() {
            Some(logged) if logged != file.rows() => {
                Err(corrupt(&file.location, format!("it has {} rows, but the log says {logged}", file.rows())))
            }
            _ => Ok(Arc::new(file)),
        }
    }

    fn find_roots(table: &Table, have: &Fields, file: &Location) -> Result<Vec<Option<usize>>> {
        let by_id = table.shape.mapping == Mapping::Id;
        if by_id && have.iter().all(|field| !field.metadata().contains_key(parquet::arrow::PARQUET_FIELD_ID_META_KEY)) {
            fail!(Storage, "the file {file} has no field ids, though its table maps columns by id");
        }
        let matching = if by_id { Matching::Id } else { Matching::Name };
        let root = |column: &dredge_common::schema::Column| {
            matching
                .partner(have, 0, &column.physical)
                .filter(|_| column.role != Role::Partition && column.field.kind != Type::Void)
        };
        Ok(table.shape.columns.iter().map(root).collect())
    }

    pub fn rows(&self) -> u64 {
        self.starts[self.starts.len() - 1]
    }

    pub fn group_count(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn group_metadata(&self, group: usize) -> &RowGroupMetaData {
        self.metadata.metadata().row_group(group)
    }

    /// The positions of a row group's rows.
    pub fn positions(&self, group: usize) -> Range<u64> {
        self.starts[group]..self.starts[group + 1]
    }

    /// The rows of a group that its deletion vector hides, counted from the group's start.
    pub fn deleted_in(&self, group: usize) -> Vec<usize> {
        let Range { start, end } = self.positions(group);
        let mut deleted = self.deleted.iter();
        deleted.advance_to(start);
        deleted.take_while(|position| *position < end).map(|position| (position - start) as usize).collect()
    }

    /// The file's leaf columns that make up a column of the table.
    pub(super) fn leaves(&self, column: usize) -> Range<usize> {
        let schema = self.metadata.parquet_schema();
        let Some(root) = self.roots[column] else { return 0..0 };
        let first = (root..schema.num_columns()).find(|&leaf| schema.get_column_root_idx(leaf) == root).unwrap_or(0);
        first
            ..first + (first..schema.num_columns()).take_while(|&leaf| schema.get_column_root_idx(leaf) == root).count()
    }

    /// The stored size of some columns of a row group.
    pub fn stored_bytes(&self, group: usize, columns: &[usize]) -> u64 {
        let leaves = columns.iter().flat_map(|&column| self.leaves(column));
        leaves.map(|leaf| self.group_metadata(group).column(leaf).compressed_size() as u64).sum()
    }

    pub(super) fn read(&self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        if ranges.iter().any(|range| range.end > self.add.size) {
            return Err(corrupt(&self.location, "its footer points beyond its end"));
        }
        let cached_from = self.add.size - self.tail.len() as u64;
        let missing: Vec<_> = ranges.iter().filter(|range| range.start < cached_from).cloned().collect();
        self.table.count_read(missing.iter().map(|range| range.end - range.start).sum());
        let mut fetched =
            if missing.is_empty() { Vec::new() } else { self.location.read_ranges(&missing)? }.into_iter();
        let bytes = |range: &Range<u64>| match range.start.checked_sub(cached_from) {
            Some(start) => self.tail.slice(start as usize..(range.end - cached_from) as usize),
            None => fetched.next().unwrap_or_default(),
        };
        Ok(ranges.iter().map(bytes).collect())
    }

    /// Whether a row group may hold a row that passes the filter, by its footer.
    pub fn may_pass(&self, group: usize, filter: &Filter) -> bool {
        filter.may_pass(&|path| self.bounds(group, path).unwrap_or_default())
    }

    fn bounds(&self, group: usize, path: &ColumnPath) -> Option<Bounds> {
        let (column, kind) = self.table.shape.follow(path)?;
        let metadata = self.group_metadata(group);
        let types = leaf_types(self.metadata.schema().field(self.roots[column]?).data_type());
        let (leaf, stored_as) =
            self.leaves(column).zip(types).find(|(leaf, _)| metadata.column(*leaf).column_path().parts() == path)?;
        let chunk = metadata.column(leaf);
        let wanted = kind.to_arrow(dredge_common::schema::Naming::Physical { mapped: false });
        if *stored_as != wanted || chunk.column_descr().max_rep_level() > 0 || self.legacy_calendar {
            return None;
        }
        let stats = chunk.statistics()?;
        let (min, max) = value::footer_range(stats, kind).unzip();
        Some(Bounds {
            min,
            // A footer's maximum leaves NaN out.
            max: max.filter(|_| !matches!(kind, Type::Float | Type::Double)),
            no_nulls: stats.null_count_opt() == Some(0),
            only_nulls: stats.null_count_opt() == Some(metadata.num_rows() as u64),
        })
    }
}
