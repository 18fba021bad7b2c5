//! INSERT INTO, INSERT OVERWRITE and REPLACE WHERE.

use super::defaults::fill_values;
use super::{EVOLUTION_HINT, NewRows, add_query_tasks, evolves};
use crate::job::{Job, Planning};
use crate::log::Definition;
use crate::sql::{Action, Clause, Expr as SqlExpr, Insert, InsertColumns, InsertMode, Merge, Planner, Predicate, When};
use datafusion::common::{Column, DFSchema, TableReference};
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::sql::sqlparser::ast::{BinaryOperator, Ident};
use dredge_common::schema::{Field, Matching, Schema, find};
use dredge_common::storage::Location;
use dredge_common::{Error, Result, fail, settings};
use dredge_proto::{JobKind, Operation, Plan};
use std::sync::Arc;

fn position(table: &Definition, name: &str) -> Result<usize> {
    table.shape.resolve(&[name])?;
    Ok(find(&table.shape.schema.0, name).unwrap_or_default())
}

impl Insert {
    /// The columns that a query by position fills: all but those that `PARTITION (…)` gives a value.
    fn open_columns(&self, table: &Definition) -> Result<Vec<usize>> {
        let fixed = self.partition.iter().filter(|(_, value)| value.is_some()).map(|(name, _)| position(table, name));
        let fixed = fixed.collect::<Result<Vec<_>>>()?;
        Ok((0..table.shape.schema.0.len()).filter(|position| !fixed.contains(position)).collect())
    }

    /// The query, and the positions of its columns that only say DEFAULT for what the table computes.
    fn planned(&self, planner: &Planner, table: &Definition) -> Result<(LogicalPlan, Vec<usize>)> {
        let positions = match &self.columns {
            InsertColumns::Listed(names) => names.iter().map(|name| position(table, name)).collect::<Result<_>>()?,
            InsertColumns::All => self.open_columns(table)?,
            InsertColumns::ByName => Vec::new(),
        };
        let columns: Vec<&Field> = positions.iter().map(|position| &table.shape.schema.0[*position]).collect();
        let mut query = self.query.clone();
        let left_out = fill_values(&mut query, &columns)?;
        Ok((planner.plan(&query)?, left_out))
    }

    fn schema_of(&self, planner: &Planner, query: &LogicalPlan) -> Result<Schema> {
        // Some types are settled only when DataFusion reconciles the branches of an expression.
        let mut schema = Schema::from_arrow(planner.engine.physical(query)?.schema().fields())?;
        schema.0.iter_mut().zip(planner.names(&self.query, query)).for_each(|(field, name)| field.name = name);
        Ok(schema)
    }

    /// The table with the schema that the statement gives it, if that is asked for and differs.
    fn reshaped(&self, planner: &Planner, root: &Location, table: &Definition) -> Result<Option<Definition>> {
        let is_replaced = matches!(self.mode, InsertMode::OverwriteSchema);
        if !is_replaced && !evolves(planner, self.evolves) {
            return Ok(None);
        }
        let mut incoming = self.schema_of(planner, &self.planned(planner, table)?.0)?;
        if is_replaced {
            return self.replaced(root, table, incoming).map(Some);
        }
        let positions = match &self.columns {
            InsertColumns::ByName => return table.evolved(root, &incoming),
            InsertColumns::Listed(names) => {
                incoming.0.truncate(names.len());
                names.iter().map(|name| position(table, name)).collect::<Result<_>>()?
            }
            InsertColumns::All => self.open_columns(table)?,
        };
        for (field, position) in incoming.0.iter_mut().zip(positions) {
            let own = &table.shape.schema.0[position];
            *field = Field::new(&own.name, field.kind.named_as(&own.kind));
        }
        table.evolved(root, &incoming)
    }

    /// The table with just the query's columns. Its properties and its layout stay.
    fn replaced(&self, root: &Location, table: &Definition, mut schema: Schema) -> Result<Definition> {
        if !self.partition.is_empty() || matches!(self.columns, InsertColumns::Listed(_)) {
            fail!(
                Request,
                "overwriteSchema replaces the whole table, and takes neither PARTITION nor a list of columns"
            );
        }
        let old = &table.shape.schema.0;
        for field in &mut schema.0 {
            let same = find(old, &field.name).map(|position| &old[position]);
            if let Some(same) = same.filter(|same| same.kind.to_string() == field.kind.to_string()) {
                *field = Field { name: field.name.clone(), nullable: true, ..same.clone() };
                field.metadata.retain(|key, _| key.starts_with("delta.columnMapping."));
            }
        }
        let has = |name: &String| find(&schema.0, name).is_some_and(|position| !schema.0[position].kind.is_nested());
        let mut lost = table.metadata.partition_columns.iter().find(|name| !has(name)).cloned();
        let new = if lost.is_none() { Some(table.with_schema(root, schema)?) } else { None };
        if let Some(new) = new {
            match table.clustering.iter().find(|path| new.shape.follow(path).is_none()) {
                Some(path) => lost = Some(table.shape.logical_name(path)),
                None => return Ok(new),
            }
        }
        fail!(
            Request,
            "the query must keep `{}`, which {root} is partitioned or clustered by; or use CREATE OR REPLACE TABLE",
            lost.unwrap_or_default()
        )
    }

