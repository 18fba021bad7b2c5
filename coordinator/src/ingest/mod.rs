//! Bringing outside data into a table, each piece once: landing files, and logs of changes.
//!
//! - `load` is the job that loads files. `landing` says which and how, `ledger` remembers them, and `columns`
//!   settles their schema.
//! - `changes` is the job that replicates a log. `sequence` picks the events that count, and `deleted`
//!   remembers the keys that are gone; `dredge merge` uses both. `history` tells what is new in a table.
//! - Both jobs pass their rows through `screen`, send those that fail to `quarantine`, and write by `target`.
//!
//! All progress is [`crate::job::state`], so it moves with the commit.

mod changes;
mod columns;
mod deleted;
pub(crate) mod history;
mod landing;
mod ledger;
mod load;
mod quarantine;
mod screen;
mod sequence;
mod target;

pub use changes::ApplyChanges;
pub use landing::Landing;
pub use load::Ingest;
pub use screen::{Expectation, OnFail, failures};
pub(crate) use sequence::{Sequence, Sequenced};
pub use target::Target;
pub(crate) use target::{inherited_properties, quarantine_properties};

use crate::Session;
use crate::job::{self, Job, JobResult, identity};
use crate::scan::Provider;
use crate::sql::{self, Planner, Source, Statement};
use datafusion::logical_expr::LogicalPlan;
use dredge_common::schema::{Schema, Shape};
use dredge_common::storage::{Location, encode_path};
use dredge_common::{Error, Result};
use dredge_proto::{Add, Format, Layout, Plan};

/// Keys of a result's notes, and of its commit's `operationParameters`.
pub const REFRESH: &str = "refresh";
pub const REASON: &str = "reason";
/// A JSON object: how many rows failed each expectation, and how many records were `malformed`.
pub const EXPECTATIONS: &str = "expectations";
const FILES_LEFT: &str = "filesLeft";

#[derive(Debug, Clone, Default)]
pub struct Report {
    pub result: JobResult,
    /// The batch was bounded, and another will load more.
    pub has_more: bool,
    /// Of the commit to the quarantine table.
    pub quarantine: Option<JobResult>,
}

impl Report {
    /// Also moves the rows that the job set aside into their table.
    fn conclude(session: &Session, target: &Target, result: JobResult) -> Result<Self> {
        Ok(Self {
            has_more: result.notes.contains_key(FILES_LEFT) && !result.dry_run,
            quarantine: quarantine::deliver_after(session, target, &result)?,
            result,
        })
    }
}

/// Runs a job that no statement asked for. Under one job id, each `number` applies once.
fn run(session: &Session, job: &dyn Job, target: &Target, number: usize, request: &str) -> Result<Report> {
    let (root, request) = (session.locate(&target.table)?, identity::digest(request));
    Report::conclude(session, target, job::run(session, &Source::default(), job, &root, number, request)?)
}

/// Puts a fact in the result and in the commit.
fn record(plan: &mut Plan, key: &str, text: String) {
    plan.operation.parameters.insert(key.into(), text.clone());
    plan.notes.insert(key.into(), text);
}

fn explain(plan: &mut Plan, refresh: &str, reason: String) {
    record(plan, REFRESH, refresh.into());
    record(plan, REASON, reason);
}

fn plan_sql(planner: &Planner, text: &str) -> Result<LogicalPlan> {
    let source = Source::single(text)?;
    match sql::parse(&source)? {
        Statement::Query(query) => planner.plan_from(&source, &query),
        _ => Err(Error::internal(format!("{text} is not a query"))),
    }
}

/// Makes `name` stand for one Parquet file.
fn bind_file(planner: &Planner, name: &str, file: &Location, size: u64, schema: &Schema) -> Result<()> {
    let (folder, path) = file.split();
    let layout = Layout { root: folder.to_string(), schema: schema.to_json(), ..Layout::default() };
    let (shape, add) = (Shape::new(&layout)?, Add { path: encode_path(path), size, ..Add::default() });
    planner.bind(name, Provider::new(planner, layout, shape, Format::Parquet, vec![add.into()]));
    Ok(())
}

/// For a state that holds rows. Its footer has the `notes`, and the version of the format.
fn state_writer(
    schema: arrow::datatypes::SchemaRef,
    notes: &[(&str, &str)],
) -> Result<parquet::arrow::ArrowWriter<Vec<u8>>> {
    use parquet::file::{metadata::KeyValue, properties::WriterProperties};
    let notes = [("dredge.format", "1")].into_iter().chain(notes.iter().copied());
    let properties = WriterProperties::builder()
        .set_compression(parquet::basic::Compression::ZSTD(Default::default()))
        .set_max_row_group_row_count(Some(1 << 16))
        .set_key_value_metadata(Some(notes.map(|(key, value)| KeyValue::new(key.into(), value.to_string())).collect()));
    Ok(parquet::arrow::ArrowWriter::try_new(Vec::new(), schema, Some(properties.build()))?)
}

/// A later release may have written the state.
fn check_format(root: &Location, format: u32) -> Result<()> {
    if format != 1 {
        dredge_common::fail!(Unsupported, "the record of what {root} has loaded is in format {format}; upgrade dredge");
    }
    Ok(())
}
