//! Gives an array another type, part by part. A value that does not fit is an error, never a null.

use crate::{Result, fail};
use arrow::array::{Array, ArrayRef, AsArray, ListArray, MapArray, StructArray, new_null_array};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, Fields};
use parquet::arrow::PARQUET_FIELD_ID_META_KEY;
use std::sync::Arc;

/// How the fields of two structs pair up. A field with no partner becomes null.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum Matching {
    Position,
    /// In any letter case, an exact match first.
    Name,
    /// By Parquet field id; by name where the wanted field has none.
    Id,
}

impl Matching {
    /// Where in `have` the partner of the wanted field at `position` is.
    pub fn partner(self, have: &Fields, position: usize, wanted: &Field) -> Option<usize> {
        let id = |field: &Field| field.metadata().get(PARQUET_FIELD_ID_META_KEY).cloned();
        match self {
            Self::Position => (position < have.len()).then_some(position),
            Self::Id if id(wanted).is_some() => have.iter().position(|field| id(field) == id(wanted)),
            Self::Name | Self::Id => have.iter().position(|field| field.name() == wanted.name()).or_else(|| {
                let folded = wanted.name().to_lowercase();
                have.iter().position(|field| field.name().to_lowercase() == folded)
            }),
        }
    }
}

const STRICT: CastOptions = CastOptions { safe: false, format_options: arrow::util::display::FormatOptions::new() };

/// Casts between types that have no parts. It also sees decimals that already have the wanted type.
type Convert = dyn Fn(&ArrayRef, &DataType) -> Result<ArrayRef>;

/// With Arrow's casts.
pub fn conform(array: &ArrayRef, wanted: &DataType, matching: Matching) -> Result<ArrayRef> {
    conform_with(array, wanted, matching, &|array, wanted| Ok(cast_with_options(array, wanted, &STRICT)?))
}

pub fn conform_with(array: &ArrayRef, wanted: &DataType, matching: Matching, convert: &Convert) -> Result<ArrayRef> {
    Ok(match (array.data_type(), wanted) {
        (have, _) if have == wanted && !wanted.is_decimal() => array.clone(),
        (DataType::Null, _) => new_null_array(wanted, array.len()),
        (_, DataType::Null) if array.logical_null_count() == array.len() => new_null_array(wanted, array.len()),
        (DataType::Struct(_), DataType::Struct(fields)) => {
            Arc::new(conform_struct(array.as_struct(), fields, matching, convert)?)
        }
        (DataType::List(_), DataType::List(element)) => {
            let list = array.as_list::<i32>();
            let values = conform_with(list.values(), element.data_type(), matching, convert)?;
            Arc::new(ListArray::try_new(element.clone(), list.offsets().clone(), values, list.nulls().cloned())?)
        }
        (DataType::LargeList(element) | DataType::FixedSizeList(element, _), DataType::List(_)) => conform_with(
            &cast_with_options(array, &DataType::List(element.clone()), &STRICT)?,
            wanted,
            matching,
            convert,
        )?,
        (DataType::Map(..), DataType::Map(entry, sorted)) => {
            let (map, DataType::Struct(pair)) = (array.as_map(), entry.data_type()) else {
                fail!(Request, "{wanted} is not a map");
            };
            let parts = [map.keys(), map.values()]
                .into_iter()
                .zip(pair)
                .map(|(part, field)| conform_with(part, field.data_type(), matching, convert));
            let entries = StructArray::try_new(pair.clone(), parts.collect::<Result<_>>()?, None)?;
            Arc::new(MapArray::try_new(entry.clone(), map.offsets().clone(), entries, map.nulls().cloned(), *sorted)?)
        }
        (have, _) if have.is_nested() || wanted.is_nested() => {
            fail!(Request, "a value of type {have} cannot become {wanted}")
        }
        _ => convert(array, wanted)?,
    })
}

fn conform_struct(have: &StructArray, wanted: &Fields, matching: Matching, convert: &Convert) -> Result<StructArray> {
    let part = |(position, field): (usize, &Arc<Field>)| match matching.partner(have.fields(), position, field) {
        Some(partner) => conform_with(have.column(partner), field.data_type(), matching, convert),
        None => Ok(new_null_array(field.data_type(), have.len())),
    };
    let parts = wanted.iter().enumerate().map(part).collect::<Result<_>>()?;
    Ok(StructArray::try_new_with_length(wanted.clone(), parts, have.nulls().cloned(), have.len())?)
}
