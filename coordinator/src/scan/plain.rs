//! A file, or a folder of files, that is not a Delta table. Folders named `column=value` are partitions.

use super::Provider;
use crate::job::identity;
use crate::sql::Planner;
use dredge_common::schema::{Field, Schema, Shape, Type, find};
use dredge_common::storage::{Entry, Location, decode_path, encode_path};
use dredge_common::{Error, Kind, Result, fail, partition};
use dredge_proto::{Add, Format, Layout, NullableMap};
use dredge_worker::read::infer;
use dredge_worker::side_by_side;
use std::collections::BTreeSet;
use std::sync::Arc;

pub struct PlainFiles {
    folder: Location,
    entries: Vec<Entry>,
    format: Format,
}

/// As in Spark: markers, checksums and temporary folders.
fn is_hidden(path: &str) -> bool {
    path.split('/').any(|name| name.starts_with('.') || (name.starts_with('_') && !name.contains('=')))
}

/// Whether a path fits a pattern, in which `*` stands for any part of one name.
fn fits(path: &str, pattern: &str) -> bool {
    match pattern.split_once('*') {
        None => path == pattern || path.strip_prefix(pattern).is_some_and(|rest| rest.starts_with('/')),
        Some((before, after)) => path.strip_prefix(before).is_some_and(|rest| {
            (0..=rest.find('/').unwrap_or(rest.len()))
                .any(|skipped| rest.get(skipped..).is_some_and(|rest| fits(rest, after)))
        }),
    }
}

/// Of the folders named `column=value` in a path.
pub fn partition_values(path: &str) -> Vec<(String, Option<String>)> {
    let folders = path.rsplit_once('/').map_or("", |(folders, _)| folders).split('/');
    let value = |text: &str| (text != partition::NULL_FOLDER).then(|| decode_path(text));
    folders.filter_map(|folder| folder.split_once('=')).map(|(name, text)| (decode_path(name), value(text))).collect()
}

/// A column of nothing but nulls is given the one type that can be stored.
fn without_voids(kind: &mut Type) {
    match kind {
        Type::Void => *kind = Type::String,
        Type::Struct(fields) => fields.iter_mut().for_each(|field| without_voids(&mut field.kind)),
        Type::Array { element, .. } => without_voids(element),
        _ => {}
    }
}

/// Makes text be read straight as a table's type, so that no guess comes between. Names keep the
/// file's spelling, and a field that the table lacks stays, to be refused.
fn adopt(inferred: &mut Type, declared: &Type) {
    match (&mut *inferred, declared) {
        (Type::Struct(own), Type::Struct(fields)) => fields.iter().for_each(|field| match find(own, &field.name) {
            Some(position) => adopt(&mut own[position].kind, &field.kind),
            None => own.push(field.clone()),
        }),
        (Type::Array { element: own, .. }, Type::Array { element, .. }) => adopt(own, element),
        (Type::Void, _) | (Type::Struct(_), Type::Map { .. }) => *inferred = declared.clone(),
        (own, _) if !own.is_nested() && !declared.is_nested() => *inferred = declared.clone(),
        _ => {}
    }
}

impl PlainFiles {
    /// The folder at or above a file, a folder or a pattern, and the files that this stands for. Those of a Delta
    /// table include removed rows, so they may have to be left out.
    pub fn list(location: &Location, avoids_tables: bool) -> Result<(Location, Vec<Entry>)> {
        if let Some(entry) = location.stat()? {
            let (folder, name) = location.split();
            return Ok((folder, vec![Entry { name: name.into(), ..entry }]));
        }
        let (mut folder, mut pattern) = (location.clone(), String::new());
        while folder.to_string().contains('*') {
            let (parent, name) = folder.split();
            (pattern, folder) = (format!("{name}/{pattern}"), parent);
        }
        let mut entries = folder.list("")?;
        let logs = entries.iter().filter(|_| avoids_tables).filter_map(|entry| entry.name.split_once("_delta_log/"));
        let tables: BTreeSet<String> = logs.map(|(table, _)| table.into()).collect();
        if tables.contains("") {
            fail!(Request, "{folder} is a Delta table, and its files include removed rows; read it as delta.`…`");
        }
        entries.retain(|entry| {
            !is_hidden(&entry.name)
                && (pattern.is_empty() || fits(&entry.name, pattern.trim_end_matches('/')))
                && !tables.iter().any(|table| table.ends_with('/') && entry.name.starts_with(table))
        });
        Ok((folder, entries))
    }

