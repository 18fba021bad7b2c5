//! Usage: the examples at the end of every `--help`, mistakes in the arguments, and shell completions.

use crate::args::Cli;
use crate::logs::{self, LogFormat};
use clap::{Command, CommandFactory, FromArgMatches};
use dredge_common::{Error, Kind, Result};

/// By the command's words after `dredge`.
const EXAMPLES: &[(&str, &[&str])] = &[
    (
        "",
        &[
            "dredge demo",
            "dredge sql --warehouse dredge-demo 'SELECT count(*) FROM silver'",
            "dredge optimize s3://lake/orders --zorder-by customer,day --job-id weekly-12",
        ],
    ),
    ("demo", &["dredge demo", "dredge demo /tmp/tour"]),
    (
        "sql",
        &[
            "dredge sql --warehouse lake    # a prompt",
            "dredge sql \"DELETE FROM orders WHERE day < '2030-01-01'\" --warehouse s3://lake/silver",
            "dredge sql -f nightly.sql --job-id nightly-2030-01-02",
        ],
    ),
    (
        "optimize",
        &[
            "dredge optimize lake/orders --target-size 128mb",
            "dredge optimize lake/orders --zorder-by customer,day --where 'year = 2030'",
        ],
    ),
    (
        "merge",
        &[
            "dredge merge lake/accounts --source accounts.csv --on id",
            "dredge merge lake/accounts --source changes.parquet --on id --sequence-by at --delete-when \"op = 'D'\"",
        ],
    ),
    (
        "backfill",
        &[
            "dredge backfill pipeline.yaml --dry-run",
            "dredge backfill pipeline.yaml --select silver --where \"day >= '2030-03-01'\"",
            "dredge backfill pipeline.yaml --continuous",
        ],
    ),
    ("verify", &["dredge verify lake/orders s3://archive/orders", "dredge verify orders@v12 export.csv --key id"]),
    ("maintain", &["dredge maintain s3://lake --dry-run", "dredge maintain s3://lake --budget 50GiB --budget 30min"]),
    ("inspect", &["dredge inspect lake/orders", "dredge inspect lake/orders --by customer,day --html orders.html"]),
    (
        "coordinator",
        &[
            "dredge coordinator --listen 127.0.0.1:7878 --allow-path s3://lake",
            "dredge coordinator --http 127.0.0.1:8080 --log-format json",
        ],
    ),
    ("worker", &["dredge worker --coordinator http://127.0.0.1:7878 --memory 8GiB --spill-dir /mnt/spill"]),
    ("jobs", &["dredge jobs list --coordinator http://127.0.0.1:7878"]),
    ("jobs list", &["dredge jobs list --coordinator http://127.0.0.1:7878 --format json"]),
    ("jobs show", &["dredge jobs show weekly-12 --coordinator http://127.0.0.1:7878"]),
    ("jobs watch", &["dredge jobs watch weekly-12 --coordinator http://127.0.0.1:7878"]),
    ("jobs cancel", &["dredge jobs cancel weekly-12 --coordinator http://127.0.0.1:7878"]),
    (
        "completions",
        &[
            "dredge completions bash > ~/.local/share/bash-completion/completions/dredge",
            "dredge completions fish > ~/.config/fish/completions/dredge.fish",
        ],
    ),
];

fn with_examples(command: Command, words: &str) -> Command {
    let command = command.mut_subcommands(|inner| {
        let words = format!("{words} {}", inner.get_name());
        with_examples(inner, words.trim_start())
    });
    match EXAMPLES.iter().find(|(name, _)| *name == words) {
        Some((_, lines)) => command.after_help(format!("Examples:\n  {}", lines.join("\n  "))),
        None => command,
    }
}

/// Reads the arguments, or prints help or a usage error and exits.
pub fn parse() -> Cli {
    let mut command = with_examples(Cli::command(), "");
    let matches = command.try_get_matches_from_mut(std::env::args_os());
    let cli = matches.and_then(|matches| Cli::from_arg_matches(&matches).map_err(|error| error.format(&mut command)));
    cli.unwrap_or_else(|error| {
        if !(error.use_stderr() && asks_for_json()) {
            error.exit()
        }
        let (text, kind) = (error.to_string(), Kind::Request);
        logs::start(LogFormat::Json, None, false);
        logs::failure(&Error::new(kind, text.trim_start_matches("error: ").trim_end()), None);
        std::process::exit(kind.exit_code().into())
    })
}

/// Of arguments that cannot be parsed.
fn asks_for_json() -> bool {
    let words: Vec<_> = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect();
    match words.join("=").rsplit_once("--log-format=") {
        Some((_, rest)) => rest.starts_with("json"),
        None => std::env::var_os("DREDGE_LOG_FORMAT").is_some_and(|format| format == "json"),
    }
}

pub fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "dredge", &mut script);
    crate::output::write(&script)
}
