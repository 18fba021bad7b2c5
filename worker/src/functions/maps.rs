//! Functions of maps, and the arrays of structs that generators turn into rows.

use super::arrays::{keys, null_test, order};
use super::call::{Call, list, lists, span, take};
use super::cast::cast;
use super::types::{element, list_of, map_of, pair, struct_of, widest};
use super::{Gives, Kernel, kernel};
use arrow::array::{Array, ArrayRef, AsArray, Int32Array, MapArray, StructArray};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, Fields, UInt32Type};
use dredge_common::{Error, Kind, Result, fail};
use foldhash::HashSet;
use std::sync::Arc;

pub fn kernels() -> Vec<Kernel> {
    fn parts(types: &[DataType]) -> (DataType, DataType) {
        pair(&types[0]).unwrap_or((DataType::Null, DataType::Null))
    }
    let from_arrays = Gives::By(|types| {
        let part = |position: usize| element(&types[position]).unwrap_or(DataType::Null);
        Ok(map_of(part(0), part(1)))
    });
    vec![
        kernel("map_from_arrays", "array array", from_arrays, from_two_arrays),
        kernel("map_from_entries", "array", Gives::By(from_entries_type), from_entries),
        kernel("map_concat", "map map...", Gives::By(|types| widest(types.iter().cloned())), concat),
        kernel("map_keys", "map", Gives::By(|types| Ok(list_of(parts(types).0))), |call| part(call, MapArray::keys)),
        kernel("map_values", "map", Gives::By(|types| Ok(list_of(parts(types).1))), |call| {
            part(call, MapArray::values)
        }),
        kernel("map_entries", "map", Gives::By(|types| rows_type(&types[0], false)), |call| rows(call, false)),
        kernel("exploded", "any", Gives::By(|types| rows_type(&types[0], false)), |call| rows(call, false)),
        kernel("numbered", "any", Gives::By(|types| rows_type(&types[0], true)), |call| rows(call, true)),
    ]
}

pub fn unchecked(
    offsets: OffsetBuffer<i32>,
    nulls: Option<NullBuffer>,
    keys: ArrayRef,
    values: ArrayRef,
) -> Result<ArrayRef> {
    let DataType::Map(entry, _) = map_of(keys.data_type().clone(), values.data_type().clone()) else {
        return Err(Error::internal("a map's type is not one"));
    };
    let entries = StructArray::try_new(fields(entry.data_type()), vec![keys, values], None)?;
    Ok(Arc::new(MapArray::try_new(entry, offsets, entries, nulls, false)?))
}

/// Refuses a key that is null, or repeated in its map.
pub fn checked(
    offsets: OffsetBuffer<i32>,
    nulls: Option<NullBuffer>,
    names: ArrayRef,
    values: ArrayRef,
) -> Result<ArrayRef> {
    if names.logical_null_count() > 0 {
        fail!(Data, "a map's key cannot be null");
    }
    let encoded = keys(&[&names])?;
    let mut seen = HashSet::default();
    for row in 0..offsets.len() - 1 {
        seen.clear();
        if let Some(at) = span(&offsets, row).find(|at| !seen.insert(encoded[0].row(*at))) {
            fail!(
                Data,
                "the key {} is in a map twice",
                super::spell::spell(&names.slice(at, 1))?.as_string_view().value(0)
            );
        }
    }
    unchecked(offsets, nulls, names, values)
}

fn fields(kind: &DataType) -> Fields {
    if let DataType::Struct(fields) = kind { fields.clone() } else { Fields::empty() }
}

fn from_two_arrays(call: &Call) -> Result<ArrayRef> {
    let (names, values, present) = (call.list(0), call.list(1), call.present(2));
    let (offsets, nulls, places) = lists(call.rows, |row, out| {
        if present(row) && names.span(row).len() != values.span(row).len() {
            fail!(Data, "the arrays of keys and of values differ in length");
        }
        out.extend(names.span(row).zip(values.span(row)).map(|(name, value)| (name as u32, value as u32)));
        Ok(present(row))
    })?;
    let (left, right): (Vec<u32>, Vec<u32>) = places.into_iter().unzip();
    checked(offsets, nulls, take(names.array.values(), left)?, take(values.array.values(), right)?)
}

