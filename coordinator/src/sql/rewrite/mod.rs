//! Rewrites a parsed query so that DataFusion plans what Spark means by it. This file sees to
//! relations, and to the order of the steps; `select` and `generators` to select lists; `calls` to functions;
//! `forms` and `expressions` to the rest.

mod calls;
mod definitions;
mod expressions;
mod forms;
mod generators;
mod select;
mod using;

pub use calls::function_names;
pub use expressions::{SPELLED_TYPE, cast_to};
pub use forms::rows_in_condition;
pub use select::renamed;

use super::relations::{AsOf, Reference};
use super::{Expr, Planner, Query, Source, TableFactor};
use datafusion::common::DFSchema;
use datafusion::sql::sqlparser::ast::{
    GroupByExpr, GroupByWithModifier, Ident, NamedWindowDefinition, NamedWindowExpr, ObjectName, OrderBy, OrderByKind,
    Select, SelectItem, SetExpr, TableAlias, TableVersion, TableWithJoins, Value, VisitMut, VisitorMut, With,
    visit_expressions, visit_relations,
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
    /// The common table expressions of the queries being visited, as far as they are rewritten.
    scopes: Vec<Option<With>>,
    /// The FROM clauses of the selects being visited. They are rewritten first, and put back last.
    froms: Vec<Vec<TableWithJoins>>,
}

