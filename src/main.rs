//! The `dredge` command: arguments in, rows and progress out.

mod args;
mod backfill;
mod cluster;
mod demo;
mod encode;
mod help;
mod inspect;
mod jobs;
mod logs;
mod machine;
mod output;
mod progress;
mod prompt;

use args::{Cli, Command, Common};
use dredge_common::{Error, Kind, Result, fail, settings};
use dredge_coordinator::cluster::Client;
use dredge_coordinator::{STACK_BYTES, Session};
use dredge_proto::api::submit_request::Command as Job;
use dredge_proto::api::{self, SubmitRequest};
use dredge_worker::read::as_utf8;
use output::Printer;
use std::io::IsTerminal;
use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    for (name, _) in
        std::env::vars_os().filter(|(name, value)| value.is_empty() && name.to_string_lossy().starts_with("DREDGE_"))
    {
        // SAFETY: no other thread exists yet. Templates often set a variable to nothing, and mean unset.
        unsafe { std::env::remove_var(name) }
    }
    let cli = help::parse();
    let is_server = matches!(cli.command, Command::Coordinator { .. } | Command::Worker { .. });
    logs::start(cli.common.log_format, cli.common.log_level, is_server);
    let job_id = cli.common.job_id.clone();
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
            logs::failure(&error, job_id.as_deref());
            ExitCode::from(error.kind.exit_code())
        }
    }
}

fn run(Cli { command, common }: Cli) -> Result<()> {
    let resources = machine::resources(&common)?;
    let coordinator = common.coordinator.as_deref().filter(|url| !url.is_empty());
    let required = || coordinator.ok_or_else(|| Error::new(Kind::Request, "this command needs --coordinator URL"));
    common.tls.adopt()?;
    let request = request(&command, &common)?;
    // Only now, since reading standard input must stay interruptible.
    machine::catch_signals(&resources.control);
    if common.log_format == logs::LogFormat::Text {
        progress::follow(resources.control.clone());
    }
    let log = |text: String| logs::note(&text);
    let warn = |text: String| logs::warning(&text);
    let mut printer = Printer::new(&common, &resources.stores)?;
    if matches!(command, Command::Backfill(_) | Command::Maintain { .. }) {
        printer.gather_jobs();
    }
    let ending = backfill::ending(&command, &resources.control);
    let result = match (command, coordinator) {
        (Command::Coordinator(args), _) => cluster::coordinate(args, &common.tls, resources, log),
        (Command::Worker(args), _) => cluster::work(args, required()?, resources, log),
        (Command::Jobs { command }, _) => {
            jobs::run(&Client::new(required()?, &resources.control, warn)?, command, &mut printer)
        }
        (Command::Inspect { table, by, html }, _) => {
            inspect::run(&Session::for_request(&request, resources, warn)?, &table, by.as_deref(), html, &common)
        }
        (Command::Demo { .. }, Some(_)) => fail!(Request, "the demo runs in this process; leave out --coordinator"),
        (Command::Demo { dir }, None) => {
            demo::run(&mut Session::for_request(&request, resources, warn)?, &dir, &mut printer)
        }
        (Command::Completions { shell }, _) => help::print_completions(shell),
        (command, Some(url)) if is_prompt(&command) => {
            let client = Client::new(url, &resources.control, warn)?;
            prompt::run(&common, &resources.control, |entry| {
                let request = SubmitRequest { command: Some(Job::Sql(entry.into())), ..request.clone() };
                client.run(request, |outcome, is_last| printer.print(outcome, is_last))
            })
        }
        (command, None) if is_prompt(&command) => {
            let control = resources.control.clone();
            let mut session = Session::for_request(&request, resources, warn)?;
            prompt::run(&common, &control, |entry| {
                session.run(entry, |outcome, is_last| printer.print(outcome, is_last))
            })
        }
        (_, Some(url)) => {
            Client::new(url, &resources.control, warn)?.run(request, |outcome, is_last| printer.print(outcome, is_last))
        }
        (_, None) => Session::for_request(&request, resources, warn)?
            .run_command(&request, |outcome, is_last| printer.print(outcome, is_last)),
    };
    progress::clear();
    printer.finish(ending(result))
}

fn is_prompt(command: &Command) -> bool {
    matches!(command, Command::Sql { sql: None, file: None }) && std::io::stdin().is_terminal()
}

/// What a job command asks for, wherever it runs.
fn request(command: &Command, common: &Common) -> Result<SubmitRequest> {
    let mut settings = args::pairs("--set", &common.set)?;
    let command = match command.clone() {
        _ if is_prompt(command) => None,
        Command::Sql { sql, file } => Some(Job::Sql(script(sql, file)?)),
        Command::Optimize { table, zorder_by, predicate, target_size, full } => {
            settings.extend(target_size.map(|size| (settings::TARGET_SIZE.name.into(), size.to_string())));
            Some(Job::Optimize(api::Optimize { table, zorder_by, predicate, full }))
        }
        Command::Maintain { root, include, exclude, budget } => {
            let mut maintain = api::Maintain { root, include, exclude, ..Default::default() };
            for limit in budget {
                match limit {
                    args::Budget::Bytes(bytes) => maintain.budget_bytes = Some(bytes),
                    args::Budget::Seconds(seconds) => maintain.budget_seconds = Some(seconds),
                }
            }
            Some(Job::Maintain(maintain))
        }
        Command::Verify { a, b, key, by, limit } => Some(Job::Verify(api::Verify { a, b, key, by, limit })),
        Command::Backfill(arguments) => Some(Job::Backfill(arguments.request(common)?)),
        Command::Merge { table, source, on, sequence_by, delete_when } => {
            Some(Job::Merge(api::Merge { table, source, on, sequence_by, delete_when }))
        }
        _ => None,
    };
    // Under its proper name, a later setting replaces an earlier one however each was spelled.
    let named = |(name, value): (String, String)| Ok((settings::Setting::named(&name)?.name.to_string(), value));
    Ok(SubmitRequest {
        command,
        warehouse: common.warehouse.clone(),
        tables: args::pairs("--table", &common.table)?.into_iter().collect(),
        settings: settings.into_iter().map(named).collect::<Result<_>>()?,
        job_id: common.job_id.clone(),
        dry_run: common.dry_run,
        working_dir: std::env::current_dir().unwrap_or_default().display().to_string(),
    })
}

fn script(text: Option<String>, file: Option<std::path::PathBuf>) -> Result<String> {
    match (text, file.filter(|file| file.as_os_str() != "-")) {
        (Some(text), _) => Ok(text),
        (_, Some(file)) => args::read_text(&file),
        _ => as_utf8(std::io::stdin())
            .and_then(std::io::read_to_string)
            .map_err(|error| Error::new(Kind::Request, format!("cannot read standard input: {error}"))),
    }
}
