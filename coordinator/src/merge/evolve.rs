//! Schema evolution in a MERGE: the table takes on those of the source's fields that a clause assigns.

use super::source::Source;
use crate::log::Definition;
use crate::sql::{self, Action, Merge, Planner, Statement, When};
use datafusion::logical_expr::{EmptyRelation, LogicalPlan};
use datafusion::sql::sqlparser::ast::SetExpr;
use dredge_common::schema::{Field, Schema, Type};
use dredge_common::storage::Location;
use dredge_common::{Error, Result};

/// The fields that one of the paths leads to or through.
fn assigned(fields: &[Field], paths: &[&[String]]) -> Vec<Field> {
    let kept = |field: &Field| {
        let own = paths.iter().filter(|path| path[0].to_lowercase() == field.name.to_lowercase());
        let rests: Vec<&[String]> = own.map(|path| &path[1..]).collect();
        match &field.kind {
            _ if rests.iter().any(|rest| rest.is_empty()) => Some(field.clone()),
            Type::Struct(inner) => {
                let inner = Some(assigned(inner, &rests)).filter(|inner| !inner.is_empty())?;
                Some(Field::new(&field.name, Type::Struct(inner)))
            }
            _ => None,
        }
    };
    fields.iter().filter_map(kept).collect()
}

impl Merge {
    /// The source's columns, as the user or its table spells them.
    pub(super) fn source_schema(&self, planner: &Planner, source: &Source) -> Result<Schema> {
        let Statement::Query(mut query) = sql::parse(&sql::Source::single("SELECT * FROM t")?)? else {
            return Err(Error::internal("a query is not a query"));
        };
        if let (SetExpr::Select(select), Some((relation, _))) = (&mut *query.body, &self.source) {
            select.from[0].relation = relation.clone();
        }
        let rows =
            LogicalPlan::EmptyRelation(EmptyRelation { produce_one_row: false, schema: source.schema().clone() });
        let columns = source.schema().fields().iter().zip(planner.names(&query, &rows));
        let columns = columns.filter(|(field, _)| !field.name().starts_with("__dredge"));
        Schema::from_arrow(&columns.map(|(field, name)| field.as_ref().clone().with_name(name)).collect())
    }

    /// The table with the source's new fields and wider types, if it was asked for and there are any.
    pub(super) fn evolved(
        &self,
        planner: &Planner,
        root: &Location,
        table: &Definition,
        source: Option<&Source>,
    ) -> Result<Option<Definition>> {
        let Some(source) = source.filter(|_| crate::write::evolves(planner, self.evolves)) else { return Ok(None) };
        let mut paths: Vec<&[String]> = Vec::new();
        let whole: Vec<Vec<String>> = table.shape.schema.0.iter().map(|field| vec![field.name.clone()]).collect();
        let incoming = self.source_schema(planner, source)?;
        for clause in self.clauses.iter().filter(|clause| clause.when != When::NotMatchedBySource) {
            match &clause.action {
                Action::SetAll => return table.evolved(root, &incoming),
                Action::Set(assignments) => {
                    paths.extend(assignments.iter().map(|(path, _)| self.unqualified(table, path)))
                }
                Action::SetInOrder(_) => paths.extend(whole.iter().map(Vec::as_slice)),
                Action::Delete => {}
            }
        }
        table.evolved(root, &Schema(assigned(&incoming.0, &paths)))
    }

    /// The alias may come first, unless a struct column of that name has such a field.
    pub(super) fn unqualified<'a>(&self, table: &Definition, path: &'a [String]) -> &'a [String] {
        let is_qualified = path.len() > 1
            && path[0].to_lowercase() == self.alias
            && (table.shape.resolve(&path[1..]).is_ok() || table.shape.resolve(path).is_err());
        &path[usize::from(is_qualified)..]
    }
}
