//! `+ - * / % DIV`, with Spark's result types. Overflow and division by zero are errors.

use arrow::array::{Array, ArrayRef, ArrowNativeTypeOp, AsArray, Datum, Decimal128Array, Scalar};
use arrow::compute::kernels::numeric;
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, i256};
use arrow::error::ArrowError;
use datafusion::common::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use dredge_common::fail;
use dredge_worker::functions::{convert, with_one_nan};
use std::sync::Arc;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Operation {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    IntegerDivide,
}

use Operation::*;

#[derive(Debug, PartialEq, Eq, Hash)]
struct Arithmetic {
    operation: Operation,
    /// Whether an overflow gives null.
    is_lenient: bool,
    signature: Signature,
}

pub fn all() -> Vec<ScalarUDF> {
    let strict = [Add, Subtract, Multiply, Divide, Remainder, IntegerDivide].map(|operation| operation.function(false));
    strict.into_iter().chain([Add, Subtract, Multiply].map(|operation| operation.function(true))).collect()
}

impl Operation {
    fn function(self, is_lenient: bool) -> ScalarUDF {
        Arithmetic { operation: self, is_lenient, signature: Signature::user_defined(Volatility::Immutable) }.into()
    }

    pub fn apply(self, left: Expr, right: Expr) -> Expr {
        self.function(false).call(vec![left, right])
    }

    /// The precision and scale of the result. Past 38 digits the fraction gives way, down to 6.
    fn decimal_type(self, (p1, s1): (i32, i32), (p2, s2): (i32, i32)) -> (u8, i8) {
        let (whole, scale) = match self {
            Add | Subtract => ((p1 - s1).max(p2 - s2) + 1, s1.max(s2)),
            Multiply => (p1 - s1 + p2 - s2 + 1, s1 + s2),
            Divide => (p1 - s1 + s2, (s1 + p2 + 1).max(6)),
            Remainder => ((p1 - s1).min(p2 - s2), s1.max(s2)),
            IntegerDivide => (38, 0),
        };
        let scale = if whole + scale > 38 { (38 - whole).max(scale.min(6)) } else { scale };
        ((whole + scale).clamp(1, 38) as u8, scale as i8)
    }
}

fn digits(kind: &DataType) -> (i32, i32) {
    match kind {
        DataType::Decimal128(precision, scale) => ((*precision).into(), (*scale).into()),
        DataType::Int8 => (3, 0),
        DataType::Int16 => (5, 0),
        DataType::Int32 => (10, 0),
        _ => (20, 0),
    }
}

impl ScalarUDFImpl for Arithmetic {
    fn name(&self) -> &str {
        match self.operation {
            Add if self.is_lenient => "try_add",
            Subtract if self.is_lenient => "try_subtract",
            Multiply if self.is_lenient => "try_multiply",
            Add => "dredge_add",
            Subtract => "dredge_subtract",
            Multiply => "dredge_multiply",
            Divide => super::DIVISIONS[0],
            Remainder => super::DIVISIONS[1],
            IntegerDivide => super::DIVISIONS[2],
        }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        let [left, right] = types else { fail!(Request, "{} takes two numbers", self.name()) };
        let number = |own: &DataType, other: &DataType| match own {
            DataType::Null if other.is_numeric() => other.clone(),
            _ if own.is_unsigned_integer() || (own.is_string() && other.is_integer()) => DataType::Int64,
            DataType::Decimal32(precision, scale) | DataType::Decimal64(precision, scale) => {
                DataType::Decimal128(*precision, *scale)
            }
            _ if own.is_numeric() => own.clone(),
            _ => DataType::Float64,
        };
        let (left, right) = (number(left, right), number(right, left));
        let common = if left.is_floating() || right.is_floating() {
            if self.operation == IntegerDivide {
                fail!(Request, "DIV takes integers or decimals");
            }
            if left == right && self.operation != Divide { left } else { DataType::Float64 }
        } else if left.is_decimal() || right.is_decimal() {
            return Ok([left, right]
                .map(|kind| DataType::Decimal128(digits(&kind).0 as u8, digits(&kind).1 as i8))
                .into());
        } else {
            match self.operation {
                Divide => DataType::Float64,
                IntegerDivide => DataType::Int64,
                _ => std::cmp::max_by_key(left, right, digits),
            }
        };
        Ok(vec![common.clone(), common])
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(match &self.coerce_types(types)?[..] {
            _ if self.operation == IntegerDivide => DataType::Int64,
            [left, right] if left.is_decimal() => {
                let (precision, scale) = self.operation.decimal_type(digits(left), digits(right));
                DataType::Decimal128(precision, scale)
            }
            common => common[0].clone(),
        })
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let result = match self.is_lenient {
            true => self.leniently(&ColumnarValue::values_to_arrays(&call.args)?, call.return_type())?,
            false => self.strictly(&call.args, call.return_type())?,
        };
        super::like_arguments(result, &call.args)
    }
}

