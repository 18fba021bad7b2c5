//! A table's columns, each with its logical and its physical form.

use super::{Field, Naming, Schema, Type, find};
use crate::settings::suggestion;
use crate::{Result, fail};
use arrow::datatypes::{FieldRef, SchemaRef};
use dredge_proto::{ColumnPath, Layout, Mapping};
use std::sync::Arc;

/// Where a column's values come from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    Data,
    /// The log.
    Partition,
    /// Hidden: the file's value, else the file's base row id plus the row's position.
    RowId,
    /// Hidden: the file's value, else the version that added the file.
    RowCommitVersion,
}

#[derive(Debug, Clone)]
pub struct Column {
    pub field: Field,
    pub physical: FieldRef,
    pub role: Role,
}

#[derive(Debug, Clone)]
pub struct Shape {
    /// The columns of the schema, in its order, then the hidden ones.
    pub columns: Vec<Column>,
    pub schema: Schema,
    pub mapping: Mapping,
    /// Positions of the partition columns, in the order of their folders.
    pub partitioning: Vec<usize>,
    /// Positions of the columns that a data file holds, in the file's order.
    pub stored: Vec<usize>,
}

impl Shape {
    pub fn new(layout: &Layout) -> Result<Self> {
        let schema = Schema::parse(&layout.schema)?;
        let position = |name: &String| match find(&schema.0, name) {
            Some(position) => Ok(position),
            None => fail!(Storage, "the partition column `{name}` is not in the table's schema"),
        };
        let partitioning = layout.partition_columns.iter().map(position).collect::<Result<Vec<_>>>()?;
        let naming = Naming::Physical { mapped: layout.mapping != Mapping::None };
        let column = |field: Field, role| Column { physical: Arc::new(field.to_arrow(naming)), field, role };
        let role = |position| if partitioning.contains(&position) { Role::Partition } else { Role::Data };
        let mut columns: Vec<Column> =
            schema.0.iter().enumerate().map(|(i, field)| column(field.clone(), role(i))).collect();
        if let Some((id, version)) = &layout.row_tracking {
            columns.push(column(Field::new(id, Type::Long), Role::RowId));
            columns.push(column(Field::new(version, Type::Long), Role::RowCommitVersion));
        }
        let is_stored = |i: &usize| columns[*i].role != Role::Partition && columns[*i].field.kind != Type::Void;
        let mut stored: Vec<usize> = (0..columns.len()).filter(is_stored).collect();
        if layout.stores_partitions {
            stored.extend(&partitioning);
        }
        Ok(Self { columns, schema, mapping: layout.mapping, partitioning, stored })
    }

    pub fn is_mapped(&self) -> bool {
        self.mapping != Mapping::None
    }

    pub fn physical_schema(&self, columns: &[usize]) -> SchemaRef {
        let fields: Vec<FieldRef> = columns.iter().map(|&column| self.columns[column].physical.clone()).collect();
        Arc::new(arrow::datatypes::Schema::new(fields))
    }

    pub fn every_column(&self) -> Vec<usize> {
        (0..self.columns.len()).collect()
    }

    /// Follows logical names, in any letter case, to a column or a field within one.
    pub fn resolve(&self, names: &[impl AsRef<str>]) -> Result<(ColumnPath, &Field)> {
        let mut path = Vec::new();
        let mut found: Option<&Field> = None;
        for name in names.iter().map(AsRef::as_ref) {
            let fields = match found.map(|field| &field.kind) {
                None => &self.schema.0,
                Some(Type::Struct(fields)) => fields,
                Some(other) => fail!(Request, "`{name}` cannot be a field of a value of type {other}"),
            };
            let Some(position) = find(fields, name) else {
                let names: Vec<&str> = fields.iter().map(|field| field.name.as_str()).collect();
                fail!(
                    Request,
                    "there is no column `{name}`.{} The columns are {}.",
                    suggestion(name, names.clone()),
                    names.join(", ")
                );
            };
            path.push(fields[position].physical_name(self.is_mapped()).to_string());
            found = Some(&fields[position]);
        }
        match found {
            Some(field) => Ok((path, field)),
            None => fail!(Request, "a column name is empty"),
        }
    }

    /// The position of a physical path's column, and the type at the path's end.
    pub fn follow(&self, path: &ColumnPath) -> Option<(usize, &Type)> {
        let (top, below) = path.split_first()?;
        let position = self.columns.iter().position(|column| column.physical.name() == top)?;
        let kind = below.iter().try_fold(&self.columns[position].field.kind, |kind, name| match kind {
            Type::Struct(fields) => {
                fields.iter().find(|field| field.physical_name(self.is_mapped()) == name).map(|field| &field.kind)
            }
            _ => None,
        })?;
        Some((position, kind))
    }

    /// A physical path, as users know it.
    pub fn logical_name(&self, path: &ColumnPath) -> String {
        self.logical_path(path).join(".")
    }

    pub fn logical_path(&self, path: &ColumnPath) -> Vec<String> {
        let mut fields = self.schema.0.as_slice();
        let logical = |name: &String| {
            let field = fields.iter().find(|field| field.physical_name(self.is_mapped()) == name);
            fields = if let Some(Type::Struct(inner)) = field.map(|field| &field.kind) { inner } else { &[] };
            field.map_or(name, |field| &field.name).clone()
        };
        path.iter().map(logical).collect()
    }

    /// The physical paths of all data that is not a struct, in schema order: the columns that
    /// statistics count.
    pub fn leaves(&self) -> Vec<ColumnPath> {
        fn collect(field: &Field, mapped: bool, mut path: ColumnPath, found: &mut Vec<ColumnPath>) {
            path.push(field.physical_name(mapped).into());
            match &field.kind {
                Type::Struct(fields) => fields.iter().for_each(|field| collect(field, mapped, path.clone(), found)),
                _ => found.push(path),
            }
        }
        let mut found = Vec::new();
        for column in self.columns.iter().filter(|column| column.role == Role::Data) {
            collect(&column.field, self.is_mapped(), Vec::new(), &mut found);
        }
        found
    }
}
