//! The SQL that refreshes a table: its query, cut down to some rows, with its expectations applied.

use crate::ingest::{OnFail, inherited_properties, quarantine_properties};
use crate::log::Definition;
use crate::pipeline::file::{Check, Table, values};
use crate::sql::{Source, quote};
use dredge_common::Result;
use dredge_common::schema::{Field, Schema, Type};
use dredge_common::storage::Location;
use std::collections::BTreeMap;

/// In a quarantine table: the names of the expectations that a row failed.
pub const FAILED_COLUMN: &str = "_failed_checks";
/// Opens the error for a row that fails an expectation.
pub const FAILURE: &str = "a row fails the expectation";

/// Which of the query's rows a table holds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Part {
    Accepted,
    Quarantined,
}

impl Part {
    /// Those that the pipeline declares.
    pub fn properties(self, table: &Table) -> Vec<(String, String)> {
        match self {
            Self::Accepted => table.properties.clone(),
            Self::Quarantined => quarantine_properties(&table.properties),
        }
    }

    /// The table's, given the query's.
    pub fn columns(self, query: &Schema) -> Schema {
        let failed = Field::new(FAILED_COLUMN, Type::Array { element: Type::String.into(), nullable: true });
        Schema(query.0.iter().cloned().chain((self == Self::Quarantined).then_some(failed)).collect())
    }
}

/// A text, as SQL that means exactly it.
pub fn literal(text: &str) -> String {
    let escaped = |c: char| match c {
        '\'' | '\\' => format!("\\{c}"),
        _ if c.is_ascii_control() => format!("\\u{:04x}", c as u32),
        _ => c.into(),
    };
    format!("'{}'", text.chars().map(escaped).collect::<String>())
}

pub fn address(root: &Location) -> String {
    format!("delta.{}", quote(&root.to_string()))
}

/// `a, b.c`, where a dot leads to a field.
pub fn paths(names: &[String]) -> String {
    let path = |name: &String| name.split('.').map(quote).collect::<Vec<_>>().join(".");
    names.iter().map(path).collect::<Vec<_>>().join(", ")
}

pub fn assignments<'a>(properties: impl IntoIterator<Item = (&'a String, &'a String)>) -> String {
    let assignment = |(name, value): (&String, &String)| format!("{} = {}", literal(name), literal(value));
    properties.into_iter().map(assignment).collect::<Vec<_>>().join(", ")
}

/// The user's text may end in a comment.
fn bracketed(text: &str) -> String {
    format!("(\n{text}\n)")
}

fn passes(check: &Check) -> String {
    format!("({} IS TRUE)", bracketed(&check.condition.value))
}

/// The rows for which `keep` holds. An ordinary condition could be evaluated before the query's own, on
/// rows that it was never meant to see; one that goes through `dredge_check` is not moved.
fn sifted(columns: &str, rows: &str, keep: &str) -> String {
    format!(
        "SELECT {columns} FROM (SELECT *, dredge_check({keep}, true, '') AS __dredge_keep FROM {} AS __dredge_rows) \
         AS __dredge_sifted WHERE __dredge_keep",
        bracketed(rows)
    )
}

pub struct Statements<'a> {
    pub table: &'a Table,
    pub part: Part,
    pub root: &'a Location,
    /// Of the query.
    pub columns: &'a Schema,
}

