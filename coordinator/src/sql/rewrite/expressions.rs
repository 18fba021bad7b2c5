//! Spark's literals, casts and operators, in DataFusion's terms.

use super::calls;
use crate::sql::{Expr, Source, functions, quote};
use datafusion::sql::sqlparser::ast::{
    AccessExpr, ArrayElemTypeDef, BinaryOperator, CastKind, DataType, Function, FunctionArg, FunctionArgExpr,
    FunctionArgumentList, FunctionArguments, Ident, ObjectName, UnaryOperator, Value, VisitMut, WindowFrameBound,
    WindowSpec, WindowType, visit_expressions_mut,
};
use dredge_common::schema::Type;
use std::ops::ControlFlow;

/// Carries a type's text, with its field names as the user spelled them.
pub const SPELLED_TYPE: &str = "__dredge_type";

pub fn text(text: impl Into<String>) -> Expr {
    Expr::value(Value::SingleQuotedString(text.into()))
}

pub fn call(name: &str, arguments: Vec<Expr>) -> Expr {
    let args = arguments.into_iter().map(|argument| FunctionArg::Unnamed(FunctionArgExpr::Expr(argument))).collect();
    Expr::Function(Function {
        name: ObjectName::from(vec![Ident::new(name)]),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(FunctionArgumentList { duplicate_treatment: None, args, clauses: Vec::new() }),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

pub fn cast_to(expr: Expr, kind: &Type) -> Expr {
    plain_cast(expr, &written(kind))
}

/// With the names of its fields in quotes.
fn written(kind: &Type) -> String {
    match kind {
        Type::Struct(fields) => {
            let fields: Vec<String> =
                fields.iter().map(|field| format!("{}: {}", quote(&field.name), written(&field.kind))).collect();
            format!("STRUCT<{} >", fields.join(", "))
        }
        Type::Array { element, .. } => format!("ARRAY<{} >", written(element)),
        Type::Map { key, value, .. } => format!("MAP<{}, {} >", written(key), written(value)),
        other => other.to_string(),
    }
}

pub fn plain_cast(expr: Expr, kind: &str) -> Expr {
    let data_type = DataType::Custom(ObjectName::from(vec![Ident::new(SPELLED_TYPE)]), vec![kind.into()]);
    Expr::Cast { kind: CastKind::DoubleColon, expr: expr.into(), data_type, array: false, format: None }
}

fn cast_call(function: &str, expr: Expr, kind: &str) -> Expr {
    call(function, vec![expr, plain_cast(Expr::value(Value::Null), kind), text(kind)])
}

fn spark_cast(expr: Expr, kind: &str) -> Expr {
    cast_call(functions::CAST, expr, kind)
}

fn settled(expr: &mut Expr) -> Expr {
    let (null, op) = (Expr::value(Value::Null), BinaryOperator::Custom(functions::SETTLE.into()));
    Expr::BinaryOp { left: std::mem::replace(expr, null.clone()).into(), op, right: null.into() }
}

/// Takes the INT type off a literal again, where the grammar wants a bare number.
pub fn untyped(expr: &mut Expr) {
    if let Expr::Cast { kind: CastKind::DoubleColon, expr: inner, .. } = expr
        && matches!(&**inner, Expr::Value(value) if matches!(value.value, Value::Number(..)))
    {
        *expr = *inner.clone();
    }
}

/// Makes `-2147483648` one literal, since its digits alone do not fit an INT.
pub fn fold_sign(expr: &mut Expr) {
    if let Expr::UnaryOp { op: UnaryOperator::Minus, expr: inner } = expr
        && let Expr::Value(value) = &**inner
        && let Value::Number(digits, is_long) = &value.value
    {
        *expr = Expr::value(Value::Number(format!("-{digits}"), *is_long));
    } else if let Expr::UnaryOp { op: UnaryOperator::Minus, expr: inner } = expr
        && let Expr::Cast { expr: value, data_type: DataType::TinyInt(_) | DataType::SmallInt(_), .. } = &mut **inner
        && let Some(digits) = calls::literal(value).and_then(|digits| digits.parse::<u16>().ok())
    {
        **value = text(format!("-{digits}"));
        *expr = Expr::Nested(inner.clone());
    }
}

fn type_text(kind: &DataType, source: &Source) -> String {
    match kind {
        DataType::Struct(fields, _) => {
            let name =
                |name: &Option<Ident>| quote(&name.as_ref().map(|name| source.spelled(name)).unwrap_or_default());
            let fields: Vec<String> = fields
                .iter()
                .map(|field| format!("{}: {}", name(&field.field_name), type_text(&field.field_type, source)))
                .collect();
            format!("STRUCT<{} >", fields.join(", "))
        }
        DataType::Array(ArrayElemTypeDef::AngleBracket(element)) => format!("ARRAY<{} >", type_text(element, source)),
        DataType::Map(key, value, ..) => format!("MAP<{}, {} >", type_text(key, source), type_text(value, source)),
        DataType::Custom(name, text) if name.to_string() == SPELLED_TYPE => text.concat(),
        other => other.to_string(),
    }
}

fn number(digits: &str, is_long: bool) -> Option<Expr> {
    let bare = || Expr::value(Value::Number(digits.into(), false));
    if digits.contains(['e', 'E']) {
        Some(plain_cast(text(digits), "DOUBLE"))
    } else if digits.parse::<i32>().is_ok() && !is_long {
        Some(plain_cast(bare(), "INT"))
    } else if digits.parse::<i64>().is_ok() {
        Some(bare())
    } else {
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        let precision = (whole.trim_start_matches(['-', '0']).len() + fraction.len()).max(1);
        Some(plain_cast(text(digits), &format!("DECIMAL({precision},{})", fraction.len())))
    }
}

/// Called on an expression whose parts are already rewritten. `clock` is in microseconds.
pub fn rewrite(expr: &mut Expr, source: &Source, clock: i64) {
    let rewritten = match expr {
        Expr::Value(value) if let Value::Number(digits, is_long) = &value.value => number(digits, *is_long),
        Expr::Cast { data_type: DataType::Interval { .. }, .. } => None,
        Expr::Cast { kind: CastKind::Cast | CastKind::DoubleColon, expr, data_type, .. } => {
            Some(spark_cast(*expr.clone(), &type_text(data_type, source)))
        }
        Expr::Cast { expr, data_type, .. } => {
            Some(cast_call(functions::TRY_CAST, *expr.clone(), &type_text(data_type, source)))
        }
        Expr::TypedString(typed) => Some(spark_cast(Expr::Value(typed.value.clone()), &typed.data_type.to_string())),
        Expr::Case { .. } => Some(settled(expr)),
        Expr::Function(function) if ["greatest", "least"].contains(&calls::name(function).as_str()) => {
            Some(settled(expr))
        }
        Expr::Substring { expr, substring_from, substring_for, .. } => {
            **expr = call(functions::AS_TEXT, vec![*expr.clone()]);
            for number in substring_from.iter_mut().chain(substring_for) {
                **number = spark_cast(*number.clone(), "BIGINT");
            }
            None
        }
        Expr::Like { expr, .. } | Expr::ILike { expr, .. } => {
            **expr = call(functions::AS_TEXT, vec![*expr.clone()]);
            None
        }
        Expr::Interval(interval) => {
            untyped(&mut interval.value);
            None
        }
        Expr::UnaryOp { op: UnaryOperator::Minus, expr } if !matches!(**expr, Expr::Interval(_)) => {
            Some(call(functions::NEGATE, vec![*expr.clone()]))
        }
        Expr::UnaryOp { op: op @ UnaryOperator::BangNot, .. } => {
            *op = UnaryOperator::Not;
            None
        }
        Expr::Function(function) => finish_call(function, clock),
        _ => None,
    };
    if let Some(rewritten) = rewritten {
        *expr = rewritten;
    }
}

/// Joins the names before the first index into one, and makes strings of those after it, as DataFusion
/// wants them. No field is then mistaken for a column.
pub fn quote_fields(expr: &mut Expr, source: &Source) {
    let Expr::CompoundFieldAccess { root, access_chain } = expr else { return };
    while let Some(AccessExpr::Dot(Expr::Identifier(name))) = access_chain.first() {
        match &mut **root {
            Expr::Identifier(first) => **root = Expr::CompoundIdentifier(vec![first.clone(), name.clone()]),
            Expr::CompoundIdentifier(parts) => parts.push(name.clone()),
            _ => break,
        }
        access_chain.remove(0);
    }
    for access in access_chain {
        if let AccessExpr::Dot(Expr::Identifier(name)) = access {
            *access = AccessExpr::Dot(text(source.spelled(name)));
        }
    }
}

pub fn quote_all_fields(node: &mut impl VisitMut, source: &Source) {
    let _ = visit_expressions_mut(node, |part| {
        quote_fields(part, source);
        ControlFlow::<()>::Continue(())
    });
}

pub fn named_fields(values: &[Expr], source: &Source) -> Vec<Expr> {
    let pair = |(position, value): (usize, &Expr)| match value {
        Expr::Named { expr, name } => [text(source.spelled(name)), *expr.clone()],
        Expr::Identifier(name) => [text(source.spelled(name)), value.clone()],
        Expr::CompoundIdentifier(parts) => [text(source.spelled(&parts[parts.len() - 1])), value.clone()],
        _ => [text(format!("col{}", position + 1)), value.clone()],
    };
    values.iter().enumerate().flat_map(pair).collect()
}

/// A frame's bounds must be bare numbers.
pub fn untype_frame(window: &mut WindowSpec) {
    for bound in window
        .window_frame
        .iter_mut()
        .flat_map(|frame| std::iter::once(&mut frame.start_bound).chain(&mut frame.end_bound))
    {
        if let WindowFrameBound::Preceding(Some(rows)) | WindowFrameBound::Following(Some(rows)) = bound {
            untyped(rows);
        }
    }
}

fn finish_call(function: &mut Function, clock: i64) -> Option<Expr> {
    if let Some(WindowType::WindowSpec(window)) = &mut function.over {
        untype_frame(window);
    }
    calls::resolve(function);
    let (name, arguments) = (calls::name(function), calls::arguments(function));
    match name.as_str() {
        // These read the literal itself.
        "lag" | "lead" | "nth_value" | "ntile" | "spark_round" | "spark_bround" | "spark_floor_to"
        | "spark_ceil_to" => arguments.into_iter().skip(usize::from(name != "ntile")).take(1).for_each(untyped),
        "now" | "current_timestamp" => {
            return Some(spark_cast(text(chrono::DateTime::from_timestamp_micros(clock)?.to_rfc3339()), "TIMESTAMP"));
        }
        _ => {}
    }
    None
}
