//! Spark's common types, put into a plan before DataFusion chooses its own.
//!
//! Where values of several types meet, DataFusion would turn a double into a decimal and a timestamp
//! into nanoseconds, and both lose values. It also evaluates both sides of AND and OR, where Spark lets
//! the left side guard the right.

use super::functions::{self, cast};
use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, NullEquality, Result, ScalarValue};
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    Expr, ExprFunctionExt, ExprSchemable, Join, LogicalPlan, LogicalPlanBuilder, Operator, Union, lit, when,
};
use std::sync::Arc;

/// The type for values of all these types, if DataFusion's choice would not do.
fn common(types: &[DataType]) -> Option<DataType> {
    let types: Vec<&DataType> = types.iter().filter(|kind| !kind.is_null()).collect();
    let find = |test: fn(&DataType) -> bool| types.iter().copied().find(|kind| test(kind)).cloned();
    let has_text = find(DataType::is_string).is_some();
    if types.windows(2).all(|pair| pair[0] == pair[1]) {
        None
    } else if types.iter().all(|kind| kind.is_numeric() || kind.is_string()) {
        let is_approximate =
            find(DataType::is_floating).is_some() || (has_text && find(DataType::is_decimal).is_some());
        if is_approximate {
            Some(DataType::Float64)
        } else {
            find(DataType::is_integer).filter(|_| has_text).and(Some(DataType::Int64))
        }
    } else if types.iter().all(|kind| kind.is_string() || matches!(kind, DataType::Date32 | DataType::Timestamp(..))) {
        find(|kind| matches!(kind, DataType::Timestamp(_, Some(_))))
            .or(find(|kind| matches!(kind, DataType::Timestamp(..))))
            .or(Some(DataType::Date32))
    } else {
        find(|kind| *kind == DataType::Boolean).filter(|_| has_text)
    }
}

/// Gives some expressions their common type.
fn unify<'a>(members: impl IntoIterator<Item = &'a mut Expr>, schema: &DFSchema) -> Result<()> {
    let members: Vec<&mut Expr> = members.into_iter().collect();
    let Ok(types) = members.iter().map(|member| member.get_type(schema)).collect::<Result<Vec<_>>>() else {
        return Ok(());
    };
    let Some(kind) = common(&types) else { return Ok(()) };
    for (member, _) in members.into_iter().zip(types).filter(|(_, own)| *own != kind) {
        *member = cast(std::mem::take(member), &kind)?;
    }
    Ok(())
}

/// Whether the expression divides, or reads text as something else: what people write guards for.
fn wants_guard(expr: &Expr, schema: &DFSchema) -> Result<bool> {
    let is_join_key = matches!(expr, Expr::BinaryExpr(equal) if equal.op == Operator::Eq && equal.left.any_column_refs() && equal.right.any_column_refs());
    let is_risky = |part: &Expr| {
        let Expr::ScalarFunction(call) = part else { return Ok(false) };
        let parses = call.name() == functions::CAST
            && call.args[0].any_column_refs()
            && call.args[0].get_type(schema)?.is_string();
        Ok(parses || (functions::DIVISIONS.contains(&call.name()) && call.args[1].any_column_refs()))
    };
    Ok(!is_join_key && expr.exists(is_risky)? && !has_subquery(expr))
}

pub fn has_subquery(expr: &Expr) -> bool {
    let is_subquery = |part: &Expr| {
        Ok(matches!(
            part,
            Expr::ScalarSubquery(_)
                | Expr::InSubquery(_)
                | Expr::Exists(_)
                | Expr::SetComparison(_)
                | Expr::OuterReferenceColumn(..)
        ))
    };
    expr.exists(is_subquery).unwrap_or(true)
}

fn integer(literal: &Expr) -> Option<i64> {
    match literal {
        Expr::Cast(typed) => integer(&typed.expr),
        Expr::Literal(ScalarValue::Int64(number), _) => *number,
        _ => None,
    }
}

/// Gives values that are joined as text Spark's spelling.
fn spell<'a>(parts: impl IntoIterator<Item = &'a mut Expr>, schema: &DFSchema) -> Result<()> {
    for part in parts {
        if part.get_type(schema).is_ok_and(|kind| kind.is_floating() || kind.is_temporal()) {
            *part = cast(std::mem::take(part), &DataType::Utf8View)?;
        }
    }
    Ok(())
}