fn from_entries_type(types: &[DataType]) -> Result<DataType> {
    match &fields(&element(&types[0]).unwrap_or(DataType::Null))[..] {
        [key, value] => Ok(map_of(key.data_type().clone(), value.data_type().clone())),
        _ => fail!(Request, "it takes an array of structs with two fields"),
    }
}

fn from_entries(call: &Call) -> Result<ArrayRef> {
    let (own, present) = (call.list(0), call.present(1));
    let (entries, is_null) = (own.array.values().as_struct(), null_test(own.array.values()));
    let (offsets, nulls, places) = lists(call.rows, |row, out| {
        out.extend(own.span(row).map(|at| at as u32));
        Ok(present(row) && !own.span(row).any(&is_null))
    })?;
    checked(offsets, nulls, take(entries.column(0), places.clone())?, take(entries.column(1), places)?)
}

fn concat(call: &Call) -> Result<ArrayRef> {
    let maps = call.args.iter().map(|map| cast(map, call.gives, false)).collect::<Result<Vec<_>>>()?;
    let (maps, present): (Vec<_>, _) = (maps.iter().map(|map| map.as_map()).collect(), call.present(usize::MAX));
    let (offsets, nulls, picks) = lists(call.rows, |row, out| {
        for (position, map) in maps.iter().enumerate() {
            out.extend(span(map.value_offsets(), call.place(position, row)).map(|at| (position, at)));
        }
        Ok(present(row))
    })?;
    let side = |part: fn(&MapArray) -> &ArrayRef| {
        arrow::compute::interleave(&maps.iter().map(|map| &**part(map)).collect::<Vec<_>>(), &picks)
    };
    checked(offsets, nulls, side(MapArray::keys)?, side(MapArray::values)?)
}

fn part(call: &Call, part: fn(&MapArray) -> &ArrayRef) -> Result<ArrayRef> {
    let map = call.args[0].as_map();
    list(map.offsets().clone(), map.nulls().cloned(), part(map).clone())
}

/// The value that the map in the first argument has for the key in the second.
pub fn value(call: &Call) -> Result<ArrayRef> {
    let map = call.args[0].as_map();
    let kind = match map.key_type() {
        own if own.is_string() => DataType::Utf8View,
        own => widest([own.clone(), call.args[1].data_type().clone()])?,
    };
    let order = order(&cast(map.keys(), &kind, false)?, &cast(&call.args[1], &kind, false)?)?;
    let places = call.each::<UInt32Type>(|row| {
        let mut entries = span(map.value_offsets(), call.place(0, row));
        Ok(entries.find(|at| order(*at, call.place(1, row)).is_eq()).map(|at| at as u32))
    })?;
    Ok(arrow::compute::take(map.values(), &places, None)?)
}

fn rows_type(kind: &DataType, is_numbered: bool) -> Result<DataType> {
    let own = element(kind).map(|element| vec![("col", element)]);
    let own = own.or(pair(kind).map(|(key, value)| vec![("key", key), ("value", value)]));
    let own = own.ok_or_else(|| Error::new(Kind::Request, "a generator takes an array or a map"))?;
    Ok(list_of(struct_of(is_numbered.then_some(("pos", DataType::Int32)).into_iter().chain(own))))
}

/// An array's elements or a map's entries, as structs.
fn rows(call: &Call, is_numbered: bool) -> Result<ArrayRef> {
    let array = &call.args[0];
    let (offsets, mut columns) = match array.data_type() {
        DataType::Map(..) => (array.as_map().offsets(), array.as_map().entries().columns().to_vec()),
        DataType::List(_) => (array.as_list::<i32>().offsets(), vec![array.as_list::<i32>().values().clone()]),
        _ => return Ok(arrow::array::new_null_array(call.gives, call.rows)),
    };
    if is_numbered {
        let mut positions = vec![0; columns[0].len()];
        (0..array.len())
            .flat_map(|row| span(offsets, row).zip(0..))
            .for_each(|(at, position)| positions[at] = position);
        columns.insert(0, Arc::new(Int32Array::from(positions)));
    }
    let structs = StructArray::try_new(fields(&element(call.gives).unwrap_or(DataType::Null)), columns, None)?;
    list(offsets.clone(), array.nulls().cloned(), Arc::new(structs))
}
