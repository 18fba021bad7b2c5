//! The JSON API. Its fields are public: add to them, and change none.

use crate::cluster::{JobDetail, Monitor, Status, TaskAttempt, WorkerStatus};
use crate::job::{JobResult, now};
use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use dredge_common::network::VERSION;
use dredge_proto::api::submit_request::Command;
use dredge_proto::api::{self, event};
use serde_json::{Value, json};

type Refusal = (StatusCode, Json<Value>);

pub fn refusal(code: StatusCode, message: &str) -> Refusal {
    (code, Json(json!({"error": message})))
}

/// An empty list from a standby would pass for an idle cluster.
fn as_leader(monitor: &Monitor) -> Result<Status, Refusal> {
    let status = monitor.status();
    let leader = status.leader.as_ref().map(|url| format!("; {url} does")).unwrap_or_default();
    match status.is_leader {
        true => Ok(status),
        false => Err(refusal(StatusCode::SERVICE_UNAVAILABLE, &format!("this coordinator does not lead{leader}"))),
    }
}

fn summary(job: &api::Job) -> Value {
    let progress = |at: &api::Progress| json!({"phase": at.phase, "bytes_done": at.done, "bytes_total": at.total});
    json!({
        "job_id": job.id,
        "state": job.state().name(),
        "command": job.description,
        "submitted_at_ms": job.submitted_at_ms,
        "seconds": job.seconds,
        "progress": job.progress.as_ref().map(progress),
        "exit_code": job.final_exit_code(),
        "error": Some(&job.error).filter(|error| !error.is_empty()),
    })
}

/// With the columns that `--format json` prints.
fn result_row(text: &str) -> dredge_common::Result<Value> {
    let mut writer = arrow::json::WriterBuilder::new()
        .with_explicit_nulls(true)
        .build::<_, arrow::json::writer::LineDelimited>(Vec::new());
    writer.write(&serde_json::from_str::<JobResult>(text)?.to_batch()?)?;
    Ok(serde_json::from_slice(&writer.into_inner())?)
}

/// Ballista's own count leaves out the attempts whose worker was lost.
fn timeline(attempts: &[TaskAttempt]) -> Vec<Value> {
    let mut counts = std::collections::HashMap::new();
    let describe = |attempt: &TaskAttempt| {
        json!({
            "stage_task": attempt.task,
            "attempt": *counts.entry(attempt.task.clone()).and_modify(|count| *count += 1).or_insert(1),
            "worker": attempt.worker,
            "started_at_ms": attempt.started_ms,
            "ended_at_ms": attempt.ended_ms,
            "error": attempt.error,
        })
    };
    attempts.iter().map(describe).collect()
}

fn detail(JobDetail { job, request, events, attempts }: JobDetail) -> Value {
    let (mut results, mut warnings) = (Vec::new(), Vec::new());
    for kind in events.into_iter().filter_map(|event| event.kind) {
        match kind {
            event::Kind::Result(text) => results.extend(result_row(&text).ok()),
            event::Kind::Warning(text) => warnings.push(text),
            event::Kind::Restarted(_) => (results, warnings) = Default::default(),
            _ => {}
        }
    }
    let mut detail = summary(&job);
    if let Some(Command::Sql(script)) = &request.command {
        detail["command"] = json!(script);
    }
    detail["results"] = results.into();
    detail["warnings"] = warnings.into();
    detail["attempts"] = timeline(&attempts).into();
    detail["graph"] = json!(crate::pipeline::graph(&request));
    detail
}

pub async fn cluster(State(monitor): State<Monitor>) -> Json<Value> {
    let status = monitor.status();
    let worker = |worker: &WorkerStatus| {
        json!({
            "id": worker.id,
            "address": worker.address,
            "slots": worker.slots,
            "running": worker.running,
            "memory_bytes": worker.memory,
        })
    };
    Json(json!({
        "version": VERSION,
        "now_ms": now(),
        "is_leader": status.is_leader,
        "leader": status.leader,
        "backlog": status.backlog,
        "workers": status.workers.iter().map(worker).collect::<Vec<_>>(),
    }))
}

pub async fn jobs(State(monitor): State<Monitor>) -> Result<Json<Value>, Refusal> {
    Ok(Json(json!({"jobs": as_leader(&monitor)?.jobs.iter().rev().map(summary).collect::<Vec<_>>()})))
}

pub async fn job(State(monitor): State<Monitor>, Path(id): Path<String>) -> Result<Json<Value>, Refusal> {
    let Some(job) = monitor.job(&id) else {
        as_leader(&monitor)?;
        return Err(refusal(StatusCode::NOT_FOUND, &format!("this coordinator knows no job '{id}'")));
    };
    // A pipeline's graph parses its SQL, which needs a session's stack.
    let (sender, receiver) = tokio::sync::oneshot::channel();
    let _ = std::thread::Builder::new().stack_size(crate::STACK_BYTES).spawn(|| sender.send(detail(job)).is_ok());
    receiver.await.map(Json).map_err(|_| refusal(StatusCode::INTERNAL_SERVER_ERROR, "cannot describe the job"))
}
