//! Getting each row that is set aside into the quarantine table exactly once.
//!
//! No commit spans two tables. So the rows first go into a file, the outbox, which is a state of the main
//! table and counts from its commit. A second job appends them to the quarantine table, with the state's
//! token as a `txn`, and then deletes the file. Whoever finds an outbox left by a crash delivers it, before
//! planning anything that would replace it.

use super::screen::PATH_COLUMN;
use super::{Target, bind_file, plan_sql, state_writer, target};
use crate::Session;
use crate::job::{self, Job, JobResult, Planning, now, state};
use crate::log::{Definition, Snapshot};
use crate::sql::{Planner, Source, TableName};
use arrow::array::{ArrayRef, ListBuilder, RecordBatch, StringBuilder};
use arrow::datatypes::{self, DataType, SchemaRef};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_plan::ExecutionPlan;
use dredge_common::schema::{Field, Schema, find};
use dredge_common::storage::Location;
use dredge_common::{Kind, Result, fail};
use dredge_proto::{ERROR_COLUMN, JobKind, LINE_COLUMN, Operation, Plan, RECORD_COLUMN, Txn};
use dredge_worker::read::{Prefetch, footer};
use parquet::arrow::ArrowWriter;
use std::sync::Arc;

const STATE: &str = "outbox";
/// In a result's notes, if the commit has an outbox.
const SET_ASIDE: &str = "quarantined";
/// In the file's footer.
const REPLACES: &str = "dredge.replaces";
const APP_PREFIX: &str = "dredge/quarantine/";

/// What an outbox does to the quarantine table.
#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    Appends,
    /// Even without rows, so that queries can read the table from the start.
    Creates,
    Replaces,
}

pub struct Outbox {
    writer: ArrowWriter<Vec<u8>>,
    schema: SchemaRef,
    /// Where the failing rows have each of its columns but the last.
    sources: Vec<usize>,
    rows: usize,
    effect: Effect,
}

impl Outbox {
    pub fn new(failing: &datatypes::Schema, columns: &[Field], effect: Effect) -> Result<Self> {
        let free = |name: &str| {
            let mut names = std::iter::successors(Some(name.to_string()), |name| Some(format!("_{name}")));
            names.find(|name| find(columns, name).is_none()).unwrap_or_default()
        };
        let own = columns.iter().map(|field| (field.name.to_lowercase(), field.name.clone()));
        let origin =
            [(PATH_COLUMN, "_file"), (LINE_COLUMN, "_line"), (ERROR_COLUMN, "_error"), (RECORD_COLUMN, "_record")];
        let named = own.chain(origin.map(|(source, name)| (source.into(), free(name))));
        let (sources, mut fields): (Vec<usize>, Vec<_>) = named
            .filter_map(|(source, name)| {
                let (position, field) = failing.column_with_name(&source)?;
                Some((position, datatypes::Field::new(name, field.data_type().clone(), true)))
            })
            .unzip();
        fields.push(datatypes::Field::new(free("_failed_checks"), DataType::new_list(DataType::Utf8, true), true));
        let schema = Arc::new(datatypes::Schema::new(fields));
        let writer = state_writer(schema.clone(), &[(REPLACES, &(effect == Effect::Replaces).to_string())])?;
        Ok(Self { writer, schema, sources, rows: 0, effect })
    }

    /// `failed` has the names of the checks that each row failed.
    pub fn add(&mut self, planning: &Planning, rows: &RecordBatch, failed: Vec<Vec<&str>>) -> Result<()> {
        let mut names = ListBuilder::new(StringBuilder::new());
        failed.into_iter().for_each(|failed| names.append_value(failed.into_iter().map(Some)));
        let columns = self.sources.iter().map(|source| rows.column(*source).clone());
        let columns = columns.chain([Arc::new(names.finish()) as ArrayRef]).collect();
        self.writer.write(&RecordBatch::try_new(self.schema.clone(), columns)?)?;
        self.rows += rows.num_rows();
        if (self.writer.bytes_written() + self.writer.memory_size()) as u64 > planning.session.resources.memory / 4 {
            fail!(
                Data,
                "over {} rows are to be quarantined, which is more than --memory holds; raise it, or mend the rows",
                self.rows
            );
        }
        Ok(())
    }

    pub fn seal(self, planning: &Planning, plan: &mut Plan) -> Result<()> {
        if self.rows == 0 && self.effect == Effect::Appends {
            return Ok(());
        }
        plan.notes.insert(SET_ASIDE.into(), self.rows.to_string());
        state::write_bytes(planning, plan, STATE, self.writer.into_inner()?.into())
    }
}

/// Gives the plan no outbox, so that its commit also clears away those of runs that failed.
pub fn clear(planning: &Planning, plan: &mut Plan) {
    state::forget(planning, plan, STATE);
}

