//! NOT NULL, at every depth.

use arrow::array::{Array, ArrayRef, AsArray, UInt32Array};
use dredge_common::schema::{Column, Type};
use dredge_common::{Result, fail};

pub fn check_not_null(column: &Column, array: &ArrayRef) -> Result<()> {
    check(&column.field.name, &column.field.kind, column.field.nullable, array)
}

fn is_constrained(kind: &Type) -> bool {
    kind.contains(&|kind| match kind {
        Type::Struct(fields) => fields.iter().any(|field| !field.nullable),
        Type::Array { nullable, .. } | Type::Map { nullable, .. } => !nullable,
        _ => false,
    })
}

fn check(name: &str, kind: &Type, nullable: bool, array: &ArrayRef) -> Result<()> {
    if !nullable && array.logical_null_count() > 0 {
        fail!(Data, "column `{name}` is NOT NULL, but a row has null there");
    }
    if !is_constrained(kind) {
        return Ok(());
    }
    // Taking also drops the elements that a slice of a list no longer reaches.
    let rows: UInt32Array = (0..array.len() as u32).filter(|row| array.is_valid(*row as usize)).collect();
    let present = arrow::compute::take(array, &rows, None)?;
    match kind {
        Type::Struct(fields) => fields.iter().zip(present.as_struct().columns()).try_for_each(|(field, part)| {
            // As in Delta Spark, a null struct makes its NOT NULL fields null.
            let name = format!("{name}.{}", field.name);
            if !field.nullable && array.null_count() > 0 {
                fail!(Data, "column `{name}` is NOT NULL, but a row has null there");
            }
            check(&name, &field.kind, field.nullable, part)
        }),
        Type::Array { element, nullable } => {
            check(&format!("{name}.element"), element, *nullable, present.as_list::<i32>().values())
        }
        Type::Map { value, nullable, .. } => {
            check(&format!("{name}.value"), value, *nullable, present.as_map().values())
        }
        _ => Ok(()),
    }
}
