//! Runs the filtered side of a join first. If it turns out small, the plan gets its rows, so that it
//! is read once and the join sees the very keys by which the other side's files were skipped.

use super::estimate::row_bytes;
use crate::scan::{Provider, Range, Translator};
use crate::sql::Engine;
use arrow::array::{ArrayRef, RecordBatch};
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, JoinType, NullEquality, Result as PlanResult};
use datafusion::datasource::{MemTable, provider_as_source, source_as_provider};
use datafusion::logical_expr::{Expr, Join, LogicalPlan, LogicalPlanBuilder, Sort, TableScan};
use dredge_common::Result;
use dredge_common::units::show_size;
use dredge_proto::Filter;
use dredge_worker::node::join::{LEFT, RIGHT, may_copy};
use dredge_worker::rows;
use std::sync::Arc;

/// The size of the files and ranges below a plan.
pub fn input_bytes(plan: &LogicalPlan) -> u64 {
    let LogicalPlan::TableScan(scan) = plan else {
        return plan.inputs().into_iter().map(input_bytes).fold(0, u64::saturating_add);
    };
    let Ok(table) = source_as_provider(&scan.source) else { return 0 };
    match (table.downcast_ref::<Provider>(), table.downcast_ref::<Range>()) {
        (Some(provider), _) => provider.files.iter().map(|add| add.size).sum(),
        (_, Some(range)) => range.rows.saturating_mul(8),
        _ => 0,
    }
}

/// Whether it has been cut down to rows that no estimate knows of.
fn is_selective(plan: &LogicalPlan) -> bool {
    matches!(plan, LogicalPlan::Filter(_) | LogicalPlan::Limit(_) | LogicalPlan::Values(_))
        || matches!(plan, LogicalPlan::Sort(sort) if sort.fetch.is_some())
        || plan.inputs().into_iter().any(is_selective)
}

/// Lets the scans below `plan` skip the rows whose `key` is none of `values`. A row that an outer join
/// then gives with nulls instead has a null key, so it matches nothing either.
fn narrowed(plan: LogicalPlan, key: &Expr, values: &[ArrayRef]) -> PlanResult<Transformed<LogicalPlan>> {
    let columns = Vec::from_iter(key.column_refs());
    let [column] = columns[..] else { return Ok(Transformed::no(plan)) };
    let Some(index) = plan.schema().maybe_index_of_column(column) else { return Ok(Transformed::no(plan)) };
    let key_from = |value: Expr| {
        let replace =
            |part| Ok(if let Expr::Column(_) = part { Transformed::yes(value.clone()) } else { Transformed::no(part) });
        key.clone().transform_up(replace).map(|key| key.data)
    };
    match plan {
        LogicalPlan::Projection(ref projection) => {
            let key = key_from(projection.expr[index].clone().unalias())?;
            plan.map_children(|input| narrowed(input, &key, values))
        }
        LogicalPlan::SubqueryAlias(_) | LogicalPlan::Union(_) => plan.map_children(|input| {
            let key = key_from(Expr::Column(Column::from(input.schema().qualified_field(index))))?;
            narrowed(input, &key, values)
        }),
        // The groups that count keep all their rows.
        LogicalPlan::Aggregate(ref aggregate) => match aggregate.group_expr.get(index) {
            Some(group) if !matches!(aggregate.group_expr[..], [Expr::GroupingSet(_)]) => {
                let key = key_from(group.clone().unalias())?;
                plan.map_children(|input| narrowed(input, &key, values))
            }
            _ => Ok(Transformed::no(plan)),
        },
        LogicalPlan::Filter(_) | LogicalPlan::Sort(Sort { fetch: None, .. }) => {
            plan.map_children(|input| narrowed(input, key, values))
        }
        LogicalPlan::Join(ref join) => {
            let gives = match join.join_type {
                JoinType::LeftSemi | JoinType::LeftAnti | JoinType::LeftMark => [true, false],
                JoinType::RightSemi | JoinType::RightAnti | JoinType::RightMark => [false, true],
                JoinType::Inner | JoinType::Left | JoinType::Right | JoinType::Full => [true, true],
            };
            let mut gives = gives.into_iter();
            plan.map_children(|input| match gives.next() {
                Some(true) => narrowed(input, key, values),
                _ => Ok(Transformed::no(input)),
            })
        }
        LogicalPlan::TableScan(mut scan) if scan.fetch.is_none() => {
            let table = source_as_provider(&scan.source)?;
            let narrow = |provider: &Provider| {
                let keys = Translator { shape: &provider.shape, alias: None }.among(key, values, false);
                (keys != Filter::EVERYTHING).then(|| provider.clone().with_keys(keys))
            };
            let provider = table.downcast_ref().and_then(narrow);
            let is_narrowed = provider.is_some();
            scan.source = provider.map_or(scan.source, |provider| provider_as_source(Arc::new(provider)));
            Ok(Transformed::new_transformed(LogicalPlan::TableScan(scan), is_narrowed))
        }
        _ => Ok(Transformed::no(plan)),
    }
}

