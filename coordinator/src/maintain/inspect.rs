//! What `dredge inspect` draws.

use super::health::{Health, bytes, clustering_keys, partitions};
use super::overlap::{Spans, ideal_depth};
use super::policy::{self, Policy};
use crate::Session;
use crate::log::Snapshot;
use dredge_common::{Result, partition};
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeMap;

#[derive(Serialize)]
pub struct Inspection {
    #[serde(flatten)]
    pub health: Health,
    /// How many files have each size, rounded down to a power of two.
    pub file_sizes: BTreeMap<u64, u64>,
    /// Largest first. Empty if the table has no partition columns.
    pub partitions: Vec<PartitionSize>,
    /// In the largest partition.
    pub spans: Vec<KeySpans>,
}

#[derive(Serialize)]
pub struct PartitionSize {
    pub name: String,
    pub files: u64,
    pub bytes: u64,
}

#[derive(Serialize)]
pub struct KeySpans {
    pub column: String,
    /// The lowest and highest value of each file, from 0 to 1, in order.
    pub files: Vec<(f64, f64)>,
    /// How many of them a point query reads, and how few it could.
    pub depth: f64,
    pub ideal_depth: f64,
}

/// `by` names columns to judge as if the table were to be Z-ordered by them.
pub fn inspect(session: &Session, table: &str, by: Option<&str>) -> Result<Inspection> {
    let snapshot = Snapshot::required(&session.locate(&session.table_argument(table)?)?, None)?;
    let (table, mut policy) = (&snapshot.definition, Policy::of(&snapshot.definition)?);
    policy.skipped.clear();
    let asked = by.map(|names| policy::columns(table, names)).transpose()?;
    policy.zorder_by = asked.clone().unwrap_or(policy.zorder_by);
    let keys = asked.unwrap_or_else(|| clustering_keys(&snapshot, &policy));

    let mut file_sizes = BTreeMap::new();
    snapshot.files.iter().for_each(|add| *file_sizes.entry(1 << add.size.max(1).ilog2()).or_default() += 1);
    let mut partitions: Vec<_> = partitions(&snapshot).into_iter().collect();
    partitions.sort_by_cached_key(|(_, files)| Reverse(bytes(files)));
    let largest = partitions.first().map(|(_, files)| Spans::of(files, &keys, &table.shape)).unwrap_or_default();
    let spans = keys.iter().zip(largest).map(|(key, mut spans)| {
        spans.0.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (depth, ideal_depth) = (spans.depth(), ideal_depth(spans.0.len(), keys.len()));
        KeySpans { column: table.shape.logical_name(key), files: spans.0, depth, ideal_depth }
    });
    let sizes = partitions.iter().filter(|_| !table.shape.partitioning.is_empty()).map(|(values, files)| {
        let columns = table.shape.partitioning.iter().map(|&position| &table.shape.columns[position]);
        let parts = columns
            .map(|column| format!("{}={}", column.field.name, partition::text(values, column).unwrap_or("NULL")));
        PartitionSize { name: parts.collect::<Vec<_>>().join("/"), files: files.len() as u64, bytes: bytes(files) }
    });
    let health = Health::of(&snapshot, &policy, &session.settings, crate::job::now())?;
    Ok(Inspection { health, file_sizes, partitions: sizes.collect(), spans: spans.collect() })
}
