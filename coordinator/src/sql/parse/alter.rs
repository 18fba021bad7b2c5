//! ALTER TABLE.

use super::Reader;
use crate::lifecycle::{Alter, Edit, NewColumn, Position};
use crate::sql::{Expr, Source};
use datafusion::sql::sqlparser::ast::visit_expressions;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use dredge_common::{Result, fail};
use std::ops::ControlFlow;

/// The paths of the columns and fields that a stored expression reads.
pub fn columns_read(text: &str) -> Result<Vec<Vec<String>>> {
    let expr = Reader::whole(&Source::single(text)?, |reader| reader.read(Parser::parse_expr))?;
    let mut paths = Vec::new();
    let _ = visit_expressions(&expr, |expr| {
        match expr {
            Expr::Identifier(name) => paths.push(vec![name.value.clone()]),
            Expr::CompoundIdentifier(names) => paths.push(names.iter().map(|name| name.value.clone()).collect()),
            _ => {}
        }
        ControlFlow::<()>::Continue(())
    });
    Ok(paths)
}

impl Reader<'_> {
    /// What follows the table's name.
    pub(super) fn alteration(&mut self) -> Result<Alter> {
        if self.takes("SET TBLPROPERTIES") {
            self.list(Self::property).map(Alter::SetProperties)
        } else if self.takes("UNSET TBLPROPERTIES") {
            Ok(Alter::UnsetProperties { if_exists: self.takes("IF EXISTS"), names: self.list(Self::property_name)? })
        } else if self.takes("ADD CONSTRAINT") {
            let name = self.name()?;
            self.expect("CHECK")?;
            self.expect_token(Token::LParen)?;
            let check = self.predicate()?.text;
            self.expect_token(Token::RParen).map(|()| Alter::AddConstraint(name, check))
        } else if self.takes("DROP CONSTRAINT") {
            Ok(Alter::DropConstraint { if_exists: self.takes("IF EXISTS"), name: self.name()? })
        } else if self.takes("ADD COLUMNS") || self.takes("ADD COLUMN") {
            self.loose_list(Self::new_column).map(Alter::AddColumns)
        } else if self.takes("DROP COLUMNS") || self.takes("DROP COLUMN") {
            Ok(Alter::DropColumns { if_exists: self.takes("IF EXISTS"), paths: self.loose_list(Self::path)? })
        } else if self.takes("RENAME COLUMN") {
            let path = self.path()?;
            self.expect("TO")?;
            Ok(Alter::RenameColumn(path, self.name()?))
        } else if self.takes("ALTER") || self.takes("CHANGE") {
            self.takes("COLUMN");
            self.separated(Token::Comma, Self::column_change).map(Alter::ChangeColumns)
        } else if self.takes("CLUSTER BY") {
            if self.takes("NONE") { Ok(Vec::new()) } else { self.list(Self::path) }.map(Alter::ClusterBy)
        } else if self.sees("DROP FEATURE") {
            fail!(Unsupported, "dredge cannot DROP FEATURE; use Delta Spark, or copy the rows to a new table")
        } else if self.sees("RENAME TO") || self.sees("SET LOCATION") {
            Err(self.error_here("a table's name is its folder's; DEEP CLONE it to the new place, then DROP TABLE"))
        } else if self.sees("REPLACE COLUMNS") {
            Err(self.error_here("REPLACE COLUMNS is not supported; add, drop, rename and alter the columns one by one"))
        } else {
            Err(self.expected(
                "ADD, DROP, ALTER or RENAME COLUMN, ADD or DROP CONSTRAINT, SET or UNSET TBLPROPERTIES, or CLUSTER BY",
            ))
        }
    }

    pub(super) fn property_name(&mut self) -> Result<String> {
        self.string().or_else(|_| self.path().map(|parts| parts.join(".")))
    }

    /// `(a, b)` or `a, b`
    fn loose_list<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        if self.sees_token(&Token::LParen) { self.list(item) } else { self.separated(Token::Comma, item) }
    }

    fn position(&mut self) -> Result<Option<Position>> {
        match self.takes("FIRST") {
            true => Ok(Some(Position::First)),
            false => self.takes("AFTER").then(|| self.name().map(Position::After)).transpose(),
        }
    }

    fn new_column(&mut self) -> Result<NewColumn> {
        let mut parent = Vec::new();
        while self.parser.peek_nth_token_ref(1).token == Token::Period {
            parent.push(self.name()?);
            self.parser.advance_token();
        }
        Ok(NewColumn { parent, field: self.column()?, position: self.position()? })
    }

    fn column_change(&mut self) -> Result<(Vec<String>, Vec<Edit>)> {
        let path = self.path()?;
        let edit = if self.takes("SET NOT NULL") {
            Edit::Nullable(false)
        } else if self.takes("DROP NOT NULL") {
            Edit::Nullable(true)
        } else if self.takes("SET DEFAULT") {
            Edit::Default(Some(self.predicate()?.text))
        } else if self.takes("DROP DEFAULT") {
            Edit::Default(None)
        } else if self.takes("SYNC IDENTITY") {
            Edit::SyncIdentity
        } else if self.takes("COMMENT") {
            Edit::Comment(self.string()?)
        } else if let Some(position) = self.position()? {
            Edit::Position(position)
        } else if self.sees("TYPE") || path.last().is_some_and(|name| self.sees_name(name)) {
            // Hive's form repeats the name where Spark's has the word TYPE, so both read as a column.
            let field = self.column()?;
            let comment = field.note("comment").map(|text| Edit::Comment(text.into()));
            let default = field.note(crate::write::DEFAULT).map(|text| Edit::Default(Some(text.into())));
            let not_null = (!field.nullable).then_some(Edit::Nullable(false));
            let edits = [Some(Edit::Type(field)), comment, default, not_null, self.position()?.map(Edit::Position)];
            return Ok((path, edits.into_iter().flatten().collect()));
        } else {
            return Err(
                self.expected("TYPE, COMMENT, FIRST, AFTER, DROP NOT NULL, SET or DROP DEFAULT, or SYNC IDENTITY")
            );
        };
        Ok((path, vec![edit]))
    }

    fn sees_name(&self, name: &str) -> bool {
        matches!(&self.parser.peek_token_ref().token, Token::Word(word) if word.value == name.to_lowercase())
    }
}
