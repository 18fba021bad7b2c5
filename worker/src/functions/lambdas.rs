//! The functions that take a lambda. Each evaluates it on the elements of a whole batch at once.

use super::call::{list, lists, span, take};
use super::cast::cast;
use super::types::{element, list_of};
use arrow::array::{Array, ArrayRef, AsArray, Int32Array, ListArray, new_null_array};
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::Result as PlanResult;
use datafusion::logical_expr::{
    ColumnarValue, HigherOrderFunctionArgs, HigherOrderReturnFieldArgs, HigherOrderSignature, HigherOrderUDF,
    HigherOrderUDFImpl, LambdaArgument, LambdaParametersProgress, ValueOrLambda, Volatility,
};
use dredge_common::{Result, fail};
use std::sync::Arc;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Purpose {
    Transform,
    Filter,
    /// Takes a first value between the array and the lambda.
    Fold,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Function {
    name: &'static str,
    purpose: Purpose,
    /// Whether the lambda takes the fields of an element, not the element and its index.
    spreads: bool,
    signature: HigherOrderSignature,
}

pub fn with_lambdas() -> impl Iterator<Item = HigherOrderUDF> {
    let functions = [
        ("transform", Purpose::Transform, false),
        ("filter", Purpose::Filter, false),
        ("dredge_transform_fields", Purpose::Transform, true),
        ("dredge_filter_fields", Purpose::Filter, true),
        ("dredge_fold", Purpose::Fold, false),
    ];
    functions.into_iter().map(|(name, purpose, spreads)| {
        let signature = HigherOrderSignature::variadic_any(Volatility::Immutable);
        HigherOrderUDF::new_from_impl(Function { name, purpose, spreads, signature })
    })
}

/// For the elements of these rows, which the lambda may read the columns of.
fn apply(lambda: &LambdaArgument, parameters: &[ArrayRef], rows: &[u32]) -> Result<ArrayRef> {
    let getters: Vec<_> = parameters.iter().map(|values| move || Ok(values.clone())).collect();
    let getters: Vec<&dyn Fn() -> PlanResult<ArrayRef>> = getters.iter().map(|getter| getter as _).collect();
    let spread = |columns: &[ArrayRef]| columns.iter().map(|column| Ok(take(column, rows.to_vec())?)).collect();
    Ok(lambda.evaluate(&getters, spread)?.into_array(rows.len())?)
}

/// Takes in the first element of every row, then the second of those that have one, and so on.
fn fold(arrays: &ListArray, mut values: ArrayRef, lambda: &LambdaArgument) -> Result<ArrayRef> {
    let (kind, null) = (values.data_type().clone(), new_null_array(values.data_type(), 1));
    let mut rows: Vec<u32> = (0..arrays.len() as u32).filter(|row| arrays.is_valid(*row as usize)).collect();
    let (mut finished, mut picks) = (vec![null], vec![(0, 0); arrays.len()]);
    values = take(&values, rows.clone())?;
    for index in 0.. {
        let next = |row: u32| span(arrays.value_offsets(), row as usize).nth(index).map(|at| at as u32);
        let (going, done): (Vec<u32>, Vec<u32>) =
            (0..rows.len() as u32).partition(|at| next(rows[*at as usize]).is_some());
        done.iter().enumerate().for_each(|(place, at)| picks[rows[*at as usize] as usize] = (finished.len(), place));
        finished.push(take(&values, done)?);
        rows = going.iter().map(|at| rows[*at as usize]).collect();
        if rows.is_empty() {
            break;
        }
        let elements = take(arrays.values(), rows.iter().map(|row| next(*row)).collect::<Vec<_>>())?;
        values = cast(&apply(lambda, &[take(&values, going)?, elements], &rows)?, &kind, false)?;
    }
    Ok(arrow::compute::interleave(&finished.iter().map(|part| &**part).collect::<Vec<_>>(), &picks)?)
}

impl Function {
    fn run(&self, call: &HigherOrderFunctionArgs) -> Result<ArrayRef> {
        let (arrays, first, lambda) = match &call.args[..] {
            [ValueOrLambda::Value(arrays), ValueOrLambda::Lambda(lambda)] => (arrays, None, lambda),
            [ValueOrLambda::Value(arrays), ValueOrLambda::Value(first), ValueOrLambda::Lambda(lambda)] => {
                (arrays, Some(first), lambda)
            }
            _ => fail!(Request, "it takes an array and a lambda"),
        };
        let arrays = arrays.to_array(call.number_rows)?;
        let Some(arrays) = arrays.as_list_opt::<i32>() else {
            return Ok(new_null_array(call.return_type(), call.number_rows));
        };
        if let Some(first) = first {
            return fold(arrays, first.to_array(call.number_rows)?, lambda);
        }
        let (offsets, nulls, places) = lists(arrays.len(), |row, out| {
            out.extend(span(arrays.value_offsets(), row).zip(0..).map(|(at, index)| (row as u32, (at as u32, index))));
            Ok(arrays.is_valid(row))
        })?;
        let (rows, (places, indexes)): (Vec<u32>, (Vec<u32>, Vec<i32>)) = places.into_iter().unzip();
        let elements = take(arrays.values(), places)?;
        let parameters = match elements.as_struct_opt().filter(|_| self.spreads) {
            Some(structs) => structs.columns().to_vec(),
            None => vec![elements.clone(), Arc::new(Int32Array::from(indexes))],
        };
        let results = apply(lambda, &parameters, &rows)?;
        if self.purpose == Purpose::Transform {
            return list(offsets, nulls, results);
        }
        let Some(tests) = results.as_boolean_opt() else { fail!(Request, "the lambda must give true or false") };
        let (offsets, nulls, kept) = lists(arrays.len(), |row, out| {
            out.extend(span(&offsets, row).filter(|at| tests.is_valid(*at) && tests.value(*at)).map(|at| at as u32));
            Ok(arrays.is_valid(row))
        })?;
        list(offsets, nulls, take(&elements, kept)?)
    }
}

impl HigherOrderUDFImpl for Function {
    fn name(&self) -> &str {
        self.name
    }

    fn signature(&self) -> &HigherOrderSignature {
        &self.signature
    }

    fn lambda_parameters(
        &self,
        _: usize,
        fields: &[ValueOrLambda<FieldRef, Option<FieldRef>>],
    ) -> PlanResult<LambdaParametersProgress> {
        let value = |position: usize| match fields.get(position) {
            Some(ValueOrLambda::Value(field)) => Some(field.data_type().clone()),
            _ => None,
        };
        let kinds = match (value(0).as_ref().and_then(element), value(1)) {
            (Some(element), Some(first)) if self.purpose == Purpose::Fold => vec![first, element],
            (Some(DataType::Struct(fields)), None) if self.spreads => {
                fields.iter().map(|field| field.data_type().clone()).collect()
            }
            (Some(element), None) if fields.len() == 2 => vec![element, DataType::Int32],
            _ => fail!(Request, "{} takes an array and a lambda", self.name),
        };
        Ok(LambdaParametersProgress::Complete(vec![
            kinds.into_iter().map(|kind| Field::new("", kind, true).into()).collect(),
        ]))
    }

    fn return_field_from_args(&self, arguments: HigherOrderReturnFieldArgs) -> PlanResult<FieldRef> {
        let kind = match (self.purpose, arguments.arg_fields) {
            (Purpose::Transform, [_, ValueOrLambda::Lambda(result)]) => list_of(result.data_type().clone()),
            (Purpose::Filter, [ValueOrLambda::Value(arrays), _]) => {
                list_of(element(arrays.data_type()).unwrap_or(DataType::Null))
            }
            (Purpose::Fold, [_, ValueOrLambda::Value(first), ValueOrLambda::Lambda(next)]) => {
                if super::spark_name(first.data_type()) != super::spark_name(next.data_type()) {
                    let wanted = super::spark_name(next.data_type());
                    fail!(Request, "the first value of aggregate must have the lambda's type, {wanted}");
                }
                first.data_type().clone()
            }
            _ => fail!(Request, "{} takes an array and a lambda", self.name),
        };
        Ok(Field::new(self.name, kind, true).into())
    }

    fn invoke_with_args(&self, call: HigherOrderFunctionArgs) -> PlanResult<ColumnarValue> {
        Ok(ColumnarValue::Array(self.run(&call).map_err(|error| error.within(self.name))?))
    }
}
