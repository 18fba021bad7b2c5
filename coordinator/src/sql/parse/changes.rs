//! INSERT, MERGE, UPDATE, DELETE and REORG.

use super::Reader;
use crate::sql::{Action, Clause, Insert, InsertColumns, InsertMode, Merge, Optimize, TableName, When};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use dredge_common::Result;

impl Reader<'_> {
    pub(super) fn insert(&mut self) -> Result<Insert> {
        let mut evolves = self.takes("WITH SCHEMA EVOLUTION");
        let is_overwrite = self.takes("OVERWRITE");
        if !is_overwrite {
            self.expect("INTO")?;
        }
        self.takes("TABLE");
        let table = self.table()?;
        let mut replaces_schema = false;
        if self.sees("WITH") && self.parser.peek_nth_token_ref(1).token == Token::LParen {
            let wrong = self
                .error_here("the options are mergeSchema and, with OVERWRITE, overwriteSchema; each is true or false");
            self.expect("WITH")?;
            for (name, value) in self.list(Self::property)? {
                match (name.to_lowercase().as_str(), value.to_lowercase().parse::<bool>()) {
                    ("mergeschema", Ok(is_on)) => evolves |= is_on,
                    ("overwriteschema", Ok(is_on)) if is_overwrite => replaces_schema = is_on,
                    _ => return Err(wrong),
                }
            }
        }
        let value = |reader: &mut Self| {
            let name = reader.name()?;
            Ok((name, reader.parser.consume_token(&Token::Eq).then(|| reader.read(Parser::parse_expr)).transpose()?))
        };
        let partition = if self.takes("PARTITION") { self.list(value)? } else { Vec::new() };
        let columns = if self.takes("BY NAME") {
            InsertColumns::ByName
        } else if self.sees_token(&Token::LParen) && !self.sees_query() {
            InsertColumns::Listed(self.list(Self::name)?)
        } else {
            InsertColumns::All
        };
        let mode = match is_overwrite {
            true if replaces_schema => InsertMode::OverwriteSchema,
            true => InsertMode::Overwrite,
            false => self
                .predicate_after("REPLACE WHERE")?
                .map_or(InsertMode::Append, |predicate| InsertMode::ReplaceWhere(predicate.into())),
        };
        Ok(Insert { table, mode, partition, columns, query: self.query()?, evolves })
    }

    pub(super) fn reorg(&mut self) -> Result<Optimize> {
        let (table, predicate) = (self.table()?, self.predicate_after("WHERE")?);
        self.expect("APPLY")?;
        self.expect_token(Token::LParen)?;
        self.expect("PURGE")?;
        self.expect_token(Token::RParen)?;
        Ok(Optimize { table, predicate, zorder_by: Vec::new(), is_full: false, is_purge: true })
    }

    /// A table and its alias, before the word `next`.
    fn aliased(&mut self, next: &str) -> Result<(TableName, String)> {
        let table = self.table()?;
        let has_alias = self.takes("AS") || !(self.sees(next) || self.at_end());
        let alias = if has_alias { self.name()?.to_lowercase() } else { table.default_alias() };
        Ok((table, alias))
    }

    fn assignments(&mut self) -> Result<Action> {
        self.expect("SET")?;
        let assignment = |reader: &mut Self| {
            let column = reader.path()?;
            reader.expect_token(Token::Eq)?;
            Ok((column, reader.read(Parser::parse_expr)?))
        };
        self.separated(Token::Comma, assignment).map(Action::Set)
    }

    fn sourceless(&mut self, (table, alias): (TableName, String), action: Action) -> Result<Merge> {
        let clause = Clause { when: When::NotMatchedBySource, condition: self.predicate_after("WHERE")?, action };
        Ok(Merge { table, alias, source: None, clauses: vec![clause], evolves: false })
    }

    pub(super) fn update(&mut self) -> Result<Merge> {
        let (table, action) = (self.aliased("SET")?, self.assignments()?);
        self.sourceless(table, action)
    }

    pub(super) fn delete(&mut self) -> Result<Merge> {
        let table = self.aliased("WHERE")?;
        self.sourceless(table, Action::Delete)
    }

    pub(super) fn merge(&mut self) -> Result<Merge> {
        let evolves = self.takes("WITH SCHEMA EVOLUTION");
        self.expect("INTO")?;
        let (table, alias) = self.aliased("USING")?;
        self.expect("USING")?;
        let relation = self.read(Parser::parse_table_factor)?;
        self.expect("ON")?;
        let source = Some((relation, self.predicate()?));
        let mut clauses: Vec<Clause> = Vec::new();
        while clauses.is_empty() || !self.at_end() {
            let unreachable =
                self.error_here("this clause can never apply: an earlier one of its kind has no condition");
            let clause = self.clause()?;
            if clauses.iter().any(|earlier| earlier.when == clause.when && earlier.condition.is_none()) {
                return Err(unreachable);
            }
            clauses.push(clause);
        }
        Ok(Merge { table, alias, source, clauses, evolves })
    }

    fn clause(&mut self) -> Result<Clause> {
        self.expect("WHEN")?;
        let when = if self.takes("MATCHED") {
            When::Matched
        } else if self.takes("NOT MATCHED BY SOURCE") {
            When::NotMatchedBySource
        } else if self.takes("NOT MATCHED BY TARGET") || self.takes("NOT MATCHED") {
            When::NotMatched
        } else {
            return Err(self.expected("MATCHED or NOT MATCHED"));
        };
        let condition = self.predicate_after("AND")?;
        self.expect("THEN")?;
        let action = if when == When::NotMatched {
            self.expect("INSERT")?;
            self.inserted_values()?
        } else if self.takes("DELETE") {
            Action::Delete
        } else if !self.takes("UPDATE") {
            return Err(self.expected("UPDATE or DELETE"));
        } else if when == When::Matched && self.parser.peek_nth_token_ref(1).token == Token::Mul {
            self.expect("SET")?;
            self.expect_token(Token::Mul).map(|()| Action::SetAll)?
        } else {
            self.assignments()?
        };
        Ok(Clause { when, condition, action })
    }

    fn inserted_values(&mut self) -> Result<Action> {
        if self.parser.consume_token(&Token::Mul) {
            return Ok(Action::SetAll);
        }
        let columns = self.sees_token(&Token::LParen).then(|| self.list(Self::path)).transpose()?;
        let place = self.parser.peek_token_ref().span.start;
        self.expect("VALUES")?;
        let values = self.list(|reader| reader.read(Parser::parse_expr))?;
        match columns {
            None => Ok(Action::SetInOrder(values)),
            Some(columns) if columns.len() == values.len() => {
                Ok(Action::Set(columns.into_iter().zip(values).collect()))
            }
            Some(columns) => Err(self
                .source
                .error_at(place, format!("INSERT names {} columns, but gives {} values", columns.len(), values.len()))),
        }
    }
}
