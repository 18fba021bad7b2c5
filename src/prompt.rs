//! `dredge sql` at a terminal: a prompt with history and multi-line input.

use crate::args::Common;
use crate::{logs, progress};
use dredge_common::control::Control;
use dredge_common::{Error, Kind, Result, fail};
use dredge_coordinator::sql::{self, Statement};
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::validate::{ValidationContext, ValidationResult, Validator};
use rustyline::{Behavior, Config, Editor};
use std::path::PathBuf;

const HISTORY_ENTRIES: usize = 1000;

/// Makes Enter start another line until the statement has ended.
struct Lines;

impl Validator for Lines {
    fn validate(&self, context: &mut ValidationContext) -> rustyline::Result<ValidationResult> {
        let is_ready = is_farewell(context.input()) || is_complete(context.input());
        Ok(if is_ready { ValidationResult::Valid(None) } else { ValidationResult::Incomplete })
    }
}

impl rustyline::completion::Completer for Lines {
    type Candidate = String;
}

impl rustyline::hint::Hinter for Lines {
    type Hint = String;
}

impl rustyline::highlight::Highlighter for Lines {}

impl rustyline::Helper for Lines {}

fn is_farewell(text: &str) -> bool {
    ["quit", "exit", "\\q"].iter().any(|word| text.trim().trim_end_matches(';').eq_ignore_ascii_case(word))
}

/// Whether a further word would start a new statement. Asking the tokenizer gets semicolons in strings
/// and comments right.
fn is_complete(text: &str) -> bool {
    match (sql::split(text), sql::split(&format!("{text}\nx"))) {
        (Ok(statements), Ok(continued)) => continued.len() > statements.len(),
        (Err(error), _) | (_, Err(error)) => !["Unterminated", "EOF"].iter().any(|open| error.message.contains(open)),
    }
}

/// Whether the entry ends in a statement that matters only to later ones.
fn ends_in_preparation(entry: &str) -> bool {
    let last = sql::split(entry).unwrap_or_default().pop();
    last.is_some_and(|source| matches!(sql::parse(&source), Ok(Statement::Set(..) | Statement::CreateView { .. })))
}

fn history_file() -> Option<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    let folder = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("dredge");
    std::fs::create_dir_all(&folder).ok().map(|()| folder.join("history"))
}

/// Nothing needs tidying while the prompt waits, so SIGTERM then ends the process at once.
fn read(editor: &mut Editor<Lines, FileHistory>) -> rustyline::Result<String> {
    // SAFETY: the handler that is put back is the one that was there.
    let handler = unsafe { libc::signal(libc::SIGTERM, libc::SIG_DFL) };
    let entry = editor.readline("dredge> ");
    unsafe { libc::signal(libc::SIGTERM, handler) };
    entry
}

/// Hands each entry to `execute`, until the user leaves. An entry that fails or is interrupted ends only itself.
pub fn run(common: &Common, control: &Control, mut execute: impl FnMut(&str) -> Result<()>) -> Result<()> {
    if common.job_id.is_some() || common.output.is_some() {
        fail!(Request, "--job-id and --output need a script: give the SQL as an argument, or with -f FILE");
    }
    let unusable = |error| Error::new(Kind::Storage, format!("cannot use the terminal: {error}"));
    let config = Config::builder().behavior(Behavior::PreferTerm).history_ignore_space(true);
    let config = config.max_history_size(HISTORY_ENTRIES).map_err(unusable)?.build();
    let mut editor: Editor<Lines, FileHistory> = Editor::with_config(config).map_err(unusable)?;
    editor.set_helper(Some(Lines));
    // The prompt works without a history, as in a read-only home.
    let history = history_file();
    let _ = history.as_ref().map(|file| editor.load_history(file));
    logs::note("End a statement with ;  Ctrl-C stops it, and Ctrl-D leaves.");
    loop {
        let entry = match read(&mut editor) {
            Ok(entry) if is_farewell(&entry) => return Ok(()),
            Ok(entry) => entry,
            Err(ReadlineError::Eof) => return Ok(()),
            Err(ReadlineError::Interrupted) => continue,
            Err(error) => return Err(unusable(error)),
        };
        let _ = editor.add_history_entry(&entry);
        let _ = history.as_ref().map(|file| editor.append_history(file));
        let result = execute(&entry);
        control.begin("", 0);
        progress::clear();
        match result {
            Err(error) => logs::failure(&error, None),
            Ok(()) if common.coordinator.is_some() && ends_in_preparation(&entry) => {
                logs::warning("on a cluster, a setting or a view lasts only to the end of its entry; use --set")
            }
            Ok(()) => {}
        }
        control.forgive(libc::SIGINT as u8);
        control.check()?;
    }
}
