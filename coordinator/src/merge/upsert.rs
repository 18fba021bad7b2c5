//! `dredge merge`: an upsert, or a change log, as the MERGE that applies it.

use crate::command::single;
use crate::ingest::{Sequence, Sequenced};
use crate::log::{Log, Snapshot, properties};
use crate::scan::PlainFiles;
use crate::sql::{Source, TableName, parse_column_list, quote};
use crate::{Outcome, Session};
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
    /// As [`Session::run`].
    pub fn run(&self, session: &mut Session, mut take: impl FnMut(Outcome, bool) -> Result<()>) -> Result<()> {
        let root = session.locate(&self.table)?;
        let table = Snapshot::required(&root, None)?.definition.clone();
        session.text_types = table.shape.schema.clone();
        let (keys, mut by) =
            (parse_column_list(&self.keys)?, parse_column_list(self.sequence_by.as_deref().unwrap_or_default())?);
        if keys.is_empty() || by.len() > 1 {
            fail!(Request, "--on takes one or more columns, and --sequence-by one");
        }
        keys.iter().try_for_each(|key| table.shape.resolve(key).map(drop).map_err(|error| error.within("--on")))?;
        let delete_when = self.delete_when.as_deref();
        let sequence = Sequence { shape: &table.shape, keys, by: by.pop(), delete_when, keeps_history: false };
        let relation = &relation_at(session, &self.source)?;
        let statement =
            single(sequence.merge(&format!("delta.{}", quote(&root.to_string())), &sequence.latest(relation)))?;
        let forgets = sequence.spans_batches() && properties::txn_retention(&table.metadata)?.is_some();
        if forgets && delete_when.is_some() {
            session
                .warn(format!("{root} has delta.setTransactionRetentionDuration, so deleted keys are not remembered"));
        }
        if forgets || !sequence.spans_batches() {
            return session.run(&statement, take);
        }
        session.memo.take();
        let (source, table) = (Source::single(&statement)?, TableName::Address(root.to_string()));
        take(session.job(&source, &table, &Sequenced { sequence, relation })?, true)
    }
}
