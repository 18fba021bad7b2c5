//! The functions that give DataFusion Spark's ANSI behaviour: an overflow or a value that does not
//! fit is an error, never another value. They are known by name, so plans that use them serialise.

mod arithmetic;
mod cast;
mod extremes;
mod fingerprint;
mod operators;
mod small;

pub use arithmetic::Operation;
pub use cast::{assign, cast};
pub use operators::{Operators, SETTLE};
pub use small::{check, nullable};

use arrow::array::ArrayRef;
use datafusion::common::ScalarValue;
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::planner::ExprPlanner;
use datafusion::logical_expr::{ColumnarValue, Expr};
use dredge_common::{Error, Result};
use dredge_worker::functions::{Kernel, with_lambdas};
use std::sync::Arc;

pub const CAST: &str = "dredge_cast";
pub const TRY_CAST: &str = "dredge_try_cast";
pub const NEGATE: &str = "dredge_negate";
pub const DIVISIONS: [&str; 3] = ["dredge_divide", "dredge_remainder", "dredge_div"];
pub const AS_TEXT: &str = "dredge_as_text";

pub fn register(state: &mut SessionState) -> Result<()> {
    datafusion_spark::register_all(state)?;
    for kernel in Kernel::all() {
        state.register_udf(Arc::new(kernel.function()))?;
    }
    for function in with_lambdas() {
        state.register_higher_order_function(Arc::new(function))?;
    }
    for function in crate::write::struct_functions() {
        state.register_udf(Arc::new(function))?;
    }
    for function in arithmetic::all()
        .into_iter()
        .chain(cast::all())
        .chain(small::all())
        .chain(extremes::all())
        .chain([fingerprint::function()])
    {
        state.register_udf(Arc::new(function))?;
    }
    Ok(())
}

/// These go before DataFusion's own.
pub fn planners() -> [Arc<dyn ExprPlanner>; 1] {
    [Arc::new(datafusion_spark::planner::SparkFunctionPlanner)]
}

/// A call of a kernel that needs no time zone.
pub fn kernel(name: &str, arguments: Vec<Expr>) -> Result<Expr> {
    let kernel = Kernel::named(name).ok_or_else(|| Error::internal(format!("there is no kernel {name}")))?;
    Ok(kernel.function().call(arguments))
}

/// A result that is one value if all the arguments were.
fn like_arguments(result: ArrayRef, arguments: &[ColumnarValue]) -> datafusion::common::Result<ColumnarValue> {
    match arguments.iter().all(|argument| matches!(argument, ColumnarValue::Scalar(_))) {
        true => ScalarValue::try_from_array(&result, 0).map(ColumnarValue::Scalar),
        false => Ok(ColumnarValue::Array(result)),
    }
}
