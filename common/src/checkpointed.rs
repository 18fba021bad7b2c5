//! The `add` column of a checkpoint, read straight from its arrays, since it is nearly all of a large log.

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, MapArray, StringArray, StructArray};
use arrow::datatypes::Int64Type;
use dredge_proto::{Action, Add, NullableMap};
use foldhash::HashMap;
use std::sync::Arc;

/// A column of maps. Rows with equal entries get one map.
struct Maps<'a> {
    rows: &'a MapArray,
    keys: &'a StringArray,
    values: &'a StringArray,
    known: HashMap<Vec<(&'a str, Option<&'a str>)>, NullableMap>,
}

impl<'a> Maps<'a> {
    fn of(column: &'a ArrayRef) -> Option<Self> {
        let rows = column.as_map_opt()?;
        let (keys, values) = (rows.keys().as_string_opt()?, rows.values().as_string_opt()?);
        Some(Self { rows, keys, values, known: HashMap::default() })
    }

    fn at(&mut self, row: usize) -> Option<NullableMap> {
        let offsets = self.rows.is_valid(row).then(|| self.rows.value_offsets())?;
        let entries = (offsets[row] as usize..offsets[row + 1] as usize)
            .map(|entry| (self.keys.value(entry), text(self.values, entry)));
        let owned = |entries: &Vec<(&str, Option<&str>)>| {
            entries.iter().map(|(key, value)| (key.to_string(), value.map(String::from))).collect()
        };
        Some(self.known.entry(entries.collect()).or_insert_with_key(owned).clone())
    }
}

fn text(column: &StringArray, row: usize) -> Option<&str> {
    column.is_valid(row).then(|| column.value(row))
}

fn number(column: &Int64Array, row: usize) -> Option<i64> {
    column.is_valid(row).then(|| column.value(row))
}

/// `None` if the rows need the general reader: they have deletion vectors, statistics only as a struct,
/// unusual types, or damage to report.
pub fn adds(rows: &StructArray) -> Option<Vec<Action>> {
    // The outer `None` is a column of another type; the inner, one that is absent or all null.
    fn member<'a, T>(
        rows: &'a StructArray,
        name: &str,
        typed: impl Fn(&'a ArrayRef) -> Option<T>,
    ) -> Option<Option<T>> {
        let column = rows.column_by_name(name).filter(|column| column.logical_null_count() < column.len());
        column.map_or(Some(None), |column| typed(column).map(Some))
    }
    let texts = |name| member(rows, name, |column| column.as_string_opt::<i32>());
    let numbers = |name| member(rows, name, |column| column.as_primitive_opt::<Int64Type>());
    let (paths, sizes, times) = (texts("path")??, numbers("size")??, numbers("modificationTime")?);
    let (stats, providers) = (texts("stats")?, texts("clusteringProvider")?);
    let (row_ids, versions) = (numbers("baseRowId")?, numbers("defaultRowCommitVersion")?);
    let (mut partitions, mut tags) = (member(rows, "partitionValues", Maps::of)?, member(rows, "tags", Maps::of)?);
    let changes = member(rows, "dataChange", |column| column.as_boolean_opt())?;
    let (vectors, parsed) = (member(rows, "deletionVector", Some)?, member(rows, "stats_parsed", Some)?);
    let add = |row: usize| {
        let stats = stats.and_then(|stats| text(stats, row));
        let has = |column: Option<&ArrayRef>| column.is_some_and(|column| column.is_valid(row));
        if has(vectors) || (stats.is_none() && has(parsed)) {
            return None;
        }
        let add = Add {
            path: text(paths, row)?.into(),
            partition_values: partitions.as_mut().and_then(|maps| maps.at(row)).unwrap_or_default(),
            size: number(sizes, row)?.try_into().ok()?,
            modification_time: times.and_then(|times| number(times, row)).unwrap_or(0),
            data_change: changes.is_some_and(|changes| changes.is_valid(row) && changes.value(row)),
            stats: stats.map(String::from),
            tags: tags.as_mut().and_then(|maps| maps.at(row)),
            deletion_vector: None,
            base_row_id: row_ids.and_then(|ids| number(ids, row)),
            default_row_commit_version: versions.and_then(|versions| number(versions, row)),
            clustering_provider: providers.and_then(|providers| text(providers, row)).map(String::from),
        };
        Some(Action { add: Some(Arc::new(add)), ..Action::default() })
    };
    (0..rows.len()).filter(|row| rows.is_valid(*row)).map(add).collect()
}
