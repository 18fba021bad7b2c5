//! Subqueries, in the shapes that DataFusion turns into joins without changing their meaning.
//!
//! It moves a correlated condition up through whatever is above it. That loses the one row which an
//! aggregate gives for no input, and it widens a window. It also looks for IN and EXISTS only in filters,
//! and minds the nulls of NOT IN only in the simplest of them.

use super::functions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, ScalarValue};
use datafusion::functions_aggregate::expr_fn::{count, first_value};
use datafusion::logical_expr::expr::InSubquery;
use datafusion::logical_expr::expr_fn::{in_subquery, not_exists, scalar_subquery};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::{conjunction, split_conjunction_owned};
use datafusion::logical_expr::{Expr, Filter, LogicalPlan, LogicalPlanBuilder, SortExpr, lit};
use datafusion::optimizer::decorrelate::PullUpCorrelatedExpr;
use datafusion::optimizer::decorrelate_predicate_subquery::DecorrelatePredicateSubquery;
use datafusion::optimizer::{ApplyOrder, Optimizer, OptimizerConfig, OptimizerRule};
use dredge_common::{Error, Kind};
use std::sync::Arc;

type Plan = Arc<LogicalPlan>;

pub fn unsupported() -> Error {
    Error::new(Kind::Request, "a subquery of this shape, or in this place, is not supported; write it as a join")
}

fn is_correlated(plan: &LogicalPlan) -> bool {
    !plan.all_out_ref_exprs().is_empty()
}

fn first_column(plan: &LogicalPlan) -> Expr {
    Expr::Column(plan.schema().qualified_field(0).into())
}

fn scalar(rows: LogicalPlanBuilder) -> Result<Expr> {
    Ok(scalar_subquery(rows.build()?.into()))
}

/// The input of the aggregate without GROUP BY that gives a query its one row.
fn aggregated(plan: &LogicalPlan) -> Option<&Plan> {
    match plan {
        LogicalPlan::Projection(_) | LogicalPlan::SubqueryAlias(_) => aggregated(plan.inputs()[0]),
        LogicalPlan::Aggregate(rows) if rows.group_expr.is_empty() => Some(&rows.input),
        _ => None,
    }
}

/// The HAVING of such an aggregate.
fn having(plan: &LogicalPlan) -> Option<&Filter> {
    match plan {
        LogicalPlan::Projection(rows) => having(&rows.input),
        LogicalPlan::Filter(filter) if aggregated(&filter.input).is_some_and(|rows| is_correlated(rows)) => {
            Some(filter)
        }
        _ => None,
    }
}

/// The input of a LIMIT that has no OFFSET, and the rows that it keeps.
fn limited(plan: &LogicalPlan) -> Option<(&Plan, i64)> {
    let LogicalPlan::Limit(limit) = plan else { return None };
    let count = match limit.fetch.as_deref()? {
        Expr::Cast(cast) => cast.expr.as_ref(),
        plain => plain,
    };
    let ScalarValue::Int64(Some(count)) = count.as_literal()? else { return None };
    limit.skip.is_none().then_some((&limit.input, *count))
}

/// Refuses a plan through which a correlated condition cannot move.
fn check(plan: &LogicalPlan) -> Result<()> {
    let is_in_the_way = |node: &LogicalPlan| {
        let spans_rows = matches!(node, LogicalPlan::Window(_) | LogicalPlan::Limit(_)) || aggregated(node).is_some();
        Ok(spans_rows && is_correlated(node))
    };
    if plan.exists(is_in_the_way)? { Err(unsupported().into()) } else { Ok(()) }
}

/// A query's value, its order, and the rows that both are computed from.
fn ordered(plan: &Plan) -> (Expr, Vec<SortExpr>, Plan) {
    match &**plan {
        LogicalPlan::Sort(sort) => (first_column(plan), sort.expr.clone(), sort.input.clone()),
        LogicalPlan::Projection(values) if let LogicalPlan::Sort(sort) = &*values.input => {
            (values.expr[0].clone().unalias(), sort.expr.clone(), sort.input.clone())
        }
        _ => (first_column(plan), Vec::new(), plan.clone()),
    }
}

