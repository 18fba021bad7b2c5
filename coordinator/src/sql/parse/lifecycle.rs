//! DESCRIBE, SHOW, TRUNCATE, DROP, RESTORE, CLONE, CONVERT, GENERATE and VACUUM.

use super::Reader;
use crate::lifecycle::{Alter, AsOf, CloneTable, Convert, Lifecycle, Restore, Sweep, Truncate};
use crate::sql::{IfExists, TableName, quote};
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::Token;
use dredge_common::Result;
use std::time::Duration;

impl Reader<'_> {
    /// `None`, with nothing taken, if another kind of statement comes next.
    pub(super) fn lifecycle(&mut self) -> Result<Option<Lifecycle>> {
        let statement = if self.takes("ALTER") {
            self.expect("TABLE")?;
            Lifecycle::Job(self.table()?, Box::new(self.alteration()?))
        } else if self.takes("COMMENT ON TABLE") {
            self.table_comment()?
        } else if self.takes("TRUNCATE") {
            self.takes("TABLE");
            let table = self.table()?;
            if self.sees("PARTITION") {
                return Err(
                    self.error_here("TRUNCATE empties the whole table; use DELETE FROM … WHERE for a partition")
                );
            }
            Lifecycle::Job(table, Box::new(Truncate))
        } else if self.takes("DROP VIEW") {
            Lifecycle::DropView { if_exists: self.takes("IF EXISTS"), name: self.name()?.to_lowercase() }
        } else if self.takes("DROP") {
            self.expect("TABLE")?;
            let statement = Lifecycle::Drop { if_exists: self.takes("IF EXISTS"), table: self.table()? };
            self.takes("PURGE");
            statement
        } else if self.takes("RESTORE") {
            self.takes("TABLE");
            let table = self.table()?;
            self.takes("TO");
            let as_of = self.as_of()?.ok_or_else(|| self.expected("VERSION AS OF or TIMESTAMP AS OF"))?;
            Lifecycle::Job(table, Box::new(Restore(as_of)))
        } else if self.takes("CONVERT") {
            self.convert()?
        } else if self.takes("GENERATE") {
            self.expect("symlink_format_manifest FOR TABLE")?;
            Lifecycle::Generate(self.table()?)
        } else if self.takes("VACUUM") {
            Lifecycle::Vacuum(self.table()?, self.sweep()?)
        } else if self.takes("SHOW") {
            self.show()?
        } else {
            return Ok(None);
        };
        Ok(Some(statement))
    }

    fn table_comment(&mut self) -> Result<Lifecycle> {
        let table = self.table()?;
        self.expect("IS")?;
        let alter = match self.takes("NULL") {
            true => Alter::UnsetProperties { names: vec!["comment".into()], if_exists: true },
            false => Alter::SetProperties(vec![("comment".into(), self.string()?)]),
        };
        Ok(Lifecycle::Job(table, Box::new(alter)))
    }

    fn as_of(&mut self) -> Result<Option<AsOf>> {
        self.takes("FOR");
        if self.takes("VERSION AS OF") || self.takes("SYSTEM_VERSION AS OF") {
            let version = match self.string() {
                Ok(text) => text.parse().map_err(|_| self.error_here(format!("'{text}' is not a version")))?,
                Err(_) => self.read(Parser::parse_literal_uint)?,
            };
            Ok(Some(AsOf::Version(version)))
        } else if self.takes("TIMESTAMP AS OF") || self.takes("SYSTEM_TIME AS OF") {
            Ok(Some(AsOf::Time(self.read(Parser::parse_expr)?.into())))
        } else {
            Ok(None)
        }
    }

    /// What follows the new table's name, if it is a CLONE. That is deep unless it says otherwise.
    pub(super) fn cloning(&mut self, table: &TableName, if_exists: IfExists) -> Result<Option<Lifecycle>> {
        let is_deep = !self.takes("SHALLOW CLONE");
        if is_deep && !self.takes("DEEP CLONE") && !self.takes("CLONE") {
            return Ok(None);
        }
        let (source, as_of, mut table) = (self.table()?, self.as_of()?, table.clone());
        let mut properties = Vec::new();
        loop {
            if self.takes("TBLPROPERTIES") {
                properties.extend(self.list(Self::property)?);
            } else if self.takes("LOCATION") {
                table = TableName::Address(self.string()?);
            } else {
                let clone = CloneTable { if_exists, is_deep, source, as_of, properties };
                return Ok(Some(Lifecycle::Job(table, Box::new(clone))));
            }
        }
    }

    /// The format and the path, if `format.`path`` comes next.
    fn plain_files(&mut self, formats: &[&str]) -> Result<Option<(String, String)>> {
        if self.parser.peek_nth_token_ref(1).token != Token::Period || !formats.iter().any(|format| self.sees(format)) {
            return Ok(None);
        }
        let format = self.name()?;
        self.parser.advance_token();
        Ok(Some((format, self.name()?)))
    }

    fn convert(&mut self) -> Result<Lifecycle> {
        self.expect("TO DELTA")?;
        if self.plain_files(&["csv", "json", "orc", "iceberg"])?.is_some() {
            return Err(self.error_here("only a folder of Parquet files converts in place"));
        }
        let table = match self.plain_files(&["parquet"])? {
            Some((_, address)) => TableName::Address(address),
            None => self.table()?,
        };
        let skips_stats = self.takes("NO STATISTICS");
        let partition_by = if self.takes("PARTITIONED BY") { self.list(Self::column)? } else { Vec::new() };
        let collects_stats = !(skips_stats || self.takes("NO STATISTICS"));
        Ok(Lifecycle::Job(table, Box::new(Convert { partition_by, collects_stats })))
    }

    /// As in Delta Spark, a fraction is rounded to whole hours.
    fn hours(&mut self) -> Result<Duration> {
        let hours = match &self.parser.peek_token_ref().token {
            Token::Number(number, _) => number.parse::<f64>().ok(),
            _ => None,
        };
        let retain = hours.and_then(|hours| Duration::try_from_secs_f64(hours.round() * 3600.0).ok());
        let retain = retain.ok_or_else(|| self.expected("a number of hours that is not negative"))?;
        self.parser.advance_token();
        self.expect("HOURS").map(|()| retain)
    }

    fn sweep(&mut self) -> Result<Sweep> {
        let (mut sweep, mut has_kind) = (Sweep::default(), false);
        loop {
            if !has_kind && (self.sees("LITE") || self.sees("FULL")) {
                (sweep.is_lite, has_kind) = (self.name()?.eq_ignore_ascii_case("LITE"), true);
            } else if sweep.retain.is_none() && self.takes("RETAIN") {
                sweep.retain = Some(self.hours()?);
            } else if self.takes("DRY RUN") {
                sweep.is_dry = true;
            } else if self.sees("USING INVENTORY") {
                return Err(
                    self.error_here("USING INVENTORY is not supported; VACUUM LITE also does without a listing")
                );
            } else {
                return Ok(sweep);
            }
        }
    }

    fn show(&mut self) -> Result<Lifecycle> {
        if self.takes("TABLES") {
            let database = if self.takes("IN") || self.takes("FROM") { self.path()? } else { Vec::new() };
            let is_default = matches!(&database[..], [name] if name.eq_ignore_ascii_case("default"));
            let pattern = (self.takes("LIKE") || !self.at_end()).then(|| self.string()).transpose()?;
            Ok(Lifecycle::ShowTables { database: if is_default { Vec::new() } else { database }, pattern })
        } else if self.takes("TBLPROPERTIES") {
            let table = self.table()?;
            if !self.parser.consume_token(&Token::LParen) {
                return Ok(Lifecycle::ShowProperties(table, None));
            }
            let name = self.property_name()?;
            self.expect_token(Token::RParen).map(|()| Lifecycle::ShowProperties(table, Some(name)))
        } else if self.takes("COLUMNS IN") || self.takes("COLUMNS FROM") {
            self.table().map(Lifecycle::ShowColumns)
        } else {
            Err(self.expected("TABLES, TBLPROPERTIES or COLUMNS IN"))
        }
    }

    /// What follows DESCRIBE, other than HISTORY and DETAIL.
    pub(super) fn description(&mut self) -> Result<Lifecycle> {
        if self.takes("QUERY") || self.sees_query() {
            return self.query().map(Lifecycle::DescribeQuery);
        }
        self.takes("TABLE");
        let is_extended = self.takes("EXTENDED") || self.takes("FORMATTED");
        if let Some((format, address)) = self.plain_files(&["parquet", "csv", "json"])? {
            return Ok(Lifecycle::DescribeRelation(format!("{format}.{}", quote(&address))));
        }
        let table = self.table()?;
        Ok(Lifecycle::Describe { table, column: (!self.at_end()).then(|| self.path()).transpose()?, is_extended })
    }
}
