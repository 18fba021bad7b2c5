//! The columns of a load: the table's, the declared ones, and those found in the files.

use super::Landing;
use crate::Session;
use crate::job::identity::digest;
use crate::scan::partition_values;
use dredge_common::schema::{Field, Schema, Type, find};
use dredge_common::storage::{Entry, Location, encode_path};
use dredge_common::{Error, Kind, Result, fail};
use dredge_proto::Format;
use dredge_worker::read::{infer, text};
use dredge_worker::side_by_side;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

pub struct Columns {
    /// Those that are read from the files.
    pub read: Vec<Field>,
    /// All that the table will have.
    pub table: Schema,
    /// About the new columns that are text, and perhaps should not be.
    pub doubts: Vec<String>,
}

/// The schemas of the files that were looked at last, since a pipeline asks before it loads, and inference
/// reads every record.
#[derive(Clone, Default)]
pub struct Inferred(Arc<Mutex<HashMap<String, Schema>>>);

impl Inferred {
    fn replace(&self, schemas: HashMap<String, Schema>) -> HashMap<String, Schema> {
        std::mem::replace(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner), schemas)
    }
}

/// It is no part of a request.
impl std::fmt::Debug for Inferred {
    fn fmt(&self, _: &mut std::fmt::Formatter) -> std::fmt::Result {
        Ok(())
    }
}

/// Makes `fields` hold the values of `more` too. Text whose types clash is kept as text.
fn unite(fields: &mut Vec<Field>, more: &[Field], is_text: bool) {
    fn widen(kind: &mut Type, other: &Type, is_text: bool) {
        match (kind, other) {
            (Type::Struct(fields), Type::Struct(more)) => unite(fields, more, is_text),
            (Type::Array { element, .. }, Type::Array { element: other, .. }) => widen(element, other, is_text),
            (kind, _) => *kind = infer::wider(kind, other).unwrap_or(if is_text { Type::String } else { kind.clone() }),
        }
    }
    for field in more {
        match find(fields, &field.name) {
            Some(known) => widen(&mut fields[known].kind, &field.kind, is_text),
            None => fields.push(field.clone()),
        }
    }
}

/// What has shown no value yet is text, unless it `waits` to be added once its type is known.
fn settled(kind: &Type, waits: bool) -> Option<Type> {
    match kind {
        Type::Void => (!waits).then_some(Type::String),
        Type::Array { element, .. } => {
            Some(Type::Array { element: settled(element, waits).unwrap_or(Type::String).into(), nullable: true })
        }
        Type::Struct(fields) => {
            let mut kept = Vec::new();
            grow(&mut kept, fields, waits);
            Some(if kept.is_empty() { Type::String } else { Type::Struct(kept) })
        }
        _ => Some(kind.clone()),
    }
}

/// Adds the fields that are new, at any depth, and changes no type.
fn grow(fields: &mut Vec<Field>, found: &[Field], waits: bool) {
    fn grow_within(kind: &mut Type, found: &Type, waits: bool) {
        match (kind, found) {
            (Type::Struct(fields), Type::Struct(found)) => grow(fields, found, waits),
            (Type::Array { element, .. }, Type::Array { element: found, .. }) => grow_within(element, found, waits),
            _ => {}
        }
    }
    for field in found {
        match find(fields, &field.name) {
            Some(known) => grow_within(&mut fields[known].kind, &field.kind, waits),
            None => fields.extend(settled(&field.kind, waits).map(|kind| Field::new(&field.name, kind))),
        }
    }
}

/// Why the values of a Parquet file would not arrive unchanged. One that overflows is refused as it is read.
fn misfit(have: &Type, wanted: &Type, path: &str, ignores_extra: bool) -> Option<String> {
    let scale = |kind: &Type| match kind {
        Type::Byte | Type::Short | Type::Integer | Type::Long => Some(0),
        Type::Decimal(_, scale) => Some(*scale),
        _ => None,
    };
    match (have, wanted) {
        (Type::Struct(have), Type::Struct(wanted)) => have.iter().enumerate().find_map(|(position, field)| {
            let path = if path.is_empty() { field.name.clone() } else { format!("{path}.{}", field.name) };
            match find(wanted, &field.name) {
                _ if find(have, &field.name) != Some(position) => Some(format!("it has two columns named `{path}`")),
                Some(known) => misfit(&field.kind, &wanted[known].kind, &path, ignores_extra),
                None => (!ignores_extra && field.kind != Type::Void).then(|| text::extra_column(&path)),
            }
        }),
        (Type::Array { element: have, .. }, Type::Array { element: wanted, .. }) => {
            misfit(have, wanted, path, ignores_extra)
        }
        (Type::Map { key, value, .. }, Type::Map { key: wanted_key, value: wanted_value, .. }) => {
            misfit(key, wanted_key, path, ignores_extra).or_else(|| misfit(value, wanted_value, path, ignores_extra))
        }
        (Type::Timestamp | Type::TimestampNtz, Type::Timestamp | Type::TimestampNtz)
        | (Type::String | Type::Binary, Type::String | Type::Binary)
        | (Type::Struct(_), Type::Variant) => None,
        _ if scale(have).is_some() && (*wanted == Type::String || scale(have) <= scale(wanted)) => None,
        _ if infer::wider(have, wanted).as_ref() == Some(wanted) => None,
        _ => Some(format!("its column `{path}` is {have}, and the table's is {wanted}")),
    }
}

