//! Landing files and logs of changes.

mod changes;
mod failures;
mod files;
mod loads;

use crate::sandbox::Sandbox;
use dredge_coordinator::ingest::{Expectation, Ingest, Landing, OnFail, Target};
use dredge_coordinator::sql::TableName;

fn named(table: &str) -> TableName {
    TableName::Named(vec![table.into()])
}

fn expectation(name: &str, check: &str, on_fail: OnFail) -> Expectation {
    Expectation { name: name.into(), check: check.into(), on_fail }
}

fn land(sandbox: &Sandbox, name: &str, contents: impl AsRef<[u8]>) {
    sandbox.root("landing").join(name).put(contents.as_ref().to_vec().into()).unwrap();
}

/// From the folder `landing` into the table `t`.
fn ingest(sandbox: &Sandbox, format: &str, options: &[(&str, &str)]) -> Ingest {
    let mut landing = Landing::new(sandbox.root("landing").to_string(), format).unwrap();
    options.iter().for_each(|(key, value)| landing.set(key, value).unwrap());
    Ingest { target: Target::new(named("t")), landing, full_refresh: false }
}

fn columns(sandbox: &Sandbox, table: &str) -> String {
    sandbox.snapshot(table).definition.shape.schema.to_string()
}

fn state_files(sandbox: &Sandbox, table: &str) -> Vec<String> {
    sandbox.root(table).join("_dredge/state").list("").unwrap().into_iter().map(|entry| entry.name).collect()
}
