//! Expectations: which rows go on to the table, and what becomes of the others.
//!
//! Planning reads the rows once to find those that fail, so that their counts are in the commit, and a
//! failure stops the job before it writes. Without expectations there is no such pass.

use super::quarantine::{self, Effect, Outbox};
use super::{EXPECTATIONS, Target, record};
use crate::job::{JobResult, Planning};
use crate::sql::Planner;
use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::DataType;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::logical_expr::utils::{conjunction, disjunction};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, ident, lit, when};
use dredge_common::schema::Field;
use dredge_common::{Error, Kind, Result, fail};
use dredge_proto::{ERROR_COLUMN, LINE_COLUMN, Plan};
use std::collections::{BTreeMap, BTreeSet};

/// The address of a landed row's file.
pub(super) const PATH_COLUMN: &str = "__dredge_path";
pub(super) const MALFORMED: &str = "malformed";

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum OnFail {
    #[default]
    Fail,
    Drop,
    Quarantine,
    Warn,
}

#[derive(Debug, Clone)]
pub struct Expectation {
    pub name: String,
    /// A row passes only if this is true.
    pub check: String,
    pub on_fail: OnFail,
}

pub(super) struct Screen {
    rows: LogicalPlan,
    /// Each with an expression that is never null.
    tests: Vec<(Expectation, Expr)>,
}

/// How many rows of a job failed each expectation.
pub fn failures(result: &JobResult) -> BTreeMap<String, u64> {
    result.notes.get(EXPECTATIONS).and_then(|counts| serde_json::from_str(counts).ok()).unwrap_or_default()
}

/// A condition that gives the same answer in both passes over the rows.
pub(super) fn condition(planner: &Planner, text: &str, rows: &LogicalPlan) -> Result<Expr> {
    let expr = planner.stored_expr(text, rows.schema())?;
    if !matches!(expr.get_type(rows.schema())?, DataType::Boolean | DataType::Null) || expr.is_volatile() {
        fail!(Request, "({text}) must be true or false, and the same each time for one row");
    }
    Ok(expr.is_true())
}

impl Screen {
    /// Rows for which `is_exempt` holds pass every expectation.
    pub fn new(planner: &Planner, rows: LogicalPlan, expect: &[Expectation], is_exempt: Option<Expr>) -> Result<Self> {
        let test = |expectation: &Expectation| {
            let passes = condition(planner, &expectation.check, &rows)
                .map_err(|error| error.within(format!("the expectation `{}`", expectation.name)))?;
            let passes = match is_exempt.clone() {
                Some(is_exempt) => when(is_exempt, lit(true)).otherwise(passes)?,
                None => passes,
            };
            Ok((expectation.clone(), passes))
        };
        Ok(Self { tests: expect.iter().map(test).collect::<Result<_>>()?, rows })
    }

    /// For landed rows among which malformed records are kept.
    pub fn with_malformed(planner: &Planner, rows: LogicalPlan, expect: &[Expectation]) -> Result<Self> {
        let mut screen = Self::new(planner, rows, expect, Some(ident(ERROR_COLUMN).is_not_null()))?;
        let malformed = Expectation { name: MALFORMED.into(), check: String::new(), on_fail: OnFail::Quarantine };
        screen.tests.push((malformed, ident(ERROR_COLUMN).is_null()));
        Ok(screen)
    }

    pub fn kept(&self) -> Result<LogicalPlan> {
        let barring = self.tests.iter().filter(|(test, _)| matches!(test.on_fail, OnFail::Drop | OnFail::Quarantine));
        match conjunction(barring.map(|(_, passes)| passes.clone())) {
            Some(passes) => Ok(LogicalPlanBuilder::from(self.rows.clone()).filter(passes)?.build()?),
            None => Ok(self.rows.clone()),
        }
    }

    fn refusal(&self, test: usize, batch: &RecordBatch, row: usize) -> Error {
        let (Expectation { name, check, .. }, passes) = &self.tests[test];
        let shown = |column: &str| {
            let options = FormatOptions::new().with_null("null");
            Some(ArrayFormatter::try_new(batch.column_by_name(column)?, &options).ok()?.value(row).to_string())
        };
        let read: BTreeSet<&str> = passes.column_refs().into_iter().map(|column| column.name.as_str()).collect();
        let values = read.into_iter().filter(|column| *column != ERROR_COLUMN);
        let values: Vec<String> = values.filter_map(|column| Some(format!("{column} = {}", shown(column)?))).collect();
        let file = shown(PATH_COLUMN).map(|file| format!(" of {file}")).unwrap_or_default();
        let line =
            shown(LINE_COLUMN).filter(|line| line != "null").map_or("a row".into(), |line| format!("line {line}"));
        Error::new(Kind::Data, format!("{line}{file} fails the expectation `{name}` ({check}): {}", values.join(", ")))
    }

    /// Counts the rows that fail, and leaves those for the quarantine table with the plan. `columns` are the
    /// names of the rows' own, as spelled.
    pub fn survey(
        &self,
        planning: &Planning,
        plan: &mut Plan,
        target: &Target,
        columns: &[Field],
        replaces: bool,
    ) -> Result<()> {
        let flag = |number: usize| format!("__dredge_fails_{number}");
        let flags = self.tests.iter().enumerate().map(|(number, (_, passes))| (!passes.clone()).alias(flag(number)));
        let own = self.rows.schema().columns().into_iter().map(Expr::Column);
        let any = disjunction((0..self.tests.len()).map(|number| ident(flag(number))));
        let quarantines = self.tests.iter().any(|(test, _)| test.on_fail == OnFail::Quarantine);
        let effect = quarantine::effect(planning, target, quarantines, replaces)?;
        if any.is_none() && effect == Effect::Appends {
            return Ok(());
        }
        let failing =
            LogicalPlanBuilder::from(self.rows.clone()).project(own.chain(flags))?.filter(any.unwrap_or(lit(false)))?;
        let failing = planning.planner.engine.physical(&failing.build()?)?;
        let mut outbox = Outbox::new(&failing.schema(), columns, effect)?;
        let mut counts: BTreeMap<&str, usize> = self.tests.iter().map(|(test, _)| (test.name.as_str(), 0)).collect();
        for batch in planning.planner.engine.batches(failing)? {
            let batch = batch?;
            let flags = &batch.columns()[batch.num_columns() - self.tests.len()..];
            let flags: Vec<&BooleanArray> = flags.iter().map(|flag| flag.as_boolean()).collect();
            let mut is_set_aside = BooleanArray::from(vec![false; batch.num_rows()]);
            for (number, ((test, _), fails)) in self.tests.iter().zip(&flags).enumerate() {
                *counts.entry(&test.name).or_default() += fails.true_count();
                match (test.on_fail, fails.values().set_indices().next()) {
                    (OnFail::Fail, Some(row)) => return Err(self.refusal(number, &batch, row)),
                    (OnFail::Quarantine, Some(_)) => is_set_aside = arrow::compute::or(&is_set_aside, fails)?,
                    _ => {}
                }
            }
            let failed = |row: usize| {
                let tests = self.tests.iter().zip(&flags).filter(|(_, fails)| fails.value(row));
                tests.map(|((test, _), _)| test.name.as_str()).collect()
            };
            let failed = is_set_aside.values().set_indices().map(failed).collect();
            outbox.add(planning, &arrow::compute::filter_record_batch(&batch, &is_set_aside)?, failed)?;
        }
        if !counts.is_empty() {
            record(plan, EXPECTATIONS, serde_json::to_string(&counts)?);
        }
        outbox.seal(planning, plan)
    }
}
