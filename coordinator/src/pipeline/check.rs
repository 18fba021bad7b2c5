//! Finds a pipeline's mistakes before anything runs, by working out the columns of each table in turn.

use super::Run;
use super::file::{Table, TableKind};
use super::graph::{Edge, Vertex};
use super::refresh::statements::FAILED_COLUMN;
use super::refresh::{Analysis, Input, Part, condition};
use super::step;
use super::yaml::Text;
use crate::Session;
use crate::log::Snapshot;
use crate::sql::Source;
use dredge_common::schema::{Schema, Shape, find};
use dredge_common::settings::suggestion;
use dredge_common::{Error, Kind, Result, fail};
use dredge_proto::Layout;
use std::collections::{HashMap, HashSet};

/// By address, the columns that tables will have once the run is over. Those of a table that still
/// waits for its first file are unknown, and so are those below it.
pub type Columns = HashMap<String, Schema>;

struct Checker<'a> {
    run: &'a Run<'a>,
    session: &'a Session,
    columns: Columns,
}

pub fn check(run: &Run, session: &Session) -> Result<Columns> {
    let mut checker = Checker { run, session, columns: Columns::new() };
    for &index in &run.selected {
        checker.table(index)?;
    }
    run.slice.as_deref().map(|slice| checker.slice(slice)).transpose()?;
    Ok(checker.columns)
}

/// Any other error is no mistake in the file. The table's own job will meet it, and stop only those below.
fn mistakes<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind, Kind::Request | Kind::Interrupted(_)) => Err(error),
        result => Ok(result.ok()),
    }
}

fn check_names(table: &Table, columns: &Schema) -> Result<()> {
    let is_mapped = table
        .properties
        .iter()
        .any(|(name, mode)| name == "delta.columnMapping.mode" && !mode.eq_ignore_ascii_case("none"));
    if table.quarantines() && find(&columns.0, FAILED_COLUMN).is_some() {
        fail!(Request, "the quarantine table needs the name `{FAILED_COLUMN}` for itself; rename that column with AS");
    }
    columns.check_names(is_mapped)
}

