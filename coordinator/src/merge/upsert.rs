//! `dredge merge`: an upsert, or a change log, as the MERGE that applies it.

use crate::Session;
use crate::log::{Log, Snapshot};
use crate::scan::PlainFiles;
use crate::sql::{TableName, parse_column_list, quote};
use dredge_common::{Result, fail};
use dredge_proto::Format;

pub struct Upsert {
    pub table: TableName,
    /// A Delta table, a file or a folder.
    pub source: String,
    pub keys: String,
    /// Of several rows for a key, the one that is highest here counts.
    pub sequence_by: Option<String>,
    /// A condition on a source row.
    pub delete_when: Option<String>,
}

fn quoted(path: &[String]) -> String {
    path.iter().map(|name| quote(name)).collect::<Vec<_>>().join(".")
}

/// The table or the files that a command's argument names, as they go after FROM.
pub fn relation_at(session: &Session, source: &str) -> Result<String> {
    let address = session.options.tables.get(&source.to_lowercase()).map_or(source, String::as_str);
    let location = session.resources.stores.locate(address)?;
    if location.stat()?.is_none() && Log::new(&location).exists()? {
        return Ok(format!("delta.{}", quote(address)));
    }
    let name = PlainFiles::find(&location, Format::Json)?.first_name().to_lowercase();
    let format = match name.trim_end_matches(".gz").rsplit('.').next() {
        Some("parquet" | "pq") => "parquet",
        Some("csv" | "tsv") => "csv",
        Some("json" | "jsonl" | "ndjson") => "json",
        _ => fail!(
            Request,
            "cannot tell the format of {name}: a source is a Delta table, or files that end in .parquet, .csv or .json"
        ),
    };
    Ok(format!("{format}.{}", quote(address)))
}

impl Upsert {
    /// The statement to run in `session`.
    pub fn to_sql(&self, session: &mut Session) -> Result<String> {
        let root = session.locate(&self.table)?;
        let table = Snapshot::required(&root, None)?.definition.clone();
        session.text_types = table.shape.schema.clone();
        let (keys, sequence) =
            (parse_column_list(&self.keys)?, parse_column_list(self.sequence_by.as_deref().unwrap_or_default())?);
        if keys.is_empty() || sequence.len() > 1 {
            fail!(Request, "--on takes one or more columns, and --sequence-by one");
        }
        keys.iter().try_for_each(|key| table.shape.resolve(key).map(drop).map_err(|error| error.within("--on")))?;
        // Rows are told apart, and put in order, by the values that the table would hold.
        let typed = |prefix: &str, path: &Vec<String>| match table.shape.resolve(path) {
            Ok((_, field)) if !field.kind.is_nested() => format!("CAST({prefix}{} AS {})", quoted(path), field.kind),
            _ => format!("{prefix}{}", quoted(path)),
        };
        let each_key = |text: &dyn Fn(&Vec<String>) -> String, separator| {
            keys.iter().map(text).collect::<Vec<_>>().join(separator)
        };
        let is_deletion =
            self.delete_when.as_ref().map_or("false".into(), |condition| format!("(\n{condition}\n) IS TRUE"));
        let order =
            sequence.first().map(|path| format!("ORDER BY {} DESC NULLS LAST, __dredge_delete DESC", typed("", path)));
        let ranked = format!(
            "SELECT *, row_number() OVER (PARTITION BY {} {}) AS __dredge_rank\nFROM (SELECT *, {is_deletion} AS __dredge_delete FROM {})",
            each_key(&|key| typed("", key), ", "),
            order.as_deref().unwrap_or_default(),
            relation_at(session, &self.source)?
        );
        let keeps = if order.is_some() {
            "__dredge_rank = 1".into()
        } else {
            let values = each_key(&|key| format!("{}, {}", serde_json::json!(key.join(".")), quoted(key)), ", ");
            format!(
                "dredge_check(true, __dredge_rank = 1, 'multiple source rows have one key, and no --sequence-by chooses among them', {values})"
            )
        };
        let source = format!("SELECT * FROM ({ranked}) WHERE {keeps}");
        // A table that keeps the sequence also ignores an event older than its row.
        let is_newer = match sequence.first().filter(|path| table.shape.resolve(path).is_ok()) {
            Some(path) => format!("(t.{0} IS NULL OR {1} >= t.{0})", quoted(path), typed("s.", path)),
            None => "true".into(),
        };
        let on = each_key(&|key| format!("t.{} <=> {}", quoted(key), typed("s.", key)), " AND ");
        let mut sql = format!("MERGE INTO delta.{} t\nUSING ({source}) s\nON {}\n", quote(&root.to_string()), on);
        if self.delete_when.is_some() {
            sql += &format!("WHEN MATCHED AND s.__dredge_delete AND {is_newer} THEN DELETE\n");
        }
        Ok(sql
            + &format!(
                "WHEN MATCHED AND {is_newer} THEN UPDATE SET *\nWHEN NOT MATCHED AND NOT s.__dredge_delete THEN INSERT *"
            ))
    }
}
