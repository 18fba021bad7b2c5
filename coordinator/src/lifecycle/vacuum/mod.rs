//! VACUUM: removes the files in a table's folder that nothing needs any more.
//!
//! 1. Candidates are the files that are older than the retention: from a listing, or for LITE from the log.
//! 2. `needed` strikes those of retained versions and their change feed; `jobs`, those of resumable jobs.
//! 3. `fence` commits VACUUM START, and strikes what other writers committed meanwhile. From then on no
//!    dredge job can commit a doomed file.
//! 4. The files go, and VACUUM END is committed.
//!
//! If step 2 leaves nothing, nothing is committed.

mod fence;
mod jobs;
mod lite;
mod needed;

pub use fence::{check as check_fence, check_not_in_progress};

use super::files::{Folders, io_threads};
use super::{Removed, clean_log, cutoff, expired_log};
use crate::job::{JobResult, now};
use crate::log::{Definition, Snapshot, features, properties};
use crate::{Outcome, Session};
use dredge_common::stats::FILE_MARK;
use dredge_common::storage::{Entry, Location};
use dredge_common::{Kind, Result, fail, settings};
use dredge_proto::Version;
use dredge_worker::{Resources, side_by_side};
use fence::Fence;
use needed::Needed;
use serde_json::json;
use std::collections::HashSet;
use std::time::{Duration, Instant};

/// How often it starts again because the table's properties or protocol changed under it.
const RESTARTS: usize = 10;

#[derive(Debug, Clone, Copy, Default)]
pub struct Sweep {
    /// `None` for the table's `delta.deletedFileRetentionDuration`. It is not checked against that here.
    pub retain: Option<Duration>,
    /// Takes its candidates from the log, so it finds no file that was never committed.
    pub is_lite: bool,
    pub is_dry: bool,
}

#[derive(Debug, Default)]
pub struct Vacuumed {
    /// Relative to the table.
    pub files: Vec<Entry>,
    /// Of the VACUUM END commit.
    pub version: Option<Version>,
}

impl Vacuumed {
    pub fn removed(&self) -> Removed {
        Removed::of(&self.files)
    }
}

/// As in Spark, names that start with `_` or `.` are not the table's data, but for its change files and partitions.
fn is_hidden(table: &Definition, name: &str) -> bool {
    let is_partition = |part: &str| {
        let mut columns =
            table.shape.partitioning.iter().map(|position| table.shape.columns[*position].physical.name());
        part.split_once('=').is_some_and(|(own, _)| name.contains(FILE_MARK) || columns.any(|column| column == own))
    };
    let has_iceberg = table.supports("icebergCompatV1") || table.supports("icebergCompatV2");
    let data = name.strip_prefix("_change_data/").unwrap_or(name);
    data.split('/').any(|part| part.starts_with(['_', '.']) && !is_partition(part))
        || (has_iceberg && name.starts_with("metadata/"))
}

/// What is to go.
struct Doomed {
    files: Vec<Entry>,
    /// The plans that can still be resumed, by their stems.
    spared: Vec<String>,
    /// Hadoop's `.NAME.crc` files, which go with NAME.
    checksums: HashSet<String>,
}

fn from_listing(resources: &Resources, snapshot: &Snapshot, now: i64, before: i64) -> Result<Doomed> {
    let listing = snapshot.log.root.list("")?;
    let nested = Folders::tables(&listing);
    let mut needed = Needed::of(snapshot, before)?;
    needed.allow_for_other_spellings(&listing);
    let jobs = jobs::survey(snapshot, &listing, now, before)?;
    let is_candidate = |file: &&Entry| {
        file.modified <= before
            && !(needed.holds(&file.name) || is_hidden(&snapshot.definition, &file.name) || nested.holds(&file.name))
            && !jobs.may_own(file)
    };
    let mut files: Vec<Entry> = listing.iter().filter(is_candidate).cloned().collect();
    needed.strike(resources, snapshot, before, &nested, &mut files)?;
    files.extend(jobs.dead.into_iter().filter(|file| !nested.holds(&file.name)));
    let checksums = listing.into_iter().map(|file| file.name).filter(|name| name.ends_with(".crc")).collect();
    Ok(Doomed { files, spared: jobs.stems, checksums })
}

/// Leaves out what lies behind a symbolic link, and the empty objects by which Hadoop marks a bucket's folders.
/// Those are listed without their last slash, so there is no such file to remove.
fn own_files(resources: &Resources, root: &Location, mut files: Vec<Entry>) -> Result<Vec<Entry>> {
    let links = Folders::links(root, &files);
    let empty = files.iter().filter(|file| file.size == 0 && root.is_remote());
    let marker = |file: &Entry| Ok(root.join(&file.name).stat()?.is_none().then(|| file.name.clone()));
    let markers: HashSet<String> =
        side_by_side(empty, io_threads(resources, root), marker)?.into_iter().flatten().collect();
    files.retain(|file| !links.holds(&file.name) && !markers.contains(&file.name));
    Ok(files)
}

