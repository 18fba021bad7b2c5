//! What jobs have left besides data files: journals, rows set aside for tasks, and half-made puts.
//!
//! A journal stays, with its plan's files, while it is younger than the retention or can be resumed. Only
//! a short RETAIN makes the second case matter. There, a job counts as dead once rows have been deleted
//! since it read the table: its files may hold those rows, and an erasure must not leave them behind.
//!
//! `_dredge/state/` is left to the jobs that keep it.

use crate::lifecycle::cutoff;
use crate::log::{Snapshot, properties};
use dredge_common::storage::Entry;
use dredge_common::{Kind, Result};
use dredge_proto::{Event, JOURNAL_FORMAT, Plan, Record};
use std::collections::BTreeMap;
use std::time::Duration;

/// In milliseconds: how far a store's file times may lie before the clock of the job that wrote them.
pub const CLOCK_SLACK: i64 = 2000;
/// Whatever the retention, a put or a probe of the store may still be under way for this long.
const PUT_GRACE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Jobs {
    /// The journals and rows that nobody will use.
    pub dead: Vec<Entry>,
    /// Of the plans that stay.
    pub stems: Vec<String>,
    /// When the oldest of them started.
    since: Option<i64>,
}

impl Jobs {
    /// The name of a data or change file says whose it is, but that of a deletion vector does not.
    pub fn may_own(&self, file: &Entry) -> bool {
        self.stems.iter().any(|stem| file.name.contains(stem.as_str()))
            || (file.name.contains("deletion_vector_") && self.since.is_some_and(|since| file.modified >= since))
    }
}

enum Journal {
    Planned(Box<Plan>),
    Empty,
    /// Damaged, or of a newer release.
    Unreadable,
}

fn read(snapshot: &Snapshot, files: &[&Entry]) -> Result<Journal> {
    for file in files.iter().rev().filter(|file| file.name.ends_with(".json")) {
        let Some(json) = snapshot.log.root.join(&file.name).read_if_present()? else { continue };
        match serde_json::from_slice::<Record>(&json).ok().filter(|record| record.format <= JOURNAL_FORMAT) {
            None => return Ok(Journal::Unreadable),
            Some(Record { event: Event::Planned(plan), .. }) => return Ok(Journal::Planned(plan)),
            Some(Record { event: Event::Aborted, .. }) => break,
            Some(_) => {}
        }
    }
    Ok(Journal::Empty)
}

/// Whether no rows have left the table since the plan read it, and the job has not committed.
fn is_undisturbed(snapshot: &Snapshot, folder: &str, plan: &Plan) -> Result<bool> {
    let app = format!("dredge/{folder}/");
    let is_ours = plan.table_id.as_ref() == Some(&snapshot.definition.metadata.id);
    if !is_ours || snapshot.txns.keys().any(|id| id.starts_with(&app)) {
        return Ok(false);
    }
    for commit in snapshot.log.commits(plan.read_version.map_or(0, |read| read + 1)..=snapshot.version) {
        match commit {
            Err(error) if error.kind != Kind::Missing => return Err(error),
            Ok(commit) if !commit.removes().any(|remove| remove.data_change) => {}
            _ => return Ok(false),
        }
    }
    Ok(true)
}

/// Whether a file only lasts as long as one call to storage: a local put's staging file, or a probe.
fn is_fleeting(name: &str) -> bool {
    let own = name.rsplit('/').next().unwrap_or(name);
    let id = own.strip_prefix('.').and_then(|own| own.strip_suffix(".tmp"));
    id.or(name.strip_prefix("_dredge/probe-")).is_some_and(|id| uuid::Uuid::parse_str(id).is_ok())
}

/// `_dredge/jobs/<id>/<statement>/…` gives `<id>/<statement>`.
fn journal_of(name: &str) -> Option<&str> {
    let name = name.strip_prefix("_dredge/jobs/")?;
    Some(&name[..name.match_indices('/').nth(1)?.0])
}

pub fn survey(snapshot: &Snapshot, listing: &[Entry], now: i64, before: i64) -> Result<Jobs> {
    let retention = properties::tombstone_retention(&snapshot.definition.metadata)?;
    let mut jobs = Jobs::default();
    let mut journals: BTreeMap<&str, Vec<&Entry>> = BTreeMap::new();
    for file in listing {
        let is_dead = match journal_of(&file.name) {
            _ if is_fleeting(&file.name) => file.modified <= before.min(cutoff(now, PUT_GRACE)),
            None => file.name.starts_with("_dredge/-rows-") && file.modified <= before,
            Some(folder) => {
                journals.entry(folder).or_default().push(file);
                continue;
            }
        };
        jobs.dead.extend(is_dead.then(|| file.clone()));
    }
    for (folder, files) in journals {
        let newest = files.iter().map(|file| file.modified).max().unwrap_or(now);
        let stays = match read(snapshot, &files)? {
            Journal::Empty => newest > before,
            Journal::Unreadable => newest > before.min(cutoff(now, retention)),
            Journal::Planned(plan) => {
                let started = files.iter().map(|file| file.modified).fold(plan.inputs.clock / 1000, i64::min);
                let is_fresh = started > cutoff(now, retention / 2);
                let stays = newest > before || (is_fresh && is_undisturbed(snapshot, folder, &plan)?);
                if stays {
                    jobs.since = Some((started - CLOCK_SLACK).min(jobs.since.unwrap_or(i64::MAX)));
                    jobs.stems.push(plan.output.stem);
                }
                stays
            }
        };
        if !stays {
            jobs.dead.extend(files.into_iter().cloned());
        }
    }
    Ok(jobs)
}
