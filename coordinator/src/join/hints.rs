//! Spark's join hints. A hinted relation is wrapped in an alias that names its hint, which stays on
//! it through views and DataFusion's optimiser. The nearest join above then takes the hint.

use super::prune::input_bytes;
use crate::sql::{Planner, Source};
use datafusion::common::{DFSchemaRef, JoinType, NullEquality, Result as PlanResult};
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, Extension, Join, LogicalPlan, Operator, UserDefinedLogicalNodeCore, binary_expr};
use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{Ident, Select, SetExpr, TableAlias, TableFactor, TableWithJoins};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;
use dredge_common::{Error, Result};
use dredge_worker::node::join::{LEFT, Notes, RIGHT, may_copy};
use std::sync::Arc;

const ALIAS: &str = "__dredge_hint_";

/// The strongest comes first, as in Spark.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Hint {
    Broadcast,
    SortMerge,
    ShuffleHash,
    NestedLoop,
}

fn named(name: &str) -> Option<Hint> {
    match name {
        "broadcast" | "broadcastjoin" | "mapjoin" => Some(Hint::Broadcast),
        "merge" | "shuffle_merge" | "mergejoin" => Some(Hint::SortMerge),
        "shuffle_hash" => Some(Hint::ShuffleHash),
        "shuffle_replicate_nl" => Some(Hint::NestedLoop),
        _ => None,
    }
}

/// The join hints in the comments that `text` starts with, each with the last part of a relation's name.
fn read(mut text: &str) -> Vec<(String, String)> {
    let mut hints = Vec::new();
    while let Some((comment, rest)) = text.trim_start().strip_prefix("/*+").and_then(|text| text.split_once("*/")) {
        for (head, relations) in comment.to_lowercase().split(')').filter_map(|call| call.split_once('(')) {
            let name = head.trim_end().rsplit(|c: char| c == ',' || c.is_whitespace()).next().unwrap_or_default();
            let relations = relations.split(',').filter_map(|relation| relation.rsplit('.').next());
            let relations = relations.filter(|_| named(name).is_some()).map(|name| name.trim().trim_matches('`'));
            hints.extend(relations.map(|relation| (name.to_string(), relation.to_string())));
        }
        text = rest;
    }
    hints.sort_by_key(|(name, _)| named(name));
    hints
}

fn alias(name: &str) -> TableAlias {
    TableAlias { explicit: true, name: Ident::with_quote('`', name), columns: Vec::new(), at: None }
}

/// Makes `name` into `(SELECT * FROM name AS __dredge_hint_…) AS name`. Returns whether it is there.
fn mark(from: &mut TableWithJoins, name: &str, hint: &str) -> Result<bool> {
    for relation in std::iter::once(&mut from.relation).chain(from.joins.iter_mut().map(|join| &mut join.relation)) {
        let own = match relation {
            TableFactor::NestedJoin { table_with_joins, alias: None } => match mark(table_with_joins, name, hint)? {
                true => return Ok(true),
                false => continue,
            },
            TableFactor::Table { name: table, alias: own @ None, .. }
                if table.0.last().and_then(|part| part.as_ident()).is_some_and(|table| table.value == name) =>
            {
                own.insert(alias(name))
            }
            TableFactor::Table { alias: Some(own), .. }
            | TableFactor::Derived { alias: Some(own), lateral: false, .. }
                if own.name.value == name =>
            {
                own
            }
            _ => continue,
        };
        own.name = alias(&format!("{ALIAS}{hint}")).name;
        let parser = Parser::new(&GenericDialect).try_with_sql("SELECT * FROM t");
        let mut subquery = parser.and_then(|mut parser| parser.parse_query()).map_err(Error::internal)?;
        if let SetExpr::Select(select) = &mut *subquery.body {
            (select.select_token, select.from[0].relation) = (AttachedToken::empty(), relation.clone());
        }
        *relation = TableFactor::Derived { lateral: false, subquery, alias: Some(alias(name)), sample: None };
        return Ok(true);
    }
    Ok(false)
}

/// Marks the relations of a SELECT that its hints name. As in Spark, a hint never fails a query.
pub fn mark_hints(planner: &Planner, source: &Source, select: &mut Select) -> Result<()> {
    for (hint, name) in read(source.text_after(select.select_token.0.span)) {
        let found = select.from.iter_mut().map(|from| mark(from, &name, &hint)).collect::<Result<Vec<_>>>()?;
        if !found.contains(&true) {
            planner.engine.joins.notes.add(format!("ignored the hint {hint}({name}): no such relation is in its FROM"));
        }
    }
    Ok(())
}

/// The strongest hint on the way down to the next join.
fn of_side(plan: &LogicalPlan) -> Option<Hint> {
    let own = match plan {
        LogicalPlan::SubqueryAlias(node) => node.alias.table().strip_prefix(ALIAS).and_then(named),
        _ => None,
    };
    let below = if let [input] = plan.inputs()[..] { of_side(input) } else { None };
    own.into_iter().chain(below).min()
}

/// The hint that a join follows, and the side that has it.
pub fn choose(join: &Join, notes: &Notes) -> Option<(Hint, usize)> {
    let sides = [&join.left, &join.right];
    let is_possible = |(hint, side): &(Hint, usize)| {
        let is_possible = match hint {
            Hint::Broadcast => may_copy(join.join_type, *side),
            Hint::NestedLoop => join.join_type == JoinType::Inner,
            Hint::SortMerge | Hint::ShuffleHash => true,
        };
        if !is_possible {
            notes.add(format!("ignored a hint: a {} join cannot copy that side to every task", join.join_type));
        }
        is_possible
    };
    let hints = [LEFT, RIGHT].into_iter().filter_map(|side| Some((of_side(sides[side])?, side)));
    hints.filter(is_possible).min_by_key(|(hint, side)| (*hint, input_bytes(sides[*side])))
}

/// A join, with the hint that `strategy` is to follow.
#[derive(Debug, PartialEq, Eq, PartialOrd, Hash)]
pub struct Hinted {
    join: LogicalPlan,
    pub hint: Hint,
    pub side: usize,
}

pub fn attach(plan: LogicalPlan, (hint, side): (Hint, usize)) -> LogicalPlan {
    match plan {
        // A join without keys is planned as a nested loop.
        LogicalPlan::Join(mut join) if hint == Hint::NestedLoop => {
            let equals = match join.null_equality {
                NullEquality::NullEqualsNull => Operator::IsNotDistinctFrom,
                NullEquality::NullEqualsNothing => Operator::Eq,
            };
            let keys = join.on.drain(..).map(|(left, right)| binary_expr(left, equals, right));
            join.filter = conjunction(keys.chain(join.filter.take()));
            LogicalPlan::Join(join)
        }
        join => LogicalPlan::Extension(Extension { node: Arc::new(Hinted { join, hint, side }) }),
    }
}

impl UserDefinedLogicalNodeCore for Hinted {
    fn name(&self) -> &str {
        "Hinted"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.join]
    }

    fn schema(&self) -> &DFSchemaRef {
        self.join.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "Hinted: {:?}", self.hint)
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> PlanResult<Self> {
        Ok(Self { join: inputs.swap_remove(0), ..*self })
    }
}
