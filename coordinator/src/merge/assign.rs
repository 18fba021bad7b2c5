//! The values that one clause gives the table's columns.

use super::clauses::{Clauses, qualified};
use super::source::Source;
use crate::sql::{self, Action, Planner, When, functions};
use crate::write::{EVOLUTION_HINT, Given, NewRows, evolves, grafted, is_computed, is_default, padded};
use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::functions::core::expr_fn::{get_field, named_struct};
use datafusion::logical_expr::{Expr, ExprSchemable, lit};
use dredge_common::schema::{Matching, find};
use dredge_common::{Result, fail};

/// The path of a column or field, and its new value.
type Assignment = (Vec<String>, Expr);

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

impl Clauses<'_> {
    /// `None` for a DELETE. The clause's expressions may read the columns of `scope`.
    pub(super) fn given(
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
        let is_loose = source.is_some() && evolves(planner, self.merge.evolves);
        let values = self.assignments(planner, rows, clause, scope, source, is_loose)?;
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

    /// With `is_loose`, the table's schema may differ from the source's.
    fn assignments(
        &self,
        planner: &Planner,
        rows: &NewRows,
        clause: &sql::Clause,
        scope: &DFSchema,
        source: Option<&Source>,
        is_loose: bool,
    ) -> Result<Vec<Assignment>> {
        let fields = &self.table.shape.schema.0;
        let whole = |position: usize| vec![fields[position].name.clone()];
        // A computed column that is set to DEFAULT is left to the table.
        let planned = |path: Vec<String>, value: &sql::Expr| {
            let value = match find(fields, &path[0]).filter(|_| path.len() == 1 && is_default(value)) {
                Some(position) if is_computed(&fields[position]) => return None,
                Some(position) => rows.default(position),
                None => planner.expr(value, scope),
            };
            Some(value.map(|value| (path, value)))
        };
        let mut values: Vec<Assignment> = Vec::new();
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
        Ok(values)
    }
}
