//! The examples at the end of every `--help`, and shell completions.

use crate::args::Cli;
use clap::{Command, CommandFactory, FromArgMatches};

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
        Some((_, lines)) if command.get_after_help().is_none() => {
            command.after_help(format!("Examples:\n  {}", lines.join("\n  ")))
        }
        _ => command,
    }
}

/// Reads the arguments, or prints help or a usage error and exits.
pub fn parse() -> Cli {
    let mut command = with_examples(Cli::command(), "");
    Cli::from_arg_matches(&command.get_matches_mut()).unwrap_or_else(|error| error.format(&mut command).exit())
}

pub fn print_completions(shell: clap_complete::Shell) -> dredge_common::Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "dredge", &mut script);
    crate::output::write(&script)
}
