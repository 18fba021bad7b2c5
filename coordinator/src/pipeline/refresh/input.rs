//! A table that a query reads, held at one version.

use super::progress::Mark;
use crate::job::identity::digest;
use crate::log::Snapshot;
use crate::scan::Provider;
use crate::sql::Planner;
use dredge_common::Result;
use dredge_common::schema::{Field, Schema, Shape};
use dredge_common::storage::Location;
use dredge_proto::{Add, Format, Layout, Mapping};
use std::collections::HashSet;
use std::sync::Arc;

/// What a dry run expects to have happened to an input by the time that it is read.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Forecast {
    #[default]
    Nothing,
    Appends,
    Changes,
    Rebuild,
}

#[derive(Clone)]
pub struct Input {
    pub name: String,
    pub root: Location,
    pub shape: Shape,
    layout: Layout,
    /// `None` for a table that is yet to be written.
    pub snapshot: Option<Arc<Snapshot>>,
    /// The query reads nothing of it but its current rows.
    pub is_direct: bool,
    pub forecast: Forecast,
}

impl Input {
    pub fn of(name: &str, snapshot: Arc<Snapshot>, is_direct: bool) -> Self {
        Self {
            name: name.to_lowercase(),
            root: snapshot.log.root.clone(),
            shape: snapshot.definition.shape.clone(),
            layout: snapshot.definition.layout.clone(),
            snapshot: Some(snapshot),
            is_direct,
            forecast: Forecast::Nothing,
        }
    }

    /// A table that will have these columns, for planning against.
    pub fn foreseen(name: &str, root: &Location, columns: &Schema) -> Result<Self> {
        let layout = Layout { root: root.to_string(), schema: columns.to_json(), ..Layout::default() };
        Ok(Self {
            name: name.to_lowercase(),
            root: root.clone(),
            shape: Shape::new(&layout)?,
            layout,
            snapshot: None,
            is_direct: true,
            forecast: Forecast::Rebuild,
        })
    }

    pub fn files(&self) -> &[Arc<Add>] {
        self.snapshot.as_ref().map_or(&[], |snapshot| &snapshot.files)
    }

    /// Some files that are, or were, the table's.
    pub fn provider(&self, planner: &Planner, files: &[Arc<Add>]) -> Provider {
        Provider::new(planner, self.layout.clone(), self.shape.clone(), Format::Parquet, files.to_vec())
    }

    /// The positions of the columns that have one of these lower-case names.
    pub fn used(&self, names: &HashSet<String>) -> Vec<usize> {
        let fields = &self.shape.schema.0;
        (0..fields.len()).filter(|position| names.contains(&fields[*position].name.to_lowercase())).collect()
    }

    pub fn mark(&self, names: &HashSet<String>) -> Mark {
        // A column that is dropped and added again has its old name, but another physical one.
        let stored = |position: usize| {
            let field = &self.shape.schema.0[position];
            let physical = field.physical_name(self.shape.mapping != Mapping::None);
            Field::new(format!("{} {physical}", field.name), field.kind.clone())
        };
        Mark {
            id: self.snapshot.as_ref().map(|table| table.definition.metadata.id.clone()).unwrap_or_default(),
            version: self.snapshot.as_ref().map_or(0, |table| table.version),
            columns: digest(&Schema(self.used(names).into_iter().map(stored).collect()).to_json()),
        }
    }
}
