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

fn names(list: &str) -> Result<Vec<String>> {
    let whole = |path: Vec<String>| path.iter().map(|name| quote(name)).collect::<Vec<_>>().join(".");
    Ok(parse_column_list(list)?.into_iter().map(whole).collect())
}

impl Upsert {
    fn relation(&self, session: &Session) -> Result<String> {
        let address = session.options.tables.get(&self.source.to_lowercase()).unwrap_or(&self.source);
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

    /// The statement to run in `session`.
    pub fn to_sql(&self, session: &mut Session) -> Result<String> {
        let root = session.locate(&self.table)?;
        let table = Snapshot::required(&root, None)?.definition.clone();
        session.csv_types = table.shape.schema.clone();
        let (keys, sequence) = (names(&self.keys)?, names(self.sequence_by.as_deref().unwrap_or_default())?);
        if keys.is_empty() || sequence.len() > 1 {
            fail!(Request, "--on takes one or more columns, and --sequence-by one");
        }
        let is_deletion =
            self.delete_when.as_ref().map_or("false".into(), |condition| format!("(\n{condition}\n) IS TRUE"));
        let mut source = format!("SELECT *, {is_deletion} AS __dredge_delete FROM {}", self.relation(session)?);
        let mut is_newer = "true".to_string();
        if let Some(sequence) = sequence.first() {
            let order =
                format!("PARTITION BY {} ORDER BY {sequence} DESC NULLS LAST, __dredge_delete DESC", keys.join(", "));
            source = format!(
                "SELECT * FROM (SELECT *, row_number() OVER ({order}) AS __dredge_rank FROM ({source})) WHERE __dredge_rank = 1"
            );
            // A table that keeps the sequence also ignores an event older than its row.
            if table.shape.resolve(&parse_column_list(sequence)?[0]).is_ok() {
                is_newer = format!("(t.{sequence} IS NULL OR s.{sequence} >= t.{sequence})");
            }
        }
        let on: Vec<String> = keys.iter().map(|key| format!("t.{key} <=> s.{key}")).collect();
        let mut sql =
            format!("MERGE INTO delta.{} t\nUSING ({source}) s\nON {}\n", quote(&root.to_string()), on.join(" AND "));
        if self.delete_when.is_some() {
            sql += &format!("WHEN MATCHED AND s.__dredge_delete AND {is_newer} THEN DELETE\n");
        }
        Ok(sql
            + &format!(
                "WHEN MATCHED AND {is_newer} THEN UPDATE SET *\nWHEN NOT MATCHED AND NOT s.__dredge_delete THEN INSERT *"
            ))
    }
}
