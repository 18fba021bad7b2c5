//! The job that loads the landing files that a table has not loaded yet. It is also `COPY INTO`.

use super::ledger::Ledger;
use super::screen::{MALFORMED, PATH_COLUMN, Screen};
use super::{FILES_LEFT, Landing, REASON, REFRESH, Report, Target, explain, failures, plan_sql, quarantine, target};
use crate::job::{Job, JobResult, Planning};
use crate::log::{Definition, Snapshot};
use crate::scan::{Provider, partition_values};
use crate::sql::{Planner, quote};
use crate::{Outcome, Session};
use datafusion::physical_plan::ExecutionPlan;
use dredge_common::schema::{Field, Schema, Shape, Type, find};
use dredge_common::storage::{Entry, Location, encode_path};
use dredge_common::{Error, Kind, Result, fail, units};
use dredge_proto::{
    Add, Dialect, ERROR_COLUMN, JobKind, LINE_COLUMN, Layout, NullableMap, Operation, Plan, RECORD_COLUMN,
};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// The key of the batch among a plan's choices.
const BATCH: &str = "landing";
const OPERATION: &str = "COPY INTO";

#[derive(Debug, Clone)]
pub struct Ingest {
    pub target: Target,
    pub landing: Landing,
    /// Replaces the table with the rows of all the files.
    pub full_refresh: bool,
}

/// What one commit loads. Files that land later are not its business, even if it is resumed.
#[derive(Serialize, Deserialize)]
struct Batch {
    folder: String,
    /// Names and sizes.
    files: Vec<(String, u64)>,
    /// The columns that are read.
    schema: String,
}

struct Listing {
    folder: Location,
    ledger: Ledger,
    /// Oldest first.
    waiting: Vec<Entry>,
    /// Loaded files that now have another size.
    changed: Vec<String>,
}

fn some_of(names: &[impl AsRef<str>]) -> String {
    let shown: Vec<&str> = names.iter().take(3).map(AsRef::as_ref).collect();
    let more = if names.len() > 3 { format!(" and {} more", names.len() - 3) } else { String::new() };
    shown.join(", ") + &more
}

impl Ingest {
    /// Loads one batch, in one commit.
    pub fn run(&self, session: &Session) -> Result<Report> {
        self.run_batch(session, 1)
    }

    /// Under one job id, each `number` is loaded once.
    pub fn run_batch(&self, session: &Session, number: usize) -> Result<Report> {
        match super::run(session, self, &self.target, number, &format!("{self:?}")) {
            Err(error) if error.message == self.nothing_yet().message => {
                let table = session.locate(&self.target.table)?.to_string();
                let result = JobResult {
                    operation: OPERATION.into(),
                    table,
                    dry_run: session.options.dry_run,
                    notes: [(REFRESH.into(), "none".into()), (REASON.into(), error.message)].into(),
                    ..JobResult::default()
                };
                Ok(Report { result, ..Report::default() })
            }
            report => report,
        }
    }

    /// What is left to do after the job of a `COPY INTO`.
    pub(crate) fn concluded(&self, session: &Session, outcome: Outcome) -> Result<Outcome> {
        let Outcome::Job(result) = outcome else { return Ok(outcome) };
        let report = Report::conclude(session, &self.target, result)?;
        if let Some(count) = failures(&report.result).get(MALFORMED).filter(|count| **count > 0) {
            session.warn(format!("malformed records set aside for {}: {count}", self.target.quarantine_root(session)?));
        }
        Ok(Outcome::Job(report.result))
    }

    /// How many files no run has loaded yet.
    pub fn pending(&self, session: &Session) -> Result<usize> {
        let root = session.locate(&self.target.table)?;
        Ok(self.list(session, &root, Snapshot::load(&root, None)?.as_deref())?.waiting.len())
    }

    /// The table's columns once the waiting files are loaded, if it has any by then.
    pub fn columns(&self, session: &Session) -> Result<Option<Schema>> {
        let root = session.locate(&self.target.table)?;
        let table = Snapshot::load(&root, None)?;
        let Listing { folder, waiting, .. } = self.list(session, &root, table.as_deref())?;
        let files = if self.landing.evolves { &waiting } else { &waiting[..self.batch_length(&waiting)] };
        Ok(self
            .landing
            .columns(session, self.lasting_columns(table.as_deref(), files), &folder, files)?
            .map(|columns| columns.table))
    }

