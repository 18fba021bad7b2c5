//! `--dry-run`: the graph, with the refresh that each table would get, and its size.
//!
//! A table whose inputs will not change is planned just as a run would plan it. For the others, the
//! choice follows from the kind of change that is expected above them.

use super::check::Columns;
use super::file::TableKind;
use super::refresh::{Forecast, Input, Part, Shared, has_same_columns};
use super::report::{NAME, REASON, REFRESH, note, noted};
use super::step::{self, Step, idle};
use super::{Run, Take};
use crate::ingest::history::REBUILT_NOTE;
use crate::job::JobResult;
use crate::log::Snapshot;
use crate::{Outcome, Session};
use arrow::array::{ArrayRef, RecordBatch, StringArray};
use dredge_common::Result;
use dredge_common::units::show_size;
use std::collections::BTreeMap;
use std::sync::Arc;

struct Previewer<'a> {
    run: &'a Run<'a>,
    session: &'a Session,
    columns: &'a Columns,
    results: BTreeMap<usize, JobResult>,
}

fn forecast(result: &JobResult) -> Forecast {
    match note(result, REFRESH) {
        "none" => Forecast::Nothing,
        "append" => Forecast::Appends,
        _ if result.notes.contains_key(REBUILT_NOTE) => Forecast::Rebuild,
        _ => Forecast::Changes,
    }
}

pub fn preview(run: &Run, session: &Session, columns: &Columns, draws: bool, take: Take) -> Result<()> {
    let mut previewer = Previewer { run, session, columns, results: BTreeMap::new() };
    for &index in &run.selected {
        let name = run.graph.vertices[index].name();
        let result = previewer.table(index).map_err(|error| error.within(name))?;
        previewer
            .results
            .insert(index, noted(JobResult { dry_run: true, version: None, ..result }, [(NAME, name.into())]));
    }
    if draws {
        return take(previewer.drawing()?.into(), true);
    }
    let is_last = |index| run.selected.last() == Some(index);
    run.selected.iter().try_for_each(|index| take(Outcome::Job(previewer.results[index].clone()), is_last(index)))
}

impl Previewer<'_> {
    fn table(&self, index: usize) -> Result<JobResult> {
        let (vertex, session) = (&self.run.graph.vertices[index], self.session);
        let mut inputs = Vec::new();
        for edge in &vertex.inputs {
            let forecast = edge.writer.and_then(|above| self.results.get(&above)).map(forecast).unwrap_or_default();
            let columns = self.columns.get(&edge.root.to_string());
            let fits = |table: &Arc<Snapshot>| {
                columns.is_none_or(|columns| has_same_columns(columns, &table.definition.shape.schema))
            };
            let mut input = match (Snapshot::load(&edge.root, None)?.filter(fits), columns) {
                (Some(table), _) => Input::of(&edge.name, table, edge.is_direct),
                (None, Some(columns)) => Input::foreseen(&edge.name, &edge.root, columns)?,
                (None, None) => return Ok(idle(vertex, "none", format!("{} has no rows yet", edge.name))),
            };
            input.forecast = if input.snapshot.is_some() { forecast } else { Forecast::Rebuild };
            inputs.push(input);
        }
        let above = || vertex.upstream().filter_map(|above| self.results.get(&above));
        let expected = inputs.iter().map(|input| input.forecast).find(|forecast| *forecast != Forecast::Nothing);
        let mut result = match (&vertex.table.kind, expected) {
            (TableKind::Ingest(landing), _) => step::ingest(self.run, index, landing)?.run(session)?.result,
            (TableKind::Changes(log), None) => step::apply_changes(self.run, index, log).run(session)?.result,
            (TableKind::Changes(_), Some(expected)) => {
                let name = &inputs[0].name;
                match expected == Forecast::Appends
                    && !self.run.is_full
                    && Snapshot::load(&vertex.root, None)?.is_some()
                {
                    true => idle(vertex, "merge", format!("new rows in {name}")),
                    false => idle(vertex, "full", format!("all of {name} is to be applied")),
                }
            }
            (TableKind::Sql(sql), expected) => {
                let follows_slice = above().any(|result| note(result, REFRESH) == "slice");
                let (step, shared) = (Step { run: self.run, index, follows_slice, emit: &drop }, Shared::new(inputs));
                let refresh = step.refresh(session, &sql.value, Part::Accepted, &shared);
                if expected.is_some() { refresh.foresee()? } else { refresh.run()? }
            }
        };
        // What the tables above read is the best guess at what they will write.
        result.bytes_read += above().map(|result| result.bytes_read).sum::<u64>();
        Ok(result)
    }

    /// Each table hangs below the last of its inputs to be done.
    fn hang(&self, parent: Option<usize>, indent: &str, lines: &mut Vec<(usize, String)>) {
        let (graph, selected) = (&self.run.graph, &self.run.selected);
        let parent_of = |index: usize| {
            selected.iter().copied().rfind(|above| graph.vertices[index].upstream().any(|own| own == *above))
        };
        let children: Vec<usize> = selected.iter().copied().filter(|index| parent_of(*index) == parent).collect();
        for &index in &children {
            let (branch, below) = match parent {
                None => ("", ""),
                Some(_) if children.last() == Some(&index) => ("└─ ", "   "),
                Some(_) => ("├─ ", "│  "),
            };
            lines.push((index, format!("{indent}{branch}{}", graph.vertices[index].name())));
            self.hang(Some(index), &format!("{indent}{below}"), lines);
        }
    }

    fn drawing(&self) -> Result<RecordBatch> {
        const HEADINGS: [&str; 6] = ["table", "reads", "size", "refresh", "to read", "reason"];
        let mut lines = Vec::new();
        self.hang(None, "", &mut lines);
        let mut rows = Vec::new();
        for (index, line) in lines {
            let (vertex, result) = (&self.run.graph.vertices[index], &self.results[&index]);
            let reads = match &vertex.table.kind {
                TableKind::Ingest(landing) => landing.path.clone(),
                _ => vertex.inputs.iter().map(|edge| edge.name.as_str()).collect::<Vec<_>>().join(", "),
            };
            let size = Snapshot::load(&vertex.root, None)?
                .map(|table| show_size(table.files.iter().map(|add| add.size).sum()));
            let (refresh, reason) = (note(result, REFRESH).into(), note(result, REASON).into());
            rows.push([line, reads, size.unwrap_or("new".into()), refresh, show_size(result.bytes_read), reason]);
        }
        let cells =
            |column: usize| Arc::new(StringArray::from_iter_values(rows.iter().map(|row| &row[column]))) as ArrayRef;
        Ok(RecordBatch::try_from_iter(HEADINGS.into_iter().enumerate().map(|(column, name)| (name, cells(column))))?)
    }
}
