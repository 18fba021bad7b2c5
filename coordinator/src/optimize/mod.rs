//! OPTIMIZE: in each partition, either packs small files into bins or clusters files into cubes.

mod auto;
pub mod bins;
pub mod cubes;
mod purge;

pub use auto::{AutoCompact, optimizes_writes};

use crate::job::{Job, Planning};
use crate::log::Definition;
use crate::scan::{Provider, Selection, coverage};
use crate::sql::Optimize;
use datafusion::catalog::TableProvider;
use datafusion::common::DFSchema;
use dredge_common::schema::{Role, Shape, Type};
use dredge_common::{Result, fail, partition};
use dredge_proto::{Add, ColumnPath, Counts, JobKind, NullableMap, Operation, Plan, Task};
use dredge_worker::write::Target;
use dredge_worker::{Resources, compact, sample};
use serde_json::json;
use std::collections::BTreeMap;
use std::sync::Arc;

/// Marks the files that dredge has clustered in a table with `CLUSTER BY`.
pub const CLUSTERING_PROVIDER: &str = "dredge";

/// The operation of REORG TABLE … APPLY (PURGE).
pub const PURGE: &str = "REORG";

/// The most input that one clustering task takes. Its output is held in memory, and on a remote
/// store its input too.
pub fn cube_bytes(resources: &Resources) -> u64 {
    resources.memory / 4
}

/// What the live rows of a file will weigh, if they shrink by `shrinkage` when encoded.
fn expected_bytes(add: &Add, shrinkage: f64) -> u64 {
    let live =
        add.stored_rows().filter(|rows| *rows > 0).map_or(1.0, |rows| 1.0 - add.deleted_rows() as f64 / rows as f64);
    (add.size as f64 * live * shrinkage) as u64
}

fn by_partition(files: Vec<Arc<Add>>, shape: &Shape) -> Result<BTreeMap<NullableMap, Vec<Arc<Add>>>> {
    let mut spelled: BTreeMap<NullableMap, Vec<Arc<Add>>> = BTreeMap::new();
    files.into_iter().for_each(|add| spelled.entry(add.partition_values.clone()).or_default().push(add));
    // Writers differ in how they spell one value.
    let mut partitions: BTreeMap<NullableMap, Vec<Arc<Add>>> = BTreeMap::new();
    for (values, files) in spelled {
        partitions.entry(partition::normalised(&values, shape)?).or_default().extend(files);
    }
    Ok(partitions)
}

impl Optimize {
    fn keys(&self, table: &Definition) -> Result<Vec<ColumnPath>> {
        if !table.clustering.is_empty() {
            if !self.zorder_by.is_empty() {
                fail!(
                    Request,
                    "{} has CLUSTER BY, so OPTIMIZE clusters it by those columns; leave out ZORDER BY",
                    table.layout.root
                );
            }
            return Ok(table.clustering.clone());
        } else if self.is_full && self.zorder_by.is_empty() {
            fail!(Request, "OPTIMIZE FULL needs ZORDER BY, or a table with CLUSTER BY");
        }
        let mut keys = Vec::new();
        for names in &self.zorder_by {
            let ((path, field), name) = (table.shape.resolve(names)?, names.join("."));
            if table.shape.follow(&path).is_some_and(|(column, _)| table.shape.columns[column].role == Role::Partition)
            {
                fail!(
                    Request,
                    "`{name}` is a partition column, which has one value in each file; Z-order by other columns"
                );
            } else if field.kind.contains(&|kind| matches!(kind, Type::Map { .. } | Type::Variant | Type::Void)) {
                fail!(Request, "cannot Z-order by `{name}`: values of type {} have no order", field.kind);
            } else if !keys.contains(&path) {
                keys.push(path);
            }
        }
        Ok(keys)
    }

    /// The files that the predicate leaves, by partition.
    fn partitions(&self, planning: &Planning) -> Result<Vec<Vec<Arc<Add>>>> {
        let (snapshot, planner) = (planning.table()?, &planning.planner);
        let shape = &snapshot.definition.shape;
        let mut files = snapshot.files.clone();
        if let Some(predicate) = &self.predicate {
            planner.learn_spellings(&shape.schema);
            let schema = DFSchema::try_from_qualified_schema(
                datafusion::common::TableReference::bare(self.table.default_alias()),
                &Provider::of_table(planner, &snapshot).schema(),
            )?;
            let selection = Selection::new(
                &planner.engine.state,
                shape,
                &files,
                &planner.simplified(planner.expr(&predicate.expr, &schema)?, &schema)?,
            )?;
            if !selection.is_by_partition {
                let columns = &snapshot.definition.metadata.partition_columns;
                fail!(
                    Request,
                    "{} … WHERE may use only partition columns, and the table has [{}]",
                    if self.is_purge { PURGE } else { "OPTIMIZE" },
                    columns.join(", ")
                );
            }
            files = selection.files;
        }
        Ok(by_partition(files, shape)?.into_values().collect())
    }