/// The value of a query that is not an aggregate.
fn only_value(plan: &Plan) -> Result<Expr> {
    let first = limited(plan).filter(|(_, count)| *count == 1);
    let (value, order, rows) = ordered(first.map_or(plan, |(input, _)| input));
    check(&rows)?;
    let of_all = |function: Expr| {
        let all = LogicalPlanBuilder::from(rows.clone());
        scalar(all.aggregate(Vec::<Expr>::new(), [function.alias("__dredge_value")])?)
    };
    let value = of_all(first_value(value, order))?;
    if first.is_some() {
        return Ok(value);
    }
    let message = "a subquery that stands for one value gives several rows".into();
    Ok(functions::check(value, of_all(count(lit(1)))?.lt_eq(lit(1i64)), message, Vec::new()))
}

/// What a subquery is planned as. Any other expression stays.
pub fn reshaped(expr: Expr) -> Result<Expr> {
    // Without a row it is null, even if its column never is.
    let may_be_empty = matches!(&expr, Expr::ScalarSubquery(value) if aggregated(&value.subquery).is_none());
    decorrelatable(expr).map(|expr| if may_be_empty { functions::nullable(expr) } else { expr })
}

fn decorrelatable(expr: Expr) -> Result<Expr> {
    let plan = match &expr {
        Expr::Exists(test) => test.subquery.subquery.clone(),
        Expr::InSubquery(test) => test.subquery.subquery.clone(),
        Expr::ScalarSubquery(value) => value.subquery.clone(),
        _ => return Ok(expr),
    };
    if !is_correlated(&plan) || (plan.schema().fields().len() != 1 && !matches!(expr, Expr::Exists(_))) {
        return Ok(expr);
    }
    let holds = |test: Expr, negated: bool| if negated { test.is_not_true() } else { test.is_true() };
    let (input, having) = (aggregated(&plan), having(&plan));
    input.or(having.and_then(|filter| aggregated(&filter.input))).map(|rows| check(rows)).transpose()?;
    match (expr, input, having) {
        (Expr::Exists(test), Some(_), _) => Ok(lit(!test.negated)),
        (Expr::Exists(test), _, Some(filter)) => {
            let value = filter.predicate.clone().alias("__dredge_value");
            Ok(holds(scalar(LogicalPlanBuilder::from(filter.input.clone()).project([value])?)?, test.negated))
        }
        (expr @ Expr::Exists(_), ..) => check(limited(&plan).map_or(&plan, |(input, _)| input)).map(|()| expr),
        (Expr::InSubquery(test), Some(_), _) => {
            let compare = if test.negated { Expr::not_eq } else { Expr::eq };
            Ok(holds(compare(*test.expr, scalar_subquery(plan.clone())), false))
        }
        (expr @ Expr::InSubquery(_), ..) => check(&plan).map(|()| expr),
        (_, None, None) => only_value(&plan),
        (expr, ..) => Ok(expr),
    }
}

/// NOT IN holds if no value is equal, and none might be.
fn minding_nulls(expr: Expr) -> Result<Transformed<Expr>> {
    let Expr::InSubquery(InSubquery { expr, subquery, negated: true }) = expr else { return Ok(Transformed::no(expr)) };
    let (plan, value) = (subquery.subquery.clone(), first_column(&subquery.subquery));
    let none = |rows: LogicalPlanBuilder| rows.limit(0, Some(1))?.build().map(|rows| not_exists(rows.into()));
    let has_no_null = none(LogicalPlanBuilder::from(plan.clone()).filter(value.is_null())?)?;
    let is_known = expr.clone().is_not_null().or(none(LogicalPlanBuilder::from(plan.clone()))?);
    Ok(Transformed::yes(in_subquery(*expr, plan).is_not_true().and(has_no_null).and(is_known)))
}

