//! One of the two things that `dredge verify` compares, pinned so that every query reads the same rows.

use crate::Session;
use crate::log::{Log, Snapshot};
use crate::merge::relation_at;
use crate::sql::quote;
use dredge_common::Result;
use dredge_common::schema::Schema;

pub struct Side {
    /// As it goes after FROM.
    pub relation: String,
    pub partition_columns: Vec<String>,
    /// Its columns have no types of their own.
    pub is_text: bool,
}

/// Reads `name@v12`.
fn versioned(text: &str) -> Option<(&str, u64)> {
    let (name, version) = text.rsplit_once("@v")?;
    Some((name, version.parse().ok()?))
}

impl Side {
    pub fn find(session: &Session, argument: &str) -> Result<Self> {
        let (name, version) = versioned(argument).map_or((argument, None), |(name, version)| (name, Some(version)));
        let root = session.locate(&session.table_argument(name)?)?;
        if version.is_some() || (root.stat()?.is_none() && Log::new(&root).exists()?) {
            let snapshot = Snapshot::required(&root, version)?;
            return Ok(Self {
                relation: format!("delta.{} VERSION AS OF {}", quote(&root.to_string()), snapshot.version),
                partition_columns: snapshot.definition.metadata.partition_columns.clone(),
                is_text: false,
            });
        }
        let relation = relation_at(session, name)?;
        Ok(Self { is_text: !relation.starts_with("parquet."), relation, partition_columns: Vec::new() })
    }

    pub fn schema(&self, session: &mut Session) -> Result<Schema> {
        Schema::from_arrow(session.query(&format!("SELECT * FROM {} LIMIT 0", self.relation))?.0.fields())
    }
}
