//! What ALTER, RESTORE and CLONE share: making a plan give a table a new definition, and other files.

use crate::job::Planning;
use crate::log::{CLUSTERING_DOMAIN, Definition, Snapshot, check_feed_columns, features, properties, version_at};
use crate::sql::Planner;
use crate::write::identity::{Identity, MARK};
use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::{DFSchema, ScalarValue};
use dredge_common::schema::Schema;
use dredge_common::storage::decode_path;
use dredge_common::{Error, Kind, Result, fail, stats};
use dredge_proto::{Add, ColumnPath, DeletionVector, DomainMetadata, Layout, Metadata, Plan, Protocol, Version};
use dredge_worker::read::{DataFile, Prefetch, Table};
use dredge_worker::side_by_side;
use serde_json::json;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

pub const MAPPING: &str = "delta.columnMapping.mode";
const TIMESTAMPS_SINCE: [&str; 2] =
    ["delta.inCommitTimestampEnablementVersion", "delta.inCommitTimestampEnablementTimestamp"];
const ROW_COLUMNS: [(&str, &str); 2] =
    [(properties::ROW_ID_COLUMN, "_row-id-col"), (properties::ROW_VERSION_COLUMN, "_row-commit-version-col")];

/// The properties that describe one table's log, and so neither travel with a clone nor go back in time.
pub fn is_bookkeeping(name: &str) -> bool {
    TIMESTAMPS_SINCE.contains(&name)
        || ROW_COLUMNS.iter().any(|(column, _)| *column == name)
        || name == "delta.requireCheckpointProtectionBeforeVersion"
}

impl super::AsOf {
    /// The version, and the time in milliseconds if that is what was given.
    pub(super) fn resolve(&self, planner: &Planner, latest: &Snapshot) -> Result<(Version, Option<i64>)> {
        let time = match self {
            Self::Version(version) => return Ok((*version, None)),
            Self::Time(time) => planner.expr(time, &DFSchema::empty())?,
        };
        let kind = DataType::Timestamp(TimeUnit::Microsecond, Some(planner.session.settings.time_zone().into()));
        match planner.constant(time, &kind) {
            Ok(ScalarValue::TimestampMicrosecond(Some(micros), _)) => {
                let millis = micros.div_euclid(1000);
                Ok((version_at(latest, millis)?, Some(millis)))
            }
            Ok(_) => fail!(Request, "TIMESTAMP AS OF needs a time, not null"),
            Err(error) => Err(Error::new(Kind::Request, format!("TIMESTAMP AS OF: {error}"))),
        }
    }
}

/// Takes over from `current` the counters that must never run backwards: column ids and identity values.
pub fn keep_counters(metadata: &mut Metadata, current: &Definition) -> Result<()> {
    let last_id = |metadata: &Metadata| properties::get(metadata, properties::MAX_COLUMN_ID)?.parse::<i64>().ok();
    if let Some((own, other)) = last_id(metadata).zip(last_id(&current.metadata)) {
        metadata.configuration.insert(properties::MAX_COLUMN_ID.into(), Some(own.max(other).to_string()));
    }
    let mut schema = Schema::parse(&metadata.schema_string)?;
    for other in &current.shape.schema.0 {
        let Some(used) = Identity::of(other).and_then(|identity| identity.mark) else { continue };
        let same = schema.0.iter_mut().find(|field| field.physical_name(true) == other.physical_name(true));
        if let Some((mark, field)) = same.and_then(|field| Some((Identity::of(field)?.covering(used)?, field))) {
            field.metadata.insert(MARK.into(), mark.into());
            metadata.schema_string = schema.to_json_after(&metadata.schema_string);
        }
    }
    Ok(())
}

/// The lowest protocol that serves `metadata` and supports all that `floor` does.
fn protocol(metadata: &mut Metadata, is_clustered: bool, floor: &Protocol) -> Result<Protocol> {
    let schema = Schema::parse(&metadata.schema_string)?;
    let is_asked = |name: &str| {
        metadata.configuration.contains_key(&format!("delta.feature.{}", name.to_lowercase()))
            || (name == "appendOnly" && properties::is_on(metadata, "delta.appendOnly"))
    };
    // A new table gets these two unasked, but an old one does without.
    let optional: Vec<&str> = ["appendOnly", "invariants"].into_iter().filter(|name| !is_asked(name)).collect();
    let asks_version = metadata.configuration.keys().any(|key| key.starts_with("delta.min"));
    let listed = Some(features::names(floor).into_iter().map(String::from).collect());
    let listed = Protocol { min_writer_version: 7, writer_features: listed, ..floor.clone() };
    let exact = features::protocol_for(&mut metadata.clone(), &schema, is_clustered, Some(&listed))?;
    let raised = features::protocol_for(metadata, &schema, is_clustered, Some(floor))?;
    let has = |name: &str| features::supports(floor, name);
    let is_enough = features::names(&raised)
        .iter()
        .all(|name| has(name) || has(&format!("{name}-preview")) || optional.contains(name))
        && raised.min_reader_version <= floor.min_reader_version
        && raised.min_writer_version <= floor.min_writer_version.max(2);
    // As in Delta Spark, a numbered version is not taken if it would bring features that nobody asked for.
    let is_numbered = asks_version || features::names(&raised) == features::names(&exact);
    Ok(match is_enough {
        true => floor.clone(),
        false if is_numbered => raised,
        false => exact,
    })
}

/// A table's next definition.
pub struct Revision {
    pub metadata: Metadata,
    pub clustering: Vec<ColumnPath>,
    /// The protocol supports at least what this one does, and what the table's current one does.
    pub protocol: Protocol,
}

