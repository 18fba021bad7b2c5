//! Table features: which ones dredge reads, which it writes, and which a new table needs.

use super::{Definition, properties};
use dredge_common::schema::{Schema, Type};
use dredge_common::{Result, fail};
use dredge_proto::{Metadata, Protocol};
use std::collections::BTreeSet;

struct Feature {
    name: &'static str,
    binds_readers: bool,
    /// The writer version that implies it.
    legacy_writer: Option<i32>,
    /// The table property that asks for it.
    property: Option<&'static str>,
}

const fn feature(
    name: &'static str,
    binds_readers: bool,
    legacy_writer: Option<i32>,
    property: Option<&'static str>,
) -> Feature {
    Feature { name, binds_readers, legacy_writer, property }
}

/// dredge reads and writes tables with these, within the limits in [`check_writable`].
const KNOWN: &[Feature] = &[
    feature("appendOnly", false, Some(2), Some("delta.appendOnly")),
    feature("invariants", false, Some(2), None),
    feature("checkConstraints", false, Some(3), None),
    feature("changeDataFeed", false, Some(4), Some("delta.enableChangeDataFeed")),
    feature("generatedColumns", false, Some(4), None),
    feature("columnMapping", true, Some(5), None),
    feature("identityColumns", false, Some(6), None),
    feature("allowColumnDefaults", false, None, None),
    feature("checkpointProtection", false, None, None),
    feature("clustering", false, None, None),
    feature("deletionVectors", true, None, Some("delta.enableDeletionVectors")),
    feature("domainMetadata", false, None, None),
    feature("icebergCompatV1", false, None, None),
    feature("icebergCompatV2", false, None, None),
    feature("inCommitTimestamp", false, None, Some("delta.enableInCommitTimestamps")),
    feature("materializePartitionColumns", false, None, None),
    feature("rowTracking", false, None, Some("delta.enableRowTracking")),
    feature("timestampNtz", true, None, None),
    feature("typeWidening", true, None, Some("delta.enableTypeWidening")),
    feature("typeWidening-preview", true, None, None),
    feature("v2Checkpoint", true, None, None),
    feature("vacuumProtocolCheck", true, None, None),
    feature("variantType", true, None, None),
    feature("variantType-preview", true, None, None),
];

fn known(name: &str) -> Option<&'static Feature> {
    KNOWN.iter().find(|feature| feature.name.eq_ignore_ascii_case(name))
}

pub fn supports(protocol: &Protocol, name: &str) -> bool {
    let listed =
        protocol.writer_features.iter().chain(&protocol.reader_features).flatten().any(|feature| feature == name);
    let implied = known(name)
        .and_then(|feature| feature.legacy_writer)
        .is_some_and(|first| (first..7).contains(&protocol.min_writer_version));
    listed || implied || (name == "columnMapping" && protocol.min_reader_version == 2)
}

/// Those that the protocol lists or implies.
pub fn names(protocol: &Protocol) -> BTreeSet<&str> {
    let implied = KNOWN.iter().map(|feature| feature.name).filter(|name| supports(protocol, name));
    protocol.writer_features.iter().flatten().map(String::as_str).chain(implied).collect()
}

fn unknown(names: &Option<Vec<String>>) -> Option<String> {
    let names: Vec<&str> = names.iter().flatten().map(String::as_str).filter(|name| known(name).is_none()).collect();
    (!names.is_empty()).then(|| names.join(", "))
}

pub fn check_readable(protocol: &Protocol) -> Result<()> {
    if protocol.min_reader_version > 3 {
        fail!(Unsupported, "the table needs reader version {}, and dredge reads up to 3", protocol.min_reader_version);
    }
    if let Some(names) = unknown(&protocol.reader_features) {
        fail!(Unsupported, "dredge cannot read tables with the feature {names}");
    }
    Ok(())
}

pub fn check_writable(table: &Definition) -> Result<()> {
    if table.protocol.min_writer_version > 7 {
        fail!(
            Unsupported,
            "the table needs writer version {}, and dredge writes up to 7",
            table.protocol.min_writer_version
        );
    }
    if let Some(names) = unknown(&table.protocol.writer_features) {
        fail!(Unsupported, "dredge cannot write tables with the feature {names}");
    }
    if let Some(formats) =
        properties::get(&table.metadata, "delta.universalFormat.enabledFormats").filter(|formats| !formats.is_empty())
    {
        fail!(Unsupported, "dredge cannot keep the {formats} metadata of delta.universalFormat.enabledFormats current");
    }
    for field in &table.shape.schema.0 {
        if field.kind != Type::Void
            && field.kind.contains(&|kind| *kind == Type::Void || *kind == Type::Struct(Vec::new()))
        {
            fail!(
                Unsupported,
                "dredge cannot write column `{}`, which has a void or an empty struct within it; give it a type",
                field.name
            );
        }
    }
    if table
        .shape
        .columns
        .iter()
        .all(|column| column.role != dredge_common::schema::Role::Data || column.field.kind == Type::Void)
    {
        fail!(Request, "a table needs a column that is neither a partition column nor void");
    }
    Ok(())
}

