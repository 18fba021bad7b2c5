//! Keeps a table equal to its query.
//!
//! 1. `analysis` plans the query against one version of each input.
//! 2. `choice` compares those versions with the table's `progress`, reads the changes between them from
//!    the logs, and picks a way. Short of appending, `trace` follows the changes through the plan, and
//!    `keys` turns what they touch into a condition.
//! 3. `statements` spells that way as one INSERT or CREATE TABLE, whose commit carries the new progress.
//!
//! A quarantine table is kept in just the same way, with progress of its own: it equals the rows of the
//! query that fail. So no crash between the two commits can lose or double a row, and a row that is
//! erased upstream leaves the quarantine too.

mod analysis;
mod choice;
mod input;
mod keys;
mod progress;
mod recipe;
pub mod statements;
mod trace;

pub use analysis::{Analysis, condition};
pub use choice::has_same_columns;
pub use input::{Forecast, Input};
pub use statements::Part;

use super::file::Table;
use super::report::{EXPECTATIONS, REASON, REFRESH};
use crate::Session;
use crate::ingest::OnFail;
use crate::ingest::history::REBUILT_NOTE;
use crate::job::identity::digest;
use crate::job::{self, Job, JobResult, Planning};
use crate::log::{Definition, Snapshot};
use crate::sql::{Planner, Source};
use choice::{Choice, Chooser, Way};
use datafusion::physical_plan::ExecutionPlan;
use dredge_common::storage::Location;
use dredge_common::{Error, Kind, Result};
use dredge_proto::{JobKind, Operation, Plan};
use dredge_worker::node::DredgeExec;
use progress::Progress;
use recipe::{Prepared, Recipe};
use statements::Statements;
use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;

/// The key under which a plan keeps its [`Recipe`].
const RECIPE: &str = "refresh";

/// What the refresh of a table hands to that of its quarantine, so that both see the same rows.
#[derive(Default)]
pub struct Shared {
    pub inputs: Vec<Input>,
    /// In microseconds.
    pub clock: i64,
    /// Rows that have been counted, and none of which belongs in quarantine.
    clean: Option<Recipe>,
}

impl Shared {
    pub fn new(inputs: Vec<Input>) -> RefCell<Self> {
        RefCell::new(Self { inputs, clock: chrono::Utc::now().timestamp_micros(), clean: None })
    }
}

pub struct Refresh<'a> {
    pub session: &'a Session,
    pub table: &'a Table,
    pub sql: &'a str,
    pub part: Part,
    pub root: &'a Location,
    pub shared: &'a RefCell<Shared>,
    pub is_full: bool,
    /// The condition of `--where`, which applies if the table has its columns.
    pub slice: Option<&'a str>,
    /// This run has replaced the slice in a table above.
    pub follows_slice: bool,
}

struct Attempt<'a> {
    refresh: &'a Refresh<'a>,
    /// The condition on the rows to compute is evaluated only after the whole query.
    is_held_back: bool,
    has_condition: Cell<bool>,
    /// The last recipe that was used, with the files that it reads.
    prepared: RefCell<Option<Prepared>>,
}

