//! `/metrics`, in Prometheus's text format. No label holds a user's text, so none needs escaping.

use crate::cluster::{Monitor, WorkerStatus, logbook};
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use dredge_common::network::VERSION;
use dredge_proto::api::State::{Cancelled, Failed, Queued, Running, Succeeded};

fn family(name: &str, help: &str, samples: &[(String, f64)]) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let samples: String = samples.iter().map(|(labels, value)| format!("{name}{labels} {value}\n")).collect();
    format!("# HELP {name} {help}\n# TYPE {name} {kind}\n{samples}")
}

fn single(name: &str, help: &str, value: f64) -> String {
    family(name, help, &[(String::new(), value)])
}

fn labelled(label: &str, value: &str, count: u64) -> (String, f64) {
    (format!("{{{label}=\"{value}\"}}"), count as f64)
}

pub async fn page(State(monitor): State<Monitor>) -> impl IntoResponse {
    let (status, totals) = (monitor.status(), logbook::totals());
    let of_workers = |each: fn(&WorkerStatus) -> f64| status.workers.iter().map(each).fold(0.0, |sum, one| sum + one);
    let jobs = |state| status.jobs.iter().filter(move |job| job.state() == state);
    let unfinished = [Queued, Running].map(|state| labelled("state", &state.name(), jobs(state).count() as u64));
    let ended = [Succeeded, Failed, Cancelled]
        .map(|state| labelled("state", &state.name(), totals.jobs.get(&state).copied().unwrap_or(0)));
    let attempts = [("succeeded", totals.good_attempts), ("failed", totals.failed_attempts)]
        .map(|(result, count)| labelled("result", result, count));
    let longest_wait = jobs(Queued).map(|job| job.seconds).fold(0.0, f64::max);
    let families = [
        family("dredge_build_info", "The release.", &[labelled("version", VERSION, 1)]),
        single("dredge_leader", "1 if this coordinator leads.", u8::from(status.is_leader).into()),
        family("dredge_jobs", "Unfinished jobs.", &unfinished),
        family("dredge_jobs_ended_total", "Jobs that ended under this process.", &ended),
        single("dredge_oldest_queued_job_seconds", "Age of the oldest job that is queued.", longest_wait),
        single("dredge_task_backlog", "Tasks that wait or run, and at least one a job.", status.backlog as f64),
        single("dredge_tasks_running", "Tasks on workers.", of_workers(|worker| worker.running as f64)),
        family("dredge_task_attempts_total", "Attempts at tasks that have ended.", &attempts),
        single("dredge_workers", "Workers that have joined.", status.workers.len() as f64),
        single("dredge_worker_slots", "Slots of all workers.", of_workers(|worker| worker.slots as f64)),
        single("dredge_worker_memory_bytes", "The --memory of all workers.", of_workers(|worker| worker.memory as f64)),
    ];
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], families.concat())
}
