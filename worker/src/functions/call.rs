//! A kernel's view of its arguments, and the loops that build its result.

use super::zone::Zone;
use arrow::array::{
    Array, ArrayAccessor, ArrayRef, AsArray, BinaryArray, BooleanArray, ListArray, ListBuilder, NullBufferBuilder,
    PrimitiveArray, StringViewArray, StringViewBuilder, UInt32Array,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Field, Int64Type};
use dredge_common::{Result, fail};
use std::ops::Range;
use std::sync::Arc;

pub struct Call<'a> {
    /// A constant has one row.
    pub args: Vec<ArrayRef>,
    pub rows: usize,
    pub gives: &'a DataType,
    /// The session's timestamp type and its zone, if the kernel asks for them.
    pub instant: &'a DataType,
    pub zone: Zone,
}

/// An argument, which reads the same in every row if it is a constant.
#[derive(Clone, Copy)]
pub struct Column<A> {
    pub array: A,
    step: usize,
}

impl<A: ArrayAccessor> Column<A> {
    #[inline]
    pub fn at(&self, row: usize) -> A::Item {
        self.array.value(row * self.step)
    }

    #[inline]
    pub fn get(&self, row: usize) -> Option<A::Item> {
        self.array.is_valid(row * self.step).then(|| self.at(row))
    }
}

impl Column<&ListArray> {
    /// Where a row's elements are among all the values.
    #[inline]
    pub fn span(&self, row: usize) -> Range<usize> {
        span(self.array.value_offsets(), row * self.step)
    }
}

#[inline]
pub fn span(offsets: &[i32], row: usize) -> Range<usize> {
    offsets[row] as usize..offsets[row + 1] as usize
}

/// `write` says whether the row has a value.
pub fn strings(rows: usize, mut write: impl FnMut(usize, &mut String) -> Result<bool>) -> Result<ArrayRef> {
    let (mut texts, mut text) = (StringViewBuilder::with_capacity(rows), String::new());
    for row in 0..rows {
        text.clear();
        if write(row, &mut text)? { texts.try_append_value(&text)? } else { texts.append_null() }
    }
    Ok(Arc::new(texts.finish()))
}

/// The offsets and nulls of some lists, and what they hold.
pub type Lists<T> = (OffsetBuffer<i32>, Option<NullBuffer>, Vec<T>);

/// `fill` appends a row's elements, and says whether the row has a value.
pub fn lists<T>(rows: usize, mut fill: impl FnMut(usize, &mut Vec<T>) -> Result<bool>) -> Result<Lists<T>> {
    let (mut offsets, mut nulls, mut items) = (vec![0], NullBufferBuilder::new(rows), Vec::new());
    for row in 0..rows {
        let (start, is_valid) = (items.len(), fill(row, &mut items)?);
        if !is_valid {
            items.truncate(start);
        }
        nulls.append(is_valid);
        offsets.push(length(items.len() as i128)? as i32);
    }
    Ok((OffsetBuffer::new(offsets.into()), nulls.finish(), items))
}

/// Refuses a size that would exhaust the memory.
pub fn length(wanted: i128) -> Result<usize> {
    if wanted > 1 << 28 {
        fail!(Data, "a result of {wanted} elements is too large");
    }
    Ok(wanted.max(0) as usize)
}

pub fn list(offsets: OffsetBuffer<i32>, nulls: Option<NullBuffer>, values: ArrayRef) -> Result<ArrayRef> {
    let element = Field::new("element", values.data_type().clone(), true);
    Ok(Arc::new(ListArray::try_new(element.into(), offsets, values, nulls)?))
}

pub fn take(values: &dyn Array, places: impl Into<UInt32Array>) -> Result<ArrayRef> {
    Ok(arrow::compute::take(values, &places.into(), None)?)
}

