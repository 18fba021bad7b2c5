//! The clauses of a merge, resolved against both sides, and the query that applies them.

use super::prune::Key;
use super::source::{PRESENT_COLUMN, Source};
use crate::log::Definition;
use crate::scan::{FILE_COLUMN, POSITION_COLUMN, Provider};
use crate::sql::{self, Action, Merge, Planner, When, functions};
use crate::write::{Given, NewRows};
use arrow::datatypes::DataType;
use datafusion::catalog::TableProvider;
use datafusion::common::{Column, DFSchema, JoinType, TableReference};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::expr::Case;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, lit};
use dredge_common::schema::Field;
use dredge_common::{Result, fail};
use dredge_proto::Effect;
use std::sync::Arc;

/// Stands for the clause of a matched row that passes none. It is kept only to notice a second match.
pub const NO_CLAUSE: u32 = u32::MAX;
const CLAUSE_COLUMN: &str = "__dredge_clause";

pub struct Clause {
    pub when: When,
    pub condition: Expr,
}

pub struct Clauses<'a> {
    pub(super) merge: &'a Merge,
    /// As it will be; the target is read as it is.
    pub(super) table: &'a Definition,
    /// Each of its columns before the merge.
    old: Vec<Expr>,
    /// Absent if no clause makes a row, so that a DELETE works whatever the table's rules are.
    pub(super) rows: Option<NewRows<'a>>,
    /// Both sides.
    pub schema: DFSchema,
    pub on: Option<Expr>,
    pub clauses: Vec<Clause>,
    /// By clause. `None` for a DELETE.
    givens: Vec<Option<Given>>,
}

pub fn qualified(alias: &str, name: &str) -> Expr {
    Expr::Column(Column::new(Some(TableReference::bare(alias)), name))
}

impl<'a> Clauses<'a> {
    pub fn resolve(
        planner: &'a Planner<'a>,
        merge: &'a Merge,
        table: &'a Definition,
        target: &Provider,
        source: Option<&Source>,
    ) -> Result<Self> {
        planner.learn_spellings(&table.shape.schema);
        let stored = &target.shape.schema.0;
        let target = DFSchema::try_from_qualified_schema(TableReference::bare(merge.alias.as_str()), &target.schema())?;
        let schema = source.map_or(Ok(target.clone()), |source| source.schema().join(&target))?;
        let condition = |predicate: &sql::Predicate, scope: &DFSchema| {
            let expr = planner.expr(&predicate.expr, scope)?;
            match expr.get_type(scope)? {
                DataType::Boolean | DataType::Null => functions::cast(expr, &DataType::Boolean),
                _ => fail!(Request, "the condition {} is not true or false", predicate.text),
            }
        };
        let on = merge.source.as_ref().map(|(_, on)| condition(on, &schema)).transpose()?;
        let makes_rows = merge.clauses.iter().any(|clause| !matches!(clause.action, Action::Delete));
        let rows = makes_rows.then(|| NewRows::new(planner, table)).transpose()?;
        let old = |(position, field): (usize, &Field)| {
            let column = qualified(&merge.alias, &field.name.to_lowercase());
            match (stored.get(position), &rows) {
                (None, Some(rows)) => rows.default(position),
                (Some(stored), Some(rows)) if stored.kind != field.kind => {
                    rows.assign_loosely(position, column, &schema)
                }
                _ => Ok(column),
            }
        };
        let old = table.shape.schema.0.iter().enumerate().map(old).collect::<Result<_>>()?;
        let mut resolved =
            Self { merge, table, old, rows, schema: schema.clone(), on, clauses: Vec::new(), givens: Vec::new() };
        for clause in &merge.clauses {
            let scope = match (clause.when, source) {
                (When::NotMatched, Some(source)) => source.schema(),
                (When::Matched, _) => &schema,
                _ => &target,
            };
            let condition = clause.condition.as_ref().map_or(Ok(lit(true)), |predicate| condition(predicate, scope))?;
            resolved.clauses.push(Clause { when: clause.when, condition });
            resolved.givens.push(resolved.given(planner, clause, scope, source)?);
        }
        Ok(resolved)
    }

    pub(super) fn old(&self, position: usize) -> Expr {
        self.old[position].clone()
    }

