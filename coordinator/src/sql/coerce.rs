//! Spark's common types, put into a plan before DataFusion chooses its own.
//!
//! Where values of several types meet, DataFusion would turn a double into a decimal and a timestamp
//! into nanoseconds, and both lose values. It also evaluates both sides of AND and OR, where Spark lets
//! the left side guard the right.

use super::functions::{self, cast};
use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, DFSchema, NullEquality, Result, ScalarValue};
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    Expr, ExprFunctionExt, ExprSchemable, Join, LogicalPlan, LogicalPlanBuilder, Operator, Sort, Union, lit, when,
};
use dredge_worker::functions::wider;
use std::sync::Arc;

const REPEATS: [&str; 2] = ["__dredge_left_repeat", "__dredge_right_repeat"];

/// The type for values of all these types, unless they have it already or have none.
fn common(types: &[DataType]) -> Option<DataType> {
    let mut types: Vec<&DataType> = types.iter().filter(|kind| !kind.is_null()).collect();
    if types.iter().all(|kind| kind.is_string()) || types.windows(2).all(|pair| pair[0] == pair[1]) {
        return None;
    }
    types.sort_by_key(|kind| !kind.is_string());
    types.into_iter().try_fold(DataType::Null, |all, kind| wider(&all, kind))
}

/// The same for values that are compared. Exact numbers are left to DataFusion, which then casts the
/// constant and not the column, so that statistics can rule out files.
fn unify_compared<'a>(members: impl IntoIterator<Item = &'a mut Expr>, schema: &DFSchema) -> Result<()> {
    let members: Vec<&mut Expr> = members.into_iter().collect();
    let is = |member: &Expr, test: fn(&DataType) -> bool| {
        member.get_type(schema).is_ok_and(|kind| test(&kind) || kind.is_null())
    };
    if members.iter().all(|member| is(member, |kind| kind.is_integer() || kind.is_decimal())) {
        return Ok(());
    } else if members.iter().all(|member| is(member, |kind| matches!(kind, DataType::Interval(_)))) {
        // Arrow would compare the days before it looks at the hours.
        let length = DataType::Duration(arrow::datatypes::TimeUnit::Microsecond);
        return members
            .into_iter()
            .try_for_each(|member| Ok(cast(std::mem::take(member), &length).map(|own| *member = own)?));
    }
    unify(members, schema)
}

