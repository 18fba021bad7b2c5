//! Auto compaction: after a write, a small OPTIMIZE of those of its partitions that have many small files.

use super::{bins, by_partition, expected_bytes};
use crate::job::{Job, JobResult, Planning};
use crate::log::{Definition, Snapshot};
use crate::scan::coverage;
use dredge_common::settings::{self, Settings};
use dredge_common::{Result, partition};
use dredge_proto::{Add, Counts, JobKind, Operation, Plan, Task, Version};
use std::collections::BTreeSet;
use std::sync::Arc;

pub struct AutoCompact {
    /// Of the write.
    version: Version,
}

/// The session's setting wins over the table's property, whose old name covers both kinds.
fn asks_for(settings: &Settings, setting: &settings::Setting, table: &Definition, property: &str) -> bool {
    settings.get(setting).map_or(table.is_on(property) || table.is_on("delta.autoOptimize"), |value| value == "true")
}

pub fn optimizes_writes(settings: &Settings, table: &Definition) -> bool {
    asks_for(settings, &settings::OPTIMIZE_WRITE, table, "delta.autoOptimize.optimizeWrite")
}

impl AutoCompact {
    /// What is to follow a job on a table that was `before`.
    pub fn after(settings: &Settings, before: &Snapshot, result: &JobResult) -> Option<Self> {
        let is_wanted =
            asks_for(settings, &settings::AUTO_COMPACT, &before.definition, "delta.autoOptimize.autoCompact");
        let version = result.version.filter(|version| *version > before.version && !result.dry_run)?;
        (is_wanted && result.files_added > 0 && result.num_affected_rows() > 0).then_some(Self { version })
    }
}

impl Job for AutoCompact {
    fn name(&self) -> &'static str {
        "OPTIMIZE"
    }

    fn plan(&self, planning: &mut Planning) -> Result<Plan> {
        let (snapshot, settings) = (planning.table()?, &planning.session.settings);
        let shape = &snapshot.definition.shape;
        let mut output = snapshot.definition.output(settings, planning.stem)?;
        let size = output.target_size.min(settings.number(&settings::AUTO_COMPACT_SIZE).unwrap_or(u64::MAX));
        output.target_size = size;
        let fewest = settings.number(&settings::AUTO_COMPACT_FILES).unwrap_or(0) as usize;
        let mut written = BTreeSet::new();
        for commit in snapshot.log.commits([self.version]) {
            for add in commit?.adds() {
                written.insert(partition::normalised(&add.partition_values, shape)?);
            }
        }
        // Joining clustered files would undo their order.
        let is_loose = |add: &&Arc<Add>| {
            add.size < size / 2
                && add.clustering_provider.is_none()
                && add.tag(dredge_worker::cluster::CUBE_TAG).is_none()
        };
        let partitions = by_partition(snapshot.files.iter().filter(is_loose).cloned().collect(), shape)?;
        let crowded = partitions.iter().filter(|(values, files)| written.contains(values) && files.len() >= fewest);
        let tasks: Vec<Task> =
            crowded.flat_map(|(_, files)| bins::pack(files, size, &|add| expected_bytes(add, 1.0))).collect();
        let read: Vec<Arc<Add>> = tasks.iter().flat_map(Task::replaces).cloned().collect();
        let parameters = [("predicate", "[]"), ("zOrderBy", "[]"), ("clusterBy", "[]"), ("auto", "true")];
        Ok(Plan {
            operation: Operation::new(
                JobKind::Optimize,
                "OPTIMIZE",
                parameters.map(|(name, value)| (name, value.into())),
            ),
            counts: Counts { target: coverage(&read, &snapshot.files), ..Counts::default() },
            output,
            tasks,
            ..Plan::default()
        })
    }
}