impl Arithmetic {
    /// Halves the operands until the rows that overflow are alone.
    fn leniently(&self, operands: &[ArrayRef], wanted: &DataType) -> Result<ArrayRef> {
        let rows = operands[0].len();
        match self.strictly(&operands.iter().cloned().map(ColumnarValue::Array).collect::<Vec<_>>(), wanted) {
            Err(_) if rows <= 1 => Ok(arrow::array::new_null_array(wanted, rows)),
            Err(_) => {
                let part =
                    |start, count| self.leniently(&[0, 1].map(|side| operands[side].slice(start, count)), wanted);
                Ok(arrow::compute::concat(&[&part(0, rows / 2)?, &part(rows / 2, rows - rows / 2)?])?)
            }
            result => result,
        }
    }

    fn strictly(&self, operands: &[ColumnarValue], wanted: &DataType) -> Result<ArrayRef> {
        let datum = |value: &ColumnarValue| -> Result<Box<dyn Datum>> {
            Ok(match value {
                ColumnarValue::Scalar(scalar) => Box::new(Scalar::new(scalar.to_array()?)),
                ColumnarValue::Array(array) => Box::new(array.clone()),
            })
        };
        let arrays = || ColumnarValue::values_to_arrays(operands);
        let (left, right) = (&*datum(&operands[0])?, &*datum(&operands[1])?);
        let kind = operands[0].data_type();
        if kind.is_floating() && matches!(self.operation, Divide | Remainder) {
            check_divisors(&arrays()?)?;
        }
        Ok(with_one_nan(match self.operation {
            _ if kind.is_decimal() => {
                let result = self.operation.decimal_type(digits(&kind), digits(&operands[1].data_type()));
                convert(&decimal(self.operation, &arrays()?, result)?, wanted)?
            }
            Add => numeric::add(left, right)?,
            Subtract => numeric::sub(left, right)?,
            Multiply => numeric::mul(left, right)?,
            Divide | IntegerDivide => numeric::div(left, right)?,
            Remainder => numeric::rem(left, right)?,
        }))
    }
}

fn check_divisors(operands: &[ArrayRef]) -> Result<(), ArrowError> {
    let divisors = arrow::compute::cast(&operands[1], &DataType::Float64)?;
    let mut divisors = divisors.as_primitive::<Float64Type>().iter().enumerate();
    if divisors.any(|(row, divisor)| divisor == Some(0.0) && operands[0].is_valid(row)) {
        Err(ArrowError::DivideByZero)
    } else {
        Ok(())
    }
}

