//! MERGE, UPDATE and DELETE, which are one mechanism:
//!
//! 1. `source` reads the source once, so that a query that is not deterministic is safe.
//! 2. `prune` finds the files and row groups that its keys and the conditions can touch.
//! 3. `clauses` plans one query over only the columns that are needed. It gives, for each row that
//!    changes, where it is stored, which clause applies, and the new values.
//! 4. `collect` refuses ambiguous matches, and sets those rows aside by file.
//!
//! Then each touched file is a task, and so are the inserts.

mod assign;
mod clauses;
mod collect;
mod evolve;
mod prune;
mod source;
mod upsert;

pub use upsert::{Upsert, relation_at};

use crate::job::{Job, Planning};
use crate::scan::{Provider, coverage};
use crate::sql::{Action, Merge, When};
use clauses::Clauses;
use dredge_common::{Result, stats};
use dredge_proto::{Add, JobKind, Operation, Plan, ReadSet};
use dredge_worker::read::{DataFile, Prefetch, Table};
use dredge_worker::side_by_side;
use serde_json::json;
use source::Source;
use std::sync::Arc;

/// The live rows of some of the table's files, by the log or else by their footers.
pub fn count_rows(planning: &Planning, files: &[Arc<Add>]) -> Result<u64> {
    let table = Table::new(&planning.session.resources, &planning.table()?.definition.layout)?;
    let uncounted = files.iter().filter(|add| add.live_rows().is_none());
    let counted = side_by_side(uncounted, table.io_threads(), |add| {
        Ok(DataFile::open(&table, add, Prefetch::Footer)?.rows() - add.deleted_rows())
    })?;
    Ok(files.iter().filter_map(|add| add.live_rows()).chain(counted).sum())
}

impl Merge {
    fn has(&self, when: When) -> bool {
        self.clauses.iter().any(|clause| clause.when == when)
    }

    fn operation(&self) -> Operation {
        let described = |when: When| {
            let clauses = self.clauses.iter().filter(|clause| clause.when == when).map(|clause| {
                let action = match clause.action {
                    Action::Delete => "delete",
                    _ if when == When::NotMatched => "insert",
                    _ => "update",
                };
                clause.condition.as_ref().map_or(
                    json!({"actionType": action}),
                    |condition| json!({"predicate": condition.text, "actionType": action}),
                )
            });
            json!(clauses.collect::<Vec<_>>()).to_string()
        };
        let Some((_, on)) = &self.source else {
            let predicate =
                json!(self.clauses[0].condition.iter().map(|condition| &condition.text).collect::<Vec<_>>())
                    .to_string();
            let kind = if self.name() == "DELETE" { JobKind::Delete } else { JobKind::Update };
            return Operation::new(kind, self.name(), [("predicate", predicate)]);
        };
        let parameters = [
            ("predicate", json!([on.text]).to_string()),
            ("matchedPredicates", described(When::Matched)),
            ("notMatchedPredicates", described(When::NotMatched)),
            ("notMatchedBySourcePredicates", described(When::NotMatchedBySource)),
        ];
        Operation::new(JobKind::Merge, "MERGE", parameters)
    }
}

impl Job for Merge {
    fn name(&self) -> &'static str {
        match (&self.source, &self.clauses[0].action) {
            (Some(_), _) => "MERGE",
            (None, Action::Delete) => "DELETE",
            (None, _) => "UPDATE",
        }
    }

    fn plan(&self, planning: &mut Planning) -> Result<Plan> {
        let (snapshot, planner) = (planning.table()?, &planning.planner);
        let (table, control) = (&snapshot.definition, &planning.session.resources.control);
        let mut plan = Plan {
            output: table.output(&planning.session.settings, planning.stem)?,
            operation: self.operation(),
            ..Plan::default()
        };
        let mut target = Provider::of_table(planner, &snapshot).with_addresses();
        let mut source =
            self.source.as_ref().map(|(relation, _)| Source::plan(planner, relation, &self.alias)).transpose()?;
        let evolved = self.evolved(planner, planning.root, table, source.as_ref())?;
        if let Some(evolved) = &evolved {
            evolved.record(table, &mut plan);
            plan.output = evolved.output(&planning.session.settings, planning.stem)?;
        }
        let clauses = Clauses::resolve(planner, self, evolved.as_ref().unwrap_or(table), &target, source.as_ref())?;
        let started = std::time::Instant::now();
        let keys = prune::keys(planner, self, &clauses, &target, source.as_ref())?;
        source.as_mut().map(|source| source.read(planner, planning.stash, &keys)).transpose()?;
        plan.counts.source_ms = started.elapsed().as_millis() as u64;

        let mut selection = prune::select(planner, self, &clauses, &target, source.as_ref(), &keys)?;
        plan.reads = ReadSet {
            filter: Some(selection.filter.clone()),
            files: selection.files.iter().map(|add| add.path.clone()).collect(),
            ..ReadSet::default()
        };
        plan.counts.target = coverage(&selection.files, &snapshot.files);
        if self.name() == "DELETE" {
            let (partly, wholly): (Vec<_>, Vec<_>) =
                selection.files.iter().cloned().partition(|add| stats::may_pass(&selection.failing, add, &table.shape));
            // Once a commit has change files, readers of the feed take no notice of its removes.
            if partly.is_empty() || !plan.output.change_feed {
                plan.counts.deleted = count_rows(planning, &wholly)?;
                (plan.counts.target.files, plan.counts.target.bytes) =
                    (partly.len() as u64, partly.iter().map(|add| add.size).sum());
                (selection.files, plan.dropped) = (partly, wholly);
            }
        }
        (target.files, target.filter) = (selection.files, selection.filter);
        plan.counts.source_rows = source.as_ref().map_or(0, Source::rows);

        control.begin("matching", plan.counts.target.bytes);
        let changes = clauses.changes(&target, source.as_ref(), &keys)?;
        collect::run(planner.engine, planning.stash, &changes, (&clauses, &keys), &target.files, &mut plan)?;
        Ok(plan)
    }
}
