//! Where landing files are, and how to read them.

use super::columns::Inferred;
use crate::Session;
use crate::scan::PlainFiles;
use crate::sql::parse_schema;
use dredge_common::schema::Schema;
use dredge_common::settings::suggestion;
use dredge_common::storage::{Entry, Location};
use dredge_common::{Error, Kind, Result, fail, units};
use dredge_proto::{Dialect, Format};

const OPTIONS: [&str; 15] = [
    "schema",
    "evolve",
    "extra_columns",
    "file_column",
    "on_malformed",
    "pattern",
    "header",
    "delimiter",
    "skip_rows",
    "encoding",
    "date_order",
    "decimal_comma",
    "null_value",
    "max_files",
    "max_bytes",
];

#[derive(Debug, Clone)]
pub struct Landing {
    /// A folder, a file, or a pattern with `*`.
    pub path: String,
    /// These two bound a batch, which has at least one file.
    pub max_files: Option<usize>,
    pub max_bytes: Option<u64>,
    /// Only these files below `path`, unless it is empty.
    pub(crate) files: Vec<String>,
    /// Loads files whether or not they were loaded before.
    pub(crate) reloads: bool,
    pub(super) format: Format,
    pub(super) dialect: Dialect,
    pub(super) schema: Option<Schema>,
    pub(super) evolves: bool,
    pub(super) file_column: Option<String>,
    /// A file must fit one, unless there are none.
    patterns: Vec<glob::Pattern>,
    pub(super) inferred: Inferred,
}

/// What editors, browsers and copying tools leave beside a file, or write before they rename it.
fn is_leftover(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path).to_lowercase();
    let endings = [".tmp", ".part", ".partial", ".filepart", ".crdownload", "._copying_", "~"];
    name.starts_with("~$")
        || ["thumbs.db", "desktop.ini"].contains(&name.as_str())
        || endings.iter().any(|end| name.ends_with(end))
}

/// `*.{csv,tsv}` as one pattern for each choice.
fn spread(pattern: &str) -> Vec<String> {
    match pattern.split_once('{').and_then(|(before, rest)| Some((before, rest.split_once('}')?))) {
        Some((before, (choices, after))) => {
            choices.split(',').flat_map(|choice| spread(&format!("{before}{choice}{after}"))).collect()
        }
        None => vec![pattern.into()],
    }
}

impl Landing {
    pub fn new(path: impl Into<String>, format: &str) -> Result<Self> {
        let format = match format.to_lowercase().as_str() {
            "json" | "jsonl" | "ndjson" => Format::Json,
            "csv" | "tsv" => Format::Csv { header: true, skips_empty_rows: true },
            "parquet" => Format::Parquet,
            _ => fail!(Request, "there is no format '{format}'; use json, csv or parquet"),
        };
        Ok(Self {
            path: path.into(),
            max_files: None,
            max_bytes: None,
            files: Vec::new(),
            reloads: false,
            format,
            dialect: Dialect { is_landing: true, ..Dialect::default() },
            schema: None,
            evolves: false,
            file_column: None,
            patterns: Vec::new(),
            inferred: Inferred::default(),
        })
    }

    pub fn quarantines(&self) -> bool {
        self.dialect.keeps_malformed
    }

