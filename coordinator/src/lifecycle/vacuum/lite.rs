//! VACUUM LITE: candidates from the commits since the last VACUUM, without a listing of the table.

use super::needed::{Needed, commit_time, parts};
use super::{Doomed, is_hidden};
use crate::lifecycle::files::{Folders, folders_of, io_threads, relative};
use crate::log::{Log, Snapshot};
use dredge_common::storage::{Entry, Location};
use dredge_common::{Result, fail};
use dredge_proto::Version;
use dredge_worker::{Resources, side_by_side};
use std::collections::BTreeSet;

/// In Delta Spark's `_last_vacuum_info`, so that either engine carries on where the other stopped.
const SWEPT: &str = "latestCommitVersionOutsideOfRetentionWindow";

fn progress_file(log: &Log) -> Location {
    log.folder.join("_last_vacuum_info")
}

fn swept(log: &Log) -> Result<Option<Version>> {
    let json = progress_file(log).read_if_present()?;
    Ok(json.and_then(|json| serde_json::from_slice::<serde_json::Value>(&json).ok()?[SWEPT].as_u64()))
}

/// Records that the files removed by the commits up to `before` are gone.
pub fn note_progress(snapshot: &Snapshot, before: i64) -> Result<()> {
    let commits = snapshot.log.list_from(0)?.commits;
    let last = commits.range(..=snapshot.version).take_while(|(_, file)| file.modified <= before).last();
    match last.map(|(version, _)| *version) {
        Some(version) if Some(version) > swept(&snapshot.log)? => {
            if !snapshot.log.root.is_remote() {
                // Hadoop would hold the new file to the checksum that it left beside the old one.
                snapshot.log.folder.delete(&["._last_vacuum_info.crc"])?;
            }
            progress_file(&snapshot.log).put(serde_json::json!({SWEPT: version}).to_string().into())
        }
        _ => Ok(()),
    }
}

/// The tables on the way to a candidate, and those in the top folders that hold none of this table's files.
fn nested_tables(snapshot: &Snapshot, candidates: &[Entry], threads: usize) -> Result<Folders> {
    let root = &snapshot.log.root;
    let on_the_way: BTreeSet<&str> = candidates.iter().flat_map(|file| folders_of(&file.name)).collect();
    let live = snapshot.files.iter().filter_map(|add| folders_of(&add.path).next());
    let own: BTreeSet<&str> = live.chain(["_delta_log", "_change_data", "_dredge"]).collect();
    let is_foreign = |name: &String| !(name.contains('=') || own.contains(&**name) || on_the_way.contains(&**name));
    let tables_in = |folder: String| {
        let whole = |file: Entry| Entry { name: format!("{folder}/{}", file.name), ..file };
        Ok(Folders::tables(&root.join(&folder).list("")?.into_iter().map(whole).collect::<Vec<_>>()).0)
    };
    let aside = side_by_side(root.folders()?.into_iter().filter(is_foreign), threads, tables_in)?;
    let is_table = |folder: &str| Ok(Log::new(&root.join(folder)).exists()?.then(|| folder.to_string()));
    let around = side_by_side(on_the_way, threads, is_table)?;
    Ok(Folders(around.into_iter().flatten().chain(aside.into_iter().flatten()).collect()))
}

pub fn from_log(resources: &Resources, snapshot: &Snapshot, before: i64) -> Result<Doomed> {
    let (log, root) = (&snapshot.log, &snapshot.log.root);
    let (commits, first) = (log.list_from(0)?.commits, swept(log)?.map_or(0, |swept| swept + 1));
    if commits.keys().next().is_none_or(|earliest| first < *earliest) {
        fail!(Request, "the log of {root} was cleaned up since its last VACUUM, so LITE would miss files; use FULL");
    }
    let mut paths = BTreeSet::new();
    for commit in log.commits(first..=snapshot.version) {
        resources.control.check()?;
        let commit = commit?;
        let time = commit_time(&commit, commits.get(&commit.version).map_or(i64::MAX, |file| file.modified));
        for remove in commit.removes().filter(|remove| remove.deletion_timestamp.unwrap_or(time) <= before) {
            paths.extend(parts(&remove.path, remove.deletion_vector.as_deref())?);
        }
        let change_files = commit.actions.iter().filter_map(|action| action.cdc.as_ref());
        paths.extend(change_files.filter(|_| time <= before).map(|cdc| cdc.path.clone()));
    }
    let (needed, threads) = (Needed::of(snapshot, before)?, io_threads(resources, root));
    let names = paths.iter().filter_map(|path| relative(path));
    let names: Vec<String> =
        names.filter(|name| !needed.holds(name) && !is_hidden(&snapshot.definition, name)).collect();
    let found = side_by_side(names, threads, |name| Ok(root.join(&name).stat()?.map(|file| Entry { name, ..file })))?;
    let mut files: Vec<Entry> = found.into_iter().flatten().collect();
    let nested = if files.is_empty() { Folders::default() } else { nested_tables(snapshot, &files, threads)? };
    files.retain(|file| !nested.holds(&file.name));
    needed.strike(resources, snapshot, before, &nested, &mut files)?;
    Ok(Doomed { files, spared: Vec::new(), checksums: Default::default() })
}
