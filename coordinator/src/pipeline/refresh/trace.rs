//! From the rows that changed in a query's inputs to the rows of its result that can have changed.
//!
//! For each node of the plan, from the scans up, this finds some of the node's columns and a query for
//! their *touched* values. The invariant: leave out the rows that have touched values in those columns,
//! and the node gives the same rows as before the change. It still holds with more values or fewer
//! columns, so whatever cannot be followed, such as a sum or a condition on one, is just dropped.

use super::analysis::Analysis;
use super::input::Input;
use crate::ingest::history::Changes;
use crate::sql::has_subquery;
use arrow::datatypes::DataType;
use datafusion::common::{Column, DFSchema, JoinType, NullEquality};
use datafusion::datasource::provider_as_source;
use datafusion::functions_aggregate::expr_fn::sum;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use datafusion::logical_expr::{
    Distinct, Expr, Join, LogicalPlan, LogicalPlanBuilder, Operator, Projection, TableScan, binary_expr, cast, lit,
};
use dredge_common::schema::Type;
use dredge_common::{Error, Result, fail};
use dredge_proto::Add;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// Up to this size, rewritten files are compared row by row, to find those that really changed.
const COMPARED_BYTES: u64 = 512 << 20;

#[derive(Clone)]
pub struct Touched {
    /// Its columns are named as the node's.
    pub rows: LogicalPlan,
    /// For each, its position among the node's columns.
    pub kept: Vec<usize>,
}

pub struct Tracer<'a> {
    pub analysis: &'a Analysis<'a>,
    pub inputs: &'a [Input],
    /// By input.
    pub changes: &'a BTreeMap<usize, Changes>,
    /// Rows that came and went again count too.
    pub is_gross: bool,
}

fn column(schema: &DFSchema, position: usize) -> Expr {
    Expr::Column(Column::from(schema.qualified_field(position)))
}

fn plain(name: impl Into<String>) -> Expr {
    Expr::Column(Column::new_unqualified(name))
}

fn projected(rows: LogicalPlan, values: Vec<Expr>) -> Result<LogicalPlan> {
    Ok(LogicalPlan::Projection(Projection::try_new(values, Arc::new(rows))?))
}

/// `values`, each as the column of `schema` at its position.
fn shaped(rows: LogicalPlan, schema: &DFSchema, values: impl IntoIterator<Item = (usize, Expr)>) -> Result<Touched> {
    let named = |(position, value): (usize, Expr)| {
        let (qualifier, field) = schema.qualified_field(position);
        (position, value.unalias().alias_qualified(qualifier.cloned(), field.name()))
    };
    let (kept, values): (Vec<usize>, Vec<Expr>) = values.into_iter().map(named).unzip();
    if kept.is_empty() {
        fail!(Request, "a changed row can affect any row of the result");
    }
    Ok(Touched { rows: projected(rows, values)?, kept })
}

/// The values of all the parts, in the columns that they all have.
fn stacked(parts: Vec<Touched>, schema: &DFSchema) -> Result<Touched> {
    let is_common = |position: &usize| parts.iter().all(|part| part.kept.contains(position));
    let common: Vec<usize> = (0..schema.fields().len()).filter(is_common).collect();
    let name = |position: usize| format!("__dredge_{position}");
    let mut all: Option<LogicalPlanBuilder> = None;
    for part in parts {
        let values = common.iter().filter_map(|position| Some(part.value(*position)?.alias(name(*position)))).collect();
        let rows = projected(part.rows, values)?;
        all = Some(match all {
            Some(all) => all.union(rows)?,
            None => rows.into(),
        });
    }
    let all = all.ok_or_else(|| Error::internal("there is nothing to stack"))?.build()?;
    shaped(all, schema, common.iter().map(|position| (*position, plain(name(*position)))))
}

impl Touched {
    /// All the rows that a node gives now.
    fn whole(plan: &LogicalPlan) -> Self {
        Self { rows: plan.clone(), kept: (0..plan.schema().fields().len()).collect() }
    }

    /// The node's column at this position, if it is kept.
    pub fn value(&self, position: usize) -> Option<Expr> {
        self.kept.iter().position(|kept| *kept == position).map(|own| column(self.rows.schema(), own))
    }

    fn knows(&self, expr: &Expr) -> bool {
        !has_subquery(expr) && expr.column_refs().iter().all(|column| self.rows.schema().has_column(column))
    }

    /// For a node that computes its first columns by `exprs`.
    fn computing(self, exprs: &[Expr], schema: &DFSchema) -> Result<Self> {
        let values: Vec<_> = exprs.iter().cloned().enumerate().filter(|(_, expr)| self.knows(expr)).collect();
        shaped(self.rows, schema, values)
    }

    /// For a node that passes on the column at `source(position)` of its input.
    fn passing(self, schema: &DFSchema, source: impl Fn(usize) -> Option<usize>) -> Result<Self> {
        let value = |position| Some((position, self.value(source(position)?)?));
        let values: Vec<_> = (0..schema.fields().len()).filter_map(value).collect();
        shaped(self.rows, schema, values)
    }
}

