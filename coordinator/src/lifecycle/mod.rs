//! A table's life apart from writing its rows: looking at it, changing its definition, taking it
//! back in time, copying it, and removing what it no longer needs.
//!
//! A statement that makes one commit is a [`crate::job::Job`], with `alter`, `restore`, `clone` or
//! `convert` as its planner. VACUUM and log clean-up take the time as an argument and need no session.

mod alter;
mod clone;
mod convert;
mod drop;
mod files;
mod log_cleanup;
mod manifest;
mod restore;
mod revision;
mod show;
mod statement;
mod vacuum;

pub use log_cleanup::{clean_log, expired_log};
pub(crate) use manifest::{check as check_manifest, refresh as refresh_manifest};
pub use statement::*;
pub(crate) use vacuum::check_fence;
pub use vacuum::{Sweep, Vacuumed, vacuum};

use crate::job::COLUMN_NOTE;
use crate::{Outcome, Session};
use dredge_common::Result;
use dredge_common::storage::Entry;
use dredge_proto::Plan;
use std::collections::BTreeMap;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Removed {
    pub files: u64,
    pub bytes: u64,
}

impl Removed {
    fn of(files: &[Entry]) -> Self {
        Self { files: files.len() as u64, bytes: files.iter().map(|file| file.size).sum() }
    }
}

/// Notes that add columns to a job's row.
fn columns<const N: usize>(values: [(&str, String); N]) -> BTreeMap<String, String> {
    values.into_iter().map(|(name, value)| (format!("{COLUMN_NOTE}{name}"), value)).collect()
}

/// Spark records such counts in the commit under these names, and prints them in snake case.
fn report<const N: usize>(plan: &mut Plan, metrics: [(&str, u64); N]) {
    let snake = |c: char| c.is_uppercase().then_some('_').into_iter().chain(c.to_lowercase());
    for (name, value) in metrics {
        plan.notes.extend(columns([(&name.chars().flat_map(snake).collect::<String>(), value.to_string())]));
        plan.operation.metrics.push((name.into(), value));
    }
}

/// The time, in milliseconds, up to which things have expired.
fn cutoff(now: i64, retention: std::time::Duration) -> i64 {
    now.saturating_sub(retention.as_millis().try_into().unwrap_or(i64::MAX))
}

impl Session {
    pub(crate) fn lifecycle(&mut self, source: &crate::sql::Source, statement: Lifecycle) -> Result<Outcome> {
        match statement {
            Lifecycle::Describe { table, column, is_extended } => {
                show::describe(self, &table, column.as_deref(), is_extended).map(Outcome::from)
            }
            Lifecycle::DescribeQuery(query) => show::describe_query(self, source, &query).map(Outcome::from),
            Lifecycle::DescribeRelation(name) => show::describe_relation(self, &name).map(Outcome::from),
            Lifecycle::ShowTables { database, pattern } => {
                show::tables(self, &database, pattern.as_deref()).map(Outcome::from)
            }
            Lifecycle::ShowColumns(table) => show::columns(&self.locate(&table)?).map(Outcome::from),
            Lifecycle::ShowProperties(table, name) => {
                show::properties(&self.locate(&table)?, name.as_deref()).map(Outcome::from)
            }
            Lifecycle::Drop { table, if_exists } => drop::table(self, &table, if_exists),
            Lifecycle::DropView { name, if_exists } => drop::view(self, &name, if_exists),
            Lifecycle::Generate(table) => manifest::generate(self, &self.locate(&table)?).map(|()| Outcome::Nothing),
            Lifecycle::Vacuum(table, sweep) => vacuum::statement(self, &self.locate(&table)?, sweep),
            Lifecycle::Job(table, job) => self.job(source, &table, &*job),
        }
    }
}