/// Gives some expressions their common type.
pub fn unify<'a>(members: impl IntoIterator<Item = &'a mut Expr>, schema: &DFSchema) -> Result<()> {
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

/// A set would tell `-0.0` from `0.0`. Adding zero takes the sign off.
fn with_one_zero(value: &mut Expr, schema: &DFSchema) -> Result<()> {
    if let Some(kind) = value.get_type(schema).ok().filter(DataType::is_floating) {
        *value = functions::Operation::Add.apply(std::mem::take(value), lit(ScalarValue::new_zero(&kind)?));
    }
    Ok(())
}

/// Whether it divides, indexes an array or reads text as something else: what people write guards for.
fn wants_guard(expr: &Expr, schema: &DFSchema) -> Result<bool> {
    let is_join_key = matches!(expr, Expr::BinaryExpr(equal) if equal.op == Operator::Eq && equal.left.any_column_refs() && equal.right.any_column_refs());
    // A plan may come here twice.
    let is_guarded =
        matches!(expr, Expr::BinaryExpr(equal) if matches!(*equal.left, Expr::Case(_)) && *equal.right == lit(1i8));
    let is_risky = |part: &Expr| {
        let Expr::ScalarFunction(call) = part else { return Ok(false) };
        let is_of = |test: fn(&DataType) -> bool| {
            call.args[0].any_column_refs() && call.args[0].get_type(schema).is_ok_and(|kind| test(&kind))
        };
        Ok(match call.name() {
            functions::CAST | "spark_parse_time" | "spark_parse_json" => is_of(DataType::is_string),
            "spark_subscript" | "spark_element_at" => is_of(|kind| matches!(kind, DataType::List(_))),
            name => functions::DIVISIONS.contains(&name) && call.args[1].any_column_refs(),
        })
    };
    Ok(!is_join_key && !is_guarded && expr.exists(is_risky)? && !has_subquery(expr))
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

pub fn node(mut expr: Expr, schema: &DFSchema) -> Result<Expr> {
    use Operator::*;
    match &mut expr {
        Expr::BinaryExpr(binary)
            if matches!(binary.op, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom) =>
        {
            unify_compared([&mut *binary.left, &mut *binary.right], schema)?;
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
        Expr::InList(list) => {
            unify_compared(std::iter::once(&mut *list.expr).chain(&mut list.list), schema)?;
            with_one_zero(&mut list.expr, schema)?;
        }
        Expr::AggregateFunction(call) if call.params.distinct || call.func.name() == "collect_set" => {
            call.params.args.iter_mut().try_for_each(|value| with_one_zero(value, schema))?;
        }
        Expr::Case(case) => {
            if let Some(value) = &mut case.expr {
                unify_compared(
                    case.when_then_expr.iter_mut().map(|(test, _)| &mut **test).chain([&mut **value]),
                    schema,
                )?;
            }
            unify(
                case.when_then_expr.iter_mut().map(|(_, value)| &mut **value).chain(case.else_expr.as_deref_mut()),
                schema,
            )?;
        }
        Expr::ScalarFunction(call) if matches!(call.name(), "greatest" | "least") => unify(&mut call.args, schema)?,
        Expr::InSubquery(test) if let [column] = &test.subquery.subquery.schema().columns()[..] => {
            let types = [test.expr.get_type(schema)?, test.subquery.subquery.schema().field(0).data_type().clone()];
            if let Some(kind) = common(&types).filter(|kind| !kind.is_integer() && !kind.is_decimal()) {
                *test.expr = cast(std::mem::take(&mut *test.expr), &kind)?;
                let values = cast(Expr::Column(column.clone()), &kind)?.alias("__dredge_value");
                test.subquery.subquery =
                    LogicalPlanBuilder::from(test.subquery.subquery.clone()).project([values])?.build()?.into();
            }
        }
        _ => {}
    }
    super::subqueries::reshaped(expr)
}

/// The types of a lambda's parameters follow those of its array.
fn nodes(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let expr = expr.transform_up(|part| node(part, schema).map(Transformed::yes))?.data;
    match expr.exists(|part| Ok(matches!(part, Expr::Lambda(_))))? {
        true => Ok(expr.clone().resolve_lambda_variables(schema).map_or(expr, |resolved| resolved.data)),
        false => Ok(expr),
    }
}

/// For an expression that stands outside a query.
pub fn expr(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    if !has_subquery(&expr) {
        return nodes(expr, schema);
    }
    let with_subqueries = LogicalPlan::Filter(datafusion::logical_expr::Filter::new(
        expr,
        Arc::new(LogicalPlanBuilder::empty(false).build()?),
    ));
    let expr = with_subqueries
        .map_subqueries(|subquery| plan(subquery).map(Transformed::yes))?
        .data
        .expressions()
        .swap_remove(0);
    nodes(expr, schema)
}

/// Gives the columns of several inputs their common types.
fn conformed(inputs: Vec<Arc<LogicalPlan>>) -> Result<Vec<Arc<LogicalPlan>>> {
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
    if kinds.iter().any(Option::is_some) { inputs.iter().map(conformed).collect() } else { Ok(inputs) }
}

/// EXCEPT or INTERSECT.
fn set_operation(join: Join) -> Result<LogicalPlan> {
    let (left, is_distinct) = match &*join.left {
        LogicalPlan::Distinct(rows) => (rows.input().clone(), true),
        _ => (join.left.clone(), false),
    };
    let sides = conformed(vec![left, join.right.clone()])?;
    let left = if is_distinct {
        LogicalPlanBuilder::from(sides[0].clone()).distinct()?.build()?.into()
    } else {
        sides[0].clone()
    };
    let join = Join { left, right: sides[1].clone(), ..join };
    // The plan of a view comes here a second time.
    let is_counted = join.left.schema().has_column_with_unqualified_name(REPEATS[0]);
    if is_distinct || is_counted { LogicalPlan::Join(join).recompute_schema() } else { counting_repeats(&join) }
}

/// DataFusion plans EXCEPT ALL and INTERSECT ALL as joins that ignore how often a row occurs. Numbering
/// each row's repeats, and joining on the number too, makes them count.
fn counting_repeats(join: &Join) -> Result<LogicalPlan> {
    let numbered = |side: &Arc<LogicalPlan>, name: &str| {
        let columns: Vec<Expr> = side.schema().columns().into_iter().map(Expr::Column).collect();
        LogicalPlanBuilder::from(side.clone()).window([row_number().partition_by(columns).build()?.alias(name)])
    };
    let mut on = join.on.clone();
    on.push((Expr::Column(Column::new_unqualified(REPEATS[0])), Expr::Column(Column::new_unqualified(REPEATS[1]))));
    let (left, right) = (numbered(&join.left, REPEATS[0])?.build()?, numbered(&join.right, REPEATS[1])?.build()?);
    let joined = Join { left: left.into(), right: right.into(), on, ..join.clone() };
    LogicalPlanBuilder::from(LogicalPlan::Join(joined).recompute_schema()?)
        .project(join.left.schema().columns().into_iter().map(Expr::Column))?
        .build()
}

/// DataFusion drops a sort below an aggregate, unless the sort has a limit.
fn keeping_order(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    match plan {
        LogicalPlan::Sort(sort) => {
            Ok(Transformed::yes(LogicalPlan::Sort(Sort { fetch: sort.fetch.or(Some(1 << 40)), ..sort })))
        }
        LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) | LogicalPlan::Filter(_) => {
            plan.map_children(keeping_order)
        }
        _ => Ok(Transformed::no(plan)),
    }
}

fn follows_order(function: &Expr) -> bool {
    matches!(function.clone().unalias(), Expr::AggregateFunction(call) if call.params.order_by.is_empty()
        && matches!(call.func.name(), "collect_list" | "first_value" | "last_value" | "string_agg"))
}

pub fn plan(plan: LogicalPlan) -> Result<LogicalPlan> {
    let coerced = plan.transform_up_with_subqueries(|plan| {
        let (schema, names) = (merge_schema(&plan.inputs()), NamePreserver::new(&plan));
        let plan = plan.map_expressions(|expr| {
            let name = names.save(&expr);
            Ok(Transformed::yes(name.restore(nodes(expr, &schema)?)))
        })?;
        let plan = match plan.data {
            LogicalPlan::Union(all) => LogicalPlan::Union(Union::try_new_with_loose_types(conformed(all.inputs)?)?),
            LogicalPlan::Join(join) if join.null_equality == NullEquality::NullEqualsNull => set_operation(join)?,
            LogicalPlan::Aggregate(groups) if groups.aggr_expr.iter().any(follows_order) => {
                LogicalPlan::Aggregate(groups).map_children(keeping_order)?.data.recompute_schema()?
            }
            other => other.recompute_schema()?,
        };
        Ok(Transformed::yes(plan))
    })?;
    Ok(coerced.data)
}
