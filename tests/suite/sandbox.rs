//! A session on a warehouse of its own.

use arrow::array::RecordBatch;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use dredge_common::Result;
use dredge_common::settings::Settings;
use dredge_common::storage::{Location, Stores};
use dredge_coordinator::cluster::Client;
use dredge_coordinator::job::JobResult;
use dredge_coordinator::log::Snapshot;
use dredge_coordinator::{Options, Outcome, Session};
use dredge_proto::api::{SubmitRequest, submit_request::Command};
use dredge_worker::Resources;
use std::sync::Arc;

pub struct Sandbox {
    pub session: Session,
    /// If set, scripts run on that cluster.
    pub coordinator: Option<String>,
    /// A cluster keeps no session, so these are sent ahead of every script.
    session_statements: String,
    _folder: Option<tempfile::TempDir>,
}

pub fn resources(stores: Stores, memory: u64) -> Resources {
    Resources { stores: Arc::new(stores), control: Arc::default(), memory, threads: 2, spill_dir: std::env::temp_dir() }
}

fn cells(batch: &RecordBatch) -> Vec<Vec<String>> {
    let options = FormatOptions::new().with_null("NULL");
    let columns: Vec<_> =
        batch.columns().iter().map(|column| ArrayFormatter::try_new(column, &options).unwrap()).collect();
    (0..batch.num_rows()).map(|row| columns.iter().map(|column| column.value(row).to_string()).collect()).collect()
}

impl Sandbox {
    pub fn on_disk() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let sandbox = Self::at(folder.path().to_str().unwrap());
        Self { _folder: Some(folder), ..sandbox }
    }

    pub fn in_memory() -> Self {
        Self::at(&format!("{}/lake", Stores::SCRATCH))
    }

    pub fn at(warehouse: &str) -> Self {
        Self::new(Options { warehouse: warehouse.into(), ..Options::default() }, resources(Stores::default(), 1 << 30))
    }

    pub fn new(options: Options, resources: Resources) -> Self {
        Self {
            session: Session::new(options, Settings::default(), resources, drop).unwrap(),
            coordinator: None,
            session_statements: String::new(),
            _folder: None,
        }
    }

    /// The rows of the script's queries, and the result of its last job.
    pub fn run(&mut self, script: &str) -> Result<(Vec<Vec<String>>, JobResult)> {
        let (mut rows, mut result) = (Vec::new(), JobResult::default());
        let take = |outcome, _| {
            match outcome {
                Outcome::Rows(_, mut batches) => {
                    batches.try_for_each(|batch| batch.map(|batch| rows.extend(cells(&batch))))?
                }
                Outcome::Job(job) => result = job,
                Outcome::Nothing => {}
            }
            Ok(())
        };
        match &self.coordinator {
            None => self.session.run(script, take)?,
            Some(url) => {
                let command = Some(Command::Sql(format!("{}{script}", self.session_statements)));
                let lasting = script.split(';').filter(|sql| {
                    ["SET ", "RESET ", "CREATE TEMPORARY "].iter().any(|start| sql.trim().starts_with(start))
                });
                self.session_statements.extend(lasting.map(|sql| format!("{sql};")));
                let request =
                    SubmitRequest { command, warehouse: self.session.options.warehouse.clone(), ..Default::default() };
                Client::new(url, &self.session.resources.control, drop)?.run(request, take)?;
            }
        }
        Ok((rows, result))
    }

    #[track_caller]
    pub fn job(&mut self, script: &str) -> JobResult {
        self.run(script).unwrap_or_else(|error| panic!("{script}: {error}")).1
    }

    /// Sorted, with spaces between the values.
    #[track_caller]
    pub fn rows(&mut self, query: &str) -> Vec<String> {
        let mut rows: Vec<String> = self
            .run(query)
            .unwrap_or_else(|error| panic!("{query}: {error}"))
            .0
            .iter()
            .map(|row| row.join(" "))
            .collect();
        rows.sort();
        rows
    }

    pub fn root(&self, table: &str) -> Location {
        self.session.resources.stores.locate(&self.session.options.warehouse).unwrap().join(table)
    }

    pub fn snapshot(&self, table: &str) -> Arc<Snapshot> {
        Snapshot::required(&self.root(table), None).unwrap()
    }
}
