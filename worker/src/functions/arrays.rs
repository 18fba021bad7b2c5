//! Functions of arrays. Most only choose elements, and leave the copying to Arrow.

use super::call::{Call, length, list, lists, span, take};
use super::cast::cast;
use super::types::{self, element, list_of};
use super::{BOOLEAN, Gives, INT, Kernel, LONG, TEXT, kernel, maps};
use arrow::array::{Array, ArrayRef, AsArray, DynComparator, StructArray, make_comparator, new_null_array};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Int32Type, Int64Type};
use arrow::row::{RowConverter, Rows, SortField};
use dredge_common::{Result, fail};
use foldhash::HashSet;
use std::sync::Arc;

/// Which argument an element comes from, and its place among that argument's values.
type Pick = (usize, usize);

pub fn kernels() -> Vec<Kernel> {
    let same = || Gives::Like(0);
    let of_element = || Gives::By(|types| Ok(element(&types[0]).unwrap_or(DataType::Null)));
    let of_member = || Gives::By(member_type);
    let of_items = || Gives::By(|types| Ok(list_of(types.first().cloned().unwrap_or(DataType::Null))));
    vec![
        kernel("array", "item...", of_items(), |call| {
            picked(call, 0, |row, out| out.extend((0..call.args.len()).map(|at| (at, call.place(at, row)))))
        }),
        kernel("array_repeat", "any int", of_items(), repeat),
        kernel("size", "any", INT, size),
        kernel("subscript", "any any", of_member(), |call| member(call, 0, true)),
        kernel("get", "array int", of_member(), |call| member(call, 0, false)),
        kernel("element_at", "any any", of_member(), |call| member(call, 1, true)),
        kernel("try_element_at", "any any", of_member(), |call| member(call, 1, false)),
        kernel("array_contains", "list item", BOOLEAN, |call| {
            let (lists, find, is_null) = (call.list(0), finder(call)?, null_test(call.list(0).array.values()));
            call.each_flag(|row| Ok(find(row).map(|_| true).or((!lists.span(row).any(&is_null)).then_some(false))))
        }),
        kernel("array_position", "list item", LONG, |call| {
            let find = finder(call)?;
            call.each::<Int64Type>(|row| Ok(Some(find(row).map_or(0, |at| at as i64 + 1))))
        }),
        kernel("array_remove", "list item", same(), |call| {
            let (lists, order) = (call.list(0), order(call.list(0).array.values(), &call.args[1])?);
            chosen(call, 2, |row, out| out.extend(lists.span(row).filter(|at| order(*at, call.place(1, row)).is_ne())))
        }),
        kernel("array_compact", "array", same(), |call| {
            let (lists, is_null) = (call.list(0), null_test(call.list(0).array.values()));
            chosen(call, 1, |row, out| out.extend(lists.span(row).filter(|at| !is_null(*at))))
        }),
        kernel("array_distinct", "list", same(), |call| distinct(call, None)),
        kernel("array_union", "list list", same(), |call| distinct(call, None)),
        kernel("array_intersect", "list list", same(), |call| distinct(call, Some(true))),
        kernel("array_except", "list list", same(), |call| distinct(call, Some(false))),
        kernel("arrays_overlap", "list list", BOOLEAN, overlap),
        kernel("array_insert", "list int item", same(), insert),
        kernel("array_max", "array", of_element(), |call| extreme(call, true)),
        kernel("array_min", "array", of_element(), |call| extreme(call, false)),
        kernel("array_sort", "array", same(), |call| sort(call, |_| (false, true))),
        kernel("sort_array", "array flag", same(), |call| {
            sort(call, |row| (!call.flag(1).at(row), !call.flag(1).at(row)))
        }),
        kernel(
            "reverse",
            "any",
            Gives::By(|types| Ok(if types[0].is_nested() { types[0].clone() } else { DataType::Utf8View })),
            reverse,
        ),
        kernel("slice", "array int int", same(), slice),
        kernel("flatten", "array", of_element(), flatten),
        kernel("array_join", "texts text text", TEXT, join),
        kernel("zip_arrays", "array array...", Gives::By(zip_type), zip),
        kernel(
            "field_of_each",
            "array any",
            Gives::By(|types| Ok(list_of(field_of_each_type(&types[1])))),
            field_of_each,
        ),
    ]
}

pub fn order(left: &dyn Array, right: &dyn Array) -> Result<DynComparator> {
    Ok(make_comparator(left, right, SortOptions::default())?)
}

pub fn null_test(values: &dyn Array) -> impl Fn(usize) -> bool + use<> {
    let nulls = values.logical_nulls();
    move |at| nulls.as_ref().is_some_and(|nulls| nulls.is_null(at))
}

