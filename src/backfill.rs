//! The arguments of `dredge backfill`.

use crate::args::{Command, Common, Format, read_text};
use clap::Args;
use dredge_common::control::Control;
use dredge_common::units::parse_time;
use dredge_common::{Error, Kind, Result, fail};
use dredge_proto::api;
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Clone, Args)]
pub struct Arguments {
    /// The pipeline, in YAML
    #[arg(id = "FILE")]
    file: PathBuf,
    /// Only this table and those below it; repeatable
    #[arg(long, value_name = "TABLE", value_delimiter = ',')]
    select: Vec<String>,
    /// Compute just these rows again, in each SQL table that has the columns
    #[arg(long = "where", value_name = "PRED")]
    predicate: Option<String>,
    /// Rebuild the tables; those loaded from files only if --select names them
    #[arg(long)]
    full_refresh: bool,
    /// Keep polling for new data until stopped
    #[arg(long)]
    continuous: bool,
    /// Between polls, as 500ms, 5s or 2m
    #[arg(long, env = "DREDGE_INTERVAL", value_name = "TIME", default_value = "5s", value_parser = milliseconds)]
    interval: u64,
}

fn milliseconds(text: &str) -> Result<u64> {
    match parse_time(text)?.as_millis() {
        0 => fail!(Request, "the shortest interval is 1ms"),
        total => Ok(total.try_into().unwrap_or(u64::MAX)),
    }
}

impl Arguments {
    /// The file is read here, so a coordinator need not see it.
    pub fn request(self, common: &Common) -> Result<api::Backfill> {
        Ok(api::Backfill {
            pipeline: read_text(&self.file)?,
            folder: self.file.parent().map(|folder| folder.display().to_string()).unwrap_or_default(),
            name: self.file.display().to_string(),
            select: self.select,
            predicate: self.predicate,
            full_refresh: self.full_refresh,
            interval_ms: self.continuous.then_some(self.interval),
            draws: common.format == Format::Table && common.output.is_none(),
        })
    }
}

/// How a command's result ends the process. A signal is the proper end of a continuous run.
pub fn ending(command: &Command, control: &Arc<Control>) -> impl FnOnce(Result<()>) -> Result<()> + use<> {
    let (is_continuous, control) = (matches!(command, Command::Backfill(own) if own.continuous), control.clone());
    move |result| match result {
        Err(Error { kind: Kind::Interrupted(_), .. }) if is_continuous && control.check().is_err() => Ok(()),
        result => result,
    }
}