    fn nothing_yet(&self) -> Error {
        Error::new(
            Kind::Request,
            format!("no file at {} has a row yet, so the table's columns are unknown", self.landing.path),
        )
    }

    fn batch_length(&self, waiting: &[Entry]) -> usize {
        if self.full_refresh { waiting.len() } else { self.landing.batch_length(waiting) }
    }

    /// A full refresh finds the columns anew, if it has anything to find them in.
    fn lasting_columns<'a>(&self, table: Option<&'a Snapshot>, files: &[Entry]) -> Option<&'a Schema> {
        let starts_afresh = self.full_refresh && (!files.is_empty() || self.landing.schema.is_some());
        table.filter(|_| !starts_afresh).map(|table| &table.definition.shape.schema)
    }

    fn list(&self, session: &Session, root: &Location, table: Option<&Snapshot>) -> Result<Listing> {
        let (folder, mut waiting) = self.landing.list(session)?;
        let ledger = Ledger::read(root, table, &folder, &waiting)?;
        let mut changed = Vec::new();
        if self.full_refresh {
            let gone = ledger.others(&waiting);
            if !gone.is_empty() {
                fail!(
                    Request,
                    "a full refresh of {root} would lose the rows of files that are no longer among those at {}: {}\n\
                     Put them back, or delete the table to start again without them.",
                    self.landing.path,
                    some_of(&gone)
                );
            } else if ledger.is_empty() && table.is_some_and(|table| !table.files.is_empty()) {
                fail!(
                    Request,
                    "a full refresh of {root} would lose its rows, which came from no landing file; delete the table first"
                );
            }
        } else if !self.landing.reloads {
            let is_changed = |entry: &&Entry| ledger.size_of(entry).is_some_and(|size| size != entry.size);
            changed = waiting.iter().filter(is_changed).map(|entry| entry.name.clone()).collect();
            waiting.retain(|entry| ledger.size_of(entry).is_none());
        }
        Ok(Listing { folder, ledger, waiting, changed })
    }

    /// The batch's rows, with where each comes from and what is wrong with it.
    fn screen(&self, planner: &Planner, batch: &Batch) -> Result<Screen> {
        let (landing, mut fields) = (&self.landing, Schema::parse(&batch.schema)?.0);
        let (folder, mut partition_columns) =
            (planner.session.resources.stores.locate(&batch.folder)?, vec![PATH_COLUMN.to_string()]);
        let in_folder = |position: usize| format!("__dredge_folder_{position}");
        let mut files = Vec::new();
        for (name, size) in &batch.files {
            let mut values = NullableMap::from([(PATH_COLUMN.into(), Some(folder.join(name).to_string()))]);
            for (column, value) in partition_values(name) {
                let Some(column) = find(&fields, &column).map(in_folder) else { continue };
                if !partition_columns.contains(&column) {
                    partition_columns.push(column.clone());
                }
                values.insert(column, value);
            }
            files.push(Arc::new(Add {
                path: encode_path(name),
                size: *size,
                partition_values: values,
                ..Add::default()
            }));
        }
        let selected = |(position, field): (usize, &Field)| match (quote(&field.name), in_folder(position)) {
            (name, folder) if partition_columns.contains(&folder) => {
                format!("coalesce({name}, CAST({folder} AS {})) AS {name}", field.kind)
            }
            (name, _) => name,
        };
        let mut selected: Vec<String> = fields.iter().enumerate().map(selected).collect();
        selected.extend(landing.file_column.iter().map(|name| format!("{PATH_COLUMN} AS {}", quote(name))));
        selected.extend([PATH_COLUMN, LINE_COLUMN, ERROR_COLUMN, RECORD_COLUMN].map(String::from));
        fields.push(Field::new(LINE_COLUMN, Type::Long));
        let texts = [ERROR_COLUMN, RECORD_COLUMN].into_iter().chain(partition_columns.iter().map(String::as_str));
        fields.extend(texts.map(|name| Field::new(name, Type::String)));
        let time_zone = Some(planner.session.settings.time_zone().into());
        let layout = Layout {
            root: batch.folder.clone(),
            schema: Schema(fields).to_json(),
            partition_columns,
            dialect: Some(Dialect { time_zone, ..landing.dialect.clone() }.into()),
            ..Layout::default()
        };
        let shape = Shape::new(&layout)?;
        planner.bind("__dredge_landing", Provider::new(planner, layout, shape, landing.format, files));
        let rows = plan_sql(planner, &format!("SELECT {} FROM __dredge_landing", selected.join(", ")))?;
        match landing.dialect.keeps_malformed {
            true => Screen::with_malformed(planner, rows, &self.target.expect),
            false => Screen::new(planner, rows, &self.target.expect, None),
        }
    }
}

