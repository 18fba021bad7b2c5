//! Commands and flags.

use crate::cluster::{CoordinatorArgs, TlsArgs, WorkerArgs};
use crate::logs::{LogFormat, LogLevel};
use clap::{Args, Parser, Subcommand, ValueEnum};
use dredge_common::units::{parse_size, parse_time};
use dredge_common::{Error, Kind, Result, fail};
use dredge_worker::read::as_utf8;
use std::path::{Path, PathBuf};

/// MERGE, OPTIMIZE and backfills for Delta Lake, without a Spark cluster.
#[derive(Parser)]
#[command(name = "dredge", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Clone, Subcommand)]
pub enum Command {
    /// Make sample data, run a backfill, a MERGE and a Z-order, and show what each did
    Demo {
        /// Where the sample tables go
        #[arg(default_value = "dredge-demo")]
        dir: String,
    },
    /// Run statements in Delta Spark's dialect, stopping at the first error
    Sql {
        /// Statements, split at ';' [default: standard input, or a prompt at a terminal]
        #[arg(allow_hyphen_values = true, value_parser = statements)]
        sql: Option<String>,
        /// Read the statements from a file
        #[arg(short, long, conflicts_with = "sql")]
        file: Option<PathBuf>,
    },
    /// Compact small files, or cluster a table by some columns
    Optimize {
        /// A name, a path or a URL
        #[arg(id = "TABLE")]
        table: String,
        /// Columns to cluster by
        #[arg(long, value_name = "A,B")]
        zorder_by: Option<String>,
        /// Only the partitions that pass this condition
        #[arg(long = "where", value_name = "PRED")]
        predicate: Option<String>,
        /// Size of the new files [default: the table's delta.targetFileSize, else 256MiB]
        #[arg(long, value_name = "SIZE", value_parser = parse_size)]
        target_size: Option<u64>,
        /// Also cluster the files that are clustered already
        #[arg(long)]
        full: bool,
    },
    /// Find the tables below a folder, and do what each needs
    Maintain {
        /// A folder or a prefix
        root: String,
        /// Only the tables whose paths below ROOT match this pattern; repeatable
        #[arg(long, value_name = "GLOB")]
        include: Vec<String>,
        /// Leave out the tables whose paths below ROOT match this pattern; repeatable
        #[arg(long, value_name = "GLOB")]
        exclude: Vec<String>,
        /// The most to rewrite (50GiB), or when to start no more jobs (90s, 30min, 2h); give one or both
        #[arg(long, value_name = "SIZE|TIME", value_parser = budget)]
        budget: Vec<Budget>,
    },
    /// Draw a table's file sizes, partition skew and clustering, and say which job would help
    Inspect {
        /// A name, a path or a URL
        #[arg(id = "TABLE")]
        table: String,
        /// Judge the clustering by these columns [default: those that the table is clustered by]
        #[arg(long, value_name = "A,B")]
        by: Option<String>,
        /// Write one HTML file instead
        #[arg(long, value_name = "FILE")]
        html: Option<PathBuf>,
    },
    /// Compare two tables, versions or files; exit 7 if their rows differ
    Verify {
        /// A table, TABLE@vN for a version, or a Parquet, CSV or JSON file or folder
        a: String,
        /// Its copy
        b: String,
        /// Show the missing, extra and changed rows, told apart by these columns
        #[arg(long, value_name = "K1,K2")]
        key: Option<String>,
        /// Count and hash by these columns [default: the partition columns]
        #[arg(long, value_name = "A,B", conflicts_with = "key")]
        by: Option<String>,
        /// Show at most this many keys [default: 100]
        #[arg(long, value_name = "N", requires = "key")]
        limit: Option<u32>,
    },
    /// Upsert rows, or apply a change log
    Merge {
        /// A name, a path or a URL
        #[arg(id = "TABLE")]
        table: String,
        /// A Delta table, or a Parquet, CSV or JSON file or folder
        #[arg(long, value_name = "PATH")]
        source: String,
        /// The columns that identify a row
        #[arg(long, value_name = "K1,K2")]
        on: String,
        /// Of several rows for one key, take the one that is highest in this column
        #[arg(long, value_name = "COL")]
        sequence_by: Option<String>,
        /// Source rows that pass this condition delete their key
        #[arg(long, value_name = "PRED")]
        delete_when: Option<String>,
    },
    /// Bring a pipeline's tables up to date
    Backfill(crate::backfill::Arguments),
    /// Serve jobs to clients, and their tasks to workers
    Coordinator(CoordinatorArgs),
    /// Run a coordinator's tasks
    Worker(WorkerArgs),
    /// Show or cancel a coordinator's jobs
    Jobs {
        #[command(subcommand)]
        command: JobsCommand,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Subcommand)]
