//! TRUNCATE, DROP TABLE and DROP VIEW.

use super::Truncate;
use super::files::{Nested, without_links};
use crate::job::{Job, JobResult, Planning, identity};
use crate::log::{Log, Snapshot, features};
use crate::sql::TableName;
use crate::{Outcome, Session};
use dredge_common::storage::Location;
use dredge_common::{Kind, Result, fail};
use dredge_proto::{JobKind, Operation, Plan};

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

/// The temporary view that a name stands for, if any.
pub fn view_name(session: &Session, table: &TableName) -> Option<String> {
    let is_bare = matches!(table, TableName::Named(parts) if parts.len() == 1);
    Some(table.default_alias()).filter(|name| is_bare && session.views.contains_key(name))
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
    let prefix = format!("dredge/{id}/");
    let apps = snapshot.iter().flat_map(|snapshot| snapshot.txns.keys());
    let committed = apps.filter_map(|app| app.strip_prefix(&prefix)?.split_once('/')?.0.parse().ok());
    committed
        .chain(identity::read_generated_id(id).map(|(statement, _)| statement))
        .any(|statement: usize| statement > session.jobs_run)
}

/// A table whose log is damaged can be dropped, unless a job id has to be looked up in it.
fn load(session: &Session, root: &Location) -> Result<Option<std::sync::Arc<Snapshot>>> {
    match Snapshot::load(root, None) {
        Err(error) if error.kind == Kind::Storage && session.options.job_id.is_none() => Ok(None),
        loaded => loaded,
    }
}

pub fn table(session: &mut Session, table: &TableName, if_exists: bool) -> Result<Outcome> {
    if let Some(name) = view_name(session, table) {
        return view(session, &name, if_exists);
    }
    let (started, root) = (std::time::Instant::now(), session.locate(table)?);
    let snapshot = load(session, &root)?;
    if has_run(session, snapshot.as_deref()) {
        session.warn(format!("keeping {root}: an earlier run of this job id got past the DROP TABLE"));
        return Ok(Outcome::Nothing);
    } else if snapshot.is_none() && !Log::new(&root).exists()? {
        return if if_exists { Ok(Outcome::Nothing) } else { Err(Snapshot::absent(&root)) };
    }
    if !matches!(table, TableName::Named(parts) if !session.options.tables.contains_key(&parts.join(".").to_lowercase()))
    {
        session.warn(format!("{root} stays as it is: as in Spark, only a table of the warehouse loses its files"));
        return Ok(Outcome::Nothing);
    }
    if let Some(Err(error)) = snapshot.map(|snapshot| features::check_writable(&snapshot.definition)) {
        return Err(error.within(&root));
    }
    let mut files = root.list("")?;
    let nested = Nested::among(&files);
    files.retain(|file| !nested.holds(&file.name));
    let files = without_links(&root, files);
    let removed = super::Removed::of(&files);
    if !session.options.dry_run {
        // The log goes last and from its start, so that no older version ever passes for the latest, and
        // a DROP that was cut short finds the table again.
        let is_version = |name: &&str| name.strip_prefix("_delta_log/").is_some_and(|name| name.starts_with('0'));
        let (log, rest): (Vec<&str>, Vec<&str>) = files.iter().map(|file| file.name.as_str()).partition(is_version);
        let (older, last) = log.split_at(log.iter().rposition(|name| name.ends_with(".json")).unwrap_or(0));
        [&rest[..], older, last].into_iter().try_for_each(|names| root.delete(names))?;
        root.remove_if_empty();
    }
    Ok(Outcome::Job(JobResult {
        operation: "DROP TABLE".into(),
        table: root.to_string(),
        job_id: session.options.job_id.clone().unwrap_or_default(),
        files_removed: removed.files,
        seconds: started.elapsed().as_secs_f64(),
        dry_run: session.options.dry_run,
        notes: super::columns([("bytes_removed", removed.bytes.to_string())]),
        ..JobResult::default()
    }))
}
