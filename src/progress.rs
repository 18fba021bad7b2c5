//! Standard error: notes, and a progress bar if it is a terminal.

use dredge_common::control::Control;
use indicatif::{ProgressBar, ProgressStyle};
use std::io::{IsTerminal, Write};
use std::sync::Arc;
use std::time::Duration;

const MEASURED: &str = "{msg} [{wide_bar}] {binary_bytes}/{binary_total_bytes}, {binary_bytes_per_sec}, {eta} left";

/// A closed standard error is no reason to fail.
pub fn note(text: &str) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

#[derive(Clone)]
pub struct Display(Option<(ProgressBar, Arc<Control>)>);

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ")
}

impl Display {
    pub fn start(control: &Arc<Control>) -> Self {
        if !std::io::stderr().is_terminal() {
            return Self(None);
        }
        let display = Self(Some((ProgressBar::new(0).with_style(style("")), control.clone())));
        let shown = display.clone();
        std::thread::spawn(move || {
            loop {
                shown.draw();
                std::thread::sleep(Duration::from_millis(50));
            }
        });
        display
    }

    fn draw(&self) {
        let Some((bar, control)) = &self.0 else { return };
        let progress = control.progress();
        if bar.message() != progress.phase {
            bar.set_style(style(if progress.total > 0 { MEASURED } else { "{msg}" }));
            bar.reset();
            bar.set_message(progress.phase.clone());
        }
        if !progress.phase.is_empty() {
            bar.set_length(progress.total);
            bar.set_position(progress.done);
        }
    }

    pub fn clear(&self) {
        if let Some((bar, _)) = self.0.as_ref().filter(|(bar, _)| !bar.is_finished()) {
            bar.finish_and_clear();
        }
    }

    pub fn note(&self, text: &str) {
        match &self.0 {
            Some((bar, _)) => bar.suspend(|| note(text)),
            None => note(text),
        }
    }
}
