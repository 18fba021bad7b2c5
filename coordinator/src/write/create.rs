//! CREATE TABLE and REPLACE TABLE, with or without a query.

use super::{NewRows, add_query_tasks, identity};
use crate::job::{Job, Planning, now};
use crate::log::{CLUSTERING_DOMAIN, Definition, Snapshot, check_feed_columns, features, properties};
use crate::sql::{Create, IfExists, Planner};
use datafusion::common::Column;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_plan::ExecutionPlan;
use dredge_common::schema::{Matching, Schema, Type, find};
use dredge_common::storage::Location;
use dredge_common::{Error, Kind, Result, fail};
use dredge_proto::{DomainMetadata, JobKind, Metadata, Operation, Plan};
use serde_json::json;
use std::sync::Arc;

/// A VACUUM would delete any file below the new table that is not in its log.
pub fn check_vacant(root: &Location) -> Result<()> {
    if root.stat()?.is_some() {
        fail!(Request, "{root} is a file, and a table needs a folder");
    }
    let entries = root.list("")?;
    // What a killed job left may stay.
    let marks = [dredge_common::stats::FILE_MARK, dredge_worker::write::COPY_MARK, "deletion_vector_"];
    let is_foreign = |name: &&String| !name.starts_with(['_', '.']) && !marks.iter().any(|mark| name.contains(mark));
    match entries.iter().map(|entry| &entry.name).find(is_foreign) {
        Some(name) => {
            fail!(Request, "{root} is not a Delta table, and is not empty: it holds {name}; choose another place")
        }
        None => Ok(()),
    }
}

impl Create {
    fn operation_name(&self) -> &'static str {
        match (self.if_exists, self.query.is_some()) {
            (IfExists::Fail | IfExists::Keep, false) => "CREATE TABLE",
            (IfExists::Fail | IfExists::Keep, true) => "CREATE TABLE AS SELECT",
            (IfExists::Replace, false) => "CREATE OR REPLACE TABLE",
            (IfExists::Replace, true) => "CREATE OR REPLACE TABLE AS SELECT",
            (IfExists::MustReplace, false) => "REPLACE TABLE",
            (IfExists::MustReplace, true) => "REPLACE TABLE AS SELECT",
        }
    }

    fn schema(&self, planner: &Planner) -> Result<Schema> {
        let Some(query) = &self.query else { return Ok(Schema(self.columns.clone())) };
        let logical = planner.plan(query)?;
        // Some types are settled only when DataFusion reconciles the branches of an expression.
        let mut schema = Schema::from_arrow(planner.engine.physical(&logical)?.schema().fields())?;
        schema.0.iter_mut().zip(planner.names(query, &logical)).for_each(|(field, name)| field.name = name);
        Ok(schema)
    }

    fn partition_columns(&self, schema: &Schema) -> Result<Vec<String>> {
        let mut names: Vec<String> = Vec::new();
        for name in &self.partition_by {
            let Some(field) = find(&schema.0, name).map(|position| &schema.0[position]) else {
                let hint = dredge_common::settings::suggestion(name, schema.0.iter().map(|field| field.name.as_str()));
                fail!(Request, "the partition column `{name}` is not among the columns {schema}.{hint}");
            };
            if field.kind.is_nested() || field.kind == Type::Void || names.contains(&field.name) {
                fail!(
                    Request,
                    "cannot partition by `{name}`: it is named twice, or its type ({}) is not a plain one",
                    field.kind
                );
            }
            names.push(field.name.clone());
        }
        Ok(names)
    }

    fn metadata(&self, schema: &mut Schema, old: Option<&Metadata>) -> Result<Metadata> {
        let mut metadata = Metadata {
            id: old.map_or_else(|| uuid::Uuid::new_v4().to_string(), |old| old.id.clone()),
            description: self.comment.clone(),
            partition_columns: self.partition_columns(schema)?,
            created_time: old.and_then(|old| old.created_time).or(Some(now())),
            ..Metadata::default()
        };
        for (name, value) in &self.properties {
            metadata.configuration.insert(properties::checked_name(name, value)?, Some(value.clone()));
        }
        let inherited = |name: &str| old.and_then(|old| properties::get(old, name)).map(String::from);
        // A reader of the old versions relies on these, so a replacement keeps them.
        let lasting = [
            "delta.enableInCommitTimestamps",
            "delta.inCommitTimestampEnablementVersion",
            "delta.inCommitTimestampEnablementTimestamp",
            "delta.columnMapping.mode",
        ];
        for (name, value) in lasting.into_iter().filter_map(|name| Some((name, inherited(name)?))) {
            metadata.configuration.entry(name.into()).or_insert(Some(value));
        }
        let is_mapped = properties::get(&metadata, "delta.columnMapping.mode")
            .is_some_and(|mode| !mode.eq_ignore_ascii_case("none"));
        schema.check_names(is_mapped)?;
        identity::check_declared(schema, &metadata.partition_columns)?;
        if is_mapped {
            let mut last_id = inherited(properties::MAX_COLUMN_ID).and_then(|id| id.parse().ok()).unwrap_or(0);
            schema.0.iter_mut().for_each(|field| field.assign_ids(&mut last_id));
            metadata.configuration.insert(properties::MAX_COLUMN_ID.into(), Some(last_id.to_string()));
        }
        if properties::is_on(&metadata, "delta.enableRowTracking") {
            for (name, prefix) in [
                (properties::ROW_ID_COLUMN, "_row-id-col"),
                (properties::ROW_VERSION_COLUMN, "_row-commit-version-col"),
            ] {
                metadata
                    .configuration
                    .insert(name.into(), inherited(name).or(Some(format!("{prefix}-{}", uuid::Uuid::new_v4()))));
            }
        }
        check_feed_columns(&metadata, schema)?;
        Ok(Metadata { schema_string: schema.to_json(), ..metadata })
    }

    /// The new table, and the domains that say how it is clustered.
    fn definition(
        &self,
        planner: &Planner,
        root: &Location,
        old: Option<&Snapshot>,
    ) -> Result<(Definition, Vec<DomainMetadata>)> {
        let (mut schema, old) = (self.schema(planner)?, old.map(|old| &old.definition));
        let mut metadata = self.metadata(&mut schema, old.map(|old| &old.metadata))?;
        let is_clustered = !self.cluster_by.is_empty();
        let protocol = features::protocol_for(&mut metadata, &schema, is_clustered, old.map(|old| &old.protocol))?;
        let mut table = Definition::new(root, protocol, metadata, [])?;
        for names in &self.cluster_by {
            let (path, field) = table.shape.resolve(names)?;
            if field.kind.is_nested() || !self.partition_by.is_empty() {
                fail!(Request, "CLUSTER BY takes columns of plain types, and does not go with PARTITIONED BY");
            }
            table.clustering.push(path);
        }
        let configuration = json!({"clusteringColumns": table.clustering, "domainName": CLUSTERING_DOMAIN}).to_string();
        let domain = table.supports("clustering").then(|| DomainMetadata {
            domain: CLUSTERING_DOMAIN.into(),
            configuration,
            removed: false,
        });
        Ok((table, domain.into_iter().collect()))
    }

    fn rows(&self, planner: &Planner, table: &Definition) -> Result<Option<LogicalPlan>> {
        // The user wrote these expressions just now, so one that cannot be planned is a mistake.
        let rules = NewRows::new(planner, table).map_err(|error| Error::new(Kind::Request, error))?;
        let Some(query) = &self.query else {
            return (0..table.shape.schema.0.len())
                .try_for_each(|position| rules.default(position).map(drop))
                .map(|()| None);
        };
        let query = planner.plan(query)?;
        let value = |(position, column)| {
            rules.assign(position, Expr::Column(Column::from(column)), query.schema(), Matching::Position).map(Some)
        };
        let values = query.schema().iter().enumerate().map(value).collect::<Result<_>>()?;
        rules.inserted(query, values).map(Some)
    }
}

