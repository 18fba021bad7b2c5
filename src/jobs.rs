//! `dredge jobs`: a cluster's jobs.

use crate::args::JobsCommand;
use crate::output::Printer;
use arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray, TimestampMillisecondArray};
use dredge_common::Result;
use dredge_coordinator::cluster::Client;
use dredge_proto::api::Job;
use std::sync::Arc;

fn table(jobs: &[Job]) -> Result<RecordBatch> {
    let text = |value: &dyn Fn(&Job) -> String| {
        Arc::new(jobs.iter().map(|job| Some(value(job)).filter(|text| !text.is_empty())).collect::<StringArray>())
            as ArrayRef
    };
    let number = |value: &dyn Fn(&Job) -> Option<u64>| {
        Arc::new(jobs.iter().map(|job| value(job).map(|number| number as i64)).collect::<Int64Array>()) as ArrayRef
    };
    Ok(RecordBatch::try_from_iter([
        ("job_id", text(&|job| job.id.clone())),
        ("state", text(&|job| job.state().name())),
        (
            "submitted",
            Arc::new(
                TimestampMillisecondArray::from_iter_values(jobs.iter().map(|job| job.submitted_at_ms))
                    .with_timezone("UTC"),
            ),
        ),
        ("seconds", Arc::new(jobs.iter().map(|job| job.seconds).collect::<Float64Array>())),
        ("phase", text(&|job| job.progress.clone().unwrap_or_default().phase)),
        (
            "percent",
            number(&|job| job.progress.as_ref().and_then(|progress| (100 * progress.done).checked_div(progress.total))),
        ),
        ("exit_code", number(&|job| job.final_exit_code().map(u64::from))),
        ("command", text(&|job| job.description.clone())),
        ("error", text(&|job| job.error.clone())),
    ])?)
}

pub fn run(client: &Client, command: JobsCommand, printer: &mut Printer) -> Result<()> {
    let jobs = match command {
        JobsCommand::List => client.list()?,
        JobsCommand::Show { id } => vec![client.get(&id)?],
        JobsCommand::Cancel { id } => vec![client.cancel(&id)?],
        JobsCommand::Watch { id } => return client.watch(&id, |outcome, is_last| printer.print(outcome, is_last)),
    };
    printer.print(table(&jobs)?.into(), true)
}
