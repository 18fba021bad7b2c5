//! TRUNCATE, DROP TABLE and DROP VIEW.

use super::files::{Folders, is_link};
use super::{Removed, Truncate};
use crate::job::{Job, JobResult, Planning, identity};
use crate::log::{Log, Snapshot, features};
use crate::sql::TableName;
use crate::{Outcome, Session};
use dredge_common::storage::Location;
use dredge_common::{Kind, Result, fail};
use dredge_proto::{JobKind, Operation, Plan};
use std::sync::Arc;
use std::time::Instant;

impl Job for Truncate {
    fn name(&self) -> &'static str {
        "TRUNCATE"
    }

    fn takes_txn(&self) -> bool {
        false
    }

    fn plan(&self, planning: &mut Planning) -> Result<Plan> {
        let snapshot = planning.table()?;
        let mut plan = Plan {
            output: snapshot.definition.output(&planning.session.settings, planning.stem)?,
            operation: Operation::new(JobKind::Lifecycle, self.name(), []),
            dropped: snapshot.files.clone(),
            reads: crate::scan::whole_table(&snapshot),
            ..Plan::default()
        };
        plan.counts.deleted = crate::merge::count_rows(planning, &snapshot.files)?;
        plan.operation.metrics = vec![
            ("numRemovedFiles".into(), plan.dropped.len() as u64),
            ("numRemovedBytes".into(), super::files::bytes(&plan.dropped)),
            ("numDeletedRows".into(), plan.counts.deleted),
        ];
        Ok(plan)
    }
}

pub fn view(session: &mut Session, name: &str, if_exists: bool) -> Result<Outcome> {
    if session.views.remove(name).is_none() && !if_exists {
        fail!(Request, "there is no temporary view `{name}`");
    }
    Ok(Outcome::Nothing)
}

/// Whether an earlier run of the script got past this statement. A table that is there now was then
/// made by a later one.
fn has_run(session: &Session, snapshot: Option<&Snapshot>) -> bool {
    let Some(id) = &session.options.job_id else { return false };
    let committed =
        snapshot.into_iter().flat_map(|snapshot| identity::applied(id, snapshot)).map(|(statement, _)| statement);
    committed
        .chain(identity::read_generated_id(id).map(|(statement, _)| statement))
        .any(|statement: usize| statement > session.jobs_run)
}

/// A table whose log is damaged can be dropped. If a job id has to be looked up in it, that takes a log of
/// which no version is left, as after a DROP that was cut short.
fn load(session: &Session, root: &Location) -> Result<Option<Arc<Snapshot>>> {
    match Snapshot::load(root, None) {
        Err(error) if error.kind != Kind::Storage => Err(error),
        Err(_) if session.options.job_id.is_none() || Log::new(root).list_from(0)?.earliest().is_none() => Ok(None),
        loaded => loaded,
    }
}

/// Removes a table's folder but for the tables within it. A symbolic link goes, and what it leads to stays.
fn remove(root: &Location, is_dry: bool) -> Result<Removed> {
    if is_link(root) {
        let (folder, name) = root.split();
        return if is_dry { Ok(()) } else { folder.delete(&[name]) }.map(|()| Removed::default());
    }
    let mut files = root.list("")?;
    let nested = Folders::tables(&files);
    files.retain(|file| !nested.holds(&file.name));
    let links = Folders::links(root, &files);
    files.retain(|file| !links.holds(&file.name));
    if !is_dry {
        // The log goes last and from its start, so that no older version ever passes for the latest, and
        // a DROP that was cut short finds the table again.
        let is_version = |name: &&str| name.starts_with("_delta_log/0") || *name == "_delta_log";
        let names = files.iter().map(|file| &file.name).chain(&links.0).map(String::as_str);
        let (log, rest): (Vec<&str>, Vec<&str>) = names.partition(is_version);
        let (older, last) = log.split_at(log.iter().rposition(|name| name.ends_with(".json")).unwrap_or(0));
        [&rest[..], older, last].into_iter().try_for_each(|names| root.delete(names))?;
        root.remove_if_empty();
    }
    Ok(Removed::of(&files))
}

pub fn table(session: &mut Session, table: &TableName, if_exists: bool) -> Result<Outcome> {
    if let Some(name) = session.view_name(table) {
        return view(session, &name, if_exists);
    }
    let (started, root, options) = (Instant::now(), session.locate(table)?, &session.options);
    let snapshot = load(session, &root)?;
    let is_absent = snapshot.is_none() && !Log::new(&root).exists()?;
    let is_managed =
        matches!(table, TableName::Named(parts) if !options.tables.contains_key(&parts.join(".").to_lowercase()));
    let skip = |why: String| {
        session.warn(why);
        Ok(Outcome::Nothing)
    };
    if is_absent && if_exists {
        return Ok(Outcome::Nothing);
    } else if is_absent && options.job_id.is_some() {
        return skip(format!("there is no table at {root}; an earlier run of this job id may have dropped it"));
    } else if is_absent {
        return Err(Snapshot::absent(&root));
    } else if has_run(session, snapshot.as_deref()) {
        return skip(format!("keeping {root}: an earlier run of this job id got past the DROP TABLE"));
    } else if !is_managed {
        return skip(format!("{root} stays as it is: as in Spark, only a table of the warehouse loses its files"));
    } else if let Some(snapshot) = snapshot {
        features::check_writable(&snapshot.definition).map_err(|error| error.within(&root))?;
    }
    let removed = remove(&root, options.dry_run)?;
    Ok(Outcome::Job(JobResult {
        operation: "DROP TABLE".into(),
        table: root.to_string(),
        job_id: options.job_id.clone().unwrap_or_default(),
        files_removed: removed.files,
        seconds: started.elapsed().as_secs_f64(),
        dry_run: options.dry_run,
        notes: super::columns([("bytes_removed", removed.bytes.to_string())]),
        ..JobResult::default()
    }))
}
