//! What a select list means only once the columns of its FROM clause are known: `struct.*`, `f(*)`, and an
//! alias that a later item uses. To learn them, a query on that clause is planned.

use super::calls;
use super::expressions::{call, text};
use super::{Rewriter, exact};
use crate::sql::{Expr, Query, Source, TableFactor};
use arrow::datatypes::{DataType, Fields};
use datafusion::common::DFSchemaRef;
use datafusion::sql::sqlparser::ast::{
    AccessExpr, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, Select, SelectItem,
    SelectItemQualifiedWildcardKind, SetExpr, TableAlias, TableWithJoins, visit_expressions, visit_expressions_mut,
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

    /// In QUALIFY a name is a column before it is an alias, and in DataFusion the other way round.
    pub(super) fn qualify_columns(&mut self, select: &mut Select, from: &[TableWithJoins]) -> Result<()> {
        let Some(condition) = select.qualify.as_mut().filter(|condition| !has_own_names(condition)) else {
            return Ok(());
        };
        let columns = self.columns(None, from)?.columns();
        let _ = visit_expressions_mut(condition, |part| {
            if let Expr::Identifier(name) = part
                && let [column] = columns.iter().filter(|column| column.name == name.value).collect::<Vec<_>>()[..]
                && let Some(owner) = &column.relation
            {
                *part = Expr::CompoundIdentifier(vec![exact(owner.table()), name.clone()]);
            }
            ControlFlow::<()>::Continue(())
        });
        Ok(())
    }
}

/// Whether names within it may mean something else than in the select list.
fn has_own_names(expr: &Expr) -> bool {
    holds(expr, |part| {
        matches!(part, Expr::Subquery(_) | Expr::InSubquery { .. } | Expr::Exists { .. } | Expr::Lambda(_))
    })
}

fn is_random(expr: &Expr) -> bool {
    matches!(expr, Expr::Function(call) if ["rand", "random", "uuid", "shuffle"].contains(&calls::name(call).as_str()))
}

/// `SELECT * FROM` the rows, which [`crate::sql::factors`] plans with Spark's common types.
pub fn wrap_values(body: &mut SetExpr) -> Result<()> {
    match body {
        SetExpr::Values(values) => {
            let rows = Expr::Tuple(values.rows.iter().map(|row| Expr::Tuple(row.to_vec())).collect());
            *body = *query_of(vec![], vec![alone(TableFactor::TableFunction { expr: rows, alias: None })])?.body;
        }
        SetExpr::SetOperation { left, right, .. } => {
            [left, right].into_iter().try_for_each(|side| wrap_values(side))?
        }
        _ => {}
    }
    Ok(())
}
