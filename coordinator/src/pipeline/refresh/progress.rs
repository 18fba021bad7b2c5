//! How far a SQL table has come. It is stored with each commit, so it cannot run ahead of the rows or
//! fall behind them. It holds no value of any row.

use crate::job::{Planning, state};
use crate::log::Snapshot;
use dredge_common::{Kind, Result, fail};
use dredge_proto::{Plan, Version};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const NAME: &str = "refresh";
const FORMAT: u64 = 1;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    /// A digest of the SQL and the expectations.
    pub definition: String,
    /// By the name in the SQL, so that a warehouse can be moved.
    pub inputs: BTreeMap<String, Mark>,
    /// A digest of the plain files that the SQL reads.
    pub files: String,
    /// The first version that the commit could have. Any other change of rows from there on is not ours.
    pub first_version: Version,
    /// A slice has been computed from later versions than `inputs`, so new rows cannot just be appended.
    pub is_ahead: bool,
    /// Why the next refresh must be a full one.
    pub debt: Option<String>,
    /// The slices to which a changed definition was applied, while other rows were left as they were.
    pub slices: Vec<String>,
}

/// The version of an input that the table's rows follow from.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    pub id: String,
    pub version: Version,
    /// A digest of the columns that the SQL uses.
    pub columns: String,
}

impl Progress {
    pub fn app_id() -> String {
        state::app_id(NAME)
    }

    /// Progress that is lost or damaged counts as none, since a full refresh makes it good.
    pub fn read(table: &Snapshot) -> Result<Option<Self>> {
        let Some(file) = state::locate(table, NAME) else { return Ok(None) };
        let Some(bytes) = file.read_if_present()? else {
            let error = state::lost(table, NAME);
            return if error.kind == Kind::Conflict { Err(error) } else { Ok(None) };
        };
        let json: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
        if json["format"].as_u64() > Some(FORMAT) {
            fail!(Unsupported, "{file} was written by a newer dredge; refresh the table with that release");
        }
        Ok(serde_json::from_value(json).ok())
    }

    pub fn write(self, planning: &Planning, plan: &mut Plan) -> Result<()> {
        let first_version = planning.snapshot.as_ref().map_or(0, |table| table.version + 1);
        let mut json = serde_json::to_value(Self { first_version, ..self })?;
        json["format"] = FORMAT.into();
        state::write(planning, plan, NAME, &json)
    }
}
