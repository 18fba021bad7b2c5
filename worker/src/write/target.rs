//! Where one task writes, and what it has written so far.

use crate::Resources;
use crate::read::Table;
use arrow::array::{RecordBatch, StringViewArray};
use dredge_common::schema::{Field, Schema, Type};
use dredge_common::stats::FILE_MARK;
use dredge_common::{Result, partition, settings};
use dredge_proto::{Cdc, ColumnPath, Layout, NullableMap, Outcome, Output};
use parquet::arrow::ArrowSchemaConverter;
use parquet::basic::Compression;
use parquet::schema::types::{ColumnDescPtr, SchemaDescriptor};
use rand::distr::{Alphanumeric, SampleString};
use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Dropping it unfinished deletes its files: nobody has been told of them, so they can never be
/// committed.
pub struct Target {
    pub table: Arc<Table>,
    pub output: Output,
    pub(super) parquet: SchemaDescriptor,
    pub(super) compression: Compression,
    pub(super) stats_columns: HashSet<ColumnPath>,
    /// For each column of the table, its leaves in a new file.
    leaves: Vec<Vec<ColumnDescPtr>>,
    folder: &'static str,
    outcome: Mutex<Outcome>,
}

#[derive(Clone, Copy)]
pub enum ChangeKind {
    Insert,
    Delete,
    Preimage,
    Postimage,
}

impl Target {
    pub fn new(resources: &Arc<Resources>, output: &Output) -> Result<Self> {
        let table = Table::new(resources, &output.layout)?;
        let shape = &table.shape;
        let parquet = ArrowSchemaConverter::new().convert(&shape.physical_schema(&shape.stored))?;
        let mut leaves = vec![Vec::new(); shape.columns.len()];
        for (index, leaf) in parquet.columns().iter().enumerate() {
            leaves[shape.stored[parquet.get_column_root_idx(index)]].push(leaf.clone());
        }
        Ok(Self {
            compression: settings::compression(output.codec.as_deref().unwrap_or("snappy"))?,
            stats_columns: output.stats_columns.iter().cloned().collect(),
            output: output.clone(),
            folder: "",
            outcome: Mutex::default(),
            table,
            parquet,
            leaves,
        })
    }

    pub(super) fn leaves(&self, column: usize) -> &[ColumnDescPtr] {
        &self.leaves[column]
    }

    pub fn outcome(&self) -> MutexGuard<'_, Outcome> {
        self.outcome.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A path for a new file, noted so that a failure removes it.
    pub(super) fn new_path(&self, values: &NullableMap) -> String {
        self.marked_path(values, FILE_MARK)
    }

    pub(super) fn marked_path(&self, values: &NullableMap, mark: &str) -> String {
        let partition = match self.output.random_prefix {
            0 => partition::folder(values, &self.table.shape),
            length => Alphanumeric.sample_string(&mut rand::rng(), length) + "/",
        };
        let path =
            format!("{}{partition}{mark}{}-{}.parquet", self.folder, self.output.stem, uuid::Uuid::new_v4().simple());
        self.outcome().written.push(path.clone());
        path
    }

    pub fn finish(self) -> Outcome {
        Outcome { bytes_read: self.table.take_bytes_read(), ..std::mem::take(&mut *self.outcome()) }
    }

    /// The target for this table's change data: its visible columns, then `_change_type`.
    pub fn change_feed(&self) -> Result<Self> {
        let fields = self.table.shape.schema.0.iter().cloned().chain([Field::new("_change_type", Type::String)]);
        let layout =
            Layout { schema: Schema(fields.collect()).to_json(), row_tracking: None, ..self.output.layout.clone() };
        let mut feed =
            Self::new(&self.table.resources, &Output { layout, stats_columns: Vec::new(), ..self.output.clone() })?;
        feed.folder = "_change_data/";
        Ok(feed)
    }

    /// Rows of the table, as rows of this change feed.
    pub fn changes(&self, rows: &RecordBatch, kind: ChangeKind) -> Result<RecordBatch> {
        let name = match kind {
            ChangeKind::Insert => "insert",
            ChangeKind::Delete => "delete",
            ChangeKind::Preimage => "update_preimage",
            ChangeKind::Postimage => "update_postimage",
        };
        let shape = &self.table.shape;
        let mut columns = rows.columns()[..shape.columns.len() - 1].to_vec();
        columns.push(Arc::new(StringViewArray::from_iter_values(std::iter::repeat_n(name, rows.num_rows()))));
        Ok(RecordBatch::try_new(shape.physical_schema(&shape.every_column()), columns)?)
    }

    /// Takes over the files of a finished change feed.
    pub fn adopt_changes(&self, feed: Option<Self>) {
        let Some(mut outcome) = feed.map(Self::finish) else { return };
        let change_file = |add: dredge_proto::Add| Cdc {
            path: add.path,
            partition_values: add.partition_values,
            size: add.size,
            data_change: false,
        };
        outcome.change_files = outcome.added.drain(..).map(change_file).collect();
        self.outcome().absorb(outcome);
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        let written = std::mem::take(&mut self.outcome().written);
        if !written.is_empty() {
            // What stays behind is in no commit, and VACUUM removes it.
            let _ = self.table.root.delete(&written);
        }
    }
}
