//! The statements that dredge runs, as parsed.

use super::{Expr, Query, TableFactor};
use dredge_common::schema::Field;

pub enum Statement {
    Query(Box<Query>),
    Explain(Box<Query>),
    /// `None` resets the setting.
    Set(String, Option<String>),
    /// One setting, or all.
    Show(Option<String>),
    DescribeHistory(TableName, Option<u64>),
    DescribeDetail(TableName),
    Lifecycle(crate::lifecycle::Lifecycle),
    CreateView {
        name: String,
        query: Box<Query>,
        replace: bool,
    },
    Create(Create),
    Insert(Insert),
    Copy(Box<crate::ingest::Ingest>),
    /// Also UPDATE and DELETE.
    Merge(Box<Merge>),
    Optimize(Box<Optimize>),
}

impl Statement {
    pub fn is_job(&self) -> bool {
        matches!(self, Self::Lifecycle(statement) if statement.writes())
            || matches!(self, Self::Create(_) | Self::Insert(_) | Self::Copy(_) | Self::Merge(_) | Self::Optimize(_))
    }
}

/// As the user spelled it.
#[derive(Debug, Clone)]
pub enum TableName {
    Named(Vec<String>),
    Address(String),
}

/// A condition, with the text that the commit records for it.
#[derive(Debug, Clone)]
pub struct Predicate {
    pub expr: Expr,
    pub text: String,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum IfExists {
    Fail,
    Keep,
    Replace,
    /// `REPLACE TABLE`, which also fails if there is none.
    MustReplace,
}

pub struct Create {
    pub table: TableName,
    pub if_exists: IfExists,
    pub columns: Vec<Field>,
    pub partition_by: Vec<String>,
    pub cluster_by: Vec<Vec<String>>,
    pub comment: Option<String>,
    pub properties: Vec<(String, String)>,
    pub query: Option<Box<Query>>,
}

pub enum InsertMode {
    Append,
    Overwrite,
    /// The table takes the query's columns too.
    OverwriteSchema,
    ReplaceWhere(Box<Predicate>),
}

pub enum InsertColumns {
    /// All but those given a value in `PARTITION (…)`, in the table's order.
    All,
    Listed(Vec<String>),
    ByName,
}

pub struct Insert {
    pub table: TableName,
    pub mode: InsertMode,
    /// `PARTITION (a = 1, b)`.
    pub partition: Vec<(String, Option<Expr>)>,
    pub columns: InsertColumns,
    pub query: Box<Query>,
    /// `WITH SCHEMA EVOLUTION`.
    pub evolves: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum When {
    Matched,
    NotMatched,
    NotMatchedBySource,
}

#[derive(Debug, Clone)]
pub enum Action {
    Delete,
    /// `UPDATE SET *` or `INSERT *`.
    SetAll,
    /// Values for columns or their fields.
    Set(Vec<(Vec<String>, Expr)>),
    /// `INSERT VALUES (…)` with no list of columns.
    SetInOrder(Vec<Expr>),
}

#[derive(Debug, Clone)]
pub struct Clause {
    pub when: When,
    pub condition: Option<Predicate>,
    pub action: Action,
}

/// UPDATE and DELETE are a merge with no source, and one clause for the rows that no source matches.
pub struct Merge {
    pub table: TableName,
    /// What expressions call the table.
    pub alias: String,
    pub source: Option<(TableFactor, Predicate)>,
    pub clauses: Vec<Clause>,
    /// `WITH SCHEMA EVOLUTION`.
    pub evolves: bool,
}

pub struct Optimize {
    pub table: TableName,
    pub predicate: Option<Predicate>,
    pub zorder_by: Vec<Vec<String>>,
    /// Clusters even the files that are clustered already.
    pub is_full: bool,
    /// `REORG TABLE … APPLY (PURGE)`.
    pub is_purge: bool,
}

impl TableName {
    /// What expressions call the table if it has no alias.
    pub fn default_alias(&self) -> String {
        match self {
            Self::Named(parts) => parts.last().map(|name| name.to_lowercase()).unwrap_or_default(),
            Self::Address(address) => address.to_lowercase(),
        }
    }
}
