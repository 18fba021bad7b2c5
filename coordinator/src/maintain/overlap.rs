//! How far the files of a partition overlap on some columns, judged by their statistics.

use dredge_common::schema::Shape;
use dredge_common::stats::logged_ranges;
use dredge_proto::{Add, ColumnPath, Value};
use std::sync::Arc;

/// The lowest and highest value of each file in one column, from 0 to 1. A file without statistics spans it all.
pub struct Spans(pub Vec<(f64, f64)>);

/// Strings count by the eight bytes after those that all of them share.
fn position(value: &Value, shared: usize) -> f64 {
    match value {
        Value::Int(number) => *number as f64,
        Value::Float(number) => *number,
        Value::Text(text) => text
            .bytes()
            .skip(shared)
            .chain(std::iter::repeat(0))
            .take(8)
            .fold(0.0, |sum, byte| sum * 256.0 + f64::from(byte)),
    }
}

fn shared_prefix<'a>(values: impl Iterator<Item = &'a Value> + Clone) -> usize {
    let texts = values.filter_map(|value| if let Value::Text(text) = value { Some(text) } else { None });
    texts
        .clone()
        .min()
        .zip(texts.max())
        .map_or(0, |(low, high)| low.bytes().zip(high.bytes()).take_while(|(a, b)| a == b).count())
}

impl Spans {
    /// One for each key.
    pub fn of(files: &[Arc<Add>], keys: &[ColumnPath], shape: &Shape) -> Vec<Self> {
        let columns: Vec<_> = keys.iter().filter_map(|key| Some((key, shape.follow(key)?.1))).collect();
        let ranges: Vec<_> =
            files.iter().filter(|_| !columns.is_empty()).map(|add| logged_ranges(add, &columns)).collect();
        (0..columns.len())
            .map(|column| Self::scaled(&ranges.iter().map(|file| file[column].as_ref()).collect::<Vec<_>>()))
            .collect()
    }

    fn scaled(ranges: &[Option<&(Value, Value)>]) -> Self {
        let ends = ranges.iter().flatten().flat_map(|(low, high)| [low, high]);
        let shared = shared_prefix(ends.clone());
        let positions = ends.map(|value| position(value, shared));
        let (first, last) = (positions.clone().fold(f64::MAX, f64::min), positions.fold(f64::MIN, f64::max));
        let scaled = |value: &Value| (position(value, shared) - first) / (last - first);
        let is_spread = last > first && (last - first).is_finite();
        let span = |range: &Option<&(Value, Value)>| {
            range.filter(|_| is_spread).map_or((0.0, 1.0), |(low, high)| (scaled(low), scaled(high)))
        };
        Self(ranges.iter().map(span).collect())
    }

    /// How many files a point query must read, averaged over a point in the middle of each file.
    pub fn depth(&self) -> f64 {
        let (mut lows, mut highs): (Vec<f64>, Vec<f64>) = self.0.iter().copied().unzip();
        lows.sort_unstable_by(f64::total_cmp);
        highs.sort_unstable_by(f64::total_cmp);
        let at = |point: f64| {
            lows.partition_point(|low| *low <= point).saturating_sub(highs.partition_point(|high| *high < point))
        };
        self.0.iter().map(|(low, high)| at(low.midpoint(*high))).sum::<usize>() as f64 / self.0.len().max(1) as f64
    }
}

/// The least depth that `files` files can have on each of `keys` columns at once.
pub fn ideal_depth(files: usize, keys: usize) -> f64 {
    (files as f64).powf(1.0 - 1.0 / keys.max(1) as f64)
}