fn delete(resources: &Resources, root: &Location, doomed: &Doomed) -> Result<()> {
    let checksum = |name: &str| {
        let (folder, name) = name.split_at(name.rfind('/').map_or(0, |slash| slash + 1));
        Some(format!("{folder}.{name}.crc")).filter(|checksum| doomed.checksums.contains(checksum))
    };
    resources.control.begin("VACUUM", Removed::of(&doomed.files).bytes);
    doomed.files.chunks(5000).try_for_each(|files| {
        resources.control.check()?;
        let names = files.iter().flat_map(|file| checksum(&file.name).into_iter().chain([file.name.clone()]));
        root.delete(&names.collect::<Vec<_>>())?;
        resources.control.advance(Removed::of(files).bytes);
        Ok(())
    })
}

fn attempt(resources: &Resources, snapshot: &Snapshot, now: i64, sweep: &Sweep) -> Result<Vacuumed> {
    let root = &snapshot.log.root;
    features::check_writable(&snapshot.definition).map_err(|error| error.within(root))?;
    let usual = properties::tombstone_retention(&snapshot.definition.metadata)?;
    let before = cutoff(now, sweep.retain.unwrap_or(usual));
    let mut doomed = match sweep.is_lite {
        true => lite::from_log(resources, snapshot, before)?,
        false => from_listing(resources, snapshot, now, before)?,
    };
    doomed.files = own_files(resources, root, doomed.files)?;
    if sweep.is_dry {
        return Ok(Vacuumed { files: doomed.files, version: None });
    } else if doomed.files.is_empty() {
        return lite::note_progress(snapshot, before).map(|()| Vacuumed::default());
    }
    resources.control.check()?;
    let fence = Fence::raise(snapshot, sweep, usual, (now, before), &mut doomed)?;
    let deleted = delete(resources, root, &doomed);
    let version = fence.lower(deleted.is_ok().then_some(&doomed.files[..]));
    deleted?;
    lite::note_progress(snapshot, before)?;
    Ok(Vacuumed { files: doomed.files, version: Some(version?) })
}

/// `now` is in milliseconds. `snapshot` need not be the latest.
pub fn vacuum(resources: &Resources, snapshot: &Snapshot, now: i64, sweep: &Sweep) -> Result<Vacuumed> {
    let mut result = attempt(resources, snapshot, now, sweep);
    for _ in 0..RESTARTS {
        if !result.as_ref().is_err_and(|error| error.kind == Kind::Conflict) {
            break;
        }
        result = attempt(resources, &*Snapshot::required(&snapshot.log.root, None)?, now, sweep);
    }
    result
}

/// The SQL statement, which cleans the log up too.
pub fn statement(session: &Session, root: &Location, sweep: Sweep) -> Result<Outcome> {
    let (started, snapshot) = (Instant::now(), Snapshot::required(root, None)?);
    let time = now();
    let usual = properties::tombstone_retention(&snapshot.definition.metadata)?;
    if sweep.retain.is_some_and(|retain| retain < usual) && session.settings.is(&settings::RETENTION_CHECK, "true") {
        fail!(
            Request,
            "{root} keeps removed files for {} hours. With less, readers of older versions fail, and other engines' \
             running writes can lose their files. If nothing else is using the table, first SET {} = false",
            usual.as_secs().div_ceil(3600),
            settings::RETENTION_CHECK.name
        );
    }
    let is_dry = sweep.is_dry || session.options.dry_run;
    let vacuumed = vacuum(&session.resources, &snapshot, time, &Sweep { is_dry, ..sweep });
    session.resources.control.begin("", 0);
    let (vacuumed, url) = (vacuumed?, super::files::url);
    if sweep.is_dry {
        let paths = vacuumed.files.iter().map(|file| json!({"path": url(&root.join(&file.name))}));
        return crate::describe::table("path STRING", &paths.collect::<Vec<_>>()).map(Outcome::from);
    }
    let log = if is_dry { expired_log(&snapshot, time) } else { clean_log(&snapshot, time) }?;
    let removed = vacuumed.removed();
    Ok(Outcome::Job(JobResult {
        operation: "VACUUM".into(),
        table: root.to_string(),
        job_id: session.options.job_id.clone().unwrap_or_default(),
        version: vacuumed.version,
        files_removed: removed.files,
        seconds: started.elapsed().as_secs_f64(),
        dry_run: is_dry,
        notes: super::columns([
            ("path", url(root)),
            ("bytes_removed", removed.bytes.to_string()),
            ("log_files_removed", log.files.to_string()),
        ]),
        ..JobResult::default()
    }))
}
