//! The job that keeps a table equal to what a log of inserts, updates and deletes adds up to.
//!
//! While the log only grows, its new rows are merged in. After anything else the table is rebuilt, which is
//! how a row erased from the log leaves it.

use super::deleted::Deleted;
use super::history::{Changes, Gap, has_foreign_write};
use super::screen::{Screen, condition};
use super::sequence::{END, LATEST, START, Sequence};
use super::{Report, Target, explain, plan_sql, quarantine, target};
use crate::Session;
use crate::job::{Job, Planning, identity, state};
use crate::log::{Definition, Snapshot};
use crate::scan::Provider;
use crate::sql::{Planner, TableName, quote};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::ExecutionPlan;
use dredge_common::schema::{Field, Naming, Schema, Type, find};
use dredge_common::settings::suggestion;
use dredge_common::{Error, Kind, Result, fail};
use dredge_proto::{Add, JobKind, Operation, Plan, Version};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::collections::HashSet;
use std::sync::Arc;

/// The name of the state, and of the plan's choice, that is a [`Progress`].
const STATE: &str = "changes";
const EVENTS: &str = "__dredge_events";

#[derive(Debug, Clone)]
pub struct ApplyChanges {
    pub target: Target,
    /// The table of events.
    pub from: TableName,
    pub keys: Vec<String>,
    pub sequence_by: String,
    pub delete_when: Option<String>,
    /// Columns of the events that the table does not get.
    pub except: Vec<String>,
    /// Keeps every version of a row (SCD type 2), not only the current one.
    pub keeps_history: bool,
    pub full_refresh: bool,
}

#[derive(Serialize, Deserialize)]
struct Progress {
    format: u32,
    /// A digest of all that decides what the events add up to.
    definition: String,
    source_id: String,
    source_version: Version,
    /// The first version of the table itself that the run did not see.
    next_version: Version,
}

enum Refresh {
    Nothing,
    /// The files of the new events.
    Merge(Vec<Arc<Add>>),
    Full(String),
}

impl ApplyChanges {
    pub fn run(&self, session: &Session) -> Result<Report> {
        super::run(session, self, &self.target, 1, &format!("{self:?}"))
    }

    /// The table's columns, given those of the events.
    pub fn columns(&self, source: &Schema) -> Result<Schema> {
        let named = |name: &String| match find(&source.0, name) {
            Some(position) => Ok(position),
            None => {
                let hint = suggestion(name, source.0.iter().map(|field| field.name.as_str()));
                fail!(Request, "the changes have no column `{name}`.{hint} They have: {source}")
            }
        };
        let (left_out, sequence) =
            (self.except.iter().map(named).collect::<Result<Vec<_>>>()?, named(&self.sequence_by)?);
        let keys = self.keys.iter().map(named).collect::<Result<Vec<_>>>()?;
        if keys.is_empty() || keys.contains(&sequence) || HashSet::<&usize>::from_iter(&keys).len() < keys.len() {
            fail!(Request, "`keys` takes one or more different columns, and `sequence_by` another");
        }
        for position in keys.iter().chain([&sequence]) {
            let Field { name, kind, .. } = &source.0[*position];
            if kind.is_nested() {
                fail!(Request, "`{name}` is {kind}, but keys and sequence must have plain types");
            } else if left_out.contains(position) && !(self.keeps_history && *position == sequence) {
                fail!(Request, "`{name}` cannot be left out: later changes are compared with it");
            }
        }
        // By way of Arrow, a column sheds its constraints and its place in the other table's files.
        let plain = |field: &Field| match field.kind {
            Type::Variant => Ok(Field::new(&field.name, Type::Variant)),
            _ => Ok(Field::new(&field.name, Type::from_arrow(&field.kind.to_arrow(Naming::Logical("UTC")))?)),
        };
        let kept = source.0.iter().enumerate().filter(|(position, _)| !left_out.contains(position));
        let span = [START, END].into_iter().filter(|_| self.keeps_history);
        let span = span.map(|name| Ok(Field::new(name, source.0[sequence].kind.clone())));
        kept.map(|(_, field)| plain(field)).chain(span).collect::<Result<_>>().map(Schema)
    }

