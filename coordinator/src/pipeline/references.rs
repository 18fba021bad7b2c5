//! The Delta tables that a query names, found without planning it.

use crate::sql::{Expr, Query, Source, TableFactor, TableName};
use datafusion::sql::sqlparser::ast::{FunctionArg, FunctionArgExpr, Ident, Value, Visit, Visitor};
use std::ops::ControlFlow;

#[derive(Debug, Clone)]
pub struct Reference {
    pub name: TableName,
    pub line: usize,
    pub column: usize,
    /// The query reads the table's current rows, and not its past or its change feed.
    pub is_direct: bool,
}

impl Reference {
    pub fn shown(&self) -> String {
        match &self.name {
            TableName::Named(parts) => parts.join("."),
            TableName::Address(address) => address.clone(),
        }
    }
}

struct Finder<'a> {
    source: &'a Source,
    /// The common table expressions that hide tables here.
    hidden: Vec<String>,
    /// Above 1 within a subquery, which a finder of its own has seen to.
    depth: usize,
    found: &'a mut Vec<Reference>,
}

pub fn references(source: &Source, query: &Query) -> Vec<Reference> {
    let mut found = Vec::new();
    search(source, query, Vec::new(), &mut found);
    found
}

fn search(source: &Source, query: &Query, mut hidden: Vec<String>, found: &mut Vec<Reference>) {
    let mut query = query.clone();
    if let Some(with) = query.with.take() {
        for table in &with.cte_tables {
            let name = table.alias.name.value.clone();
            hidden.extend(with.recursive.then(|| name.clone()));
            search(source, &table.query, hidden.clone(), found);
            hidden.push(name);
        }
    }
    let _ = query.visit(&mut Finder { source, hidden, depth: 0, found });
}

fn table_name(parts: Vec<String>) -> Option<TableName> {
    match (parts.first()?.to_lowercase().as_str(), &parts[1..]) {
        ("delta", [address]) => Some(TableName::Address(address.clone())),
        ("parquet" | "csv" | "json", [_]) => None,
        _ => Some(TableName::Named(parts)),
    }
}

/// The table in the first argument of `table_changes` or `table_changes_by_path`.
fn feed_of(function: &str, argument: &FunctionArg) -> Option<TableName> {
    let FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Value(value))) = argument else { return None };
    let Value::SingleQuotedString(text) = &value.value else { return None };
    match function {
        "table_changes" => table_name(crate::sql::parse_column_list(text).ok()?.pop()?),
        "table_changes_by_path" => Some(TableName::Address(text.clone())),
        _ => None,
    }
}

impl Visitor for Finder<'_> {
    type Break = ();

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        self.depth += 1;
        if self.depth == 2 {
            search(self.source, query, self.hidden.clone(), self.found);
        }
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, relation: &TableFactor) -> ControlFlow<()> {
        let TableFactor::Table { name, args, version, .. } = relation else { return ControlFlow::Continue(()) };
        let words: Vec<&Ident> = name.0.iter().filter_map(|part| part.as_ident()).collect();
        let name = match (&words[..], args) {
            _ if self.depth > 1 => None,
            ([function], Some(call)) => call.args.first().and_then(|argument| feed_of(&function.value, argument)),
            ([only], None) if self.hidden.contains(&only.value) => None,
            (_, None) => table_name(words.iter().map(|word| self.source.spelled(word)).collect()),
            _ => None,
        };
        if let Some((name, start)) = name.zip(words.first().map(|word| word.span.start)) {
            let is_direct = args.is_none() && version.is_none();
            self.found.push(Reference { name, line: start.line as usize, column: start.column as usize, is_direct });
        }
        ControlFlow::Continue(())
    }
}