/// Bytes that are equal where the values are.
pub fn keys(values: &[&ArrayRef]) -> Result<Vec<Rows>> {
    let converter = RowConverter::new(vec![SortField::new(values[0].data_type().clone())])?;
    values.iter().map(|values| Ok(converter.convert_columns(std::slice::from_ref(*values))?)).collect()
}

/// Arrays of some of the first argument's elements, where the first `needed` arguments are not null.
fn chosen(call: &Call, needed: usize, mut choose: impl FnMut(usize, &mut Vec<usize>)) -> Result<ArrayRef> {
    let present = call.present(needed);
    let (offsets, nulls, places) = lists(call.rows, |row, out| Ok(present(row).then(|| choose(row, out)).is_some()))?;
    list(offsets, nulls, take(call.list(0).array.values(), places.into_iter().map(|at| at as u32).collect::<Vec<_>>())?)
}

/// The same for elements from any argument: from its elements if it has the type of the result, else itself.
/// The argument after the last is a null.
fn picked(call: &Call, needed: usize, mut pick: impl FnMut(usize, &mut Vec<Pick>)) -> Result<ArrayRef> {
    let null = new_null_array(&element(call.gives).unwrap_or(DataType::Null), 1);
    let sources = call.args.iter().chain([&null]).map(|array| match array.data_type() {
        kind if kind == call.gives => &**array.as_list::<i32>().values(),
        kind if kind == null.data_type() => &**array,
        _ => &*null,
    });
    let present = call.present(needed);
    let (offsets, nulls, picks) = lists(call.rows, |row, out| Ok(present(row).then(|| pick(row, out)).is_some()))?;
    list(offsets, nulls, arrow::compute::interleave(&sources.collect::<Vec<_>>(), &picks)?)
}

/// Fails on the first row, with its arguments present, for which `check` does.
fn check_rows(call: &Call, needed: usize, check: impl Fn(usize) -> Result<()>) -> Result<()> {
    let present = call.present(needed);
    (0..call.rows).filter(|row| present(*row)).try_for_each(check)
}

pub fn concat(call: &Call) -> Result<ArrayRef> {
    let parts: Vec<_> = (0..call.args.len()).map(|position| call.list(position)).collect();
    picked(call, parts.len(), |row, out| {
        out.extend(parts.iter().enumerate().flat_map(|(part, lists)| lists.span(row).map(move |at| (part, at))));
    })
}

fn repeat(call: &Call) -> Result<ArrayRef> {
    let counts = call.int(1);
    let (offsets, nulls, places) = lists(call.rows, |row, out| {
        let count = length(counts.get(row).unwrap_or(0).into())?;
        out.extend(std::iter::repeat_n(call.place(0, row) as u32, count));
        Ok(counts.get(row).is_some())
    })?;
    list(offsets, nulls, take(&call.args[0], places)?)
}

fn size(call: &Call) -> Result<ArrayRef> {
    let offsets = match call.args[0].data_type() {
        DataType::List(_) => call.args[0].as_list::<i32>().value_offsets(),
        DataType::Map(..) => call.args[0].as_map().value_offsets(),
        DataType::Null => &[],
        other => fail!(Request, "it takes an array or a map, not {}", types::spark_name(other)),
    };
    call.each::<Int32Type>(|row| Ok(Some(span(offsets, row).len() as i32)))
}

fn member_type(types: &[DataType]) -> Result<DataType> {
    match element(&types[0]).or(types::pair(&types[0]).map(|(_, value)| value)) {
        Some(kind) => Ok(kind),
        None => fail!(Request, "it takes an array or a map, not {}", types::spark_name(&types[0])),
    }
}

/// `first` is the index of the first element. Where that is 1, a negative index counts from the end.
fn member(call: &Call, first: i64, is_strict: bool) -> Result<ArrayRef> {
    if let DataType::Map(..) = call.args[0].data_type() {
        return maps::value(call);
    }
    let (lists, indexes) =
        (cast(&call.args[0], &list_of(call.gives.clone()), false)?, cast(&call.args[1], &DataType::Int64, false)?);
    let (lists, indexes) = (call.column(lists.as_list::<i32>()), call.column(indexes.as_primitive::<Int64Type>()));
    let places = call.each::<arrow::datatypes::UInt32Type>(|row| {
        let (span, index) = (lists.span(row), indexes.at(row));
        let at = if index < 0 && first == 1 { span.len() as i64 + index } else { index - first };
        match usize::try_from(at).ok().filter(|at| *at < span.len()) {
            None if index == 0 && first == 1 => fail!(Data, "the first element has the index 1, not 0"),
            None if is_strict => fail!(Data, "the index {index} is outside an array of {} elements", span.len()),
            at => Ok(at.map(|at| (span.start + at) as u32)),
        }
    })?;
    Ok(arrow::compute::take(lists.array.values(), &places, None)?)
}