impl Job for Create {
    fn name(&self) -> &'static str {
        self.operation_name()
    }

    fn plan(&self, planning: &mut Planning) -> Result<Plan> {
        let (root, old, settings) = (planning.root, planning.snapshot.clone(), &planning.session.settings);
        let mut plan = Plan { operation: Operation::new(JobKind::Write, self.operation_name(), []), ..Plan::default() };
        match (&old, self.if_exists) {
            (Some(_), IfExists::Fail) => fail!(
                Request,
                "the table {root} already exists; use CREATE OR REPLACE TABLE or CREATE TABLE IF NOT EXISTS"
            ),
            (None, IfExists::MustReplace) => return Err(Snapshot::absent(root)),
            (None, _) => check_vacant(root)?,
            (Some(old), IfExists::Keep) => {
                return Ok(Plan { output: old.definition.output(settings, planning.stem)?, ..plan });
            }
            (Some(old), _) => {
                features::check_writable(&old.definition).map_err(|error| error.within(root))?;
                plan.counts.deleted = crate::merge::count_rows(planning, &old.files)?;
                (plan.dropped, plan.reads) = (old.files.clone(), crate::scan::whole_table(old));
                crate::job::state::forget_all(planning, &mut plan);
            }
        }
        let (table, domains) = self.definition(&planning.planner, root, old.as_deref())?;
        plan.output = table.output(settings, planning.stem)?;
        if let Some(rows) = self.rows(&planning.planner, &table)? {
            add_query_tasks(planning, &rows, &mut plan)?;
        }
        let parameters = [
            ("isManaged", "false".into()),
            ("partitionBy", json!(table.metadata.partition_columns).to_string()),
            ("clusterBy", json!(self.cluster_by.iter().map(|names| names.join(".")).collect::<Vec<_>>()).to_string()),
            ("properties", json!(table.metadata.configuration).to_string()),
        ];
        Ok(Plan {
            operation: Operation::new(JobKind::Write, self.operation_name(), parameters),
            protocol: Some(table.protocol)
                .filter(|protocol| old.is_none_or(|old| old.definition.protocol != *protocol)),
            metadata: Some(table.metadata),
            domains,
            ..plan
        })
    }

    fn query(&self, planner: &Planner, table: &Definition) -> Result<Arc<dyn ExecutionPlan>> {
        planner.engine.physical(&self.rows(planner, table)?.ok_or_else(|| Error::internal("the table has no query"))?)
    }
}
