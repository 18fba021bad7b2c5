//! What a table's protocol and metadata mean for those who read and write it.

use super::{features, properties};
use crate::write::identity::Identity;
use dredge_common::schema::Shape;
use dredge_common::settings::{self, Settings};
use dredge_common::storage::Location;
use dredge_common::{Result, fail, units};
use dredge_proto::{ColumnPath, DomainMetadata, Layout, Mapping, Metadata, Output, Protocol};

pub const CLUSTERING_DOMAIN: &str = "delta.clustering";
const DEFAULT_TARGET_SIZE: u64 = 256 << 20;

#[derive(Debug)]
pub struct Definition {
    pub protocol: Protocol,
    pub metadata: Metadata,
    pub layout: Layout,
    pub shape: Shape,
    /// The columns of `CLUSTER BY`.
    pub clustering: Vec<ColumnPath>,
}

impl Definition {
    pub fn new<'a>(
        root: &Location,
        protocol: Protocol,
        metadata: Metadata,
        domains: impl IntoIterator<Item = &'a DomainMetadata>,
    ) -> Result<Self> {
        let active =
            |feature, property| features::supports(&protocol, feature) && properties::is_on(&metadata, property);
        let mode = properties::get(&metadata, "delta.columnMapping.mode")
            .filter(|_| features::supports(&protocol, "columnMapping"));
        let mapping = match mode.map(str::to_lowercase).as_deref() {
            None | Some("none") => Mapping::None,
            Some("name") => Mapping::Name,
            Some("id") => Mapping::Id,
            Some(other) => fail!(Unsupported, "the column mapping mode '{other}' is not supported"),
        };
        let hidden = |property| properties::get(&metadata, property).map(String::from);
        let layout = Layout {
            root: root.to_string(),
            schema: metadata.schema_string.clone(),
            partition_columns: metadata.partition_columns.clone(),
            mapping,
            row_tracking: hidden(properties::ROW_ID_COLUMN)
                .zip(hidden(properties::ROW_VERSION_COLUMN))
                .filter(|_| active("rowTracking", "delta.enableRowTracking")),
            stores_partitions: active("icebergCompatV1", "delta.enableIcebergCompatV1")
                || active("icebergCompatV2", "delta.enableIcebergCompatV2")
                || features::supports(&protocol, "materializePartitionColumns"),
            dialect: None,
        };
        let domain = domains.into_iter().find(|domain| domain.domain == CLUSTERING_DOMAIN && !domain.removed);
        let state = domain.and_then(|domain| serde_json::from_str::<serde_json::Value>(&domain.configuration).ok());
        let clustering =
            state.and_then(|mut state| serde_json::from_value(state.get_mut("clusteringColumns")?.take()).ok());
        Ok(Self { shape: Shape::new(&layout)?, clustering: clustering.unwrap_or_default(), protocol, metadata, layout })
    }

    pub fn supports(&self, feature: &str) -> bool {
        features::supports(&self.protocol, feature)
    }

    pub fn is_on(&self, property: &str) -> bool {
        properties::is_on(&self.metadata, property)
    }

    pub fn has_commit_timestamps(&self) -> bool {
        self.supports("inCommitTimestamp") && self.is_on("delta.enableInCommitTimestamps")
    }

    pub fn assigns_row_ids(&self) -> bool {
        self.supports("rowTracking") && !self.is_on("delta.rowTrackingSuspended")
    }

    pub fn target_size(&self, settings: &Settings) -> Result<u64> {
        let size = properties::get(&self.metadata, "delta.targetFileSize").map(units::parse_size).transpose();
        let size = size.map_err(|error| error.within("delta.targetFileSize"))?;
        Ok(settings.number(&settings::TARGET_SIZE).or(size).unwrap_or(DEFAULT_TARGET_SIZE))
    }

    /// How to write this table's files, or why dredge may not.
    pub fn output(&self, settings: &Settings, stem: &str) -> Result<Output> {
        features::check_writable(self).map_err(|error| error.within(&self.layout.root))?;
        let property = |name| properties::get(&self.metadata, name);
        let codec = settings.get(&settings::CODEC).or(property("delta.parquet.compression.codec"));
        codec.map(settings::compression).transpose()?;
        let prefix = property("delta.randomPrefixLength").and_then(|length| length.parse().ok()).unwrap_or(2);
        Ok(Output {
            layout: self.layout.clone(),
            stem: stem.into(),
            target_size: self.target_size(settings)?,
            codec: codec.map(String::from),
            plain_integers: settings.is(&settings::DELTA_ENCODING, "false")
                || property("delta.parquet.format.version") == Some("1.0.0"),
            stats_columns: self.stats_columns()?,
            random_prefix: if self.shape.is_mapped() || self.is_on("delta.randomizeFilePrefixes") { prefix } else { 0 },
            deletion_vectors: self.supports("deletionVectors") && self.is_on("delta.enableDeletionVectors"),
            change_feed: self.supports("changeDataFeed") && properties::has_change_feed(&self.metadata),
        })
    }

    pub(super) fn stats_columns(&self) -> Result<Vec<ColumnPath>> {
        let mut leaves = self.shape.leaves();
        if let Some(names) = properties::get(&self.metadata, "delta.dataSkippingStatsColumns") {
            let resolve = |names: Vec<String>| Ok(self.shape.resolve(&names)?.0);
            let chosen = crate::sql::parse_column_list(names)
                .and_then(|columns| columns.into_iter().map(resolve).collect::<Result<Vec<_>>>());
            let chosen = chosen.map_err(|error| error.within("delta.dataSkippingStatsColumns"))?;
            leaves.retain(|leaf| chosen.iter().any(|path| leaf.starts_with(path)));
        } else {
            let count = properties::get(&self.metadata, "delta.dataSkippingNumIndexedCols")
                .and_then(|count| count.parse::<i64>().ok());
            leaves.truncate(count.unwrap_or(32).try_into().unwrap_or(usize::MAX));
        }
        leaves.extend(self.clustering.iter().cloned());
        // The high-water mark of an identity column is taken from them.
        let identities = self.shape.columns.iter().filter(|column| Identity::of(&column.field).is_some());
        leaves.extend(identities.map(|column| vec![column.physical.name().clone()]));
        Ok(leaves)
    }
}