    /// The clauses of one kind, with their numbers.
    pub fn of(&self, when: When) -> impl Iterator<Item = (u32, &Clause)> {
        (0..).zip(&self.clauses).filter(move |(_, clause)| clause.when == when)
    }

    /// What each clause does to a stored row. An insert sets nothing there.
    pub fn effects(&self) -> Vec<Effect> {
        let is_generated = |position| self.rows.as_ref().is_some_and(|rows| rows.is_generated(position));
        let effect = |given: &Option<Given>| match given {
            None => Effect::Delete,
            Some(Given { values, is_insert }) => Effect::Update(
                (0..values.len())
                    .filter(|position| !is_insert && (values[*position].is_some() || is_generated(*position)))
                    .collect(),
            ),
        };
        self.givens.iter().map(effect).collect()
    }

    /// Whether a row may match only one source row. Deleting it twice is harmless.
    pub fn refuses_second_match(&self) -> bool {
        let mut matched = self.merge.clauses.iter().filter(|clause| clause.when == When::Matched);
        matched.any(|clause| clause.condition.is_some() || !matches!(clause.action, Action::Delete))
    }

    /// The rows of both sides, each with the number of its clause.
    fn numbered(&self, target: LogicalPlanBuilder, source: &Source) -> Result<LogicalPlanBuilder> {
        let join = match (self.merge.has(When::NotMatched), self.merge.has(When::NotMatchedBySource)) {
            (false, false) => JoinType::Inner,
            (true, false) => JoinType::Left,
            (false, true) => JoinType::Right,
            (true, true) => JoinType::Full,
        };
        let joined = source.relation()?.join_on(target.build()?, join, self.on.clone())?;
        let first_passed = |when: When, otherwise: Option<u32>| {
            let branches: Vec<_> = self
                .of(when)
                .map(|(number, clause)| (Box::new(clause.condition.clone()), Box::new(lit(number))))
                .collect();
            let otherwise = lit(datafusion::common::ScalarValue::UInt32(otherwise));
            Box::new(if branches.is_empty() {
                otherwise
            } else {
                Expr::Case(Case::new(None, branches, Some(otherwise.into())))
            })
        };
        let sides = vec![
            (qualified(&self.merge.alias, POSITION_COLUMN).is_null().into(), first_passed(When::NotMatched, None)),
            (qualified(&source.alias, PRESENT_COLUMN).is_null().into(), first_passed(When::NotMatchedBySource, None)),
        ];
        let clause = Expr::Case(Case::new(
            None,
            sides,
            Some(first_passed(When::Matched, self.refuses_second_match().then_some(NO_CLAUSE))),
        ));
        let columns = joined
            .schema()
            .columns()
            .into_iter()
            .map(Expr::Column)
            .chain([clause.alias(CLAUSE_COLUMN)])
            .collect::<Vec<_>>();
        Ok(joined.project(columns)?.filter(Expr::Column(Column::new_unqualified(CLAUSE_COLUMN)).is_not_null())?)
    }

    /// One row for each change: file, position, clause, the keys, and then, unless every clause is a
    /// DELETE, the table's columns.
    pub fn changes(&self, target: &Provider, source: Option<&Source>, keys: &[Key]) -> Result<LogicalPlan> {
        let alias = self.merge.alias.as_str();
        let target =
            LogicalPlanBuilder::scan(TableReference::bare(alias), provider_as_source(Arc::new(target.clone())), None)?;
        let (rows, clause) = match source {
            Some(source) => (self.numbered(target, source)?, Expr::Column(Column::new_unqualified(CLAUSE_COLUMN))),
            None => (target.filter(self.clauses[0].condition.clone())?, lit(0u32)),
        };
        let mut carried = vec![
            qualified(alias, FILE_COLUMN).alias("__dredge_0"),
            qualified(alias, POSITION_COLUMN).alias("__dredge_1"),
            clause.clone().alias("__dredge_2"),
        ];
        carried.extend(
            keys.iter().enumerate().map(|(index, key)| key.target.clone().alias(format!("__dredge_key_{index}"))),
        );
        match &self.rows {
            Some(new) => new.build(rows.build()?, clause, &self.givens, &|position| self.old(position), carried),
            None => Ok(rows.project(carried)?.build()?),
        }
    }
}
