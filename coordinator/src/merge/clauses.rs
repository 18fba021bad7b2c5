//! The clauses of a merge, resolved against both sides, and the query that applies them.

use super::prune::Key;
use super::source::{PRESENT_COLUMN, Source};
use crate::log::Definition;
use crate::scan::{FILE_COLUMN, POSITION_COLUMN, Provider};
use crate::sql::{self, Action, Merge, Planner, When, functions};
use crate::write::{EVOLUTION_HINT, Given, NewRows, evolves, grafted, is_computed, is_default, padded};
use arrow::datatypes::DataType;
use datafusion::catalog::TableProvider;
use datafusion::common::{Column, DFSchema, JoinType, TableReference};
use datafusion::datasource::provider_as_source;
use datafusion::functions::core::expr_fn::{get_field, named_struct};
use datafusion::logical_expr::expr::Case;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, lit};
use dredge_common::schema::{Field, Matching, find};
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
    merge: &'a Merge,
    /// As it will be; the target is read as it is.
    table: &'a Definition,
    /// Each of its columns before the merge.
    old: Vec<Expr>,
    /// Absent if no clause makes a row, so that a DELETE works whatever the table's rules are.
    rows: Option<NewRows<'a>>,
    /// Both sides.
    pub schema: DFSchema,
    pub on: Option<Expr>,
    pub clauses: Vec<Clause>,
    /// By clause. `None` for a DELETE.
    givens: Vec<Option<Given>>,
}

fn qualified(alias: &str, name: &str) -> Expr {
    Expr::Column(Column::new(Some(TableReference::bare(alias)), name))
}

/// `old` with some of its fields, at any depth, given new values. An empty path is `old` itself.
fn with_fields(
    old: Expr,
    name: &str,
    kind: &DataType,
    values: &[(&[String], Expr)],
    (schema, is_loose): (&DFSchema, bool),
) -> Result<Expr> {
    match (values, kind) {
        ([], _) => Ok(old),
        ([([], value)], _) => {
            let value = if is_loose { padded(value.clone(), &value.get_type(schema)?, kind)? } else { value.clone() };
            functions::assign(value.clone(), &value.get_type(schema)?, name, kind, Matching::Name)
        }
        (_, DataType::Struct(fields)) if values.iter().all(|(path, _)| !path.is_empty()) => {
            let mut parts = Vec::new();
            for field in fields {
                let own = values.iter().filter(|(path, _)| path[0].to_lowercase() == field.name().to_lowercase());
                let own: Vec<_> = own.map(|(path, value)| (&path[1..], value.clone())).collect();
                let inner = get_field(old.clone(), field.name().as_str());
                parts.extend([
                    lit(field.name()),
                    with_fields(
                        inner,
                        &format!("{name}.{}", field.name()),
                        field.data_type(),
                        &own,
                        (schema, is_loose),
                    )?,
                ]);
            }
            Ok(named_struct(parts))
        }
        _ => fail!(Request, "`{name}` is set twice"),
    }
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

    fn old(&self, position: usize) -> Expr {
        self.old[position].clone()
    }

    fn given(
        &self,
        planner: &Planner,
        clause: &sql::Clause,
        scope: &DFSchema,
        source: Option<&Source>,
    ) -> Result<Option<Given>> {
        let (fields, is_insert) = (&self.table.shape.schema.0, clause.when == When::NotMatched);
        let Some(rows) = self.rows.as_ref().filter(|_| !matches!(clause.action, Action::Delete)) else {
            return Ok(None);
        };
        let whole = |position: usize| vec![fields[position].name.clone()];
        let is_loose = source.is_some() && evolves(planner, self.merge.evolves);
        // A computed column that is set to DEFAULT is left to the table.
        let planned = |path: Vec<String>, value: &sql::Expr| {
            let value = match find(fields, &path[0]).filter(|_| path.len() == 1 && is_default(value)) {
                Some(position) if is_computed(&fields[position]) => return None,
                Some(position) => rows.default(position),
                None => planner.expr(value, scope),
            };
            Some(value.map(|value| (path, value)))
        };
        let mut values: Vec<(Vec<String>, Expr)> = Vec::new();
        match (&clause.action, source) {
            (Action::Set(assignments), _) => {
                let path = |path| self.merge.unqualified(self.table, path).to_vec();
                values =
                    assignments.iter().filter_map(|(name, value)| planned(path(name), value)).collect::<Result<_>>()?
            }
            (Action::SetInOrder(given), _) if given.len() != fields.len() => {
                fail!(Request, "INSERT gives {} values for the columns {}", given.len(), self.table.shape.schema)
            }
            (Action::SetInOrder(given), _) => {
                values = given
                    .iter()
                    .enumerate()
                    .filter_map(|(position, value)| planned(whole(position), value))
                    .collect::<Result<_>>()?
            }
            (Action::SetAll, Some(source)) => {
                for (position, field) in fields.iter().enumerate() {
                    let name = field.name.to_lowercase();
                    if source.schema().has_column_with_unqualified_name(&name) {
                        values.push((whole(position), qualified(&source.alias, &name)));
                    } else if !is_loose && !rows.fills(position) {
                        let given = self.merge.source_schema(planner, source)?;
                        let hint =
                            dredge_common::settings::suggestion(&name, given.0.iter().map(|field| field.name.as_str()));
                        fail!(
                            Request,
                            "* needs every column of the table, but the source has no `{}`.{hint}\n  table:  {}\n  source: {given}\n{EVOLUTION_HINT}",
                            field.name,
                            self.table.shape.schema
                        );
                    }
                }
            }
            _ => {}
        }
        for (path, _) in &values {
            if let Err(error) = self.table.shape.resolve(path) {
                let has_it =
                    |source: &Source| source.schema().has_column_with_unqualified_name(&path[0].to_lowercase());
                let Some(source) = source.filter(|source| !is_loose && has_it(source)) else { return Err(error) };
                let (table, given) = (&self.table.shape.schema, self.merge.source_schema(planner, source)?);
                fail!(Request, "{error}\n  table:  {table}\n  source: {given}\n{EVOLUTION_HINT}");
            }
            if is_insert && path.len() > 1 {
                fail!(Request, "INSERT takes whole columns, not the field `{}`", path.join("."));
            }
        }
        let value = |position: usize| {
            let own = values
                .iter()
                .filter(|(path, _)| find(fields, &path[0]) == Some(position))
                .map(|(path, value)| (&path[1..], value.clone()));
            let value = match &own.collect::<Vec<_>>()[..] {
                [] => return Ok(None),
                [([], value)] => value.clone(),
                own => with_fields(
                    self.old(position),
                    &fields[position].name,
                    rows.data_type(position),
                    own,
                    (&self.schema, is_loose),
                )?,
            };
            if !is_loose {
                return rows.assign(position, value, &self.schema, Matching::Name).map(Some);
            }
            let (given, new) = (value.get_type(&self.schema)?, rows.assign_loosely(position, value, &self.schema)?);
            // UPDATE SET * leaves the fields that the source lacks as they are.
            match clause.action {
                Action::SetAll if !is_insert => {
                    grafted(new, self.old(position), &given, rows.data_type(position)).map(Some)
                }
                _ => Ok(Some(new)),
            }
        };
        Ok(Some(Given { values: (0..fields.len()).map(value).collect::<Result<_>>()?, is_insert }))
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
