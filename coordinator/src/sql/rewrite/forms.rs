//! Syntax that stands for a call, or for simpler syntax. It is replaced before its parts are rewritten.

use super::calls::{self, filled};
use super::expressions::{call, named_fields, quote_all_fields, text};
use super::select::{field_of, query_of, relation_of};
use super::{alias, exact};
use crate::sql::{Expr, Source};
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, DataType, JsonPathElem, LambdaFunction, SelectItem, SetExpr, TableAliasColumnDef, TrimWhereField,
    UnaryOperator, Value, visit_expressions_mut,
};
use dredge_common::{Result, fail};
use std::ops::ControlFlow;

/// The parts of `a || b || c`.
fn joined(expr: &Expr) -> Vec<Expr> {
    let (mut parts, mut rest) = (Vec::new(), expr);
    while let Expr::BinaryOp { left, op: BinaryOperator::StringConcat, right } = rest {
        parts.push(*right.clone());
        rest = left;
    }
    parts.into_iter().chain([rest.clone()]).rev().collect()
}

fn as_struct(expr: &mut Expr) {
    if let Expr::Tuple(values) = expr {
        let field = |(number, value)| [text(format!("col{number}")), value];
        *expr = call("named_struct", (1..).zip(values.drain(..)).flat_map(field).collect());
    }
}

/// DataFusion would look for `x.field` among the columns.
fn free_parameters(lambda: &mut LambdaFunction, source: &Source) {
    let names: Vec<String> = lambda.params.iter().map(|parameter| parameter.name.value.clone()).collect();
    quote_all_fields(&mut lambda.body, source);
    let _ = visit_expressions_mut(&mut lambda.body, |part| {
        if let Expr::CompoundIdentifier(parts) = part
            && names.contains(&parts[0].value)
        {
            *part = parts[1..]
                .iter()
                .fold(Expr::Identifier(parts[0].clone()), |base, name| field_of(base, &source.spelled(name)));
        }
        ControlFlow::<()>::Continue(())
    });
}

/// `LIKE ANY (…)` and `LIKE ALL (…)`, a pattern at a time.
fn each_pattern(like: &Expr) -> Option<Expr> {
    let (Expr::Like { any, pattern, .. } | Expr::ILike { any, pattern, .. }) = like else { return None };
    let (patterns, op) = match (&**pattern, any) {
        (Expr::Tuple(patterns), true) => (patterns.clone(), BinaryOperator::Or),
        (one, true) => (vec![one.clone()], BinaryOperator::Or),
        (Expr::Function(all), _) if calls::name(all) == "all" => {
            (calls::plain_arguments(&mut all.clone())?, BinaryOperator::And)
        }
        _ => return None,
    };
    let single = |own| {
        let mut like = like.clone();
        if let Expr::Like { any, pattern, .. } | Expr::ILike { any, pattern, .. } = &mut like {
            (*any, **pattern) = (false, own);
        }
        like
    };
    patterns.into_iter().map(single).reduce(|a, b| Expr::BinaryOp { left: a.into(), op: op.clone(), right: b.into() })
}

/// Arrow knows only the backslash as an escape.
fn with_backslashes(pattern: &str, escape: char) -> String {
    let (mut written, mut letters) = (String::new(), pattern.chars());
    while let Some(c) = letters.next() {
        if c == escape || c == '\\' {
            written.push('\\');
        }
        written.extend(if c == escape { letters.next() } else { Some(c) });
    }
    written
}

/// `DATE 'today'` and the like.
fn named_time(name: &Expr, kind: &DataType) -> Option<Result<Expr>> {
    let name = calls::literal(name).filter(|_| matches!(kind, DataType::Date | DataType::Timestamp(..)))?;
    let time = match name.trim().to_lowercase().as_str() {
        "epoch" if *kind == DataType::Date => "'1970-01-01'",
        "epoch" => "0",
        "now" => "now()",
        "today" => "current_date()",
        "tomorrow" => "current_date() + 1",
        "yesterday" => "current_date() - 1",
        _ => return None,
    };
    Some(filled(&format!("CAST({time} AS {kind})"), &[]))
}

