//! CAST, and the cast of a value that is stored in a column.
//!
//! The second argument of each function is a null of the wanted type. Only a cast that loses
//! nothing gives way to DataFusion's own, because DataFusion moves a cast to the other side of a comparison.

use super::text::{java_style, tidied};
use super::{CAST, TRY_CAST, like_arguments};
use arrow::array::{Array, ArrayRef, AsArray, StringViewArray, new_null_array};
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type, TimeUnit};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::{Result as PlanResult, ScalarValue};
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, lit,
};
use dredge_common::schema::{Matching, Type, conform_with};
use dredge_common::{Error, Kind, Result, fail};
use std::sync::Arc;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Mode {
    Strict,
    /// A value that does not fit becomes null.
    Lenient,
    /// The third argument names the column, for errors.
    Store(Matching),
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Cast {
    mode: Mode,
    signature: Signature,
}

fn function(mode: Mode) -> ScalarUDF {
    Cast { mode, signature: Signature::variadic_any(Volatility::Immutable) }.into()
}

pub fn all() -> Vec<ScalarUDF> {
    [Mode::Strict, Mode::Lenient, Mode::Store(Matching::Position), Mode::Store(Matching::Name)].map(function).into()
}

pub fn cast(value: Expr, kind: &DataType) -> Result<Expr> {
    Ok(function(Mode::Strict).call(vec![value, lit(ScalarValue::try_from(kind)?)]))
}

/// A value of type `have`, as the column `name` stores it.
pub fn assign(value: Expr, have: &DataType, name: &str, wanted: &DataType, matching: Matching) -> Result<Expr> {
    check_castable(have, wanted, matching).map_err(|error| error.within(format!("column `{name}`")))?;
    Ok(function(Mode::Store(matching)).call(vec![value, lit(ScalarValue::try_from(wanted)?), lit(name)]))
}

fn shown(kind: &DataType) -> String {
    Type::from_arrow(kind).map_or_else(|_| kind.to_string(), |kind| kind.to_string())
}

/// Refuses a cast that no value survives, or that would drop a struct's field.
fn check_castable(have: &DataType, wanted: &DataType, matching: Matching) -> Result<()> {
    let is_possible = match (have, wanted) {
        (DataType::Null, _) => true,
        (DataType::Struct(have), DataType::Struct(wanted)) if have.len() == wanted.len() => {
            let partners: Option<Vec<usize>> =
                wanted.iter().enumerate().map(|(position, field)| matching.partner(have, position, field)).collect();
            for (partner, field) in partners.iter().flatten().zip(wanted) {
                check_castable(have[*partner].data_type(), field.data_type(), matching)?;
            }
            partners.is_some()
        }
        (
            DataType::List(have) | DataType::LargeList(have) | DataType::FixedSizeList(have, _),
            DataType::List(wanted),
        ) => {
            return check_castable(have.data_type(), wanted.data_type(), matching);
        }
        (DataType::Map(have, _), DataType::Map(wanted, _))
            if let (DataType::Struct(have), DataType::Struct(wanted)) = (have.data_type(), wanted.data_type()) =>
        {
            return have
                .iter()
                .zip(wanted)
                .try_for_each(|(have, wanted)| check_castable(have.data_type(), wanted.data_type(), matching));
        }
        _ if have.is_nested() || wanted.is_nested() || wanted.is_null() => false,
        (DataType::Date32, number) | (number, DataType::Date32 | DataType::Binary) if number.is_numeric() => false,
        _ => arrow::compute::can_cast_types(have, wanted),
    };
    if !is_possible {
        fail!(Request, "a value of type {} cannot become {}", shown(have), shown(wanted));
    }
    Ok(())
}

fn is_widening(have: &DataType, wanted: &DataType) -> bool {
    let is_same_family =
        (have.is_signed_integer() && wanted.is_signed_integer()) || (have.is_floating() && wanted.is_floating());
    is_same_family && have.primitive_width() <= wanted.primitive_width()
}

fn is_arrows_cast(have: &DataType, wanted: &DataType) -> bool {
    let is_time = |kind: &DataType| matches!(kind, DataType::Timestamp(..));
    let differs = (have.is_string() && !wanted.is_string())
        || (wanted.is_string() && (is_time(have) || have.is_floating()))
        || (is_time(have) && (wanted.is_numeric() || matches!(wanted, DataType::Timestamp(_, None))))
        || (have.is_numeric() && is_time(wanted))
        || (have.is_floating() && wanted.is_decimal())
        || (matches!(have, DataType::Duration(_)) && wanted.is_numeric());
    !(differs || have.is_nested() || wanted.is_nested())
}

fn texts(array: &ArrayRef, text: impl Fn(usize) -> String) -> ArrayRef {
    Arc::new((0..array.len()).map(|row| array.is_valid(row).then(|| text(row))).collect::<StringViewArray>())
}

/// Spark's cast between two types that have no parts.
pub fn convert(array: &ArrayRef, wanted: &DataType) -> Result<ArrayRef> {
    let strict = arrow::compute::CastOptions { safe: false, ..Default::default() };
    let arrows = |array: &dyn Array, wanted: &DataType| {
        Ok::<_, Error>(arrow::compute::cast_with_options(array, wanted, &strict)?)
    };
    let micros = DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()));
    const SECONDS: DataType = DataType::Decimal128(38, 6);
    match (array.data_type(), wanted) {
        // Arrow's direct cast drops the high bits.
        (DataType::Decimal256(..), _) if wanted.is_integer() => {
            arrows(&arrows(array, &DataType::Decimal128(38, 0))?, wanted)
        }
        (have, _) if is_arrows_cast(have, wanted) => arrows(array, wanted),
        (have, _) if have.is_string() && !wanted.is_binary() => {
            let views = arrows(array, &DataType::Utf8View)?;
            let trimmed: StringViewArray =
                views.as_string_view().iter().map(|text| text.map(|text| tidied(text, wanted))).collect();
            if wanted.is_decimal() && trimmed.iter().flatten().any(|text| text.is_empty() || text.contains(['e', 'E']))
            {
                let plain = |text: &str| {
                    text.parse::<f64>()
                        .ok()
                        .filter(|_| text.contains(['e', 'E']))
                        .map_or(text.into(), |number| number.to_string())
                };
                let texts: StringViewArray = trimmed
                    .iter()
                    .map(|text| text.map(|text| if text.is_empty() { "''".into() } else { plain(text) }))
                    .collect();
                return arrows(&texts, wanted);
            }
            arrows(&trimmed, wanted)
        }
        (DataType::Timestamp(..), _) if wanted.is_string() => {
            let pattern = Some("%Y-%m-%d %H:%M:%S%.6f");
            let formatter = ArrayFormatter::try_new(
                array,
                &FormatOptions::new().with_timestamp_format(pattern).with_timestamp_tz_format(pattern),
            )?;
            arrows(
                &texts(array, |row| {
                    formatter.value(row).to_string().trim_end_matches('0').trim_end_matches('.').into()
                }),
                wanted,
            )
        }
        (DataType::Timestamp(_, Some(_)), DataType::Timestamp(_, None)) => {
            arrows(&convert(array, &DataType::Utf8View)?, wanted)
        }
        (DataType::Float32, _) if wanted.is_string() => {
            let numbers = array.as_primitive::<arrow::datatypes::Float32Type>();
            arrows(
                &texts(array, |row| java_style(&format!("{:e}", numbers.value(row)), numbers.value(row).into())),
                wanted,
            )
        }
        (DataType::Float64, _) if wanted.is_string() => {
            let numbers = array.as_primitive::<Float64Type>();
            arrows(&texts(array, |row| java_style(&format!("{:e}", numbers.value(row)), numbers.value(row))), wanted)
        }
        (DataType::Duration(_), _) if wanted.is_numeric() => {
            let counts = arrows(&arrows(array, &DataType::Duration(TimeUnit::Microsecond))?, &DataType::Int64)?;
            arrows(
                &counts.as_primitive::<Int64Type>().unary::<_, Decimal128Type>(i128::from).with_data_type(SECONDS),
                wanted,
            )
        }
        // By its shortest text: 1.005 is a little less in binary.
        (have, _) if have.is_floating() && wanted.is_decimal() => {
            let numbers = arrows(array, &DataType::Float64)?;
            arrows(&texts(array, |row| numbers.as_primitive::<Float64Type>().value(row).to_string()), wanted)
        }
        // As a number, a timestamp counts seconds.
        (DataType::Timestamp(..), _) if wanted.is_numeric() => {
            let counts = arrows(&arrows(array, &micros)?, &DataType::Int64)?;
            let whole = |count: i64| if wanted.is_integer() { count - count.rem_euclid(1_000_000) } else { count };
            arrows(
                &counts
                    .as_primitive::<Int64Type>()
                    .unary::<_, Decimal128Type>(|count| whole(count).into())
                    .with_data_type(SECONDS),
                wanted,
            )
        }
        (have, DataType::Timestamp(..)) if have.is_numeric() => {
            let counts = convert(array, &SECONDS)?
                .as_primitive::<Decimal128Type>()
                .clone()
                .with_data_type(DataType::Decimal128(38, 0));
            arrows(&arrows(&arrows(&counts, &DataType::Int64)?, &micros)?, wanted)
        }
        _ => arrows(array, wanted),
    }
}

