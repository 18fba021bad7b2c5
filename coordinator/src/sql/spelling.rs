//! The letter case of a result's columns: as its select list writes them, or that of a query below.

use super::{Expr, Query, Source, TableFactor};
use datafusion::sql::sqlparser::ast::{Ident, SelectItem, SetExpr, TableAlias, With};
use std::collections::HashMap;

/// By lower-case name.
pub fn of_result(source: &Source, query: &Query) -> HashMap<String, String> {
    let mut names = Vec::new();
    in_query(query, &mut names);
    in_tables(source.shared_tables.get(), &mut names);
    names.into_iter().rev().map(|name| (name.value.clone(), source.spelled(name))).collect()
}

/// Outer names come first.
fn in_query<'a>(query: &'a Query, names: &mut Vec<&'a Ident>) {
    in_body(&query.body, names);
    in_tables(query.with.as_ref(), names);
}

fn in_tables<'a>(with: Option<&'a With>, names: &mut Vec<&'a Ident>) {
    for table in with.into_iter().flat_map(|with| &with.cte_tables).rev() {
        in_alias(Some(&table.alias), names);
        in_query(&table.query, names);
    }
}

fn in_alias<'a>(alias: Option<&'a TableAlias>, names: &mut Vec<&'a Ident>) {
    names.extend(alias.iter().flat_map(|alias| &alias.columns).map(|column| &column.name));
}

fn in_body<'a>(body: &'a SetExpr, names: &mut Vec<&'a Ident>) {
    match body {
        SetExpr::Query(query) => in_query(query, names),
        SetExpr::SetOperation { left, .. } => in_body(left, names),
        SetExpr::Select(select) => {
            names.extend(select.projection.iter().filter_map(|item| match item {
                SelectItem::ExprWithAlias { alias: name, .. } | SelectItem::UnnamedExpr(Expr::Identifier(name)) => {
                    Some(name)
                }
                SelectItem::UnnamedExpr(Expr::CompoundIdentifier(parts)) => parts.last(),
                _ => None,
            }));
            for item in &select.projection {
                if let SelectItem::ExprWithAliases { aliases, .. } = item {
                    names.extend(aliases);
                }
            }
            names.extend(select.lateral_views.iter().flat_map(|view| &view.lateral_col_alias));
            let relations = select.from.iter().flat_map(|table| {
                std::iter::once(&table.relation).chain(table.joins.iter().map(|join| &join.relation))
            });
            for relation in relations {
                match relation {
                    TableFactor::Table { alias, .. } => in_alias(alias.as_ref(), names),
                    TableFactor::Derived { alias, subquery, .. } => {
                        in_alias(alias.as_ref(), names);
                        in_query(subquery, names);
                    }
                    _ => {}
                }
            }
        }
        _ => {}
    }
}
