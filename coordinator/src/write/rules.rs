//! From the values that a statement gives to the rows that a table accepts: defaults, generated
//! and identity columns, text lengths, invariants and CHECK constraints. (The writer itself enforces NOT NULL.)

use super::identity::Identity;
use super::{EVOLUTION_HINT, bounded, is_computed, structs};
use crate::log::{Definition, properties};
use crate::sql::{Planner, functions};
use arrow::datatypes::{DataType, Field as ArrowField, Schema};
use datafusion::common::{Column, DFSchema, ScalarValue};
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::expr::Case;
use datafusion::logical_expr::{
    Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Operator, binary_expr, lit, when,
};
use dredge_common::schema::{Field, Matching, Type};
use dredge_common::{Error, Kind, Result, fail};
use std::collections::HashSet;

/// Keys of a column's metadata.
pub const GENERATED: &str = "delta.generationExpression";
pub const DEFAULT: &str = "CURRENT_DEFAULT";
const INVARIANT: &str = "delta.invariants";

/// Holds, for each row, the index of the [`Given`] that applies.
const CASE_COLUMN: &str = "__dredge_case";
/// Numbers the rows, if an identity column needs it.
const ROW_COLUMN: &str = "__dredge_row";

/// The values that one clause gives, by column.
pub struct Given {
    /// Already of the column's type.
    pub values: Vec<Option<Expr>>,
    /// Otherwise a column without a value keeps its old one.
    pub is_insert: bool,
}

struct Rule {
    holds: Expr,
    message: String,
}

/// Builds the new rows of one table.
pub struct NewRows<'a> {
    planner: &'a Planner<'a>,
    fields: &'a [Field],
    /// The table's columns, unqualified.
    pub schema: DFSchema,
    generated: Vec<(usize, Expr)>,
    rules: Vec<Rule>,
}

fn column(name: &str) -> Expr {
    Expr::Column(Column::new_unqualified(name))
}

impl<'a> NewRows<'a> {
    pub fn new(planner: &'a Planner<'a>, table: &'a Definition) -> Result<Self> {
        let fields = &table.shape.schema.0;
        planner.learn_spellings(&table.shape.schema);
        let columns = fields
            .iter()
            .map(|field| ArrowField::new(field.name.to_lowercase(), field.kind.to_arrow(planner.naming()), true));
        let schema = DFSchema::try_from(Schema::new(columns.collect::<Vec<_>>()))?;
        let mut rows = Self { planner, fields, schema, generated: Vec::new(), rules: Vec::new() };
        for (key, text) in &table.metadata.configuration {
            if let Some((name, text)) = key.strip_prefix(properties::CONSTRAINT_PREFIX).zip(text.as_ref()) {
                rows.require(
                    rows.stored(text, "checkConstraints")?,
                    format!("a row breaks the CHECK constraint {name} ({text})"),
                );
            }
        }
        for field in table.shape.schema.all_fields() {
            let invariant = field.note(INVARIANT).and_then(|json| serde_json::from_str::<serde_json::Value>(json).ok());
            if let Some(text) = invariant.as_ref().and_then(|json| json["expression"]["expression"].as_str()) {
                rows.require(rows.stored(text, "invariants")?, format!("a row breaks the invariant ({text})"));
            }
            bounded::check_enforceable(field, fields.iter().any(|top| std::ptr::eq(top, field)))?;
        }
        for (position, field) in fields.iter().enumerate() {
            let own = column(&field.name.to_lowercase());
            if let Some(text) = field.note(GENERATED) {
                let value =
                    rows.assign(position, rows.stored(text, "generatedColumns")?, &rows.schema, Matching::Position)?;
                let equal = binary_expr(own.clone(), Operator::IsNotDistinctFrom, value.clone());
                rows.require(equal, format!("the generated column `{}` must equal {text}", field.name));
                rows.generated.push((position, value));
            }
        }
        Ok(rows)
    }