    /// The table's column for each column of the query.
    fn destinations(
        &self,
        planner: &Planner,
        table: &Definition,
        rules: &NewRows,
        query: &LogicalPlan,
    ) -> Result<Vec<usize>> {
        let (fields, names) = (&table.shape.schema.0, planner.names(&self.query, query));
        let mismatch = |cause: Error, wanted: &Schema, has_more: bool| {
            let hint = if has_more { format!("\n{EVOLUTION_HINT}") } else { String::new() };
            let given = self.schema_of(planner, query)?;
            fail!(Request, "{cause}\n  table: {wanted}\n  query: {given}{hint}")
        };
        let by_name = |names: &[String]| names.iter().map(|name| position(table, name)).collect::<Result<Vec<_>>>();
        let mut destinations = match &self.columns {
            InsertColumns::Listed(names) => by_name(names)?,
            InsertColumns::ByName => {
                return by_name(&names).or_else(|cause| mismatch(cause, &table.shape.schema, true));
            }
            InsertColumns::All => self.open_columns(table)?,
        };
        // Columns at the end that fill themselves may be left out.
        let is_by_position = matches!(self.columns, InsertColumns::All);
        while is_by_position
            && destinations.len() > names.len()
            && destinations.last().is_some_and(|last| rules.fills(*last))
        {
            destinations.pop();
        }
        let (takes, has) = (destinations.len(), names.len());
        if takes != has {
            let wanted = Schema(destinations.iter().map(|position| fields[*position].clone()).collect());
            let cause = format!("{} takes {takes} columns, but the query has {has}", table.layout.root);
            return mismatch(Error::new(dredge_common::Kind::Request, cause), &wanted, is_by_position && has > takes);
        }
        Ok(destinations)
    }

    fn rows(&self, planner: &Planner, table: &Definition) -> Result<LogicalPlan> {
        let mut rules = NewRows::new(planner, table)?;
        let (query, left_out) = self.planned(planner, table)?;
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
        let sources = query.schema().iter().map(|column| Expr::Column(Column::from(column)));
        let columns = self.destinations(planner, table, &rules, &query)?.into_iter().zip(sources).enumerate();
        given.extend(columns.filter(|(index, _)| !left_out.contains(index)).map(|(_, column)| column));
        let mut values = vec![None; table.shape.schema.0.len()];
        for (position, value) in given {
            let value = match self.columns {
                InsertColumns::ByName if evolves(planner, self.evolves) => {
                    rules.assign_loosely(position, value, query.schema())
                }
                InsertColumns::ByName => rules.assign(position, value, query.schema(), Matching::Name),
                _ => rules.assign(position, value, query.schema(), Matching::Position),
            };
            if values[position].replace(value?).is_some() {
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
        table.output(settings, planning.stem)?;
        let reshaped = self.reshaped(&planning.planner, planning.root, table)?;
        let output = reshaped.as_ref().unwrap_or(table).output(settings, planning.stem)?;
        let rows = self.rows(&planning.planner, reshaped.as_ref().unwrap_or(table))?;
        let fixed = self.partition.iter().filter(|(_, value)| value.is_some()).count();
        let is_dynamic = matches!(self.mode, InsertMode::Overwrite)
            && settings.is(&settings::OVERWRITE_MODE, "dynamic")
            && fixed < table.shape.partitioning.len();
        let replaced = match &self.mode {
            InsertMode::Append => None,
            InsertMode::Overwrite if is_dynamic => None,
            InsertMode::Overwrite => Some(self.partition_predicate(&planning.planner, table)?),
            InsertMode::OverwriteSchema => Some(None),
            InsertMode::ReplaceWhere(predicate) => Some(Some(*predicate.clone())),
        };
        let mut parameters = vec![
            ("mode", if matches!(self.mode, InsertMode::Append) { "Append" } else { "Overwrite" }.to_string()),
            ("partitionBy", "[]".into()),
        ];
        parameters.extend(replaced.iter().flatten().map(|predicate| ("predicate", predicate.text.clone())));
        parameters.extend(is_dynamic.then(|| ("isDynamicPartitionOverwrite", "true".into())));
        let mut plan = match replaced {
            None => Plan { replaces_partitions: is_dynamic, ..Plan::default() },
            Some(condition) => {
                let clauses = vec![Clause { when: When::NotMatchedBySource, condition, action: Action::Delete }];
                Merge {
                    table: self.table.clone(),
                    alias: self.table.default_alias(),
                    source: None,
                    clauses,
                    evolves: false,
                }
                .plan(planning)?
            }
        };
        (plan.output, plan.operation) = (output, Operation::new(JobKind::Write, "WRITE", parameters));
        reshaped.inspect(|new| new.record(table, &mut plan));
        add_query_tasks(planning, &rows, &mut plan)?;
        Ok(plan)
    }

    fn query(&self, planner: &Planner, table: &Definition) -> Result<Arc<dyn ExecutionPlan>> {
        planner.engine.physical(&self.rows(planner, table)?)
    }
}
