//! Logs on standard error, as text or as one JSON object a line.
//!
//! An event carries the fields of the spans around it, such as a job's id. Notes are the lines that a
//! command addresses to its user: they show at every level, and as text they stay bare.

use crate::progress;
use clap::ValueEnum;
use serde_json::{Map, Value, json};
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::LookupSpan;

const NOTE: &str = "dredge::note";

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    /// One object for each event, on a line of its own
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogLevel {
    Warn,
    /// Also the start and end of each job, and the end of each task
    Info,
    /// Also the start of each task
    Debug,
}

pub fn start(format: LogFormat, level: Option<LogLevel>, is_server: bool) {
    let level = match level {
        Some(LogLevel::Debug) => Level::DEBUG,
        Some(LogLevel::Info) => Level::INFO,
        None if is_server || format == LogFormat::Json => Level::INFO,
        Some(LogLevel::Warn) | None => Level::WARN,
    };
    // This fails only if it is called twice.
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Lines { format, level }));
}

pub fn note(text: &str) {
    tracing::info!(target: NOTE, "{text}");
}

pub fn warning(text: &str) {
    tracing::warn!(target: NOTE, "{text}");
}

/// The last line of a command, or of an entry at the prompt, that failed.
pub fn failure(error: &dredge_common::Error, job_id: Option<&str>) {
    tracing::error!(target: NOTE, job_id, exit_code = error.kind.exit_code(), "{error}");
}

#[derive(Default)]
struct Fields(Map<String, Value>);

impl Fields {
    fn set(&mut self, field: &Field, value: impl Into<Value>) {
        self.0.insert(field.name().into(), value.into());
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn std::fmt::Debug) {
        self.set(field, format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.set(field, (value * 1000.0).round() / 1000.0);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, value);
    }
}

struct Lines {
    format: LogFormat,
    level: Level,
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Lines {
    fn enabled(&self, metadata: &Metadata, _: Context<S>) -> bool {
        metadata.target().starts_with("dredge")
            && (metadata.is_span() || metadata.target() == NOTE || *metadata.level() <= self.level)
    }

    fn on_new_span(&self, attributes: &Attributes, id: &Id, context: Context<S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_event(&self, event: &Event, context: Context<S>) {
        let mut fields = Fields::default();
        // The outermost span comes last and wins, so a cluster's job has one id in all its lines.
        for span in context.event_scope(event).into_iter().flatten() {
            fields.0.extend(span.extensions().get::<Fields>().map(|own| own.0.clone()).unwrap_or_default());
        }
        event.record(&mut fields);
        let message = fields.0.shift_remove("message").unwrap_or_default();
        let (message, level) = (message.as_str().unwrap_or_default(), *event.metadata().level());
        progress::write_line(&match self.format {
            LogFormat::Json => as_json(level, message, fields),
            LogFormat::Text if event.metadata().target() == NOTE => as_text(level, message, Fields::default()),
            LogFormat::Text => as_text(level, message, fields),
        });
    }
}

fn as_json(level: Level, message: &str, fields: Fields) -> String {
    let mut time = String::new();
    let _ = SystemTime.format_time(&mut Writer::new(&mut time));
    let mut line = json!({"time": time, "level": level.as_str().to_lowercase(), "message": message});
    fields.0.into_iter().for_each(|(name, value)| line[name] = value);
    line.to_string()
}

fn as_text(level: Level, message: &str, fields: Fields) -> String {
    let is_bare = |text: &str| !text.is_empty() && text.chars().all(|c| c.is_ascii_graphic() && c != '"');
    let pairs = fields.0.iter().map(|(name, value)| match value.as_str().filter(|text| is_bare(text)) {
        Some(text) => format!(" {name}={text}"),
        None => format!(" {name}={value}"),
    });
    let opening = match level {
        Level::ERROR => "error: ",
        Level::WARN => "warning: ",
        _ => "",
    };
    format!("{opening}{message}{}", pairs.collect::<String>())
}