    pub fn find(location: &Location, format: Format) -> Result<Self> {
        let (folder, entries) = Self::list(location, format == Format::Parquet && !location.to_string().contains('*'))?;
        if entries.is_empty() {
            fail!(Request, "there is no file at {location}");
        }
        Ok(Self { folder, entries, format })
    }

    /// Changes whenever a file does.
    pub fn digest(&self) -> String {
        identity::digest(
            &self
                .entries
                .iter()
                .map(|entry| format!("{} {} {}\n", entry.name, entry.size, entry.modified))
                .collect::<String>(),
        )
    }

    pub fn first_name(&self) -> &str {
        &self.entries[0].name
    }

    /// The columns of all the files, by name.
    fn file_columns(&self, planner: &Planner) -> Result<Vec<Field>> {
        let stores = &planner.session.resources.stores;
        let threads = if self.folder.is_remote() { 16 } else { planner.session.resources.threads };
        let schemas = side_by_side(&self.entries, threads, |entry| {
            infer::schema(&stores.logged(&self.folder, &encode_path(&entry.name))?, entry.size, self.format)
        })?;
        let mut fields: Vec<Field> = Vec::new();
        for (entry, schema) in self.entries.iter().zip(schemas) {
            let file = self.folder.join(&entry.name);
            for (position, field) in schema.0.iter().enumerate() {
                if find(&schema.0, &field.name) != Some(position) {
                    fail!(Request, "the file {file} has two columns named `{}`, if letter case is ignored", field.name);
                }
                let Some(known) = find(&fields, &field.name).map(|known| &mut fields[known]) else {
                    fields.push(field.clone());
                    continue;
                };
                let as_text = (self.format != Format::Parquet && !known.kind.is_nested() && !field.kind.is_nested())
                    .then_some(Type::String);
                let clash = || {
                    Error::new(
                        Kind::Request,
                        format!(
                            "column `{}` is {} in {file}, but {} in the files before it",
                            field.name, field.kind, known.kind
                        ),
                    )
                };
                known.kind = infer::wider(&known.kind, &field.kind).or(as_text).ok_or_else(clash)?;
            }
        }
        if fields.is_empty() {
            fail!(Data, "the file {} is empty, so its columns are unknown", self.folder.join(self.first_name()));
        }
        if self.format != Format::Parquet {
            for field in &mut fields {
                let declared = &planner.session.text_types.0;
                find(declared, &field.name)
                    .into_iter()
                    .for_each(|position| adopt(&mut field.kind, &declared[position].kind));
                without_voids(&mut field.kind);
            }
        }
        Ok(fields)
    }

    pub fn provider(&self, planner: &Planner) -> Result<Provider> {
        let mut fields = self.file_columns(planner)?;
        let stored = fields.len();
        let mut files = Vec::new();
        for entry in &self.entries {
            let mut values = NullableMap::new();
            for (name, text) in partition_values(&entry.name) {
                let kind = infer::of_text(text.as_deref().unwrap_or_default());
                match find(&fields, &name) {
                    None => fields.push(Field::new(&name, kind)),
                    Some(known) if known >= stored => {
                        fields[known].kind = infer::wider(&fields[known].kind, &kind).unwrap_or(Type::String)
                    }
                    Some(_) => {}
                }
                values.insert(name, text);
            }
            files.push(Arc::new(Add {
                path: encode_path(&entry.name),
                size: entry.size,
                partition_values: values,
                ..Add::default()
            }));
        }
        fields[stored..].iter_mut().for_each(|field| without_voids(&mut field.kind));
        let partition_columns = fields[stored..].iter().map(|field| field.name.clone()).collect();
        let layout = Layout {
            root: self.folder.to_string(),
            schema: Schema(fields).to_json(),
            partition_columns,
            ..Layout::default()
        };
        let shape = Shape::new(&layout)?;
        Ok(Provider::new(planner, layout, shape, self.format, files))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_star_stays_within_one_name() {
        assert!(super::fits("a-1.csv", "a-*.csv") && super::fits("d1/x.csv", "d*"));
        assert!(!super::fits("a-1/b.csv", "a-*.csv") && !super::fits("a-1.csv.bak", "a-*.csv"));
    }
}
