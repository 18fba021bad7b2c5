//! The pipeline file. Reading it touches no storage.

use super::references::{Reference, references};
use super::yaml::{Document, Entries, Text, label};
use crate::ingest::{Expectation, Landing, OnFail};
use crate::log::properties;
use crate::sql::{self, Source, Statement, TableName};
use dredge_common::{Result, fail};
use marked_yaml::Node;

const KINDS: [&str; 3] = ["from", "sql", "apply_changes"];
const OPTIONS: [&str; 6] = ["expect", "partition_by", "zorder_by", "cluster_by", "properties", "comment"];
const CHANGE_KEYS: [&str; 6] = ["from", "keys", "sequence_by", "delete_when", "except", "scd_type"];

#[derive(Debug)]
pub struct Pipeline {
    pub document: Document,
    pub warehouse: Option<Text>,
    pub tables: Vec<Table>,
}

#[derive(Debug)]
pub struct Table {
    pub name: Text,
    pub kind: TableKind,
    /// The tables that it reads.
    pub reads: Vec<Reference>,
    pub expect: Vec<Check>,
    pub partition_by: Vec<Text>,
    pub zorder_by: Vec<Text>,
    pub cluster_by: Vec<Text>,
    pub properties: Vec<(String, String)>,
    pub comment: Option<String>,
}

#[derive(Debug)]
pub enum TableKind {
    Ingest(Box<Landing>),
    /// Without a final semicolon.
    Sql(Text),
    Changes(Box<ChangeLog>),
}

#[derive(Debug)]
pub struct ChangeLog {
    pub keys: Vec<Text>,
    pub sequence_by: Text,
    pub delete_when: Option<Text>,
    pub except: Vec<Text>,
    pub keeps_history: bool,
}

#[derive(Debug)]
pub struct Check {
    pub name: String,
    pub condition: Text,
    pub on_fail: OnFail,
}

pub fn values(texts: &[Text]) -> Vec<String> {
    texts.iter().map(|text| text.value.clone()).collect()
}

impl Table {
    pub fn table_name(&self) -> TableName {
        TableName::from_text(&self.name.value)
    }

    pub fn quarantine_name(&self) -> String {
        format!("{}_quarantine", self.name.value)
    }

    pub fn quarantine_table(&self) -> TableName {
        TableName::from_text(&self.quarantine_name())
    }

    /// Whether rows may be set aside.
    pub fn quarantines(&self) -> bool {
        self.expect.iter().any(|check| check.on_fail == OnFail::Quarantine)
            || matches!(&self.kind, TableKind::Ingest(landing) if landing.quarantines())
    }

    /// Whether its files are to be clustered.
    pub fn is_ordered(&self) -> bool {
        !self.zorder_by.is_empty() || !self.cluster_by.is_empty()
    }

    pub fn expectations(&self) -> Vec<Expectation> {
        let plain = |check: &Check| Expectation {
            name: check.name.clone(),
            check: check.condition.value.clone(),
            on_fail: check.on_fail,
        };
        self.expect.iter().map(plain).collect()
    }
}

/// One statement or condition, cut before its semicolon so that it can stand within brackets.
pub fn embeddable(text: &str) -> Result<String> {
    let sources = sql::split(text)?;
    let [source] = &sources[..] else { fail!(Request, "there must be exactly one query or condition here") };
    let is_whole = |head: &&str| Source::single(head).is_ok_and(|head| head.canonical() == source.canonical());
    // A semicolon in a comment does not end anything, but cutting there loses only that comment.
    Ok(text.match_indices(';').map(|(at, _)| &text[..at]).find(is_whole).unwrap_or(text).into())
}

impl Pipeline {
    pub fn parse(name: &str, text: &str) -> Result<Self> {
        let document = Document::new(name, text);
        let root = document.parse()?;
        let entries = document.known_entries(&label("pipeline", &root), &root, &["warehouse", "tables"])?;
        let Some((key, tables)) = entries.get("tables") else {
            return Err(document.error(1, "a pipeline needs `tables`"));
        };
        let read = |(name, node): &(Text, &Node)| table(&document, name, node);
        let tables: Vec<Table> = document.entries(key, tables)?.0.iter().map(read).collect::<Result<_>>()?;
        if tables.is_empty() {
            return Err(document.error(key.line, "`tables` is empty"));
        }
        Ok(Self { warehouse: document.optional(&entries, "warehouse")?, tables, document })
    }
}

fn table(document: &Document, name: &Text, node: &Node) -> Result<Table> {
    let is_plain = |part: &str| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
    if !name.value.split('.').all(is_plain) {
        let message = format!("`{}` cannot name a table: use letters, digits, _ and -, or db.table", name.value);
        return Err(document.error(name.line, message));
    }
    let entries = document.known_entries(name, node, &[&KINDS[..], &OPTIONS].concat())?;
    let kinds: Vec<_> = KINDS.iter().filter_map(|kind| entries.get(kind)).collect();
    let [(key, definition)] = kinds[..] else {
        let line = kinds.iter().map(|(key, _)| key.line).max().unwrap_or(name.line);
        return Err(document.error(line, format!("`{}` needs exactly one of: {}", name.value, KINDS.join(", "))));
    };
    let (kind, reads) = match key.value.as_str() {
        "from" => (landing(document, key, definition)?, Vec::new()),
        "sql" => query(document, document.text(key, definition)?)?,
        _ => change_log(document, key, definition)?,
    };
    let table = Table {
        name: name.clone(),
        kind,
        reads,
        expect: checks(document, &entries)?,
        partition_by: document.names(&entries, "partition_by")?,
        zorder_by: document.names(&entries, "zorder_by")?,
        cluster_by: document.names(&entries, "cluster_by")?,
        properties: table_properties(document, &entries)?,
        comment: document.optional(&entries, "comment")?.map(|comment| comment.value),
    };
    match table.cluster_by.first().filter(|_| !(table.partition_by.is_empty() && table.zorder_by.is_empty())) {
        Some(column) => {
            Err(document.error(column.line, "`cluster_by` goes with neither `partition_by` nor `zorder_by`"))
        }
        None => Ok(table),
    }
}

