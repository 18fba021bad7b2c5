//! Standard error: lines, and below them a progress bar if it is a terminal.

use dredge_common::control::Control;
use indicatif::{ProgressBar, ProgressStyle};
use std::io::{IsTerminal, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

const MEASURED: &str = "{msg} [{wide_bar}] {binary_bytes}/{binary_total_bytes}, {binary_bytes_per_sec}, {eta} left";

/// The current phase's. It is finished once it has been cleared, and stays away until the next phase.
static BAR: Mutex<Option<ProgressBar>> = Mutex::new(None);

fn bar() -> MutexGuard<'static, Option<ProgressBar>> {
    BAR.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A closed standard error is no reason to fail.
pub fn write_line(text: &str) {
    let write = || _ = std::io::stderr().write_all(format!("{text}\n").as_bytes());
    match bar().as_ref().filter(|bar| !bar.is_finished()) {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

fn erase(bar: Option<&ProgressBar>) {
    if let Some(bar) = bar.filter(|bar| !bar.is_finished()) {
        bar.finish_and_clear();
    }
}

fn draw(control: &Control) {
    let mut bar = bar();
    let progress = control.progress();
    erase(bar.take_if(|bar| bar.message() != progress.phase).as_ref());
    if progress.phase.is_empty() {
        return;
    }
    let bar = bar.get_or_insert_with(|| {
        let style = ProgressStyle::with_template(if progress.total > 0 { MEASURED } else { "{msg}" });
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
        ProgressBar::new(0).with_style(style).with_message(progress.phase)
    });
    if !bar.is_finished() {
        bar.set_length(progress.total);
        bar.set_position(progress.done);
    }
}

/// Keeps the bar in step with `control`, until the process ends.
pub fn follow(control: Arc<Control>) {
    if std::io::stderr().is_terminal() {
        std::thread::spawn(move || {
            loop {
                draw(&control);
                std::thread::sleep(Duration::from_millis(50));
            }
        });
    }
}

/// Takes the bar away until the next phase.
pub fn clear() {
    erase(bar().as_ref());
}