    /// Takes an option by its own name, or by Spark's.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let wrong = |wanted: &str| Error::new(Kind::Request, format!("`{key}` takes {wanted}, not '{value}'"));
        let either = |yes: &str, no: &str| match value {
            _ if value.eq_ignore_ascii_case(yes) => Ok(true),
            _ if value.eq_ignore_ascii_case(no) => Ok(false),
            _ => Err(wrong(&format!("{yes} or {no}"))),
        };
        let is_csv = matches!(self.format, Format::Csv { .. });
        let dialect = &mut self.dialect;
        match key.to_lowercase().replace('_', "").as_str() {
            "header" | "delimiter" | "sep" | "skiprows" if !is_csv => fail!(Request, "`{key}` is only for CSV files"),
            "encoding" | "charset" | "dateorder" | "decimalcomma" | "nullvalue" if self.format == Format::Parquet => {
                fail!(Request, "`{key}` is only for CSV and JSON files")
            }
            "schema" => self.schema = Some(parse_schema(value).map_err(|error| error.within("`schema`"))?),
            "evolve" | "mergeschema" => self.evolves = either("true", "false")?,
            "extracolumns" => dialect.ignores_extra_columns = either("ignore", "refuse")?,
            "filecolumn" if value.trim().is_empty() => return Err(wrong("a column's name")),
            "filecolumn" => self.file_column = Some(value.trim().into()),
            "onmalformed" => dialect.keeps_malformed = either("quarantine", "fail")?,
            "pattern" | "pathglobfilter" => {
                let patterns = spread(value).into_iter().map(|pattern| glob::Pattern::new(&pattern));
                self.patterns = patterns.collect::<Result<_, _>>().map_err(|_| wrong("a pattern such as *.csv"))?;
            }
            "header" => self.format = Format::Csv { header: either("true", "false")?, skips_empty_rows: true },
            "delimiter" | "sep" => {
                dialect.delimiter = match value.as_bytes() {
                    b"\\t" | b"tab" => Some(b'\t'),
                    [byte] if !b"\"\r\n".contains(byte) => Some(*byte),
                    _ => return Err(wrong("one ASCII character")),
                }
            }
            "skiprows" => dialect.skip_rows = Some(value.parse().map_err(|_| wrong("a number of lines"))?),
            "encoding" | "charset" => dialect.encoding = Some(dredge_worker::read::encoding(value)?.name().into()),
            "dateorder" => dialect.is_day_first = Some(either("dmy", "mdy")?),
            "decimalcomma" => dialect.has_decimal_comma = either("true", "false")?,
            "nullvalue" => dialect.null_value = Some(value.into()),
            "maxfiles" => {
                self.max_files =
                    Some(value.parse().ok().filter(|count| *count > 0).ok_or_else(|| wrong("a number above 0"))?)
            }
            "maxbytes" => self.max_bytes = Some(units::parse_size(value).map_err(|error| error.within("`max_bytes`"))?),
            // Spark has to be asked for these.
            "inferschema" | "multiline" | "recursivefilelookup" if value.eq_ignore_ascii_case("true") => {}
            "inferschema" | "multiline" | "recursivefilelookup" => return Err(wrong("only true")),
            _ => fail!(
                Request,
                "there is no option `{key}`.{} The options are: {}",
                suggestion(key, OPTIONS),
                OPTIONS.join(", ")
            ),
        }
        Ok(())
    }

    /// The folder, and the files in it that could be loaded, oldest first. An empty file may yet be written.
    pub(super) fn list(&self, session: &Session) -> Result<(Location, Vec<Entry>)> {
        let (folder, mut entries) = PlainFiles::list(&session.resources.stores.locate(&self.path)?, true)?;
        if let Some(absent) = self.files.iter().find(|name| entries.iter().all(|entry| entry.name != **name)) {
            fail!(Request, "there is no file {absent} in {folder}");
        }
        let options =
            glob::MatchOptions { case_sensitive: false, require_literal_separator: true, ..Default::default() };
        let fits = |path: &str, pattern: &glob::Pattern| {
            let name = if pattern.as_str().contains('/') { path } else { path.rsplit('/').next().unwrap_or(path) };
            pattern.matches_with(name, options)
        };
        entries.retain(|entry| {
            entry.size > 0
                && if self.files.is_empty() { !is_leftover(&entry.name) } else { self.files.contains(&entry.name) }
                && (self.patterns.is_empty() || self.patterns.iter().any(|pattern| fits(&entry.name, pattern)))
        });
        entries.sort_by(|a, b| (a.modified, &a.name).cmp(&(b.modified, &b.name)));
        Ok((folder, entries))
    }

    /// How many of these files the next batch takes.
    pub(super) fn batch_length(&self, files: &[Entry]) -> usize {
        let totals = files.iter().scan(0, |total, entry| {
            *total += entry.size;
            Some(*total)
        });
        let fitting = totals.take_while(|total| self.max_bytes.is_none_or(|most| *total <= most)).count();
        fitting.min(self.max_files.unwrap_or(usize::MAX)).max(1).min(files.len())
    }
}
