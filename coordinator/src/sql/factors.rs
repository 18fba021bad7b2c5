//! Plans the relations that DataFusion has no syntax for, in the forms that `rewrite` gives them: rows of
//! VALUES as a function of tuples, a set operation as a function of a subquery, and a lateral view as an APPLY.

use super::{Expr as SqlExpr, TableFactor, coerce};
use arrow::datatypes::DataType;
use datafusion::common::{Column, DFSchema, NullHandling, Result, UnnestOptions};
use datafusion::functions::core::expr_fn::get_field;
use datafusion::logical_expr::planner::{PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder};
use datafusion::sql::sqlparser::ast::{Join, JoinOperator, TableAlias};
use dredge_common::fail;

const GENERATED: &str = "__dredge_generated";

#[derive(Debug)]
pub struct Factors;

fn values(rows: Vec<SqlExpr>, context: &mut dyn RelationPlannerContext) -> Result<LogicalPlan> {
    let (mut planned, schema) = (Vec::<Vec<Expr>>::new(), DFSchema::empty());
    for row in rows {
        let SqlExpr::Tuple(cells) = row else { fail!(Request, "{row} is not a row") };
        if planned.first().is_some_and(|first| first.len() != cells.len()) {
            fail!(
                Request,
                "row {} of VALUES has {} values, and the first {}",
                planned.len() + 1,
                cells.len(),
                planned[0].len()
            );
        }
        planned.push(
            cells
                .into_iter()
                .map(|cell| coerce::expr(context.sql_to_expr(cell, &schema)?, &schema))
                .collect::<Result<_>>()?,
        );
    }
    for column in 0..planned.first().map_or(0, Vec::len) {
        coerce::unify(planned.iter_mut().map(|row| &mut row[column]), &schema)?;
    }
    let rows = LogicalPlanBuilder::values(planned)?;
    let named =
        (1..).zip(rows.schema().columns()).map(|(number, column)| Expr::Column(column).alias(format!("col{number}")));
    let named: Vec<Expr> = named.collect();
    rows.project(named)?.build()
}

fn lateral_view(input: LogicalPlan, array: Expr, alias: TableAlias, is_outer: bool) -> Result<LogicalPlan> {
    let fields = match &array.get_type(input.schema())? {
        DataType::List(element) if let DataType::Struct(fields) = element.data_type() => fields.clone(),
        _ => fail!(Request, "inline takes an array of structs"),
    };
    if !alias.columns.is_empty() && alias.columns.len() != fields.len() {
        fail!(Request, "the generator gives {} columns, but has {} names", fields.len(), alias.columns.len());
    }
    let (kept, row) = (input.schema().columns().into_iter().map(Expr::Column), Column::new_unqualified(GENERATED));
    let made = fields.iter().enumerate().map(|(position, field)| {
        let name = alias.columns.get(position).map_or(field.name(), |column| &column.name.value).to_lowercase();
        let owner = datafusion::common::TableReference::bare(alias.name.value.as_str());
        get_field(Expr::Column(row.clone()), field.name().as_str()).alias_qualified(Some(owner), name)
    });
    let nulls = if is_outer { NullHandling::PreserveAndExpandEmpty } else { NullHandling::Drop };
    LogicalPlanBuilder::from(input)
        .project(kept.clone().chain([array.alias(GENERATED)]))?
        .unnest_column_with_options(row.clone(), UnnestOptions::new().with_null_handling(nulls))?
        .project(kept.chain(made))?
        .build()
}

impl RelationPlanner for Factors {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let plan = match relation {
            TableFactor::TableFunction { expr: SqlExpr::Tuple(rows), alias: None } => values(rows, context)?,
            TableFactor::TableFunction { expr: SqlExpr::Subquery(subquery), alias: None } => {
                coerce::plan(context.plan(TableFactor::Derived {
                    lateral: false,
                    subquery,
                    alias: None,
                    sample: None,
                })?)?
            }
            TableFactor::NestedJoin { mut table_with_joins, alias: None } => {
                let is_view = |join: &mut Join| {
                    matches!(join.join_operator, JoinOperator::CrossApply | JoinOperator::OuterApply)
                        && matches!(join.relation, TableFactor::TableFunction { alias: Some(_), .. })
                };
                let view = table_with_joins.joins.pop_if(is_view);
                let rest = TableFactor::NestedJoin { table_with_joins, alias: None };
                let Some(Join {
                    relation: TableFactor::TableFunction { expr, alias: Some(alias) }, join_operator, ..
                }) = view
                else {
                    return Ok(RelationPlanning::Original(rest.into()));
                };
                let input = context.plan(rest)?;
                let array = context.sql_to_expr(expr, input.schema())?;
                lateral_view(input, array, alias, join_operator == JoinOperator::OuterApply)?
            }
            other => return Ok(RelationPlanning::Original(other.into())),
        };
        Ok(RelationPlanning::Planned(PlannedRelation::new(plan, None).into()))
    }
}
