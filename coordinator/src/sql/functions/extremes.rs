//! What `min` and `max` compare. DataFusion's get NaN, the infinities and a struct's null fields wrong, so
//! floats go into them as integers of the same order, and nested values as bytes.

use super::like_arguments;
use arrow::array::{Array, ArrayRef, AsArray, BinaryArray, new_null_array};
use arrow::datatypes::{DataType, Float32Type, Float64Type, Int32Type, Int64Type};
use arrow::row::{RowConverter, SortField};
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, lit,
};
use dredge_worker::functions::with_one_nan;
use std::sync::Arc;

/// From a value to its key, or from a key and something of the value's type to the value.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Key {
    name: &'static str,
    signature: Signature,
}

pub fn all() -> [ScalarUDF; 2] {
    [("dredge_extreme_input", 1), ("dredge_extreme_result", 2)]
        .map(|(name, count)| Key { name, signature: Signature::any(count, Volatility::Immutable) }.into())
}

/// Takes the bits of a float to an integer of the same order, and back.
fn flipped(bits: i64) -> i64 {
    bits ^ (bits >> 63 & i64::MAX)
}

fn flipped_narrow(bits: i32) -> i32 {
    bits ^ (bits >> 31 & i32::MAX)
}

fn converter(kind: &DataType) -> Result<RowConverter> {
    Ok(RowConverter::new(vec![SortField::new(kind.clone())])?)
}

fn converted(array: &ArrayRef, wanted: &DataType) -> Result<ArrayRef> {
    let array = with_one_nan(array.clone());
    Ok(match (array.data_type(), wanted) {
        (DataType::Float32, DataType::Int32) => {
            Arc::new(array.as_primitive::<Float32Type>().unary::<_, Int32Type>(|x| flipped_narrow(x.to_bits() as i32)))
        }
        (DataType::Float64, DataType::Int64) => {
            Arc::new(array.as_primitive::<Float64Type>().unary::<_, Int64Type>(|x| flipped(x.to_bits() as i64)))
        }
        (DataType::Int32, DataType::Float32) => {
            let value = |key| f32::from_bits(flipped_narrow(key) as u32);
            Arc::new(array.as_primitive::<Int32Type>().unary::<_, Float32Type>(value))
        }
        (DataType::Int64, DataType::Float64) => {
            let value = |key| f64::from_bits(flipped(key) as u64);
            Arc::new(array.as_primitive::<Int64Type>().unary::<_, Float64Type>(value))
        }
        (kind, DataType::Binary) if kind.is_nested() => {
            let rows = converter(kind)?.convert_columns(std::slice::from_ref(&array))?;
            Arc::new((0..array.len()).map(|row| array.is_valid(row).then(|| rows.row(row))).collect::<BinaryArray>())
        }
        (DataType::Binary, kind) if kind.is_nested() => {
            let converter = converter(kind)?;
            let (parser, null) = (converter.parser(), converter.convert_columns(&[new_null_array(kind, 1)])?);
            let rows = array.as_binary::<i32>().iter().map(|key| key.map_or(null.row(0), |key| parser.parse(key)));
            converter.convert_rows(rows)?.swap_remove(0)
        }
        _ => array.clone(),
    })
}

impl ScalarUDFImpl for Key {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(match types {
            [DataType::Float32] => DataType::Int32,
            [DataType::Float64] => DataType::Int64,
            [DataType::Struct(_) | DataType::List(_)] => DataType::Binary,
            _ => types.last().cloned().unwrap_or(DataType::Null),
        })
    }

    fn simplify(&self, mut arguments: Vec<Expr>, context: &SimplifyContext) -> Result<ExprSimplifyResult> {
        let types = arguments.iter().map(|argument| context.get_data_type(argument)).collect::<Result<Vec<_>>>()?;
        let wanted = self.return_type(&types)?;
        Ok(if wanted == types[0] {
            ExprSimplifyResult::Simplified(arguments.swap_remove(0))
        } else if arguments.get(1).is_some_and(|kind| kind.as_literal().is_none()) {
            // The aggregate that gave the type need not be computed.
            arguments[1] = lit(ScalarValue::try_from(wanted)?);
            let [_, result] = all();
            ExprSimplifyResult::Simplified(result.call(arguments))
        } else {
            ExprSimplifyResult::Original(arguments)
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        like_arguments(converted(&call.args[0].to_array(1)?, call.return_type())?, &call.args[..1])
    }
}
