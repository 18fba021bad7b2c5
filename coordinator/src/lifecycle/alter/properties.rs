//! SET TBLPROPERTIES and UNSET TBLPROPERTIES.

use crate::job::Planning;
use crate::lifecycle::revision::{MAPPING, Revision, is_bookkeeping};
use crate::log::{Definition, properties};
use dredge_common::schema::{Field, Type};
use dredge_common::{Result, fail};
use dredge_proto::Mapping;

const COMMENT: &str = "comment";

/// The files that exist know each field by its present name, which therefore becomes its physical one.
fn map_columns(table: &Definition, revision: &mut Revision) {
    fn number(fields: &mut [Field], last_id: &mut i64) {
        for field in fields {
            *last_id += 1;
            field.metadata.insert("delta.columnMapping.id".into(), (*last_id).into());
            field.metadata.insert("delta.columnMapping.physicalName".into(), field.name.clone().into());
            descend(&mut field.kind, last_id);
        }
    }
    fn descend(kind: &mut Type, last_id: &mut i64) {
        match kind {
            Type::Struct(fields) => number(fields, last_id),
            Type::Array { element, .. } => descend(element, last_id),
            Type::Map { key, value, .. } => [key, value].into_iter().for_each(|part| descend(part, last_id)),
            _ => {}
        }
    }
    let (mut schema, mut last_id) = (table.shape.schema.clone(), 0);
    number(&mut schema.0, &mut last_id);
    revision.metadata.schema_string = schema.to_json();
    revision.metadata.configuration.insert(properties::MAX_COLUMN_ID.into(), Some(last_id.to_string()));
}

fn change_mapping(table: &Definition, revision: &mut Revision, mode: &str) -> Result<()> {
    match (table.layout.mapping, mode.to_lowercase().as_str()) {
        (Mapping::None, "none") | (Mapping::Name, "name") | (Mapping::Id, "id") => {}
        (Mapping::None, "name") => map_columns(table, revision),
        (_, "none") => fail!(
            Unsupported,
            "dredge cannot remove the feature columnMapping, which takes a rewrite; copy the rows with CREATE TABLE … AS SELECT"
        ),
        _ => fail!(Request, "{MAPPING} can only change from none to name"),
    }
    Ok(())
}

pub fn set(planning: &Planning, table: &Definition, revision: &mut Revision, name: &str, value: &str) -> Result<()> {
    let name = properties::checked_name(name, value)?;
    let keeps_state =
        || planning.snapshot.iter().flat_map(|at| at.txns.keys()).any(|app| app.starts_with("dredge/state/"));
    match name.as_str() {
        COMMENT => {
            revision.metadata.description = Some(value.into());
            return Ok(());
        }
        "location" | "provider" | "clusteringColumns" => fail!(Request, "the table property {name} cannot be set"),
        "delta.feature.clustering" => fail!(Request, "the feature clustering is added by ALTER TABLE … CLUSTER BY"),
        "delta.setTransactionRetentionDuration" if keeps_state() => {
            fail!(Request, "{name} would make {} forget what it has loaded", planning.root)
        }
        MAPPING => change_mapping(table, revision, value)?,
        _ if name.starts_with(properties::CONSTRAINT_PREFIX) => {
            fail!(Request, "a constraint must be checked against the rows; use ALTER TABLE … ADD CONSTRAINT")
        }
        _ if name.starts_with("delta.feature.")
            && !["supported", "enabled"].contains(&value.to_lowercase().as_str()) =>
        {
            fail!(Request, "{name} is supported, not '{value}'")
        }
        _ if name.starts_with("delta.enableIcebergCompat")
            && value.eq_ignore_ascii_case("true")
            && !table.is_on(&name) =>
        {
            fail!(Unsupported, "dredge cannot set {name} on a table that exists, whose files may not comply")
        }
        "delta.enableRowTracking"
            if value.eq_ignore_ascii_case("true") && table.is_on("delta.rowTrackingSuspended") =>
        {
            fail!(Request, "row tracking is suspended; first unset delta.rowTrackingSuspended")
        }
        _ => {}
    }
    revision.metadata.configuration.insert(name, Some(value.into()));
    Ok(())
}

/// As in Spark, a property that the table lacks is no error.
pub fn unset(table: &Definition, revision: &mut Revision, name: &str) -> Result<()> {
    let is_meant = |key: &&String| *key == name || (key.starts_with("delta.") && key.eq_ignore_ascii_case(name));
    let key = table.metadata.configuration.keys().find(is_meant).map_or(name, String::as_str);
    match key {
        COMMENT => revision.metadata.description = None,
        MAPPING => change_mapping(table, revision, "none")?,
        _ if is_bookkeeping(key) || key == properties::MAX_COLUMN_ID => {
            fail!(Request, "the table's log depends on {key}, so it cannot be unset")
        }
        _ => {}
    }
    revision.metadata.configuration.remove(key);
    Ok(())
}
