//! From a predicate to what statistics can say about it.

use super::generated::with_partitions;
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::logical_expr::{Expr, Operator};
use dredge_common::schema::{Naming, Shape, Type};
use dredge_common::{partition, value};
use dredge_proto::{ColumnPath, Filter, NullableMap, Value};
use std::ops::Bound::{Excluded, Included, Unbounded};

/// A necessary condition for each of the three values that a predicate can have.
#[derive(Clone)]
pub struct Truths {
    pub is_true: Filter,
    pub is_false: Filter,
    pub is_null: Filter,
}

impl Truths {
    const UNKNOWN: Self =
        Self { is_true: Filter::EVERYTHING, is_false: Filter::EVERYTHING, is_null: Filter::EVERYTHING };

    fn not(self) -> Self {
        Self { is_true: self.is_false, is_false: self.is_true, is_null: self.is_null }
    }

    fn all(parts: impl IntoIterator<Item = Self>) -> Self {
        let (mut is_true, mut is_false, mut is_null) = (Vec::new(), Vec::new(), Vec::new());
        for part in parts {
            is_true.push(part.is_true);
            is_false.push(part.is_false);
            is_null.push(part.is_null);
        }
        Self { is_true: Filter::All(is_true), is_false: Filter::Any(is_false), is_null: Filter::Any(is_null) }
    }

    fn any(parts: impl IntoIterator<Item = Self>) -> Self {
        Self::all(parts.into_iter().map(Self::not)).not()
    }

    /// The same, with null counted as false.
    fn two_valued(self) -> Self {
        Self {
            is_true: self.is_true,
            is_false: Filter::Any(vec![self.is_false, self.is_null]),
            is_null: Filter::NOTHING,
        }
    }

    pub fn untrue(self) -> Filter {
        self.two_valued().is_false
    }
}

/// The rows of one partition.
pub fn partition_filter(values: &NullableMap, shape: &Shape) -> Filter {
    let equal = |&position: &usize| {
        let column = &shape.columns[position];
        let path = vec![column.physical.name().clone()];
        match partition::text(values, column).map(|text| value::parse(text, &column.field.kind)) {
            None => Filter::Null(path),
            Some(Some(value)) if is_finite(&value) => Filter::Within(path, vec![(value.clone(), value)]),
            Some(_) => Filter::EVERYTHING,
        }
    };
    Filter::All(shape.partitioning.iter().map(equal).collect())
}

/// JSON, and so the journal, has no infinity.
fn is_finite(value: &Value) -> bool {
    !matches!(value, Value::Float(number) if number.is_infinite())
}

/// Whether values of the two types that are equal have the same [`Value`].
fn is_comparable(a: &DataType, b: &DataType) -> bool {
    match (a, b) {
        (DataType::Decimal128(_, a), DataType::Decimal128(_, b)) => a == b,
        (DataType::Timestamp(a, a_zone), DataType::Timestamp(b, b_zone)) => {
            a == b && a_zone.is_some() == b_zone.is_some()
        }
        (DataType::Float32, DataType::Float64) => true,
        _ => a == b || (a.is_signed_integer() && b.is_signed_integer()) || (a.is_string() && b.is_string()),
    }
}

pub struct Translator<'a> {
    pub shape: &'a Shape,
    /// If set, only columns qualified by it are the table's.
    pub alias: Option<&'a str>,
}

