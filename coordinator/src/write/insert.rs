//! INSERT INTO, INSERT OVERWRITE and REPLACE WHERE.

use super::{NewRows, add_query_tasks};
use crate::job::{Job, Planning};
use crate::log::Definition;
use crate::sql::{Action, Clause, Expr as SqlExpr, Insert, InsertColumns, InsertMode, Merge, Planner, Predicate, When};
use datafusion::common::{Column, DFSchema, TableReference};
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::sql::sqlparser::ast::{BinaryOperator, Ident};
use dredge_common::schema::{Matching, Schema, find};
use dredge_common::{Result, fail, settings};
use dredge_proto::{JobKind, Operation, Plan};
use std::sync::Arc;

fn position(table: &Definition, name: &str) -> Result<usize> {
    table.shape.resolve(&[name])?;
    Ok(find(&table.shape.schema.0, name).unwrap_or_default())
}

impl Insert {
    /// The table's column for each column of the query.
    fn destinations(
        &self,
        planner: &Planner,
        table: &Definition,
        rules: &NewRows,
        query: &LogicalPlan,
        fixed: &[usize],
    ) -> Result<Vec<usize>> {
        let (fields, names) = (&table.shape.schema.0, planner.names(&self.query, query));
        let by_name = |names: &[String]| names.iter().map(|name| position(table, name)).collect::<Result<Vec<_>>>();
        let mut destinations = match &self.columns {
            InsertColumns::Listed(names) => by_name(names)?,
            InsertColumns::ByName => by_name(&names)?,
            InsertColumns::All => (0..fields.len()).filter(|position| !fixed.contains(position)).collect(),
        };
        // Columns at the end that fill themselves may be left out.
        while matches!(self.columns, InsertColumns::All)
            && destinations.len() > names.len()
            && destinations.last().is_some_and(|last| rules.fills(*last))
        {
            destinations.pop();
        }
        if destinations.len() != names.len() {
            let wanted = Schema(destinations.iter().map(|position| fields[*position].clone()).collect());
            let mut given = Schema::from_arrow(query.schema().fields())?;
            given.0.iter_mut().zip(names).for_each(|(field, name)| field.name = name);
            fail!(
                Request,
                "{} takes {} columns, but the query has {}\n  table: {wanted}\n  query: {given}",
                table.layout.root,
                wanted.0.len(),
                given.0.len()
            );
        }
        Ok(destinations)
    }

    fn rows(&self, planner: &Planner, table: &Definition) -> Result<LogicalPlan> {
        let mut rules = NewRows::new(planner, table)?;
        let query = planner.plan(&self.query)?;
        let mut given: Vec<(usize, Expr)> = Vec::new();
        for (name, value) in &self.partition {
            let position = position(table, name)?;
            if !table.shape.partitioning.contains(&position) {
                fail!(Request, "`{name}` is not a partition column of {}", table.layout.root);
            }
            given.extend(
                value
                    .as_ref()
                    .map(|value| planner.expr(value, &DFSchema::empty()))
                    .transpose()?
                    .map(|value| (position, value)),
            );
        }
        let fixed: Vec<usize> = given.iter().map(|(position, _)| *position).collect();
        let sources = query.schema().iter().map(|column| Expr::Column(Column::from(column)));
        given.extend(self.destinations(planner, table, &rules, &query, &fixed)?.into_iter().zip(sources));
        let matching = if matches!(self.columns, InsertColumns::ByName) { Matching::Name } else { Matching::Position };
        let mut values = vec![None; table.shape.schema.0.len()];
        for (position, value) in given {
            if values[position].replace(rules.assign(position, value, query.schema(), matching)?).is_some() {
                fail!(Request, "the column `{}` is given twice", table.shape.schema.0[position].name);
            }
        }
        if let InsertMode::ReplaceWhere(predicate) = &self.mode {
            let schema = rules.schema.clone().replace_qualifier(TableReference::bare(self.table.default_alias()));
            let holds = unnormalize_col(planner.expr(&predicate.expr, &schema)?);
            rules.require(holds, format!("a row lies outside REPLACE WHERE {}", predicate.text));
        }
        rules.inserted(query, values)
    }

    /// The rows that a static overwrite replaces. `None` for all.
    fn partition_predicate(&self, planner: &Planner, table: &Definition) -> Result<Option<Predicate>> {
        let mut terms = Vec::new();
        for (name, value) in self.partition.iter().filter_map(|(name, value)| Some((name, value.as_ref()?))) {
            let column = SqlExpr::Identifier(Ident::with_quote('`', name.to_lowercase()));
            let kind = &table.shape.schema.0[position(table, name)?].kind;
            let expr = match planner
                .constant(planner.expr(value, &DFSchema::empty())?, &kind.to_arrow(planner.naming()))?
            {
                stored if stored.is_null() || stored.try_as_str() == Some(Some("")) => SqlExpr::IsNull(column.into()),
                _ => SqlExpr::BinaryOp {
                    left: column.into(),
                    op: BinaryOperator::Eq,
                    right: crate::sql::cast_to(value.clone(), kind).into(),
                },
            };
            terms.push(Predicate { expr, text: format!("{name} = {value}") });
        }
        Ok(terms.into_iter().reduce(|a, b| Predicate {
            expr: SqlExpr::BinaryOp { left: a.expr.into(), op: BinaryOperator::And, right: b.expr.into() },
            text: format!("{} AND {}", a.text, b.text),
        }))
    }
}

impl Job for Insert {
    fn name(&self) -> &'static str {
        "WRITE"
    }

    fn only_appends(&self) -> bool {
        matches!(self.mode, InsertMode::Append)
    }

    fn plan(&self, planning: &mut Planning) -> Result<Plan> {
        let (snapshot, settings) = (planning.table()?, &planning.session.settings);
        let table = &snapshot.definition;
        let output = table.output(settings, planning.stem)?;
        let rows = self.rows(&planning.planner, table)?;
        let fixed = self.partition.iter().filter(|(_, value)| value.is_some()).count();
        let is_dynamic = matches!(self.mode, InsertMode::Overwrite)
            && settings.is(&settings::OVERWRITE_MODE, "dynamic")
            && fixed < table.shape.partitioning.len();
        let replaced = match &self.mode {
            InsertMode::Append => None,
            InsertMode::Overwrite if is_dynamic => None,
            InsertMode::Overwrite => Some(self.partition_predicate(&planning.planner, table)?),
            InsertMode::ReplaceWhere(predicate) => Some(Some(*predicate.clone())),
        };
        let mut parameters = vec![
            ("mode", if matches!(self.mode, InsertMode::Append) { "Append" } else { "Overwrite" }.to_string()),
            ("partitionBy", "[]".into()),
        ];
        parameters.extend(replaced.iter().flatten().map(|predicate| ("predicate", predicate.text.clone())));
        parameters.extend(is_dynamic.then(|| ("isDynamicPartitionOverwrite", "true".into())));
        let mut plan = match replaced {
            None => Plan { output, replaces_partitions: is_dynamic, ..Plan::default() },
            Some(condition) => {
                let clauses = vec![Clause { when: When::NotMatchedBySource, condition, action: Action::Delete }];
                Merge { table: self.table.clone(), alias: self.table.default_alias(), source: None, clauses }
                    .plan(planning)?
            }
        };
        plan.operation = Operation::new(JobKind::Write, "WRITE", parameters);
        add_query_tasks(planning, &rows, &mut plan)?;
        Ok(plan)
    }

    fn query(&self, planner: &Planner, table: &Definition) -> Result<Arc<dyn ExecutionPlan>> {
        planner.engine.physical(&self.rows(planner, table)?)
    }
}