impl Revision {
    pub fn of(table: &Definition) -> Self {
        Self {
            metadata: table.metadata.clone(),
            clustering: table.clustering.clone(),
            protocol: table.protocol.clone(),
        }
    }

    fn keep_books(&mut self, current: Option<&Metadata>) {
        let metadata = &mut self.metadata;
        let has_timestamps = properties::is_on(metadata, "delta.enableInCommitTimestamps");
        metadata.configuration.retain(|name, _| !is_bookkeeping(name));
        let books = current.iter().flat_map(|current| current.configuration.iter());
        let books = books
            .filter(|(name, _)| is_bookkeeping(name) && (has_timestamps || !TIMESTAMPS_SINCE.contains(&name.as_str())));
        metadata.configuration.extend(books.map(|(name, value)| (name.clone(), value.clone())));
        if properties::is_on(metadata, "delta.enableRowTracking") {
            for (name, prefix) in ROW_COLUMNS {
                let column = format!("{prefix}-{}", uuid::Uuid::new_v4());
                metadata.configuration.entry(name.into()).or_insert(Some(column));
            }
        }
    }

    /// Has the plan commit this definition, if dredge could go on writing to such a table.
    pub fn record(mut self, planning: &Planning, plan: &mut Plan) -> Result<Definition> {
        let current = planning.snapshot.as_ref().map(|snapshot| &*snapshot.definition);
        self.keep_books(current.map(|current| &current.metadata));
        let Self { mut metadata, clustering, protocol: wanted } = self;
        let floor = current.map_or(&wanted, |current| &current.protocol);
        for name in features::names(&wanted).into_iter().filter(|name| !features::supports(floor, name)) {
            metadata.configuration.insert(format!("delta.feature.{}", name.to_lowercase()), Some("supported".into()));
        }
        let protocol = protocol(&mut metadata, !clustering.is_empty(), floor)?;
        let mut table = Definition::new(planning.root, protocol, metadata, [])?;
        table.clustering = clustering;
        check_feed_columns(&table.metadata, &table.shape.schema)?;
        super::check_manifest(&table)?;
        plan.output = table.output(&planning.session.settings, planning.stem)?;
        plan.protocol = Some(table.protocol.clone()).filter(|new| current.is_none_or(|old| old.protocol != *new));
        plan.metadata = Some(table.metadata.clone());
        if table.supports("clustering") && current.is_none_or(|current| current.clustering != table.clustering) {
            let configuration = json!({"clusteringColumns": table.clustering, "domainName": CLUSTERING_DOMAIN});
            let domain = CLUSTERING_DOMAIN.into();
            plan.domains.push(DomainMetadata { domain, configuration: configuration.to_string(), removed: false });
        }
        Ok(table)
    }
}

/// The same files, each with a row count in its statistics. Row ids are dealt out by that count.
pub fn with_counts(planning: &Planning, layout: &Layout, files: Vec<Arc<Add>>) -> Result<Vec<Arc<Add>>> {
    let table = Table::new(&planning.session.resources, layout)?;
    side_by_side(files, table.io_threads(), |add| {
        if add.stored_rows().is_some() {
            return Ok(add);
        }
        let rows = DataFile::open(&table, &add, Prefetch::Footer)?.rows();
        Ok(Arc::new(Add { stats: Some(stats::widened(add.stats.as_deref(), rows)), ..Add::clone(&add) }))
    })
}

/// What tells one logical file from another.
pub fn identity(path: &str, vector: &Option<Box<DeletionVector>>) -> (String, Option<String>) {
    (decode_path(path), vector.as_ref().map(|vector| vector.unique_id()))
}

/// Has the plan leave the table with exactly the files `wanted`, beside those that its tasks write.
pub fn swap_files(planning: &Planning, plan: &mut Plan, table: &Definition, wanted: &[Arc<Add>]) {
    let current = planning.snapshot.as_ref().map_or(&[][..], |snapshot| &snapshot.files[..]);
    let identity = |add: &Add| identity(&add.path, &add.deletion_vector);
    let kept: HashSet<_> = wanted.iter().map(|add| identity(add)).collect();
    let by_path: HashMap<String, &Arc<Add>> = current.iter().map(|add| (decode_path(&add.path), add)).collect();
    let is_tracked = table.is_on("delta.enableRowTracking");
    let addition = |add: &Arc<Add>| match by_path.get(&decode_path(&add.path)) {
        Some(old) if identity(old) == identity(add) => {
            (is_tracked && old.base_row_id.is_none()).then(|| Add { data_change: false, ..Add::clone(old) })
        }
        // A file keeps its row ids under any deletion vector.
        Some(old) => Some(Add {
            data_change: true,
            base_row_id: old.base_row_id,
            default_row_commit_version: old.default_row_commit_version,
            ..Add::clone(add)
        }),
        None => Some(Add { data_change: true, ..Add::clone(add) }),
    };
    plan.added = wanted.iter().filter_map(addition).map(Arc::new).collect();
    plan.dropped = current.iter().filter(|add| !kept.contains(&identity(add))).cloned().collect();
    if let Some(snapshot) = &planning.snapshot {
        plan.reads = crate::scan::whole_table(snapshot);
    }
}

/// Call it once the added files are known to be there.
pub fn count_added(planning: &Planning, plan: &mut Plan, table: &Definition) -> Result<()> {
    if table.assigns_row_ids() {
        plan.added = with_counts(planning, &table.layout, std::mem::take(&mut plan.added))?;
    }
    Ok(())
}
