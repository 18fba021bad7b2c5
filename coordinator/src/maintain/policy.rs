//! What a table's `dredge.maintain.*` properties ask of `dredge maintain`.

use super::Chore;
use crate::log::Definition;
use crate::sql::parse_column_list;
use dredge_common::settings::suggestion;
use dredge_common::units::parse_interval;
use dredge_common::{Error, Kind, Result, fail};
use dredge_proto::ColumnPath;
use std::time::Duration;

const PREFIX: &str = "dredge.maintain.";
const NAMES: [&str; 6] = ["enabled", "skip", "zorderBy", "minSmallFiles", "purgeAtPercent", "vacuumEvery"];

pub struct Policy {
    pub skipped: Vec<Chore>,
    pub zorder_by: Vec<ColumnPath>,
    /// In one partition.
    pub min_small_files: usize,
    /// Of one file's rows.
    pub purge_at_percent: f64,
    pub vacuum_every: Duration,
}

fn number<T: std::str::FromStr>(value: &str) -> Result<T> {
    value.trim().parse().map_err(|_| Error::new(Kind::Request, format!("'{value}' is not a number that fits here")))
}

fn chore(name: &str) -> Result<Chore> {
    let found = Chore::ALL.into_iter().find(|chore| chore.name().eq_ignore_ascii_case(name.trim()));
    found.ok_or_else(|| {
        Error::new(Kind::Request, format!("'{name}' is not one of {}", Chore::ALL.map(Chore::name).join(", ")))
    })
}

pub fn columns(table: &Definition, names: &str) -> Result<Vec<ColumnPath>> {
    parse_column_list(names)?.iter().map(|names| Ok(table.shape.resolve(names)?.0)).collect()
}

impl Policy {
    /// A property that cannot be read is an error, since it may have been meant to keep the table as it is.
    pub fn of(table: &Definition) -> Result<Self> {
        let mut policy = Self {
            skipped: Vec::new(),
            zorder_by: Vec::new(),
            min_small_files: 2,
            purge_at_percent: 5.0,
            vacuum_every: Duration::from_secs(7 * 86_400),
        };
        for (key, value) in &table.metadata.configuration {
            if let Some(name) = key.to_lowercase().strip_prefix(PREFIX) {
                policy.set(table, name, value.as_deref().unwrap_or_default()).map_err(|error| error.within(key))?;
            }
        }
        Ok(policy)
    }

    fn set(&mut self, table: &Definition, name: &str, value: &str) -> Result<()> {
        match name {
            "enabled" if value.eq_ignore_ascii_case("true") => {}
            "enabled" if value.eq_ignore_ascii_case("false") => self.skipped.extend(Chore::ALL),
            "enabled" => fail!(Request, "'{value}' is neither true nor false"),
            "skip" => self.skipped.extend(value.split_terminator(',').map(chore).collect::<Result<Vec<_>>>()?),
            "zorderby" => self.zorder_by = columns(table, value)?,
            "minsmallfiles" => self.min_small_files = number(value)?,
            "purgeatpercent" => self.purge_at_percent = number(value)?,
            "vacuumevery" => self.vacuum_every = parse_interval(value)?,
            _ => fail!(Request, "there is no such property.{}", suggestion(name, NAMES)),
        }
        Ok(())
    }
}
