//! A statement, with exactly the rows that it is to read. The plan keeps it, so that the tasks of a
//! resumed job compute what those of the first run would have.

use super::choice::Way;
use super::input::Input;
use crate::Session;
use crate::ingest::history::Changes;
use crate::job::{Job, Planning};
use crate::log::{Definition, Snapshot};
use crate::sql::{self, Planner, Source, Statement};
use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use datafusion::physical_plan::ExecutionPlan;
use dredge_common::{Error, Kind, Result, fail};
use dredge_proto::{Add, Inputs, Plan, Slice, Version};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    pub sql: String,
    /// The clock, and whatever else than `reads` the statement depends on.
    pinned: Inputs,
    reads: Vec<Read>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct Read {
    address: String,
    id: String,
    version: Version,
    /// Only the rows that were appended after this version.
    since: Option<Version>,
}

pub struct Prepared {
    pub recipe: Recipe,
    source: Source,
    files: Vec<(Input, Vec<Arc<Add>>)>,
}

fn gained(way: &Way, input: usize) -> Option<&(Version, Changes)> {
    if let Way::Append(cut) = way { cut.get(&input) } else { None }
}

impl Recipe {
    /// Reads a resumed job's inputs again. A `Missing` error makes it start afresh.
    pub fn prepared(self, session: &Session) -> Result<Prepared> {
        let mut files = Vec::new();
        for Read { address, id, version, since } in &self.reads {
            let snapshot = match Snapshot::required(&session.resources.stores.locate(address)?, Some(*version)) {
                Ok(snapshot) if snapshot.definition.metadata.id == *id => snapshot,
                Err(error) if error.kind != Kind::Request => return Err(error),
                _ => fail!(Missing, "version {version} of {address}, which the job read, is gone"),
            };
            let read = match since.map(|since| Changes::read(&snapshot, since)).transpose()? {
                None => snapshot.files.clone(),
                Some(Ok(changes)) => changes.net().added,
                Some(Err(gap)) => fail!(Missing, "{address} {}", gap.told()),
            };
            files.push((Input::of(address, snapshot, true), read));
        }
        Ok(Prepared { source: Source::single(&self.sql)?, recipe: self, files })
    }
}

impl Prepared {
    /// `sql` over what `way` reads of the inputs, at the time `clock`.
    pub fn new(sql: String, clock: i64, inputs: &[Input], way: &Way) -> Result<Self> {
        let (mut reads, mut files) = (Vec::new(), Vec::new());
        for (index, input) in inputs.iter().enumerate() {
            let (mark, gained) = (input.mark(&Default::default()), gained(way, index));
            let since = gained.map(|(since, _)| *since);
            reads.push(Read { address: input.root.to_string(), id: mark.id, version: mark.version, since });
            files.push((input.clone(), gained.map_or(input.files(), |(_, changes)| &changes.added).to_vec()));
        }
        let source = Source::single(&sql)?;
        Ok(Self { recipe: Recipe { sql, pinned: Inputs { clock, ..Inputs::default() }, reads }, source, files })
    }

    /// Another statement over the same rows.
    pub fn with_sql(&self, sql: String) -> Result<Self> {
        Ok(Self {
            source: Source::single(&sql)?,
            recipe: Recipe { sql, ..self.recipe.clone() },
            files: self.files.clone(),
        })
    }

    fn planner<'a>(&'a self, session: &'a Session, slice: Slice) -> Result<Planner<'a>> {
        let planner = Planner::new(session, &self.source, self.recipe.pinned.clone(), slice)?;
        self.files
            .iter()
            .for_each(|(input, files)| _ = planner.substitute(&input.root, input.provider(&planner, files)));
        Ok(planner)
    }

    fn job(&self) -> Result<Box<dyn Job>> {
        match sql::parse(&self.source)? {
            Statement::Create(create) => Ok(Box::new(create)),
            Statement::Insert(insert) => Ok(Box::new(insert)),
            _ => Err(Error::internal("a refresh neither creates nor inserts")),
        }
    }

    /// For a query.
    pub fn physical(&self, session: &Session) -> Result<Arc<dyn ExecutionPlan>> {
        let Statement::Query(query) = sql::parse(&self.source)? else {
            return Err(Error::internal("this is no query"));
        };
        let planner = self.planner(session, Slice::WHOLE)?;
        planner.engine.physical(&planner.plan(&query)?)
    }

    /// The one row of a query that counts.
    pub fn numbers(&self, session: &Session) -> Result<Vec<i64>> {
        let batches = session.engine()?.batches(self.physical(session)?)?.collect::<Result<Vec<_>>>()?;
        let counts = batches.iter().flat_map(|batch| batch.columns());
        Ok(counts.flat_map(|counts| counts.as_primitive::<Int64Type>().values().to_vec()).collect())
    }

    /// As [`Job::plan`], for a statement that writes.
    pub fn plan(&mut self, outer: &mut Planning) -> Result<Plan> {
        let planner = self.planner(outer.session, Slice::WHOLE)?;
        let mut planning = Planning { planner, snapshot: outer.snapshot.clone(), stash: &mut *outer.stash, ..*outer };
        let plan = self.job()?.plan(&mut planning)?;
        self.recipe.pinned = planning.planner.into_inputs();
        Ok(plan)
    }

    /// As [`Job::query`], for the slice that `outer` is for.
    pub fn query(&self, outer: &Planner, table: &Definition) -> Result<Arc<dyn ExecutionPlan>> {
        self.job()?.query(&self.planner(outer.session, outer.slice())?, table)
    }
}