    fn predicate_text(&self) -> String {
        json!(self.predicate.iter().map(|predicate| &predicate.text).collect::<Vec<_>>()).to_string()
    }

    fn purge(&self, planning: &Planning) -> Result<Plan> {
        let snapshot = planning.table()?;
        let output = snapshot.definition.output(&planning.session.settings, planning.stem)?;
        let table = dredge_worker::read::Table::new(&planning.session.resources, &output.layout)?;
        let mut tasks = Vec::new();
        for files in self.partitions(planning)? {
            tasks.extend(purge::tasks(&table, &files, output.target_size)?);
        }
        let read: Vec<Arc<Add>> = tasks.iter().flat_map(Task::replaces).cloned().collect();
        let parameters = [("predicate", self.predicate_text()), ("applyPurge", "true".into())];
        Ok(Plan {
            operation: Operation::new(JobKind::Optimize, PURGE, parameters),
            counts: Counts {
                target: coverage(&read, &snapshot.files),
                bytes_read: table.take_bytes_read(),
                ..Counts::default()
            },
            output,
            tasks,
            ..Plan::default()
        })
    }
}

impl Job for Optimize {
    fn name(&self) -> &'static str {
        "OPTIMIZE"
    }

    fn plan(&self, planning: &mut Planning) -> Result<Plan> {
        if self.is_purge {
            return self.purge(planning);
        }
        let (snapshot, resources) = (planning.table()?, &planning.session.resources);
        let table = &snapshot.definition;
        let mut output = table.output(&planning.session.settings, planning.stem)?;
        let keys = self.keys(table)?;
        output.stats_columns.extend(keys.iter().cloned());
        let size = output.target_size;
        let mut partitions = self.partitions(planning)?;
        let is_recoded =
            |add: &Add| !keys.is_empty() || !compact::is_good_size(add.stored_rows().unwrap_or(0), add.size);
        for files in &mut partitions {
            // The protocol leaves the files of another clustering implementation to it, by default.
            files.retain(|add| {
                self.is_full
                    || add.clustering_provider.as_deref().is_none_or(|provider| provider == CLUSTERING_PROVIDER)
            });
            *files = if keys.is_empty() {
                bins::candidates(files, size)
            } else {
                cubes::candidates(files, &keys, size, self.is_full)
            };
        }
        // Only a partition that may need several files needs an estimate.
        let large = partitions.iter().filter(|files| files.iter().map(|add| add.size).sum::<u64>() > size);
        let recoded: Vec<&Arc<Add>> = large.flatten().filter(|add| is_recoded(add)).collect();
        let target = Target::new(resources, &output)?;
        let shrinkage = if recoded.is_empty() { 1.0 } else { sample::shrinkage(&target, &recoded)? };
        let weigh = |add: &Add| expected_bytes(add, if is_recoded(add) { shrinkage } else { 1.0 });
        let tasks = partitions.iter().flat_map(|files| match keys.is_empty() {
            true => bins::pack(files, size, &weigh),
            false => cubes::group(files, &keys, size, cube_bytes(resources), &weigh),
        });
        let tasks: Vec<Task> = tasks.collect();

        let read: Vec<Arc<Add>> = tasks.iter().flat_map(Task::replaces).cloned().collect();
        let names = |used: bool| {
            json!(keys.iter().filter(|_| used).map(|path| table.shape.logical_name(path)).collect::<Vec<_>>())
                .to_string()
        };
        let parameters = [
            ("predicate", self.predicate_text()),
            ("zOrderBy", names(table.clustering.is_empty())),
            ("clusterBy", names(!table.clustering.is_empty())),
            ("auto", "false".into()),
        ];
        Ok(Plan {
            operation: Operation::new(JobKind::Optimize, "OPTIMIZE", parameters),
            counts: Counts {
                target: coverage(&read, &snapshot.files),
                bytes_read: target.finish().bytes_read,
                ..Counts::default()
            },
            output,
            tasks,
            ..Plan::default()
        })
    }
}
