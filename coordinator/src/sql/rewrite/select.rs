//! What a select list means only once the columns of its FROM clause are known: `struct.*`, `f(*)`, and an
//! alias that a later item uses. To learn them, a query on that clause is planned.

use super::calls;
use super::definitions::{DEFINED_AGGREGATES, lists};
use super::expressions::{call, text};
use super::{Rewriter, exact};
use crate::sql::{Expr, Query, Source, TableFactor};
use arrow::datatypes::{DataType, Fields};
use datafusion::common::{DFSchema, DFSchemaRef};
use datafusion::sql::sqlparser::ast::{
    AccessExpr, FunctionArg, FunctionArgExpr, FunctionArguments, GroupByExpr, Ident, Select, SelectItem,
    SelectItemQualifiedWildcardKind, SetExpr, SetOperator, TableAlias, TableAliasColumnDef, TableWithJoins,
    visit_expressions, visit_expressions_mut,
};
use dredge_common::{Error, Result, fail};
use std::collections::HashSet;
use std::ops::ControlFlow;

pub fn query_of(items: Vec<SelectItem>, from: Vec<TableWithJoins>) -> Result<Query> {
    let mut query = Source::single("SELECT *")?.parser().parse_query().map_err(Error::internal)?;
    if let SetExpr::Select(select) = &mut *query.body {
        select.from = from;
        if !items.is_empty() {
            select.projection = items;
        }
    }
    Ok(*query)
}

pub fn alone(relation: TableFactor) -> TableWithJoins {
    TableWithJoins { relation, joins: Vec::new() }
}

pub fn relation_of(query: Query, alias: Option<TableAlias>) -> TableWithJoins {
    alone(TableFactor::Derived { lateral: false, subquery: query.into(), alias, sample: None })
}

/// The query's rows, as a relation whose columns have these names.
pub fn renamed(query: Query, name: &str, columns: Vec<Ident>) -> Result<Query> {
    let columns = columns.into_iter().map(|name| TableAliasColumnDef { name, data_type: None }).collect();
    query_of(Vec::new(), vec![relation_of(query, Some(TableAlias { columns, ..super::alias(name) }))])
}

pub fn field_of(base: Expr, name: &str) -> Expr {
    Expr::CompoundFieldAccess {
        root: Expr::Nested(base.into()).into(),
        access_chain: vec![AccessExpr::Dot(text(name))],
    }
}

pub fn expr_of(item: &mut SelectItem) -> Option<&mut Expr> {
    match item {
        SelectItem::UnnamedExpr(expr)
        | SelectItem::ExprWithAlias { expr, .. }
        | SelectItem::ExprWithAliases { expr, .. } => Some(expr),
        _ => None,
    }
}