/// The lowest protocol that serves a new table and does not fall below the one it replaces. It takes
/// the properties that only steer the protocol out of `metadata`.
pub fn protocol_for(
    metadata: &mut Metadata,
    schema: &Schema,
    is_clustered: bool,
    old: Option<&Protocol>,
) -> Result<Protocol> {
    let has_type = |wanted: Type| schema.0.iter().any(|field| field.kind.contains(&|kind| *kind == wanted));
    let has_note = |key: &str| schema.all_fields().iter().any(|field| field.metadata.contains_key(key));
    let is_set = |name: &str, values: &[&str]| {
        properties::get(metadata, name).is_some_and(|value| values.contains(&value.to_lowercase().as_str()))
    };
    let implied = [
        ("timestampNtz", has_type(Type::TimestampNtz)),
        ("variantType", has_type(Type::Variant)),
        ("generatedColumns", has_note("delta.generationExpression")),
        ("identityColumns", has_note(crate::write::identity::START)),
        ("allowColumnDefaults", has_note("CURRENT_DEFAULT")),
        ("checkConstraints", metadata.configuration.keys().any(|key| key.starts_with(properties::CONSTRAINT_PREFIX))),
        ("columnMapping", is_set("delta.columnMapping.mode", &["name", "id"])),
        ("v2Checkpoint", is_set("delta.checkpointPolicy", &["v2"])),
        ("clustering", is_clustered),
    ];
    let mut names: BTreeSet<&str> = implied.iter().filter(|(_, needed)| *needed).map(|(name, _)| *name).collect();
    let asked = |feature: &&Feature| {
        feature.property.is_some_and(|name| properties::is_on(metadata, name))
            || old.is_some_and(|old| supports(old, feature.name))
    };
    names.extend(KNOWN.iter().filter(asked).map(|feature| feature.name));
    let (mut reader, mut writer) = old.map_or((1, 2), |old| (old.min_reader_version, old.min_writer_version.max(2)));
    let steers = |key: &String, _: &mut _| key.starts_with("delta.feature.") || key.starts_with("delta.min");
    for (key, value) in metadata.configuration.extract_if(.., steers) {
        let version = value.and_then(|value| value.parse().ok()).unwrap_or(0);
        match key.strip_prefix("delta.feature.").map(|name| (name, known(name))) {
            Some((_, Some(feature))) => _ = names.insert(feature.name),
            Some((name, None)) => fail!(Unsupported, "dredge cannot write tables with the feature {name}"),
            None if key == "delta.minReaderVersion" => reader = reader.max(version),
            None => writer = writer.max(version),
        }
    }
    if names.contains("rowTracking") || names.contains("clustering") {
        names.insert("domainMetadata");
    }
    let legacy_base = if writer < 7 { writer } else { 2 };
    names.extend(
        KNOWN
            .iter()
            .filter(|feature| feature.legacy_writer.is_some_and(|first| first <= legacy_base))
            .map(|feature| feature.name),
    );
    if reader == 2 {
        names.insert("columnMapping");
    }
    let features: Vec<&Feature> = names.iter().filter_map(|name| known(name)).collect();
    for feature in &features {
        writer = writer.max(feature.legacy_writer.unwrap_or(7));
        reader = reader.max(if !feature.binds_readers {
            1
        } else if feature.legacy_writer.is_some() {
            2
        } else {
            3
        });
    }
    let list = |readers_only: bool| {
        features
            .iter()
            .filter(|feature| feature.binds_readers || !readers_only)
            .map(|feature| feature.name.to_string())
            .collect()
    };
    Ok(Protocol {
        min_reader_version: reader,
        min_writer_version: if reader == 3 { 7 } else { writer },
        reader_features: (reader == 3).then(|| list(true)),
        writer_features: (reader == 3 || writer == 7).then(|| list(false)),
    })
}
