//! What a worker is asked to do, and what it reports.

use crate::{Add, Cdc, ColumnPath, Filter};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// How the columns of data files are matched to the columns of the table.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum Mapping {
    #[default]
    None,
    Name,
    Id,
}

/// Everything needed to read a table's data files. It holds an address, never credentials.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub root: String,
    /// In the log's schema format.
    pub schema: String,
    pub partition_columns: Vec<String>,
    pub mapping: Mapping,
    /// The hidden columns that carry row ids and row commit versions through a rewrite.
    pub row_tracking: Option<(String, String)>,
    /// Partition values are stored in the files too.
    pub stores_partitions: bool,
    /// Of landing files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub dialect: Option<Box<crate::Dialect>>,
}

/// Everything needed to write a table's data files.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Output {
    pub layout: Layout,
    /// Part of every file name, so that a file can be traced to its plan.
    pub stem: String,
    pub target_size: u64,
    /// `None` writes snappy, and lets copied chunks keep any compression they have.
    pub codec: Option<String>,
    /// Keeps to the encodings of Parquet 1.0, for old readers.
    pub plain_integers: bool,
    pub stats_columns: Vec<ColumnPath>,
    /// The length of the random folder name that replaces partition folders; 0 for none.
    pub random_prefix: usize,
    pub deletion_vectors: bool,
    pub change_feed: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Task {
    /// Joins files of one partition into one.
    Compact { files: Vec<Arc<Add>>, tag: String },
    /// Spreads the rows of files of one partition over about `outputs` tiles.
    Cluster { files: Vec<Arc<Add>>, by: Vec<ColumnPath>, outputs: usize },
    /// Applies updates and deletes, given by row position.
    Rewrite { files: Vec<TouchedFile>, effects: Vec<Effect> },
    /// Copies files of another table, given by absolute paths.
    Copy { files: Vec<Arc<Add>> },
    /// Writes stored rows as new files.
    Insert { rows: Vec<StoredRows>, change_feed: bool },
    /// Writes one slice of the job's query as new files.
    Query { slice: Slice, change_feed: bool },
}

impl Task {
    /// The files that the task takes out of the table.
    pub fn replaces(&self) -> Vec<&Arc<Add>> {
        match self {
            Self::Compact { files, .. } | Self::Cluster { files, .. } => files.iter().collect(),
            Self::Rewrite { files, .. } => files.iter().map(|touched| &touched.file).collect(),
            Self::Copy { .. } | Self::Insert { .. } | Self::Query { .. } => Vec::new(),
        }
    }

    /// The rows that planning set aside for the task.
    pub fn stored_rows(&self) -> Vec<&StoredRows> {
        match self {
            Self::Rewrite { files, .. } => files.iter().flat_map(|touched| &touched.changes).collect(),
            Self::Insert { rows, .. } => rows.iter().collect(),
            Self::Compact { .. } | Self::Cluster { .. } | Self::Copy { .. } | Self::Query { .. } => Vec::new(),
        }
    }
}

/// Part `index` of `count` of a query's input files.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    pub index: usize,
    pub count: usize,
}

impl Slice {
    pub const WHOLE: Self = Self { index: 0, count: 1 };
}

/// An Arrow IPC stream within a file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredRows {
    pub address: String,
    pub bytes: std::ops::Range<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TouchedFile {
    pub file: Arc<Add>,
    /// Rows of: position, index into the task's effects, then the new value of each column that any
    /// effect sets, in table order.
    pub changes: Vec<StoredRows>,
}

/// What one clause does to a row that is in the table.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Effect {
    Delete,
    /// Sets the columns at these positions in the table.
    Update(Vec<usize>),
}

impl Effect {
    pub fn sets(&self, column: usize) -> bool {
        matches!(self, Self::Update(columns) if columns.contains(&column))
    }

    /// The columns that any of the effects sets, in table order.
    pub fn columns(effects: &[Self]) -> Vec<usize> {
        let updates = effects.iter().flat_map(|effect| match effect {
            Self::Update(columns) => columns.as_slice(),
            Self::Delete => &[],
        });
        updates.copied().collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// New data files.
    pub added: Vec<Add>,
    /// Files that stay in the table under a new deletion vector.
    pub masked: Vec<Add>,
    pub change_files: Vec<Cdc>,
    /// Every file that the task wrote, relative to the table and not encoded.
    pub written: Vec<String>,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub bytes_copied: u64,
}

impl Outcome {
    pub fn absorb(&mut self, other: Self) {
        self.added.extend(other.added);
        self.masked.extend(other.masked);
        self.change_files.extend(other.change_files);
        self.written.extend(other.written);
        self.bytes_read += other.bytes_read;
        self.bytes_written += other.bytes_written;
        self.bytes_copied += other.bytes_copied;
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Format {
    Parquet,
    Csv { header: bool, skips_empty_rows: bool },
    Json,
}

/// One column of a scan's result.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum ScanColumn {
    /// The column at this position in the table.
    Table(usize),
    /// The number that the scan gives the row's file.
    File,
    /// The row's position in its file.
    Position,
}

/// A read of some columns of some files.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Scan {
    pub layout: Layout,
    pub format: Format,
    pub columns: Vec<ScanColumn>,
    pub filter: Filter,
    /// The files belong to an old version, so a missing one was vacuumed.
    pub historic: bool,
    pub coverage: Coverage,
}

/// The files that a read has to open, and those that it can skip, with their whole sizes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Coverage {
    pub files: u64,
    pub bytes: u64,
    pub files_skipped: u64,
    pub bytes_skipped: u64,
}

impl std::ops::Add for Coverage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            files: self.files + other.files,
            bytes: self.bytes + other.bytes,
            files_skipped: self.files_skipped + other.files_skipped,
            bytes_skipped: self.bytes_skipped + other.bytes_skipped,
        }
    }
}

/// The row groups of a file that start within a range of its bytes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Split {
    pub number: u32,
    pub file: Arc<Add>,
    pub bytes: std::ops::Range<u64>,
}
