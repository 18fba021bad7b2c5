//! Rounding, and the other functions of numbers that DataFusion lacks or has with another meaning.

use super::call::Call;
use super::cast::{cast, read_decimal};
use super::{Gives, Kernel, TEXT, kernel, spell};
use arrow::array::{Array, ArrayRef, AsArray};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Decimal128Type, Float32Type, Float64Type, Int32Type, Int64Type};
use datafusion::common::ScalarValue;
use dredge_common::{Error, Kind, Result, fail};
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq)]
enum Toward {
    HalfUp,
    HalfEven,
    Floor,
    Ceiling,
}

pub fn kernels() -> Vec<Kernel> {
    let double = || Gives::Type(DataType::Float64);
    let whole = || {
        Gives::By(|types| {
            if types[0].is_decimal() {
                rounded_type(&types[0], Some(&ScalarValue::from(0i64)))
            } else {
                Ok(DataType::Int64)
            }
        })
    };
    let shifted = || Gives::By(|types| Ok(if types[0] == DataType::Int64 { DataType::Int64 } else { DataType::Int32 }));
    vec![
        kernel("round", "number int", Gives::Rounded, |call| round(call, Toward::HalfUp)),
        kernel("bround", "number int", Gives::Rounded, |call| round(call, Toward::HalfEven)),
        kernel("floor_to", "decimal int", Gives::Rounded, |call| round(call, Toward::Floor)),
        kernel("ceil_to", "decimal int", Gives::Rounded, |call| round(call, Toward::Ceiling)),
        kernel("floor", "number", whole(), |call| to_whole(call, Toward::Floor)),
        kernel("ceil", "number", whole(), |call| to_whole(call, Toward::Ceiling)),
        kernel(
            "abs",
            "any",
            Gives::By(|types| Ok(if types[0].is_string() { DataType::Float64 } else { types[0].clone() })),
            abs,
        ),
        kernel("sqrt", "double", double(), |call| of_double(call, |x| Some(x.sqrt()))),
        kernel("ln", "double", double(), |call| of_double(call, |x| logarithm(x, f64::ln))),
        kernel("log2", "double", double(), |call| of_double(call, |x| logarithm(x, |x| x.ln() / 2f64.ln()))),
        kernel("log10", "double", double(), |call| of_double(call, |x| logarithm(x, f64::log10))),
        kernel("log1p", "double", double(), |call| of_double(call, |x| logarithm(x + 1.0, |_| x.ln_1p()))),
        kernel("pow", "double double", double(), |call| {
            let (bases, powers) = (call.values::<Float64Type>(0), call.values::<Float64Type>(1));
            call.each::<Float64Type>(|row| Ok(Some(bases.at(row).powf(powers.at(row))))).map(with_one_nan)
        }),
        kernel("shiftleft", "number int", shifted(), |call| shift(call, i32::wrapping_shl, i64::wrapping_shl)),
        kernel("shiftright", "number int", shifted(), |call| shift(call, i32::wrapping_shr, i64::wrapping_shr)),
        kernel("conv", "text int int", TEXT, conv),
        kernel("format_number", "number int", TEXT, format_number),
    ]
}

/// A decimal keeps only the digits that rounding leaves, and gains one for the carry.
pub fn rounded_type(kind: &DataType, digits: Option<&ScalarValue>) -> Result<DataType> {
    let (DataType::Decimal128(precision, scale), digits) = (kind, digits) else { return Ok(kind.clone()) };
    let Some(ScalarValue::Int64(Some(digits))) = digits else {
        fail!(Request, "the digits to round a decimal to must be a literal number")
    };
    let (whole, kept) = (i64::from(*precision) - i64::from(*scale) + 1, (*digits).clamp(0, (*scale).max(0).into()));
    Ok(DataType::Decimal128((whole + kept).max(1i64.saturating_sub(*digits)).min(38) as u8, kept as i8))
}

/// Drops the last digits of a number.
#[inline]
fn shorten(units: i128, dropped: i64, toward: Toward) -> i128 {
    let power = 10i128.checked_pow(dropped.clamp(0, 39) as u32).unwrap_or(i128::MAX);
    let (quotient, rest) = match (i64::try_from(units), i64::try_from(power)) {
        (Ok(units), Ok(power)) => ((units / power).into(), (units % power).into()),
        _ => (units / power, units % power),
    };
    let (size, sign) = (rest.abs(), rest.signum());
    let goes_away = match toward {
        Toward::HalfUp => size >= power - size,
        Toward::HalfEven => size > power - size || (size == power - size && quotient % 2 != 0),
        Toward::Floor => sign < 0,
        Toward::Ceiling => sign > 0,
    };
    if goes_away { quotient + sign } else { quotient }
}

