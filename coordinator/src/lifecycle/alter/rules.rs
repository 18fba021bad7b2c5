//! Constraints, and the other expressions that a table stores.

use crate::job::Planning;
use crate::lifecycle::revision::Revision;
use crate::log::{Definition, properties};
use crate::scan::Provider;
use crate::sql;
use crate::write::GENERATED;
use arrow::array::{Array, AsArray};
use arrow::datatypes::{DataType, Int64Type};
use datafusion::datasource::provider_as_source;
use datafusion::functions_aggregate::expr_fn::count;
use datafusion::logical_expr::utils::{find_aggregate_exprs, find_window_exprs};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlanBuilder, lit};
use dredge_common::settings::suggestion;
use dredge_common::{Result, fail};
use std::sync::Arc;

fn key(name: &str) -> String {
    format!("{}{}", properties::CONSTRAINT_PREFIX, name.to_lowercase())
}

/// The table's rows, with their columns' names in lower case.
pub fn rows(planning: &Planning) -> Result<LogicalPlanBuilder> {
    let snapshot = planning.table()?;
    planning.planner.learn_spellings(&snapshot.definition.shape.schema);
    planning.session.resources.control.begin("checking", crate::lifecycle::files::bytes(&snapshot.files));
    let provider = Provider::of_table(&planning.planner, &snapshot);
    Ok(LogicalPlanBuilder::scan("t", provider_as_source(Arc::new(provider)), None)?)
}

/// The value of an aggregate whose type is BIGINT.
pub fn total(planning: &Planning, rows: LogicalPlanBuilder, aggregate: Expr) -> Result<Option<i64>> {
    let engine = planning.planner.engine;
    let mut total = None;
    for batch in engine.batches(engine.physical(&rows.aggregate(Vec::<Expr>::new(), [aggregate])?.build()?)?)? {
        let values = batch?.column(0).as_primitive::<Int64Type>().clone();
        total = total.or((!values.is_empty() && values.is_valid(0)).then(|| values.value(0)));
    }
    Ok(total)
}

pub fn add(planning: &Planning, revision: &mut Revision, name: &str, text: &str) -> Result<()> {
    if let Some(old) = properties::get(&revision.metadata, &key(name)) {
        fail!(Request, "{} already has the constraint {name} ({old}); drop it first", planning.root);
    }
    let rows = rows(planning)?;
    let unqualified = rows.schema().as_ref().clone().strip_qualifiers();
    let holds = planning.planner.stored_expr(text, &unqualified)?;
    let spans_rows = !find_aggregate_exprs([&holds]).is_empty() || !find_window_exprs([&holds]).is_empty();
    if holds.is_volatile() || sql::has_subquery(&holds) || spans_rows {
        fail!(Request, "the constraint {name} ({text}) must depend on nothing but the values of one row");
    } else if holds.get_type(&unqualified)? != DataType::Boolean {
        fail!(Request, "the constraint {name} ({text}) must be true or false");
    }
    let broken = total(planning, rows.filter(holds.is_not_true())?, count(lit(1)))?.unwrap_or(0);
    if broken > 0 {
        fail!(Data, "{broken} of its rows would break the CHECK constraint {name} ({text}); mend or delete them first");
    }
    revision.metadata.configuration.insert(key(name), Some(text.into()));
    Ok(())
}

/// Returns the constraint's text, if there was one.
pub fn drop(revision: &mut Revision, name: &str, if_exists: bool) -> Result<Option<String>> {
    let configuration = &mut revision.metadata.configuration;
    let old = configuration.remove(&key(name));
    if old.is_none() && !if_exists {
        let known = configuration.keys().filter_map(|key| key.strip_prefix(properties::CONSTRAINT_PREFIX));
        fail!(Request, "the table has no constraint `{name}`.{}", suggestion(name, known));
    }
    Ok(old.flatten())
}

/// Whether one path leads to the other, or both to one field.
pub fn overlap(a: &[String], b: &[String]) -> bool {
    a.iter().zip(b).all(|(a, b)| a.to_lowercase() == b.to_lowercase())
}

/// Fails if a stored expression reads the field at `path`, a struct around it, or a field within it.
pub fn check_unused(table: &Definition, path: &[String], change: &str) -> Result<()> {
    let constraints = table.metadata.configuration.iter().filter_map(|(key, text)| {
        Some((format!("the constraint {}", key.strip_prefix(properties::CONSTRAINT_PREFIX)?), text.clone()?))
    });
    let mut rules: Vec<(String, String)> = constraints.collect();
    for field in table.shape.schema.all_fields() {
        rules.extend(field.note(GENERATED).map(|text| (format!("the generated column `{}`", field.name), text.into())));
        let invariant =
            field.note("delta.invariants").and_then(|json| serde_json::from_str::<serde_json::Value>(json).ok());
        let text = invariant.as_ref().and_then(|json| json["expression"]["expression"].as_str());
        rules.extend(text.map(|text| (format!("the invariant of `{}`", field.name), text.into())));
    }
    for (rule, text) in rules {
        if sql::columns_read(&text)?.iter().any(|read| overlap(read, path)) {
            fail!(Request, "cannot {change} `{}`: {rule} ({text}) reads it; drop that first", path.join("."));
        }
    }
    Ok(())
}
