//! ALTER TABLE. Each form revises the table's definition, and none rewrites a data file.

mod columns;
mod properties;
mod rules;

use super::Alter;
use super::revision::{Revision, count_added, swap_files};
use crate::job::{Job, Planning};
use crate::log::{Definition, features};
use crate::write::NewRows;
use dredge_common::schema::Type;
use dredge_common::{Error, Kind, Result, fail};
use dredge_proto::{JobKind, Operation, Plan};
use serde_json::json;
use std::collections::BTreeMap;

const MOST_CLUSTERING_COLUMNS: usize = 4;

type Parameters = Vec<(&'static str, String)>;

fn cluster_by(table: &Definition, revision: &mut Revision, columns: &[Vec<String>]) -> Result<Parameters> {
    if !table.shape.partitioning.is_empty() {
        fail!(Request, "CLUSTER BY does not go with partitions; copy the rows to a new table instead");
    } else if columns.len() > MOST_CLUSTERING_COLUMNS {
        fail!(Request, "CLUSTER BY takes at most {MOST_CLUSTERING_COLUMNS} columns");
    }
    revision.clustering.clear();
    for names in columns {
        let (path, field) = table.shape.resolve(names)?;
        if field.kind.is_nested() || revision.clustering.contains(&path) {
            fail!(Request, "cannot cluster by `{}`: it is named twice, or its type is not a plain one", field.name);
        } else if matches!(field.kind, Type::Boolean | Type::Binary | Type::Void | Type::Variant) {
            fail!(Request, "cannot cluster by `{}`: Delta keeps no minimum or maximum of a {}", field.name, field.kind);
        }
        revision.clustering.push(path);
    }
    let names =
        |paths: &[Vec<String>]| paths.iter().map(|path| table.shape.logical_name(path)).collect::<Vec<_>>().join(",");
    Ok(vec![("oldClusteringColumns", names(&table.clustering)), ("newClusteringColumns", names(&revision.clustering))])
}

impl Alter {
    /// Returns the parameters that the commit records.
    fn revise(&self, planning: &Planning, table: &Definition, revision: &mut Revision) -> Result<Parameters> {
        let dotted = |paths: &[Vec<String>]| json!(paths.iter().map(|path| path.join(".")).collect::<Vec<_>>());
        Ok(match self {
            Self::SetProperties(pairs) => {
                pairs.iter().try_for_each(|(name, value)| properties::set(planning, table, revision, name, value))?;
                vec![("properties", json!(pairs.iter().cloned().collect::<BTreeMap<_, _>>()).to_string())]
            }
            Self::UnsetProperties { names, if_exists } => {
                names.iter().try_for_each(|name| properties::unset(table, revision, name))?;
                vec![("properties", json!(names).to_string()), ("ifExists", if_exists.to_string())]
            }
            Self::AddColumns(new) => columns::add(planning, table, revision, new)?,
            Self::DropColumns { paths, if_exists } => {
                columns::drop(planning, table, revision, paths, *if_exists)?;
                vec![("columns", dotted(paths).to_string())]
            }
            Self::RenameColumn(path, name) => columns::rename(table, revision, path, name)?,
            Self::ChangeColumns(changes) => columns::change(planning, table, revision, changes)?,
            Self::AddConstraint(name, check) => {
                rules::add(planning, revision, name, check)?;
                vec![("name", name.clone()), ("expr", check.clone())]
            }
            Self::DropConstraint { name, if_exists } => {
                let old = rules::drop(revision, name, *if_exists)?;
                let known = [("name", name.clone()), ("existed", old.is_some().to_string())];
                known.into_iter().chain(old.map(|text| ("expr", text))).collect()
            }
            Self::ClusterBy(columns) => cluster_by(table, revision, columns)?,
        })
    }

    /// A default that the user has just written must be one that an insert can use.
    fn check_defaults(&self, planning: &Planning, table: &Definition) -> Result<()> {
        let Self::ChangeColumns(changes) = self else { return Ok(()) };
        let sets_default =
            |edits: &[super::Edit]| edits.iter().any(|edit| matches!(edit, super::Edit::Default(Some(_))));
        for (path, _) in changes.iter().filter(|(_, edits)| sets_default(edits)) {
            let position = dredge_common::schema::find(&table.shape.schema.0, &path[0]).unwrap_or_default();
            let rules = NewRows::new(&planning.planner, table)?;
            let value = rules.default(position).and_then(|value| match value.column_refs().is_empty() {
                true => planning.planner.constant(value, rules.data_type(position)),
                false => fail!(Request, "it cannot read a column"),
            });
            value.map_err(|error| Error::new(Kind::Request, format!("the default of `{}`: {error}", path[0])))?;
        }
        Ok(())
    }
}

impl Job for Alter {
    fn name(&self) -> &'static str {
        match self {
            Self::SetProperties(_) => "SET TBLPROPERTIES",
            Self::UnsetProperties { .. } => "UNSET TBLPROPERTIES",
            Self::AddColumns(_) => "ADD COLUMNS",
            Self::DropColumns { .. } => "DROP COLUMNS",
            Self::RenameColumn(..) => "RENAME COLUMN",
            Self::ChangeColumns(changes) if changes.len() > 1 => "CHANGE COLUMNS",
            Self::ChangeColumns(_) => "CHANGE COLUMN",
            Self::AddConstraint(..) => "ADD CONSTRAINT",
            Self::DropConstraint { .. } => "DROP CONSTRAINT",
            Self::ClusterBy(_) => "CLUSTER BY",
        }
    }

    fn takes_txn(&self) -> bool {
        false
    }

    fn plan(&self, planning: &mut Planning) -> Result<Plan> {
        let (root, snapshot) = (planning.root, planning.table()?);
        let old = &snapshot.definition;
        features::check_writable(old).map_err(|error| error.within(root))?;
        let mut plan = Plan { operation: Operation::new(JobKind::Lifecycle, self.name(), []), ..Plan::default() };
        if matches!(self, Self::ClusterBy(columns) if columns.is_empty() && !old.supports("clustering")) {
            return Ok(Plan { output: old.output(&planning.session.settings, planning.stem)?, ..plan });
        }
        let mut revision = Revision::of(old);
        plan.operation = Operation::new(JobKind::Lifecycle, self.name(), self.revise(planning, old, &mut revision)?);
        let table = revision.record(planning, &mut plan)?;
        self.check_defaults(planning, &table)?;
        super::manifest::check_files(&table, &snapshot.files)?;
        if table.is_on("delta.enableRowTracking") && !old.is_on("delta.enableRowTracking") {
            // The files that are there already get their row ids in this commit.
            swap_files(planning, &mut plan, &table, &snapshot.files);
            count_added(planning, &mut plan, &table)?;
        }
        let syncs = |edits: &[super::Edit]| edits.iter().any(|edit| matches!(edit, super::Edit::SyncIdentity));
        if matches!(self, Self::AddConstraint(..))
            || matches!(self, Self::ChangeColumns(changes) if changes.iter().any(|(_, edits)| syncs(edits)))
        {
            plan.reads = crate::scan::whole_table(&snapshot);
        }
        Ok(plan)
    }
}