/// Rounds the number as it is printed: 1.005 is a little less in binary.
fn round_double(number: f64, digits: i64, toward: Toward) -> f64 {
    let digits = digits.clamp(-400, 400);
    if (0..=15).contains(&digits) {
        let power = 10i64.pow(digits as u32) as f64;
        let scaled = number * power;
        if scaled.abs() < 1e11 && (scaled.fract().abs() - 0.5).abs() > 1e-3 {
            return scaled.round() / power + 0.0;
        }
    }
    let text = format!("{number:e}");
    let exact = || {
        let (mantissa, exponent) = text.split_once('e')?;
        let dropped = 17 - exponent.parse::<i64>().ok()? - digits;
        let units = read_decimal(mantissa, 38, 17).filter(|_| dropped > 0)?;
        format!("{}e{}", shorten(units, dropped, toward), -digits).parse().ok()
    };
    exact().unwrap_or(number)
}

fn round_exact(call: &Call, digits: impl Fn(usize) -> i64, toward: Toward) -> Result<ArrayRef> {
    let overflow = || Error::new(Kind::Data, "arithmetic overflow");
    let rounded = |units: i128, scale: i64, row: usize| {
        let digits = digits(row).clamp(-39, scale);
        let kept = shorten(units, scale - digits, toward);
        if digits >= 0 || kept == 0 { Some(kept) } else { kept.checked_mul(10i128.checked_pow(-digits as u32)?) }
    };
    if let DataType::Decimal128(_, scale) = call.args[0].data_type() {
        let (numbers, fits) = (call.values::<Decimal128Type>(0), |units: &i128| units.abs() < 10i128.pow(38));
        return call.each::<Decimal128Type>(|row| {
            rounded(numbers.at(row), (*scale).into(), row).filter(fits).ok_or_else(overflow).map(Some)
        });
    }
    let numbers = cast(&call.args[0], &DataType::Int64, false)?;
    let numbers = call.column(numbers.as_primitive::<Int64Type>());
    call.each::<Int64Type>(|row| {
        rounded(numbers.at(row).into(), 0, row).and_then(|units| units.try_into().ok()).ok_or_else(overflow).map(Some)
    })
}

fn round(call: &Call, toward: Toward) -> Result<ArrayRef> {
    let digits = call.int(1);
    if !call.args[0].data_type().is_floating() {
        return round_exact(call, |row| digits.at(row), toward);
    }
    let numbers = cast(&call.args[0], &DataType::Float64, false)?;
    let numbers = call.column(numbers.as_primitive::<Float64Type>());
    call.each::<Float64Type>(|row| Ok(Some(round_double(numbers.at(row), digits.at(row), toward))))
}

fn to_whole(call: &Call, toward: Toward) -> Result<ArrayRef> {
    if !call.args[0].data_type().is_floating() {
        return round_exact(call, |_| 0, toward);
    }
    let whole = |number: f64| if toward == Toward::Floor { number.floor() as i64 } else { number.ceil() as i64 };
    let numbers = cast(&call.args[0], &DataType::Float64, false)?;
    Ok(Arc::new(numbers.as_primitive::<Float64Type>().unary::<_, Int64Type>(whole)))
}

fn abs(call: &Call) -> Result<ArrayRef> {
    let numbers = cast(&call.args[0], call.gives, false)?;
    Ok(match call.gives {
        DataType::Float64 => Arc::new(numbers.as_primitive::<Float64Type>().unary::<_, Float64Type>(f64::abs)),
        DataType::Float32 => Arc::new(numbers.as_primitive::<Float32Type>().unary::<_, Float32Type>(f32::abs)),
        kind if kind.is_null() || kind.is_unsigned_integer() => numbers,
        kind => {
            let is_negative = arrow::compute::kernels::cmp::lt(&numbers, &ScalarValue::new_zero(kind)?.to_scalar()?)?;
            arrow::compute::kernels::zip::zip(
                &is_negative,
                &arrow::compute::kernels::numeric::neg(&numbers)?,
                &numbers,
            )?
        }
    })
}

fn logarithm(number: f64, function: impl Fn(f64) -> f64) -> Option<f64> {
    if number <= 0.0 { None } else { Some(function(number)) }
}

fn of_double(call: &Call, function: impl Fn(f64) -> Option<f64>) -> Result<ArrayRef> {
    let numbers = call.args[0].as_primitive::<Float64Type>();
    Ok(with_one_nan(Arc::new(numbers.unary_opt::<_, Float64Type>(function))))
}

/// The processor gives a NaN that is negative, which Arrow would order before every number.
pub fn with_one_nan(array: ArrayRef) -> ArrayRef {
    fn of<T: ArrowPrimitiveType>(
        array: &ArrayRef,
        nan: T::Native,
        is_nan: impl Fn(T::Native) -> bool,
    ) -> Option<ArrayRef> {
        let numbers = array.as_primitive_opt::<T>()?;
        let has_one = numbers.values().iter().fold(false, |found, number| found | is_nan(*number));
        has_one.then(|| Arc::new(numbers.unary::<_, T>(|number| if is_nan(number) { nan } else { number })) as ArrayRef)
    }
    of::<Float64Type>(&array, f64::NAN, f64::is_nan)
        .or_else(|| of::<Float32Type>(&array, f32::NAN, f32::is_nan))
        .unwrap_or(array)
}