pub fn apply(planner: &Planner, source: &Source, node: &mut impl VisitMut) -> Result<()> {
    Rewriter { planner, source, scopes: Vec::new(), froms: Vec::new() }.visit(node)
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
    fn visit(&mut self, node: &mut impl VisitMut) -> Result<()> {
        node.visit(self).break_value().map_or(Ok(()), Err)
    }

    fn query(&mut self, query: &mut Query) -> Result<()> {
        if query.with.as_ref().is_some_and(|with| with.recursive) {
            fail!(Request, "WITH RECURSIVE is not supported");
        } else if let Some(shared) = self.source.shared_tables.get().filter(|_| self.scopes.is_empty()) {
            let own = query.with.take().into_iter().flat_map(|with| with.cte_tables);
            query.with.insert(shared.clone()).cte_tables.extend(own);
        }
        check_random_tables(query)?;
        let tables = query.with.as_mut().map(|with| std::mem::take(&mut with.cte_tables));
        self.scopes.push(query.with.take());
        for mut table in tables.into_iter().flatten() {
            self.visit(&mut table)?;
            if let Some(Some(with)) = self.scopes.last_mut() {
                with.cte_tables.push(table);
            }
        }
        // The order decides which rows a LIMIT keeps.
        if let SetExpr::Select(select) = &mut *query.body
            && query.limit_clause.is_some()
            && query.order_by.is_none()
            && !select.sort_by.is_empty()
        {
            query.order_by = Some(OrderBy {
                kind: OrderByKind::Expressions(std::mem::take(&mut select.sort_by)),
                interpolate: None,
            });
        }
        Ok(())
    }

    fn select(&mut self, select: &mut Select) -> Result<()> {
        generators::gather_views(select);
        using::adjust_joins(select);
        select.from.iter_mut().try_for_each(|table| self.name_shared_columns(table))?;
        using::rewrite(select)?;
        select.selection.iter_mut().try_for_each(rows_in_condition)?;
        generators::apply_views(select)?;
        let mut from = std::mem::take(&mut select.from);
        if let [TableWithJoins { relation: TableFactor::Derived { alias: own @ None, .. }, .. }] = &mut from[..]
            && (select.having.is_some() || select.qualify.is_some())
        {
            // By it, a column can be told from an alias.
            *own = Some(alias("__dredge_rows"));
        }
        self.visit(&mut from)?;
        let relations = from.iter().flat_map(relation_names).collect();
        self.spread_structs(select, &relations, &from)?;
        self.spread_generator(select, &from)?;
        name_columns(select, &relations);
        select::fill_grouping_ids(select);
        expressions::quote_all_fields(&mut select.projection, self.source);
        expressions::quote_all_fields(&mut select.qualify, self.source);
        expressions::quote_all_fields(&mut select.having, self.source);
        self.spread_arguments(select, &from)?;
        self.resolve_aliases(select, &from)?;
        self.qualify_columns(select, &from)?;
        self.froms.push(from);
        Ok(())
    }

    fn relation(&mut self, relation: &mut TableFactor) -> Result<()> {
        if let Some(subquery) = self.as_subquery(relation)? {
            *relation = subquery;
        }
        let default_alias = name_of(relation).unwrap_or_else(|| "__dredge_values".into());
        match relation {
            TableFactor::Table { sample: Some(_), .. } | TableFactor::Derived { sample: Some(_), .. } => {
                fail!(Request, "TABLESAMPLE is not supported")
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
            TableFactor::Derived { subquery, alias: own_alias, .. } if matches!(*subquery.body, SetExpr::Values(_)) => {
                own_alias.get_or_insert_with(|| alias(&default_alias));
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

/// Spark computes a random common table once, and DataFusion for each use of it.
fn check_random_tables(query: &Query) -> Result<()> {
    let mut random = Vec::new();
    for table in query.with.iter().flat_map(|with| &with.cte_tables) {
        let found = |is_it: bool| if is_it { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
        if visit_expressions(&table.query, |part| found(select::is_random(part))).is_break()
            || random.iter().any(|name: &String| uses(&table.query, name) > 0)
        {
            random.push(table.alias.name.value.clone());
        }
    }
    match random.iter().find(|name| uses(query, name) > 1) {
        Some(name) => fail!(Request, "`{name}` is random, so it may be used only once; write it to a table first"),
        None => Ok(()),
    }
}

fn uses(query: &Query, table: &str) -> usize {
    let mut count = 0;
    let _ = visit_relations(query, |name| {
        count += usize::from(matches!(&name.0[..], [only] if only.as_ident().is_some_and(|own| own.value == table)));
        ControlFlow::<()>::Continue(())
    });
    count
}

fn relation_names(table: &TableWithJoins) -> Vec<String> {
    let names = |relation: &TableFactor| match relation {
        TableFactor::NestedJoin { alias: Some(own), .. } | TableFactor::TableFunction { alias: Some(own), .. } => {
            vec![own.name.value.clone()]
        }
        TableFactor::NestedJoin { table_with_joins, .. } => relation_names(table_with_joins),
        other => name_of(other).into_iter().collect(),
    };
    std::iter::once(&table.relation).chain(table.joins.iter().map(|join| &join.relation)).flat_map(names).collect()
}

/// Names every computed column by its text, before rewriting changes that.
fn name_columns(select: &mut Select, relations: &HashSet<String>) {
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
        flow(crate::join::mark_hints(self.planner, self.source, select))?;
        flow(self.select(select))
    }

    fn post_visit_select(&mut self, select: &mut Select) -> ControlFlow<Error> {
        select.from = self.froms.pop().unwrap_or_default();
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
            // Without rows there are no groups, not even a total.
            if keys.iter().any(|key| matches!(key, Expr::Rollup(_) | Expr::Cube(_) | Expr::GroupingSets(_))) {
                let given = select.having.take().unwrap_or(Expr::value(Value::Boolean(true)));
                flow(calls::filled("count(1) > 0 AND (_1)", &[given]).map(|test| select.having = Some(test)))?;
            }
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        flow(self.query(query))
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Error> {
        query.with = self.scopes.pop().flatten();
        if let Some(OrderByKind::Expressions(keys)) = query.order_by.as_mut().map(|order| &mut order.kind) {
            keys.iter_mut().for_each(|key| untyped(&mut key.expr));
        }
        flow(select::wrap_values(&mut query.body))?;
        flow(if self.scopes.is_empty() { Ok(()) } else { select::wrap_set_operation(&mut query.body) })
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        expressions::fold_sign(expr);
        expressions::quote_fields(expr, self.source);
        let simpler = match expr {
            Expr::Function(function) => calls::expand(function, self.source, self.planner.session.settings.time_zone()),
            _ => forms::simpler(expr, self.source),
        };
        flow(simpler.map(|simpler| simpler.into_iter().for_each(|simpler| *expr = simpler)))
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Error> {
        let clock = self.planner.relations.borrow().inputs.clock;
        expressions::rewrite(expr, self.source, clock);
        ControlFlow::Continue(())
    }
}
