//! `dredge maintain`: finds the tables below a folder, and does what pays most first.

mod discover;
mod health;
mod inspect;
mod overlap;
mod policy;
mod report;
mod rewrite;
mod tidy;

pub use health::{Health, Need};
pub use inspect::{Inspection, KeySpans, PartitionSize, inspect};

use crate::job::now;
use crate::log::Snapshot;
use crate::{Outcome, Session};
use dredge_common::settings::Settings;
use dredge_common::storage::Location;
use dredge_common::{Error, Kind, Result, fail};
use dredge_proto::api;
use dredge_worker::side_by_side;
use policy::Policy;
use std::collections::BTreeMap;
use std::time::Instant;

/// On a remote store, this many tables are looked at side by side.
const REMOTE_THREADS: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Chore {
    Compact,
    Recluster,
    Purge,
    Checkpoint,
    Cleanup,
    Vacuum,
}

impl Chore {
    const ALL: [Self; 6] = [Self::Compact, Self::Recluster, Self::Purge, Self::Checkpoint, Self::Cleanup, Self::Vacuum];

    pub fn name(self) -> &'static str {
        ["compact", "recluster", "purge", "checkpoint", "cleanup", "vacuum"][self as usize]
    }
}

/// `None` if the folder has a `_delta_log` but no commit yet.
fn examine(root: &Location, settings: &Settings) -> Result<Option<Health>> {
    let health =
        |snapshot: std::sync::Arc<Snapshot>| Health::of(&snapshot, &Policy::of(&snapshot.definition)?, settings, now());
    contained(|| Snapshot::load(root, None)?.map(health).transpose())
}

/// A damaged file can make the Parquet decoder panic, and one table must not stop the others.
fn contained<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    result.unwrap_or_else(|_| fail!(Storage, "a file of the table is damaged beyond reading"))
}

/// Lists the tables that failed. The exit code is theirs, if they agree on one.
fn summary(failures: &BTreeMap<String, Error>) -> Result<()> {
    let Some(first) = failures.values().next() else { return Ok(()) };
    let kind = if failures.values().all(|error| error.kind == first.kind) { first.kind } else { Kind::Storage };
    let lines: String = failures.iter().map(|(table, error)| format!("\n  {table}: {error}")).collect();
    Err(Error::new(kind, format!("{} of the tables could not be maintained:{lines}", failures.len())))
}

struct Pass<'a> {
    session: &'a Session,
    request: &'a api::Maintain,
    root: Location,
    started: Instant,
    /// By address.
    failures: BTreeMap<String, Error>,
}

impl Pass<'_> {
    /// The tables, by their paths below the root.
    fn survey(&mut self) -> Result<Vec<(String, Health)>> {
        let (resources, settings, root) = (&*self.session.resources, &self.session.settings, &self.root);
        let threads = if root.is_remote() { REMOTE_THREADS } else { resources.threads };
        let found = discover::tables(
            root,
            &discover::Choice::new(&self.request.include, &self.request.exclude)?,
            resources,
            threads,
        )?;
        if found.is_empty() {
            fail!(Request, "there is no Delta table below {root}; check the path, --include and --exclude");
        }
        resources.control.begin("examining", 0);
        let examined = side_by_side(found, threads, |(path, listed)| {
            resources.control.check()?;
            let health = listed.and_then(|()| examine(&discover::below(root, &path), settings));
            Ok((path, health))
        })?;
        resources.control.begin("", 0);
        let mut tables = Vec::new();
        for (path, health) in examined {
            match health {
                Ok(health) => tables.extend(health.map(|health| (path, health))),
                Err(error) => _ = self.failures.insert(discover::below(root, &path).to_string(), error),
            }
        }
        Ok(tables)
    }

    fn work(&mut self, tables: &[(String, Health)], mut take: impl FnMut(Outcome, bool) -> Result<()>) -> Result<()> {
        let session = self.session;
        let mut jobs: Vec<_> =
            tables.iter().flat_map(|table| table.1.needs.iter().map(move |need| (table, need))).collect();
        jobs.sort_by(|a, b| b.1.payoff().total_cmp(&a.1.payoff()));
        let (mut budget, mut left) = (self.request.budget_bytes.unwrap_or(u64::MAX), 0);
        for (index, ((path, health), need)) in jobs.iter().enumerate() {
            session.resources.control.check()?;
            let is_late =
                self.request.budget_seconds.is_some_and(|seconds| self.started.elapsed().as_secs_f64() >= seconds);
            if is_late || self.failures.contains_key(&health.table) {
                left += usize::from(is_late);
                continue;
            }
            let root = discover::below(&self.root, path);
            let done = contained(|| match need.chore {
                Chore::Compact | Chore::Recluster | Chore::Purge => {
                    rewrite::run(session, &root, health, need, &mut budget)
                }
                chore => tidy::run(session, &root, chore).map(|result| (result, false)),
            });
            match done {
                Ok((result, is_cut)) => {
                    left += usize::from(is_cut);
                    if !is_cut || result.version.is_some() {
                        take(Outcome::Job(result), index + 1 == jobs.len())?;
                    }
                }
                Err(error) if matches!(error.kind, Kind::Interrupted(_)) => return Err(error),
                Err(error) => _ = self.failures.insert(health.table.clone(), error),
            }
        }
        if left > 0 {
            session.warn(format!("the budget leaves {left} of {} jobs unfinished, for the next run", jobs.len()));
        }
        Ok(())
    }
}

pub fn run(
    session: &Session,
    request: &api::Maintain,
    mut take: impl FnMut(Outcome, bool) -> Result<()>,
) -> Result<()> {
    let root = session.resources.stores.locate(&request.root)?;
    let mut pass = Pass { session, request, root, started: Instant::now(), failures: BTreeMap::new() };
    let tables = pass.survey()?;
    match session.options.dry_run {
        true => take(report::of(&tables)?.into(), true)?,
        false => pass.work(&tables, take)?,
    }
    summary(&pass.failures)
}