pub enum JobsCommand {
    /// Running jobs, and the last thousand that ended
    List,
    /// One job's state
    Show { id: String },
    /// Follow a job to its end, and exit as it does
    Watch { id: String },
    /// Stop a job; its table stays unchanged unless it has already committed
    Cancel { id: String },
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub struct Common {
    /// The name t means URL/t, and db.t means URL/db/t
    #[arg(long, global = true, env = "DREDGE_WAREHOUSE", value_name = "URL", default_value = ".")]
    pub warehouse: String,
    /// Name one table; repeatable
    #[arg(long, global = true, env = "DREDGE_TABLE", value_name = "NAME=URL")]
    pub table: Vec<String>,
    /// Change a setting, as SQL's SET does; repeatable
    #[arg(long, global = true, env = "DREDGE_SET", value_name = "KEY=VALUE")]
    pub set: Vec<String>,
    /// Of standard output
    #[arg(long, global = true, env = "DREDGE_FORMAT", default_value = "table")]
    pub format: Format,
    /// Write the last statement's rows to a .parquet, .csv or .json file
    #[arg(long, global = true, env = "DREDGE_OUTPUT", value_name = "FILE")]
    pub output: Option<String>,
    /// Print the plan, and write nothing
    #[arg(long, global = true, env = "DREDGE_DRY_RUN", value_parser = clap::builder::BoolishValueParser::new())]
    pub dry_run: bool,
    /// Make the job resumable, and apply it only once
    #[arg(long, global = true, env = "DREDGE_JOB_ID", value_name = "ID")]
    pub job_id: Option<String>,
    /// What jobs may hold in memory [default: three quarters of the machine's or the container's]
    #[arg(long, global = true, env = "DREDGE_MEMORY", value_name = "SIZE", value_parser = parse_size)]
    pub memory: Option<u64>,
    /// For decoding, encoding and queries [default: the machine's or the container's processors]
    #[arg(long, global = true, env = "DREDGE_THREADS", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    pub threads: Option<u16>,
    /// For what does not fit in memory [default: the system's temporary folder]
    #[arg(long, global = true, env = "DREDGE_SPILL_DIR", value_name = "DIR")]
    pub spill_dir: Option<PathBuf>,
    /// Run on that cluster (http://host:port, or several split by commas), not in this process
    #[arg(long, global = true, env = "DREDGE_COORDINATOR", value_name = "URL")]
    pub coordinator: Option<String>,
    /// Of standard error
    #[arg(long, global = true, env = "DREDGE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
    /// How much to log [default: info for a coordinator, a worker or JSON logs, else warn]
    #[arg(long, global = true, env = "DREDGE_LOG_LEVEL", value_name = "LEVEL")]
    pub log_level: Option<LogLevel>,
    #[command(flatten)]
    pub tls: TlsArgs,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Table,
    /// One object for each row, on a line of its own
    Json,
    Csv,
}

#[derive(Clone, Copy)]
pub enum Budget {
    Bytes(u64),
    Seconds(f64),
}

fn budget(text: &str) -> Result<Budget> {
    match (parse_size(text), parse_time(text)) {
        (Ok(_), Ok(_)) if let Some(number) = text.strip_suffix(['m', 'M']) => {
            fail!(Request, "write {number}min for minutes, or {number}MiB for a size")
        }
        (Ok(bytes), _) => Ok(Budget::Bytes(bytes)),
        (_, Ok(time)) => Ok(Budget::Seconds(time.as_secs_f64())),
        _ => fail!(Request, "write a size like 50GiB, or a time like 90s, 30min or 2h"),
    }
}

/// A script may open with a `--` comment, but a mistyped flag must not pass for one.
fn statements(text: &str) -> Result<String> {
    if text.starts_with('-') && !text.contains('\n') {
        fail!(Request, "there is no such flag");
    }
    Ok(text.into())
}

/// The text of a file that an argument names, in any Unicode encoding.
pub fn read_text(file: &Path) -> Result<String> {
    let text = std::fs::File::open(file).and_then(as_utf8).and_then(std::io::read_to_string);
    text.map_err(|error| Error::new(Kind::Request, format!("cannot read {}: {error}", file.display())))
}

/// Reads `NAME=VALUE` arguments. One argument, as in a variable, may hold several, split by commas.
pub fn pairs(flag: &str, arguments: &[String]) -> Result<Vec<(String, String)>> {
    let mut pairs: Vec<(String, String)> = Vec::new();
    for argument in arguments.iter().filter(|argument| !argument.is_empty()) {
        let first = pairs.len();
        for piece in argument.split(',') {
            let is_name =
                |name: &str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "._-".contains(c));
            match (piece.split_once('=').filter(|(name, _)| is_name(name.trim())), pairs[first..].last_mut()) {
                (Some((name, value)), _) => pairs.push((name.trim().into(), value.into())),
                (None, Some((_, value))) => *value += &format!(",{piece}"),
                (None, None) => fail!(Request, "{flag} takes NAME=VALUE"),
            }
        }
    }
    Ok(pairs)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_comma_splits_only_before_another_name() {
        let pairs = super::pairs("--table", &["a=/x,y/p=1,b=s3://z".into()]).unwrap();
        assert_eq!(pairs, [("a".into(), "/x,y/p=1".into()), ("b".into(), "s3://z".into())]);
    }
}
