//! CREATE TABLE, REPLACE TABLE and CREATE TEMPORARY VIEW.

use super::Reader;
use crate::sql::{Create, IfExists, Statement, TableName, rewrite};
use crate::write::{GENERATED, identity};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use dredge_common::Result;
use dredge_common::schema::Field;

impl Reader<'_> {
    pub(super) fn create(&mut self) -> Result<Statement> {
        let mut if_exists = match self.takes("CREATE") {
            true if self.takes("OR REPLACE") => IfExists::Replace,
            true => IfExists::Fail,
            false => self.expect("REPLACE").map(|()| IfExists::MustReplace)?,
        };
        if self.takes("TEMPORARY VIEW") || self.takes("TEMP VIEW") {
            let name = self.name()?.to_lowercase();
            let column = |reader: &mut Self| {
                let name = reader.read(Parser::parse_identifier)?;
                reader.comment().map(|_| name)
            };
            let columns = self.sees_token(&Token::LParen).then(|| self.list(column)).transpose()?;
            self.comment()?;
            self.expect("AS")?;
            let query = match columns {
                Some(columns) => rewrite::renamed(*self.query()?, &name, columns)?.into(),
                None => self.query()?,
            };
            return Ok(Statement::CreateView { name, query, replace: if_exists != IfExists::Fail });
        }
        self.takes("EXTERNAL");
        if !self.takes("TABLE") {
            return Err(self.expected("TABLE or TEMPORARY VIEW"));
        }
        if if_exists == IfExists::Fail && self.takes("IF NOT EXISTS") {
            if_exists = IfExists::Keep;
        }
        let table = self.table()?;
        if let Some(clone) = self.cloning(&table, if_exists)? {
            return Ok(Statement::Lifecycle(clone));
        }
        let columns =
            if self.sees_token(&Token::LParen) && !self.sees_query() { self.list(Self::column)? } else { Vec::new() };
        let mut create = Create {
            table,
            if_exists,
            columns,
            partition_by: Vec::new(),
            cluster_by: Vec::new(),
            comment: None,
            properties: Vec::new(),
            query: None,
        };
        while self.table_option(&mut create)? {}
        if self.takes("AS") || self.sees_query() {
            if !create.columns.is_empty() {
                return Err(self.error_here(
                    "a table made by AS SELECT takes its columns from the query; drop the list of columns",
                ));
            }
            create.query = Some(self.query()?);
        } else if create.columns.is_empty() {
            return Err(self.expected("a list of columns, or AS SELECT"));
        }
        Ok(Statement::Create(create))
    }

    fn comment(&mut self) -> Result<Option<String>> {
        self.takes("COMMENT").then(|| self.string()).transpose()
    }

    /// False if none comes next.
    fn table_option(&mut self, create: &mut Create) -> Result<bool> {
        if self.takes("USING") {
            self.expect("DELTA")?;
        } else if self.takes("PARTITIONED BY") {
            create.partition_by = self.list(|reader| {
                let is_typed = matches!(reader.parser.peek_nth_token_ref(1).token, Token::Word(_));
                if !is_typed {
                    return reader.name();
                }
                create.columns.push(reader.column()?);
                Ok(create.columns[create.columns.len() - 1].name.clone())
            })?;
        } else if self.takes("CLUSTER BY") {
            create.cluster_by = self.list(Self::path)?;
        } else if let Some(comment) = self.comment()? {
            create.comment = Some(comment);
        } else if self.takes("TBLPROPERTIES") {
            create.properties.extend(self.list(Self::property)?);
        } else if self.takes("LOCATION") {
            create.table = TableName::Address(self.string()?);
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// What follows the word GENERATED in a column's definition.
    pub(in crate::sql) fn generated(&mut self, field: &mut Field) -> Result<()> {
        let takes_values = self.takes("BY DEFAULT");
        self.expect(if takes_values { "AS" } else { "ALWAYS AS" })?;
        if !takes_values && self.parser.consume_token(&Token::LParen) {
            field.metadata.insert(GENERATED.into(), self.predicate()?.text.into());
            return self.expect_token(Token::RParen);
        }
        self.expect("IDENTITY")?;
        let (mut start, mut step) = (1, 1);
        if self.parser.consume_token(&Token::LParen) {
            while !self.parser.consume_token(&Token::RParen) {
                if self.takes("START WITH") {
                    start = self.whole_number()?;
                } else if self.takes("INCREMENT BY") {
                    let zero = self.error_here("an identity column cannot be incremented by 0");
                    step = Some(self.whole_number()?).filter(|step| *step != 0).ok_or(zero)?;
                } else {
                    return Err(self.expected("START WITH, INCREMENT BY or )"));
                }
            }
        }
        let notes = [
            (identity::START, start.into()),
            (identity::STEP, step.into()),
            (identity::TAKES_VALUES, takes_values.into()),
        ];
        field.metadata.extend(notes.map(|(key, value)| (key.to_string(), value)));
        Ok(())
    }

    fn whole_number(&mut self) -> Result<i64> {
        let sign = if self.parser.consume_token(&Token::Minus) { "-" } else { "" };
        let wrong = self.expected("a BIGINT");
        let Token::Number(digits, _) = self.parser.next_token().token else { return Err(wrong) };
        format!("{sign}{digits}").parse().map_err(|_| wrong)
    }

    pub(super) fn property(&mut self) -> Result<(String, String)> {
        let name = self.property_name()?;
        let _ = self.parser.consume_token(&Token::Eq);
        let sign = if self.parser.consume_token(&Token::Minus) { "-" } else { "" };
        match self.parser.peek_token().token {
            Token::Number(number, _) => {
                self.parser.advance_token();
                Ok((name, format!("{sign}{number}")))
            }
            _ if self.takes("TRUE") => Ok((name, "true".into())),
            _ if self.takes("FALSE") => Ok((name, "false".into())),
            _ => Ok((name, self.string()?)),
        }
    }
}
