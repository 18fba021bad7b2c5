//! The chores that rewrite data files: the usual statements, kept to the partitions and bytes that are worth it.

use super::{Chore, Health, Need};
use crate::Session;
use crate::job::{self, Job, JobResult, Planning, identity};
use crate::scan::coverage;
use crate::sql::{self, Source, Statement, quote};
use dredge_common::storage::Location;
use dredge_common::{Error, Result};
use dredge_proto::{Plan, Task};
use std::cell::Cell;

struct Limited<'a> {
    job: &'a dyn Job,
    need: &'a Need,
    budget: u64,
    /// Of the last plan: the bytes that it rewrites, and whether the budget left out any.
    planned: Cell<(u64, bool)>,
}

impl Job for Limited<'_> {
    fn name(&self) -> &'static str {
        self.job.name()
    }

    fn plan(&self, planning: &mut Planning) -> Result<Plan> {
        let mut plan = self.job.plan(planning)?;
        plan.tasks
            .retain(|task| task.replaces().iter().any(|add| self.need.partitions.contains(&add.partition_values)));
        let (wanted, mut spent) = (plan.tasks.len(), 0);
        plan.tasks.retain(|task| {
            let bytes = task.replaces().iter().map(|add| add.size).sum::<u64>();
            let fits = bytes <= self.budget - spent;
            spent += if fits { bytes } else { 0 };
            fits
        });
        self.planned.set((spent, plan.tasks.len() < wanted));
        let read: Vec<_> = plan.tasks.iter().flat_map(Task::replaces).cloned().collect();
        plan.counts.target = coverage(&read, &planning.table()?.files);
        Ok(plan)
    }
}

/// Takes what it rewrites out of `budget`, and also returns whether that was too small for all of it.
pub fn run(
    session: &Session,
    root: &Location,
    health: &Health,
    need: &Need,
    budget: &mut u64,
) -> Result<(JobResult, bool)> {
    let table = format!("delta.{}", quote(&root.to_string()));
    let key = |names: &Vec<String>| names.iter().map(|name| quote(name)).collect::<Vec<_>>().join(".");
    let text = match need.chore {
        Chore::Purge => format!("REORG TABLE {table} APPLY (PURGE)"),
        Chore::Recluster if !health.has_cluster_by => {
            format!("OPTIMIZE {table} ZORDER BY ({})", health.keys.iter().map(key).collect::<Vec<_>>().join(", "))
        }
        _ => format!("OPTIMIZE {table}"),
    };
    let source = Source::single(&text)?;
    let Statement::Optimize(job) = sql::parse(&source)? else {
        return Err(Error::internal(format!("{text} rewrites nothing")));
    };
    let limited = Limited { job: &*job, need, budget: *budget, planned: Cell::default() };
    // Numbered by kind, so that a rerun with the same job id finds each chore whatever their order.
    let result = job::run(session, &source, &limited, root, need.chore as usize + 1, identity::digest(&text));
    let (spent, is_cut) = limited.planned.get();
    *budget -= spent;
    Ok((result?, is_cut))
}
