//! CAST, and the cast of a value that is stored in a column.
//!
//! The second argument of each function is a null of the wanted type. To DataFusion all nulls have one name, and
//! those of the two timestamp types are equal, so a third argument spells the type and tells such casts apart.
//! Only a cast that loses nothing gives way to DataFusion's own, because DataFusion moves a cast to the other side
//! of a comparison.

use super::{CAST, TRY_CAST, like_arguments};
use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, Decimal128Type};
use datafusion::common::{Result as PlanResult, ScalarValue};
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility, lit,
};
use dredge_common::schema::{Matching, Type, conform_with};
use dredge_common::{Error, Result, fail};
use dredge_worker::functions::{self as kernels, convert, is_variant};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Mode {
    Strict,
    /// A value that does not fit becomes null.
    Lenient,
    /// The third argument names the column instead, for errors.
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
        (DataType::Boolean, DataType::Decimal128(..)) | (DataType::Decimal128(..), DataType::Boolean) => true,
        (DataType::Interval(_), DataType::Duration(_)) => true,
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

fn stored(array: &ArrayRef, wanted: &DataType) -> Result<ArrayRef> {
    let array = convert(array, wanted)?;
    if let DataType::Decimal128(precision, _) = wanted
        && !dredge_worker::functions::fits(&array, *precision)
    {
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
        if !(is_variant(have) || (have.is_nested() && wanted.is_string())) {
            check_castable(have, wanted, Matching::Position)
                .or_else(|_| check_castable(have, wanted, Matching::Name))?;
        }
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
            mode if arguments.len() == 2 => {
                arguments.push(lit(wanted.to_string()));
                ExprSimplifyResult::Simplified(function(mode).call(arguments))
            }
            _ => ExprSimplifyResult::Original(arguments),
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> PlanResult<ColumnarValue> {
        let (array, wanted) = (call.args[0].to_array(1)?, call.return_type());
        let result = match self.mode {
            Mode::Strict | Mode::Lenient => kernels::cast(&array, wanted, self.mode == Mode::Lenient),
            Mode::Store(matching) => conform_with(&array, wanted, matching, &stored),
        };
        let place = |error: Error| match call.args.get(2) {
            Some(ColumnarValue::Scalar(name)) if matches!(self.mode, Mode::Store(_)) => {
                error.within(format!("a value does not fit column `{name}` ({})", shown(wanted)))
            }
            _ => error.within(format!("a value does not fit {}", shown(wanted))),
        };
        like_arguments(result.map_err(place)?, &call.args[..1])
    }
}