fn conditions(join: &Join) -> Vec<Expr> {
    let equal =
        if join.null_equality == NullEquality::NullEqualsNull { Operator::IsNotDistinctFrom } else { Operator::Eq };
    let keys = join.on.iter().map(|(left, right)| binary_expr(left.clone(), equal, right.clone()));
    keys.chain(join.filter.iter().flat_map(split_conjunction).cloned()).collect()
}

/// Joins on the conditions that both sides can still evaluate. `None` if those are too few for `kind`.
fn paired(join: &Join, left: &Touched, right: &Touched, kind: JoinType) -> Result<Option<Touched>> {
    let has = |column: &&Column| left.rows.schema().has_column(column) || right.rows.schema().has_column(column);
    let (known, unknown): (Vec<Expr>, Vec<Expr>) =
        conditions(join).into_iter().partition(|term| !has_subquery(term) && term.column_refs().iter().all(has));
    if !unknown.is_empty() && (known.is_empty() || kind != JoinType::Inner) {
        return Ok(None);
    }
    let rows = LogicalPlanBuilder::from(left.rows.clone());
    let rows = match known.is_empty() {
        true => rows.cross_join(right.rows.clone())?,
        false => rows.join_on(right.rows.clone(), kind, known)?,
    };
    let width = join.left.schema().fields().len();
    let kept = left.kept.iter().copied().chain(right.kept.iter().map(|position| position + width)).collect();
    Ok(Some(Touched { rows: rows.build()?, kept }))
}

