//! Plans operators and field access by Spark's rules.

use super::arithmetic::Operation;
use super::{cast, kernel};
use arrow::datatypes::{DataType, Field, IntervalMonthDayNano};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Column, DFSchema, Result, ScalarValue, TableReference};
use datafusion::functions::core::expr_fn::get_field;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr, RawFieldAccessExpr};
use datafusion::logical_expr::{Expr, ExprSchemable, GetFieldAccess, lit};
use datafusion::sql::sqlparser::ast::BinaryOperator as Op;
use dredge_common::fail;
use dredge_common::settings::suggestion;
use dredge_worker::functions::timestamp;
use std::collections::BTreeSet;

/// `x SETTLE NULL` is `x` with its types reconciled at once, so that what is planned around it sees its true type.
pub const SETTLE: &str = "__dredge_settle";

#[derive(Debug)]
pub struct Operators {
    pub zone: String,
    /// The names that are written after a dot. In `map.Key` the letter case matters.
    pub paths: BTreeSet<String>,
}

fn is_interval(kind: &DataType) -> bool {
    matches!(kind, DataType::Interval(_) | DataType::Duration(_))
}

fn has_interval(expr: &Expr, test: fn(&IntervalMonthDayNano) -> bool) -> Result<bool> {
    expr.exists(|part| Ok(matches!(part.as_literal(), Some(ScalarValue::IntervalMonthDayNano(Some(own))) if test(own))))
}

impl Operators {
    fn by_key(&self, map: Expr, kind: &DataType, name: &str) -> Result<(Expr, DataType)> {
        let mut spellings = self.paths.iter().filter(|spelled| spelled.to_lowercase() == name);
        let (value, kind) = member(map, kind, spellings.next().map_or(name, String::as_str))?;
        let message = format!("the key `{name}` is spelled in several ways; write it as ['{name}']");
        Ok((if spellings.next().is_none() { value } else { super::check(value, lit(false), message, vec![]) }, kind))
    }

    /// Arithmetic on dates, times and intervals, with the time or the interval that is scaled on the left.
    fn on_times(
        &self,
        op: &Op,
        (left, kind): (&Expr, &DataType),
        (right, other): (&Expr, &DataType),
    ) -> Result<Option<Expr>> {
        let instant = timestamp(Some(&self.zone));
        let signed = || if *op == Op::Minus { Expr::Negative(right.clone().into()) } else { right.clone() };
        let is_time = |kind: &DataType| matches!(kind, DataType::Date32 | DataType::Timestamp(..));
        Ok(Some(match (op, kind) {
            (Op::Plus | Op::Minus, DataType::Date32) if other.is_integer() => {
                kernel("date_add", vec![left.clone(), signed()])?
            }
            (Op::Plus | Op::Minus, _) if is_time(kind) && is_interval(other) => {
                // Hours, minutes or seconds make a date a timestamp.
                let is_timed =
                    matches!(other, DataType::Duration(_)) || has_interval(right, |own| own.nanoseconds != 0)?;
                let start =
                    if is_timed && *kind == DataType::Date32 { cast(left.clone(), &instant)? } else { left.clone() };
                kernel("add_interval", vec![start, signed()])?
            }
            (Op::Minus, _)
                if is_time(kind) && is_time(other) && (kind, other) != (&DataType::Date32, &DataType::Date32) =>
            {
                kernel("time_between", vec![left.clone(), right.clone()])?
            }
            (Op::Plus | Op::Minus, _) if kind.is_string() && is_interval(other) => {
                cast(kernel("add_interval", vec![cast(left.clone(), &instant)?, signed()])?, kind)?
            }
            (Op::Minus, DataType::Timestamp(..)) if other.is_string() => {
                kernel("time_between", vec![left.clone(), right.clone()])?
            }
            (Op::Plus | Op::Minus, DataType::Duration(_)) if matches!(other, DataType::Interval(_)) => {
                left.clone() + cast(signed(), kind)?
            }
            (Op::Multiply | Op::Divide, _) if is_interval(kind) && other.is_numeric() => {
                let factor =
                    if *op == Op::Divide { Operation::Divide.apply(lit(1.0), right.clone()) } else { right.clone() };
                let name = if has_interval(left, |own| own.months != 0)? { "scale_months" } else { "scale_time" };
                kernel(name, vec![left.clone(), factor])?
            }
            _ => return Ok(None),
        }))
    }
}

/// A struct's field by its name in any letter case, that of each struct in an array, or a map's value by its key.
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
            Ok((kernel("subscript", vec![base, lit(name)])?, pair[1].data_type().clone()))
        }
        DataType::List(element)
            if let DataType::Struct(fields) = element.data_type()
                && let Some(field) = fields.iter().find(|field| field.name().to_lowercase() == name.to_lowercase()) =>
        {
            let wanted = ScalarValue::try_from(DataType::Struct(vec![field.clone()].into()))?;
            let kind = DataType::List(Field::new("element", field.data_type().clone(), true).into());
            Ok((kernel("field_of_each", vec![base, lit(wanted)])?, kind))
        }
        _ => fail!(Request, "{base} has no field `{name}`, since it is not a struct"),
    }
}

impl ExprPlanner for Operators {
    fn plan_binary_op(&self, expr: RawBinaryExpr, schema: &DFSchema) -> Result<PlannerResult<RawBinaryExpr>> {
        if matches!(&expr.op, Op::Custom(name) if name == SETTLE) {
            return crate::sql::coerce::node(expr.left, schema).map(PlannerResult::Planned);
        }
        let (Ok(left), Ok(right)) = (expr.left.get_type(schema), expr.right.get_type(schema)) else {
            return Ok(PlannerResult::Original(expr));
        };
        let (first, second) = ((&expr.left, &left), (&expr.right, &right));
        let mut on_times = self.on_times(&expr.op, first, second)?;
        if on_times.is_none() && matches!(expr.op, Op::Plus | Op::Multiply) {
            on_times = self.on_times(&expr.op, second, first)?;
        }
        if let Some(planned) = on_times {
            return Ok(PlannerResult::Planned(planned));
        }
        if (left.is_string() && right == DataType::Boolean) || (left == DataType::Boolean && right.is_string()) {
            let (left, right) = (cast(expr.left, &DataType::Boolean)?, cast(expr.right, &DataType::Boolean)?);
            return Ok(PlannerResult::Original(RawBinaryExpr { left, right, ..expr }));
        }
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
            (GetFieldAccess::ListIndex { key }, DataType::List(_) | DataType::Map(..)) => {
                return Ok(PlannerResult::Planned(kernel("subscript", vec![expr, *key])?));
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
        let found = names.iter().try_fold(column.clone(), |(base, kind), name| match kind {
            DataType::Map(..) => self.by_key(base, &kind, name),
            _ => member(base, &kind, name),
        });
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
