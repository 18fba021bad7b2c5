//! How a schema grows: merging another into it, widening types, and numbering new fields.

use super::types::{COLUMN_ID, NESTED_IDS};
use super::{Field, Schema, Type, find};
use crate::{Result, fail};
use serde_json::{Map, Value, json};

const TYPE_CHANGES: &str = "delta.typeChanges";
/// Parquet readers stumble over these in a name, unless columns are mapped.
const NEEDS_MAPPING: &str = " ,;{}()\n\t=";

/// Whether a column of the first type is to become one of the second.
type Widens<'a> = &'a dyn Fn(&Type, &Type) -> bool;

impl Type {
    /// Whether the protocol lets a column change from this type to `wider` without a rewrite.
    pub fn widens_to(&self, wider: &Self, iceberg_only: bool) -> bool {
        use Type::*;
        let holds = |digits: u8, scale: u8| matches!(wider, Decimal(p, s) if p - s >= digits && *s >= scale);
        match (self, wider) {
            (Byte, Short | Integer | Long) | (Short, Integer | Long) | (Integer, Long) | (Float, Double) => true,
            (Decimal(precision, scale), Decimal(_, new_scale)) => {
                self != wider && holds(precision - scale, *scale) && (!iceberg_only || scale == new_scale)
            }
            _ if iceberg_only => false,
            (Byte | Short | Integer, Double) | (Date, TimestampNtz) => true,
            (Byte | Short | Integer, _) => holds(10, 0),
            (Long, _) => holds(20, 0),
            _ => false,
        }
    }

    /// An array's element, or a map's key and value, by their names in a field path.
    pub fn parts(&self) -> Vec<(&'static str, &Type)> {
        match self {
            Self::Array { element, .. } => vec![("element", element)],
            Self::Map { key, value, .. } => vec![("key", key), ("value", value)],
            _ => Vec::new(),
        }
    }

    fn parts_mut(&mut self) -> Vec<&mut Type> {
        match self {
            Self::Array { element, .. } => vec![element],
            Self::Map { key, value, .. } => vec![key, value],
            _ => Vec::new(),
        }
    }

    fn visit_fields(&mut self, visit: &mut dyn FnMut(&mut Field)) {
        match self {
            Self::Struct(fields) => visit_all(fields, visit),
            other => other.parts_mut().into_iter().for_each(|part| part.visit_fields(visit)),
        }
    }

    /// A type that differs in any other way stays as it is, and the values are cast to it or refused.
    fn absorb(&mut self, incoming: &Self, widens: Widens) {
        match (&mut *self, incoming) {
            (Self::Struct(fields), Self::Struct(incoming)) => absorb_fields(fields, incoming, widens),
            (Self::Array { .. }, Self::Array { .. }) | (Self::Map { .. }, Self::Map { .. }) => {
                let parts = self.parts_mut().into_iter().zip(incoming.parts());
                parts.for_each(|(part, (_, incoming))| part.absorb(incoming, widens));
            }
            (own, _) if *own == Self::Void || widens(own, incoming) => *own = incoming.clone(),
            _ => {}
        }
    }

    /// This type with the field names that `names` has in the same places. Further fields keep theirs.
    pub fn named_as(&self, names: &Self) -> Self {
        let mut named = self.clone();
        if let (Self::Struct(fields), Self::Struct(names)) = (&mut named, names) {
            for (field, name) in fields.iter_mut().zip(names) {
                *field = Field::new(&name.name, field.kind.named_as(&name.kind));
            }
        }
        for (part, (_, names)) in named.parts_mut().into_iter().zip(names.parts()) {
            *part = part.named_as(names);
        }
        named
    }
}

fn visit_all(fields: &mut [Field], visit: &mut dyn FnMut(&mut Field)) {
    for field in fields {
        visit(field);
        field.kind.visit_fields(visit);
    }
}

fn absorb_fields(fields: &mut Vec<Field>, incoming: &[Field], widens: Widens) {
    for new in incoming {
        match find(fields, &new.name) {
            Some(position) => {
                let field = &mut fields[position];
                let old = field.kind.clone();
                field.kind.absorb(&new.kind, widens);
                field.note_widening(&old);
            }
            // The rows that are there already have no value for it.
            None => fields.push(Field { nullable: true, ..new.clone() }),
        }
    }
}

