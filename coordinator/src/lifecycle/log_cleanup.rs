//! Removes the part of a log that is older than `delta.logRetentionDuration`.
//!
//! The oldest retained version is the one that was current when the retention began. What stays starts
//! at the newest checkpoint at or before that version, and that checkpoint is opened before anything goes.

use super::{Removed, cutoff};
use crate::log::{Log, Snapshot, features, properties};
use arrow::array::{Array, AsArray};
use dredge_common::storage::{Entry, decode_path};
use dredge_common::units::parse_interval;
use dredge_common::{Error, Result};
use dredge_proto::{Action, Version};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use std::collections::{BTreeSet, HashSet};
use std::time::Duration;

const SIDECARS: &str = "_sidecars/";
/// A younger sidecar may belong to a checkpoint that is still being written.
const SIDECAR_GRACE: Duration = Duration::from_secs(86_400);

/// The version that a commit, checkpoint, checksum or compaction starts at. Hadoop's `.NAME.crc` goes with NAME.
fn version_of(name: &str) -> Option<Version> {
    let (number, rest) = name.strip_prefix('.').unwrap_or(name).split_once('.')?;
    let is_known = [".json", ".parquet", ".crc"].iter().any(|end| name.ends_with(end)) && !rest.contains('/');
    number.parse().ok().filter(|_| number.len() == 20 && is_known)
}

fn is_commit(file: &Entry) -> bool {
    file.name.get(20..) == Some(".json") && version_of(&file.name).is_some()
}

fn is_checkpoint(file: &Entry) -> bool {
    file.name.get(20..).is_some_and(|rest| rest.starts_with(".checkpoint.")) && version_of(&file.name).is_some()
}

/// The checkpoints that the log could start at, newest first.
fn starts(files: &[Entry], cutoff: i64, latest: Version) -> Vec<Version> {
    // File times need not rise with the versions, so the first commit that is retained keeps all later ones.
    let commits = files.iter().filter(|file| is_commit(file));
    let expired = commits.take_while(|file| file.modified <= cutoff).last();
    let Some(oldest_retained) = expired.and_then(|file| version_of(&file.name)) else { return Vec::new() };
    let first = files.iter().filter_map(|file| version_of(&file.name)).min().unwrap_or(0);
    let checkpoints = files.iter().filter(|file| is_checkpoint(file)).filter_map(|file| version_of(&file.name));
    let useful: BTreeSet<Version> =
        checkpoints.filter(|at| first < *at && *at <= oldest_retained.min(latest)).collect();
    useful.into_iter().rev().collect()
}

/// The log's files, and the version that it should start at, if that is a later one than now.
fn survey(snapshot: &Snapshot, now: i64) -> Result<Option<(Vec<Entry>, Version)>> {
    let (log, metadata) = (&snapshot.log, &snapshot.definition.metadata);
    let property = |name| properties::get(metadata, name);
    if property("delta.enableExpiredLogCleanup").is_some_and(|value| value.eq_ignore_ascii_case("false")) {
        return Ok(None);
    }
    let retention = parse_interval(property("delta.logRetentionDuration").unwrap_or("30 days"))
        .map_err(|error| error.within("delta.logRetentionDuration"))?;
    let files = log.folder.list("")?;
    let starts = starts(&files, cutoff(now, retention), snapshot.version);
    if starts.is_empty() {
        return Ok(None);
    }
    features::check_writable(&snapshot.definition).map_err(|error| error.within(&log.root))?;
    // Other engines start from the hint, and protected history may only go all at once.
    let hint = log.folder.join("_last_checkpoint").read_if_present()?;
    let hint = hint.and_then(|json| serde_json::from_slice::<serde_json::Value>(&json).ok()?["version"].as_u64());
    let protected = property("delta.requireCheckpointProtectionBeforeVersion").and_then(|text| text.parse().ok());
    let allowed = protected.unwrap_or(0)..=hint.unwrap_or(Version::MAX);
    let opens = |version: &Version| {
        Snapshot::required(&log.root, Some(*version)).is_ok_and(|opened| opened.checkpoint == Some(*version))
    };
    Ok(starts.into_iter().filter(|version| allowed.contains(version)).find(opens).map(|start| (files, start)))
}

