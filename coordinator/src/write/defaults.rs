//! The word DEFAULT, where a statement gives a value.

use super::{DEFAULT, GENERATED, identity};
use crate::sql::{self, Expr, Query, Source, Statement};
use datafusion::sql::sqlparser::ast::SetExpr;
use dredge_common::schema::Field;
use dredge_common::{Result, fail};

pub fn is_default(value: &Expr) -> bool {
    matches!(value, Expr::Identifier(word) if word.quote_style.is_none() && word.value == "default")
}

/// Whether its value follows from the row or the table, not from a constant.
pub fn is_computed(field: &Field) -> bool {
    [GENERATED, identity::START].iter().any(|key| field.metadata.contains_key(*key))
}

fn default_of(field: &Field) -> Result<Expr> {
    let text = field.note(DEFAULT).unwrap_or("NULL");
    if let Statement::Query(query) = sql::parse(&Source::single(&format!("VALUES ({text}\n)"))?)?
        && let SetExpr::Values(values) = &*query.body
        && let Some(value) = values.rows.first().and_then(|row| row.first())
    {
        return Ok(value.clone());
    }
    fail!(Unsupported, "dredge cannot evaluate the default ({text}) of the column `{}`", field.name)
}

/// Puts the defaults of `columns` into a VALUES list. Returns the positions of those computed columns
/// that say DEFAULT in every row, and so are left to the table.
pub fn fill_values(query: &mut Query, columns: &[&Field]) -> Result<Vec<usize>> {
    let SetExpr::Values(values) = &mut *query.body else { return Ok(Vec::new()) };
    let mut left_out = Vec::new();
    for (position, field) in columns.iter().enumerate() {
        let mut cells: Vec<&mut Expr> = values.rows.iter_mut().filter_map(|row| row.get_mut(position)).collect();
        match cells.iter().filter(|cell| is_default(cell)).count() {
            0 => continue,
            count if is_computed(field) && count == cells.len() => left_out.push(position),
            _ if is_computed(field) => {
                fail!(Request, "the generated column `{}` must be DEFAULT in every row or in none", field.name)
            }
            _ => {}
        }
        let default = default_of(field)?;
        for cell in &mut cells {
            **cell = sql::cast_to(if is_default(cell) { default.clone() } else { cell.clone() }, &field.kind);
        }
    }
    Ok(left_out)
}
