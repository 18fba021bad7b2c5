//! The symlink format manifest: for each partition, a text file that lists its data files, for
//! engines that know Hive's layout but not Delta's log.

use super::files::{io_threads, url};
use crate::Session;
use crate::log::{Definition, Snapshot};
use dredge_common::storage::Location;
use dredge_common::{Result, fail, partition};
use dredge_proto::{Add, Version};
use dredge_worker::{Resources, side_by_side};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

const PROPERTY: &str = "delta.compatibility.symlinkFormatManifest.enabled";
const FOLDER: &str = "_symlink_format_manifest";
const NO_VECTORS: &str = "a manifest's readers know no deletion vectors, and would see deleted rows";

fn check_columns(table: &Definition) -> Result<()> {
    if table.shape.is_mapped() {
        fail!(Request, "{} maps its columns, which a manifest's readers cannot follow", table.layout.root);
    }
    Ok(())
}

fn check_vectors(files: &[Arc<Add>]) -> Result<()> {
    if files.iter().any(|add| add.deletion_vector.is_some()) {
        fail!(Request, "{NO_VECTORS}; first run REORG TABLE … APPLY (PURGE)");
    }
    Ok(())
}

/// Fails if the table asks for a manifest that could not be kept true.
pub fn check(table: &Definition) -> Result<()> {
    if table.is_on(PROPERTY) && table.is_on("delta.enableDeletionVectors") {
        fail!(Request, "{PROPERTY} does not go with delta.enableDeletionVectors: {NO_VECTORS}");
    }
    if table.is_on(PROPERTY) { check_columns(table) } else { Ok(()) }
}

/// The same, for a table that is to have these files.
pub fn check_files(table: &Definition, files: &[Arc<Add>]) -> Result<()> {
    if table.is_on(PROPERTY) { check_vectors(files) } else { Ok(()) }
}

/// Writes the manifests in these folders, or in all, and removes those of partitions that are now empty.
fn write(resources: &Resources, snapshot: &Snapshot, only: Option<BTreeSet<String>>) -> Result<()> {
    let (root, shape) = (&snapshot.log.root, &snapshot.definition.shape);
    let folder = root.join(FOLDER);
    let mut lists: BTreeMap<String, String> = BTreeMap::new();
    if shape.partitioning.is_empty() {
        lists.insert("manifest".into(), String::new());
    }
    for add in &snapshot.files {
        let partition = partition::folder(&add.partition_values, shape);
        if partition.split('/').any(|name| name.len() + char::MAX.len_utf8() > partition::LONGEST_NAME) {
            fail!(Unsupported, "the partition {partition} has too long a name for a manifest's folder");
        } else if only.as_ref().is_none_or(|only| only.contains(&partition)) {
            let line = url(&resources.stores.logged(root, &add.path)?) + "\n";
            lists.entry(partition + "manifest").or_default().push_str(&line);
        }
    }
    let mut stale: Vec<String> = match only {
        Some(only) => only.into_iter().map(|partition| partition + "manifest").collect(),
        None => folder.list("")?.into_iter().map(|file| file.name).collect(),
    };
    stale.retain(|name| !lists.contains_key(name));
    // Hadoop would hold a new manifest to the checksum that it left beside the old one.
    let checksums = lists.keys().filter(|_| !root.is_remote()).map(|name| name.trim_end_matches("manifest"));
    stale.extend(checksums.map(|partition| format!("{partition}.manifest.crc")));
    folder.delete(&stale)?;
    side_by_side(lists, io_threads(resources, root), |(name, list)| folder.join(&name).put(list.into())).map(drop)
}

pub fn generate(session: &Session, root: &Location) -> Result<()> {
    let snapshot = Snapshot::required(root, None)?;
    check_columns(&snapshot.definition)?;
    check_vectors(&snapshot.files).map_err(|error| error.within(root))?;
    if session.options.dry_run { Ok(()) } else { write(&session.resources, &snapshot, None) }
}

/// The folders of the partitions that a commit changed. `None` if it may be any.
fn touched(snapshot: &Snapshot, version: Version) -> Result<Option<BTreeSet<String>>> {
    let Some(commit) = snapshot.log.commits([version]).next().transpose()? else { return Ok(None) };
    if commit.actions.iter().any(|action| action.meta_data.is_some()) {
        return Ok(None);
    }
    let values = commit.adds().map(|add| Some(&add.partition_values));
    let values = values.chain(commit.removes().map(|remove| remove.partition_values.as_ref()));
    Ok(values.map(|values| Some(partition::folder(values?, &snapshot.definition.shape))).collect())
}

/// Brings the manifest up to date with a commit, if the table asks for that.
pub fn refresh(resources: &Resources, root: &Location, table: &Definition, version: Version) -> Result<()> {
    const ROUNDS: usize = 5;
    if !table.is_on(PROPERTY) {
        return Ok(());
    }
    // A later writer's manifest may get in before ours, so ours stands only if it is of the latest version.
    for _ in 0..ROUNDS {
        let snapshot = Snapshot::required(root, None)?;
        check_columns(&snapshot.definition)?;
        check_vectors(&snapshot.files)?;
        let only = if root.join(FOLDER).folders()?.is_empty() { None } else { touched(&snapshot, version)? };
        write(resources, &snapshot, only)?;
        if snapshot.log.versions_after(Some(snapshot.version))?.is_empty() {
            return Ok(());
        }
    }
    fail!(Conflict, "other writers kept committing while it was written")
}
