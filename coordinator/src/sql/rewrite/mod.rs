//! Rewrites a parsed query so that DataFusion plans what Spark means by it. This file sees to
//! relations and select lists; `calls` to functions; `expressions` to the rest.

mod calls;
mod expressions;
mod patterns;
mod using;

pub use expressions::{SPELLED_TYPE, cast_to};

use super::relations::{AsOf, Reference};
use super::{Expr, Planner, Query, Source, TableFactor};
use datafusion::common::DFSchema;
use datafusion::sql::sqlparser::ast::{
    GroupByExpr, GroupByWithModifier, Ident, NamedWindowDefinition, NamedWindowExpr, ObjectName, OrderByKind, Select,
    SelectItem, SetExpr, TableAlias, TableAliasColumnDef, TableVersion, VisitMut, VisitorMut,
};
use dredge_common::{Error, Result, fail};
use expressions::untyped;
use std::collections::HashSet;
use std::ops::ControlFlow;

/// DataFusion wants the names in a select list to differ, so a repeated one gets this and a number.
pub const REPEAT_MARK: char = '\u{1}';

struct Rewriter<'a> {
    planner: &'a Planner<'a>,
    source: &'a Source,
}

pub fn apply(planner: &Planner, source: &Source, node: &mut impl VisitMut) -> Result<()> {
    node.visit(&mut Rewriter { planner, source }).break_value().map_or(Ok(()), Err)
}

