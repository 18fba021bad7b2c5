//! Plans operators and field access by Spark's rules.

use super::arithmetic::Operation;
use arrow::datatypes::{DataType, Field};
use datafusion::common::{Column, DFSchema, Result, ScalarValue, TableReference};
use datafusion::functions::core::expr_fn::get_field;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr, RawFieldAccessExpr};
use datafusion::logical_expr::{Expr, ExprSchemable, GetFieldAccess, lit};
use datafusion::sql::sqlparser::ast::BinaryOperator as Op;
use dredge_common::fail;
use dredge_common::settings::suggestion;

#[derive(Debug)]
pub struct Operators;

/// A struct's field by its name in any letter case, or a map's value by its key.
fn member(base: Expr, kind: &DataType, name: &str) -> Result<(Expr, DataType)> {
    match kind {
        DataType::Struct(fields) => {
            match fields.iter().find(|field| field.name().to_lowercase() == name.to_lowercase()) {
                Some(field) => Ok((get_field(base, field.name().as_str()), field.data_type().clone())),
                None => fail!(
                    Request,
                    "there is no field `{name}` in {base}.{}",
                    suggestion(name, fields.iter().map(|field| field.name().as_str()))
                ),
            }
        }
        DataType::Map(entry, _) if let DataType::Struct(pair) = entry.data_type() => {
            Ok((get_field(base, ScalarValue::Utf8View(Some(name.into()))), pair[1].data_type().clone()))
        }
        _ => fail!(Request, "{base} has no field `{name}`, since it is not a struct"),
    }
}

impl ExprPlanner for Operators {
    fn plan_binary_op(&self, expr: RawBinaryExpr, schema: &DFSchema) -> Result<PlannerResult<RawBinaryExpr>> {
        let (Ok(left), Ok(right)) = (expr.left.get_type(schema), expr.right.get_type(schema)) else {
            return Ok(PlannerResult::Original(expr));
        };
        let operation = match expr.op {
            Op::Plus => Operation::Add,
            Op::Minus => Operation::Subtract,
            Op::Multiply => Operation::Multiply,
            Op::Divide => Operation::Divide,
            Op::Modulo => Operation::Remainder,
            Op::MyIntegerDivide => Operation::IntegerDivide,
            _ => return Ok(PlannerResult::Original(expr)),
        };
        let is_number = |kind: &DataType| kind.is_numeric() || kind.is_string() || kind.is_null();
        if !is_number(&left) || !is_number(&right) {
            return Ok(PlannerResult::Original(expr));
        }
        Ok(PlannerResult::Planned(operation.apply(as_operand(expr.left, &right), as_operand(expr.right, &left))))
    }

    fn plan_field_access(
        &self,
        access: RawFieldAccessExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawFieldAccessExpr>> {
        let RawFieldAccessExpr { field_access, expr } = access;
        let field_access = match (field_access, expr.get_type(schema)?) {
            (GetFieldAccess::NamedStructField { ref name }, ref kind) if let Some(Some(name)) = name.try_as_str() => {
                return Ok(PlannerResult::Planned(member(expr, kind, name)?.0));
            }
            // Spark counts elements from 0, DataFusion from 1.
            (GetFieldAccess::ListIndex { key }, DataType::List(_)) => {
                GetFieldAccess::ListIndex { key: super::small::index(expr.clone(), *key).into() }
            }
            (other, _) => other,
        };
        Ok(PlannerResult::Original(RawFieldAccessExpr { field_access, expr }))
    }

    fn plan_compound_identifier(
        &self,
        field: &Field,
        qualifier: Option<&TableReference>,
        names: &[String],
    ) -> Result<PlannerResult<Vec<Expr>>> {
        let column = (Expr::Column(Column::from((qualifier, field))), field.data_type().clone());
        // An error here would be swallowed, so it is left for `get_field` to raise.
        let found = names.iter().try_fold(column.clone(), |(base, kind), name| member(base, &kind, name));
        Ok(PlannerResult::Planned(found.map_or_else(
            |_| names.iter().fold(column.0, |base, name| get_field(base, name.as_str())),
            |(expr, _)| expr,
        )))
    }
}

/// Beside a decimal, an integer literal counts with just the digits that it has.
fn as_operand(operand: Expr, other: &DataType) -> Expr {
    let literal = match &operand {
        Expr::Cast(cast) if cast.field.data_type().is_integer() => cast.expr.as_literal(),
        plain => plain.as_literal(),
    };
    match literal {
        Some(ScalarValue::Int64(Some(number))) if other.is_decimal() => {
            lit(ScalarValue::Decimal128(Some((*number).into()), number.unsigned_abs().max(1).ilog10() as u8 + 1, 0))
        }
        _ => operand,
    }
}
