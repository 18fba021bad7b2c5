//! What `dredge maintain --dry-run` prints: a row for each table, the neediest first.

use super::{Health, Need};
use arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray};
use dredge_common::Result;
use std::sync::Arc;

fn hundredths(number: f64) -> f64 {
    (number * 100.0).round() / 100.0
}

pub fn of(tables: &[(String, Health)]) -> Result<RecordBatch> {
    let urgency = |health: &Health| health.needs.iter().map(Need::payoff).fold(-1.0, f64::max);
    let mut tables: Vec<_> = tables.iter().collect();
    tables.sort_by(|a, b| urgency(&b.1).total_cmp(&urgency(&a.1)));
    let healths = || tables.iter().map(|(_, health)| health);
    let counts = |count: fn(&Health) -> u64| {
        Arc::new(Int64Array::from_iter_values(healths().map(|health| count(health) as i64))) as ArrayRef
    };
    let sizes = |bytes: fn(&Health) -> u64| {
        Arc::new(Float64Array::from_iter_values(
            healths().map(|health| hundredths(bytes(health) as f64 / f64::from(1 << 20))),
        )) as ArrayRef
    };
    let names = tables.iter().map(|(path, health)| if path.is_empty() { &health.table } else { path });
    let overlaps = healths().map(|health| health.overlap.iter().copied().reduce(f64::max).map(hundredths));
    let needs = healths().map(|health| match &health.needs[..] {
        [] => "nothing".into(),
        needs => {
            needs.iter().map(|need| format!("{}: {}", need.chore.name(), need.effect)).collect::<Vec<_>>().join("; ")
        }
    });
    Ok(RecordBatch::try_from_iter([
        ("table", Arc::new(StringArray::from_iter_values(names)) as ArrayRef),
        ("mib", sizes(|health| health.bytes)),
        ("files", counts(|health| health.files)),
        ("small_files", counts(|health| health.small_files)),
        ("overlap", Arc::new(overlaps.collect::<Float64Array>())),
        ("deleted_rows", counts(|health| health.deleted_rows)),
        ("log_commits", counts(|health| health.log_commits)),
        ("reclaimable_mib", sizes(|health| health.reclaimable_bytes)),
        ("needs", Arc::new(StringArray::from_iter_values(needs))),
    ])?)
}
