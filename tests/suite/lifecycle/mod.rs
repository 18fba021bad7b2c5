//! The parts of a table's life that show in its files, not in its rows. `tests/slt` has the others.

mod copies;
mod races;
mod retention;
mod vacuum;

use crate::sandbox::Sandbox;
use std::path::PathBuf;

const DAY: i64 = 86_400_000;
const UNCHECKED: &str = "SET spark.databricks.delta.retentionDurationCheck.enabled = false";

impl Sandbox {
    fn path(&self, name: &str) -> PathBuf {
        self.root(name).to_string().into()
    }

    fn names(&self, folder: &str) -> Vec<String> {
        self.root(folder).list("").unwrap().into_iter().map(|file| file.name).collect()
    }

    #[track_caller]
    fn refusal(&mut self, script: &str) -> String {
        self.run(script).map(drop).unwrap_err().message
    }

    /// In milliseconds since the epoch.
    fn set_time(&self, name: &str, time: i64) {
        let time = std::time::UNIX_EPOCH + std::time::Duration::from_millis(time as u64);
        std::fs::File::open(self.path(name)).unwrap().set_modified(time).unwrap();
    }
}
