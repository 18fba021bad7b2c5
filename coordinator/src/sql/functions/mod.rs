//! The functions that give DataFusion Spark's ANSI behaviour: an overflow or a value that does not
//! fit is an error, never another value. They are known by name, so plans that use them serialise.

mod arithmetic;
mod cast;
mod fingerprint;
mod operators;
mod small;
mod text;

pub use cast::{assign, cast};
pub use small::{check, round};

use arrow::array::ArrayRef;
use datafusion::common::ScalarValue;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::ColumnarValue;
use datafusion::logical_expr::planner::ExprPlanner;
use dredge_common::Result;
use std::sync::Arc;

pub const CAST: &str = "dredge_cast";
pub const TRY_CAST: &str = "dredge_try_cast";
pub const NEGATE: &str = "dredge_negate";
pub const DIVISIONS: [&str; 3] = ["dredge_divide", "dredge_remainder", "dredge_div"];
pub const AS_TEXT: &str = "dredge_as_text";

pub fn register(state: &mut SessionState) -> Result<()> {
    datafusion_spark::register_all(state)?;
    for function in crate::write::struct_functions() {
        state.register_udf(Arc::new(function))?;
    }
    for function in
        arithmetic::all().into_iter().chain(cast::all()).chain(small::all()).chain([fingerprint::function()])
    {
        state.register_udf(Arc::new(function))?;
    }
    Ok(())
}

/// These go before DataFusion's own.
pub fn planners() -> [Arc<dyn ExprPlanner>; 2] {
    [Arc::new(operators::Operators), Arc::new(datafusion_spark::planner::SparkFunctionPlanner)]
}

/// A result that is one value if all the arguments were.
fn like_arguments(result: ArrayRef, arguments: &[ColumnarValue]) -> datafusion::common::Result<ColumnarValue> {
    match arguments.iter().all(|argument| matches!(argument, ColumnarValue::Scalar(_))) {
        true => ScalarValue::try_from_array(&result, 0).map(ColumnarValue::Scalar),
        false => Ok(ColumnarValue::Array(result)),
    }
}
