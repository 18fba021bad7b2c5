//! The `.crc` file beside a commit: the table's totals at that version, which Delta Spark starts from
//! and checks its own replay against.

use super::{Commit, Definition, Log, Snapshot};
use dredge_common::Result;
use dredge_proto::{Add, DomainMetadata};
use serde_json::{Value, json};
use std::collections::{BTreeMap, HashSet};

/// `table` is what the commit, which directly follows `base`, makes of it.
fn totals(base: Option<&Snapshot>, commit: &Commit, table: &Definition) -> Value {
    let removed = commit.removes().map(|remove| remove.path.as_str());
    let touched: HashSet<&str> = removed.chain(commit.adds().map(|add| add.path.as_str())).collect();
    let kept = base.into_iter().flat_map(|base| &base.files).filter(|add| !touched.contains(add.path.as_str()));
    let files: Vec<&Add> = kept.chain(commit.adds()).map(AsRef::as_ref).collect();
    let changed = commit.actions.iter().filter_map(|action| action.domain_metadata.as_ref());
    let domains: BTreeMap<&str, &DomainMetadata> =
        (base.into_iter().flat_map(|base| base.domains.values()).chain(changed))
            .map(|domain| (domain.domain.as_str(), domain))
            .collect();
    let metadata = commit.actions.iter().find_map(|action| action.meta_data.as_deref());
    let protocol = commit.actions.iter().find_map(|action| action.protocol.as_ref());
    let mut totals = json!({
        "txnId": commit.info()["txnId"],
        "tableSizeBytes": files.iter().map(|add| add.size).sum::<u64>(),
        "numFiles": files.len(),
        "numMetadata": 1,
        "numProtocol": 1,
        "domainMetadata": domains.values().filter(|domain| !domain.removed).collect::<Vec<_>>(),
        "metadata": metadata.unwrap_or(&table.metadata),
        "protocol": protocol.unwrap_or(&table.protocol),
    });
    if table.has_commit_timestamps() {
        totals["inCommitTimestampOpt"] = commit.info()["inCommitTimestamp"].clone();
    }
    if table.supports("deletionVectors") {
        totals["numDeletedRecordsOpt"] = files.iter().map(|add| add.deleted_rows()).sum::<u64>().into();
        totals["numDeletionVectorsOpt"] = files.iter().filter(|add| add.deletion_vector.is_some()).count().into();
    }
    totals
}

/// The file is optional, and is left out for a commit that had to pass others, whose totals only a replay could tell.
pub fn write(log: &Log, base: Option<&Snapshot>, commit: &Commit, table: &Definition) -> Result<()> {
    if commit.version == base.map_or(0, |base| base.version + 1) {
        let json = totals(base, commit, table).to_string() + "\n";
        log.folder.join(&format!("{:020}.crc", commit.version)).create(json.into())?;
    }
    Ok(())
}