impl Checker<'_> {
    fn placed(&self, line: usize, error: Error) -> Error {
        self.run.graph.pipeline.document.placed(line, error)
    }

    fn placed_in(&self, sql: &Text, table: &Table, error: Error) -> Error {
        self.run.graph.pipeline.document.placed_in_sql(sql, error.within(&table.name.value))
    }

    fn input(&self, edge: &Edge) -> Result<Option<Input>> {
        if let Some(columns) = self.columns.get(&edge.root.to_string()) {
            return Input::foreseen(&edge.name, &edge.root, columns).map(Some);
        }
        let snapshot = mistakes(Snapshot::load(&edge.root, None)).map_err(|error| self.placed(edge.line, error))?;
        match snapshot {
            Some(Some(snapshot)) => {
                Input::foreseen(&edge.name, &edge.root, &snapshot.definition.shape.schema).map(Some)
            }
            Some(None) if edge.writer.is_none() => {
                let (name, root, hint) = (&edge.name, &edge.root, suggestion(&edge.name, self.run.graph.names()));
                let message =
                    format!("there is no table `{name}` in the pipeline, and no Delta table at {root}.{hint}");
                Err(self.placed(edge.line, Error::new(Kind::Request, message)))
            }
            _ => Ok(None),
        }
    }

    fn table(&mut self, index: usize) -> Result<()> {
        let vertex = &self.run.graph.vertices[index];
        let table = vertex.table;
        let inputs = vertex.inputs.iter().map(|edge| self.input(edge)).collect::<Result<Vec<_>>>()?;
        let Some(inputs) = inputs.into_iter().collect::<Option<Vec<Input>>>() else { return Ok(()) };
        let own = |error: Error| self.placed(table.name.line, error.within(&table.name.value));
        let columns = match &table.kind {
            // A landing file that cannot be read fails its own table, and not the whole pipeline.
            TableKind::Ingest(landing) => {
                step::ingest(self.run, index, landing).and_then(|job| job.columns(self.session)).ok().flatten()
            }
            TableKind::Sql(sql) => self.query(vertex, sql, &inputs)?,
            TableKind::Changes(log) => {
                let source = &inputs[0].shape.schema;
                self.named(source, log.keys.iter().chain([&log.sequence_by]).chain(&log.except))?;
                self.conditions(table, source, log.delete_when.iter())?;
                Some(step::apply_changes(self.run, index, log).columns(source).map_err(own)?)
            }
        };
        let Some(columns) = columns else { return Ok(()) };
        self.named(&columns, table.partition_by.iter().chain(&table.zorder_by).chain(&table.cluster_by))?;
        let is_partition =
            |name: &&Text| table.partition_by.iter().any(|own| own.value.eq_ignore_ascii_case(&name.value));
        if let Some(name) = table.zorder_by.iter().find(is_partition) {
            let message =
                format!("`{}` is a partition column, which has one value in each file; Z-order by others", name.value);
            return Err(self.placed(name.line, Error::new(Kind::Request, message)));
        }
        let checked = if let TableKind::Changes(_) = table.kind { &inputs[0].shape.schema } else { &columns };
        self.conditions(table, checked, table.expect.iter().map(|check| &check.condition))?;
        if matches!(table.kind, TableKind::Sql(_)) && table.quarantines() {
            self.columns.insert(vertex.quarantine.to_string(), Part::Quarantined.columns(&columns));
        }
        self.columns.insert(vertex.root.to_string(), columns);
        Ok(())
    }

    fn query(&self, vertex: &Vertex, sql: &Text, inputs: &[Input]) -> Result<Option<Schema>> {
        let table = vertex.table;
        let source = Source::single(&sql.value)?;
        let analysis = match Analysis::new(self.session, &source, inputs) {
            // The history of a table of the pipeline may be yet to come.
            Err(_) if vertex.inputs.iter().any(|edge| !edge.is_direct && edge.writer.is_some()) => None,
            analysis => mistakes(analysis).map_err(|error| self.placed_in(sql, table, error))?,
        };
        let Some(analysis) = analysis else { return Ok(None) };
        check_names(table, &analysis.columns).map_err(|error| self.placed_in(sql, table, error))?;
        let mut checked = HashSet::new();
        for check in &table.expect {
            checked.extend(Source::single(&check.condition.value)?.words());
        }
        if table.quarantines() && analysis.is_random_in(&checked) {
            let message = "a random value decides which rows are checked, so one could be both kept and quarantined, or \
                           neither; compute it in a table of its own";
            return Err(self.placed_in(sql, table, Error::new(Kind::Request, message)));
        }
        Ok(Some(analysis.columns))
    }

    fn named<'a>(&self, columns: &Schema, names: impl Iterator<Item = &'a Text>) -> Result<()> {
        let shape = Shape::new(&Layout { schema: columns.to_json(), ..Layout::default() })?;
        for name in names.filter(|name| find(&columns.0, &name.value).is_none()) {
            shape.resolve(&name.value.split('.').collect::<Vec<_>>()).map_err(|error| self.placed(name.line, error))?;
        }
        Ok(())
    }

    fn conditions<'a>(&self, table: &Table, columns: &Schema, mut texts: impl Iterator<Item = &'a Text>) -> Result<()> {
        texts.try_for_each(|text| {
            condition(self.session, &text.value, columns).map(drop).map_err(|error| self.placed_in(text, table, error))
        })
    }

    /// Some SQL table must have the columns of `--where`.
    fn slice(&self, slice: &str) -> Result<()> {
        let vertices = self.run.selected.iter().map(|index| &self.run.graph.vertices[*index]);
        let mut refusal = None;
        for vertex in vertices.filter(|vertex| matches!(vertex.table.kind, TableKind::Sql(_))) {
            match self.columns.get(&vertex.root.to_string()).map(|columns| condition(self.session, slice, columns)) {
                Some(Err(error)) => _ = refusal.get_or_insert(error.within(vertex.name())),
                Some(Ok(_)) | None => return Ok(()),
            }
        }
        let cause = refusal.map_or("none is selected".into(), |error| error.message);
        fail!(Request, "--where applies to no SQL table: {cause}")
    }
}