fn shift(call: &Call, narrow: fn(i32, u32) -> i32, wide: fn(i64, u32) -> i64) -> Result<ArrayRef> {
    let (numbers, bits) = (cast(&call.args[0], call.gives, false)?, call.int(1));
    if let Some(numbers) = numbers.as_primitive_opt::<Int32Type>().map(|numbers| call.column(numbers)) {
        return call.each::<Int32Type>(|row| Ok(Some(narrow(numbers.at(row), bits.at(row) as u32))));
    }
    let numbers = call.column(numbers.as_primitive::<Int64Type>());
    call.each::<Int64Type>(|row| Ok(Some(wide(numbers.at(row), bits.at(row) as u32))))
}

/// The number has 64 bits, and a sign only if the new base is negative.
fn conv(call: &Call) -> Result<ArrayRef> {
    let (texts, old, new) = (call.text(0), call.int(1), call.int(2));
    call.each_text(|row, out| {
        let (text, old, base) = (texts.at(row).trim_matches(' '), old.at(row), new.at(row).unsigned_abs());
        if text.is_empty() || !(2..=36).contains(&old) || !(2..=36).contains(&base) {
            return Ok(false);
        }
        let mut digits = text.strip_prefix('-').unwrap_or(text).chars().map_while(|c| c.to_digit(old as u32));
        let size = digits.try_fold(0u64, |size, digit| size.checked_mul(old as u64)?.checked_add(digit.into()));
        let Some(size) = size else { fail!(Data, "arithmetic overflow: '{text}' does not fit 64 bits") };
        let (mut size, is_negative) = match (text.starts_with('-'), new.at(row) > 0, size as i64) {
            (true, true, ..0) => (u64::MAX, false),
            (true, true, _) => (size.wrapping_neg(), false),
            (_, false, ..0) => (size.wrapping_neg(), true),
            (is_negative, is_unsigned, _) => (size, is_negative && !is_unsigned),
        };
        while size > 0 || out.is_empty() {
            out.insert(0, char::from_digit((size % base) as u32, 36).unwrap_or('0').to_ascii_uppercase());
            size /= base;
        }
        out.insert_str(0, if is_negative { "-" } else { "" });
        Ok(true)
    })
}

fn format_number(call: &Call) -> Result<ArrayRef> {
    let (is_floating, digits) = (call.args[0].data_type().is_floating(), call.int(1));
    let scale = super::types::digits(call.args[0].data_type()).1;
    let kind = if is_floating { DataType::Float64 } else { DataType::Decimal128(38, scale) };
    let numbers = cast(&call.args[0], &kind, false)?;
    call.each_text(|row, out| {
        let (Ok(digits), at) = (u8::try_from(digits.at(row)).map(usize::from), call.place(0, row)) else {
            return Ok(false);
        };
        let plain = if let Some(numbers) = numbers.as_primitive_opt::<Float64Type>() {
            if !numbers.value(at).is_finite() {
                spell::float(out, numbers.value(at));
                *out = out.replace("Infinity", "∞");
                return Ok(true);
            }
            let shortest = numbers.value(at).to_string();
            match shortest.split_once('.').unwrap_or((&shortest, "")) {
                (whole, fraction) if fraction.len() <= digits => format!("{whole}.{fraction:0<digits$}"),
                _ => format!("{:.digits$}", numbers.value(at)),
            }
        } else {
            let (units, kept) = (numbers.as_primitive::<Decimal128Type>().value(at), digits.min(scale as usize));
            let text =
                format!("{:01$}", shorten(units.abs(), i64::from(scale) - kept as i64, Toward::HalfEven), kept + 1);
            let (whole, fraction) = text.split_at(text.len() - kept);
            format!("{}{whole}.{fraction:0<digits$}", if units < 0 { "-" } else { "" })
        };
        grouped(out, plain.trim_end_matches('.'));
        Ok(true)
    })
}

/// Writes a number with commas between its thousands.
pub fn grouped(out: &mut String, plain: &str) {
    let point = plain.find('.').unwrap_or(plain.len());
    for (at, c) in plain.char_indices() {
        if at < point && (point - at).is_multiple_of(3) && out.ends_with(|c: char| c.is_ascii_digit()) {
            out.push(',');
        }
        out.push(c);
    }
}

/// A number's text with so many digits after the point, rounded half away from zero. `None` past 38 digits.
pub fn fixed(number: &str, digits: usize) -> Option<String> {
    let text = format!("{:01$}", read_decimal(number, 38, digits as i8)?.abs(), digits + 1);
    let (whole, fraction) = text.split_at(text.len() - digits);
    Some(format!(
        "{}{whole}{}{fraction}",
        if number.starts_with('-') { "-" } else { "" },
        if digits > 0 { "." } else { "" }
    ))
}