/// Halves the array until the values that fail are alone.
fn convert_leniently(array: &ArrayRef, wanted: &DataType) -> Result<ArrayRef> {
    match conform_with(array, wanted, Matching::Position, &convert) {
        Err(error) if error.kind == Kind::Data && array.len() == 1 => Ok(new_null_array(wanted, 1)),
        Err(error) if error.kind == Kind::Data && array.len() > 1 => {
            let half = array.len() / 2;
            let halves = [
                convert_leniently(&array.slice(0, half), wanted)?,
                convert_leniently(&array.slice(half, array.len() - half), wanted)?,
            ];
            Ok(arrow::compute::concat(&[&halves[0], &halves[1]])?)
        }
        other => other,
    }
}

fn stored(array: &ArrayRef, wanted: &DataType) -> Result<ArrayRef> {
    let array = convert(array, wanted)?;
    if let DataType::Decimal128(precision, _) = wanted {
        array.as_primitive::<Decimal128Type>().validate_decimal_precision(*precision)?;
    }
    Ok(array)
}

impl ScalarUDFImpl for Cast {
    fn name(&self) -> &str {
        match self.mode {
            Mode::Strict => CAST,
            Mode::Lenient => TRY_CAST,
            Mode::Store(Matching::Position) => "dredge_store",
            Mode::Store(_) => "dredge_store_by_name",
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> PlanResult<DataType> {
        let [have, wanted, ..] = types else { fail!(Request, "{} takes a value and a type", self.name()) };
        check_castable(have, wanted, Matching::Position).or_else(|_| check_castable(have, wanted, Matching::Name))?;
        Ok(wanted.clone())
    }

    fn simplify(&self, mut arguments: Vec<Expr>, context: &SimplifyContext) -> PlanResult<ExprSimplifyResult> {
        let (have, wanted) = (context.get_data_type(&arguments[0])?, context.get_data_type(&arguments[1])?);
        let is_plain_column = matches!(arguments[0], Expr::Column(_));
        Ok(match self.mode {
            _ if have == wanted && (is_plain_column && !wanted.is_decimal() || self.mode == Mode::Strict) => {
                ExprSimplifyResult::Simplified(arguments.swap_remove(0))
            }
            Mode::Strict if is_plain_column && is_widening(&have, &wanted) => {
                ExprSimplifyResult::Simplified(datafusion::logical_expr::cast(arguments.swap_remove(0), wanted))
            }
            _ => ExprSimplifyResult::Original(arguments),
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> PlanResult<ColumnarValue> {
        let (array, wanted) = (call.args[0].to_array(1)?, call.return_type());
        let result = match self.mode {
            Mode::Strict => conform_with(&array, wanted, Matching::Position, &convert),
            Mode::Lenient => convert_leniently(&array, wanted),
            Mode::Store(matching) => conform_with(&array, wanted, matching, &stored),
        };
        let place = |error: Error| match call.args.get(2) {
            Some(ColumnarValue::Scalar(name)) => {
                error.within(format!("a value does not fit column `{name}` ({})", shown(wanted)))
            }
            _ => error.within(format!("a value does not fit {}", shown(wanted))),
        };
        like_arguments(result.map_err(place)?, &call.args[..1])
    }
}