fn is_before(file: &Entry, start: Version) -> bool {
    // A compaction that begins at the checkpoint is of no use to anyone who starts from there.
    version_of(&file.name).is_some_and(|version| version < start + u64::from(file.name.contains(".compacted.")))
}

/// The names of the sidecars that a checkpoint refers to.
fn sidecars(log: &Log, checkpoint: &str) -> Result<Vec<String>> {
    let (file, mut paths) = (log.folder.join(checkpoint), Vec::new());
    let bytes = file.read()?;
    if checkpoint.ends_with(".json") {
        for action in serde_json::Deserializer::from_slice(&bytes).into_iter::<Action>() {
            paths.extend(action?.sidecar.map(|sidecar| sidecar.path));
        }
    } else {
        let metadata = dredge_worker::read::parse_footer(&file, &bytes)?;
        let column = ProjectionMask::columns(metadata.parquet_schema(), ["sidecar.path"]);
        for batch in
            ParquetRecordBatchReaderBuilder::new_with_metadata(bytes, metadata).with_projection(column).build()?
        {
            let batch = batch?;
            let Some(actions) = batch.columns().first().and_then(|column| column.as_struct_opt()) else { break };
            let names = actions.column(0).as_string_view_opt().ok_or_else(|| Error::internal("a path is no string"))?;
            let rows = (0..actions.len()).filter(|row| actions.is_valid(*row));
            paths.extend(rows.map(|row| names.value(row).to_string()));
        }
    }
    Ok(paths.iter().map(|path| decode_path(path.rsplit('/').next().unwrap_or_default())).collect())
}

fn unused_sidecars(log: &Log, kept: &[Entry], now: i64) -> Result<Vec<Entry>> {
    let is_old = |file: &&Entry| file.name.starts_with(SIDECARS) && file.modified <= cutoff(now, SIDECAR_GRACE);
    let mut old: Vec<Entry> = kept.iter().filter(is_old).cloned().collect();
    if !old.is_empty() {
        let mut used = HashSet::new();
        for checkpoint in kept.iter().filter(|file| is_checkpoint(file) && file.size > 0) {
            used.extend(sidecars(log, &checkpoint.name)?);
        }
        let own_name = |file: &Entry| {
            let name = &file.name[SIDECARS.len()..];
            name.strip_prefix('.').and_then(|name| name.strip_suffix(".crc")).unwrap_or(name).to_string()
        };
        old.retain(|file| !used.contains(&own_name(file)));
    }
    Ok(old)
}

fn expired(snapshot: &Snapshot, now: i64) -> Result<Vec<Entry>> {
    let Some((files, start)) = survey(snapshot, now)? else { return Ok(Vec::new()) };
    let (mut expired, kept): (Vec<Entry>, Vec<Entry>) = files.into_iter().partition(|file| is_before(file, start));
    if snapshot.definition.supports("checkpointProtection") {
        expired.sort_by_key(is_checkpoint);
    }
    // A damaged checkpoint might refer to any sidecar, so then they all stay.
    expired.extend(unused_sidecars(&snapshot.log, &kept, now).unwrap_or_default());
    Ok(expired)
}

/// What [`clean_log`] would remove. Unless that is something, it costs one listing of the log.
pub fn expired_log(snapshot: &Snapshot, now: i64) -> Result<Removed> {
    expired(snapshot, now).map(|files| Removed::of(&files))
}

/// `snapshot` gives the table's properties, and `now` is in milliseconds.
pub fn clean_log(snapshot: &Snapshot, now: i64) -> Result<Removed> {
    let files = expired(snapshot, now)?;
    // Oldest first, so that an interruption leaves no gap among the versions that are left.
    for files in files.chunks(1000) {
        snapshot.log.folder.delete(&files.iter().map(|file| &file.name).collect::<Vec<_>>())?;
    }
    Ok(Removed::of(&files))
}
