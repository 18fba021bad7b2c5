//! The partitions or groups to recompute, as a condition on the table's columns.
//!
//! The same condition deletes the old rows and selects the new ones, so it may well take in more than
//! was touched. Each column is therefore bounded on its own, by a list that statistics can answer.

use super::analysis::{Analysis, condition};
use super::statements::literal;
use super::trace::Touched;
use crate::sql::quote;
use arrow::array::{Array, Decimal128Array};
use datafusion::logical_expr::LogicalPlanBuilder;
use dredge_common::schema::{Field, Type};
use dredge_common::{Error, Kind, Result, value};
use dredge_proto::Value;
use std::collections::BTreeSet;

/// A column with more touched values than this is bounded by the least and the greatest.
const LISTED_VALUES: usize = 2000;
/// More columns would narrow the condition little, and each has to be read.
const GROUP_COLUMNS: usize = 4;

#[derive(Clone)]
pub struct Keys {
    touched: Touched,
    /// Positions among the table's columns.
    pub columns: Vec<usize>,
    pub are_partitions: bool,
}

pub struct Scope {
    pub condition: String,
    /// How many combinations of values were touched.
    pub count: u64,
    /// Some column is bounded by a list.
    pub is_listed: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Number(i128),
    Text(String),
}

#[derive(Default)]
struct Values {
    /// Only the ends, once there are too many.
    seen: BTreeSet<Key>,
    is_range: bool,
    has_null: bool,
}

fn is_key(kind: &Type) -> bool {
    use Type::*;
    matches!(kind, Boolean | Byte | Short | Integer | Long | Decimal(..) | String | Date | Timestamp | TimestampNtz)
}

fn spelled(key: &Key, kind: &Type) -> Result<String> {
    let beyond = || Error::new(Kind::Data, "a key is too far from the present");
    let text = match (key, kind) {
        (Key::Text(text), _) => return Ok(literal(text)),
        (Key::Number(truth), Type::Boolean) => return Ok((*truth != 0).to_string()),
        (Key::Number(days), Type::Date) => {
            chrono::DateTime::from_timestamp(*days as i64 * 86_400, 0).ok_or_else(beyond)?.date_naive().to_string()
        }
        (Key::Number(micros), Type::Timestamp | Type::TimestampNtz) => {
            let time = chrono::DateTime::from_timestamp_micros(*micros as i64).ok_or_else(beyond)?;
            format!("{}{}", time.format("%Y-%m-%d %H:%M:%S%.6f"), if *kind == Type::Timestamp { "Z" } else { "" })
        }
        (Key::Number(units), Type::Decimal(precision, scale)) => {
            Decimal128Array::from(vec![*units]).with_precision_and_scale(*precision, *scale as i8)?.value_as_string(0)
        }
        (Key::Number(number), _) => number.to_string(),
    };
    Ok(format!("CAST('{text}' AS {kind})"))
}

impl Values {
    fn take(&mut self, array: &dyn Array) -> Result<()> {
        for row in 0..array.len() {
            match value::at(array, row) {
                Some(Value::Int(number)) => _ = self.seen.insert(Key::Number(number)),
                Some(Value::Text(text)) => _ = self.seen.insert(Key::Text(text)),
                _ if array.is_null(row) => self.has_null = true,
                _ => return Err(Error::new(Kind::Data, format!("a key has the type {}", array.data_type()))),
            }
        }
        self.is_range |= self.seen.len() > LISTED_VALUES;
        if self.is_range {
            self.seen = self.seen.pop_first().into_iter().chain(self.seen.pop_last()).collect();
        }
        Ok(())
    }

    fn condition(mut self, field: &Field) -> Result<String> {
        // A partition stores the empty string as null, so the two are replaced together.
        let empty = || Key::Text(String::new());
        let is_blank = field.kind == Type::String && (self.has_null || self.seen.contains(&empty()));
        self.has_null |= is_blank;
        let name = quote(&field.name);
        let values = self.seen.iter().map(|key| spelled(key, &field.kind)).collect::<Result<Vec<_>>>()?;
        let terms = [
            match &values[..] {
                [] => None,
                [least, greatest] if self.is_range => Some(format!("{name} BETWEEN {least} AND {greatest}")),
                listed => Some(format!("{name} IN ({})", listed.join(", "))),
            },
            is_blank.then(|| format!("{name} = ''")),
            self.has_null.then(|| format!("{name} IS NULL")),
        ];
        Ok(format!("({})", terms.into_iter().flatten().collect::<Vec<_>>().join(" OR ")))
    }
}

impl Keys {
    /// Whole partitions if the changes can be followed to a partition column, since those are replaced unread.
    pub fn choose(touched: Touched, columns: &[Field], partitioning: &[usize]) -> Option<Self> {
        let usable = touched.kept.iter().copied().filter(|position| is_key(&columns[*position].kind));
        let (partitions, mut others): (Vec<_>, Vec<_>) = usable.partition(|position| partitioning.contains(position));
        others.truncate(GROUP_COLUMNS);
        let are_partitions = !partitions.is_empty();
        let columns = if are_partitions { partitions } else { others };
        (!columns.is_empty()).then_some(Self { touched, columns, are_partitions })
    }

    /// Reads the rows that changed.
    pub fn scope(&self, analysis: &Analysis) -> Result<Scope> {
        let engine = analysis.planner.engine;
        let keys = self.columns.iter().filter_map(|position| self.touched.value(*position));
        let plan = LogicalPlanBuilder::from(self.touched.rows.clone()).project(keys)?.distinct()?.build()?;
        let mut values: Vec<Values> = self.columns.iter().map(|_| Values::default()).collect();
        let mut count = 0;
        for batch in engine.batches(engine.physical(&plan)?)? {
            let batch = batch?;
            count += batch.num_rows() as u64;
            values.iter_mut().zip(batch.columns()).try_for_each(|(values, array)| values.take(array))?;
        }
        let is_listed = values.iter().any(|values| !values.is_range);
        let term = |(values, position): (Values, &usize)| values.condition(&analysis.columns.0[*position]);
        let terms = values.into_iter().zip(&self.columns).map(term).collect::<Result<Vec<_>>>()?;
        Ok(Scope { condition: if count == 0 { "false".into() } else { terms.join(" AND ") }, count, is_listed })
    }
}

/// Whether the changes touch only rows that pass `slice`.
pub fn lie_within(touched: &Touched, slice: &str, analysis: &Analysis) -> Result<bool> {
    let (planner, fields) = (&analysis.planner, &analysis.columns.0);
    let named = |position: &usize| Some(touched.value(*position)?.alias(fields[*position].name.to_lowercase()));
    let rows = LogicalPlanBuilder::from(touched.rows.clone()).project(touched.kept.iter().filter_map(named))?;
    let (holds, reads_clock) = condition(planner.session, slice, &analysis.columns)?;
    if reads_clock || !holds.column_refs().iter().all(|column| rows.schema().has_column(column)) {
        return Ok(false);
    }
    let outside = rows.filter(holds.is_not_true())?.limit(0, Some(1))?.build()?;
    for batch in planner.engine.batches(planner.engine.physical(&outside)?)? {
        if batch?.num_rows() > 0 {
            return Ok(false);
        }
    }
    Ok(true)
}
