//! Table properties: their defaults, and which values a new table may have.

use dredge_common::settings::{compression, suggestion};
use dredge_common::units::{parse_interval, parse_size};
use dredge_common::{Result, fail};
use dredge_proto::Metadata;
use std::time::Duration;

pub const CONSTRAINT_PREFIX: &str = "delta.constraints.";
pub const ROW_ID_COLUMN: &str = "delta.rowTracking.materializedRowIdColumnName";
pub const ROW_VERSION_COLUMN: &str = "delta.rowTracking.materializedRowCommitVersionColumnName";
pub const MAX_COLUMN_ID: &str = "delta.columnMapping.maxColumnId";

enum Takes {
    OneOf(&'static [&'static str]),
    Number(std::ops::RangeInclusive<i64>),
    Interval,
    Size,
    Codec,
    Text,
    /// It switches on something that dredge cannot set up.
    Refused,
}

const FLAG: Takes = Takes::OneOf(&["true", "false"]);
const POSITIVE: Takes = Takes::Number(1..=i32::MAX as i64);

const KNOWN: &[(&str, Takes)] = &[
    ("delta.appendOnly", FLAG),
    ("delta.autoOptimize", FLAG),
    ("delta.autoOptimize.autoCompact", FLAG),
    ("delta.autoOptimize.optimizeWrite", FLAG),
    ("delta.checkpoint.writeStatsAsJson", FLAG),
    ("delta.checkpoint.writeStatsAsStruct", FLAG),
    ("delta.checkpointInterval", POSITIVE),
    ("delta.checkpointPolicy", Takes::OneOf(&["classic", "v2"])),
    ("delta.checkpointRetentionDuration", Takes::Interval),
    ("delta.columnMapping.mode", Takes::OneOf(&["none", "name", "id"])),
    ("delta.compatibility.symlinkFormatManifest.enabled", FLAG),
    ("delta.dataSkippingNumIndexedCols", Takes::Number(-1..=i32::MAX as i64)),
    ("delta.dataSkippingStatsColumns", Takes::Text),
    ("delta.dataSkippingStringPrefixLength", POSITIVE),
    ("delta.deletedFileRetentionDuration", Takes::Interval),
    ("delta.enableChangeDataFeed", FLAG),
    ("delta.enableDeletionVectors", FLAG),
    ("delta.enableExpiredLogCleanup", FLAG),
    ("delta.enableIcebergCompatV1", Takes::Refused),
    ("delta.enableIcebergCompatV2", Takes::Refused),
    ("delta.enableInCommitTimestamps", FLAG),
    ("delta.enableRowTracking", FLAG),
    ("delta.enableTypeWidening", FLAG),
    ("delta.enableVariantShredding", Takes::Refused),
    ("delta.isolationLevel", Takes::OneOf(&["serializable", "writeserializable"])),
    ("delta.logRetentionDuration", Takes::Interval),
    ("delta.minReaderVersion", Takes::Number(1..=3)),
    ("delta.minWriterVersion", Takes::Number(1..=7)),
    ("delta.parquet.compression.codec", Takes::Codec),
    ("delta.parquet.format.version", Takes::OneOf(&["1.0.0", "2.12.0"])),
    ("delta.randomPrefixLength", Takes::Number(1..=100)),
    ("delta.randomizeFilePrefixes", FLAG),
    ("delta.setTransactionRetentionDuration", Takes::Interval),
    ("delta.targetFileSize", Takes::Size),
    ("delta.universalFormat.enabledFormats", Takes::Refused),
];

pub fn get<'a>(metadata: &'a Metadata, name: &str) -> Option<&'a str> {
    metadata.configuration.get(name)?.as_deref()
}

pub fn is_on(metadata: &Metadata, name: &str) -> bool {
    get(metadata, name).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}

pub fn has_change_feed(metadata: &Metadata) -> bool {
    is_on(metadata, "delta.enableChangeDataFeed") || is_on(metadata, "delta.enableChangeDataCapture")
}

/// At this level a blind append counts as coming after the jobs that ran beside it.
pub fn is_write_serializable(metadata: &Metadata) -> bool {
    get(metadata, "delta.isolationLevel").is_some_and(|level| level.eq_ignore_ascii_case("WriteSerializable"))
}

pub fn checkpoint_interval(metadata: &Metadata) -> u64 {
    get(metadata, "delta.checkpointInterval")
        .and_then(|value| value.parse().ok())
        .filter(|interval| *interval > 0)
        .unwrap_or(10)
}

pub fn tombstone_retention(metadata: &Metadata) -> Result<Duration> {
    parse_interval(get(metadata, "delta.deletedFileRetentionDuration").unwrap_or("interval 1 week"))
}

pub fn txn_retention(metadata: &Metadata) -> Result<Option<Duration>> {
    get(metadata, "delta.setTransactionRetentionDuration").map(parse_interval).transpose()
}

/// Checks a property that a user sets, and returns the proper spelling of its name.
pub fn checked_name(name: &str, value: &str) -> Result<String> {
    let lower = name.to_lowercase();
    if !lower.starts_with("delta.") {
        return Ok(name.into());
    } else if lower.starts_with(CONSTRAINT_PREFIX) || lower.starts_with("delta.feature.") {
        return Ok(lower);
    }
    let Some((name, takes)) = KNOWN.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)) else {
        fail!(Request, "there is no table property `{name}`.{}", suggestion(name, KNOWN.iter().map(|(name, _)| *name)));
    };
    match takes {
        Takes::OneOf(values) if !values.contains(&value.to_lowercase().as_str()) => {
            fail!(Request, "{name} is {}, not '{value}'", values.join(" or "))
        }
        Takes::Number(range) if !value.parse().is_ok_and(|number| range.contains(&number)) => {
            fail!(Request, "{name} is a whole number from {} to {}, not '{value}'", range.start(), range.end())
        }
        Takes::Refused if !value.eq_ignore_ascii_case("false") => {
            fail!(Unsupported, "dredge cannot create a table with {name}")
        }
        Takes::Interval => parse_interval(value).map(drop),
        Takes::Size => parse_size(value).map(drop),
        Takes::Codec => compression(value).map(drop),
        _ => Ok(()),
    }
    .map(|()| name.to_string())
    .map_err(|error| error.within(name))
}
