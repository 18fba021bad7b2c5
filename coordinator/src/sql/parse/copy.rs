//! COPY INTO.

use super::Reader;
use crate::ingest::{Ingest, Landing, Target};
use datafusion::sql::sqlparser::tokenizer::Token;
use dredge_common::Result;

impl Reader<'_> {
    pub(super) fn copy(&mut self) -> Result<Ingest> {
        let target = Target::new(self.table()?);
        self.expect("FROM")?;
        if self.sees_token(&Token::LParen) {
            return Err(self
                .error_here("COPY INTO takes a path, not a query; load the files as they are, and query that table"));
        }
        let path = self.string()?;
        self.expect("FILEFORMAT")?;
        self.expect_token(Token::Eq)?;
        let place = self.parser.peek_token_ref().span.start;
        let mut landing =
            Landing::new(path, &self.copy_value()?).map_err(|error| self.source.error_at(place, error))?;
        loop {
            if self.takes("FILES") {
                self.expect_token(Token::Eq)?;
                landing.files = self.list(Self::string)?;
            } else if self.sees("PATTERN") {
                self.copy_option(&mut landing)?;
            } else if self.takes("FORMAT_OPTIONS") || self.takes("COPY_OPTIONS") {
                self.list(|reader| reader.copy_option(&mut landing))?;
            } else {
                return Ok(Ingest { target, landing, full_refresh: false });
            }
        }
    }

    fn copy_value(&mut self) -> Result<String> {
        if let Token::Number(number, _) = self.parser.peek_token().token {
            self.parser.advance_token();
            return Ok(number);
        }
        self.string().or_else(|error| self.name().map_err(|_| error))
    }

    fn copy_option(&mut self, landing: &mut Landing) -> Result<()> {
        let (place, key) = (self.parser.peek_token_ref().span.start, self.copy_value()?);
        let _ = self.parser.consume_token(&Token::Eq);
        let value = self.copy_value()?;
        match (key.to_lowercase().as_str(), value.to_lowercase().parse()) {
            ("force", Ok(reloads)) => landing.reloads = reloads,
            ("force", Err(_)) => return Err(self.source.error_at(place, "`force` takes true or false")),
            _ => landing.set(&key, &value).map_err(|error| self.source.error_at(place, error))?,
        }
        Ok(())
    }
}
