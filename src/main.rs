//! The `dredge` command: arguments in, rows and progress out.

mod args;
mod demo;
mod encode;
mod machine;
mod output;
mod progress;

use args::{Cli, Command, Common};
use clap::Parser;
use dredge_common::settings::{self, Settings};
use dredge_common::{Error, Kind, Result, fail};
use dredge_coordinator::sql::{self, TableName};
use dredge_coordinator::{Options, Session, Upsert};
use dredge_worker::read::as_utf8;
use output::Printer;
use progress::Display;
use std::io::IsTerminal;
use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Planning recurses as deep as a statement's expressions nest.
const STACK_BYTES: usize = 512 << 20;

fn main() -> ExitCode {
    let cli = Cli::parse();
    if std::env::var_os("DREDGE_DEBUG").is_none() {
        // Panics are caught and reported as errors; damaged files cause some in the Parquet decoder.
        std::panic::set_hook(Box::new(|_| {}));
    }
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn(|| run(cli));
    let crashed = |panic: Box<dyn std::any::Any + Send>| {
        let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::internal(format!("{}; DREDGE_DEBUG=1 shows where", cause.unwrap_or("unknown"))))
    };
    match thread.map_err(Error::from).and_then(|thread| thread.join().unwrap_or_else(crashed)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            progress::note(&format!("error: {error}"));
            ExitCode::from(error.kind.exit_code())
        }
    }
}

fn run(Cli { command, common }: Cli) -> Result<()> {
    let resources = machine::resources(&common)?;
    let display = Display::start(&resources.control);
    let warnings = display.clone();
    let mut session = Session::new(options(&common)?, settings(&common)?, resources, move |text| {
        warnings.note(&format!("warning: {text}"))
    })?;
    let mut printer = Printer::new(&common, &session.resources.stores, display.clone())?;
    let script = match command {
        Command::Demo { dir } => {
            machine::catch_signals(&session.resources.control);
            return demo::run(&mut session, &dir, &mut printer, &display);
        }
        Command::Sql { sql, file } => script(sql, file)?,
        Command::Optimize { table, zorder_by, predicate, target_size, full } => {
            target_size.map(|size| session.settings.set(settings::TARGET_SIZE.name, &size.to_string())).transpose()?;
            let address = sql::quote(&session.locate(&table_name(&session, &table)?)?.to_string());
            let clauses = [
                full.then(|| "FULL".into()),
                predicate.map(|text| format!("WHERE {text}")),
                zorder_by.map(|names| format!("ZORDER BY ({names})")),
            ];
            single(format!(
                "OPTIMIZE delta.{address}\n{}",
                clauses.into_iter().flatten().collect::<Vec<_>>().join("\n")
            ))?
        }
        Command::Merge { table, source, on, sequence_by, delete_when } => single(
            Upsert { table: table_name(&session, &table)?, source, keys: on, sequence_by, delete_when }
                .to_sql(&mut session)?,
        )?,
    };
    machine::catch_signals(&session.resources.control);
    let result = session.run(&script, |outcome, is_last| printer.print(outcome, is_last));
    display.clear();
    result
}

fn single(statement: String) -> Result<String> {
    if sql::split(&statement)?.len() > 1 {
        fail!(Request, "a condition or a list of columns cannot hold a semicolon");
    }
    Ok(statement)
}

fn options(common: &Common) -> Result<Options> {
    let tables = args::pairs("--table", &common.table)?
        .into_iter()
        .map(|(name, address)| (name.to_lowercase(), address))
        .collect();
    Ok(Options {
        warehouse: common.warehouse.clone(),
        tables,
        job_id: common.job_id.clone(),
        dry_run: common.dry_run,
        is_simulated: false,
    })
}

fn settings(common: &Common) -> Result<Settings> {
    let mut settings = Settings::default();
    args::pairs("--set", &common.set)?.iter().try_for_each(|(name, value)| settings.set(name, value))?;
    Ok(settings)
}

/// A TABLE argument is a name as in SQL, unless it looks like a path or only a path has a table.
fn table_name(session: &Session, text: &str) -> Result<TableName> {
    let exists = |name: &TableName| dredge_coordinator::log::Log::new(&session.locate(name)?).exists();
    let (address, named) =
        (TableName::Address(text.into()), TableName::Named(text.split('.').map(String::from).collect()));
    if let Some(inner) = text.strip_prefix("delta.`").and_then(|rest| rest.strip_suffix('`')) {
        return Ok(TableName::Address(inner.into()));
    }
    let is_path = text.contains(['/', ':']) || text.starts_with('.') || (!exists(&named)? && exists(&address)?);
    Ok(if is_path { address } else { named })
}

fn script(text: Option<String>, file: Option<std::path::PathBuf>) -> Result<String> {
    let unreadable = |name: &str, error| Error::new(Kind::Request, format!("cannot read {name}: {error}"));
    match (text, file.filter(|file| file.as_os_str() != "-")) {
        (Some(text), _) => Ok(text),
        (_, Some(file)) => {
            let text = std::fs::File::open(&file).and_then(as_utf8).and_then(std::io::read_to_string);
            text.map_err(|error| unreadable(&file.display().to_string(), error))
        }
        _ if std::io::stdin().is_terminal() => {
            fail!(Request, "give the SQL as an argument, with -f FILE, or on standard input")
        }
        _ => as_utf8(std::io::stdin())
            .and_then(std::io::read_to_string)
            .map_err(|error| unreadable("standard input", error)),
    }
}
