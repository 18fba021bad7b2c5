//! The chores that rewrite no data: checkpoints, log clean-up and vacuum.

use super::policy::Policy;
use super::{Chore, Need};
use crate::Session;
use crate::job::{JobResult, identity, now};
use crate::lifecycle::{self, Removed, Sweep};
use crate::log::{Snapshot, features, properties, write_checkpoint};
use dredge_common::Result;
use dredge_common::storage::{Location, decode_path};
use dredge_common::units::show_size;
use dredge_proto::Remove;
use std::collections::HashSet;
use std::time::Instant;

/// Its time of writing says when `maintain` last vacuumed the table.
const VACUUMED: &str = "_dredge/vacuumed.json";
const VACUUMED_FORMAT: u32 = 1;

/// The size of the table's own files whose tombstones have expired, unless a vacuum has taken them.
pub fn reclaimable_bytes(snapshot: &Snapshot, now: i64) -> Result<u64> {
    let cutoff = now.saturating_sub(properties::tombstone_retention(&snapshot.definition.metadata)?.as_millis() as i64);
    let is_expired = |remove: &&Remove| remove.deletion_timestamp.unwrap_or(0) < cutoff;
    let (mut expired, retained): (Vec<&Remove>, Vec<&Remove>) = snapshot.tombstones.iter().partition(is_expired);
    if expired.is_empty() {
        return Ok(0);
    }
    // A file that got another deletion vector has a tombstone, and is needed all the same.
    let mut seen: HashSet<&str> =
        snapshot.files.iter().map(|add| &*add.path).chain(retained.iter().map(|remove| &*remove.path)).collect();
    expired.sort_by_key(|remove| std::cmp::Reverse(remove.deletion_timestamp));
    expired.retain(|remove| !remove.path.contains(":/") && !remove.path.starts_with('/') && seen.insert(&remove.path));
    // Tombstones outlive their files. Vacuums take the oldest, so a few looks find where the last one stopped.
    let (mut present, mut gone) = (0, expired.len());
    while present < gone {
        let probe = if present == 0 { 0 } else { present.midpoint(gone) };
        match snapshot.log.root.join(&decode_path(&expired[probe].path)).stat()? {
            Some(_) => present = probe + 1,
            None => gone = probe,
        }
    }
    Ok(expired[..present].iter().map(|remove| remove.size.unwrap_or(1)).sum())
}

/// The log does not show what dead jobs left, nor files whose tombstones a checkpoint has dropped, so a
/// table that is old enough to have some is also vacuumed every so often.
pub fn vacuum_need(snapshot: &Snapshot, policy: &Policy, reclaimable: u64, now: i64) -> Result<Option<Need>> {
    if reclaimable > 0 {
        return Ok(Some(Need::light(Chore::Vacuum, reclaimable, format!("frees {}", show_size(reclaimable)))));
    }
    let metadata = &snapshot.definition.metadata;
    let is_older = |time: i64, age: std::time::Duration| now.saturating_sub(time) > age.as_millis() as i64;
    let is_due = is_older(metadata.created_time.unwrap_or(0), properties::tombstone_retention(metadata)?)
        && snapshot.log.root.join(VACUUMED).stat()?.is_none_or(|mark| is_older(mark.modified, policy.vacuum_every));
    Ok(is_due.then(|| Need::light(Chore::Vacuum, 0, "looks for files that the log does not name".into())))
}

pub fn clean_up_need(snapshot: &Snapshot, now: i64) -> Result<Option<Need>> {
    let Removed { files, bytes } = lifecycle::expired_log(snapshot, now)?;
    Ok((files > 0).then(|| Need::light(Chore::Cleanup, bytes, format!("removes {files} expired log files"))))
}

pub fn run(session: &Session, root: &Location, chore: Chore) -> Result<JobResult> {
    let (started, snapshot) = (Instant::now(), Snapshot::required(root, None)?);
    features::check_writable(&snapshot.definition)?;
    let (files_removed, version) = match chore {
        Chore::Vacuum => {
            let vacuumed = lifecycle::vacuum(&session.resources, &snapshot, now(), &Sweep::default())?;
            root.join(VACUUMED).put(serde_json::json!({"format": VACUUMED_FORMAT}).to_string().into())?;
            (vacuumed.removed().files, vacuumed.version)
        }
        Chore::Checkpoint => write_checkpoint(&snapshot, now()).map(|()| (0, None))?,
        _ => (lifecycle::clean_log(&snapshot, now())?.files, None),
    };
    Ok(JobResult {
        operation: chore.name().to_uppercase(),
        table: root.to_string(),
        job_id: session.options.job_id.clone().unwrap_or_else(identity::random_name),
        version,
        files_removed,
        seconds: started.elapsed().as_secs_f64(),
        ..JobResult::default()
    })
}
