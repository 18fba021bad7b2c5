//! What a backfill adds to the result of each of its jobs.

use crate::job::JobResult;

pub use crate::ingest::{EXPECTATIONS, REASON, REFRESH};

/// The key of a table's name in [`JobResult::notes`].
pub const NAME: &str = "name";

/// The columns that a result has beyond those of any job, if it is a backfill's.
pub fn columns(result: &JobResult) -> Vec<(&'static str, Option<&str>)> {
    let names = [NAME, REFRESH, REASON, EXPECTATIONS].into_iter().filter(|_| result.notes.contains_key(NAME));
    names.map(|name| (name, result.notes.get(name).map(String::as_str))).collect()
}

pub fn noted(mut result: JobResult, notes: impl IntoIterator<Item = (&'static str, String)>) -> JobResult {
    result.notes.extend(notes.into_iter().map(|(name, text)| (name.into(), text)));
    result
}

pub fn note<'a>(result: &'a JobResult, name: &str) -> &'a str {
    result.notes.get(name).map_or("", String::as_str)
}
