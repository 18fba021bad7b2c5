//! Checkpoints: classic, multi-part and V2 with sidecars are read; single files are written.

use super::commit::parse_lines;
use super::typed_stats::TypedStats;
use super::{Log, Snapshot, properties};
use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema};
use arrow::json::writer::{EncoderOptions, make_encoder};
use bytes::Bytes;
use dredge_common::storage::decode_path;
use dredge_common::{Error, Kind, Result};
use dredge_proto::{Action, CheckpointMetadata, Remove};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::file::properties::WriterProperties;
use rayon::prelude::*;
use std::sync::Arc;

const BATCH_ROWS: usize = 8192;
const ACTIONS: [&str; 7] = ["protocol", "metaData", "txn", "domainMetadata", "add", "remove", "sidecar"];

pub fn read(log: &Log, parts: &[String], apply: &mut dyn FnMut(Action)) -> Result<()> {
    let mut pending: Vec<String> = parts.to_vec();
    while !pending.is_empty() {
        let names: Vec<String> = pending.drain(..pending.len().min(8)).collect();
        for (name, bytes) in names.iter().zip(log.folder.read_each(&names)?) {
            let mut accept = |action: Action| match &action.sidecar {
                Some(sidecar) => pending
                    .push(format!("_sidecars/{}", decode_path(sidecar.path.rsplit('/').next().unwrap_or_default()))),
                None => apply(action),
            };
            let read = match name.ends_with(".json") {
                true => parse_lines(&bytes).map(|actions| actions.into_iter().for_each(accept)).map_err(Error::from),
                false => read_parquet(log, name, bytes, &mut accept),
            };
            read.map_err(|error| {
                Error::new(Kind::Storage, format!("the checkpoint {} is corrupt: {error}", log.folder.join(name)))
            })?;
        }
    }
    Ok(())
}

fn read_parquet(log: &Log, name: &str, bytes: Bytes, apply: &mut dyn FnMut(Action)) -> Result<()> {
    let metadata = dredge_worker::read::parse_footer(&log.folder.join(name), &bytes)?;
    let mut batches =
        ParquetRecordBatchReaderBuilder::new_with_metadata(bytes, metadata).with_batch_size(BATCH_ROWS).build()?;
    loop {
        let step = batches.by_ref().take(2 * rayon::current_num_threads()).collect::<Result<Vec<_>, _>>()?;
        if step.is_empty() {
            return Ok(());
        }
        step.par_iter().map(actions_of).collect::<Result<Vec<_>>>()?.into_iter().flatten().for_each(&mut *apply);
    }
}

/// Goes by way of JSON, so that commits and checkpoints share one parser.
fn actions_of(batch: &RecordBatch) -> Result<Vec<Action>> {
    let (with_nulls, without_nulls) = (EncoderOptions::default().with_explicit_nulls(true), EncoderOptions::default());
    let mut actions = Vec::new();
    let mut json = Vec::new();
    for (field, column) in batch
        .schema()
        .fields()
        .iter()
        .zip(batch.columns())
        .filter(|(field, _)| ACTIONS.contains(&field.name().as_str()))
    {
        let Some(members) = column.as_struct_opt().filter(|members| members.null_count() < members.len()) else {
            continue;
        };
        if let Some(adds) = (field.name() == "add").then(|| dredge_common::checkpointed::adds(members)).flatten() {
            actions.extend(adds);
            continue;
        }
        let plain =
            members.fields().iter().zip(members.columns()).filter(|(field, _)| !field.name().ends_with("_parsed"));
        let mut encoders = plain
            .map(|(field, array)| Ok((field.name(), make_encoder(field, array, &with_nulls)?)))
            .collect::<Result<Vec<_>>>()?;
        let parsed = members
            .fields()
            .find("stats_parsed")
            .map(|(index, field)| make_encoder(field, members.column(index), &without_nulls));
        let mut parsed = parsed.transpose()?;
        for row in (0..members.len()).filter(|row| members.is_valid(*row)) {
            json.clear();
            json.extend([b"{\"", field.name().as_bytes(), b"\":{\"\":0"].concat());
            for (name, encoder) in encoders.iter_mut().filter(|(_, encoder)| !encoder.is_null(row)) {
                [b",\"", name.as_bytes(), b"\":"].iter().for_each(|part| json.extend_from_slice(part));
                encoder.encode(row, &mut json);
            }
            json.extend(b"}}");
            let mut action: Action = serde_json::from_slice(&json)?;
            if let Some((add, parsed)) = action
                .add
                .as_mut()
                .filter(|add| add.stats.is_none())
                .zip(parsed.as_mut().filter(|parsed| !parsed.is_null(row)))
            {
                json.clear();
                parsed.encode(row, &mut json);
                Arc::make_mut(add).stats = Some(String::from_utf8_lossy(&json).into_owned());
            }
            actions.push(action);
        }
    }
    Ok(actions)
}

