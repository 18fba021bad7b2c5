//! A table's query, planned against its inputs, and what follows from the plan alone.

use super::input::Input;
use crate::Session;
use crate::job::identity::digest;
use crate::sql::{self, Planner, Source, Statement, has_subquery};
use arrow::datatypes::DataType;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, JoinType};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, TableScan, TableSource, Volatility};
use dredge_common::schema::Schema;
use dredge_common::{Error, Result, fail};
use dredge_proto::{Inputs, Slice};
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

/// Two times that differ in every field, in microseconds. A plan that differs between them reads the clock.
const CLOCKS: [i64; 2] = [1_000_000_000_000_001, 1_234_567_891_234_567];

pub struct Analysis<'a> {
    pub planner: Planner<'a>,
    pub plan: LogicalPlan,
    /// Of the result, as the SQL spells them.
    pub columns: Schema,
    /// The lower-case names of all the columns that the query mentions, of whichever table.
    pub mentioned: HashSet<String>,
    /// A digest of the plain files that it reads.
    pub files: String,
    pub reads_clock: bool,
    /// By input.
    sources: Vec<Arc<dyn TableSource>>,
}

/// Whether it can give another value each time that it is evaluated.
fn is_random(expr: &Expr) -> bool {
    let is_random_call = |part: &Expr| {
        let Expr::ScalarFunction(call) = part else { return Ok(false) };
        Ok(match call.func.signature().volatility {
            // That one is volatile only so that it is not moved.
            Volatility::Volatile => call.name() != "dredge_check",
            Volatility::Stable => call.args.is_empty(),
            Volatility::Immutable => false,
        })
    };
    expr.exists(is_random_call).unwrap_or(true)
}

/// Visits every node, those of subqueries included.
fn each_node(plan: &LogicalPlan, mut visit: impl FnMut(&LogicalPlan)) {
    let _ = plan.apply_with_subqueries(|node| {
        visit(node);
        Ok(TreeNodeRecursion::Continue)
    });
}

fn has_random(plan: &LogicalPlan) -> bool {
    let mut found = false;
    each_node(plan, |node| found |= node.expressions().iter().any(is_random));
    found
}

fn mentioned(plan: &LogicalPlan) -> HashSet<String> {
    let mut names = HashSet::new();
    each_node(plan, |node| {
        for expr in node.expressions() {
            let _ = expr.apply(|part| {
                if let Expr::Column(column) | Expr::OuterReferenceColumn(_, column) = part {
                    names.insert(column.name.clone());
                }
                Ok(TreeNodeRecursion::Continue)
            });
        }
    });
    names
}

impl<'a> Analysis<'a> {
    pub fn new(session: &'a Session, source: &'a Source, inputs: &[Input]) -> Result<Self> {
        let Statement::Query(query) = sql::parse(source)? else { return Err(Error::internal("this is no query")) };
        let planned = |clock| {
            let planner = Planner::new(session, source, Inputs { clock, ..Inputs::default() }, Slice::WHOLE)?;
            let substitute = |input: &Input| planner.substitute(&input.root, input.provider(&planner, input.files()));
            let sources: Vec<_> = inputs.iter().map(substitute).collect();
            planner.plan(&query).map(|plan| (planner, sources, plan))
        };
        let (planner, sources, plan) = planned(chrono::Utc::now().timestamp_micros())?;
        let (other, _, elsewhen) = planned(CLOCKS[0])?;
        let reads_clock = plan.display_indent().to_string() != elsewhen.display_indent().to_string();
        let names = planner.names(&query, &plan);
        // Types are final only once DataFusion has reconciled them.
        let state = &planner.engine.state;
        let plan = state.analyzer().execute_and_check(plan, state.config_options(), |_, _| {})?;
        let mut columns = Schema::from_arrow(plan.schema().fields())?;
        columns.0.iter_mut().zip(names).for_each(|(field, name)| field.name = name);
        let read = other.into_inputs().sources.into_values();
        let files: Vec<_> = read.filter(|source| matches!(source, dredge_proto::Source::Files(_))).collect();
        let files = digest(&serde_json::to_string(&files)?);
        Ok(Self { mentioned: mentioned(&plan), planner, plan, columns, files, reads_clock, sources })
    }

    pub fn is_deterministic(&self) -> bool {
        !self.reads_clock && !has_random(&self.plan)
    }

    /// Whether two runs over the same inputs can disagree on which rows there are, or on the columns
    /// with these lower-case names.
    pub fn is_random_in(&self, names: &HashSet<String>) -> bool {
        let LogicalPlan::Projection(top) = &self.plan else { return has_random(&self.plan) };
        let mut named = top.expr.iter().zip(top.schema.fields()).filter(|(_, field)| names.contains(field.name()));
        has_random(&top.input) || named.any(|(expr, _)| is_random(expr))
    }