impl Tracer<'_> {
    /// An error says why the changes cannot be followed.
    pub fn result(&self) -> Result<Touched> {
        self.trace(&self.analysis.plan)
    }

    fn is_changed(&self, inputs: &BTreeSet<usize>) -> bool {
        inputs.iter().any(|input| self.changes.contains_key(input))
    }

    fn trace_if_changed(&self, plan: &LogicalPlan) -> Result<Option<Touched>> {
        self.is_changed(&self.analysis.inputs_within(plan)).then(|| self.trace(plan)).transpose()
    }

    fn trace(&self, plan: &LogicalPlan) -> Result<Touched> {
        if self.is_changed(&self.analysis.inputs_of_subqueries(plan)) {
            fail!(Request, "a subquery reads the rows that changed");
        }
        let schema = plan.schema();
        match plan {
            LogicalPlan::TableScan(scan) => self.scan(scan),
            LogicalPlan::Projection(node) => self.trace(&node.input)?.computing(&node.expr, schema),
            LogicalPlan::SubqueryAlias(node) => self.trace(&node.input)?.passing(schema, Some),
            LogicalPlan::Distinct(Distinct::All(input)) => self.trace(input),
            LogicalPlan::Sort(node) if node.fetch.is_none() => self.trace(&node.input),
            LogicalPlan::Filter(node) => {
                let touched = self.trace(&node.input)?;
                match conjunction(
                    split_conjunction(&node.predicate).into_iter().filter(|term| touched.knows(term)).cloned(),
                ) {
                    Some(known) => {
                        Ok(Touched { rows: LogicalPlanBuilder::from(touched.rows).filter(known)?.build()?, ..touched })
                    }
                    None => Ok(touched),
                }
            }
            LogicalPlan::Aggregate(node) if !node.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_))) => {
                self.trace(&node.input)?.computing(&node.group_expr, schema)
            }
            LogicalPlan::Window(node) => {
                let is_key = |position: &usize| {
                    let own = column(schema, *position);
                    node.window_expr.iter().all(|window| {
                        matches!(window.clone().unalias(), Expr::WindowFunction(call) if call.params.partition_by.contains(&own))
                    })
                };
                self.trace(&node.input)?.passing(schema, |position| Some(position).filter(is_key))
            }
            LogicalPlan::Unnest(node) => {
                let is_passed = |source: &usize| {
                    !node.struct_type_columns.contains(source)
                        && node.list_type_columns.iter().all(|(list, _)| list != source)
                };
                let source = |position: usize| node.dependency_indices.get(position).copied().filter(is_passed);
                self.trace(&node.input)?.passing(schema, source)
            }
            LogicalPlan::Union(node) => {
                let parts = node.inputs.iter().filter_map(|input| self.trace_if_changed(input).transpose());
                stacked(parts.collect::<Result<_>>()?, schema)
            }
            LogicalPlan::Join(join) => self.join(join),
            _ => fail!(Request, "a changed row can affect any row of the result"),
        }
    }

    fn join(&self, join: &Join) -> Result<Touched> {
        use JoinType::*;
        let (left, right) = (self.trace_if_changed(&join.left)?, self.trace_if_changed(&join.right)?);
        let (all_left, all_right) = (Touched::whole(&join.left), Touched::whole(&join.right));
        let met = |left: &Touched, right: &Touched| match paired(join, left, right, Inner)? {
            Some(pairs) => Ok(pairs),
            None => Err(Error::new(dredge_common::Kind::Request, "the changes cannot be followed through a join")),
        };
        let width = join.left.schema().fields().len();
        let shifted = |side: Touched| Touched { kept: side.kept.iter().map(|own| own + width).collect(), ..side };
        let of_left = |pairs: Touched| pairs.passing(join.left.schema(), Some);
        let of_right = |pairs: Touched| pairs.passing(join.right.schema(), |position| Some(position + width));
        match (join.join_type, left, right) {
            (kind @ (Inner | Left), Some(left), None) => Ok(paired(join, &left, &all_right, kind)?.unwrap_or(left)),
            (kind @ (Inner | Right), None, Some(right)) => {
                Ok(paired(join, &all_left, &right, kind)?.unwrap_or_else(|| shifted(right)))
            }
            // A row that was on one side before is there now, or is touched.
            (Inner, Some(left), Some(right)) => {
                stacked(vec![met(&left, &all_right)?, met(&all_left, &right)?, met(&left, &right)?], &join.schema)
            }
            // A row of the side that is always kept changes with its matches, and so may turn to nulls or back.
            (Left | LeftSemi | LeftAnti, left, right) => {
                let matched = right.map(|right| of_left(met(&all_left, &right)?)).transpose()?;
                stacked(left.into_iter().chain(matched).collect(), join.left.schema())
            }
            (kind @ (Right | RightSemi | RightAnti), left, right) => {
                let matched = left.map(|left| of_right(met(&left, &all_right)?)).transpose()?;
                let kept = stacked(right.into_iter().chain(matched).collect(), join.right.schema())?;
                Ok(if kind == Right { shifted(kept) } else { kept })
            }
            _ => fail!(Request, "the changes cannot be followed through a full join"),
        }
    }

    fn scan(&self, scan: &TableScan) -> Result<Touched> {
        let changed =
            self.analysis.input_of(scan).and_then(|index| Some((&self.inputs[index], self.changes.get(&index)?)));
        let Some((input, changes)) = changed else { fail!(Request, "the query does not use the rows that changed") };
        let (schema, used) = (&*scan.projected_schema, input.used(&self.analysis.mentioned));
        let read = |files: &[Arc<Add>]| {
            let source = provider_as_source(Arc::new(input.provider(&self.analysis.planner, files)));
            let rows = LogicalPlanBuilder::scan(scan.table_name.clone(), source, None)?.build()?;
            shaped(rows, schema, used.iter().map(|position| (*position, column(schema, *position))))
        };
        let is_inexact =
            |kind: &Type| matches!(kind, Type::Float | Type::Double | Type::Map { .. } | Type::Variant | Type::Void);
        let is_comparable = |position: &usize| {
            let kind = &input.shape.schema.0[*position].kind;
            matches!(kind, Type::Float | Type::Double) || !kind.contains(&is_inexact)
        };
        let bytes: u64 = changes.added.iter().chain(&changes.removed).map(|file| file.size).sum();
        if self.is_gross
            || changes.added.is_empty()
            || changes.removed.is_empty()
            || bytes > COMPARED_BYTES
            || !used.iter().all(is_comparable)
        {
            return read(&changes.files().cloned().collect::<Vec<_>>());
        }
        let mut parts = vec![difference(read(&changes.added)?, read(&changes.removed)?, schema)?];
        parts.extend((!changes.fed.is_empty()).then(|| read(&changes.fed)).transpose()?);
        stacked(parts, schema)
    }
}

/// The rows that occur more often in one than in the other.
fn difference(added: Touched, removed: Touched, schema: &DFSchema) -> Result<Touched> {
    const SIGN: &str = "__dredge_sign";
    let name = |position: usize| format!("__dredge_{position}");
    let signed = |side: &Touched, sign: i64| {
        let mut values = vec![lit(sign).alias(SIGN)];
        for &position in &side.kept {
            values.push(column(schema, position).alias(name(position)));
            // Zero and minus zero are one group, and two values.
            if schema.field(position).data_type().is_floating() {
                values.push(cast(column(schema, position), DataType::Utf8).alias(name(position) + "_text"));
            }
        }
        projected(side.rows.clone(), values)
    };
    let both = LogicalPlanBuilder::from(signed(&added, 1)?).union(signed(&removed, -1)?)?;
    let keys: Vec<Expr> = both.schema().fields().iter().skip(1).map(|field| plain(field.name())).collect();
    let balances = both.aggregate(keys, [sum(plain(SIGN)).alias("__dredge_balance")])?;
    let rows = balances.filter(plain("__dredge_balance").not_eq(lit(0i64)))?.build()?;
    shaped(rows, schema, added.kept.iter().map(|position| (*position, plain(name(*position)))))
}