impl Refresh<'_> {
    /// Of all that decides the table's rows, apart from its inputs.
    fn definition(&self) -> Result<String> {
        let mut text = format!("{}\n{}", Source::single(self.sql)?.canonical(), self.session.settings.time_zone());
        // A warning changes no row, but the quarantine names it.
        let matters = |on_fail: &OnFail| self.part == Part::Quarantined || !matches!(on_fail, OnFail::Warn);
        for check in self.table.expect.iter().filter(|check| matters(&check.on_fail)) {
            let action = match check.on_fail {
                OnFail::Fail => "fail",
                OnFail::Drop => "drop",
                OnFail::Quarantine => "quarantine",
                OnFail::Warn => "warn",
            };
            text += &format!("\n{} {action} {}", check.name, Source::single(&check.condition.value)?.canonical());
        }
        Ok(digest(&text))
    }

    pub fn run(&self) -> Result<JobResult> {
        let request = digest(&format!("{} {} {:?}", self.definition()?, self.is_full, self.slice));
        let attempt = |is_held_back| {
            let job =
                Attempt { refresh: self, is_held_back, has_condition: Cell::new(false), prepared: RefCell::default() };
            (job::run(self.session, &Source::default(), &job, self.root, 1, request.clone()), job.has_condition.get())
        };
        match attempt(false) {
            // Pushed below the query's own conditions, ours may have met a row that it cannot be evaluated on.
            (Err(error), true) if error.kind == Kind::Data && !error.message.contains(statements::FAILURE) => {
                attempt(true).0
            }
            (result, _) => result,
        }
    }

    /// What a run would choose, for inputs that are yet to change. It reads no rows.
    pub fn foresee(&self) -> Result<JobResult> {
        let (source, table) = (Source::single(self.sql)?, Snapshot::load(self.root, None)?);
        let old = table.as_deref().map(Progress::read).transpose()?.flatten();
        let inputs = self.shared.borrow().inputs.clone();
        let analysis = Analysis::new(self.session, &source, &inputs)?;
        let chooser =
            Chooser { refresh: self, analysis: &analysis, inputs: &inputs, table: table.as_deref(), old: old.as_ref() };
        let choice = chooser.choose()?;
        let read = inputs.iter().flat_map(Input::files).filter(|_| matches!(choice.way, Way::Full));
        Ok(JobResult {
            operation: "WRITE".into(),
            table: self.root.to_string(),
            bytes_read: read.map(|file| file.size).sum(),
            dry_run: true,
            notes: notes(&choice),
            ..JobResult::default()
        })
    }

    /// The inputs, none of them older than another run has already taken the table.
    fn inputs(&self, old: Option<&Progress>) -> Result<Vec<Input>> {
        let inputs = &mut self.shared.borrow_mut().inputs;
        for input in inputs.iter_mut() {
            let taken = old.and_then(|old| old.inputs.get(&input.name)).map(|mark| mark.version);
            if taken > input.snapshot.as_ref().map(|snapshot| snapshot.version) {
                *input = Input::of(&input.name, Snapshot::required(&input.root, None)?, input.is_direct);
            }
        }
        Ok(inputs.clone())
    }
}

fn notes(choice: &Choice) -> BTreeMap<String, String> {
    let rebuilt = choice.is_rebuild.then(|| (REBUILT_NOTE.into(), "true".into()));
    [(REFRESH.into(), choice.way.name().into()), (REASON.into(), choice.reason.clone())]
        .into_iter()
        .chain(rebuilt)
        .collect()
}

impl Attempt<'_> {
    /// Reads the keys that a choice needs. It gives the condition on the rows to replace, if there is one.
    fn settle(&self, chooser: &Chooser, statements: &Statements) -> Result<(Choice, Option<String>)> {
        let mut choice = chooser.choose()?;
        let scope = match &choice.way {
            Way::Keys(keys) => keys.scope(chooser.analysis),
            Way::Slice(slice) => {
                let slice = slice.clone();
                return Ok((choice, Some(slice)));
            }
            _ => return Ok((choice, None)),
        };
        let scope = match scope {
            // Old rows may be unreadable by now, or be ones that the query could never have taken.
            Err(error) if matches!(error.kind, Kind::Data | Kind::Missing | Kind::Request) => {
                return Ok((chooser.full(format!("{}, but they cannot all be read", choice.reason), false)?, None));
            }
            scope => scope?,
        };
        if !scope.is_listed {
            let rows = statements.restricted(self.refresh.sql, &scope.condition, false);
            let rows = Prepared::new(rows, 0, chooser.inputs, &choice.way)?;
            if DredgeExec::coverage(&rows.physical(self.refresh.session)?).files_skipped == 0 {
                return Ok((chooser.full(format!("{}, but too many to pick out", choice.reason), false)?, None));
            }
        }
        choice.reason += &format!(": {} changed", scope.count);
        Ok((choice, Some(scope.condition)))
    }

    /// By expectation, how many of the rows fail it. A row that must not fail stops the write instead.
    fn count_failures(&self, statements: &Statements, rows: &Prepared) -> Result<BTreeMap<String, i64>> {
        let mut counts: BTreeMap<_, _> = statements.table.expect.iter().map(|check| (check.name.clone(), 0)).collect();
        if statements.counted().next().is_some() {
            let counted = rows.with_sql(statements.failures(&rows.recipe.sql))?.numbers(self.refresh.session)?;
            counts.extend(statements.counted().map(|check| check.name.clone()).zip(counted));
        }
        let mut quarantined = statements.counted().filter(|check| matches!(check.on_fail, OnFail::Quarantine));
        self.refresh.shared.borrow_mut().clean =
            quarantined.all(|check| counts[&check.name] == 0).then(|| rows.recipe.clone());
        Ok(counts)
    }
}