    /// An expression that the table stores. If dredge cannot plan it, it must not write the table.
    fn stored(&self, text: &str, feature: &str) -> Result<Expr> {
        let refusal = |error| {
            Error::new(
                Kind::Unsupported,
                format!("dredge cannot evaluate ({text}), which the table needs for its feature {feature}: {error}"),
            )
        };
        self.planner.stored_expr(text, &self.schema).map_err(refusal)
    }

    /// Refuses rows for which `holds`, an expression over [`Self::schema`], is not true.
    pub fn require(&mut self, holds: Expr, message: String) {
        self.rules.push(Rule { holds, message });
    }

    pub fn data_type(&self, position: usize) -> &DataType {
        self.schema.field(position).data_type()
    }

    /// A value over `input`, cast for a column.
    pub fn assign(&self, position: usize, value: Expr, input: &DFSchema, matching: Matching) -> Result<Expr> {
        let (field, have) = (&self.fields[position], value.get_type(input)?);
        let has_structs = |kind: &Type| kind.contains(&|kind| matches!(kind, Type::Struct(_)));
        let may_evolve = || has_structs(&field.kind) && Type::from_arrow(&have).is_ok_and(|have| has_structs(&have));
        let hinted = |error: Error| {
            if may_evolve() { Error::new(error.kind, format!("{error}\n{EVOLUTION_HINT}")) } else { error }
        };
        let value = functions::assign(value, &have, &field.name, self.data_type(position), matching).map_err(hinted)?;
        Ok(bounded::fitted(value, field))
    }

    /// The same by name, with nulls for the fields that the value's structs lack.
    pub fn assign_loosely(&self, position: usize, value: Expr, input: &DFSchema) -> Result<Expr> {
        let have = value.get_type(input)?;
        self.assign(position, structs::padded(value, &have, self.data_type(position))?, input, Matching::Name)
    }

    /// Whether a statement may leave a column out.
    pub fn fills(&self, position: usize) -> bool {
        is_computed(&self.fields[position]) || self.fields[position].metadata.contains_key(DEFAULT)
    }

    pub fn is_generated(&self, position: usize) -> bool {
        self.generated.iter().any(|(generated, _)| *generated == position)
    }

    /// The value of a column for which an insert gives none.
    pub fn default(&self, position: usize) -> Result<Expr> {
        match self.fields[position].note(DEFAULT) {
            Some(text) => {
                self.assign(position, self.stored(text, "allowColumnDefaults")?, &self.schema, Matching::Position)
            }
            None => Ok(lit(ScalarValue::try_from(self.data_type(position))?)),
        }
    }

    /// Whether it leaves the value of an identity column to the table.
    fn needs_identities(&self, given: &Given) -> Result<bool> {
        let mut is_needed = false;
        for (field, value) in self.fields.iter().zip(&given.values) {
            match (Identity::of(field), value) {
                (Some(_), None) => is_needed |= given.is_insert,
                (Some(_), Some(_)) if !given.is_insert => {
                    fail!(Request, "the identity column `{}` cannot be updated", field.name)
                }
                (Some(identity), Some(_)) if !identity.takes_values => {
                    fail!(
                        Request,
                        "the identity column `{}` is GENERATED ALWAYS, and cannot be set; leave it out",
                        field.name
                    )
                }
                _ => {}
            }
        }
        Ok(is_needed)
    }

