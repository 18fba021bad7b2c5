//! Partition values: text in the log, constant columns in memory, folder names in storage.

use crate::schema::{Column, Matching, Shape, Type, conform};
use crate::{Error, Kind, Result, fail};
use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use arrow::datatypes::TimestampMicrosecondType;
use dredge_proto::NullableMap;
use std::sync::Arc;

/// The folder name that stands for null.
pub const NULL_FOLDER: &str = "__HIVE_DEFAULT_PARTITION__";
/// Of one folder, in bytes.
pub const LONGEST_NAME: usize = 200;

/// A file's value for one partition column. An empty one is null.
pub fn text<'a>(values: &'a NullableMap, column: &Column) -> Option<&'a str> {
    let name = column.physical.name();
    let value = values
        .get(name)
        .or_else(|| values.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value));
    value?.as_deref().filter(|text| !text.is_empty())
}

/// One row for each file, in the column's physical type.
pub fn array<'a>(files: impl IntoIterator<Item = &'a NullableMap>, column: &Column) -> Result<ArrayRef> {
    let texts: ArrayRef = Arc::new(files.into_iter().map(|values| text(values, column)).collect::<StringArray>());
    conform(&texts, column.physical.data_type(), Matching::Position).map_err(|error| {
        Error::new(
            Kind::Storage,
            format!("a value of the partition column `{}` is corrupt: {error}", column.field.name),
        )
    })
}

/// The log's text for one row of a physical array.
pub fn format(array: &dyn Array, row: usize, column: &Column) -> Result<Option<String>> {
    if array.is_null(row) {
        return Ok(None);
    }
    let name = &column.field.name;
    let text = match column.field.kind {
        Type::Timestamp | Type::TimestampNtz => {
            let Some(time) = array.as_primitive::<TimestampMicrosecondType>().value_as_datetime(row) else {
                fail!(Data, "a timestamp in the partition column `{name}` is out of range");
            };
            let pattern =
                if column.field.kind == Type::Timestamp { "%Y-%m-%dT%H:%M:%S%.6fZ" } else { "%Y-%m-%d %H:%M:%S%.6f" };
            time.format(pattern).to_string()
        }
        Type::Binary => match std::str::from_utf8(array.as_binary::<i32>().value(row)) {
            Ok(text) => text.into(),
            Err(_) => fail!(Data, "the log cannot hold a value of the partition column `{name}`, which is not UTF-8"),
        },
        Type::Float | Type::Double => {
            arrow::util::display::array_value_to_string(array, row)?.replace("inf", "Infinity")
        }
        _ => arrow::util::display::array_value_to_string(array, row)?,
    };
    Ok(Some(text).filter(|text| !text.is_empty()))
}

/// The same values in dredge's own spelling, so that equal partitions compare equal whoever wrote them.
pub fn normalised(values: &NullableMap, shape: &Shape) -> Result<NullableMap> {
    let entry = |&position: &usize| {
        let column = &shape.columns[position];
        let value = match column.field.kind {
            Type::String => text(values, column).map(String::from),
            _ => format(&array([values], column)?, 0, column)?,
        };
        Ok((column.physical.name().clone(), value))
    };
    shape.partitioning.iter().map(entry).collect()
}

/// `a=1/b=x/`, escaped as Hive does. Readers take values from the log, so a long name is cut to
/// what file systems allow.
pub fn folder(values: &NullableMap, shape: &Shape) -> String {
    let escape = |text: &str| -> String {
        let special = |c: char| c.is_ascii_control() || "\"#%'*/:=?\\{[]^".contains(c);
        text.chars().map(|c| if special(c) { format!("%{:02X}", c as u32) } else { c.into() }).collect()
    };
    let level = |&position: &usize| {
        let column = &shape.columns[position];
        let name =
            format!("{}={}", escape(column.physical.name()), text(values, column).map_or(NULL_FOLDER.into(), escape));
        format!("{}/", &name[..name.floor_char_boundary(LONGEST_NAME)])
    };
    shape.partitioning.iter().map(level).collect()
}
