//! `dredge backfill`: in this process on an in-memory lake, and as a command.

mod command;
mod landing;
mod mistakes;
mod model;
mod refresh;

use crate::sandbox::Sandbox;
use dredge_common::Result;
use dredge_coordinator::Outcome;
use dredge_coordinator::job::JobResult;
use dredge_proto::api::{Backfill, SubmitRequest, submit_request::Command};

/// The results of one run, in order.
#[derive(Debug)]
pub struct Ran(pub Vec<JobResult>);

impl Ran {
    #[track_caller]
    pub fn of(&self, table: &str) -> &JobResult {
        self.0.iter().find(|result| result.notes["name"] == table).unwrap_or_else(|| panic!("no {table} in {self:#?}"))
    }

    /// `table=refresh` for each job, sorted.
    pub fn ways(&self) -> String {
        let way = |result: &JobResult| format!("{}={}", result.notes["name"], result.notes["refresh"]);
        let mut ways: Vec<String> = self.0.iter().map(way).collect();
        ways.sort();
        ways.join(" ")
    }

    pub fn has_committed(&self) -> bool {
        self.0.iter().any(|result| result.version.is_some())
    }
}

pub fn request(pipeline: &str) -> Backfill {
    Backfill { pipeline: pipeline.into(), name: "p.yaml".into(), ..Backfill::default() }
}

impl Sandbox {
    pub fn try_backfill(&mut self, request: Backfill) -> Result<Ran> {
        let mut results = Vec::new();
        let request = SubmitRequest { command: Some(Command::Backfill(request)), ..Default::default() };
        self.session.run_command(&request, |outcome, _| {
            results.extend(if let Outcome::Job(result) = outcome { Some(result) } else { None });
            Ok(())
        })?;
        Ok(Ran(results))
    }

    #[track_caller]
    pub fn backfill(&mut self, pipeline: &str) -> Ran {
        self.try_backfill(request(pipeline)).unwrap()
    }

    #[track_caller]
    pub fn reprocess(&mut self, pipeline: &str, slice: &str) -> Ran {
        self.try_backfill(Backfill { predicate: Some(slice.into()), ..request(pipeline) }).unwrap()
    }

    /// Checkpoints a table, and deletes every commit before the checkpoint.
    pub fn clean_log(&self, table: &str) {
        let snapshot = self.snapshot(table);
        dredge_coordinator::log::write_checkpoint(&snapshot, 0).unwrap();
        let commits: Vec<String> = (0..snapshot.version).map(|version| format!("{version:020}.json")).collect();
        snapshot.log.folder.delete(&commits).unwrap();
    }

    /// Deletes the data files that have left a table, as another engine's VACUUM would.
    pub fn drop_old_files(&self, table: &str) {
        let (snapshot, root) = (self.snapshot(table), self.root(table));
        let live: Vec<String> =
            snapshot.files.iter().map(|add| dredge_common::storage::decode_path(&add.path)).collect();
        let is_old =
            |name: &String| name.ends_with(".parquet") && !name.starts_with("_delta_log") && !live.contains(name);
        let old: Vec<String> = root.list("").unwrap().into_iter().map(|entry| entry.name).filter(is_old).collect();
        root.delete(&old).unwrap();
    }
}
