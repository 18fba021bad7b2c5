//! CHAR and VARCHAR. The log has them as strings, and a note on the column spells its declared type.

use arrow::array::{Array, ArrayRef, AsArray, StringViewArray, UInt32Array, make_array};
use arrow::datatypes::DataType;
use datafusion::common::Result as PlanResult;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, lit,
};
use dredge_common::schema::{Field, Type};
use dredge_common::{Error, Result, fail};
use std::borrow::Cow;
use std::sync::Arc;

/// A key of a column's metadata.
pub const BOUNDED_TEXT: &str = "__CHAR_VARCHAR_TYPE_STRING";

/// `char` or `varchar`, and its length.
type Limit<'a> = (&'a str, usize);

/// One for each string within a declared type, in order.
fn limits(declared: &str) -> Vec<Option<Limit<'_>>> {
    let types = declared.split(['<', '>', ',']).filter_map(|part| part.rsplit(':').next());
    let limits = types.filter_map(|text| match text.strip_suffix(')').and_then(|text| text.split_once('(')) {
        Some((kind @ ("char" | "varchar"), length)) => Some(Some((kind, length.parse().ok()?))),
        _ => (text == "string").then_some(None),
    });
    limits.collect()
}

fn count_strings(kind: &Type) -> usize {
    match kind {
        Type::String => 1,
        Type::Struct(fields) => fields.iter().map(|field| count_strings(&field.kind)).sum(),
        other => other.parts().into_iter().map(|(_, part)| count_strings(part)).sum(),
    }
}

/// Spark heeds the note only on a column, and only if it describes the whole column.
pub fn check_enforceable(field: &Field, is_column: bool) -> Result<()> {
    match field.note(BOUNDED_TEXT) {
        Some(declared) if !is_column || limits(declared).len() != count_strings(&field.kind) => {
            fail!(Unsupported, "dredge cannot enforce {declared} on the nested `{}`; use STRING", field.name)
        }
        _ => Ok(()),
    }
}

/// A value of the column's type, as the column stores it.
pub fn fitted(value: Expr, field: &Field) -> Expr {
    match field.note(BOUNDED_TEXT) {
        Some(declared) => function().call(vec![value, lit(declared), lit(&field.name)]),
        None => value,
    }
}

/// Spaces beyond the limit are cut off, and a CHAR is padded up to it.
fn fit_text<'a>(text: &'a str, (kind, length): Limit) -> Result<Cow<'a, str>> {
    Ok(match text.char_indices().nth(length) {
        Some((end, _)) if text[end..].bytes().all(|byte| byte == b' ') => text[..end].into(),
        Some(_) => fail!(Data, "a value is too long for {kind}({length}): '{text}'"),
        None if kind == "char" => [text, &" ".repeat(length - text.chars().count())].concat().into(),
        None => text.into(),
    })
}

fn fit(array: ArrayRef, limits: &mut std::slice::Iter<Option<Limit>>) -> Result<ArrayRef> {
    if let Some(texts) = array.as_string_view_opt() {
        let Some(Some(limit)) = limits.next() else { return Ok(array) };
        let fitted = texts.iter().map(|text| text.map(|text| fit_text(text, *limit)).transpose());
        return Ok(Arc::new(fitted.collect::<Result<StringViewArray>>()?));
    } else if !array.data_type().is_nested() {
        return Ok(array);
    }
    // Taking leaves out what lies below a null, or beyond a slice.
    let rows: UInt32Array = (0..array.len()).map(|row| array.is_valid(row).then_some(row as u32)).collect();
    let data = arrow::compute::take(&array, &rows, None)?.to_data();
    let parts = data.child_data().iter().map(|part| Ok(fit(make_array(part.clone()), limits)?.to_data()));
    let parts = parts.collect::<Result<_>>()?;
    Ok(make_array(data.into_builder().child_data(parts).build()?))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Fit(Signature);

pub fn function() -> ScalarUDF {
    Fit(Signature::any(3, Volatility::Immutable)).into()
}

impl ScalarUDFImpl for Fit {
    fn name(&self) -> &str {
        "dredge_fit"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, types: &[DataType]) -> PlanResult<DataType> {
        Ok(types[0].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> PlanResult<ColumnarValue> {
        let [values, ColumnarValue::Scalar(declared), ColumnarValue::Scalar(name)] = &call.args[..] else {
            return Err(Error::internal("a declared type is not a constant").into());
        };
        let fitted = fit(values.to_array(call.number_rows)?, &mut limits(&declared.to_string()).iter());
        Ok(ColumnarValue::Array(fitted.map_err(|error| error.within(format!("column `{name}`")))?))
    }
}