impl Field {
    /// Records how this field's type, or that of its elements, keys or values, is wider than `old`.
    /// The fields of a struct keep records of their own.
    pub fn note_widening(&mut self, old: &Type) {
        fn collect(old: &Type, new: &Type, path: &[&str], found: &mut Vec<Value>) {
            if old.widens_to(new, false) {
                let mut change = json!({"fromType": old.to_json(), "toType": new.to_json()});
                if !path.is_empty() {
                    change["fieldPath"] = path.join(".").into();
                }
                found.push(change);
            }
            for ((name, old), (_, new)) in old.parts().into_iter().zip(new.parts()) {
                collect(old, new, &[path, &[name]].concat(), found);
            }
        }
        let mut changes = self.metadata.get(TYPE_CHANGES).and_then(Value::as_array).cloned().unwrap_or_default();
        collect(old, &self.kind, &[], &mut changes);
        if !changes.is_empty() {
            self.metadata.insert(TYPE_CHANGES.into(), changes.into());
        }
    }

    /// Iceberg also numbers the elements of arrays, and the keys and values of maps.
    fn assign_nested_ids(&mut self, last_id: &mut i64) {
        fn number(kind: &Type, path: &str, ids: &mut Map<String, Value>, last_id: &mut i64) {
            for (name, part) in kind.parts() {
                let path = format!("{path}.{name}");
                if !ids.contains_key(&path) {
                    *last_id += 1;
                    ids.insert(path.clone(), (*last_id).into());
                }
                number(part, &path, ids, last_id);
            }
        }
        let mut ids = self.metadata.get(NESTED_IDS).and_then(Value::as_object).cloned().unwrap_or_default();
        number(&self.kind, self.physical_name(true), &mut ids, last_id);
        if !ids.is_empty() {
            self.metadata.insert(NESTED_IDS.into(), ids.into());
        }
    }
}

impl Schema {
    /// This schema with the fields that only `incoming` has, at any depth, after its own.
    pub fn merged(&self, incoming: &Self, widens: Widens) -> Self {
        let mut merged = self.clone();
        absorb_fields(&mut merged.0, &incoming.0, widens);
        merged
    }

    /// Gives an id above `last_id`, and a physical name, to each field that has none. Returns the highest id.
    pub fn number_new_fields(&mut self, last_id: i64, with_nested: bool) -> i64 {
        let ids = |field: &Field| {
            let nested = field.metadata.get(NESTED_IDS).and_then(Value::as_object).into_iter().flat_map(Map::values);
            nested.chain(field.metadata.get(COLUMN_ID)).filter_map(Value::as_i64).max()
        };
        let mut last_id = self.all_fields().into_iter().filter_map(ids).fold(last_id, i64::max);
        visit_all(&mut self.0, &mut |field| {
            if !field.metadata.contains_key(COLUMN_ID) {
                field.assign_ids(&mut last_id);
            }
        });
        if with_nested {
            visit_all(&mut self.0, &mut |field| field.assign_nested_ids(&mut last_id));
        }
        last_id
    }

    /// The JSON of a schema that follows `earlier`. Columns that have not changed keep their text, and so
    /// what dredge does not model, such as a user-defined type.
    pub fn to_json_after(&self, earlier: &str) -> String {
        let earlier: Value = serde_json::from_str(earlier).unwrap_or_default();
        let texts = earlier["fields"].as_array().into_iter().flatten();
        let earlier: Vec<(Field, &Value)> =
            texts.filter_map(|json| Some((Field::from_json(json).ok()?, json))).collect();
        let json = |field: &Field| {
            earlier.iter().find(|(old, _)| old == field).map_or_else(|| field.to_json(), |(_, json)| (*json).clone())
        };
        json!({"type": "struct", "fields": self.0.iter().map(json).collect::<Vec<_>>()}).to_string()
    }

    pub fn check_names(&self, is_mapped: bool) -> Result<()> {
        let structs = |kind: &Type| {
            let repeats = |fields: &[Field]| {
                fields.iter().enumerate().any(|(position, field)| find(fields, &field.name) != Some(position))
            };
            matches!(kind, Type::Struct(fields) if repeats(fields))
        };
        for (position, field) in self.0.iter().enumerate() {
            if find(&self.0, &field.name) != Some(position) || field.kind.contains(&structs) {
                fail!(
                    Request,
                    "the column `{}` repeats a name; names must differ, whatever their letter case",
                    field.name
                );
            }
        }
        let is_awkward = |field: &&Field| !is_mapped && field.name.contains(|c| NEEDS_MAPPING.contains(c));
        if let Some(field) = self.all_fields().into_iter().find(is_awkward) {
            fail!(
                Request,
                "the column name `{}` has one of {NEEDS_MAPPING:?}; rename it with AS, or set TBLPROPERTIES ('delta.columnMapping.mode' = 'name')",
                field.name
            );
        }
        Ok(())
    }
}