    /// Projects `input` to the columns in `carried`, then the table's.
    ///
    /// `case` says which of `givens` applies to a row; rows with none are left unchecked, and their
    /// values mean nothing. So do the values that an update does not set. `old` is a column's value
    /// before the update.
    pub fn build(
        &self,
        input: LogicalPlan,
        case: Expr,
        givens: &[Option<Given>],
        old: &dyn Fn(usize) -> Expr,
        carried: Vec<Expr>,
    ) -> Result<LogicalPlan> {
        let cases =
            || givens.iter().enumerate().filter_map(|(index, given)| Some((lit(index as u32), given.as_ref()?)));
        let needs = cases().map(|(_, given)| self.needs_identities(given)).collect::<Result<Vec<_>>>()?;
        let input = match needs.contains(&true) {
            true => LogicalPlanBuilder::from(input).window([row_number().alias(ROW_COLUMN)])?.build()?,
            false => input,
        };
        let read_by_rules: HashSet<&str> =
            self.rules.iter().flat_map(|rule| rule.holds.column_refs()).map(|column| column.name.as_str()).collect();
        let names: Vec<&str> = self.schema.fields().iter().map(|field| field.name().as_str()).collect();
        let mut values = Vec::new();
        for (position, name) in names.iter().enumerate() {
            let mut branches = Vec::new();
            for (index, given) in cases() {
                let value = match &given.values[position] {
                    Some(value) => value.clone(),
                    None if given.is_insert => match Identity::of(&self.fields[position]) {
                        Some(identity) => identity.value(self.planner, &self.fields[position], column(ROW_COLUMN)),
                        None => self.default(position)?,
                    },
                    None if read_by_rules.contains(name) => old(position),
                    None => continue,
                };
                branches.push((Box::new(index), Box::new(self.planner.simplified(value, input.schema())?)));
            }
            // A cast may fail on a row that it is not meant for, but a column cannot.
            let is_uniform = |first: &Expr| {
                matches!(case, Expr::Literal(..))
                    || (matches!(first, Expr::Column(_)) && branches.iter().all(|(_, value)| **value == *first))
            };
            values.push(match branches.first() {
                None => lit(ScalarValue::try_from(self.data_type(position))?),
                Some((_, first)) if is_uniform(first) => *first.clone(),
                Some(_) => Expr::Case(Case::new(Some(case.clone().into()), branches, None)),
            });
        }
        let kept: Vec<Expr> = carried.iter().map(|expr| column(&expr.qualified_name().1)).collect();
        let named = |values: Vec<Expr>| values.into_iter().zip(&names).map(|(value, name)| value.alias(*name));
        let mut plan = LogicalPlanBuilder::from(input)
            .project(carried.into_iter().chain([case.alias(CASE_COLUMN)]).chain(named(values)))?;
        let among = |indexes: Vec<Expr>| {
            if indexes.is_empty() { lit(false) } else { column(CASE_COLUMN).in_list(indexes, false) }
        };
        let mut values: Vec<Expr> = names.iter().map(|name| column(name)).collect();
        for (position, value) in &self.generated {
            let is_left_to_us =
                among(cases().filter(|(_, given)| given.values[*position].is_none()).map(|(index, _)| index).collect());
            values[*position] = when(is_left_to_us, value.clone()).otherwise(values[*position].clone())?;
        }
        plan = plan.project(kept.iter().cloned().chain([column(CASE_COLUMN)]).chain(named(values)))?;
        // The checks guard the first column. As filters, they could run before the statement's own.
        let mut columns: Vec<Expr> = kept.into_iter().chain(names.iter().map(|name| column(name))).collect();
        for rule in &self.rules {
            let mut shown: Vec<&str> =
                rule.holds.column_refs().into_iter().map(|column| column.name.as_str()).collect();
            shown.sort_unstable();
            let holds =
                when(among(cases().map(|(index, _)| index).collect()), rule.holds.clone()).otherwise(lit(true))?;
            let shown = shown.into_iter().map(|name| (name.to_string(), column(name))).collect();
            columns[0] = functions::check(columns[0].clone().unalias(), holds, rule.message.clone(), shown)
                .alias("__dredge_checked");
        }
        Ok(plan.project(columns)?.build()?)
    }

    /// The table's columns, for rows that are all inserted with the same `values`.
    pub fn inserted(&self, input: LogicalPlan, values: Vec<Option<Expr>>) -> Result<LogicalPlan> {
        self.build(
            input,
            lit(0u32),
            &[Some(Given { values, is_insert: true })],
            &|_| lit(ScalarValue::Null),
            Vec::new(),
        )
    }
}