/// What the expression stands for, if it is such a form.
pub fn simpler(expr: &mut Expr, source: &Source) -> Result<Option<Expr>> {
    if let Some(patterns) = each_pattern(expr) {
        return Ok(Some(Expr::Nested(patterns.into())));
    }
    let (name, arguments) = match expr {
        Expr::BinaryOp { op: BinaryOperator::StringConcat, .. } => ("concat", joined(expr)),
        Expr::BinaryOp { left, op: BinaryOperator::PGBitwiseShiftLeft, right } => {
            ("shiftleft", vec![*left.clone(), *right.clone()])
        }
        Expr::BinaryOp { left, op: BinaryOperator::PGBitwiseShiftRight, right } => {
            ("shiftright", vec![*left.clone(), *right.clone()])
        }
        Expr::UnaryOp { op: UnaryOperator::BitwiseNot, expr } => ("bitwise_not", vec![*expr.clone()]),
        Expr::Position { expr, r#in } => ("locate", vec![*expr.clone(), *r#in.clone()]),
        Expr::Overlay { expr, overlay_what, overlay_from, overlay_for } => (
            "overlay",
            [&*expr, overlay_what, overlay_from].into_iter().chain(&*overlay_for).map(|part| *part.clone()).collect(),
        ),
        Expr::Trim { trim_where, trim_what, expr, .. } => {
            let name = match trim_where {
                Some(TrimWhereField::Leading) => "ltrim",
                Some(TrimWhereField::Trailing) => "rtrim",
                _ => "trim",
            };
            (name, trim_what.iter().chain([&*expr]).map(|part| *part.clone()).collect())
        }
        Expr::RLike { negated, expr, pattern, .. } => {
            let sql = if *negated { "NOT spark_rlike(_1, _2)" } else { "spark_rlike(_1, _2)" };
            return filled(sql, &[*expr.clone(), *pattern.clone()]).map(Some);
        }
        Expr::Cast { expr: name, data_type, .. } if let Some(time) = named_time(name, data_type) => {
            return time.map(Some);
        }
        Expr::TypedString(typed)
            if let Some(time) = named_time(&Expr::Value(typed.value.clone()), &typed.data_type) =>
        {
            return time.map(Some);
        }
        Expr::Between { expr, negated, low, high } => {
            let sql = if *negated { "NOT (_1 >= _2 AND _1 <= _3)" } else { "_1 >= _2 AND _1 <= _3" };
            return filled(sql, &[*expr.clone(), *low.clone(), *high.clone()]).map(Some);
        }
        Expr::Extract { field, expr, .. } => {
            return calls::field(&field.to_string()).map(|sql| filled(sql, &[*expr.clone()])).transpose();
        }
        Expr::Struct { values, fields } if fields.is_empty() => ("named_struct", named_fields(values, source)),
        Expr::JsonAccess { value, path } => {
            let step = |step: &JsonPathElem| match step {
                JsonPathElem::Dot { key, .. } => source.spelled_in_path(key).map(|key| format!("['{key}']")),
                JsonPathElem::Bracket { key } | JsonPathElem::ColonBracket { key } => Ok(format!("[{key}]")),
            };
            (
                "variant_at",
                vec![*value.clone(), text(format!("${}", path.path.iter().map(step).collect::<Result<String>>()?))],
            )
        }
        Expr::Collate { .. } => fail!(Request, "COLLATE is not supported"),
        other => {
            adjust(other, source);
            return Ok(None);
        }
    };
    Ok(Some(Expr::Nested(call(name, arguments).into())))
}

fn adjust(expr: &mut Expr, source: &Source) {
    match expr {
        Expr::Lambda(lambda) => free_parameters(lambda, source),
        Expr::BinaryOp { left, right, .. } => [left, right].into_iter().for_each(|side| as_struct(side)),
        Expr::InList { expr, list, .. } => list.iter_mut().chain([&mut **expr]).for_each(as_struct),
        Expr::Like { pattern, escape_char, .. } | Expr::ILike { pattern, escape_char, .. } => {
            if let (Some(written), Some(Value::SingleQuotedString(escape))) =
                (calls::literal(pattern), escape_char.as_ref().map(|own| &own.value))
                && let Ok(escape) = escape.parse()
            {
                (**pattern, *escape_char) = (text(with_backslashes(written, escape)), None);
            }
        }
        _ => {}
    }
}

/// Where null counts as false, `(a, b) IN (query)` is an EXISTS, which DataFusion can plan.
pub fn rows_in_condition(condition: &mut Expr) -> Result<()> {
    let mut open = vec![condition];
    while let Some(part) = open.pop() {
        if let Expr::InSubquery { expr, subquery, negated } = part
            && let Expr::Tuple(values) = &**expr
        {
            let names: Vec<String> = (0..values.len()).map(|position| format!("__dredge_in_{position}")).collect();
            let mut columns = alias("__dredge_in");
            columns.columns = names.iter().map(TableAliasColumnDef::from_name).collect();
            let sql = if *negated { "(_1 = _2) IS NOT FALSE" } else { "_1 = _2" };
            let mut test = Expr::value(Value::Boolean(true));
            for (value, name) in values.iter().zip(&names) {
                test = filled("_1 AND _2", &[test, filled(sql, &[value.clone(), Expr::Identifier(exact(name))])?])?;
            }
            let one = SelectItem::UnnamedExpr(Expr::value(Value::Boolean(true)));
            let mut query = query_of(vec![one], vec![relation_of(*subquery.clone(), Some(columns))])?;
            if let SetExpr::Select(select) = &mut *query.body {
                select.selection = Some(test);
            }
            *part = Expr::Exists { subquery: query.into(), negated: *negated };
            continue;
        }
        match part {
            Expr::Nested(inner) => open.push(inner),
            Expr::BinaryOp { left, op: BinaryOperator::And | BinaryOperator::Or, right } => {
                open.extend([&mut **left, &mut **right])
            }
            _ => {}
        }
    }
    Ok(())
}