fn flow(result: Result<()>) -> ControlFlow<Error> {
    result.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

fn exact(name: impl Into<String>) -> Ident {
    Ident::with_quote('`', name)
}

/// What expressions call a relation.
pub fn name_of(relation: &TableFactor) -> Option<String> {
    match relation {
        TableFactor::Table { alias: Some(alias), .. } | TableFactor::Derived { alias: Some(alias), .. } => {
            Some(alias.name.value.clone())
        }
        TableFactor::Table { name, .. } => Some(name.0.last()?.as_ident()?.value.clone()),
        _ => None,
    }
}

fn alias(name: &str) -> TableAlias {
    TableAlias { explicit: true, name: exact(name), columns: Vec::new(), at: None }
}

impl Rewriter<'_> {
    fn relation(&self, relation: &mut TableFactor) -> Result<()> {
        let default_alias = name_of(relation).unwrap_or_else(|| "__dredge_values".into());
        match relation {
            TableFactor::Table { sample: Some(_), .. } | TableFactor::Derived { sample: Some(_), .. } => {
                fail!(Request, "TABLESAMPLE is not supported")
            }
            TableFactor::Pivot { .. } | TableFactor::Unpivot { .. } => {
                fail!(Request, "PIVOT and UNPIVOT are not supported")
            }
            TableFactor::Table { name, alias: own_alias, args: None, version, .. } => {
                let parts: Vec<String> =
                    name.0.iter().filter_map(|part| Some(self.source.spelled(part.as_ident()?))).collect();
                let as_of = version.take().map(|version| self.as_of(version)).transpose()?;
                let references = &mut self.planner.relations.borrow_mut().references;
                // A plain name may be a common table expression's, which only DataFusion knows.
                let key = if parts.len() == 1 && as_of.is_none() {
                    default_alias.clone()
                } else {
                    format!("__dredge_relation_{}", references.len())
                };
                if key != default_alias {
                    *name = ObjectName::from(vec![exact(&key)]);
                    own_alias.get_or_insert_with(|| alias(&default_alias));
                }
                references.insert(key, Reference { parts, as_of });
            }
            TableFactor::Table { alias: own_alias, .. } => _ = own_alias.get_or_insert_with(|| alias(&default_alias)),
            TableFactor::Derived { subquery, alias: own_alias, .. } => {
                if let SetExpr::Values(values) = &*subquery.body {
                    let columns = &mut own_alias.get_or_insert_with(|| alias(&default_alias)).columns;
                    let width = values.rows.first().map_or(0, |row| row.len());
                    if columns.is_empty() {
                        columns
                            .extend((1..=width).map(|number| TableAliasColumnDef::from_name(format!("col{number}"))));
                    }
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn as_of(&self, version: TableVersion) -> Result<AsOf> {
        match version {
            TableVersion::VersionAsOf(number) => match number.to_string().parse() {
                Ok(version) => Ok(AsOf::Version(version)),
                Err(_) => fail!(Request, "{number} is not a version"),
            },
            TableVersion::TimestampAsOf(time) | TableVersion::ForSystemTimeAsOf(time) => {
                self.planner.expr(&time, &DFSchema::empty()).map(AsOf::Time)
            }
            other => fail!(Request, "{other} is not supported; use VERSION AS OF or TIMESTAMP AS OF"),
        }
    }
}

/// Names every computed column by its text, before rewriting changes that.
fn name_columns(select: &mut Select) {
    let relations = select
        .from
        .iter()
        .flat_map(|table| std::iter::once(&table.relation).chain(table.joins.iter().map(|join| &join.relation)));
    let relations: HashSet<String> = relations.filter_map(name_of).collect();
    let mut seen = HashSet::new();
    for (position, item) in select.projection.iter_mut().enumerate() {
        let (expr, name, is_column) = match item {
            SelectItem::ExprWithAlias { expr, alias } => (expr, alias.value.clone(), false),
            SelectItem::UnnamedExpr(expr) => {
                let (name, is_column) = match &*expr {
                    Expr::Identifier(name) => (name.value.clone(), true),
                    Expr::CompoundIdentifier(parts) => {
                        (parts[parts.len() - 1].value.clone(), parts.len() == 2 && relations.contains(&parts[0].value))
                    }
                    Expr::Cast { expr: inner, .. } if let Expr::Identifier(name) = &**inner => {
                        (name.value.clone(), false)
                    }
                    other => (other.to_string().to_lowercase(), false),
                };
                (expr, name, is_column)
            }
            _ => continue,
        };
        let is_new = seen.insert(name.clone());
        if !(is_new && is_column) {
            let alias = exact(if is_new { name } else { format!("{name}{REPEAT_MARK}{position}") });
            *item = SelectItem::ExprWithAlias { expr: expr.clone(), alias };
        }
    }
}

impl VisitorMut for Rewriter<'_> {
    type Break = Error;

    fn pre_visit_table_factor(&mut self, relation: &mut TableFactor) -> ControlFlow<Error> {
        flow(self.relation(relation))
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        flow(using::rewrite(select).map(|()| name_columns(select)))
    }

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        // These only say how rows are laid out, which no result shows.
        (select.distribute_by, select.cluster_by, select.sort_by) = Default::default();
        for NamedWindowDefinition(_, window) in &mut select.named_window {
            if let NamedWindowExpr::WindowSpec(window) = window {
                expressions::untype_frame(window);
            }
        }
        if let GroupByExpr::Expressions(keys, modifiers) = &mut select.group_by {
            keys.iter_mut().for_each(untyped);
            for modifier in modifiers.drain(..) {
                let sets = keys.drain(..).map(|key| vec![key]).collect();
                keys.push(match modifier {
                    GroupByWithModifier::Rollup => Expr::Rollup(sets),
                    GroupByWithModifier::Cube => Expr::Cube(sets),
                    GroupByWithModifier::GroupingSets(sets) => sets,
                    other => {
                        return flow(Err(Error::new(
                            dredge_common::Kind::Request,
                            format!("{other} is not supported"),
                        )));
                    }
                });
            }
        }
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        if let Some(OrderByKind::Expressions(keys)) = query.order_by.as_mut().map(|order| &mut order.kind) {
            keys.iter_mut().for_each(|key| untyped(&mut key.expr));
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        expressions::fold_sign(expr);
        let Expr::Function(function) = expr else { return ControlFlow::Continue(()) };
        flow(calls::expand(function).map(|expanded| expanded.into_iter().for_each(|expanded| *expr = expanded)))
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        let clock = self.planner.relations.borrow().inputs.clock;
        expressions::rewrite(expr, self.source, clock);
        ControlFlow::Continue(())
    }
}