fn is_test(expr: &Expr) -> bool {
    matches!(expr, Expr::Exists(_) | Expr::InSubquery(_))
}

/// Refuses a correlated value that will not become a join, before a later rule trips over it.
fn check_value(expr: &Expr) -> Result<()> {
    let Expr::ScalarSubquery(value) = expr else { return Ok(()) };
    let mut pulling = PullUpCorrelatedExpr::new().with_need_handle_count_bug(true);
    (*value.subquery).clone().rewrite(&mut pulling)?;
    if pulling.can_pull_up { Ok(()) } else { Err(unsupported().into()) }
}

/// Joins the input with the subquery of an IN or an EXISTS, and gives the column that has the answer.
fn marked(test: Expr, input: &mut Plan, config: &dyn OptimizerConfig) -> Result<Transformed<Expr>> {
    if !is_test(&test) {
        return Ok(Transformed::no(test));
    }
    let filter = LogicalPlan::Filter(Filter::new(test.is_true(), input.clone()));
    if let LogicalPlan::Projection(rows) = DecorrelatePredicateSubquery::new().rewrite(filter, config)?.data
        && let LogicalPlan::Filter(Filter { predicate: Expr::IsTrue(mark), input: joined, .. }) = &*rows.input
    {
        *input = joined.clone();
        return Ok(Transformed::yes(*mark.clone()));
    }
    Err(unsupported().into())
}

/// Sees to the INs and EXISTS that DataFusion's next rule would miss or get wrong.
#[derive(Debug)]
struct Tests;

impl OptimizerRule for Tests {
    fn name(&self) -> &str {
        "subquery_tests"
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        Some(ApplyOrder::TopDown)
    }

    fn rewrite(&self, plan: LogicalPlan, config: &dyn OptimizerConfig) -> Result<Transformed<LogicalPlan>> {
        let find = |expr: &Expr| {
            Ok(if expr.exists(|part| check_value(part).map(|()| is_test(part)))? {
                TreeNodeRecursion::Stop
            } else {
                TreeNodeRecursion::Continue
            })
        };
        if plan.apply_expressions(find)? != TreeNodeRecursion::Stop {
            return Ok(Transformed::no(plan));
        }
        match plan {
            LogicalPlan::Filter(filter) => {
                let term = |term: Expr| match &term {
                    Expr::InSubquery(test)
                        if test.expr.any_column_refs() && !is_correlated(&test.subquery.subquery) =>
                    {
                        Ok(term)
                    }
                    _ => Ok(term.transform_up(minding_nulls)?.data),
                };
                let terms = split_conjunction_owned(filter.predicate).into_iter().map(term);
                let predicate = conjunction(terms.collect::<Result<Vec<_>>>()?).unwrap_or(lit(true));
                Ok(Transformed::yes(LogicalPlan::Filter(Filter::new(predicate, filter.input))))
            }
            LogicalPlan::Projection(_) | LogicalPlan::Aggregate(_) => {
                let (names, mut input) = (NamePreserver::new(&plan), Arc::new(plan.inputs()[0].clone()));
                let plan = plan.map_expressions(|expr| {
                    let name = names.save(&expr);
                    let expr = expr.transform_up(minding_nulls)?.data;
                    Ok(expr
                        .transform_up(|part| marked(part, &mut input, config))?
                        .update_data(|expr| name.restore(expr)))
                })?;
                plan.data.map_children(|_| Ok(Transformed::yes((*input).clone())))
            }
            other => Ok(Transformed::no(other)),
        }
    }
}

/// DataFusion's rules, with ours among them.
pub fn optimizer_rules() -> Vec<Arc<dyn OptimizerRule + Send + Sync>> {
    let mut rules = Optimizer::new().rules;
    let place = rules.iter().position(|rule| rule.name() == DecorrelatePredicateSubquery::new().name());
    rules.insert(place.unwrap_or_default(), Arc::new(Tests));
    rules
}
