//! A job's plan, and the journal records that let another process finish it.

use crate::{Add, Coverage, DomainMetadata, Filter, Metadata, Outcome, Output, Protocol, Task, Txn, Version};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// One statement against one snapshot. Outcomes belong to exactly one plan.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Plan {
    /// Its `stem` is the plan's identity.
    pub output: Output,
    /// `None` if the plan creates the table.
    pub read_version: Option<Version>,
    /// The id of the table that was read.
    pub table_id: Option<String>,
    pub inputs: Inputs,
    pub operation: Operation,
    pub tasks: Vec<Task>,
    /// Files that leave the table without being read.
    pub dropped: Vec<Arc<Add>>,
    /// Files that enter the table without being written. A plan with any also has `metadata`.
    #[serde(default)]
    pub added: Vec<Arc<Add>>,
    /// Also drop the files of every partition that the tasks write to.
    pub replaces_partitions: bool,
    pub reads: ReadSet,
    pub protocol: Option<Protocol>,
    pub metadata: Option<Metadata>,
    pub domains: Vec<DomainMetadata>,
    pub counts: Counts,
    /// Progress that moves with the commit. Another commit with one of these ids is a conflict.
    #[serde(default)]
    pub txns: Vec<Txn>,
    /// For the job's result, and so for its commit.
    #[serde(default)]
    pub notes: BTreeMap<String, String>,
}

/// What a query's result depends on, apart from its text.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Inputs {
    /// The statement's `current_timestamp()`, in microseconds.
    pub clock: i64,
    /// By address.
    pub sources: BTreeMap<String, Source>,
    /// What planning chose, for a query that is planned again.
    #[serde(default)]
    pub choices: BTreeMap<String, Arc<str>>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Source {
    Table {
        id: String,
        version: Version,
    },
    /// A digest of the names, sizes and times of plain files.
    Files(String),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum JobKind {
    #[default]
    Write,
    Merge,
    Update,
    Delete,
    Optimize,
    /// It changes the table's definition or its list of files, and computes no rows.
    Lifecycle,
}

/// How the commit describes itself.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Operation {
    pub kind: JobKind,
    pub name: String,
    pub parameters: BTreeMap<String, String>,
    /// Of a [`JobKind::Lifecycle`] job, which knows them once it has planned.
    #[serde(default)]
    pub metrics: Vec<(String, u64)>,
}

impl Operation {
    pub fn new(kind: JobKind, name: &str, parameters: impl IntoIterator<Item = (&'static str, String)>) -> Self {
        Self {
            kind,
            name: name.into(),
            metrics: Vec::new(),
            parameters: parameters.into_iter().map(|(name, value)| (name.into(), value)).collect(),
        }
    }
}

/// What the job's result depends on in the table that it writes.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ReadSet {
    /// Rows that would have changed the result, had they been there. `None` if no row would.
    pub filter: Option<Filter>,
    /// Paths, as the log spells them.
    pub files: BTreeSet<String>,
    /// The ids of the `txn` actions that were read.
    #[serde(default)]
    pub txns: BTreeSet<String>,
}

/// What planning found out.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Counts {
    pub source_rows: u64,
    pub inserted: u64,
    pub updated: u64,
    pub deleted: u64,
    /// The part of `updated` that no source row matched.
    pub updated_unmatched: u64,
    /// The part of `deleted` that no source row matched.
    pub deleted_unmatched: u64,
    /// Of the table that is written.
    pub target: Coverage,
    /// Of what the query's tasks read.
    pub query: Coverage,
    /// Read while planning.
    pub bytes_read: u64,
    pub planning_ms: u64,
    /// The part of `planning_ms` spent reading a MERGE's source.
    pub source_ms: u64,
}

/// The version of [`Record`], and of everything within it, that this release writes.
pub const JOURNAL_FORMAT: u32 = 1;

/// One file of a job's journal.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    /// Unique to the run that wrote the record.
    pub owner: String,
    pub event: Event,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Event {
    /// The run takes the job over. `request` is a digest of the statement.
    Claimed {
        request: String,
    },
    Planned(Box<Plan>),
    /// Accepted outcomes, by task number.
    Finished {
        plan: String,
        outcomes: Vec<(usize, Outcome)>,
    },
    /// The owner may commit the plan from now on.
    Committing {
        plan: String,
    },
    /// Nobody will resume a plan recorded before this.
    Aborted,
}
