//! `explode` and its kind, LATERAL VIEW, PIVOT and UNPIVOT.
//!
//! Every generator becomes an array of structs, whose elements are its rows and whose fields are its columns.

use super::calls::{self, filled};
use super::expressions::{call, text};
use super::select::{alone, expr_of, field_of, holds, query_of, relation_of};
use super::{Rewriter, alias, exact};
use crate::sql::{Expr, TableFactor};
use datafusion::sql::sqlparser::ast::{
    ExprWithAlias, Function, FunctionArg, FunctionArguments, GroupByExpr, Ident, Join, JoinConstraint, JoinOperator,
    LateralView, NullInclusion, ObjectName, PivotValueSource, Select, SelectItem, SetExpr, TableAlias,
    TableAliasColumnDef, TableWithJoins, Value,
};
use dredge_common::{Result, fail};

/// A generator's array, and whether an empty one gives a row of nulls.
fn generator(expr: &Expr) -> Option<(Expr, bool)> {
    let Expr::Function(function) = expr else { return None };
    let name = calls::name(function);
    let kind = Some(name.trim_end_matches("_outer"))
        .filter(|kind| ["explode", "posexplode", "inline", "stack", "json_tuple"].contains(kind))?;
    let row = |prefix: &str, values: Vec<Expr>| {
        call(
            "named_struct",
            (0..).zip(values).flat_map(|(number, value)| [text(format!("{prefix}{number}")), value]).collect(),
        )
    };
    let array = match (kind, &calls::plain_arguments(&mut function.clone())?[..]) {
        ("explode", [source]) => call("exploded", vec![source.clone()]),
        ("posexplode", [source]) => call("numbered", vec![source.clone()]),
        ("inline", [source]) => source.clone(),
        ("json_tuple", [json, names @ ..]) => {
            let members = names.iter().map(|name| call("json_member", vec![json.clone(), name.clone()]));
            call("array", vec![row("c", members.collect())])
        }
        ("stack", [count, values @ ..]) => {
            let count = count.to_string().parse::<usize>().ok().filter(|count| (1..=values.len()).contains(count))?;
            let (width, null) = (values.len().div_ceil(count), Expr::value(Value::Null));
            let cells =
                |start: usize| (start..start + width).map(|at| values.get(at).unwrap_or(&null).clone()).collect();
            call("array", (0..count).map(|number| row("col", cells(number * width))).collect())
        }
        _ => return None,
    };
    Some((array, name.ends_with("_outer")))
}

/// A generator that stands where a table would, and its alias.
fn in_place_of_table(relation: &TableFactor) -> Option<(Expr, Option<TableAlias>)> {
    let (name, arguments, alias): (_, &[FunctionArg], _) = match relation {
        TableFactor::Table { name, args: Some(arguments), alias, .. } => (name, &arguments.args, alias),
        TableFactor::Function { name, args, alias, .. } => (name, args, alias),
        _ => return None,
    };
    let mut expr = call(&name.to_string(), Vec::new());
    if let Expr::Function(Function { args: FunctionArguments::List(list), .. }) = &mut expr {
        list.args = arguments.to_vec();
    }
    generator(&expr).map(|_| (expr, alias.clone()))
}

/// `FROM t, LATERAL explode(…)` is a lateral view.
pub fn gather_views(select: &mut Select) {
    while let [_, .., TableWithJoins { relation: relation @ TableFactor::Function { lateral: true, .. }, joins }] =
        &select.from[..]
        && let Some((lateral_view, own)) = in_place_of_table(relation).filter(|_| joins.is_empty())
    {
        let TableAlias { name, columns, .. } = own.unwrap_or(alias(&format!("__dredge_view_{}", select.from.len())));
        let lateral_col_alias = columns.into_iter().map(|column| column.name).collect();
        let view = LateralView {
            lateral_view,
            lateral_view_name: ObjectName::from(vec![name]),
            lateral_col_alias,
            outer: false,
        };
        select.lateral_views.insert(0, view);
        select.from.pop();
    }
}

pub fn view_name(view: &LateralView) -> String {
    view.lateral_view_name.0.last().and_then(|part| part.as_ident()).map(|name| name.value.clone()).unwrap_or_default()
}