impl Call<'_> {
    pub fn column<A: Array>(&self, array: A) -> Column<A> {
        Column { step: usize::from(array.len() == self.rows), array }
    }

    pub fn text(&self, position: usize) -> Column<&StringViewArray> {
        self.column(self.args[position].as_string_view())
    }

    pub fn bytes(&self, position: usize) -> Column<&BinaryArray> {
        self.column(self.args[position].as_binary())
    }

    pub fn flag(&self, position: usize) -> Column<&BooleanArray> {
        self.column(self.args[position].as_boolean())
    }

    pub fn values<T: ArrowPrimitiveType>(&self, position: usize) -> Column<&PrimitiveArray<T>> {
        self.column(self.args[position].as_primitive())
    }

    pub fn int(&self, position: usize) -> Column<&PrimitiveArray<Int64Type>> {
        self.values(position)
    }

    pub fn list(&self, position: usize) -> Column<&ListArray> {
        self.column(self.args[position].as_list())
    }

    /// Where a row's value is in an argument.
    #[inline]
    pub fn place(&self, position: usize, row: usize) -> usize {
        if self.args[position].len() == self.rows { row } else { 0 }
    }

    /// With a value for every row.
    pub fn full(&self, position: usize) -> Result<ArrayRef> {
        let array = &self.args[position];
        if array.len() == self.rows { Ok(array.clone()) } else { take(array, vec![0u32; self.rows]) }
    }

    /// Whether none of the first arguments is null in a row.
    pub fn present(&self, count: usize) -> impl Fn(usize) -> bool + use<> {
        let nulls = self.args.iter().take(count).fold(None, |all, array| match array.logical_nulls() {
            Some(own) if own.len() == self.rows => NullBuffer::union(all.as_ref(), Some(&own)),
            Some(own) if own.null_count() > 0 => Some(NullBuffer::new_null(self.rows)),
            _ => all,
        });
        move |row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row))
    }

    /// A value for each row in which no argument is null; so too the other loops.
    pub fn each<T: ArrowPrimitiveType>(
        &self,
        mut value: impl FnMut(usize) -> Result<Option<T::Native>>,
    ) -> Result<ArrayRef> {
        let present = self.present(usize::MAX);
        let (mut values, mut nulls) = (Vec::with_capacity(self.rows), NullBufferBuilder::new(self.rows));
        for row in 0..self.rows {
            let value = if present(row) { value(row)? } else { None };
            nulls.append(value.is_some());
            values.push(value.unwrap_or_default());
        }
        let array = PrimitiveArray::<T>::new(values.into(), nulls.finish());
        let is_typed = PrimitiveArray::<T>::is_compatible(self.gives);
        Ok(Arc::new(if is_typed { array.with_data_type(self.gives.clone()) } else { array }))
    }

    pub fn each_flag(&self, mut value: impl FnMut(usize) -> Result<Option<bool>>) -> Result<ArrayRef> {
        let present = self.present(usize::MAX);
        let flags = (0..self.rows).map(|row| if present(row) { value(row) } else { Ok(None) });
        Ok(Arc::new(flags.collect::<Result<BooleanArray>>()?))
    }

    pub fn each_bytes(&self, mut value: impl FnMut(usize) -> Result<Option<Vec<u8>>>) -> Result<ArrayRef> {
        let present = self.present(usize::MAX);
        let values = (0..self.rows).map(|row| if present(row) { value(row) } else { Ok(None) });
        Ok(Arc::new(values.collect::<Result<BinaryArray>>()?))
    }

    pub fn each_text(&self, mut write: impl FnMut(usize, &mut String) -> Result<bool>) -> Result<ArrayRef> {
        let present = self.present(usize::MAX);
        strings(self.rows, |row, text| Ok(present(row) && write(row, text)?))
    }

    pub fn each_texts(&self, mut fill: impl FnMut(usize, &mut StringViewBuilder) -> Result<bool>) -> Result<ArrayRef> {
        let (present, mut lists) = (self.present(usize::MAX), ListBuilder::new(StringViewBuilder::new()));
        for row in 0..self.rows {
            let is_valid = present(row) && fill(row, lists.values())?;
            lists.append(is_valid);
        }
        Ok(Arc::new(lists.finish()))
    }
}
