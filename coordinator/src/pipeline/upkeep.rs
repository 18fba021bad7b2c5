//! Keeps a table's properties and files the way that the pipeline declares them.

use super::file::{TableKind, values};
use super::graph::Vertex;
use super::refresh::statements::{Part, address, assignments, paths};
use super::report::{NAME, REASON, REFRESH, noted};
use crate::job::JobResult;
use crate::log::{Definition, Snapshot, properties};
use crate::{Outcome, Session};
use dredge_common::Result;
use dredge_common::storage::Location;
use dredge_proto::NullableMap;
use std::collections::BTreeMap;

/// A continuous run rewrites a partition once it has this many small files.
const SMALL_FILES: usize = 10;
/// A file is small below this share of the target size.
const SMALL_SHARE: u64 = 8;

/// When a table's files are seen to.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Occasion {
    /// At the end of a single run: clusters, if the pipeline asks for it.
    End,
    /// Between batches that follow each other: does only what cannot wait.
    Busy,
    /// In a pause of a continuous run: clusters, and compacts too.
    Lull,
}

/// These statements do nothing the second time, so they need no job id.
fn run(session: &mut Session, sql: &str, name: &str, reason: &str) -> Result<Option<JobResult>> {
    let job_id = session.options.job_id.take();
    let mut result = None;
    let ran = session.run(sql, |outcome, _| {
        if let Outcome::Job(job) = outcome {
            result = Some(job).filter(|job| job.version.is_some());
        }
        Ok(())
    });
    session.options.job_id = job_id;
    let notes = [(NAME, name.into()), (REFRESH, "layout".into()), (REASON, reason.into())];
    ran.map(|()| result.map(|result| noted(result, notes)))
}

fn has(table: &Definition, name: &str, value: &str) -> bool {
    // These go into the protocol, and not among the properties.
    let feature = name.strip_prefix("delta.feature.");
    let mut features = table.protocol.writer_features.iter().flatten();
    match name {
        "delta.minReaderVersion" => value.parse().is_ok_and(|least: i32| table.protocol.min_reader_version >= least),
        "delta.minWriterVersion" => value.parse().is_ok_and(|least: i32| table.protocol.min_writer_version >= least),
        _ if let Some(feature) = feature => features.any(|own| own.eq_ignore_ascii_case(feature)),
        _ => properties::get(&table.metadata, name) == Some(value),
    }
}

/// Properties that the pipeline does not mention stay as they are.
fn set_properties(
    session: &mut Session,
    table: &Snapshot,
    name: &str,
    declared: &[(String, String)],
) -> Result<Option<JobResult>> {
    let missing = declared.iter().filter(|(name, value)| !has(&table.definition, name, value));
    let missing = assignments(missing.map(|(name, value)| (name, value)));
    if missing.is_empty() {
        return Ok(None);
    }
    let sql = format!("ALTER TABLE {} SET TBLPROPERTIES ({missing})", address(&table.log.root));
    run(session, &sql, name, "properties changed")
}

fn is_same(own: &[String], wanted: &[String]) -> bool {
    own.join(",").to_lowercase() == wanted.join(",").to_lowercase()
}

fn set_clustering(session: &mut Session, table: &Snapshot, vertex: &Vertex) -> Result<Option<JobResult>> {
    let (definition, wanted) = (&table.definition, values(&vertex.table.cluster_by));
    let own: Vec<String> = definition.clustering.iter().map(|path| definition.shape.logical_name(path)).collect();
    // A table that lacks the columns, or has partitions, gets its clustering when it is rebuilt.
    let fits = definition.metadata.partition_columns.is_empty()
        && wanted.iter().all(|name| definition.shape.resolve(&name.split('.').collect::<Vec<_>>()).is_ok());
    if !fits || !vertex.table.is_ordered() || is_same(&own, &wanted) {
        return Ok(None);
    }
    let columns = if wanted.is_empty() { "NONE".into() } else { format!("({})", paths(&wanted)) };
    run(
        session,
        &format!("ALTER TABLE {} CLUSTER BY {columns}", address(&vertex.root)),
        vertex.name(),
        "cluster_by changed",
    )
}

/// Gives a table that exists, and its quarantine, the declared properties and clustering columns.
pub fn alter(session: &mut Session, vertex: &Vertex) -> Result<Vec<JobResult>> {
    let (table, name) = (vertex.table, vertex.name());
    let follows_partitioning = matches!(table.kind, TableKind::Sql(_)) || table.partition_by.is_empty();
    if table.properties.is_empty() && !table.is_ordered() && follows_partitioning {
        return Ok(Vec::new());
    }
    let Some(own) = Snapshot::load(&vertex.root, None)? else { return Ok(Vec::new()) };
    if !follows_partitioning && !is_same(&own.definition.metadata.partition_columns, &values(&table.partition_by)) {
        session.warn(format!("{name} keeps its old partitions until it is run with --full-refresh --select {name}"));
    }
    let mut results =
        vec![set_properties(session, &own, name, &table.properties)?, set_clustering(session, &own, vertex)?];
    let shared = Part::Quarantined.properties(table);
    if table.quarantines()
        && !shared.is_empty()
        && let Some(quarantine) = Snapshot::load(&vertex.quarantine, None)?
    {
        results.push(set_properties(session, &quarantine, &table.quarantine_name(), &shared)?);
    }
    Ok(results.into_iter().flatten().collect())
}

fn is_crowded(session: &Session, table: &Snapshot) -> Result<bool> {
    let small = table.definition.output(&session.settings, "")?.target_size / SMALL_SHARE;
    let mut counts: BTreeMap<&NullableMap, usize> = BTreeMap::new();
    table
        .files
        .iter()
        .filter(|add| add.size < small)
        .for_each(|add| *counts.entry(&add.partition_values).or_default() += 1);
    Ok(counts.values().any(|count| *count >= SMALL_FILES))
}

/// Whether [`optimize`] may have anything to do.
pub fn is_wanted(vertex: &Vertex, occasion: Occasion) -> bool {
    occasion != Occasion::End || vertex.table.is_ordered()
}

/// OPTIMIZE rewrites only what is new, and changes no row, so it causes no work below.
pub fn optimize(session: &mut Session, vertex: &Vertex, occasion: Occasion) -> Result<Vec<JobResult>> {
    let mut rewrite = |root: &Location, name: &str, zorder_by: &[String], is_ordered: bool| {
        let Some(table) = Snapshot::load(root, None)? else { return Ok(None) };
        let is_due =
            (is_ordered && occasion != Occasion::Busy) || (occasion != Occasion::End && is_crowded(session, &table)?);
        let order = if zorder_by.is_empty() { String::new() } else { format!(" ZORDER BY ({})", paths(zorder_by)) };
        let reason = if is_ordered { "new files to cluster" } else { "small files" };
        if is_due { run(session, &format!("OPTIMIZE {}{order}", address(root)), name, reason) } else { Ok(None) }
    };
    let table = vertex.table;
    let own = rewrite(&vertex.root, vertex.name(), &values(&table.zorder_by), table.is_ordered())?;
    let aside = table.quarantines().then(|| rewrite(&vertex.quarantine, &table.quarantine_name(), &[], false));
    Ok(own.into_iter().chain(aside.transpose()?.flatten()).collect())
}
