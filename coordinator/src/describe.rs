//! `DESCRIBE HISTORY` and `DESCRIBE DETAIL`, with Delta Spark's columns.

use crate::log::{Snapshot, features};
use arrow::array::RecordBatch;
use dredge_common::Result;
use dredge_common::schema::Naming;
use dredge_common::storage::Location;
use dredge_proto::Version;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::Arc;

const HISTORY: &str = "version BIGINT, timestamp TIMESTAMP, userId STRING, userName STRING, operation STRING, \
    operationParameters MAP<STRING, STRING>, \
    job STRUCT<jobId: STRING, jobName: STRING, jobRunId: STRING, runId: STRING, jobOwnerId: STRING, triggerType: STRING>, \
    notebook STRUCT<notebookId: STRING>, clusterId STRING, readVersion BIGINT, isolationLevel STRING, isBlindAppend BOOLEAN, \
    operationMetrics MAP<STRING, STRING>, userMetadata STRING, engineInfo STRING";

const DETAIL: &str = "format STRING, id STRING, name STRING, description STRING, location STRING, createdAt TIMESTAMP, \
    lastModified TIMESTAMP, partitionColumns ARRAY<STRING>, clusteringColumns ARRAY<STRING>, numFiles BIGINT, sizeInBytes BIGINT, \
    properties MAP<STRING, STRING>, minReaderVersion INT, minWriterVersion INT, tableFeatures ARRAY<STRING>";

/// `rows` are objects, by the names in `columns`.
pub fn table(columns: &str, rows: &[Value]) -> Result<RecordBatch> {
    let fields = crate::sql::parse_schema(columns)?.0.into_iter().map(|field| field.to_arrow(Naming::Logical("UTC")));
    let schema = Arc::new(arrow::datatypes::Schema::new(fields.collect::<Vec<_>>()));
    let mut decoder = arrow::json::ReaderBuilder::new(schema.clone()).with_coerce_primitive(true).build_decoder()?;
    decoder.serialize(rows)?;
    Ok(decoder.flush()?.unwrap_or_else(|| RecordBatch::new_empty(schema)))
}

fn micros(millis: i64) -> Option<i64> {
    chrono::DateTime::from_timestamp_millis(millis).map(|time| time.timestamp_micros())
}

pub fn history(root: &Location, limit: Option<u64>) -> Result<RecordBatch> {
    let log = Snapshot::required(root, None)?.log.clone();
    let times: BTreeMap<Version, i64> = log.list_from(0)?.file_times().collect();
    let row = |commit: Result<crate::log::Commit>| {
        let commit = commit?;
        let mut row = commit.info().as_object().cloned().unwrap_or_default();
        let time = commit.info()["inCommitTimestamp"].as_i64().or(times.get(&commit.version).copied());
        row.extend([("version".into(), commit.version.into()), ("timestamp".into(), time.and_then(micros).into())]);
        let maps =
            row.iter_mut().filter(|(name, _)| name.starts_with("operation")).filter_map(|(_, map)| map.as_object_mut());
        for value in maps.flat_map(|map| map.values_mut()).filter(|value| value.is_array() || value.is_object()) {
            *value = value.to_string().into();
        }
        Ok(Value::Object(row))
    };
    let versions = times.keys().rev().copied().take(limit.map_or(usize::MAX, |limit| limit as usize));
    table(HISTORY, &log.commits(versions).map(row).collect::<Result<Vec<_>>>()?)
}

pub fn detail(root: &Location) -> Result<RecordBatch> {
    let snapshot = Snapshot::required(root, None)?;
    let definition = &snapshot.definition;
    let (metadata, protocol) = (&definition.metadata, &definition.protocol);
    let row = json!({
        "format": "delta",
        "id": metadata.id,
        "name": metadata.name,
        "description": metadata.description,
        "location": root.to_string(),
        "createdAt": metadata.created_time.and_then(micros),
        "lastModified": micros(snapshot.time),
        "partitionColumns": metadata.partition_columns,
        "clusteringColumns": definition.clustering.iter().map(|path| definition.shape.logical_name(path)).collect::<Vec<_>>(),
        "numFiles": snapshot.files.len(),
        "sizeInBytes": snapshot.files.iter().map(|add| add.size).sum::<u64>(),
        "properties": metadata.configuration,
        "minReaderVersion": protocol.min_reader_version,
        "minWriterVersion": protocol.min_writer_version,
        "tableFeatures": features::names(protocol),
    });
    table(DETAIL, &[row])
}
