//! Column definitions and types, in Spark's syntax.

use super::Source;
use super::parse::Reader;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use dredge_common::Result;
use dredge_common::schema::{Field, Schema, Type};

/// `a INT, b STRUCT<c: STRING>`
pub fn parse_schema(text: &str) -> Result<Schema> {
    Reader::whole(&Source::single(text)?, |reader| reader.separated(Token::Comma, Reader::column)).map(Schema)
}

/// ``a, b.c, `d.e` ``
pub fn parse_column_list(text: &str) -> Result<Vec<Vec<String>>> {
    if text.trim().is_empty() {
        return Ok(Vec::new());
    }
    Reader::whole(&Source::single(text)?, |reader| reader.separated(Token::Comma, Reader::path))
}

pub fn parse_type(text: &str) -> Result<Type> {
    Reader::whole(&Source::single(text)?, |reader| reader.data_type(&mut false))
}

impl Reader<'_> {
    pub fn column(&mut self) -> Result<Field> {
        self.field(&mut false)
    }

    /// `closed` is set when a `>>` has also closed the enclosing type.
    fn field(&mut self, closed: &mut bool) -> Result<Field> {
        let name = self.name()?;
        let _ = self.parser.consume_token(&Token::Colon);
        let start = self.parser.index();
        let is_bounded = self.sees("CHAR") || self.sees("VARCHAR");
        let mut field = Field::new(name, self.data_type(closed)?);
        if is_bounded {
            let declared = self.source.text(start..self.parser.index()).to_lowercase().replace(char::is_whitespace, "");
            field.metadata.insert(crate::write::BOUNDED_TEXT.into(), declared.into());
        }
        if *closed {
            return Ok(field);
        }
        loop {
            if self.takes("NOT NULL") {
                field.nullable = false;
            } else if self.takes("COMMENT") {
                field.metadata.insert("comment".into(), self.string()?.into());
            } else if self.takes("DEFAULT") {
                let start = self.parser.index();
                // Stops before a NOT NULL, which the parser would take for an operator.
                self.read(|parser| parser.parse_subexpr(25))?;
                field
                    .metadata
                    .insert(crate::write::DEFAULT.into(), self.source.text(start..self.parser.index()).into());
            } else if self.takes("GENERATED") {
                self.generated(&mut field)?;
            } else {
                return Ok(field);
            }
        }
    }

    fn data_type(&mut self, closed: &mut bool) -> Result<Type> {
        let unknown = self.expected("a type");
        let name = self.name().map_err(|_| unknown.clone())?.to_lowercase();
        let mut numbers = || {
            if self.sees_token(&Token::LParen) {
                self.list(|reader| reader.read(Parser::parse_literal_uint))
            } else {
                Ok(Vec::new())
            }
        };
        match name.as_str() {
            "decimal" | "dec" | "numeric" => match numbers()?[..] {
                [] => Type::decimal(10, 0),
                [precision] => Type::decimal(precision, 0),
                [precision, scale] => Type::decimal(precision, scale),
                _ => Err(unknown),
            },
            "char" | "varchar" => numbers().map(|_| Type::String),
            "real" => Ok(Type::Float),
            "timestamp_ltz" => Ok(Type::Timestamp),
            "array" | "map" | "struct" => {
                self.expect_token(Token::Lt)?;
                let mut inner_closed = false;
                let kind = self.type_parts(&name, &mut inner_closed)?;
                if !inner_closed && !self.parser.consume_token(&Token::Gt) {
                    *closed = true;
                    self.expect_token(Token::ShiftRight).map_err(|_| self.expected(">"))?;
                }
                Ok(kind)
            }
            _ => Type::primitive(&name).ok_or(unknown),
        }
    }

    fn type_parts(&mut self, name: &str, closed: &mut bool) -> Result<Type> {
        if name == "struct" {
            let mut fields = vec![self.field(closed)?];
            while !*closed && self.parser.consume_token(&Token::Comma) {
                fields.push(self.field(closed)?);
            }
            return Ok(Type::Struct(fields));
        }
        let first = Box::new(self.data_type(closed)?);
        if name == "array" {
            return Ok(Type::Array { element: first, nullable: true });
        }
        self.expect_token(Token::Comma)?;
        Ok(Type::Map { key: first, value: Box::new(self.data_type(closed)?), nullable: true })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_types_close_in_any_grouping() {
        let text = "(a ARRAY<ARRAY<ARRAY<INT>>>, b MAP<STRING, STRUCT<X: ARRAY<BIGINT>>>, c STRUCT<d: ARRAY<DATE>>, e DECIMAL(9,2))";
        assert_eq!(parse_schema(&text[1..text.len() - 1]).unwrap().to_string(), text);
    }
}
