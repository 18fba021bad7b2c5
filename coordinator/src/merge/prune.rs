//! Which of the target's files a merge can touch: those that may hold one of the source's actual
//! keys, and those that a NOT MATCHED BY SOURCE clause may apply to.

use super::clauses::Clauses;
use super::source::Source;
use crate::scan::{Provider, Selection, Translator};
use crate::sql::{Merge, Planner, When};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::utils::{conjunction, disjunction, split_conjunction};
use datafusion::logical_expr::{Expr, ExprSchemable, Operator, lit};
use dredge_common::Result;
use dredge_proto::Filter;
use dredge_worker::node::KeyRanges;
use rayon::prelude::*;
use std::collections::HashSet;

/// A term of the ON condition that equates something of the target with something of the source.
pub struct Key {
    /// For messages.
    pub name: String,
    pub target: Expr,
    pub source: Expr,
    is_null_safe: bool,
}

fn reads_only(expr: &Expr, alias: &str) -> bool {
    expr.column_refs().iter().all(|column| column.relation.as_ref().is_some_and(|table| table.table() == alias))
}

fn key(term: &Expr, translator: &Translator, target: &str, source: &str) -> Option<Key> {
    let Expr::BinaryExpr(binary) = term else { return None };
    let is_null_safe = binary.op == Operator::IsNotDistinctFrom;
    let sides = [(&binary.left, &binary.right), (&binary.right, &binary.left)];
    let is_key = |ours: &Expr, theirs: &Expr| {
        reads_only(ours, target) && reads_only(theirs, source) && ours.any_column_refs() && theirs.any_column_refs()
    };
    let (ours, theirs) = sides.into_iter().find(|(ours, theirs)| {
        is_key(ours, theirs) && !term.is_volatile() && (is_null_safe || binary.op == Operator::Eq)
    })?;
    let name = translator
        .column(ours)
        .map_or_else(|| ours.human_display().to_string(), |(path, _)| translator.shape.logical_name(&path));
    Some(Key { name, target: *ours.clone(), source: *theirs.clone(), is_null_safe })
}

pub fn keys(
    planner: &Planner,
    merge: &Merge,
    clauses: &Clauses,
    target: &Provider,
    source: Option<&Source>,
) -> Result<Vec<Key>> {
    let Some((source, on)) = source.zip(clauses.on.clone()) else { return Ok(Vec::new()) };
    let (on, translator) =
        (planner.simplified(on, &clauses.schema)?, Translator { shape: &target.shape, alias: Some(&merge.alias) });
    Ok(split_conjunction(&on)
        .into_iter()
        .filter_map(|term| key(term, &translator, &merge.alias, &source.alias))
        .collect())
}

/// The rows whose key lies in the ranges of a stored source.
fn within(translator: &Translator, key: &Key, source: &Source, values: &KeyRanges) -> Result<Filter> {
    // Any value of the key's type shows whether statistics can be compared with it.
    let sample = ScalarValue::new_default(&key.source.get_type(source.schema())?).and_then(|value| value.to_array());
    let is_comparable =
        sample.is_ok_and(|sample| translator.among(&key.target, &[sample], false) != Filter::EVERYTHING);
    let Some((path, _)) = translator.column(&key.target).filter(|_| is_comparable && !values.is_unknown) else {
        return Ok(Filter::EVERYTHING);
    };
    let nulls = (key.is_null_safe && values.has_nulls).then(|| Filter::Null(path.clone()));
    Ok(Filter::Any([Filter::Within(path, values.ranges.clone())].into_iter().chain(nulls).collect()))
}

pub fn select(
    planner: &Planner,
    merge: &Merge,
    clauses: &Clauses,
    target: &Provider,
    source: Option<&Source>,
    keys: &[Key],
) -> Result<Selection> {
    let (state, shape) = (&planner.engine.state, &target.shape);
    let selection = |predicate: &Expr| Selection::new(state, shape, &target.files, predicate);
    let unmatched = clauses.of(When::NotMatchedBySource).map(|(_, clause)| clause.condition.clone());
    let unmatched = selection(&planner.simplified(disjunction(unmatched).unwrap_or(lit(false)), &clauses.schema)?)?;
    let Some((source, on)) = source.zip(clauses.on.clone()) else { return Ok(unmatched) };

    let on = planner.simplified(on, &clauses.schema)?;
    let own = split_conjunction(&on).into_iter().filter(|term| reads_only(term, &merge.alias));
    let translator = Translator { shape, alias: Some(&merge.alias) };
    let among = |(index, key): (usize, &Key)| {
        if let Some(stored) = &source.stored {
            return within(&translator, key, source, &stored.spooled.keys[index]);
        }
        let value = state.create_physical_expr(key.source.clone(), source.schema())?;
        let arrays = source.batches.iter().map(|batch| value.evaluate(batch)?.into_array(batch.num_rows()));
        Ok(translator.among(&key.target, &arrays.collect::<Result<Vec<_>, _>>()?, key.is_null_safe))
    };
    let by_keys = if source.rows() == 0 {
        Filter::NOTHING
    } else {
        Filter::All(keys.par_iter().enumerate().map(among).collect::<Result<_>>()?)
    };
    let mut matched = selection(&conjunction(own.cloned()).unwrap_or(lit(true)))?.passing(&by_keys, shape);
    matched.filter = Filter::All(vec![matched.filter, by_keys]);
    if merge.has(When::NotMatchedBySource) {
        let paths: HashSet<&str> = matched.files.iter().chain(&unmatched.files).map(|add| add.path.as_str()).collect();
        let files = target.files.iter().filter(|add| paths.contains(add.path.as_str())).cloned().collect();
        matched = Selection { files, filter: Filter::Any(vec![matched.filter, unmatched.filter]), ..matched };
    }
    Ok(matched)
}