/// The rows of a side, unless they are too many to hold.
fn small_rows(engine: &Engine, side: &LogicalPlan) -> Result<Option<Vec<RecordBatch>>> {
    let (limit, schema) = (engine.joins.held_bytes(), side.schema().inner());
    let most_rows = limit / row_bytes(schema);
    // With a limit, the workers of a cluster give up early too.
    let limited = LogicalPlanBuilder::from(side.clone()).limit(0, Some(most_rows + 1))?.build()?;
    let (mut batches, mut count, mut bytes) = (Vec::new(), 0, 0);
    for batch in engine.batches(super::physical(engine, limited)?)? {
        let batch = rows::detached(&batch?)?;
        (count, bytes) = (count + batch.num_rows(), bytes + rows::weight(&batch));
        match RecordBatch::try_new(schema.clone(), batch.columns().to_vec()) {
            Ok(batch) if count <= most_rows && bytes <= limit => batches.push(batch),
            _ => return Ok(None),
        }
    }
    engine.joins.notes.add(format!("ran a filtered side first: {count} rows, {}", show_size(bytes as u64)));
    Ok(Some(vec![arrow::compute::concat_batches(schema, &batches)?]))
}

pub fn apply(engine: &Engine, mut join: Join) -> Result<Join> {
    let sides = [join.left.clone(), join.right.clone()];
    let sizes = sides.each_ref().map(|side| input_bytes(side));
    let (small, large) = if sizes[LEFT] < sizes[RIGHT] { (LEFT, RIGHT) } else { (RIGHT, LEFT) };
    if sizes[small] >= sizes[large] / 2 || !is_selective(&sides[small]) {
        return Ok(join);
    }
    // Only rows that count for nothing without a match can be skipped.
    let can_skip = join.null_equality == NullEquality::NullEqualsNothing
        && (may_copy(join.join_type, large) || matches!(join.join_type, JoinType::LeftSemi | JoinType::RightSemi));
    let mut keys = Vec::new();
    for key in join.on.iter().map(|(left, right)| [left, right]).filter(|key| can_skip && !key[small].is_volatile()) {
        if narrowed(LogicalPlan::clone(&sides[large]), key[large], &[])?.transformed {
            keys.push(key);
        }
    }
    // On a cluster, a side that turns out small also spares the other its shuffle.
    if keys.is_empty() && !(engine.seat.is_some() && may_copy(join.join_type, small)) {
        return Ok(join);
    }
    let Some(batches) = small_rows(engine, &sides[small])? else { return Ok(join) };
    let (schema, mut facts) = (sides[small].schema(), LogicalPlan::clone(&sides[large]));
    for key in keys {
        let value = engine.state.create_physical_expr(key[small].clone(), schema)?;
        let values = batches.iter().map(|batch| value.evaluate(batch)?.into_array(batch.num_rows()));
        facts = narrowed(facts, key[large], &values.collect::<PlanResult<Vec<_>>>()?)?.data;
    }
    let table = MemTable::try_new(schema.inner().clone(), vec![batches])?;
    let rows = LogicalPlan::TableScan(TableScan {
        table_name: "__dredge_rows".into(),
        source: provider_as_source(Arc::new(table)),
        projection: None,
        projected_schema: schema.clone(),
        filters: Vec::new(),
        fetch: None,
        statistics_requests: Default::default(),
    });
    (join.left, join.right) = if small == LEFT { (rows.into(), facts.into()) } else { (facts.into(), rows.into()) };
    Ok(join)
}
