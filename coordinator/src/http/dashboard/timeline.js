// A job's attempts at tasks, by worker.

import { badge, count, duration, heading, html, quiet, table } from "./elements.js";

const DRAWN_ATTEMPTS = 3000;
const LISTED_FAILURES = 50;
const LEGEND = { succeeded: "done", running: "running", retried: "retry", failed: "failed" };

function stateOf(attempt) {
  if (attempt.error !== null) return "failed";
  if (attempt.attempt > 1) return "retried";
  return attempt.ended_at_ms === null ? "running" : "succeeded";
}

const nameOf = (id, workers) => workers.find((worker) => worker.id === id)?.address || `${id.slice(0, 8)} (gone)`;

// Deals attempts, in the order of their starts, to as few rows as keep them apart.
function lanes(attempts) {
  const rows = [];
  for (const attempt of attempts) {
    const free = rows.find((row) => (row.at(-1).ended_at_ms ?? Infinity) <= attempt.started_at_ms);
    if (free) free.push(attempt);
    else rows.push([attempt]);
  }
  return rows;
}

export function timeline(all, workers, now) {
  const attempts = all.slice(-DRAWN_ATTEMPTS);
  if (!attempts.length) return [];
  const endOf = (attempt) => attempt.ended_at_ms ?? Math.max(now, attempt.started_at_ms);
  const start = attempts[0].started_at_ms;
  const span = Math.max(start + 1, ...attempts.map(endOf)) - start;
  const bar = (attempt) => {
    const length = endOf(attempt) - attempt.started_at_ms;
    return html("div", {
      class: `attempt ${stateOf(attempt)}`,
      title: `${attempt.stage_task}, attempt ${attempt.attempt}, ${duration(length / 1000)}\n${attempt.error ?? ""}`.trim(),
      style: { left: `${(100 * (attempt.started_at_ms - start)) / span}%`, width: `${(100 * length) / span}%` },
    });
  };
  const row = (label, content) => html("div", { class: "worker" }, html("span", { class: "code" }, label), content);
  const rows = [...Map.groupBy(attempts, (attempt) => attempt.worker)].map(([id, own]) =>
    row(nameOf(id, workers), html("div", {}, lanes(own).map((lane) => html("div", { class: "lane" }, lane.map(bar))))),
  );
  const ticks = [0, 1, 2, 3, 4].map((quarter) => html("span", {}, duration((span * quarter) / 4000)));
  const key = Object.entries(LEGEND).map(([state, text]) =>
    badge(state, `${count(all.filter((attempt) => stateOf(attempt) === state).length)} ${text}`),
  );
  return [
    heading("Tasks by worker"),
    ...rows,
    row("", html("div", { class: "axis quiet" }, ticks)),
    html("p", {}, key),
    ...(all.length > attempts.length ? [quiet(`The last ${count(DRAWN_ATTEMPTS)} are drawn.`)] : []),
  ];
}

export function failures(failed, workers) {
  if (!failed.length) return [];
  return [
    heading("Failed attempts"),
    table(failed.slice(-LISTED_FAILURES), {
      Task: (attempt) => html("code", {}, attempt.stage_task),
      Attempt: (attempt) => attempt.attempt,
      Worker: (attempt) => html("code", {}, nameOf(attempt.worker, workers)),
      Error: (attempt) => html("div", { class: "long" }, attempt.error),
    }),
  ];
}
