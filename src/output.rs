//! Where results go: standard output, or the file named by `--output`.

use crate::args::{Common, Format};
use crate::{encode, logs, progress};
use arrow::array::{Array, ArrayRef, RecordBatch, StringArray, new_null_array};
use arrow::compute::concat;
use arrow::datatypes::{FieldRef, Schema, SchemaRef};
use arrow::util::display::FormatOptions;
use dredge_common::storage::{Location, Stores};
use dredge_common::units::show_size;
use dredge_common::{Error, Kind, Result, fail};
use dredge_coordinator::job::JobResult;
use dredge_coordinator::{Batches, Outcome};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

/// A file that appears whole or not at all.
struct OutputFile {
    location: Location,
    /// `Table` stands for Parquet.
    format: Format,
    /// For a local file. Made at the start, so that a bad path is found before any job commits.
    staged: Option<tempfile::NamedTempFile>,
}

impl OutputFile {
    fn prepare(address: &str, stores: &Stores) -> Result<Self> {
        let format = match address.rsplit('.').next().map(str::to_lowercase).as_deref() {
            Some("parquet") => Format::Table,
            Some("csv") => Format::Csv,
            Some("json" | "jsonl" | "ndjson") => Format::Json,
            _ => fail!(Request, "--output {address} must end in .parquet, .csv or .json"),
        };
        let location = stores.locate(address)?;
        let stage = || {
            tempfile::Builder::new()
                .permissions(PermissionsExt::from_mode(0o666))
                .tempfile_in(location.split().0.to_string())
        };
        let staged = (!location.is_remote()).then(stage).transpose();
        let staged = staged
            .map_err(|error| Error::new(Kind::Request, format!("cannot write --output {address}: {}", error.kind())))?;
        Ok(Self { location, format, staged })
    }

    fn write(self, schema: &SchemaRef, batches: Batches) -> Result<()> {
        let encode = |out: &mut (dyn Write + Send)| match self.format {
            Format::Table => encode::parquet(schema, batches, out),
            Format::Csv => encode::csv(schema, batches, true, out),
            Format::Json => encode::json(batches, out),
        };
        let Some(mut staged) = self.staged else {
            let mut upload = self.location.upload()?;
            return encode(&mut upload).and_then(|()| upload.finish());
        };
        encode(&mut staged)?;
        staged
            .persist(self.location.to_string())
            .map(drop)
            .map_err(|error| Error::from(error.error).within(&self.location))
    }
}

/// Standard output, which notes when its reader has gone.
struct Pipe {
    is_broken: bool,
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        std::io::stdout()
            .write(bytes)
            .inspect_err(|error| self.is_broken |= error.kind() == std::io::ErrorKind::BrokenPipe)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        std::io::stdout().flush()
    }
}

/// To standard output. A reader that has gone is no failure.
pub fn write(text: &[u8]) -> Result<()> {
    let mut out = Pipe { is_broken: false };
    out.write_all(text).or_else(|error| if out.is_broken { Ok(()) } else { Err(error.into()) })
}

pub struct Printer {
    format: Format,
    file: Option<OutputFile>,
    /// The columns of the job that was printed last. The next shares its CSV header, if it has the same.
    job_columns: Vec<String>,
    /// The rows so far, of a command whose jobs all go to the file.
    gathered: Option<Vec<RecordBatch>>,
}

/// The parts of a result that a person wants to see.
fn summary(result: &JobResult) -> Result<RecordBatch> {
    let counted = |name, count: u64| (name, Some(count.to_string()).filter(|_| count > 0));
    let sized = |name, bytes: u64| (name, Some(show_size(bytes)).filter(|_| bytes > 0 || result.dry_run));
    let size = |(_, bytes): (&str, &str)| bytes.parse().ok().map(show_size);
    let tense = |done, planned| if result.dry_run { planned } else { done };
    let version = result.version.map_or(tense("unchanged", "dry run").into(), |version| version.to_string());
    let cells = [
        ("operation", Some(result.operation.clone())),
        ("table", result.table.rsplit('/').next().map(String::from)),
        ("version", Some(version)),
        counted(tense("inserted", "to insert"), result.num_inserted_rows),
        counted(tense("updated", "to update"), result.num_updated_rows),
        counted(tense("deleted", "to delete"), result.num_deleted_rows),
        (
            "files",
            Some(format!(
                "+{} -{}, {} read, {} skipped",
                result.files_added, result.files_removed, result.files_read, result.files_skipped
            )),
        ),
        sized(tense("read", "to read"), result.bytes_read),
        sized(tense("copied", "to copy"), result.bytes_copied),
        sized(tense("encoded", "to rewrite"), result.bytes_written.saturating_sub(result.bytes_copied)),
        sized("to skip", result.bytes_skipped),
        (tense("freed", "to free"), result.own_columns().find(|(name, _)| *name == "bytes_removed").and_then(size)),
        counted("tasks reused", result.tasks_reused),
        ("seconds", Some(format!("{:.2}", result.seconds))),
    ];
    let cells = cells.into_iter().filter(|(name, _)| result.dry_run || *name != "to skip");
    let notes = dredge_coordinator::pipeline::result_columns(result).into_iter().filter(|(name, _)| *name != "name");
    let cells = cells.chain(notes.map(|(name, note)| (name, note.map(String::from))));
    Ok(RecordBatch::try_from_iter(
        cells.filter_map(|(name, text)| Some((name, Arc::new(StringArray::from(vec![text?])) as ArrayRef))),
    )?)
}

