//! Statements. `sqlparser` supplies the tokens, and parses the queries and expressions within.

mod alter;
mod changes;
mod copy;
mod create;
mod lifecycle;

pub use alter::columns_read;

use super::{Optimize, Predicate, Query, Source, Statement, TableName};
use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{Ident, With};
use datafusion::sql::sqlparser::parser::{Parser, ParserError};
use datafusion::sql::sqlparser::tokenizer::Token;
use dredge_common::{Error, Result};

const STATEMENTS: &str = "SELECT, INSERT, COPY INTO, MERGE, UPDATE, DELETE, CREATE, REPLACE, ALTER, TRUNCATE, DROP, OPTIMIZE, VACUUM, RESTORE, CONVERT, \
    GENERATE, DESCRIBE, SHOW, EXPLAIN, SET or RESET";

pub(super) struct Reader<'a> {
    pub source: &'a Source,
    pub parser: Parser<'static>,
}

pub fn parse(source: &Source) -> Result<Statement> {
    Reader::whole(source, Reader::statement)
}

impl<'a> Reader<'a> {
    /// Reads with `rule`, which must use every token.
    pub fn whole<T>(source: &'a Source, rule: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let mut reader = Self { source, parser: source.parser() };
        let value = rule(&mut reader)?;
        if reader.at_end() { Ok(value) } else { Err(reader.expected("the end of the statement")) }
    }