impl Statements<'_> {
    fn listed(&self) -> String {
        self.columns.0.iter().map(|field| quote(&field.name)).collect::<Vec<_>>().join(", ")
    }

    /// The rows of `query` that pass `condition`, which prunes the inputs unless it must be `held_back`.
    pub fn restricted(&self, query: &str, condition: &str, is_held_back: bool) -> String {
        match is_held_back {
            true => sifted(&self.listed(), query, &format!("{} IS TRUE", bracketed(condition))),
            false => format!(
                "SELECT {} FROM {} AS __dredge_query WHERE {}",
                self.listed(),
                bracketed(query),
                bracketed(condition)
            ),
        }
    }

    /// The expectations that do not stop the job.
    pub fn counted(&self) -> impl Iterator<Item = &Check> {
        self.table.expect.iter().filter(|check| !matches!(check.on_fail, OnFail::Fail))
    }

    /// One row: how many of `rows` fail each of [`Self::counted`].
    pub fn failures(&self, rows: &str) -> String {
        let count = |(number, check)| format!("count(CASE WHEN NOT {} THEN 1 END) AS failed_{number}", passes(check));
        let counts: Vec<String> = self.counted().enumerate().map(count).collect();
        format!("SELECT {} FROM {} AS __dredge_rows", counts.join(", "), bracketed(rows))
    }

    /// The table's part of `rows`.
    pub fn part_of(&self, rows: &str) -> Result<String> {
        let checks = &self.table.expect;
        let all = |is_wanted: fn(&OnFail) -> bool| {
            let terms = checks.iter().filter(|check| is_wanted(&check.on_fail)).map(passes);
            std::iter::once("true".into()).chain(terms).collect::<Vec<_>>().join(" AND ")
        };
        if self.part == Part::Quarantined {
            let name = |check: &Check| format!("CASE WHEN NOT {} THEN {} END", passes(check), literal(&check.name));
            let names = checks.iter().map(name).collect::<Vec<_>>().join(", ");
            let columns = format!("{}, array_compact(array({names})) AS {FAILED_COLUMN}", self.listed());
            return Ok(sifted(
                &columns,
                rows,
                &format!("NOT ({})", all(|action| matches!(action, OnFail::Quarantine))),
            ));
        } else if checks.iter().all(|check| matches!(check.on_fail, OnFail::Warn)) {
            return Ok(rows.into());
        }
        let mut keep = all(|action| matches!(action, OnFail::Drop | OnFail::Quarantine));
        for check in checks.iter().filter(|check| matches!(check.on_fail, OnFail::Fail)) {
            let words: Vec<String> = Source::single(&check.condition.value)?.words().collect();
            let shown = self.columns.0.iter().filter(|field| words.contains(&field.name.to_lowercase()));
            let shown: String =
                shown.map(|field| format!(", {}, {}", literal(&field.name), quote(&field.name))).collect();
            let message = literal(&format!("{FAILURE} `{}` ({})", check.name, check.condition.value.trim()));
            keep = format!("dredge_check({keep}, {}, {message}{shown})", passes(check));
        }
        Ok(sifted(&self.listed(), rows, &keep))
    }

    pub fn append(&self, rows: &str) -> String {
        format!("INSERT INTO {}\n{rows}", address(self.root))
    }

    pub fn replace(&self, condition: &str, rows: &str) -> String {
        format!("INSERT INTO {} REPLACE WHERE {}\n{rows}", address(self.root), bracketed(condition))
    }

    pub fn overwrite(&self, rows: &str) -> String {
        format!("INSERT OVERWRITE TABLE {}\n{rows}", address(self.root))
    }

    /// Makes the table, or gives an `old` one other columns or partitions.
    pub fn create(&self, old: Option<&Definition>, rows: &str) -> String {
        let properties: BTreeMap<String, String> =
            inherited_properties(old).into_iter().chain(self.part.properties(self.table)).collect();
        let mut sql = format!("CREATE {}TABLE {}", if old.is_some() { "OR REPLACE " } else { "" }, address(self.root));
        let mut clause = |opening: &str, list: String| {
            if !list.is_empty() {
                sql += &format!(" {opening} ({list})");
            }
        };
        clause("TBLPROPERTIES", assignments(&properties));
        if self.part == Part::Accepted {
            let partitions: Vec<String> = self.table.partition_by.iter().map(|name| quote(&name.value)).collect();
            clause("PARTITIONED BY", partitions.join(", "));
            clause("CLUSTER BY", paths(&values(&self.table.cluster_by)));
            sql.extend(self.table.comment.iter().map(|comment| format!(" COMMENT {}", literal(comment))));
        }
        format!("{sql} AS\n{rows}")
    }
}
