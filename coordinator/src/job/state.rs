//! What a job must remember for as long as its table lives: files already loaded, keys deleted.
//!
//! Log clean-up removes `commitInfo`, but checkpoints keep `txn` actions. So each value of a state is
//! an immutable file, `_dredge/state/<name>/<token>`, and the `txn` with the id `dredge/state/<name>`
//! holds the token of the current one. The file is written while planning, and counts from the commit.
//!
//! A token's high bits are the first version at which its plan could commit. Two plans that set one
//! state conflict, so once a version has set it, no other file of that or an earlier version can ever
//! be selected, and those are deleted. The low bits come from the contents, so that a job which keeps
//! failing keeps writing the same file. Zero there selects no file.

use super::{Planning, now};
use crate::log::{Snapshot, properties};
use bytes::Bytes;
use dredge_common::storage::Location;
use dredge_common::{Error, Kind, Result, fail};
use dredge_proto::{Plan, Txn, Version};
use serde::Serialize;
use serde::de::DeserializeOwned;

const FOLDER: &str = "_dredge/state";
const APP_PREFIX: &str = "dredge/state/";
const CONTENT_BITS: u32 = 20;
const CONTENT_MASK: i64 = (1 << CONTENT_BITS) - 1;
const EXPIRY: &str = "delta.setTransactionRetentionDuration";

pub fn app_id(name: &str) -> String {
    format!("{APP_PREFIX}{name}")
}

fn file(root: &Location, name: &str, token: i64) -> Location {
    root.join(&format!("{FOLDER}/{name}/{token}"))
}

/// Of a state's current value, if it has one. Later values have higher tokens.
pub fn token(snapshot: &Snapshot, name: &str) -> Option<i64> {
    snapshot.txns.get(&app_id(name)).map(|txn| txn.version).filter(|token| token & CONTENT_MASK != 0)
}

/// The file that holds a state's current value.
pub fn locate(snapshot: &Snapshot, name: &str) -> Option<Location> {
    token(snapshot, name).map(|token| file(&snapshot.log.root, name, token))
}

/// Says why the file that a snapshot selects is not there.
pub fn lost(snapshot: &Snapshot, name: &str) -> Error {
    let root = &snapshot.log.root;
    match Snapshot::required(root, None) {
        Err(error) => error,
        Ok(latest) if token(&latest, name) != token(snapshot, name) => Error::new(
            Kind::Conflict,
            format!("conflict with another run, which committed by version {}", latest.version),
        ),
        Ok(_) => Error::new(
            Kind::Storage,
            format!(
                "{root} has lost {FOLDER}/{name}, its record of what it has loaded. Copy that folder along with the \
                 table, or start again with CREATE OR REPLACE TABLE"
            ),
        ),
    }
}

pub fn read_bytes(snapshot: &Snapshot, name: &str) -> Result<Option<Bytes>> {
    locate(snapshot, name).map(|file| file.read_if_present()?.ok_or_else(|| lost(snapshot, name))).transpose()
}

pub fn read<T: DeserializeOwned>(snapshot: &Snapshot, name: &str) -> Result<Option<T>> {
    let damaged = |error| Error::from(error).within(format!("{}/{FOLDER}/{name} is damaged", snapshot.log.root));
    read_bytes(snapshot, name)?.map(|bytes| serde_json::from_slice(&bytes).map_err(damaged)).transpose()
}

fn first_token(planning: &Planning) -> i64 {
    planning.snapshot.as_ref().map_or(0, |snapshot| snapshot.version as i64 + 1) << CONTENT_BITS
}

fn select(plan: &mut Plan, name: &str, token: i64) {
    plan.txns.retain(|txn| txn.app_id != app_id(name));
    plan.txns.push(Txn { app_id: app_id(name), version: token, last_updated: Some(now()) });
}

/// Makes `bytes` the state's value from the plan's commit on.
pub fn write_bytes(planning: &Planning, plan: &mut Plan, name: &str, bytes: Bytes) -> Result<()> {
    let metadata = plan.metadata.as_ref().or(planning.snapshot.as_ref().map(|snapshot| &snapshot.definition.metadata));
    if metadata.is_some_and(|metadata| properties::get(metadata, EXPIRY).is_some()) {
        fail!(Unsupported, "{EXPIRY} would make {} forget what it has loaded; unset it", planning.root);
    }
    let mut contents = twox_hash::XxHash64::oneshot(0, &bytes);
    loop {
        let token = first_token(planning) + 1 + (contents % CONTENT_MASK as u64) as i64;
        let created = || {
            let created = file(planning.root, name, token).create(bytes.clone());
            // No commit has been tried yet, so the table is known to be unchanged.
            created.map_err(|error| Error::new(Kind::Storage, error))
        };
        if planning.session.options.dry_run || created()? {
            select(plan, name, token);
            return Ok(());
        }
        contents = contents.wrapping_add(1);
    }
}

pub fn write(planning: &Planning, plan: &mut Plan, name: &str, value: &impl Serialize) -> Result<()> {
    write_bytes(planning, plan, name, serde_json::to_vec(value)?.into())
}

/// Leaves the state without a value from the plan's commit on.
pub fn forget(planning: &Planning, plan: &mut Plan, name: &str) {
    select(plan, name, first_token(planning));
}

/// For a plan that replaces the table.
pub fn forget_all(planning: &Planning, plan: &mut Plan) {
    let apps = planning.snapshot.iter().flat_map(|snapshot| snapshot.txns.keys());
    apps.filter_map(|app| app.strip_prefix(APP_PREFIX)).for_each(|name| forget(planning, plan, name));
}

/// Deletes the files that can never be selected again, now that `txns` are committed: at `version`,
/// if that is known.
pub fn sweep<'a>(root: &Location, txns: impl IntoIterator<Item = &'a Txn>, version: Option<Version>) -> Result<()> {
    let current: Vec<(&str, i64)> =
        txns.into_iter().filter_map(|txn| Some((txn.app_id.strip_prefix(APP_PREFIX)?, txn.version))).collect();
    if current.is_empty() {
        return Ok(());
    }
    let is_dead = |path: &str| {
        let (name, token) = path.split_once('/')?;
        let (token, (_, kept)) = (token.parse::<i64>().ok()?, current.iter().find(|(own, _)| *own == name)?);
        Some(token != *kept && token >> CONTENT_BITS <= version.map_or(kept >> CONTENT_BITS, |version| version as i64))
    };
    let folder = root.join(FOLDER);
    let names = folder.list("")?.into_iter().map(|entry| entry.name);
    let dead: Vec<String> = names.filter(|path| is_dead(path) == Some(true)).collect();
    if dead.is_empty() { Ok(()) } else { folder.delete(&dead) }
}