/// Whether it holds an interval of hours, minutes or seconds, which makes a date a timestamp.
fn has_time_of_day(expr: &Expr, schema: &DFSchema) -> Result<bool> {
    let is_timed = |part: &Expr| {
        Ok(
            matches!(part.as_literal(), Some(ScalarValue::IntervalMonthDayNano(Some(interval))) if interval.nanoseconds != 0),
        )
    };
    Ok(matches!(expr.get_type(schema), Ok(DataType::Duration(_)))
        || (matches!(expr.get_type(schema), Ok(DataType::Interval(_))) && expr.exists(is_timed)?))
}

fn node(mut expr: Expr, schema: &DFSchema, zone: &str) -> Result<Expr> {
    use Operator::*;
    match &mut expr {
        Expr::BinaryExpr(binary)
            if matches!(binary.op, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom) =>
        {
            unify([&mut *binary.left, &mut *binary.right], schema)?;
        }
        Expr::BinaryExpr(binary)
            if matches!(binary.op, And | Or)
                && wants_guard(&binary.right, schema)?
                && !binary.left.is_volatile()
                && !has_subquery(&binary.left) =>
        {
            let is_open =
                if binary.op == And { binary.left.clone().is_not_false() } else { binary.left.clone().is_not_true() };
            // DataFusion would turn a CASE of truth values back into AND.
            let number = datafusion::logical_expr::cast(std::mem::take(&mut *binary.right), DataType::Int8);
            *binary.right = when(is_open, number).end()?.eq(lit(1i8));
        }
        Expr::BinaryExpr(binary) if binary.op == StringConcat => {
            spell([&mut *binary.left, &mut *binary.right], schema)?
        }
        Expr::BinaryExpr(binary)
            if matches!(binary.op, Plus | Minus)
                && (has_time_of_day(&binary.left, schema)? || has_time_of_day(&binary.right, schema)?) =>
        {
            for side in [&mut *binary.left, &mut *binary.right]
                .into_iter()
                .filter(|side| matches!(side.get_type(schema), Ok(DataType::Date32)))
            {
                *side = cast(std::mem::take(side), &DataType::Timestamp(TimeUnit::Microsecond, Some(zone.into())))?;
            }
        }
        Expr::InList(list) => unify(std::iter::once(&mut *list.expr).chain(&mut list.list), schema)?,
        Expr::Case(case) => {
            if let Some(value) = &mut case.expr {
                unify(case.when_then_expr.iter_mut().map(|(test, _)| &mut **test).chain([&mut **value]), schema)?;
            }
            unify(
                case.when_then_expr.iter_mut().map(|(_, value)| &mut **value).chain(case.else_expr.as_deref_mut()),
                schema,
            )?;
        }
        Expr::ScalarFunction(call) => match call.func.name() {
            "nullif" | "greatest" | "least" | "array" | "make_array" => unify(&mut call.args, schema)?,
            "concat" if call.args.iter().any(|part| part.get_type(schema).is_ok_and(|kind| kind.is_nested())) => {
                return Ok(datafusion::functions_nested::expr_fn::array_concat(call.args.clone()));
            }
            "concat" | "concat_ws" => spell(&mut call.args, schema)?,
            // The type keeps only the digits that rounding leaves, and gains one for the carry.
            "round"
                if let (Ok(DataType::Decimal128(precision, scale)), Some(digits)) =
                    (call.args[0].get_type(schema), call.args.get(1).map_or(Some(0), integer)) =>
            {
                let kept = digits.clamp(0, scale.max(0).into()) as i8;
                let kind = DataType::Decimal128(((precision as i8 - scale + 1 + kept) as u8).min(38), kept);
                return Ok(cast(expr, &kind)?);
            }
            "round" if matches!(call.args[0].get_type(schema), Ok(DataType::Float64)) => {
                return Ok(functions::round(call.args[0].clone(), call.args.get(1).cloned().unwrap_or(lit(0))));
            }
            _ => {}
        },
        _ => {}
    }
    Ok(expr)
}

