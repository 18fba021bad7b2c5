//! Predicates in the form that statistics can answer.
//!
//! A [`Filter`] is a necessary condition: every row that passes the real predicate passes the
//! filter. The same value skips files and row groups, and decides whether a concurrently added file
//! could have mattered to a job.

use serde::{Deserialize, Serialize};
use std::ops::Bound;

/// A column's physical name, then those of the struct fields below it.
pub type ColumnPath = Vec<String>;

/// A value, reduced to what orders it. Dates count days, timestamps microseconds, and decimals
/// units of their column's scale.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Value {
    Int(i128),
    /// Never NaN.
    Float(f64),
    Text(String),
}

impl PartialOrd for Value {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        match (self, other) {
            (Self::Int(a), Self::Int(b)) => a.partial_cmp(b),
            (Self::Float(a), Self::Float(b)) => a.partial_cmp(b),
            (Self::Text(a), Self::Text(b)) => a.partial_cmp(b),
            _ => None,
        }
    }
}

/// What is known of one column in one file or row group. `None` is unknown.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Bounds {
    pub min: Option<Value>,
    pub max: Option<Value>,
    pub no_nulls: bool,
    pub only_nulls: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Filter {
    All(Vec<Filter>),
    Any(Vec<Filter>),
    Null(ColumnPath),
    Between(ColumnPath, Bound<Value>, Bound<Value>),
    /// The column lies in one of these closed ranges, which are sorted and disjoint.
    Within(ColumnPath, Vec<(Value, Value)>),
}

impl Filter {
    pub const EVERYTHING: Self = Self::All(Vec::new());
    pub const NOTHING: Self = Self::Any(Vec::new());

    /// Sorted, disjoint ranges that hold all the values. If there are very many, neighbours share a
    /// range: for integers, those that are closest.
    pub fn ranges_around(mut values: Vec<Value>) -> Vec<(Value, Value)> {
        const MOST: usize = 4096;
        values.sort_unstable_by(|a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
        values.dedup();
        let gap = |after: usize| match &values[after..after + 2] {
            [Value::Int(low), Value::Int(high)] => high.abs_diff(*low),
            // Other values have no distance, so the cuts are spread evenly.
            _ => (after + 1).trailing_zeros().into(),
        };
        let mut cuts: Vec<usize> = (0..values.len().saturating_sub(1)).collect();
        if cuts.len() >= MOST {
            cuts.select_nth_unstable_by_key(MOST - 1, |after| std::cmp::Reverse(gap(*after)));
            cuts.truncate(MOST - 1);
            cuts.sort_unstable();
        }
        let starts = std::iter::once(0).chain(cuts.iter().map(|after| after + 1));
        let ends = cuts.iter().copied().chain(values.len().checked_sub(1));
        starts.zip(ends).map(|(start, end)| (values[start].clone(), values[end].clone())).collect()
    }

    /// False only if no row within the bounds can pass.
    pub fn may_pass(&self, bounds_of: &dyn Fn(&ColumnPath) -> Bounds) -> bool {
        match self {
            Self::All(parts) => parts.iter().all(|part| part.may_pass(bounds_of)),
            Self::Any(parts) => parts.iter().any(|part| part.may_pass(bounds_of)),
            Self::Null(column) => !bounds_of(column).no_nulls,
            Self::Between(column, low, high) => {
                let bounds = bounds_of(column);
                let all_below = match (&bounds.max, low) {
                    (Some(max), Bound::Included(low)) => max < low,
                    (Some(max), Bound::Excluded(low)) => max <= low,
                    _ => false,
                };
                let all_above = match (&bounds.min, high) {
                    (Some(min), Bound::Included(high)) => min > high,
                    (Some(min), Bound::Excluded(high)) => min >= high,
                    _ => false,
                };
                !(bounds.only_nulls || all_below || all_above)
            }
            Self::Within(column, ranges) => {
                let bounds = bounds_of(column);
                let first = ranges.partition_point(|(_, high)| bounds.min.as_ref().is_some_and(|min| high < min));
                let missed = ranges.get(first).is_none_or(|(low, _)| bounds.max.as_ref().is_some_and(|max| low > max));
                !(bounds.only_nulls || missed)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(filter: &Filter, min: Option<i128>, max: Option<i128>) -> bool {
        filter.may_pass(&|_| Bounds { min: min.map(Value::Int), max: max.map(Value::Int), ..Bounds::default() })
    }

    #[test]
    fn a_file_between_two_key_ranges_is_skipped() {
        let keys = Filter::Within(vec![], vec![(Value::Int(1), Value::Int(3)), (Value::Int(90), Value::Int(90))]);
        assert!(!passes(&keys, Some(4), Some(89)));
        assert!(passes(&keys, Some(3), Some(89)));
        assert!(passes(&keys, Some(4), Some(90)));
        assert!(passes(&keys, Some(4), None));
        assert!(!passes(&keys, Some(91), None));
    }

    #[test]
    fn many_keys_keep_their_widest_gap() {
        let values = (0..20_000).map(|key| Value::Int(if key < 10_000 { 3 * key } else { 1_000_000 + key }));
        let keys = Filter::Within(vec![], Filter::ranges_around(values.clone().collect()));
        assert!(!passes(&keys, Some(30_000), Some(1_009_999)));
        assert!(values.into_iter().all(|value| keys.may_pass(&|_| Bounds {
            min: Some(value.clone()),
            max: Some(value.clone()),
            ..Bounds::default()
        })));
    }

    #[test]
    fn an_open_end_excludes_its_value() {
        let above = Filter::Between(vec![], Bound::Excluded(Value::Int(5)), Bound::Unbounded);
        assert!(!passes(&above, Some(0), Some(5)));
        assert!(passes(&above, Some(0), Some(6)));
        assert!(passes(&above, None, None));
    }
}