impl Translator<'_> {
    fn names(&self, expr: &Expr) -> Option<Vec<String>> {
        match expr {
            Expr::Column(column)
                if self
                    .alias
                    .is_none_or(|alias| column.relation.as_ref().is_some_and(|table| table.table() == alias)) =>
            {
                Some(vec![column.name.clone()])
            }
            Expr::ScalarFunction(call) if call.name() == "get_field" => {
                let fields = call.args[1..].iter().map(|name| Some(name.as_literal()?.try_as_str()??.to_string()));
                self.names(&call.args[0])?.into_iter().map(Some).chain(fields).collect()
            }
            _ => None,
        }
    }

    /// The column or field that an expression stands for, and the expression's type.
    pub fn column(&self, expr: &Expr) -> Option<(ColumnPath, DataType)> {
        if let Expr::Cast(cast) = expr {
            let (path, kind) = self.column(&cast.expr)?;
            return is_comparable(&kind, cast.field.data_type()).then(|| (path, cast.field.data_type().clone()));
        }
        let (path, field) = self.shape.resolve(&self.names(expr)?).ok()?;
        (!field.kind.is_nested() && field.kind != Type::Void)
            .then(|| (path, field.kind.to_arrow(Naming::Logical("UTC"))))
    }

    /// The rows whose `column` is one of the values in `arrays`.
    pub fn among(&self, column: &Expr, arrays: &[arrow::array::ArrayRef], with_nulls: bool) -> Filter {
        let Some((path, kind)) = self.column(column) else { return Filter::EVERYTHING };
        let mut values = Vec::new();
        for array in arrays {
            for row in (0..array.len()).filter(|row| array.is_valid(*row)) {
                match value::at(array, row).filter(|value| is_finite(value) && is_comparable(array.data_type(), &kind))
                {
                    Some(value) if values.last() == Some(&value) => {}
                    Some(value) => values.push(value),
                    None => return Filter::EVERYTHING,
                }
            }
        }
        let nulls = (with_nulls && arrays.iter().any(|array| array.logical_null_count() > 0))
            .then(|| Filter::Null(path.clone()));
        let ranges = [Filter::Within(path, Filter::ranges_around(values))];
        with_partitions(Filter::Any(ranges.into_iter().chain(nulls).collect()), self.shape)
    }

    pub fn truths(&self, predicate: &Expr) -> Truths {
        let truths = self.own_truths(predicate);
        Truths { is_true: with_partitions(truths.is_true, self.shape), ..truths }
    }

    fn own_truths(&self, predicate: &Expr) -> Truths {
        self.try_truths(predicate).unwrap_or(Truths::UNKNOWN)
    }

    fn try_truths(&self, predicate: &Expr) -> Option<Truths> {
        let only = |holds: bool| if holds { Filter::EVERYTHING } else { Filter::NOTHING };
        Some(match predicate {
            Expr::Literal(ScalarValue::Boolean(truth), _) => Truths {
                is_true: only(*truth == Some(true)),
                is_false: only(*truth == Some(false)),
                is_null: only(truth.is_none()),
            },
            Expr::Alias(alias) => self.own_truths(&alias.expr),
            Expr::Not(inner) => self.own_truths(inner).not(),
            Expr::IsTrue(inner) => self.own_truths(inner).two_valued(),
            Expr::IsNotTrue(inner) => self.own_truths(inner).two_valued().not(),
            Expr::IsNotNull(inner) => self.own_truths(&Expr::IsNull(inner.clone())).not(),
            Expr::IsNull(inner) => {
                let (path, _) = self.column(inner)?;
                Truths {
                    is_true: Filter::Null(path.clone()),
                    is_false: Filter::Between(path, Unbounded, Unbounded),
                    is_null: Filter::NOTHING,
                }
            }
            Expr::InList(list) => {
                let any = Truths::any(
                    list.list
                        .iter()
                        .map(|item| self.comparison(&list.expr, Operator::Eq, item).unwrap_or(Truths::UNKNOWN)),
                );
                if list.negated { any.not() } else { any }
            }
            Expr::Like(like) if !like.negated && !like.case_insensitive && like.escape_char.is_none() => {
                let prefix = like.pattern.as_literal()?.try_as_str()??.split(['%', '_', '\\']).next()?;
                let (low, high) = (Value::Text(prefix.into()), Value::Text(format!("{prefix}{}", char::MAX)));
                Truths {
                    is_true: Filter::Between(self.column(&like.expr)?.0, Included(low), Included(high)),
                    ..Truths::UNKNOWN
                }
            }
            Expr::BinaryExpr(binary) => match binary.op {
                Operator::And => Truths::all([self.own_truths(&binary.left), self.own_truths(&binary.right)]),
                Operator::Or => Truths::any([self.own_truths(&binary.left), self.own_truths(&binary.right)]),
                op => self
                    .comparison(&binary.left, op, &binary.right)
                    .or_else(|| self.comparison(&binary.right, op.swap()?, &binary.left))?,
            },
            column => self.comparison(column, Operator::Eq, &datafusion::logical_expr::lit(true))?,
        })
    }

    fn comparison(&self, column: &Expr, op: Operator, literal: &Expr) -> Option<Truths> {
        let (path, kind) = self.column(column)?;
        let literal = literal.as_literal().filter(|literal| is_comparable(&literal.data_type(), &kind))?;
        let value = value::at(&literal.to_array().ok()?, 0).filter(is_finite)?;
        let range = |low, high| Filter::Between(path.clone(), low, high);
        let (at, past) = (|| Included(value.clone()), || Excluded(value.clone()));
        let truths = |is_true, is_false| Truths { is_true, is_false, is_null: Filter::Null(path.clone()) };
        let equal = || truths(range(at(), at()), Filter::Any(vec![range(Unbounded, past()), range(past(), Unbounded)]));
        let below = || truths(range(Unbounded, past()), range(at(), Unbounded));
        let above = || truths(range(past(), Unbounded), range(Unbounded, at()));
        Some(match op {
            Operator::Eq => equal(),
            Operator::NotEq => equal().not(),
            Operator::Lt => below(),
            Operator::GtEq => below().not(),
            Operator::Gt => above(),
            Operator::LtEq => above().not(),
            Operator::IsNotDistinctFrom => equal().two_valued(),
            Operator::IsDistinctFrom => equal().two_valued().not(),
            _ => return None,
        })
    }
}
