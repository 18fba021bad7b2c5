//! The table that rows are brought into: making it, growing it, emptying it.

use super::Expectation;
use crate::Session;
use crate::job::{Job, Planning, state};
use crate::log::{Definition, properties};
use crate::sql::{Create, IfExists, Planner, TableName};
use crate::write::NewRows;
use datafusion::logical_expr::{Expr, LogicalPlan};
use dredge_common::Result;
use dredge_common::schema::{Field, Schema};
use dredge_common::storage::Location;
use dredge_proto::Plan;
use std::sync::Arc;

/// The layout counts when the table is created or rebuilt.
#[derive(Debug, Clone)]
pub struct Target {
    pub table: TableName,
    /// By default, the table's own address with `_quarantine` after it.
    pub quarantine: Option<TableName>,
    pub partition_by: Vec<String>,
    pub cluster_by: Vec<Vec<String>>,
    pub properties: Vec<(String, String)>,
    pub comment: Option<String>,
    pub expect: Vec<Expectation>,
}

/// Those that outlast a change of the table's columns, since they name none.
pub fn inherited_properties(old: Option<&Definition>) -> Vec<(String, String)> {
    let lasts = |(name, value): &(String, String)| {
        properties::checked_name(name, value).is_ok()
            && !name.starts_with(properties::CONSTRAINT_PREFIX)
            && name != "delta.dataSkippingStatsColumns"
    };
    let all = old.iter().flat_map(|old| &old.metadata.configuration);
    all.filter_map(|(name, value)| Some((name.clone(), value.clone()?))).filter(lasts).collect()
}

/// A quarantine holds the same kind of data as its table, but its rows need not meet the constraints.
pub fn quarantine_properties(declared: &[(String, String)]) -> Vec<(String, String)> {
    declared.iter().filter(|(name, _)| !name.starts_with(properties::CONSTRAINT_PREFIX)).cloned().collect()
}

impl Target {
    pub fn new(table: TableName) -> Self {
        let (partition_by, cluster_by, properties, expect) = Default::default();
        Self { table, quarantine: None, partition_by, cluster_by, properties, comment: None, expect }
    }

    pub(super) fn quarantine_root(&self, session: &Session) -> Result<Location> {
        match &self.quarantine {
            Some(table) => session.locate(table),
            None => {
                let root = session.locate(&self.table)?.to_string();
                session.resources.stores.locate(&format!("{}_quarantine", root.trim_end_matches('/')))
            }
        }
    }

    fn creation(&self, columns: &Schema, old: Option<&Definition>) -> Create {
        // Headers have spaces in their names, which only a mapped table allows.
        let mapping = columns.check_names(false).is_err().then(|| ("delta.columnMapping.mode".into(), "name".into()));
        Create {
            table: self.table.clone(),
            if_exists: if old.is_some() { IfExists::Replace } else { IfExists::Fail },
            columns: columns.0.clone(),
            partition_by: self.partition_by.clone(),
            cluster_by: self.cluster_by.clone(),
            comment: self.comment.clone().or_else(|| old?.metadata.description.clone()),
            properties: inherited_properties(old).into_iter().chain(mapping).chain(self.properties.clone()).collect(),
            query: None,
        }
    }

    /// A plan without tasks, after which the table has at least `columns`, and what the table then is.
    /// If the plan `replaces`, the table has only those columns, no rows and no state.
    pub(super) fn prepare(
        &self,
        planning: &mut Planning,
        columns: &Schema,
        replaces: bool,
    ) -> Result<(Plan, Arc<Definition>)> {
        let (root, mut plan) = (planning.root, Plan::default());
        let is_same = |old: &Definition| {
            old.shape.schema.to_string() == columns.to_string()
                && old.metadata.partition_columns.join("/").to_lowercase() == self.partition_by.join("/").to_lowercase()
        };
        let table = match planning.snapshot.clone() {
            Some(old) if !replaces => match old.definition.evolved(root, columns)? {
                Some(new) => {
                    new.record(&old.definition, &mut plan);
                    Arc::new(new)
                }
                None => old.definition.clone(),
            },
            Some(old) if is_same(&old.definition) => {
                plan.counts.deleted = crate::merge::count_rows(planning, &old.files)?;
                (plan.dropped, plan.reads) = (old.files.clone(), crate::scan::whole_table(&old));
                state::forget_all(planning, &mut plan);
                old.definition.clone()
            }
            old => {
                let old = old.as_ref().map(|old| old.definition.as_ref());
                plan = self.creation(columns, old).plan(planning)?;
                let protocol = plan.protocol.as_ref().or(old.map(|old| &old.protocol)).cloned().unwrap_or_default();
                Arc::new(Definition::new(root, protocol, plan.metadata.clone().unwrap_or_default(), &plan.domains)?)
            }
        };
        plan.output = table.output(&planning.session.settings, planning.stem)?;
        Ok((plan, table))
    }
}

/// `rows` as the table stores them. Columns are matched by name, and those that the table lacks are left out.
pub(super) fn stored(planner: &Planner, table: &Definition, rows: LogicalPlan) -> Result<LogicalPlan> {
    let (rules, columns) = (NewRows::new(planner, table)?, rows.schema().columns());
    let value = |(position, field): (usize, &Field)| {
        let column = columns.iter().find(|column| column.name == field.name.to_lowercase());
        column.map(|column| rules.assign_loosely(position, Expr::Column(column.clone()), rows.schema())).transpose()
    };
    let values = table.shape.schema.0.iter().enumerate().map(value).collect::<Result<_>>()?;
    rules.inserted(rows, values)
}
