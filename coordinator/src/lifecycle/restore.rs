//! RESTORE: one new commit gives the table the files and the definition of an earlier version.
//!
//! As in Delta Spark, the protocol never goes down, and `txn` actions stay as they are.

use super::revision::{Revision, count_added, keep_counters, swap_files};
use super::{Restore, files, vacuum};
use crate::job::{Job, Planning};
use crate::log::{Snapshot, features};
use dredge_common::{Result, fail};
use dredge_proto::{JobKind, Operation, Plan};

impl Job for Restore {
    fn name(&self) -> &'static str {
        "RESTORE"
    }

    fn takes_txn(&self) -> bool {
        false
    }

    fn plan(&self, planning: &mut Planning) -> Result<Plan> {
        let (root, latest) = (planning.root, planning.table()?);
        features::check_writable(&latest.definition).map_err(|error| error.within(root))?;
        let (version, time) = self.0.resolve(&planning.planner, &latest)?;
        if version == latest.version {
            fail!(Request, "{root} is at version {version} already; choose an earlier one");
        }
        let earlier = Snapshot::required(root, Some(version))?;
        features::check_writable(&earlier.definition).map_err(|error| error.within(format!("version {version}")))?;
        let parameter = match time.and_then(chrono::DateTime::from_timestamp_millis) {
            Some(time) => ("timestamp", time.format("%Y-%m-%d %H:%M:%S%.3f").to_string()),
            None => ("version", version.to_string()),
        };
        let mut plan =
            Plan { operation: Operation::new(JobKind::Lifecycle, self.name(), [parameter]), ..Plan::default() };

        let mut revision = Revision::of(&earlier.definition);
        revision.metadata.id = latest.definition.metadata.id.clone();
        keep_counters(&mut revision.metadata, &latest.definition)?;
        let table = revision.record(planning, &mut plan)?;
        swap_files(planning, &mut plan, &table, &earlier.files);
        files::check_present(&planning.session.resources, root, version, &plan.added)?;
        vacuum::check_not_in_progress(&latest, version, &plan.added)?;
        count_added(planning, &mut plan, &table)?;

        let metrics = [
            ("tableSizeAfterRestore", files::bytes(&earlier.files)),
            ("numOfFilesAfterRestore", earlier.files.len() as u64),
            ("numRemovedFiles", plan.dropped.len() as u64),
            ("numRestoredFiles", plan.added.len() as u64),
            ("removedFilesSize", files::bytes(&plan.dropped)),
            ("restoredFilesSize", files::bytes(&plan.added)),
        ];
        super::report(&mut plan, metrics);
        Ok(plan)
    }
}