impl Job for Attempt<'_> {
    fn name(&self) -> &'static str {
        "WRITE"
    }

    fn plan(&self, planning: &mut Planning) -> Result<Plan> {
        let (refresh, session, table) = (self.refresh, self.refresh.session, planning.snapshot.clone());
        let old = table.as_deref().map(Progress::read).transpose()?.flatten();
        let (source, inputs) = (Source::single(refresh.sql)?, refresh.inputs(old.as_ref())?);
        let analysis = Analysis::new(session, &source, &inputs)?;
        let chooser =
            Chooser { refresh, analysis: &analysis, inputs: &inputs, table: table.as_deref(), old: old.as_ref() };
        let statements =
            Statements { table: refresh.table, part: refresh.part, root: refresh.root, columns: &analysis.columns };
        let (choice, condition) = self.settle(&chooser, &statements)?;
        let mut notes = notes(&choice);
        if matches!(choice.way, Way::Nothing) {
            let output = planning.table()?.definition.output(&session.settings, planning.stem)?;
            return Ok(Plan {
                output,
                operation: Operation::new(JobKind::Write, self.name(), []),
                notes,
                ..Plan::default()
            });
        }

        self.has_condition.set(condition.is_some());
        let restricted = |condition: &String| statements.restricted(refresh.sql, condition, self.is_held_back);
        let rows = condition.as_ref().map_or_else(|| refresh.sql.into(), restricted);
        let rows = Prepared::new(rows, refresh.shared.borrow().clock, &inputs, &choice.way)?;
        if refresh.part == Part::Accepted && !refresh.table.expect.is_empty() && !session.options.dry_run {
            notes.insert(EXPECTATIONS.into(), serde_json::to_string(&self.count_failures(&statements, &rows)?)?);
        }
        let own =
            match refresh.part == Part::Quarantined && refresh.shared.borrow().clean.as_ref() == Some(&rows.recipe) {
                true => statements.part_of(&statements.restricted(refresh.sql, "false", false))?,
                false => statements.part_of(&rows.recipe.sql)?,
            };
        let mut statement = rows.with_sql(match (&choice.way, &condition) {
            _ if choice.creates => statements.create(table.as_ref().map(|table| &*table.definition), &own),
            (_, Some(condition)) => statements.replace(condition, &own),
            (Way::Append(_), _) => statements.append(&own),
            _ => statements.overwrite(&own),
        })?;
        let mut plan = statement.plan(planning)?;
        planning.planner.pin(RECIPE, serde_json::to_string(&statement.recipe)?);
        self.prepared.replace(Some(statement));

        if let Way::Keys(_) = choice.way {
            // The keys may be just what somebody has asked to have erased, and the log outlives a VACUUM.
            plan.operation.parameters.insert("predicate".into(), "the keys that changed".into());
        }
        plan.operation.parameters.extend(notes.clone());
        plan.notes.extend(notes);
        choice.progress.write(planning, &mut plan)?;
        Ok(plan)
    }

    fn query(&self, planner: &Planner, table: &Definition) -> Result<Arc<dyn ExecutionPlan>> {
        let pinned = planner.pinned_text(RECIPE).ok_or_else(|| Error::internal("the plan has no recipe"))?;
        let recipe: Recipe = serde_json::from_str(&pinned)?;
        let prepared = &mut *self.prepared.borrow_mut();
        let prepared = match prepared.take().filter(|prepared| prepared.recipe == recipe) {
            Some(known) => prepared.insert(known),
            None => prepared.insert(recipe.prepared(planner.session)?),
        };
        prepared.query(planner, table)
    }
}
