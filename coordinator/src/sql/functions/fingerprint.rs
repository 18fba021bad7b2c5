//! `dredge_fingerprint(…)`: the hash of its arguments by which `dredge verify` compares rows.

use super::like_arguments;
use arrow::array::Int64Array;
use arrow::datatypes::DataType;
use datafusion::common::Result as PlanResult;
use datafusion::logical_expr::{ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility};
use std::sync::Arc;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Fingerprint(Signature);

pub fn function() -> ScalarUDF {
    Fingerprint(Signature::variadic_any(Volatility::Immutable)).into()
}

impl ScalarUDFImpl for Fingerprint {
    fn name(&self) -> &str {
        "dredge_fingerprint"
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, _: &[DataType]) -> PlanResult<DataType> {
        Ok(DataType::Int64)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> PlanResult<ColumnarValue> {
        let columns = ColumnarValue::values_to_arrays(&call.args)?;
        let hashes = dredge_common::fingerprint::of_rows(&columns, columns.first().map_or(0, |column| column.len()))?;
        like_arguments(Arc::new(Int64Array::from_iter_values(hashes.into_iter().map(u64::cast_signed))), &call.args)
    }
}