    /// Runs one of `sqlparser`'s rules.
    pub fn read<T>(&mut self, rule: impl FnOnce(&mut Parser<'static>) -> Result<T, ParserError>) -> Result<T> {
        rule(&mut self.parser).map_err(|error| self.source.syntax_error(error))
    }

    pub fn error_here(&self, message: impl std::fmt::Display) -> Error {
        self.source.error_at(self.parser.peek_token_ref().span.start, message)
    }

    pub fn expected(&self, what: &str) -> Error {
        let found =
            if self.at_end() { "the end" } else { self.source.text(self.parser.index()..self.parser.index() + 1) };
        self.error_here(format!("syntax error: expected {what}, found {found}"))
    }

    fn at_end(&self) -> bool {
        self.sees_token(&Token::EOF)
    }

    pub fn sees_token(&self, token: &Token) -> bool {
        self.parser.peek_token_ref().token == *token
    }

    fn is_word(&self, ahead: usize, word: &str) -> bool {
        matches!(&self.parser.peek_nth_token_ref(ahead).token, Token::Word(next) if next.quote_style.is_none() && next.value.eq_ignore_ascii_case(word))
    }

    /// Whether these words come next.
    pub fn sees(&self, words: &str) -> bool {
        words.split(' ').enumerate().all(|(ahead, word)| self.is_word(ahead, word))
    }

    /// Takes these words, if they come next.
    pub fn takes(&mut self, words: &str) -> bool {
        let found = self.sees(words);
        words.split(' ').filter(|_| found).for_each(|_| self.parser.advance_token());
        found
    }

    pub fn expect(&mut self, words: &str) -> Result<()> {
        if self.takes(words) { Ok(()) } else { Err(self.expected(words)) }
    }

    pub fn expect_token(&mut self, token: Token) -> Result<()> {
        if self.parser.consume_token(&token) { Ok(()) } else { Err(self.expected(&token.to_string())) }
    }

    /// As the user spelled it.
    pub fn name(&mut self) -> Result<String> {
        let next = self.parser.peek_token();
        let Token::Word(word) = next.token else { return Err(self.expected("a name")) };
        self.parser.advance_token();
        Ok(self.source.spelled(&Ident::with_span(next.span, word.value)))
    }

    pub fn separated<T>(&mut self, separator: Token, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.parser.consume_token(&separator) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// `a.b.c`
    pub fn path(&mut self) -> Result<Vec<String>> {
        self.separated(Token::Period, Self::name)
    }

    /// `(a, b, c)`
    pub fn list<T>(&mut self, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.expect_token(Token::LParen)?;
        let items = self.separated(Token::Comma, item)?;
        self.expect_token(Token::RParen).map(|()| items)
    }

    pub fn string(&mut self) -> Result<String> {
        let Token::SingleQuotedString(text) = self.parser.peek_token().token else {
            return Err(self.expected("a string"));
        };
        self.parser.advance_token();
        Ok(text)
    }

    pub fn predicate(&mut self) -> Result<Predicate> {
        let start = self.parser.index();
        let expr = self.read(Parser::parse_expr)?;
        Ok(Predicate { expr, text: self.source.text(start..self.parser.index()).into() })
    }

    fn predicate_after(&mut self, words: &str) -> Result<Option<Predicate>> {
        self.takes(words).then(|| self.predicate()).transpose()
    }

    fn query(&mut self) -> Result<Box<Query>> {
        self.read(Parser::parse_query)
    }

    fn sees_query(&self) -> bool {
        let depth = (0..).take_while(|ahead| self.parser.peek_nth_token_ref(*ahead).token == Token::LParen).count();
        ["SELECT", "WITH", "VALUES"].iter().any(|word| self.is_word(depth, word))
    }

    fn table(&mut self) -> Result<TableName> {
        if let Ok(address) = self.string() {
            return Ok(TableName::Address(address));
        }
        let place = self.parser.peek_token_ref().span.start;
        let parts = self.path()?;
        match (parts[0].to_lowercase().as_str(), &parts[1..]) {
            ("delta", [address]) => Ok(TableName::Address(address.clone())),
            (format @ ("parquet" | "csv" | "json"), [_]) => {
                Err(self.source.error_at(place, format!("{format} files are read only; this needs a Delta table")))
            }
            _ => Ok(TableName::Named(parts)),
        }
    }

    /// Takes a WITH, if a statement that writes comes after it.
    fn shared_tables(&mut self) {
        let mut ahead = Self { source: self.source, parser: self.source.parser() };
        if ahead.takes("WITH")
            && let Ok(cte_tables) = ahead.parser.parse_comma_separated(Parser::parse_cte)
            && ["INSERT", "MERGE", "UPDATE", "DELETE"].iter().any(|word| ahead.sees(word))
        {
            let with = With { with_token: AttachedToken::empty(), recursive: false, cte_tables };
            self.source.shared_tables.get_or_init(|| with);
            *self = ahead;
        }
    }

    fn statement(&mut self) -> Result<Statement> {
        if self.sees("WITH") {
            self.shared_tables();
        }
        if self.sees_query() {
            self.query().map(Statement::Query)
        } else if self.takes("EXPLAIN") {
            self.query().map(Statement::Explain)
        } else if self.takes("INSERT") {
            self.insert().map(Statement::Insert)
        } else if self.takes("COPY INTO") {
            self.copy().map(|copy| Statement::Copy(copy.into()))
        } else if self.takes("MERGE") {
            self.merge().map(|merge| Statement::Merge(merge.into()))
        } else if self.takes("UPDATE") {
            self.update().map(|merge| Statement::Merge(merge.into()))
        } else if self.takes("DELETE FROM") {
            self.delete().map(|merge| Statement::Merge(merge.into()))
        } else if self.sees("CREATE") || self.sees("REPLACE") {
            self.create()
        } else if self.takes("REORG TABLE") {
            self.reorg().map(|purge| Statement::Optimize(purge.into()))
        } else if self.takes("OPTIMIZE") {
            self.optimize().map(|optimize| Statement::Optimize(optimize.into()))
        } else if self.takes("DESCRIBE") || self.takes("DESC") {
            self.describe()
        } else if self.takes("SET TIME ZONE") {
            Ok(Statement::Set(dredge_common::settings::TIME_ZONE.name.into(), Some(self.string()?)))
        } else if self.takes("SET") {
            self.set()
        } else if self.takes("RESET") {
            Ok(Statement::Set(self.path()?.join("."), None))
        } else {
            self.lifecycle()?.map(Statement::Lifecycle).ok_or_else(|| self.expected(STATEMENTS))
        }
    }

    fn set(&mut self) -> Result<Statement> {
        let name = (!self.at_end()).then(|| self.path()).transpose()?.map(|parts| parts.join("."));
        let Some(name) = name.clone().filter(|_| !self.at_end()) else { return Ok(Statement::Show(name)) };
        self.expect_token(Token::Eq)?;
        let start = self.parser.index();
        let quoted = self.string().ok().filter(|_| self.at_end());
        while !self.at_end() {
            self.parser.advance_token();
        }
        Ok(Statement::Set(name, Some(quoted.unwrap_or_else(|| self.source.text(start..self.parser.index()).into()))))
    }

    fn describe(&mut self) -> Result<Statement> {
        if self.takes("DETAIL") {
            return self.table().map(Statement::DescribeDetail);
        } else if !self.takes("HISTORY") {
            return self.description().map(Statement::Lifecycle);
        }
        let table = self.table()?;
        let limit = self.takes("LIMIT").then(|| self.read(Parser::parse_literal_uint)).transpose()?;
        Ok(Statement::DescribeHistory(table, limit))
    }

    fn optimize(&mut self) -> Result<Optimize> {
        let (table, is_full, predicate) = (self.table()?, self.takes("FULL"), self.predicate_after("WHERE")?);
        let zorder_by = match self.takes("ZORDER BY") {
            false => Vec::new(),
            true if self.sees_token(&Token::LParen) => self.list(Self::path)?,
            true => self.separated(Token::Comma, Self::path)?,
        };
        Ok(Optimize { table, predicate, zorder_by, is_full, is_purge: false })
    }
}