/// Where in a row's array the second argument first is.
fn finder<'a>(call: &'a Call) -> Result<impl Fn(usize) -> Option<usize> + 'a> {
    let (lists, order) = (call.list(0), order(call.list(0).array.values(), &call.args[1])?);
    Ok(move |row| lists.span(row).position(|at| order(at, call.place(1, row)).is_eq()))
}

/// The distinct elements of all the arguments; or those of the first that are, or are not, in the second.
fn distinct(call: &Call, in_second: Option<bool>) -> Result<ArrayRef> {
    let parts: Vec<_> = (0..call.args.len()).map(|position| call.list(position)).collect();
    let keys = keys(&parts.iter().map(|lists| lists.array.values()).collect::<Vec<_>>())?;
    let (mut seen, mut second) = (HashSet::default(), HashSet::default());
    picked(call, parts.len(), |row, out| {
        seen.clear();
        second.clear();
        if in_second.is_some() {
            second.extend(parts[1].span(row).map(|at| keys[1].row(at)));
        }
        for (part, lists) in parts.iter().enumerate().take(if in_second.is_some() { 1 } else { 2 }) {
            let is_kept = |at: &usize| {
                let key = keys[part].row(*at);
                in_second.is_none_or(|wanted| second.contains(&key) == wanted) && seen.insert(key)
            };
            out.extend(lists.span(row).filter(is_kept).map(|at| (part, at)));
        }
    })
}

fn overlap(call: &Call) -> Result<ArrayRef> {
    let (left, right) = (call.list(0), call.list(1));
    let (keys, [is_null, is_other_null]) =
        (keys(&[left.array.values(), right.array.values()])?, [left, right].map(|own| null_test(own.array.values())));
    let mut seen = HashSet::default();
    call.each_flag(|row| {
        let (mut left, mut right) = (left.span(row), right.span(row));
        seen.clear();
        seen.extend(left.clone().filter(|at| !is_null(*at)).map(|at| keys[0].row(at)));
        let is_shared = right.clone().any(|at| seen.contains(&keys[1].row(at)));
        let is_sure =
            is_shared || left.is_empty() || right.is_empty() || !(left.any(&is_null) || right.any(&is_other_null));
        Ok(is_sure.then_some(is_shared))
    })
}

/// A place beyond either end is reached with nulls.
fn insert(call: &Call) -> Result<ArrayRef> {
    let (lists, indexes) = (call.list(0), call.int(1));
    check_rows(call, 2, |row| match indexes.at(row) {
        0 => fail!(Data, "the first element has the index 1, not 0"),
        index => length(i128::from(index).abs()).map(drop),
    })?;
    picked(call, 2, |row, out| {
        let (span, index) = (lists.span(row), indexes.at(row));
        let place = if index > 0 { index - 1 } else { span.len() as i64 + index + 1 };
        let old = |at: i64| if (0..span.len() as i64).contains(&at) { (0, span.start + at as usize) } else { (3, 0) };
        out.extend((0..place).map(old).chain([(2, call.place(2, row))]).chain((place..span.len() as i64).map(old)));
    })
}

fn extreme(call: &Call, is_largest: bool) -> Result<ArrayRef> {
    let (lists, values) = (call.list(0), call.list(0).array.values());
    let (order, is_null) = (order(values, values)?, null_test(values));
    let places = call.each::<arrow::datatypes::UInt32Type>(|row| {
        let places = lists.span(row).filter(|at| !is_null(*at));
        Ok(places.min_by(|a, b| if is_largest { order(*b, *a) } else { order(*a, *b) }).map(|at| at as u32))
    })?;
    Ok(arrow::compute::take(values, &places, None)?)
}

/// `how` says whether a row's order descends, and whether its nulls come last.
fn sort(call: &Call, how: impl Fn(usize) -> (bool, bool)) -> Result<ArrayRef> {
    let (lists, values) = (call.list(0), call.list(0).array.values());
    let (order, is_null) = (order(values, values)?, null_test(values));
    chosen(call, 2, |row, out| {
        let (start, (descends, nulls_last)) = (out.len(), how(row));
        out.extend(lists.span(row));
        out[start..].sort_by(|a, b| {
            let by_null = (is_null(*a) == nulls_last).cmp(&(is_null(*b) == nulls_last));
            by_null.then_with(|| if descends { order(*b, *a) } else { order(*a, *b) })
        });
    })
}

