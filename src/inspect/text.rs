//! A page for a terminal.

use super::{Bar, Chart, Page};

const WIDTH: usize = 40;

/// Names come from the table, and must not steer the terminal.
fn plain(text: &str) -> String {
    text.replace(char::is_control, "?")
}

fn drawn((start, end): (f64, f64)) -> String {
    let first = ((start * WIDTH as f64) as usize).min(WIDTH - 1);
    let last = ((end * WIDTH as f64).ceil() as usize).max(first + usize::from(end > 0.0));
    (0..WIDTH).map(|cell| if (first..last).contains(&cell) { '█' } else { '·' }).collect()
}

fn chart(chart: &Chart) -> String {
    let width = chart.bars.iter().map(|bar| bar.label.chars().count()).max().unwrap_or(0).min(200);
    let line = |bar: &Bar| {
        format!("  {:>width$} {} {}", plain(&bar.label), drawn(bar.span), bar.note).trim_end().to_string() + "\n"
    };
    format!("\n{}\n{}", plain(&chart.title), chart.bars.iter().map(line).collect::<String>())
}

impl Page {
    pub fn text(&self) -> String {
        let advice: String = self.advice.iter().map(|line| format!("  {line}\n")).collect();
        let charts: String = self.charts.iter().map(chart).collect();
        format!("{}\n{}\n{charts}\nWhat would help\n{advice}", plain(&self.title), self.facts)
    }
}