pub fn decimal(
    operation: Operation,
    operands: &[ArrayRef],
    (precision, scale): (u8, i8),
) -> Result<ArrayRef, ArrowError> {
    let (left, right) = (operands[0].as_primitive::<Decimal128Type>(), operands[1].as_primitive::<Decimal128Type>());
    let (s1, s2) = (i32::from(left.scale()), i32::from(right.scale()));
    let aligned = s1.max(s2);
    let (up1, up2) = (10i128.pow((aligned - s1) as u32), 10i128.pow((aligned - s2) as u32));
    let result: Decimal128Array = match operation {
        // Under 38 digits, the result type holds every result exactly.
        Add if precision < 38 => {
            arrow::compute::binary(left, right, |a, b| a.wrapping_mul(up1).wrapping_add(b.wrapping_mul(up2)))?
        }
        Subtract if precision < 38 => {
            arrow::compute::binary(left, right, |a, b| a.wrapping_mul(up1).wrapping_sub(b.wrapping_mul(up2)))?
        }
        Multiply if precision < 38 => arrow::compute::binary(left, right, i128::wrapping_mul)?,
        _ => {
            let (limit, scales) = (10u128.pow(precision.into()), [s1, s2, scale.into()]);
            let (narrow, wide) = (Exact::new(operation, 10i128, scales), Exact::new(operation, i256::from(10), scales));
            arrow::compute::try_binary(left, right, |a, b| {
                if b == 0 && matches!(operation, Divide | Remainder | IntegerDivide) {
                    return Err(ArrowError::DivideByZero);
                }
                // The product of two such numbers has room in 128 bits.
                let is_small = operation != Multiply || (a.unsigned_abs() | b.unsigned_abs()) >> 63 == 0;
                let exact = narrow.as_ref().filter(|_| is_small).and_then(|narrow| narrow.of(a, b));
                let exact = exact.or_else(|| wide.as_ref()?.of(i256::from_i128(a), i256::from_i128(b))?.to_i128());
                exact.filter(|result| result.unsigned_abs() < limit).ok_or_else(|| {
                    ArrowError::ArithmeticOverflow(format!("a result does not fit DECIMAL({precision},{scale})"))
                })
            })?
        }
    };
    Ok(Arc::new(result.with_precision_and_scale(precision, scale)?))
}

/// An operation on decimals, in integers of one width.
struct Exact<T> {
    operation: Operation,
    /// What brings each operand to the scale of the other.
    aligning: [T; 2],
    /// What the result is multiplied by, and divided by, to get its scale.
    scaling: [T; 2],
}

impl<T: ArrowNativeTypeOp> Exact<T> {
    /// The scales are the operands' and the result's. `None` if a factor overflows.
    fn new(operation: Operation, ten: T, [s1, s2, scale]: [i32; 3]) -> Option<Self> {
        let power = |exponent: i32| ten.pow_checked(exponent.max(0) as u32).ok();
        let own = match operation {
            Add | Subtract | Remainder => s1.max(s2),
            Multiply => s1 + s2,
            Divide | IntegerDivide => s1 - s2,
        };
        let (aligning, scaling) = ([power(s2 - s1)?, power(s1 - s2)?], [power(scale - own)?, power(own - scale)?]);
        Some(Self { operation, aligning, scaling })
    }

    /// Rounded half away from zero, except by DIV. `None` if a step overflows.
    #[inline]
    fn of(&self, a: T, b: T) -> Option<T> {
        let times =
            |number: T, factor: T| if factor == T::ONE { Some(number) } else { number.mul_checked(factor).ok() };
        let aligned = |join: fn(T, T) -> Result<T, ArrowError>| {
            join(times(a, self.aligning[0])?, times(b, self.aligning[1])?).ok()
        };
        let (numerator, denominator) = match self.operation {
            Add => (aligned(T::add_checked)?, T::ONE),
            Subtract => (aligned(T::sub_checked)?, T::ONE),
            Remainder => (aligned(T::mod_checked)?, T::ONE),
            Multiply => (times(a, b)?, T::ONE),
            Divide | IntegerDivide => (a, b),
        };
        let (numerator, denominator) = (times(numerator, self.scaling[0])?, times(self.scaling[1], denominator)?);
        if denominator == T::ONE {
            return Some(numerator);
        }
        let size = |number: T| if number.is_lt(T::ZERO) { number.neg_wrapping() } else { number };
        let quotient = numerator.div_checked(denominator).ok()?;
        let rest = size(numerator.sub_wrapping(quotient.mul_wrapping(denominator)));
        Some(if self.operation == IntegerDivide || rest.is_lt(size(denominator).sub_wrapping(rest)) {
            quotient
        } else if numerator.is_lt(T::ZERO) == denominator.is_lt(T::ZERO) {
            quotient.add_wrapping(T::ONE)
        } else {
            quotient.sub_wrapping(T::ONE)
        })
    }
}