    fn sequence<'a>(&'a self, source: &'a Snapshot) -> Sequence<'a> {
        Sequence {
            shape: &source.definition.shape,
            keys: self.keys.iter().map(|key| vec![key.clone()]).collect(),
            by: Some(vec![self.sequence_by.clone()]),
            delete_when: self.delete_when.as_deref(),
            keeps_history: self.keeps_history,
        }
    }

    fn progress(&self, planning: &Planning, source: &Snapshot) -> Progress {
        let expect = self.target.expect.iter().map(|test| json!([test.name, test.check, test.on_fail as u8]));
        let definition = json!([
            [&self.keys, &self.except],
            [Some(&self.sequence_by), self.delete_when.as_ref()],
            self.keeps_history,
            expect.collect::<Vec<_>>(),
            source.definition.shape.schema.to_string(),
            source.definition.shape.leaves(),
            planning.session.settings.time_zone(),
        ]);
        Progress {
            format: 1,
            definition: identity::digest(&definition.to_string()),
            source_id: source.definition.metadata.id.clone(),
            source_version: source.version,
            next_version: planning.snapshot.as_ref().map_or(0, |table| table.version + 1),
        }
    }

    fn choose(&self, planning: &Planning, source: &Snapshot, now: &Progress) -> Result<Refresh> {
        let full = |reason: &str| Ok(Refresh::Full(reason.into()));
        let Some(table) = planning.snapshot.as_ref() else { return full("the table is new") };
        if self.full_refresh {
            return full("--full-refresh");
        }
        let Some(then) = state::read::<Progress>(table, STATE)? else {
            if !table.files.is_empty() {
                fail!(
                    Request,
                    "{} has rows that did not come from these changes; a full refresh replaces them",
                    planning.root
                );
            }
            return full("the table is new");
        };
        super::check_format(planning.root, then.format)?;
        if then.source_id != now.source_id || then.source_version > now.source_version {
            return full("the changes come from another table");
        } else if then.definition != now.definition {
            return full("its definition, or the columns of the changes, changed");
        }
        match has_foreign_write(table, then.next_version, &state::app_id(STATE))? {
            Some(false) => {}
            Some(true) => return full("its rows were changed or restored outside the pipeline"),
            None => return full(&format!("it {}", Gap::Cleaned.told())),
        }
        let stores = &planning.session.resources.stores;
        let gap = match Changes::read(source, then.source_version)?.map(Changes::net) {
            Ok(changes) if changes.is_empty() => return Ok(Refresh::Nothing),
            Ok(changes) if !changes.only_appends() => return full("events were updated or deleted"),
            Ok(changes) if changes.is_vacuumed(source, stores)? => Gap::Vacuumed,
            Ok(changes) => return Ok(Refresh::Merge(changes.added)),
            Err(gap) => gap,
        };
        full(&format!("the table of events {}", gap.told()))
    }

    /// Makes [`EVENTS`] stand for those in the files that pass. A deletion often has no values to check.
    fn screen(&self, planner: &Planner, source: &Snapshot, files: Vec<Arc<Add>>) -> Result<Screen> {
        let mut log = Provider::of_table(planner, source);
        log.files = files;
        planner.bind("__dredge_log", log);
        let rows = plan_sql(planner, "SELECT * FROM __dredge_log")?;
        let is_deletion = self.delete_when.as_ref().map(|text| condition(planner, text, &rows)).transpose();
        let is_deletion = is_deletion.map_err(|error| error.within("`delete_when`"))?;
        let screen = Screen::new(planner, rows, &self.target.expect, is_deletion)?;
        planner.bind_query(EVENTS, screen.kept()?);
        Ok(screen)
    }

