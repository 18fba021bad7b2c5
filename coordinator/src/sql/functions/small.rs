//! Functions of a few lines each: checked sums, row checks, array indexes and the like.

use super::{AS_TEXT, NEGATE, like_arguments, text};
use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::datatypes::{DataType, Float64Type, Int64Type, TimeUnit};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::Result as PlanResult;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, lit,
};
use dredge_common::{Error, Kind, Result, fail};
use std::sync::Arc;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Purpose {
    /// DataFusion's sums wrap around. Values that could overflow are summed in 256 bits instead, which
    /// no Spark type has, so `SumResult` knows to narrow them again.
    SumInput,
    SumResult,
    /// Anything but a decimal is averaged as a double.
    AverageInput,
    /// Gives a quotient the type of an average, which follows from that of the sum.
    Average,
    /// Casts to a string, unless the value is binary.
    AsText,
    Initcap,
    ParseTime,
    /// Of a double.
    Round,
    /// Reads a string as a time.
    Temporal,
    /// Unlike DataFusion's minus, it does not wrap around.
    Negate,
    Check,
    Index,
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
    [SumInput, SumResult, AverageInput, Average, AsText, Initcap, ParseTime, Round, Temporal, Negate, Check, Index]
        .map(function)
        .into()
}

/// `value`, or an error with `message` and the named values of the first row for which `holds` is not.
pub fn check(value: Expr, holds: Expr, message: String, values: Vec<(String, Expr)>) -> Expr {
    let values = values.into_iter().flat_map(|(name, value)| [lit(name), value]);
    function(Purpose::Check).call([value, holds, lit(message)].into_iter().chain(values).collect())
}

pub fn round(number: Expr, digits: Expr) -> Expr {
    function(Purpose::Round).call(vec![number, datafusion::logical_expr::cast(digits, DataType::Int64)])
}

/// DataFusion's index for Spark's, which must lie within the array.
pub fn index(array: Expr, index: Expr) -> Expr {
    function(Purpose::Index).call(vec![array, datafusion::logical_expr::cast(index, DataType::Int64)])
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

fn run_index(arguments: &[ArrayRef]) -> Result<ArrayRef> {
    let lists = arguments[0].as_list::<i32>();
    let shifted = |(row, index): (usize, Option<i64>)| match index.filter(|_| lists.is_valid(row)) {
        Some(index) if !(0..lists.value_length(row).into()).contains(&index) => {
            fail!(Data, "the index {index} is outside an array of {} elements", lists.value_length(row))
        }
        index => Ok(index.map(|index| index + 1)),
    };
    Ok(Arc::new(
        arguments[1].as_primitive::<Int64Type>().iter().enumerate().map(shifted).collect::<Result<Int64Array>>()?,
    ))
}

impl ScalarUDFImpl for Small {
    fn name(&self) -> &str {
        match self.purpose {
            Purpose::SumInput => "dredge_sum_input",
            Purpose::SumResult => "dredge_sum_result",
            Purpose::Temporal => "dredge_temporal",
            Purpose::AverageInput => "dredge_average_input",
            Purpose::Average => "dredge_average",
            Purpose::AsText => AS_TEXT,
            Purpose::Initcap => "dredge_initcap",
            Purpose::ParseTime => "dredge_parse_time",
            Purpose::Round => "dredge_round",
            Purpose::Negate => NEGATE,
            Purpose::Check => "dredge_check",
            Purpose::Index => "dredge_index",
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
            (Purpose::Average, _) if let Some(DataType::Decimal128(precision, scale)) = types.get(1) => {
                DataType::Decimal128(if *precision == 38 { 38 } else { precision - 6 }, (scale + 4).min(38))
            }
            (Purpose::AsText, kind) if !kind.is_binary() => DataType::Utf8View,
            (Purpose::Index, _) => DataType::Int64,
            (Purpose::SumInput, DataType::Int64) => DataType::Decimal256(WIDE_INTEGER - 10, 0),
            (Purpose::SumInput, DataType::Decimal128(29.., scale)) => DataType::Decimal256(WIDE_INTEGER, *scale),
            (Purpose::SumInput | Purpose::Negate, kind) if kind.is_string() || kind.is_null() => DataType::Float64,
            (Purpose::SumResult, DataType::Decimal256(WIDE_INTEGER, _)) => DataType::Int64,
            (Purpose::SumResult, DataType::Decimal256(_, scale)) => DataType::Decimal128(38, *scale),
            (Purpose::Temporal, kind) if kind.is_string() || kind.is_null() => {
                DataType::Timestamp(TimeUnit::Microsecond, None)
            }
            (_, kind) => kind.clone(),
        })
    }

    fn simplify(&self, mut arguments: Vec<Expr>, context: &SimplifyContext) -> PlanResult<ExprSimplifyResult> {
        let have = context.get_data_type(&arguments[0])?;
        Ok(match self.purpose {
            Purpose::SumInput | Purpose::SumResult | Purpose::Temporal | Purpose::AverageInput | Purpose::AsText
                if self.return_type(std::slice::from_ref(&have))? == have =>
            {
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
            Purpose::Check => return Err(broken_check(&arguments()?[1..])?.into()),
            Purpose::Negate => {
                arrow::compute::kernels::numeric::neg(&super::cast::convert(&arguments()?[0], call.return_type())?)?
            }
            Purpose::Index => run_index(&arguments()?)?,
            Purpose::SumResult => super::cast::convert(&arguments()?[0], call.return_type())
                .map_err(|error| error.within("arithmetic overflow in sum"))?,
            Purpose::Initcap => text::initcap(&arguments()?[0]),
            Purpose::ParseTime => {
                let ColumnarValue::Scalar(pattern) = &call.args[1] else {
                    fail!(Request, "a time's pattern must be a literal")
                };
                text::parse_times(&arguments()?[0], &pattern.to_string())?
            }
            Purpose::Round => {
                let arguments = arguments()?;
                let (numbers, digits) =
                    (arguments[0].as_primitive::<Float64Type>(), arguments[1].as_primitive::<Int64Type>());
                Arc::new(arrow::compute::binary::<_, _, _, Float64Type>(numbers, digits, text::round)?)
            }
            Purpose::SumInput | Purpose::Temporal | Purpose::AverageInput | Purpose::Average | Purpose::AsText => {
                super::cast::convert(&arguments()?[0], call.return_type())?
            }
        };
        like_arguments(result, &call.args)
    }
}