impl Job for Ingest {
    fn name(&self) -> &'static str {
        OPERATION
    }

    fn plan(&self, planning: &mut Planning) -> Result<Plan> {
        let (session, old) = (planning.session, planning.snapshot.clone());
        quarantine::catch_up(planning, &self.target)?;
        let Listing { folder, ledger, waiting, changed } = self.list(session, planning.root, old.as_deref())?;
        if !changed.is_empty() {
            session.warn(format!(
                "files in {folder} have changed since they were loaded, and are not loaded again: {}. Give new data a new name",
                some_of(&changed)
            ));
        }
        let files = &waiting[..self.batch_length(&waiting)];
        let columns = self.landing.columns(session, self.lasting_columns(old.as_deref(), files), &folder, files)?;
        let columns = columns.ok_or_else(|| self.nothing_yet())?;
        columns.doubts.iter().for_each(|doubt| session.warn(doubt.clone()));
        let (mut plan, table) = self.target.prepare(planning, &columns.table, self.full_refresh)?;
        let parameters =
            [("mode", if self.full_refresh { "Overwrite" } else { "Append" }.into()), ("source", folder.to_string())];
        plan.operation = Operation::new(JobKind::Write, OPERATION, parameters);
        if files.is_empty() {
            let reason = if ledger.is_empty() {
                format!("there is no file at {}", self.landing.path)
            } else {
                "no new files".into()
            };
            explain(&mut plan, "none", reason);
            return Ok(plan);
        }
        let batch = Batch {
            folder: folder.to_string(),
            files: files.iter().map(|entry| (entry.name.clone(), entry.size)).collect(),
            schema: Schema(columns.read).to_json(),
        };
        planning.planner.pin(BATCH, serde_json::to_string(&batch)?);
        let (screen, bytes) = (self.screen(&planning.planner, &batch)?, files.iter().map(|entry| entry.size).sum());
        session.resources.control.begin("checking the rows", bytes);
        quarantine::clear(planning, &mut plan);
        screen.survey(planning, &mut plan, &self.target, &columns.table.0, self.full_refresh)?;
        crate::write::add_query_tasks(
            planning,
            &target::stored(&planning.planner, &table, screen.kept()?)?,
            &mut plan,
        )?;
        ledger.record(planning, &mut plan, files)?;
        let (refresh, which) = if self.full_refresh { ("full", "") } else { ("append", "new ") };
        let plural = if files.len() == 1 { "" } else { "s" };
        explain(&mut plan, refresh, format!("{} {which}file{plural}, {}", files.len(), units::show_size(bytes)));
        plan.notes.extend(
            (files.len() < waiting.len()).then(|| (FILES_LEFT.into(), (waiting.len() - files.len()).to_string())),
        );
        Ok(plan)
    }

    fn query(&self, planner: &Planner, table: &Definition) -> Result<Arc<dyn ExecutionPlan>> {
        let batch = planner.pinned_text(BATCH).ok_or_else(|| Error::internal("the plan has no batch"))?;
        let screen = self.screen(planner, &serde_json::from_str(&batch)?)?;
        planner.engine.physical(&target::stored(planner, table, screen.kept()?)?)
    }
}