fn names(schema: &SchemaRef) -> Vec<String> {
    schema.fields().iter().map(|field| field.name().clone()).collect()
}

/// Rows of jobs as one batch, with every column that any of them has.
fn stacked(rows: &[RecordBatch]) -> Result<RecordBatch> {
    let none = JobResult::default().to_batch()?.slice(0, 0);
    let all: Vec<&RecordBatch> = std::iter::once(&none).chain(rows).collect();
    let schema = Schema::try_merge(all.iter().map(|batch| Schema::clone(&batch.schema())))?;
    let column = |field: &FieldRef| {
        let absent = |batch: &RecordBatch| new_null_array(field.data_type(), batch.num_rows());
        let parts: Vec<ArrayRef> = all
            .iter()
            .map(|batch| batch.column_by_name(field.name()).map_or_else(|| absent(batch), Arc::clone))
            .collect();
        Ok((field.name().clone(), concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>())?))
    };
    Ok(RecordBatch::try_from_iter(schema.fields().iter().map(column).collect::<Result<Vec<_>>>()?)?)
}

/// The job has committed, and a failing exit code would say that it has not.
fn warn_if_lost(written: Result<()>) {
    if let Err(error) = written {
        logs::warning(&format!("the job is done, but its result cannot be written: {error}"));
    }
}

impl Printer {
    pub fn new(common: &Common, stores: &Stores) -> Result<Self> {
        let file = common.output.as_ref().map(|address| OutputFile::prepare(address, stores)).transpose()?;
        Ok(Self { format: common.format, file, job_columns: Vec::new(), gathered: None })
    }

    /// Makes `--output` take the row of every job, and not just of the last, once [`Self::finish`] is called.
    pub fn gather_jobs(&mut self) {
        self.gathered = self.file.is_some().then(Vec::new);
    }

    /// A command that failed before any job was done leaves no file.
    pub fn finish(mut self, ending: Result<()>) -> Result<()> {
        if let Some(rows) = self.gathered.take().filter(|rows| ending.is_ok() || !rows.is_empty())
            && let Some(file) = self.file.take()
        {
            let written = stacked(&rows).and_then(|all| file.write(&all.schema(), Box::new(std::iter::once(Ok(all)))));
            warn_if_lost(written);
        }
        ending
    }

    pub fn is_for_people(&self) -> bool {
        self.format == Format::Table
    }

    pub fn print(&mut self, outcome: Outcome, is_last: bool) -> Result<()> {
        progress::clear();
        match outcome {
            Outcome::Nothing => Ok(()),
            Outcome::Rows(schema, batches) => {
                self.job_columns.clear();
                self.rows(&schema, batches, is_last)
            }
            Outcome::Job(result) if let Some(rows) = &mut self.gathered => result.to_batch().map(|row| rows.push(row)),
            Outcome::Job(result) => {
                let batch = if self.is_for_people() && !(is_last && self.file.is_some()) {
                    summary(&result)?
                } else {
                    result.to_batch()?
                };
                let schema = batch.schema();
                warn_if_lost(self.rows(&schema, Box::new(std::iter::once(Ok(batch))), is_last));
                self.job_columns = names(&schema);
                Ok(())
            }
        }
    }

    fn rows(&mut self, schema: &SchemaRef, batches: Batches, is_last: bool) -> Result<()> {
        if let Some(file) = self.file.take_if(|_| is_last) {
            return file.write(schema, batches);
        }
        let mut out = Pipe { is_broken: false };
        let printed = match self.format {
            Format::Json => encode::json(batches, &mut out),
            Format::Csv => encode::csv(schema, batches, self.job_columns != names(schema), &mut out),
            Format::Table => {
                let batches =
                    batches.chain([Ok(RecordBatch::new_empty(schema.clone()))]).collect::<Result<Vec<_>>>()?;
                let table = arrow::util::pretty::pretty_format_batches_with_options(
                    &batches,
                    &FormatOptions::new().with_null("NULL"),
                )?;
                writeln!(out, "{table}").map_err(Error::from)
            }
        };
        if out.is_broken { Ok(()) } else { printed }
    }
}