/// For an expression that stands outside a query.
pub fn expr(expr: Expr, schema: &DFSchema, zone: &str) -> Result<Expr> {
    let with_subqueries = LogicalPlan::Filter(datafusion::logical_expr::Filter::new(
        expr,
        Arc::new(LogicalPlanBuilder::empty(false).build()?),
    ));
    let expr = with_subqueries
        .map_subqueries(|subquery| plan(subquery, zone).map(Transformed::yes))?
        .data
        .expressions()
        .swap_remove(0);
    Ok(expr.transform_up(|part| node(part, schema, zone).map(Transformed::yes))?.data)
}

/// DataFusion has already cast the values to its own common type.
fn values(mut rows: Vec<Vec<Expr>>, schema: &DFSchema) -> Result<LogicalPlan> {
    for (column, field) in schema.fields().iter().enumerate() {
        for row in &mut rows {
            if let Expr::Cast(added) = &row[column]
                && added.field.data_type() == field.data_type()
                && added.expr.as_literal().is_none()
            {
                row[column] = *added.expr.clone();
            }
        }
        unify(rows.iter_mut().map(|row| &mut row[column]), &DFSchema::empty())?;
    }
    LogicalPlanBuilder::values(rows)?.build()
}

fn union(inputs: Vec<Arc<LogicalPlan>>) -> Result<LogicalPlan> {
    let kind = |column| {
        common(&inputs.iter().map(|input| input.schema().field(column).data_type().clone()).collect::<Vec<_>>())
    };
    let kinds: Vec<Option<DataType>> = (0..inputs[0].schema().fields().len()).map(kind).collect();
    let conformed = |input: &Arc<LogicalPlan>| {
        let column = |(column, kind): (Column, &Option<DataType>)| match kind {
            Some(kind) => Ok(cast(Expr::Column(column.clone()), kind)?.alias_qualified(column.relation, column.name)),
            None => Ok(Expr::Column(column)),
        };
        let columns = input.schema().columns().into_iter().zip(&kinds).map(column).collect::<Result<Vec<_>>>()?;
        LogicalPlanBuilder::from(input.clone()).project(columns)?.build().map(Arc::new)
    };
    let inputs =
        if kinds.iter().any(Option::is_some) { inputs.iter().map(conformed).collect::<Result<_>>()? } else { inputs };
    Union::try_new_with_loose_types(inputs).map(LogicalPlan::Union)
}

/// DataFusion plans EXCEPT ALL and INTERSECT ALL as joins that ignore how often a row occurs. Numbering
/// each row's repeats, and joining on the number too, makes them count.
fn counting_repeats(join: &Join) -> Result<LogicalPlan> {
    let numbered = |side: &Arc<LogicalPlan>, name: &str| {
        let columns: Vec<Expr> = side.schema().columns().into_iter().map(Expr::Column).collect();
        LogicalPlanBuilder::from(side.clone()).window([row_number().partition_by(columns).build()?.alias(name)])
    };
    let names = ["__dredge_left_repeat", "__dredge_right_repeat"];
    let mut on = join.on.clone();
    on.push((Expr::Column(Column::new_unqualified(names[0])), Expr::Column(Column::new_unqualified(names[1]))));
    let (left, right) = (numbered(&join.left, names[0])?.build()?, numbered(&join.right, names[1])?.build()?);
    let joined = Join { left: left.into(), right: right.into(), on, ..join.clone() };
    LogicalPlanBuilder::from(LogicalPlan::Join(joined).recompute_schema()?)
        .project(join.left.schema().columns().into_iter().map(Expr::Column))?
        .build()
}

pub fn plan(plan: LogicalPlan, zone: &str) -> Result<LogicalPlan> {
    let coerced = plan.transform_up_with_subqueries(|plan| {
        let (schema, names) = (merge_schema(&plan.inputs()), NamePreserver::new(&plan));
        let plan = plan.map_expressions(|expr| {
            let name = names.save(&expr);
            Ok(expr
                .transform_up(|part| node(part, &schema, zone).map(Transformed::yes))?
                .update_data(|expr| name.restore(expr)))
        })?;
        let plan = match plan.data {
            LogicalPlan::Values(rows) => values(rows.values, &rows.schema)?,
            LogicalPlan::Union(all) => union(all.inputs)?,
            LogicalPlan::Join(join)
                if join.null_equality == NullEquality::NullEqualsNull
                    && !matches!(*join.left, LogicalPlan::Distinct(_)) =>
            {
                counting_repeats(&join)?
            }
            other => other.recompute_schema()?,
        };
        Ok(Transformed::yes(plan))
    })?;
    Ok(coerced.data)
}
