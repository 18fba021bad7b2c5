//! `dredge backfill`: brings the tables of a pipeline file up to date.
//!
//! `file` reads the file, `graph` orders its tables, and `check` plans every query, all before anything
//! is written. `schedule` then gives each table a thread as soon as its inputs are done, on which `step`
//! runs its job: `crate::ingest` for landing files and change logs, `refresh` for SQL. `upkeep` sees to
//! the layout afterwards.
//!
//! A run keeps nothing of its own. Each table carries its progress in its commits, so any run can take
//! up where another stopped.

mod check;
mod file;
mod graph;
mod lull;
mod preview;
mod references;
mod refresh;
mod report;
mod schedule;
mod step;
mod upkeep;
mod yaml;

pub use report::columns as result_columns;

use crate::{Options, Outcome, Session};
use dredge_common::settings::{self, Settings};
use dredge_common::{Result, fail};
use dredge_proto::api::submit_request::Command;
use dredge_proto::api::{Backfill, SubmitRequest};
use dredge_worker::Resources;
use file::{Pipeline, TableKind};
use graph::Graph;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

/// Takes each result, and whether it is the last.
type Take<'a> = &'a mut dyn FnMut(Outcome, bool) -> Result<()>;

/// What one `dredge backfill` is to do.
struct Run<'a> {
    graph: Graph<'a>,
    /// The tables to bring up to date, each after its inputs.
    selected: Vec<usize>,
    /// Those that `--select` names.
    named: BTreeSet<usize>,
    slice: Option<String>,
    is_full: bool,
    /// Between polls, if it goes on until it is stopped.
    interval: Option<Duration>,
    origin: Origin,
}

/// What makes a session. Each table has its own, since a session stays on one thread.
struct Origin {
    options: Options,
    settings: Settings,
    resources: Resources,
    seat: Option<Arc<crate::cluster::Seat>>,
}

impl Origin {
    /// Paths in the file start from its folder, and those on the command line do not.
    fn new(session: &Session, pipeline: &Pipeline, folder: &str) -> Result<Self> {
        let stores = &session.resources.stores;
        let beside_file = stores.starting_from(folder.as_ref());
        let mut options = session.options.clone();
        options.warehouse = match pipeline.warehouse.as_ref().filter(|_| options.warehouse == ".") {
            Some(warehouse) => beside_file
                .absolute(&warehouse.value)
                .map_err(|error| pipeline.document.placed(warehouse.line, error))?,
            None => stores.absolute(&options.warehouse)?,
        };
        for address in options.tables.values_mut() {
            *address = stores.absolute(address)?;
        }
        // These would make a refresh skip its write, or replace less than it says.
        let mut settings = session.settings.clone();
        [settings::OVERWRITE_MODE, settings::TXN_APP_ID, settings::TXN_VERSION]
            .iter()
            .for_each(|setting| settings.reset(setting));
        let resources = Resources { stores: Arc::new(beside_file), ..Resources::clone(&session.resources) };
        Ok(Self { options, settings, resources, seat: session.seat.clone() })
    }

    fn session(&self, resources: Resources, warn: impl Fn(String) + 'static) -> Result<Session> {
        let mut session = Session::new(self.options.clone(), self.settings.clone(), resources, warn)?;
        session.seat = self.seat.clone();
        Ok(session)
    }
}

pub fn run(session: &Session, request: &Backfill, mut take: impl FnMut(Outcome, bool) -> Result<()>) -> Result<()> {
    let is_continuous = request.interval_ms.is_some();
    if is_continuous && (request.full_refresh || request.predicate.is_some()) {
        fail!(Request, "--continuous goes with neither --where nor --full-refresh; run those on their own");
    } else if request.full_refresh && request.predicate.is_some() {
        fail!(Request, "--where replaces a slice and --full-refresh all the rows; choose one");
    }
    let pipeline = Pipeline::parse(&request.name, &request.pipeline)?;
    let mut origin = Origin::new(session, &pipeline, &request.folder)?;
    // An id would make every batch a repeat of the first. It still names the job on a cluster.
    origin.options.job_id.take_if(|_| is_continuous);
    let planning = origin.session(origin.resources.clone(), drop)?;
    let graph = Graph::new(&pipeline, &planning)?;
    let named = request.select.iter().map(|name| graph.find(name)).collect::<Result<_>>()?;
    let run = Run {
        selected: graph.selected(&named)?,
        slice: request
            .predicate
            .as_deref()
            .map(file::embeddable)
            .transpose()
            .map_err(|error| error.within("--where"))?,
        is_full: request.full_refresh,
        interval: request.interval_ms.map(|ms| Duration::from_millis(ms.max(1))),
        graph,
        named,
        origin,
    };
    let columns = check::check(&run, &planning)?;
    match run.interval {
        _ if session.options.dry_run => preview::preview(&run, &planning, &columns, request.draws, &mut take),
        Some(interval) => schedule::continuously(&run, session, interval, &mut take),
        None => schedule::once(&run, session, &mut take),
    }
}

/// A table of a pipeline, or one that it reads.
#[derive(Debug, Clone, PartialEq, serde::Serialize)]
pub struct Node {
    pub name: String,
    /// `ingest`, `sql`, `apply_changes`, `quarantine` or `external`.
    pub kind: &'static str,
    pub inputs: Vec<String>,
}

/// The tables of a request's pipeline, each after its inputs, from the names alone. There are none if
/// it is another command, or a file with a mistake.
pub fn graph(request: &SubmitRequest) -> Vec<Node> {
    let Some(Command::Backfill(backfill)) = &request.command else { return Vec::new() };
    let Ok(pipeline) = Pipeline::parse(&backfill.name, &backfill.pipeline) else { return Vec::new() };
    let mut nodes = Vec::new();
    for table in &pipeline.tables {
        let kind = match table.kind {
            TableKind::Ingest(_) => "ingest",
            TableKind::Sql(_) => "sql",
            TableKind::Changes(_) => "apply_changes",
        };
        let name = table.name.value.clone();
        nodes.push(Node { name: name.clone(), kind, inputs: table.reads.iter().map(|read| read.shown()).collect() });
        nodes.extend(table.quarantines().then(|| Node {
            name: table.quarantine_name(),
            kind: "quarantine",
            inputs: vec![name],
        }));
    }
    let mut upstream: Vec<Vec<usize>> = Vec::new();
    while let Some(node) = nodes.get_mut(upstream.len()) {
        let mut inputs = BTreeSet::new();
        for name in std::mem::take(&mut node.inputs) {
            let known = nodes.iter().position(|node| node.name.to_lowercase() == name.to_lowercase());
            inputs.insert(known.unwrap_or(nodes.len()));
            nodes.extend(known.is_none().then(|| Node { name, kind: "external", inputs: Vec::new() }));
        }
        nodes[upstream.len()].inputs = inputs.iter().map(|input| nodes[*input].name.clone()).collect();
        upstream.push(inputs.into_iter().collect());
    }
    graph::sorted(&upstream).unwrap_or_default().into_iter().map(|index| nodes[index].clone()).collect()
}