impl Landing {
    /// The table's columns and the declared ones, without the one for the file's name.
    fn known(&self, table: Option<&Schema>) -> Result<Vec<Field>> {
        let mut known = table.map(|table| table.0.clone()).unwrap_or_default();
        let declared = self.schema.iter().flat_map(|schema| &schema.0);
        for field in declared {
            match table.and_then(|table| find(&table.0, &field.name)).map(|position| &known[position].kind) {
                // The table may have gained fields within a column.
                Some(kind) if kind.is_nested() && field.kind.is_nested() => {
                    grow(&mut known, std::slice::from_ref(field), false)
                }
                Some(kind) if *kind != field.kind => fail!(
                    Request,
                    "the column `{}` is declared as {}, but the table has it as {kind}; a full refresh changes its type",
                    field.name,
                    field.kind
                ),
                Some(_) => {}
                None => known.push(field.clone()),
            }
        }
        known.retain(|field| {
            self.file_column.as_ref().is_none_or(|name| name.to_lowercase() != field.name.to_lowercase())
        });
        Ok(known)
    }

    fn schemas(&self, session: &Session, folder: &Location, files: &[Entry], known: &[Field]) -> Result<Vec<Schema>> {
        let resources = &session.resources;
        resources.control.begin("reading the columns", files.iter().map(|entry| entry.size).sum());
        let (earlier, columns) = (self.inferred.replace(HashMap::new()), digest(&Schema(known.to_vec()).to_json()));
        let key = |entry: &Entry| format!("{columns} {folder}/{} {} {}", entry.name, entry.size, entry.modified);
        let schemas = side_by_side(files, if folder.is_remote() { 16 } else { resources.threads }, |entry| {
            resources.control.check()?;
            let file = resources.stores.logged(folder, &encode_path(&entry.name))?;
            let read = || infer::schema_in(&file, entry.size, self.format, &self.dialect, known);
            let schema = earlier.get(&key(entry)).cloned().map_or_else(read, Ok);
            resources.control.advance(entry.size);
            // Trying again would not help, as it might with a file of a table.
            schema.map_err(
                |error| if error.message.contains("is not Parquet") { Error::new(Kind::Data, error) } else { error },
            )
        })?;
        self.inferred.replace(files.iter().map(key).zip(schemas.iter().cloned()).collect());
        Ok(schemas)
    }

    /// `None` if there is no table, and the files have no value that would give it a column.
    pub(super) fn columns(
        &self,
        session: &Session,
        table: Option<&Schema>,
        folder: &Location,
        files: &[Entry],
    ) -> Result<Option<Columns>> {
        let (mut read, is_text) = (self.known(table)?, self.format != Format::Parquet);
        let grows = self.evolves || read.is_empty();
        // A default, a formula or an identity has a say only if the files leave its column out.
        let fills = |field: &Field| {
            let keys = [crate::write::GENERATED, crate::write::DEFAULT, "delta.identity.start"];
            keys.iter().any(|key| field.metadata.contains_key(*key))
        };
        let looks = grows || !is_text || read.iter().any(fills);
        let schemas = if looks { self.schemas(session, folder, files, &read)? } else { Vec::new() };
        let (mut found, mut in_folders) = (Vec::new(), Vec::new());
        schemas.iter().for_each(|schema| unite(&mut found, &schema.0, is_text));
        if read.is_empty() && found.iter().all(|field| field.kind == Type::Void) {
            return Ok(None);
        }
        for (name, text) in files.iter().flat_map(|entry| partition_values(&entry.name)) {
            unite(&mut in_folders, &[Field::new(name, infer::of_text(text.as_deref().unwrap_or_default()))], true);
        }
        grow(&mut found, &in_folders, false);
        let is_taken = |field: &&Field| {
            field.name.starts_with("__dredge")
                || self.file_column.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(&field.name))
        };
        if let Some(field) = found.iter().find(is_taken) {
            fail!(Request, "the files in {folder} have a column `{}`, and that name is taken", field.name);
        }
        let doubt = |field: &Field| {
            let noted = |schema: &Schema| Some(schema.0[find(&schema.0, &field.name)?].note(infer::DOUBT)?.to_string());
            let (entry, place) =
                files.iter().zip(&schemas).find_map(|(entry, schema)| Some((entry, noted(schema)?)))?;
            Some(format!(
                "the new column `{}` is a STRING because of {place} of {}. If it holds numbers or dates, declare a \
                 `schema`, or set `null_value` or `decimal_comma`",
                field.name,
                folder.join(&entry.name)
            ))
        };
        let doubts =
            found.iter().filter(|field| grows && find(&read, &field.name).is_none()).filter_map(doubt).collect();
        if grows {
            grow(&mut read, &found, self.evolves);
        }
        let mut all = table.map(|table| table.0.clone()).unwrap_or_default();
        for field in &read {
            match find(&all, &field.name) {
                Some(position) => all[position] = field.clone(),
                None => all.push(field.clone()),
            }
        }
        grow(
            &mut all,
            Vec::from_iter(self.file_column.iter().map(|name| Field::new(name, Type::String))).as_slice(),
            false,
        );
        read.retain(|field| !fills(field) || find(&found, &field.name).is_some());
        if let Some(field) = read.iter().find(|field| is_text && field.kind.contains(&|kind| *kind == Type::Variant)) {
            fail!(Unsupported, "dredge cannot read text into the VARIANT column `{}`; make it a STRING", field.name);
        }
        let wanted = Type::Struct(read.clone());
        for (entry, schema) in files.iter().zip(schemas).filter(|_| !is_text) {
            if let Some(cause) = misfit(&Type::Struct(schema.0), &wanted, "", self.dialect.ignores_extra_columns) {
                fail!(Data, "the file {} cannot be loaded: {cause}", folder.join(&entry.name));
            }
        }
        Ok(Some(Columns { read, table: Schema(all), doubts }))
    }
}
