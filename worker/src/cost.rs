//! What a task would cost, judged from footers alone. A column that a job sets counts as encoded,
//! though the task may find it unchanged and copy it.

use crate::read::{DataFile, Prefetch, Table};
use crate::rewrite::{Windows, hides_rows};
use crate::{Resources, compact};
use dredge_common::Result;
use dredge_proto::{Output, Task};
use std::sync::Arc;

#[derive(Debug, Default)]
pub struct Cost {
    /// New files.
    pub files: u64,
    pub read: u64,
    pub copied: u64,
    pub encoded: u64,
}

impl Cost {
    fn carry(&mut self, bytes: u64, is_copied: bool) {
        self.read += bytes;
        *(if is_copied { &mut self.copied } else { &mut self.encoded }) += bytes;
    }

    fn replace(&mut self, file: &DataFile, windows: Windows) -> Result<()> {
        for window in windows {
            let (groups, changes) = window?;
            for group in groups {
                let within = changes.within(&file.positions(group));
                let is_whole = file.deleted_in(group).is_empty() && !within.clone().any(|at| changes.is_gone(at));
                for &column in &file.table.shape.stored {
                    let is_kept = is_whole && changes.setting(column, within.clone()).is_empty();
                    self.carry(file.stored_bytes(group, &[column]), is_kept);
                }
            }
        }
        Ok(())
    }
}

pub fn of(resources: &Arc<Resources>, output: &Output, task: &Task) -> Result<Cost> {
    let table = Table::new(resources, &output.layout)?;
    let stored = &table.shape.stored;
    let mut cost = Cost { files: 1, ..Cost::default() };
    match task {
        Task::Compact { files, .. } => {
            for add in files {
                if !compact::is_good_size(add.stored_rows().unwrap_or(u64::MAX), add.size) {
                    cost.carry(add.size, false);
                    continue;
                }
                let file = DataFile::open(&table, add, Prefetch::Footer)?;
                (0..file.group_count())
                    .for_each(|group| cost.carry(file.stored_bytes(group, stored), compact::is_kept(&file, group)));
            }
        }
        Task::Cluster { files, outputs, .. } => {
            cost.files = *outputs as u64;
            files.iter().for_each(|add| cost.carry(add.size, false));
        }
        Task::Rewrite { files, effects } => {
            cost.files = files.len() as u64;
            for touched in files {
                let file = DataFile::open(&table, &touched.file, Prefetch::Footer)?;
                let windows = Windows::new(&file, touched, effects)?;
                if !hides_rows(output, &file, &windows) {
                    cost.replace(&file, windows)?;
                }
            }
        }
        Task::Insert { rows, .. } => cost.encoded = rows.iter().map(|part| part.bytes.end - part.bytes.start).sum(),
        Task::Copy { files } => {
            cost.files = files.len() as u64;
            files.iter().for_each(|add| cost.carry(add.size, true));
        }
        Task::Query { .. } => {}
    }
    Ok(cost)
}