fn reverse(call: &Call) -> Result<ArrayRef> {
    if call.args[0].as_list_opt::<i32>().is_some() {
        let lists = call.list(0);
        return chosen(call, 1, |row, out| out.extend(lists.span(row).rev()));
    } else if call.gives.is_nested() {
        fail!(Request, "it takes a string or an array");
    }
    let texts = cast(&call.args[0], call.gives, false)?;
    let texts = texts.as_string_view();
    call.each_text(|row, out| {
        out.extend(texts.value(row).chars().rev());
        Ok(true)
    })
}

fn slice(call: &Call) -> Result<ArrayRef> {
    let (lists, starts, counts) = (call.list(0), call.int(1), call.int(2));
    check_rows(call, 3, |row| match (starts.at(row), counts.at(row)) {
        (0, _) | (_, ..0) => fail!(Data, "the start must not be 0, nor the length negative"),
        _ => Ok(()),
    })?;
    chosen(call, 3, |row, out| {
        let (span, start) = (lists.span(row), starts.at(row));
        let skipped = usize::try_from(if start > 0 { start - 1 } else { span.len() as i64 + start });
        out.extend(span.skip(skipped.unwrap_or(usize::MAX)).take(counts.at(row) as usize));
    })
}

fn flatten(call: &Call) -> Result<ArrayRef> {
    let (outer, present) = (call.list(0), call.present(1));
    let Some(inner) = outer.array.values().as_list_opt::<i32>() else { fail!(Request, "it takes an array of arrays") };
    let (offsets, nulls, places) = lists(call.rows, |row, out| {
        out.extend(outer.span(row).flat_map(|at| span(inner.value_offsets(), at)).map(|at| at as u32));
        Ok(present(row) && outer.span(row).all(|at| inner.is_valid(at)))
    })?;
    list(offsets, nulls, take(inner.values(), places)?)
}

/// Null elements are left out, unless there is a text for them.
fn join(call: &Call) -> Result<ArrayRef> {
    let (lists, separators, for_null, present) = (call.list(0), call.text(1), call.text(2), call.present(2));
    let texts = lists.array.values().as_string_view();
    super::call::strings(call.rows, |row, out| {
        let parts = lists.span(row).filter_map(|at| texts.is_valid(at).then(|| texts.value(at)).or(for_null.get(row)));
        super::spell::enclosed(out, ["", separators.at(row), ""], parts, String::push_str);
        Ok(present(row))
    })
}

/// The fields are named by their positions.
fn zip_type(types: &[DataType]) -> Result<DataType> {
    let names: Vec<String> = (0..types.len()).map(|position| position.to_string()).collect();
    Ok(list_of(types::struct_of(names.iter().map(String::as_str).zip(types.iter().filter_map(element)))))
}

fn zip(call: &Call) -> Result<ArrayRef> {
    let (parts, present): (Vec<_>, _) =
        ((0..call.args.len()).map(|at| call.list(at)).collect(), call.present(usize::MAX));
    let (offsets, nulls, places) = lists(call.rows, |row, out| {
        out.extend((0..parts.iter().map(|lists| lists.span(row).len()).max().unwrap_or(0)).map(|index| (row, index)));
        Ok(present(row))
    })?;
    let columns = parts.iter().map(|lists| {
        let own = places.iter().map(|(row, index)| lists.span(*row).nth(*index).map(|at| at as u32));
        take(lists.array.values(), own.collect::<Vec<_>>())
    });
    let Some(DataType::Struct(fields)) = element(call.gives) else { fail!(Request, "it takes arrays") };
    list(offsets, nulls, Arc::new(StructArray::try_new(fields, columns.collect::<Result<_>>()?, None)?))
}

fn field_of_each_type(wanted: &DataType) -> DataType {
    match wanted {
        DataType::Struct(fields) if fields.len() == 1 => fields[0].data_type().clone(),
        _ => DataType::Null,
    }
}

/// The second argument is a null struct that has only the wanted field.
fn field_of_each(call: &Call) -> Result<ArrayRef> {
    let lists = call.list(0).array;
    let name = call.args[1].as_struct_opt().and_then(|wanted| wanted.column_names().pop());
    let Some((structs, field)) = lists.values().as_struct_opt().and_then(|own| Some((own, own.column_by_name(name?)?)))
    else {
        fail!(Request, "it takes an array of structs and one of their fields")
    };
    let field = match field.data_type() {
        DataType::Null => field.clone(),
        _ => arrow::compute::nullif(field, &arrow::compute::is_null(structs)?)?,
    };
    list(lists.offsets().clone(), lists.nulls().cloned(), field)
}
