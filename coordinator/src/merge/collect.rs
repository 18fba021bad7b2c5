//! Runs the query for the changes, and turns what it sets aside into tasks. The changes of a large
//! merge on a cluster go from the workers to the table's storage, and only their addresses come here.

use super::clauses::Clauses;
use super::prune::Key;
use crate::job::Stash;
use crate::join::{ends_in_equi_join, largest_bytes};
use crate::sql::{Engine, When};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_expr::Partitioning;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::repartition::RepartitionExec;
use dredge_common::{Error, Kind, Result};
use dredge_proto::{Add, Effect, Plan, Task, TouchedFile};
use dredge_worker::node::{self, Ambiguity, ChangeRules, Collected, Collector};
use std::sync::Arc;

/// With deletion vectors a file is little work, and sharing a task lets files share their outputs.
const MASKED_FILES_PER_TASK: usize = 64;
/// An insert task takes rows that weigh at most this many target file sizes in memory.
const INSERT_TASK_SIZE: u64 = 8;
/// Inserts are shared among a cluster's slots only in parts of at least this size.
const SMALLEST_INSERT_TASK: u64 = 64 << 20;

/// Adds the tasks and counts of the query `changes` to `plan`. The query numbers the target's `files`.
pub fn run(
    engine: &Engine,
    stash: &mut Stash,
    changes: &LogicalPlan,
    (clauses, keys): (&Clauses, &[Key]),
    files: &[Arc<Add>],
    plan: &mut Plan,
) -> Result<()> {
    let rules = ChangeRules {
        keys: keys.len(),
        effects: clauses.effects(),
        refuses_second_match: clauses.refuses_second_match(),
    };
    let mut rows = engine.physical(changes)?;
    let partitions = rows.output_partitioning().partition_count();
    let is_large = engine.seat.is_some() && largest_bytes(&rows) > engine.joins.broadcast_bytes;
    let mut collected = Collected::default();
    if let Some(shelf) = is_large.then(|| stash.shelf()).flatten() {
        // One equi-join gives all the matches of a target row in one partition. Other plans may not.
        if clauses.on.is_some() && partitions > 1 && (has_subquery(changes)? || !ends_in_equi_join(&rows)) {
            let position = Arc::new(Column::new(rows.schema().field(1).name(), 1));
            rows = Arc::new(RepartitionExec::try_new(rows, Partitioning::Hash(vec![position], partitions))?);
        }
        let mut tasks = 0;
        for batch in engine.batches(node::collect(&engine.resources, shelf, rules, rows)?)? {
            for report in node::json_items(&batch?)? {
                collected.absorb(report);
                tasks += 1;
            }
        }
        engine.joins.notes.add(format!("the changes were stored by {tasks} tasks"));
    } else {
        let mut collector = Collector::new(&engine.resources, rules);
        for batch in engine.batches(rows)? {
            if !collector.take(&batch?, stash)? {
                break;
            }
        }
        collected = collector.finish(stash)?;
    }
    if let Some(ambiguity) = collected.ambiguity {
        return Err(refusal(ambiguity, keys, files));
    }
    count(clauses, &collected.counts, plan);
    add_tasks(engine, collected, clauses.effects(), files, plan);
    Ok(())
}

fn has_subquery(plan: &LogicalPlan) -> Result<bool> {
    Ok(plan.apply(|node| node.apply_subqueries(|_| Ok(TreeNodeRecursion::Stop)))? == TreeNodeRecursion::Stop)
}

fn refusal(Ambiguity { file, position, keys: values }: Ambiguity, keys: &[Key], files: &[Arc<Add>]) -> Error {
    let keys: Vec<String> = keys.iter().zip(values).map(|(key, value)| format!("{} = {value}", key.name)).collect();
    let which =
        if keys.is_empty() { format!("row {position} of {}", files[file as usize].path) } else { keys.join(", ") };
    Error::new(
        Kind::Data,
        format!("multiple source rows match one target row ({which}); keep one source row for each key"),
    )
}

fn count(clauses: &Clauses, by_clause: &[u64], plan: &mut Plan) {
    let counts = &mut plan.counts;
    for ((clause, effect), &count) in clauses.clauses.iter().zip(clauses.effects()).zip(by_clause) {
        let (total, unmatched) = match effect {
            _ if clause.when == When::NotMatched => (&mut counts.inserted, &mut 0),
            Effect::Delete => (&mut counts.deleted, &mut counts.deleted_unmatched),
            Effect::Update(_) => (&mut counts.updated, &mut counts.updated_unmatched),
        };
        *total += count;
        *unmatched += if clause.when == When::NotMatchedBySource { count } else { 0 };
    }
}

fn add_tasks(engine: &Engine, collected: Collected, effects: Vec<Effect>, files: &[Arc<Add>], plan: &mut Plan) {
    let slots = engine.seat.as_ref().map(|seat| seat.slots());
    let touched = |(file, changes)| TouchedFile { file: files[file as usize].clone(), changes };
    let touched: Vec<TouchedFile> = collected.changes.into_iter().map(touched).collect();
    let per_task = if plan.output.deletion_vectors {
        touched.len().div_ceil(slots.unwrap_or(engine.resources.threads)).clamp(1, MASKED_FILES_PER_TASK)
    } else {
        1
    };
    plan.tasks.extend(
        touched.chunks(per_task).map(|files| Task::Rewrite { files: files.to_vec(), effects: effects.clone() }),
    );

    let total: u64 = collected.inserts.iter().map(|part| part.bytes.end - part.bytes.start).sum();
    let share = slots.map_or(u64::MAX, |slots| (total / slots as u64).max(SMALLEST_INSERT_TASK));
    let (limit, mut bytes) = (plan.output.target_size.saturating_mul(INSERT_TASK_SIZE).min(share), 0);
    let groups = collected.inserts.split_inclusive(|part| {
        bytes = if bytes >= limit { 0 } else { bytes } + (part.bytes.end - part.bytes.start);
        bytes >= limit
    });
    let change_feed = plan.output.change_feed && !touched.is_empty();
    plan.tasks.extend(groups.map(|rows| Task::Insert { rows: rows.to_vec(), change_feed }));
}