    /// The input that a scan reads, if it is one of them.
    pub fn input_of(&self, scan: &TableScan) -> Option<usize> {
        self.sources.iter().position(|source| Arc::ptr_eq(source, &scan.source))
    }

    pub fn inputs_within(&self, plan: &LogicalPlan) -> BTreeSet<usize> {
        let mut found = BTreeSet::new();
        each_node(plan, |node| {
            if let LogicalPlan::TableScan(scan) = node {
                found.extend(self.input_of(scan));
            }
        });
        found
    }

    /// The inputs that the subqueries in one node's expressions read.
    pub fn inputs_of_subqueries(&self, plan: &LogicalPlan) -> BTreeSet<usize> {
        let mut found = BTreeSet::new();
        let _ = plan.apply_subqueries(|subquery| {
            found.extend(self.inputs_within(subquery));
            Ok(TreeNodeRecursion::Continue)
        });
        found
    }

    /// If rows appended to the `changed` inputs only append to the result: the inputs to cut down to
    /// their new rows, so that the query gives just what is appended.
    pub fn appended_by(&self, changed: &BTreeSet<usize>) -> Option<BTreeSet<usize>> {
        let (mut cut, mut whole) = (BTreeSet::new(), BTreeSet::new());
        let is_linear = self.follow(&self.plan, changed, &mut cut, &mut whole);
        (is_linear && whole.is_disjoint(&cut) && whole.is_disjoint(changed)).then_some(cut)
    }

    /// Whether each row of `plan` comes from one row of an input in `cut`, given those in `whole`.
    fn follow(
        &self,
        plan: &LogicalPlan,
        changed: &BTreeSet<usize>,
        cut: &mut BTreeSet<usize>,
        whole: &mut BTreeSet<usize>,
    ) -> bool {
        use JoinType::*;
        whole.extend(self.inputs_of_subqueries(plan));
        match plan {
            LogicalPlan::TableScan(scan) => self.input_of(scan).map(|input| cut.insert(input)).is_some(),
            LogicalPlan::Sort(sort) if sort.fetch.is_some() => false,
            LogicalPlan::Projection(_)
            | LogicalPlan::Filter(_)
            | LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::Unnest(_)
            | LogicalPlan::Sort(_)
            | LogicalPlan::Union(_) => plan.inputs().into_iter().all(|input| self.follow(input, changed, cut, whole)),
            LogicalPlan::Join(join) => {
                let (driver, other) = match join.join_type {
                    Inner if !self.inputs_within(&join.right).is_disjoint(changed) => (&join.right, &join.left),
                    Inner | Left | LeftSemi | LeftAnti => (&join.left, &join.right),
                    Right | RightSemi | RightAnti => (&join.right, &join.left),
                    _ => return false,
                };
                whole.extend(self.inputs_within(other));
                self.follow(driver, changed, cut, whole)
            }
            _ => false,
        }
    }
}

/// A condition on one row of a table with these columns, and whether it reads the clock.
pub fn condition(session: &Session, text: &str, columns: &Schema) -> Result<(Expr, bool)> {
    let source = Source::default();
    let planned = |clock| {
        let planner = Planner::new(session, &source, Inputs { clock, ..Inputs::default() }, Slice::WHOLE)?;
        planner.learn_spellings(columns);
        let field = |field: &dredge_common::schema::Field| {
            arrow::datatypes::Field::new(field.name.to_lowercase(), field.kind.to_arrow(planner.naming()), true)
        };
        let schema =
            DFSchema::try_from(arrow::datatypes::Schema::new(columns.0.iter().map(field).collect::<Vec<_>>()))?;
        let expr = planner.stored_expr(text, &schema)?;
        let is_over_rows = |part: &Expr| Ok(matches!(part, Expr::AggregateFunction(_) | Expr::WindowFunction(_)));
        if has_subquery(&expr) || is_random(&expr) || expr.exists(is_over_rows)? {
            fail!(Request, "({text}) must follow from one row: no subquery, aggregate or random value");
        } else if !matches!(expr.get_type(&schema)?, DataType::Boolean | DataType::Null) {
            fail!(Request, "({text}) is not true or false");
        }
        Ok::<_, Error>(expr)
    };
    let expr = planned(CLOCKS[0])?;
    let reads_clock = expr != planned(CLOCKS[1])?;
    Ok((expr, reads_clock))
}