/// Makes each lateral view an APPLY to all that is before it, which [`crate::sql::factors`] plans.
pub fn apply_views(select: &mut Select) -> Result<()> {
    let nested = |table: TableWithJoins| TableFactor::NestedJoin { table_with_joins: table.into(), alias: None };
    for view in std::mem::take(&mut select.lateral_views) {
        let Some((expr, is_outer)) = generator(&view.lateral_view) else {
            fail!(
                Request,
                "LATERAL VIEW takes explode, posexplode, inline, stack or json_tuple, not {}",
                view.lateral_view
            )
        };
        let mut tables = select.from.drain(..).map(nested);
        let Some(relation) = tables.next() else { fail!(Request, "LATERAL VIEW needs a FROM clause") };
        let crossed =
            |relation| Join { relation, global: false, join_operator: JoinOperator::CrossJoin(JoinConstraint::None) };
        let mut joins: Vec<Join> = tables.map(crossed).collect();
        let mut own = alias(&view_name(&view));
        own.columns =
            view.lateral_col_alias.into_iter().map(|name| TableAliasColumnDef { name, data_type: None }).collect();
        joins.push(Join {
            relation: TableFactor::TableFunction { expr, alias: Some(own) },
            global: false,
            join_operator: if is_outer || view.outer { JoinOperator::OuterApply } else { JoinOperator::CrossApply },
        });
        select.from.push(alone(nested(TableWithJoins { relation, joins })));
    }
    Ok(())
}

fn column(name: &String) -> Expr {
    Expr::Identifier(exact(name))
}