pub fn holds(expr: &Expr, test: impl Fn(&Expr) -> bool) -> bool {
    visit_expressions(expr, |part| if test(part) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        .is_break()
}

impl Rewriter<'_> {
    /// The columns of an expression, or of `*`, over a FROM clause that is already rewritten.
    pub(super) fn columns(&mut self, expr: Option<Expr>, from: &[TableWithJoins]) -> Result<DFSchemaRef> {
        if expr.is_none() && from.is_empty() {
            return Ok(DFSchema::empty().into());
        }
        let mut items: Vec<_> = expr.into_iter().map(SelectItem::UnnamedExpr).collect();
        self.visit(&mut items)?;
        let mut query = query_of(items, from.to_vec())?;
        for with in self.scopes.iter().rev().flatten().filter(|with| !with.cte_tables.is_empty()) {
            query = Query {
                with: Some(with.clone()),
                body: SetExpr::Query(query.into()).into(),
                ..query_of(vec![], vec![])?
            };
        }
        let rows = self.planner.range_rows();
        let plan = self.planner.plan_rewritten(self.source, query);
        self.planner.relations.borrow_mut().range_rows = rows;
        Ok(plan?.schema().clone())
    }

    /// Of relations that are not rewritten yet.
    pub(super) fn column_names(&mut self, mut from: TableWithJoins) -> Result<Vec<String>> {
        self.visit(&mut from)?;
        Ok(self.columns(None, &[from])?.fields().iter().map(|field| field.name().clone()).collect())
    }

    /// Of a struct, or of the structs in an array.
    pub(super) fn fields(&mut self, expr: &Expr, from: &[TableWithJoins]) -> Result<Fields> {
        match self.columns(Some(expr.clone()), from)?.field(0).data_type() {
            DataType::Struct(fields) => Ok(fields.clone()),
            DataType::List(element) if let DataType::Struct(fields) = element.data_type() => Ok(fields.clone()),
            _ => fail!(Request, "{expr} has no fields, since it is not a struct"),
        }
    }

    /// A column's name for a field, whose spelling is kept for the result.
    pub(super) fn named_after(&self, field: &str) -> Ident {
        self.planner.relations.borrow_mut().spellings.insert(field.to_lowercase(), field.into());
        exact(field.to_lowercase())
    }

    /// Replaces `struct.*` by the fields.
    pub(super) fn spread_structs(
        &mut self,
        select: &mut Select,
        relations: &HashSet<String>,
        from: &[TableWithJoins],
    ) -> Result<()> {
        for item in std::mem::take(&mut select.projection) {
            let (base, options) = match &item {
                SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), options) => {
                    match &name.0.iter().filter_map(|part| part.as_ident().cloned()).collect::<Vec<_>>()[..] {
                        [one] if relations.contains(&one.value) => (None, options),
                        [one] => (Some(Expr::Identifier(one.clone())), options),
                        parts => (Some(Expr::CompoundIdentifier(parts.to_vec())), options),
                    }
                }
                _ => (None, &Default::default()),
            };
            let Some(base) = base.filter(|_| options.opt_except.is_none()) else {
                select.projection.push(item);
                continue;
            };
            for field in &self.fields(&base, from)? {
                let alias = self.named_after(field.name());
                select.projection.push(SelectItem::ExprWithAlias { expr: field_of(base.clone(), field.name()), alias });
            }
        }
        Ok(())
    }

    /// Replaces `*` and `t.*` among a call's arguments by the columns.
    pub(super) fn spread_arguments(&mut self, select: &mut Select, from: &[TableWithJoins]) -> Result<()> {
        let mut spread = |part: &mut Expr| {
            let Expr::Function(function) = part else { return Ok(()) };
            let (name, FunctionArguments::List(list)) = (calls::name(function), &function.args) else { return Ok(()) };
            let relation = match &list.args[..] {
                [FunctionArg::Unnamed(FunctionArgExpr::Wildcard)] if name != "count" => None,
                [FunctionArg::Unnamed(FunctionArgExpr::QualifiedWildcard(own))] if name != "count" => {
                    own.0.last().and_then(|part| part.as_ident())
                }
                _ => return Ok(()),
            };
            let mut arguments = Vec::new();
            for column in self.columns(None, from)?.columns() {
                let owner = column.relation.as_ref().map(|owner| owner.table());
                if relation.is_none_or(|wanted| owner == Some(wanted.value.as_str())) {
                    let spelled = self.planner.relations.borrow().spellings.get(&column.name).cloned();
                    arguments.extend((name == "struct").then(|| text(spelled.unwrap_or(column.name.clone()))));
                    arguments.push(match owner {
                        Some(owner) => Expr::CompoundIdentifier(vec![exact(owner), exact(&column.name)]),
                        None => Expr::Identifier(exact(&column.name)),
                    });
                }
            }
            *part = call(if name == "struct" { "named_struct" } else { &name }, arguments);
            Ok(())
        };
        for expr in select.projection.iter_mut().filter_map(expr_of).filter(|expr| !has_own_names(expr)) {
            visit_expressions_mut(expr, |part| super::flow(spread(part))).break_value().map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    /// A name that is no column may be the alias of an earlier item.
    pub(super) fn resolve_aliases(&mut self, select: &mut Select, from: &[TableWithJoins]) -> Result<()> {
        let (mut earlier, mut columns) = (Vec::<(String, Expr)>::new(), None);
        for item in &mut select.projection {
            let own_name =
                if let SelectItem::ExprWithAlias { alias, .. } = item { Some(alias.value.clone()) } else { None };
            let Some(expr) = expr_of(item) else { continue };
            let resolved = (!earlier.is_empty() && !has_own_names(expr)).then(|| {
                visit_expressions_mut(expr, |part| {
                    if let Expr::Identifier(name) = part
                        && let Some((name, meaning)) = earlier.iter().find(|(alias, _)| *alias == name.value)
                        && let Some(columns) = columns.get_or_insert_with(|| self.columns(None, from).ok())
                        && !columns.has_column_with_unqualified_name(name)
                    {
                        if holds(meaning, is_random) {
                            return ControlFlow::Break(name.clone());
                        }
                        *part = meaning.clone();
                    }
                    ControlFlow::Continue(())
                })
            });
            if let Some(ControlFlow::Break(name)) = resolved {
                fail!(Request, "`{name}` is random, so its own select list cannot use it; put it in a subquery");
            }
            earlier.extend(own_name.map(|name| (name, expr.clone())));
        }
        Ok(())
    }

    /// A name may be both a column and an alias. It is the alias only in HAVING, and there neither as a key of
    /// the groups nor within an aggregate.
    pub(super) fn qualify_columns(&mut self, select: &mut Select, from: &[TableWithJoins]) -> Result<()> {
        let meaning = |part: &Expr| {
            select.projection.iter().find_map(|item| match (item, part) {
                (SelectItem::ExprWithAlias { expr, alias }, Expr::Identifier(name)) if alias.value == name.value => {
                    Some(expr.clone())
                }
                _ => None,
            })
        };
        let is_alias = |part: &Expr| meaning(part).is_some();
        let is_unclear = |condition: &&mut Expr| !has_own_names(condition) && holds(condition, is_alias);
        let (qualify, having) = (select.qualify.as_mut().filter(is_unclear), select.having.as_mut().filter(is_unclear));
        if qualify.is_none() && having.is_none() {
            return Ok(());
        }
        let columns = self.columns(None, from)?.columns();
        let qualified = |part: &mut Expr| {
            if let Expr::Identifier(name) = part
                && let [column] = columns.iter().filter(|column| column.name == name.value).collect::<Vec<_>>()[..]
                && let Some(owner) = &column.relation
            {
                *part = Expr::CompoundIdentifier(vec![exact(owner.table()), name.clone()]);
            }
            ControlFlow::<()>::Continue(())
        };
        let keys = group_keys(&select.group_by);
        let is_aggregate = |name: String| {
            lists(DEFINED_AGGREGATES, &name) || self.planner.engine.state.aggregate_functions().contains_key(&name)
        };
        let in_having = |part: &mut Expr| match part {
            Expr::Function(call) if is_aggregate(calls::name(call)) => visit_expressions_mut(call, qualified),
            _ if keys.contains(part) => visit_expressions_mut(part, qualified),
            _ => ControlFlow::Continue(()),
        };
        let as_alias = |part: &mut Expr| {
            let mut column = part.clone();
            let _ = qualified(&mut column);
            if let Some(meaning) = meaning(part).filter(|_| column != *part) {
                *part = Expr::Nested(meaning.into());
            }
            ControlFlow::<()>::Continue(())
        };
        if let Some(condition) = qualify {
            let _ = visit_expressions_mut(condition, qualified);
        }
        if let Some(condition) = having {
            let _ = (visit_expressions_mut(condition, in_having), visit_expressions_mut(condition, as_alias));
        }
        Ok(())
    }
}

/// Each of them once, whatever sets they are in.
fn group_keys(group_by: &GroupByExpr) -> Vec<Expr> {
    let GroupByExpr::Expressions(groups, _) = group_by else { return Vec::new() };
    let members = |group: &Expr| match group {
        Expr::Rollup(sets) | Expr::Cube(sets) | Expr::GroupingSets(sets) => sets.concat(),
        key => vec![key.clone()],
    };
    let mut seen = HashSet::new();
    groups.iter().flat_map(members).filter(|key| seen.insert(key.to_string())).collect()
}

/// `grouping_id()` takes all the keys.
pub fn fill_grouping_ids(select: &mut Select) {
    let keys = group_keys(&select.group_by);
    let exprs = select.projection.iter_mut().filter_map(expr_of).chain(&mut select.having);
    for expr in exprs.filter(|expr| !keys.is_empty() && !has_own_names(expr)) {
        let _ = visit_expressions_mut(expr, |part| {
            if let Expr::Function(function) = part
                && calls::name(function) == "grouping_id"
                && calls::arguments(function).is_empty()
            {
                *part = call("grouping_id", keys.clone());
            }
            ControlFlow::<()>::Continue(())
        });
    }
}

/// Whether names within it may mean something else than in the select list.
fn has_own_names(expr: &Expr) -> bool {
    holds(expr, |part| {
        matches!(part, Expr::Subquery(_) | Expr::InSubquery { .. } | Expr::Exists { .. } | Expr::Lambda(_))
    })
}

pub fn is_random(expr: &Expr) -> bool {
    matches!(expr, Expr::Function(call) if ["rand", "randn", "random", "uuid", "shuffle"].contains(&calls::name(call).as_str()))
}

/// `SELECT * FROM` the rows, which [`crate::sql::factors`] plans with Spark's common types.
pub fn wrap_values(body: &mut SetExpr) -> Result<()> {
    match body {
        SetExpr::Values(values) => {
            let rows = Expr::Tuple(values.rows.iter().map(|row| Expr::Tuple(row.to_vec())).collect());
            *body = *query_of(vec![], vec![alone(TableFactor::TableFunction { expr: rows, alias: None })])?.body;
        }
        SetExpr::SetOperation { left, right, op, .. } => {
            if *op == SetOperator::Minus {
                *op = SetOperator::Except;
            }
            [left, right].into_iter().try_for_each(|side| wrap_values(side))?
        }
        _ => {}
    }
    Ok(())
}

/// The same for a set operation, so that the query around it is planned with its true types.
pub fn wrap_set_operation(body: &mut SetExpr) -> Result<()> {
    if let SetExpr::SetOperation { .. } = body {
        let mut query = query_of(vec![], vec![])?;
        std::mem::swap(body, &mut *query.body);
        let relation = TableFactor::TableFunction { expr: Expr::Subquery(query.into()), alias: None };
        *body = *query_of(vec![], vec![alone(relation)])?.body;
    }
    Ok(())
}