    fn check_sequence(&self, planner: &Planner) -> Result<()> {
        let unordered =
            plan_sql(planner, &format!("SELECT 1 FROM {EVENTS} WHERE {} IS NULL LIMIT 1", quote(&self.sequence_by)))?;
        for batch in planner.engine.batches(planner.engine.physical(&unordered)?)? {
            if batch?.num_rows() > 0 {
                fail!(
                    Data,
                    "a change has no `{}`, so its place is unknown; drop or quarantine such rows with an expectation",
                    self.sequence_by
                );
            }
        }
        Ok(())
    }

    fn rebuilt(&self, planner: &Planner, sequence: &Sequence, table: &Definition) -> Result<LogicalPlan> {
        planner.bind_query(LATEST, plan_sql(planner, &sequence.latest(EVENTS))?);
        target::stored(planner, table, plan_sql(planner, &sequence.rebuilt())?)
    }
}

impl Job for ApplyChanges {
    fn name(&self) -> &'static str {
        "MERGE"
    }

    fn plan(&self, planning: &mut Planning) -> Result<Plan> {
        let source = Snapshot::required(&planning.session.locate(&self.from)?, None)?;
        let (columns, sequence) = (self.columns(&source.definition.shape.schema)?, self.sequence(&source));
        quarantine::catch_up(planning, &self.target)?;
        let progress = self.progress(planning, &source);
        let refresh = self.choose(planning, &source, &progress)?;
        let files = match &refresh {
            Refresh::Merge(files) => files.clone(),
            Refresh::Full(_) => source.files.clone(),
            Refresh::Nothing => {
                let output = planning.table()?.definition.output(&planning.session.settings, planning.stem)?;
                let mut plan =
                    Plan { output, operation: Operation::new(JobKind::Merge, self.name(), []), ..Plan::default() };
                explain(&mut plan, "none", "no new changes".into());
                return Ok(plan);
            }
        };
        let screen = self.screen(&planning.planner, &source, files)?;
        self.check_sequence(&planning.planner)?;
        let is_full = matches!(refresh, Refresh::Full(_));
        let mut plan;
        if let Refresh::Full(reason) = refresh {
            let table;
            (plan, table) = self.target.prepare(planning, &columns, true)?;
            plan.operation = Operation::new(JobKind::Write, "WRITE", [("mode", "Overwrite".into())]);
            planning.planner.pin(STATE, serde_json::to_string(&progress)?);
            crate::write::add_query_tasks(planning, &self.rebuilt(&planning.planner, &sequence, &table)?, &mut plan)?;
            Deleted::none(&sequence, &table.metadata.id)?.update(planning, &mut plan)?;
            explain(&mut plan, "full", reason);
        } else {
            plan = sequence.plan(planning, EVENTS)?;
            explain(&mut plan, "merge", format!("new changes, up to their version {}", source.version));
        }
        quarantine::clear(planning, &mut plan);
        screen.survey(planning, &mut plan, &self.target, &source.definition.shape.schema.0, is_full)?;
        state::write(planning, &mut plan, STATE, &progress)?;
        Ok(plan)
    }

    fn query(&self, planner: &Planner, table: &Definition) -> Result<Arc<dyn ExecutionPlan>> {
        let progress = planner.pinned_text(STATE).ok_or_else(|| Error::internal("the plan has no source"))?;
        let Progress { source_id, source_version, .. } = serde_json::from_str(&progress)?;
        let source = match Snapshot::required(&planner.session.locate(&self.from)?, Some(source_version)) {
            Ok(source) if source.definition.metadata.id == source_id => source,
            Err(error) if error.kind != Kind::Request => return Err(error),
            _ => fail!(Missing, "version {source_version} of the changes, which the job read, is gone"),
        };
        self.screen(planner, &source, source.files.clone())?;
        planner.engine.physical(&self.rebuilt(planner, &self.sequence(&source), table)?)
    }
}
