//! Functions of a few lines each: checked sums, row checks and the like.

use super::arithmetic::{Operation, decimal};
use super::{AS_TEXT, NEGATE, like_arguments};
use arrow::array::{ArrayRef, AsArray};
use arrow::compute::kernels::numeric;
use arrow::datatypes::DataType;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::{Result as PlanResult, ScalarValue};
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, lit,
};
use dredge_common::{Error, Kind, Result, fail};
use dredge_worker::functions::{convert, with_one_nan};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Purpose {
    /// DataFusion's sums wrap around. Values that could overflow are summed in 256 bits instead, which
    /// no Spark type has, so `SumResult` knows to narrow them again.
    SumInput,
    SumResult,
    /// Anything but a decimal is averaged as a double.
    AverageInput,
    /// Divides a sum by a count. The third argument only has the type of the values.
    Average,
    /// Casts to a string, unless the value is binary.
    AsText,
    /// Unlike DataFusion's minus, it does not wrap around.
    Negate,
    Check,
    /// Gives its argument, and hides from DataFusion that its column has no nulls.
    Nullable,
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Small {
    purpose: Purpose,
    signature: Signature,
}

fn function(purpose: Purpose) -> ScalarUDF {
    // A check must run where it is put, even if its arguments are constants.
    let volatility = if purpose == Purpose::Check { Volatility::Volatile } else { Volatility::Immutable };
    Small { purpose, signature: Signature::variadic_any(volatility) }.into()
}

pub fn all() -> Vec<ScalarUDF> {
    use Purpose::*;
    [SumInput, SumResult, AverageInput, Average, AsText, Negate, Check, Nullable].map(function).into()
}

/// `value`, or an error with `message` and the named values of the first row for which `holds` is not.
pub fn check(value: Expr, holds: Expr, message: String, values: Vec<(String, Expr)>) -> Expr {
    let values = values.into_iter().flat_map(|(name, value)| [lit(name), value]);
    function(Purpose::Check).call([value, holds, lit(message)].into_iter().chain(values).collect())
}

pub fn nullable(value: Expr) -> Expr {
    function(Purpose::Nullable).call(vec![value])
}

/// The precision of the widened sum of BIGINTs; that of decimals is 10 more.
const WIDE_INTEGER: u8 = 40;

fn broken_check(arguments: &[ArrayRef]) -> Result<Error> {
    let row = arguments[0].as_boolean().iter().position(|holds| holds != Some(true)).unwrap_or(0);
    let shown = |array: &ArrayRef| {
        Ok(ArrayFormatter::try_new(array, &FormatOptions::new().with_null("null"))?.value(row).to_string())
    };
    let texts = arguments[1..].iter().map(shown).collect::<Result<Vec<_>>>()?;
    let values: Vec<String> = texts[1..].chunks(2).map(|pair| pair.join(" = ")).collect();
    Ok(Error::new(
        Kind::Data,
        format!("{}{}{}", texts[0], if values.is_empty() { "" } else { ": " }, values.join(", ")),
    ))
}

fn average(arguments: &[ArrayRef], wanted: &DataType) -> Result<ArrayRef> {
    let [sums, counts, _] = arguments else { fail!(Request, "an average takes a sum, a count and a type") };
    Ok(match wanted {
        DataType::Decimal128(precision, scale) => {
            let operands = [sums.clone(), convert(counts, &DataType::Decimal128(20, 0))?];
            decimal(Operation::Divide, &operands, (*precision, *scale))?
        }
        _ => with_one_nan(numeric::div(sums, &convert(counts, wanted)?)?),
    })
}

impl ScalarUDFImpl for Small {
    fn name(&self) -> &str {
        match self.purpose {
            Purpose::SumInput => "dredge_sum_input",
            Purpose::SumResult => "dredge_sum_result",
            Purpose::AverageInput => "dredge_average_input",
            Purpose::Average => "dredge_average",
            Purpose::AsText => AS_TEXT,
            Purpose::Negate => NEGATE,
            Purpose::Check => "dredge_check",
            Purpose::Nullable => "dredge_nullable",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> PlanResult<DataType> {
        Ok(match (self.purpose, &types[0]) {
            (Purpose::Check, _) if types.get(1) != Some(&DataType::Boolean) => {
                fail!(Request, "a condition must be true or false")
            }
            (Purpose::AverageInput, kind) if !kind.is_decimal() => DataType::Float64,
            (Purpose::Average, _) if let Some(DataType::Decimal128(precision, scale)) = types.get(2) => {
                DataType::Decimal128((precision + 4).min(38), (scale + 4).min(38))
            }
            (Purpose::AsText, kind) if !kind.is_binary() => DataType::Utf8View,
            (Purpose::SumInput, DataType::Int64) => DataType::Decimal256(WIDE_INTEGER - 10, 0),
            (Purpose::SumInput, DataType::Decimal128(29.., scale)) => DataType::Decimal256(WIDE_INTEGER, *scale),
            (Purpose::SumInput | Purpose::Negate, kind) if kind.is_string() || kind.is_null() => DataType::Float64,
            (Purpose::SumResult, DataType::Decimal256(WIDE_INTEGER, _)) => DataType::Int64,
            (Purpose::SumResult, DataType::Decimal256(_, scale)) => DataType::Decimal128(38, *scale),
            (_, kind) => kind.clone(),
        })
    }

    fn simplify(&self, mut arguments: Vec<Expr>, context: &SimplifyContext) -> PlanResult<ExprSimplifyResult> {
        let have = context.get_data_type(&arguments[0])?;
        Ok(match self.purpose {
            // The aggregate that gave the type need not be computed.
            Purpose::Average if arguments.get(2).is_some_and(|kind| kind.as_literal().is_none()) => {
                arguments[2] = lit(ScalarValue::try_from(context.get_data_type(&arguments[2])?)?);
                ExprSimplifyResult::Simplified(function(self.purpose).call(arguments))
            }
            Purpose::Average | Purpose::Negate | Purpose::Check | Purpose::Nullable => {
                ExprSimplifyResult::Original(arguments)
            }
            _ if self.return_type(std::slice::from_ref(&have))? == have => {
                ExprSimplifyResult::Simplified(arguments.swap_remove(0))
            }
            _ => ExprSimplifyResult::Original(arguments),
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> PlanResult<ColumnarValue> {
        let arguments = || ColumnarValue::values_to_arrays(&call.args);
        let result = match self.purpose {
            Purpose::Check
                if call.number_rows == 0
                    || call.args[1].to_array(1)?.as_boolean().iter().all(|holds| holds == Some(true)) =>
            {
                return Ok(call.args[0].clone());
            }
            Purpose::Nullable => return Ok(call.args[0].clone()),
            Purpose::Check => return Err(broken_check(&arguments()?[1..])?.into()),
            Purpose::Negate => with_one_nan(numeric::neg(&convert(&arguments()?[0], call.return_type())?)?),
            Purpose::Average => average(&arguments()?, call.return_type())?,
            Purpose::SumResult => convert(&arguments()?[0], call.return_type())
                .map_err(|error| error.within("arithmetic overflow in sum"))?,
            Purpose::SumInput | Purpose::AverageInput | Purpose::AsText => {
                convert(&arguments()?[0], call.return_type())?
            }
        };
        like_arguments(result, &call.args)
    }
}