impl Rewriter<'_> {
    /// Replaces the generator of a select list by its columns.
    pub(super) fn spread_generator(&mut self, select: &mut Select, from: &[TableWithJoins]) -> Result<()> {
        let mut found =
            select.projection.iter_mut().enumerate().filter_map(|(at, item)| Some((at, generator(expr_of(item)?)?)));
        let Some((at, (array, is_outer))) = found.next() else { return Ok(()) };
        if found.next().is_some() {
            fail!(Request, "a select list may have only one generator; use LATERAL VIEW for the others");
        }
        let is_window = |part: &Expr| matches!(part, Expr::Function(call) if call.over.is_some());
        if select
            .projection
            .iter_mut()
            .filter_map(expr_of)
            .chain(&mut select.qualify)
            .any(|expr| holds(expr, is_window))
        {
            fail!(Request, "a generator does not go with a window in one select; use LATERAL VIEW");
        }
        let names = match &select.projection[at] {
            SelectItem::ExprWithAlias { alias, .. } => vec![alias.clone()],
            SelectItem::ExprWithAliases { aliases, .. } => aliases.clone(),
            _ => Vec::new(),
        };
        let unnest = |array| call(if is_outer { "unnest_outer" } else { "unnest" }, vec![array]);
        let items = match (&mut array.clone(), &names[..]) {
            // Only an array gives one column, so there is no type to look up.
            (Expr::Function(rows), [name]) if calls::name(rows) == "exploded" => {
                vec![(unnest(calls::arguments(rows)[0].clone()), name.clone())]
            }
            _ => {
                let fields = self.fields(&array, from)?;
                if !names.is_empty() && names.len() != fields.len() {
                    fail!(Request, "the generator gives {} columns, but has {} names", fields.len(), names.len());
                }
                let name = |at: usize| names.get(at).cloned().unwrap_or_else(|| self.named_after(fields[at].name()));
                (0..fields.len()).map(|at| (field_of(unnest(array.clone()), fields[at].name()), name(at))).collect()
            }
        };
        select
            .projection
            .splice(at..=at, items.into_iter().map(|(expr, alias)| SelectItem::ExprWithAlias { expr, alias }));
        Ok(())
    }

    /// The columns of a relation that none of the expressions reads.
    fn other_columns(&mut self, table: &TableFactor, used: &[&Expr]) -> Result<Vec<Expr>> {
        let reads = |part: &Expr, name: &String| match part {
            Expr::Identifier(own) => own.value == *name,
            Expr::CompoundIdentifier(parts) => parts.iter().any(|own| own.value == *name),
            _ => false,
        };
        let names = self.column_names(alone(table.clone()))?;
        Ok(names
            .iter()
            .filter(|name| !used.iter().any(|expr| holds(expr, |part| reads(part, name))))
            .map(column)
            .collect())
    }

    fn pivot(
        &mut self,
        table: &TableFactor,
        aggregates: &[ExprWithAlias],
        key: &Expr,
        values: &[ExprWithAlias],
    ) -> Result<crate::sql::Query> {
        let used: Vec<&Expr> = aggregates.iter().map(|aggregate| &aggregate.expr).chain([key]).collect();
        let keys = self.other_columns(table, &used)?;
        let mut items: Vec<SelectItem> = keys.iter().cloned().map(SelectItem::UnnamedExpr).collect();
        let label = |own: &ExprWithAlias| match &own.alias {
            Some(name) => self.source.spelled(name),
            None => calls::literal(&own.expr).map_or_else(|| own.expr.to_string(), String::from),
        };
        for (value, aggregate) in values.iter().flat_map(|value| aggregates.iter().map(move |own| (value, own))) {
            let test = filled("_1 <=> _2", &[key.clone(), value.expr.clone()])?;
            let filtered = match &aggregate.expr {
                Expr::Function(own) if own.filter.is_none() => {
                    Expr::Function(Function { filter: Some(test.clone().into()), ..own.clone() })
                }
                other => fail!(Request, "PIVOT takes plain aggregates, not {other}"),
            };
            let name =
                if aggregates.len() == 1 { label(value) } else { format!("{}_{}", label(value), label(aggregate)) };
            let expr = filled("CASE WHEN bool_or(_1) THEN _2 END", &[test, filtered])?;
            items.push(SelectItem::ExprWithAlias { expr, alias: self.named_after(&name) });
        }
        let mut query = query_of(items, vec![alone(table.clone())])?;
        if let SetExpr::Select(select) = &mut *query.body {
            select.group_by = GroupByExpr::Expressions(keys, Vec::new());
        }
        Ok(query)
    }

    fn unpivot(
        &mut self,
        table: &TableFactor,
        names: [&Ident; 2],
        columns: &[ExprWithAlias],
        keeps_nulls: bool,
    ) -> Result<crate::sql::Query> {
        let kept = self.other_columns(table, &columns.iter().map(|own| &own.expr).collect::<Vec<_>>())?;
        let row = |own: &ExprWithAlias| match (&own.alias, &own.expr) {
            (Some(name), _) | (None, Expr::Identifier(name)) => {
                filled("named_struct('name', _1, 'value', _2)", &[text(self.source.spelled(name)), own.expr.clone()])
            }
            _ => fail!(Request, "UNPIVOT takes single columns, not {}", own.expr),
        };
        let rows = call("array", columns.iter().map(row).collect::<Result<_>>()?);
        let made = names.map(|name| Expr::CompoundIdentifier(vec![exact("__dredge_unpivot"), name.clone()]));
        let mut query = query_of(
            kept.into_iter().chain(made.clone()).map(SelectItem::UnnamedExpr).collect(),
            vec![alone(table.clone())],
        )?;
        if let SetExpr::Select(select) = &mut *query.body {
            select.lateral_views.push(LateralView {
                lateral_view: call("inline", vec![rows]),
                lateral_view_name: ObjectName::from(vec![exact("__dredge_unpivot")]),
                lateral_col_alias: names.map(Ident::clone).into(),
                outer: false,
            });
            select.selection = (!keeps_nulls).then(|| Expr::IsNotNull(made[1].clone().into()));
        }
        Ok(query)
    }

    /// The subquery that a generator, a PIVOT or an UNPIVOT in a FROM clause stands for.
    pub(super) fn as_subquery(&mut self, relation: &TableFactor) -> Result<Option<TableFactor>> {
        let (query, alias) = match relation {
            TableFactor::Pivot {
                table,
                aggregate_functions,
                value_column,
                value_source: PivotValueSource::List(values),
                default_on_null: None,
                alias,
            } if let [key] = &value_column[..] => (self.pivot(table, aggregate_functions, key, values)?, alias.clone()),
            TableFactor::Unpivot { table, value: Expr::Identifier(value), name, columns, null_inclusion, alias } => (
                self.unpivot(table, [name, value], columns, *null_inclusion == Some(NullInclusion::IncludeNulls))?,
                alias.clone(),
            ),
            TableFactor::Pivot { .. } | TableFactor::Unpivot { .. } => {
                fail!(Request, "PIVOT and UNPIVOT take only one column, and a list")
            }
            _ if let Some((expr, alias)) = in_place_of_table(relation) => {
                (query_of(vec![SelectItem::UnnamedExpr(expr)], Vec::new())?, alias)
            }
            _ => return Ok(None),
        };
        Ok(Some(relation_of(query, alias).relation))
    }
}
