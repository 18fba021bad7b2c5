//! Which files a predicate can be true in, and which it is true in for every row.
//!
//! Terms that read only partition columns are evaluated exactly, whatever functions they use. The
//! other terms are judged by statistics.

use super::Translator;
use crate::log::Snapshot;
use arrow::array::{AsArray, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Field, Schema};
use datafusion::catalog::Session;
use datafusion::common::DFSchema;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::utils::{conjunction, split_conjunction};
use dredge_common::schema::{Matching, Naming, Shape, conform, find};
use dredge_common::{Result, fail, partition, stats};
use dredge_proto::{Add, Coverage, Filter, ReadSet};
use rayon::prelude::*;
use std::sync::Arc;

pub struct Selection {
    /// In the order in which they were given.
    pub files: Vec<Arc<Add>>,
    /// A necessary condition for the predicate.
    pub filter: Filter,
    /// A necessary condition for a row of one of `files` to fail the predicate.
    pub failing: Filter,
    pub is_by_partition: bool,
}

pub fn coverage(read: &[Arc<Add>], all: &[Arc<Add>]) -> Coverage {
    let size = |files: &[Arc<Add>]| files.iter().map(|add| add.size).sum::<u64>();
    Coverage {
        files: read.len() as u64,
        bytes: size(read),
        files_skipped: (all.len() - read.len()) as u64,
        bytes_skipped: size(all) - size(read),
    }
}

pub fn whole_table(snapshot: &Snapshot) -> ReadSet {
    ReadSet {
        filter: Some(Filter::EVERYTHING),
        files: snapshot.files.iter().map(|add| add.path.clone()).collect(),
        ..ReadSet::default()
    }
}

fn reads_only_partitions(term: &Expr, shape: &Shape) -> bool {
    let is_partition =
        |name: &str| find(&shape.schema.0, name).is_some_and(|position| shape.partitioning.contains(&position));
    term.column_refs().iter().all(|column| is_partition(&column.name))
        && !term.is_volatile()
        && !crate::sql::has_subquery(term)
}

fn in_partitions(state: &dyn Session, shape: &Shape, files: &[Arc<Add>], predicate: Expr) -> Result<Vec<Arc<Add>>> {
    let naming = Naming::Logical(state.config_options().execution.time_zone.as_deref().unwrap_or("UTC"));
    let column = |&position: &usize| {
        let column = &shape.columns[position];
        let field = Field::new(column.field.name.to_lowercase(), column.field.kind.to_arrow(naming), true);
        let values = conform(
            &partition::array(files.iter().map(|add| &add.partition_values), column)?,
            field.data_type(),
            Matching::Position,
        )?;
        Ok((field, values))
    };
    let (fields, arrays): (Vec<_>, Vec<_>) = shape.partitioning.iter().map(column).collect::<Result<_>>()?;
    let batch = RecordBatch::try_new_with_options(
        Arc::new(Schema::new(fields)),
        arrays,
        &RecordBatchOptions::new().with_row_count(Some(files.len())),
    )?;
    let verdicts = state
        .create_physical_expr(unnormalize_col(predicate), &DFSchema::try_from(batch.schema())?)?
        .evaluate(&batch)?
        .into_array(files.len())?;
    let Some(verdicts) = verdicts.as_boolean_opt() else { fail!(Request, "a condition must be true or false") };
    Ok(files.iter().zip(verdicts).filter(|(_, verdict)| *verdict == Some(true)).map(|(add, _)| add.clone()).collect())
}

impl Selection {
    /// `predicate` is simplified, and reads only this table's columns.
    pub fn new(state: &dyn Session, shape: &Shape, files: &[Arc<Add>], predicate: &Expr) -> Result<Self> {
        let (exact, others): (Vec<Expr>, Vec<Expr>) =
            split_conjunction(predicate).into_iter().cloned().partition(|term| reads_only_partitions(term, shape));
        let files = match conjunction(exact) {
            Some(exact) => in_partitions(state, shape, files, exact)?,
            None => files.to_vec(),
        };
        let translator = Translator { shape, alias: None };
        let is_by_partition = others.is_empty();
        let others = translator.truths(&conjunction(others).unwrap_or(datafusion::logical_expr::lit(true)));
        let selection = Self {
            files,
            filter: translator.truths(predicate).is_true,
            failing: others.clone().untrue(),
            is_by_partition,
        };
        Ok(selection.passing(&others.is_true, shape))
    }

    /// Keeps the files that may pass another filter too.
    pub fn passing(mut self, filter: &Filter, shape: &Shape) -> Self {
        self.files =
            self.files.into_par_iter().with_min_len(256).filter(|add| stats::may_pass(filter, add, shape)).collect();
        self
    }
}
