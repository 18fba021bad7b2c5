// Polls the JSON API, and draws the cluster, or the job that the address names after its #.

import { badge, count, duration, heading, html, quiet, size, table } from "./elements.js";
import { graph } from "./graph.js";
import { failures, timeline } from "./timeline.js";

const POLL_MS = 1000;
const PATIENCE_MS = 10000;
const LISTED_ROWS = 100;

const element = (id) => document.getElementById(id);
const isOver = (job) => job.exit_code !== null;

async function get(path) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(`api/v1/${path}`, { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({ error: response.statusText }));
  throw Object.assign(new Error(error), { status: response.status });
}

function progress({ progress }) {
  if (!progress?.bytes_total) return html("span", { class: "quiet" }, progress?.phase ?? "");
  const { phase, bytes_done: value, bytes_total: max } = progress;
  return html("span", {}, html("progress", { value, max }), `${phase}, ${size(value)} of ${size(max)}`);
}

function figures(cluster, running, queued) {
  const sum = (field) => cluster.workers.reduce((total, worker) => total + worker[field], 0);
  const all = {
    "Running jobs": running,
    "Queued jobs": queued,
    "Task backlog": count(cluster.backlog),
    Workers: cluster.workers.length,
    "Busy slots": `${sum("running")} of ${sum("slots")}`,
  };
  return Object.entries(all).map(([name, value]) => html("div", { class: "figure" }, html("span", { class: "quiet" }, name), html("b", {}, value)));
}

function jobList(title, jobs) {
  if (!jobs.length) return [heading(title), quiet("None.")];
  const command = (job) => [
    html("div", { class: "long code" }, job.command),
    job.error && html("div", { class: "long failed" }, job.error.split("\n")[0]),
  ];
  const columns = {
    Job: (job) => html("a", { href: `#${encodeURIComponent(job.job_id)}` }, job.job_id),
    State: (job) => badge(job.state),
    Command: command,
    ...(isOver(jobs[0]) ? { Submitted: (job) => new Date(job.submitted_at_ms).toLocaleString() } : { Progress: progress }),
    Time: (job) => duration(job.seconds),
  };
  return [heading(title), table(jobs, columns)];
}

function workerList(workers) {
  const columns = {
    Address: (worker) => html("code", {}, worker.address),
    Identity: (worker) => html("code", {}, worker.id),
    Slots: (worker) => [html("progress", { value: worker.running, max: worker.slots }), `${worker.running} of ${worker.slots}`],
    Memory: (worker) => size(worker.memory_bytes),
  };
  return [heading("Workers"), workers.length ? table(workers, columns) : quiet("None has joined, so jobs wait.")];
}

function jobCard(job) {
  const ending = isOver(job) ? `exit code ${job.exit_code}` : progress(job);
  return [
    heading(html("a", { href: "#" }, "Jobs"), ` / ${job.job_id}`),
    html("p", {}, badge(job.state), `${new Date(job.submitted_at_ms).toLocaleString()} · ${duration(job.seconds)} · `, ending),
    html("pre", {}, job.command),
    ...(job.error ? [html("pre", { class: "failed" }, job.error)] : []),
    ...job.warnings.slice(-LISTED_ROWS).map((warning) => html("p", { class: "long retried" }, `warning: ${warning}`)),
  ];
}

function resultList(results) {
  const columns = {
    Operation: (result) => result.operation,
    Table: (result) => html("div", { class: "long code" }, result.table),
    Version: (result) => result.version ?? (result.dry_run ? "dry run" : "unchanged"),
    Inserted: (result) => count(result.num_inserted_rows),
    Updated: (result) => count(result.num_updated_rows),
    Deleted: (result) => count(result.num_deleted_rows),
    Files: (result) => `+${count(result.files_added)} −${count(result.files_removed)}`,
    Written: (result) => size(result.bytes_written),
    Time: (result) => duration(result.seconds),
  };
  return results.length ? [heading("Results"), table(results.slice(-LISTED_ROWS), columns)] : [];
}

// Each section's drawing function and its arguments, by the section's id.
async function sections(cluster, id) {
  const { workers } = cluster;
  if (id) {
    const job = await get(`jobs/${id}`);
    const isBusy = job.attempts.some((attempt) => attempt.ended_at_ms === null);
    const names = workers.map(({ id, address }) => ({ id, address }));
    return {
      job: [jobCard, job],
      graph: [graph, job.graph, job.results, job.error],
      timeline: [timeline, job.attempts, names, isBusy ? cluster.now_ms : 0],
      failures: [failures, job.attempts.filter((attempt) => attempt.error !== null), names],
      results: [resultList, job.results],
    };
  }
  const { jobs } = await get("jobs");
  const howMany = (state) => jobs.filter((job) => job.state === state).length;
  return {
    figures: [figures, cluster, howMany("running"), howMany("queued")],
    queue: [jobList, "Queue", jobs.filter((job) => !isOver(job)).reverse()],
    workers: [workerList, workers],
    finished: [jobList, "Finished", jobs.filter(isOver).slice(0, LISTED_ROWS)],
  };
}

// A section is drawn again only when its data changes, so that text in it can be selected.
const drawn = new Map();

function draw(wanted) {
  for (const section of document.querySelectorAll("section, #figures")) {
    const [render, ...data] = wanted[section.id] ?? [() => []];
    const key = JSON.stringify(data);
    if (drawn.get(section) !== key) section.replaceChildren(...render(...data));
    drawn.set(section, key);
  }
}

function noticeOf(error) {
  if (error.status === 401) return sessionStorage.getItem("token") ? "That is not the token." : "";
  return error.status ? error.message : `Lost contact with the coordinator: ${error.message}. What is shown may be stale.`;
}

async function refresh() {
  const address = location.hash;
  let failure = null;
  try {
    const cluster = await get("cluster");
    element("role").textContent = `${cluster.version} · ${cluster.is_leader ? `leading at ${cluster.leader}` : "standing by"}`;
    const wanted = await sections(cluster, address.slice(1).replaceAll("/", "%2F"));
    if (address === location.hash) draw(wanted);
  } catch (error) {
    failure = error;
    if (error.status) draw({});
  }
  element("login").hidden = failure?.status !== 401;
  element("notice").textContent = failure ? noticeOf(failure) : "";
  element("notice").hidden = !element("notice").textContent;
}

element("login").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header can hold only ASCII, and so can a token.
  sessionStorage.setItem("token", element("token").value.trim().replace(/[^!-~]/g, "?"));
  element("token").value = "";
  refresh();
});
addEventListener("hashchange", refresh);

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
