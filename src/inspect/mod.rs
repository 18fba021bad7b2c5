//! `dredge inspect`: a table's health as charts of bars, for a terminal or a browser.

mod html;
mod text;

use crate::args::{Common, Format};
use dredge_common::units::show_size;
use dredge_common::{Error, Kind, Result, fail};
use dredge_coordinator::Session;
use dredge_coordinator::maintain::{Inspection, KeySpans, inspect};
use std::path::PathBuf;

/// A chart has at most this many bars.
const BARS: usize = 24;

struct Bar {
    label: String,
    /// Where it starts and ends, from 0 to 1.
    span: (f64, f64),
    note: String,
}

struct Chart {
    title: String,
    bars: Vec<Bar>,
}

struct Page {
    title: String,
    facts: String,
    charts: Vec<Chart>,
    advice: Vec<String>,
}

fn sizes(inspection: &Inspection) -> Option<Chart> {
    let counts = &inspection.file_sizes;
    let (first, last, most) = (counts.keys().next()?, counts.keys().next_back()?, counts.values().max()?);
    let bar = |power: u32| {
        let count = counts.get(&(1 << power)).copied().unwrap_or(0);
        Bar {
            label: format!("from {}", show_size(1 << power)),
            span: (0.0, count as f64 / *most as f64),
            note: count.to_string(),
        }
    };
    let title = format!("File sizes; the target is {}", show_size(inspection.health.target_size));
    Some(Chart { title, bars: (first.ilog2()..=last.ilog2()).map(bar).collect() })
}

fn skew(inspection: &Inspection) -> Option<Chart> {
    let partitions = &inspection.partitions;
    let (largest, median) =
        (partitions.first()?.bytes.max(1) as f64, partitions[partitions.len() / 2].bytes.max(1) as f64);
    let bars = partitions.iter().take(BARS).map(|partition| Bar {
        label: partition.name.clone(),
        span: (0.0, partition.bytes as f64 / largest),
        note: format!("{} in {} files", show_size(partition.bytes), partition.files),
    });
    let title = format!(
        "The largest of {} partitions; the first is {:.1} times the median",
        partitions.len(),
        largest / median
    );
    Some(Chart { title, bars: bars.collect() })
}

fn overlap(key: &KeySpans) -> Chart {
    let shown = key.files.iter().enumerate().step_by(key.files.len().div_ceil(BARS).max(1));
    Chart {
        title: format!(
            "Ranges of {}; a point query reads {:.1} of {} files, and {:.1} at best",
            key.column,
            key.depth,
            key.files.len(),
            key.ideal_depth
        ),
        bars: shown
            .map(|(index, span)| Bar { label: format!("file {}", index + 1), span: *span, note: String::new() })
            .collect(),
    }
}

impl Page {
    fn of(inspection: &Inspection) -> Self {
        let health = &inspection.health;
        let advice = health.needs.iter().map(|need| match need.cost {
            0 => format!("{}: {}", need.chore.name(), need.effect),
            cost => format!("{}: {}; it rewrites {}", need.chore.name(), need.effect, show_size(cost)),
        });
        let healthy = health.needs.is_empty().then(|| "Nothing: the table is healthy.".into());
        Self {
            title: format!("{}, version {}", health.table, health.version),
            facts: format!(
                "{} in {} files, {} of them small; {} deleted rows; {} commits since a checkpoint; {} to reclaim",
                show_size(health.bytes),
                health.files,
                health.small_files,
                health.deleted_rows,
                health.log_commits,
                show_size(health.reclaimable_bytes)
            ),
            charts: [sizes(inspection), skew(inspection)]
                .into_iter()
                .flatten()
                .chain(inspection.spans.iter().map(overlap))
                .collect(),
            advice: advice.chain(healthy).collect(),
        }
    }
}

pub fn run(session: &Session, table: &str, by: Option<&str>, html: Option<PathBuf>, common: &Common) -> Result<()> {
    if common.format == Format::Csv || common.output.is_some() {
        fail!(Request, "inspect has no rows to write; use --format json, or --html FILE");
    }
    let inspection = inspect(session, table, by)?;
    let text = match (html, common.format) {
        (Some(file), _) => {
            let written = std::fs::write(&file, Page::of(&inspection).html());
            return written
                .map_err(|error| Error::new(Kind::Request, format!("cannot write {}: {error}", file.display())));
        }
        (None, Format::Json) => serde_json::to_string(&inspection)? + "\n",
        (None, _) => Page::of(&inspection).text(),
    };
    crate::output::write(text.as_bytes())
}