/// For a job that `quarantines` the rows that fail, and perhaps `replaces` its table. A table that merely has
/// the quarantine's name is never emptied.
pub fn effect(planning: &Planning, target: &Target, quarantines: bool, replaces: bool) -> Result<Effect> {
    if !quarantines && !replaces {
        return Ok(Effect::Appends);
    }
    Ok(match Snapshot::load(&target.quarantine_root(planning.session)?, None)? {
        None if quarantines => Effect::Creates,
        Some(table) if replaces && table.txns.keys().any(|app| app.starts_with(APP_PREFIX)) => Effect::Replaces,
        _ => Effect::Appends,
    })
}

struct Delivery {
    file: Location,
    size: u64,
    schema: Schema,
    replaces: bool,
    properties: Vec<(String, String)>,
    txn: Txn,
}

impl Delivery {
    fn rows(&self, planner: &Planner, table: &Definition) -> Result<LogicalPlan> {
        bind_file(planner, "__dredge_outbox", &self.file, self.size, &self.schema)?;
        target::stored(planner, table, plan_sql(planner, "SELECT * FROM __dredge_outbox")?)
    }
}

impl Job for Delivery {
    fn name(&self) -> &'static str {
        "WRITE"
    }

    fn is_idempotent(&self) -> bool {
        true
    }

    fn plan(&self, planning: &mut Planning) -> Result<Plan> {
        let operation = |mode: &str| Operation::new(JobKind::Write, self.name(), [("mode", mode.into())]);
        let is_done = |table: &&Arc<Snapshot>| {
            table.txns.get(&self.txn.app_id).is_some_and(|txn| txn.version >= self.txn.version)
        };
        if let Some(table) = planning.snapshot.as_ref().filter(is_done) {
            let output = table.definition.output(&planning.session.settings, planning.stem)?;
            return Ok(Plan { output, operation: operation("Append"), ..Plan::default() });
        }
        let address = TableName::Address(planning.root.to_string());
        let target = Target { properties: self.properties.clone(), ..Target::new(address) };
        let (mut plan, table) = target.prepare(planning, &self.schema, self.replaces)?;
        plan.operation = operation(if self.replaces { "Overwrite" } else { "Append" });
        plan.txns.push(self.txn.clone());
        crate::write::add_query_tasks(planning, &self.rows(&planning.planner, &table)?, &mut plan)?;
        Ok(plan)
    }

    fn query(&self, planner: &Planner, table: &Definition) -> Result<Arc<dyn ExecutionPlan>> {
        planner.engine.physical(&self.rows(planner, table)?)
    }
}

/// Delivers the outbox of this version of the main table, unless that has been done.
pub fn deliver(session: &Session, target: &Target, main: &Snapshot) -> Result<Option<JobResult>> {
    let outbox = state::token(main, STATE).zip(state::locate(main, STATE));
    let Some((token, file)) = outbox.filter(|_| !session.options.dry_run) else { return Ok(None) };
    let Some(entry) = file.stat()? else { return Ok(None) };
    let delivered = footer(&file, entry.size, Prefetch::Footer).and_then(|(footer, _)| {
        let mut notes = footer.metadata().file_metadata().key_value_metadata().into_iter().flatten();
        let delivery = Delivery {
            file: file.clone(),
            size: entry.size,
            schema: Schema::from_arrow(footer.schema().fields())?,
            replaces: notes.any(|note| note.key == REPLACES && note.value.as_deref() == Some("true")),
            properties: target::quarantine_properties(&target.properties),
            txn: Txn {
                app_id: format!("{APP_PREFIX}{}", main.definition.metadata.id),
                version: token,
                last_updated: Some(now()),
            },
        };
        job::run(session, &Source::default(), &delivery, &target.quarantine_root(session)?, 1, String::new())
    });
    match delivered {
        // Another run was quicker.
        Err(error) if error.kind == Kind::Missing && file.stat()?.is_none() => Ok(None),
        Err(error) => Err(error.within(format!(
            "version {} of {} is committed, and the next run will quarantine the rows that it set aside",
            main.version, main.log.root
        ))),
        Ok(result) => {
            let (folder, name) = file.split();
            folder.delete(&[name]).map(|()| Some(result))
        }
    }
}

pub fn deliver_after(session: &Session, target: &Target, result: &JobResult) -> Result<Option<JobResult>> {
    if !result.notes.contains_key(SET_ASIDE) || result.dry_run {
        return Ok(None);
    }
    deliver(session, target, &*Snapshot::required(&session.locate(&target.table)?, None)?)
}

/// Finishes what a run that died after its commit has left undone.
pub fn catch_up(planning: &Planning, target: &Target) -> Result<()> {
    let Some(main) = planning.snapshot.as_ref().filter(|_| !planning.session.options.dry_run) else { return Ok(()) };
    deliver(planning.session, target, main)?;
    state::sweep(planning.root, main.txns.values(), None)
}