fn schema(is_v2: bool) -> Schema {
    let typed = |kind: DataType| move |name: &str| Field::new(name, kind.clone(), true);
    let (text, int, long, flag) =
        (typed(DataType::Utf8), typed(DataType::Int32), typed(DataType::Int64), typed(DataType::Boolean));
    let map =
        |name: &str| Field::new_map(name, "key_value", text("key").with_nullable(false), text("value"), false, true);
    let list = |name: &str| Field::new_list(name, text("element"), true);
    let group = |name: &str, fields: Vec<Field>| Field::new_struct(name, fields, true);
    let file = |own: Vec<Field>| {
        let vector =
            vec![text("storageType"), text("pathOrInlineDv"), int("offset"), int("sizeInBytes"), long("cardinality")];
        let shared = vec![text("path"), map("partitionValues"), long("size"), flag("dataChange")];
        [shared, own, vec![group("deletionVector", vector), long("baseRowId"), long("defaultRowCommitVersion")]]
            .concat()
    };
    let format = group("format", vec![text("provider"), map("options")]);
    let mut fields = vec![
        group("txn", vec![text("appId"), long("version"), long("lastUpdated")]),
        group("add", file(vec![long("modificationTime"), text("stats"), map("tags"), text("clusteringProvider")])),
        group("remove", file(vec![long("deletionTimestamp"), flag("extendedFileMetadata")])),
        group(
            "metaData",
            vec![
                text("id"),
                text("name"),
                text("description"),
                format,
                text("schemaString"),
                list("partitionColumns"),
                map("configuration"),
                long("createdTime"),
            ],
        ),
        group(
            "protocol",
            vec![int("minReaderVersion"), int("minWriterVersion"), list("readerFeatures"), list("writerFeatures")],
        ),
        group("domainMetadata", vec![text("domain"), text("configuration"), flag("removed")]),
    ];
    if is_v2 {
        fields.push(group("checkpointMetadata", vec![long("version"), map("tags")]));
        fields.push(group("sidecar", vec![text("path"), long("sizeInBytes"), long("modificationTime"), map("tags")]));
    }
    Schema::new(fields)
}

/// `now` is in milliseconds, and decides which tombstones and transaction ids have expired.
pub fn write(snapshot: &Snapshot, now: i64) -> Result<()> {
    let definition = &snapshot.definition;
    let is_v2 = definition.supports("v2Checkpoint");
    let cutoff = |retention: std::time::Duration| now.saturating_sub(retention.as_millis() as i64);
    let oldest_tombstone = cutoff(properties::tombstone_retention(&definition.metadata)?);
    let oldest_txn = properties::txn_retention(&definition.metadata)?.map(cutoff);
    let none = Action::default;
    let header = [
        Action { protocol: Some(definition.protocol.clone()), ..none() },
        Action { meta_data: Some(definition.metadata.clone().into()), ..none() },
    ];
    let mark =
        is_v2.then(|| Action { checkpoint_metadata: Some(CheckpointMetadata { version: snapshot.version }), ..none() });
    let txns = snapshot
        .txns
        .values()
        .filter(|txn| oldest_txn.is_none_or(|oldest| txn.last_updated.is_some_and(|time| time > oldest)));
    let tombstones =
        snapshot.tombstones.iter().filter(|remove| remove.deletion_timestamp.unwrap_or(0) > oldest_tombstone);
    let mut actions = header
        .into_iter()
        .chain(mark)
        .chain(txns.map(|txn| Action { txn: Some(txn.clone()), ..none() }))
        .chain(snapshot.domains.values().map(|domain| Action { domain_metadata: Some(domain.clone()), ..none() }))
        .chain(snapshot.files.iter().map(|add| Action { add: Some(add.clone()), ..none() }))
        .chain(tombstones.map(|remove| Action { remove: Some(Remove::clone(remove).into()), ..none() }));

    let schema = Arc::new(schema(is_v2));
    let properties = WriterProperties::builder().set_compression(parquet::basic::Compression::SNAPPY).build();
    let options = ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
    let typed_stats = TypedStats::of(definition)?;
    let completed = |rows: RecordBatch, actions: &[Action]| match &typed_stats {
        Some(typed_stats) => typed_stats.added_to(&rows, actions),
        None => Ok(rows),
    };
    let stored = completed(RecordBatch::new_empty(schema.clone()), &[])?.schema();
    let mut writer = ArrowWriter::try_new_with_options(Vec::new(), stored, options)?;
    let mut decoder = arrow::json::ReaderBuilder::new(schema).with_batch_size(BATCH_ROWS).build_decoder()?;
    let mut rows = 0;
    loop {
        let step: Vec<Action> = actions.by_ref().take(BATCH_ROWS).collect();
        decoder.serialize(&step)?;
        let Some(batch) = decoder.flush()? else { break };
        let batch = completed(batch, &step)?;
        rows += batch.num_rows();
        writer.write(&batch)?;
    }
    let bytes = writer.into_inner()?;
    let hint = serde_json::json!({"version": snapshot.version, "size": rows, "sizeInBytes": bytes.len(), "numOfAddFiles": snapshot.files.len()});
    replace(&snapshot.log, &format!("{:020}.checkpoint.parquet", snapshot.version), bytes.into())?;
    replace(&snapshot.log, "_last_checkpoint", hint.to_string().into())
}

/// On a local disk Spark keeps a checksum beside each file that it writes, and rejects a file that differs from it.
fn replace(log: &Log, name: &str, bytes: Bytes) -> Result<()> {
    if !log.folder.is_remote() {
        log.folder.delete(&[format!(".{name}.crc")])?;
    }
    log.folder.join(name).put(bytes)
}
