//! A table with another schema: what the change does to its metadata and protocol, and when it is refused.

use super::{Definition, features, properties};
use crate::sql::Source;
use crate::write::GENERATED;
use dredge_common::schema::{Field, Schema, Type, find};
use dredge_common::storage::Location;
use dredge_common::{Result, fail};
use dredge_proto::{Metadata, Plan};

/// The columns that `table_changes` adds to a table's own.
pub const FEED_COLUMNS: [&str; 3] = ["_change_type", "_commit_version", "_commit_timestamp"];

pub fn check_feed_columns(metadata: &Metadata, schema: &Schema) -> Result<()> {
    let reserved = FEED_COLUMNS.into_iter().find(|name| find(&schema.0, name).is_some());
    if let Some(name) = reserved.filter(|_| properties::has_change_feed(metadata)) {
        fail!(Request, "a table with a change data feed cannot have a column named `{name}`");
    }
    Ok(())
}

impl Definition {
    /// The table once it can take rows of the `incoming` schema, whose fields are matched by name.
    /// `None` if it can as it is.
    pub fn evolved(&self, root: &Location, incoming: &Schema) -> Result<Option<Self>> {
        incoming.check_names(true)?;
        let may_widen = (self.supports("typeWidening") || self.supports("typeWidening-preview"))
            && self.is_on("delta.enableTypeWidening");
        let iceberg_only = self.supports("icebergCompatV1") || self.supports("icebergCompatV2");
        let old = &self.shape.schema;
        let merged = old.merged(incoming, &|from, to| may_widen && from.widens_to(to, iceberg_only));
        if merged == *old {
            return Ok(None);
        }
        let unwidened = old.merged(incoming, &|_, _| false);
        let mut widened = merged.0.iter().zip(&unwidened.0).filter(|(wide, narrow)| wide != narrow);
        widened.try_for_each(|(field, _)| self.check_unused_by_rules(field))?;
        self.with_schema(root, merged).map(Some)
    }

    /// A stored expression may give other results for a wider type, which the rows in the table would then break.
    fn check_unused_by_rules(&self, column: &Field) -> Result<()> {
        let configuration = self.metadata.configuration.iter();
        let constraints = configuration.filter(|(key, _)| key.starts_with(properties::CONSTRAINT_PREFIX));
        let formulas = self.shape.schema.0.iter().filter_map(|field| field.note(GENERATED));
        let reads = |text: &&str| {
            column.note(GENERATED) == Some(text)
                || Source::single(text)
                    .is_ok_and(|source| source.words().any(|word| word == column.name.to_lowercase()))
        };
        if let Some(text) = constraints.filter_map(|(_, text)| text.as_deref()).chain(formulas).find(reads) {
            fail!(
                Request,
                "cannot widen `{}` to {}: a constraint or generated column ({text}) rests on its type; cast the new values",
                column.name,
                column.kind
            );
        }
        if column.metadata.contains_key(crate::write::identity::START) {
            fail!(Request, "cannot widen the identity column `{}`; cast the new values to BIGINT", column.name);
        }
        Ok(())
    }

    /// The same table with `schema`, in which new fields have no column mapping yet.
    pub fn with_schema(&self, root: &Location, mut schema: Schema) -> Result<Self> {
        let mut metadata = self.metadata.clone();
        schema.check_names(self.shape.is_mapped())?;
        check_feed_columns(&metadata, &schema)?;
        self.check_iceberg_types(&schema)?;
        if self.shape.is_mapped() {
            let last_id = properties::get(&metadata, properties::MAX_COLUMN_ID).and_then(|id| id.parse().ok());
            let last_id = schema.number_new_fields(last_id.unwrap_or(0), self.is_on("delta.enableIcebergCompatV2"));
            metadata.configuration.insert(properties::MAX_COLUMN_ID.into(), Some(last_id.to_string()));
        }
        let holding = |wanted: Type| schema.0.iter().find(|field| field.kind.contains(&|kind| *kind == wanted));
        // As in Delta Spark, a column that would lock older readers out is not enough of a request.
        if let Some(field) = holding(Type::TimestampNtz).filter(|_| !self.supports("timestampNtz")) {
            fail!(
                Request,
                "the column `{}` needs the feature timestampNtz; cast it to TIMESTAMP, or first run ALTER TABLE … SET \
                 TBLPROPERTIES ('delta.feature.timestampNtz' = 'supported')",
                field.name
            );
        }
        let mut protocol = self.protocol.clone();
        if holding(Type::Variant).is_some() && !self.supports("variantType") && !self.supports("variantType-preview") {
            protocol = features::protocol_for(&mut metadata, &schema, !self.clustering.is_empty(), Some(&protocol))?;
        }
        metadata.schema_string = schema.to_json_after(&self.metadata.schema_string);
        Ok(Self { clustering: self.clustering.clone(), ..Self::new(root, protocol, metadata, [])? })
    }

    fn check_iceberg_types(&self, schema: &Schema) -> Result<()> {
        for (version, takes_collections) in [(1, false), (2, true)] {
            let is_barred = |kind: &Type| {
                matches!(kind, Type::Void | Type::Variant) || !(takes_collections || kind.parts().is_empty())
            };
            let barred = schema.0.iter().find(|field| field.kind.contains(&is_barred));
            if let Some(field) = barred.filter(|_| self.is_on(&format!("delta.enableIcebergCompatV{version}"))) {
                fail!(
                    Request,
                    "icebergCompatV{version} allows no column like `{}`, of type {}",
                    field.name,
                    field.kind
                );
            }
        }
        Ok(())
    }

    /// Makes a plan's commit turn the table from `old` into this.
    pub fn record(&self, old: &Self, plan: &mut Plan) {
        plan.metadata = Some(self.metadata.clone());
        plan.protocol = Some(self.protocol.clone()).filter(|protocol| *protocol != old.protocol);
    }
}