fn query(document: &Document, text: Text) -> Result<(TableKind, Vec<Reference>)> {
    let read = || {
        let sql = embeddable(&text.value)?;
        let source = Source::single(&sql)?;
        let Statement::Query(query) = sql::parse(&source)? else {
            fail!(Request, "`sql` takes a query, such as SELECT")
        };
        Ok((sql, references(&source, &query)))
    };
    let (sql, mut reads) = read().map_err(|error| document.placed_in_sql(&text, error))?;
    reads.iter_mut().for_each(|read| read.line = document.line_within(&text, read.line, read.column));
    let mut text = text;
    text.value = sql;
    Ok((TableKind::Sql(text), reads))
}

fn landing(document: &Document, key: &Text, node: &Node) -> Result<TableKind> {
    let entries = document.entries(key, node)?;
    let is_option = |name: &Text| !["path", "format"].contains(&name.value.as_str());
    let path = document.required(key, &entries, "path")?;
    let format = document.required(key, &entries, "format")?;
    let mut landing = Landing::new(path.value, &format.value).map_err(|error| document.placed(format.line, error))?;
    for (name, value) in entries.0.iter().filter(|(name, _)| is_option(name)) {
        // A tab or an empty text is a proper value here.
        let value = value.as_scalar().map_or_else(|| document.text(name, value), |scalar| Ok(scalar.into()))?;
        landing.set(&name.value, &value.value).map_err(|error| document.placed(name.line, error))?;
    }
    Ok(TableKind::Ingest(landing.into()))
}

fn change_log(document: &Document, key: &Text, node: &Node) -> Result<(TableKind, Vec<Reference>)> {
    let entries = document.known_entries(key, node, &CHANGE_KEYS)?;
    let from = document.required(key, &entries, "from")?;
    let name = TableName::from_text(&from.value);
    let changes = ChangeLog {
        keys: document.names(&entries, "keys")?,
        sequence_by: document.required(key, &entries, "sequence_by")?,
        delete_when: document.optional(&entries, "delete_when")?.map(|text| condition(document, text)).transpose()?,
        except: document.names(&entries, "except")?,
        keeps_history: match document.optional(&entries, "scd_type")? {
            Some(kind) if !["1", "2"].contains(&kind.value.as_str()) => {
                return Err(document.error(kind.line, "`scd_type` is 1 for the current rows, or 2 for their history"));
            }
            kind => kind.is_some_and(|kind| kind.value == "2"),
        },
    };
    if changes.keys.is_empty() {
        return Err(document.error(key.line, "`apply_changes` needs `keys`"));
    }
    Ok((TableKind::Changes(changes.into()), vec![Reference { name, line: from.line, column: 1, is_direct: true }]))
}

fn condition(document: &Document, mut text: Text) -> Result<Text> {
    text.value = embeddable(&text.value).map_err(|error| document.placed_in_sql(&text, error))?;
    Ok(text)
}

fn checks(document: &Document, table: &Entries) -> Result<Vec<Check>> {
    let Some((key, node)) = table.get("expect") else { return Ok(Vec::new()) };
    let Some(items) = node.as_sequence() else {
        return Err(document.error(key.line, "`expect` takes a list, as in `- {name: positive, check: amount > 0}`"));
    };
    let mut checks: Vec<Check> = Vec::new();
    for item in items.iter() {
        let what = label("expect", item);
        let entries = document.known_entries(&what, item, &["name", "check", "on_fail"])?;
        let name = document.required(&what, &entries, "name")?;
        if checks.iter().any(|check| check.name == name.value) {
            return Err(document.error(name.line, format!("two expectations are called `{}`", name.value)));
        }
        let action = document.optional(&entries, "on_fail")?;
        let on_fail = match action.as_ref().map(|action| action.value.to_lowercase()).as_deref() {
            None | Some("fail") => OnFail::Fail,
            Some("drop") => OnFail::Drop,
            Some("quarantine") => OnFail::Quarantine,
            Some("warn") => OnFail::Warn,
            Some(other) => {
                let message = format!("`on_fail` is fail, drop, quarantine or warn, not `{other}`");
                return Err(document.error(action.map_or(name.line, |action| action.line), message));
            }
        };
        let condition = condition(document, document.required(&what, &entries, "check")?)?;
        checks.push(Check { name: name.value, condition, on_fail });
    }
    Ok(checks)
}

fn table_properties(document: &Document, table: &Entries) -> Result<Vec<(String, String)>> {
    let Some((key, node)) = table.get("properties") else { return Ok(Vec::new()) };
    let property = |(name, value): &(Text, &Node)| {
        let value = document.text(name, value)?.value;
        let proper =
            properties::checked_name(&name.value, &value).map_err(|error| document.placed(name.line, error))?;
        Ok((proper, value))
    };
    document.entries(key, node)?.0.iter().map(property).collect()
}
