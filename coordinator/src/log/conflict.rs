//! Whether a job may still commit after another commit got in first. These are Delta's rules,
//! sharpened by statistics. Nothing here does I/O.

use super::Commit;
use dredge_common::schema::Shape;
use dredge_common::storage::decode_path;
use dredge_common::{Error, Kind, Result, stats};
use dredge_proto::Filter;
use std::collections::HashSet;

/// What a job's result rests on.
pub struct Premises<'a> {
    pub shape: &'a Shape,
    pub creates_table: bool,
    /// Rows whose arrival would change the result.
    pub filter: Option<&'a Filter>,
    /// The level is WriteSerializable, not Serializable.
    pub passes_blind_appends: bool,
    /// The decoded paths of the files that must still be in the table.
    pub files: HashSet<String>,
    /// The transaction ids that the job reads or sets.
    pub app_ids: Vec<&'a str>,
    pub domains: Vec<&'a str>,
}

/// The error for losing to `winner`, which `did` something to `files`.
pub fn lost(winner: &Commit, did: &str, files: &[&str]) -> Error {
    const SHOWN: usize = 5;
    let info = winner.info();
    let by = info["engineInfo"].as_str().map(|engine| format!(" by {engine}")).unwrap_or_default();
    let mut names = files.iter().take(SHOWN).map(|path| decode_path(path)).collect::<Vec<_>>().join(", ");
    if files.len() > SHOWN {
        names += &format!(" and {} more", files.len() - SHOWN);
    }
    let operation = info["operation"].as_str().unwrap_or("a commit");
    let colon = if files.is_empty() { "" } else { ": " };
    Error::new(
        Kind::Conflict,
        format!("conflict with version {} ({operation}{by}), which {did}{colon}{names}", winner.version),
    )
}

pub fn check(premises: &Premises, winner: &Commit) -> Result<()> {
    let refuse = |did: &str, files: &[&str]| Err(lost(winner, did, files));
    if premises.creates_table {
        return refuse("created the table", &[]);
    }
    for action in &winner.actions {
        if action.protocol.is_some() || action.meta_data.is_some() {
            return refuse("changed the table's schema, properties or protocol", &[]);
        } else if let Some(txn) = action.txn.as_ref().filter(|txn| premises.app_ids.contains(&txn.app_id.as_str())) {
            return refuse(&format!("also wrote as the application '{}'", txn.app_id), &[]);
        } else if let Some(domain) =
            action.domain_metadata.as_ref().filter(|domain| premises.domains.contains(&domain.domain.as_str()))
        {
            return refuse(&format!("also changed {}", domain.domain), &[]);
        }
    }
    let removed: Vec<&str> = winner
        .removes()
        .map(|remove| remove.path.as_str())
        .filter(|path| premises.files.contains(&decode_path(path)))
        .collect();
    if !removed.is_empty() {
        return refuse("changed or removed files that this job read", &removed);
    }
    let matters = |add: &&std::sync::Arc<dredge_proto::Add>| {
        add.data_change && premises.filter.is_some_and(|filter| stats::may_pass(filter, add, premises.shape))
    };
    let added: Vec<&str> = winner.adds().filter(matters).map(|add| add.path.as_str()).collect();
    if !(added.is_empty() || premises.passes_blind_appends && winner.info()["isBlindAppend"] == true) {
        return refuse("added files that may hold rows this job should have seen", &added);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use dredge_common::schema::{Field, Schema, Type};
    use dredge_proto::{Layout, Value};

    fn verdict(filter: Option<Filter>, winner: &str) -> Result<()> {
        let shape =
            Shape::new(&Layout { schema: Schema(vec![Field::new("k", Type::Long)]).to_json(), ..Layout::default() })
                .unwrap();
        let files = ["a b".to_string()].into();
        let premises = Premises {
            shape: &shape,
            creates_table: false,
            filter: filter.as_ref(),
            passes_blind_appends: false,
            files,
            app_ids: vec!["app"],
            domains: vec![],
        };
        check(&premises, &Commit { version: 7, actions: super::super::commit::parse_lines(winner.as_bytes()).unwrap() })
    }

    fn append(low: i64, high: i64, data_change: bool) -> String {
        let stats = serde_json::json!({"minValues": {"k": low}, "maxValues": {"k": high}}).to_string();
        serde_json::json!({"add": {"path": "new", "size": 1, "dataChange": data_change, "stats": stats}}).to_string()
    }

    #[test]
    fn an_append_matters_only_if_it_may_match() {
        let keys = || Some(Filter::Within(vec!["k".into()], vec![(Value::Int(5), Value::Int(5))]));
        assert!(verdict(keys(), &append(6, 9, true)).is_ok());
        assert!(verdict(keys(), &append(1, 9, false)).is_ok());
        assert!(verdict(None, &append(1, 9, true)).is_ok());
        let error = verdict(keys(), &append(1, 9, true)).unwrap_err();
        assert!(error.message.contains("version 7") && error.message.ends_with(": new"), "{error}");
    }

    #[test]
    fn losing_a_read_file_a_schema_or_a_transaction_always_matters() {
        assert!(verdict(None, r#"{"remove":{"path":"other"}}"#).is_ok());
        for winner in
            [r#"{"remove":{"path":"a%20b"}}"#, r#"{"metaData":{"id":"x"}}"#, r#"{"txn":{"appId":"app","version":1}}"#]
        {
            assert_eq!(verdict(None, winner).unwrap_err().kind, Kind::Conflict, "{winner}");
        }
    }
}
