// A pipeline's tables, each to the right of its inputs.

import { heading, svg } from "./elements.js";

const [WIDTH, HEIGHT, GAP_X, GAP_Y, NAME_CHARS] = [180, 48, 56, 16, 20];

// The nodes come after their inputs.
function layout(nodes) {
  const places = new Map();
  const taken = [];
  for (const node of nodes) {
    const column = Math.max(-1, ...node.inputs.map((input) => places.get(input).column)) + 1;
    const row = taken[column] ?? 0;
    taken[column] = row + 1;
    places.set(node.name, { column, x: 1 + column * (WIDTH + GAP_X), y: 1 + row * (HEIGHT + GAP_Y) });
  }
  return { places, width: taken.length * (WIDTH + GAP_X) - GAP_X + 2, height: Math.max(...taken) * (HEIGHT + GAP_Y) - GAP_Y + 2 };
}

function edge(from, to) {
  const [x1, y1, x2, y2] = [from.x + WIDTH, from.y + HEIGHT / 2, to.x, to.y + HEIGHT / 2];
  return svg("path", { d: `M${x1} ${y1} C${x1 + GAP_X / 2} ${y1} ${x2 - GAP_X / 2} ${y2} ${x2} ${y2} m-6 -4 l6 4 l-6 4` });
}

// A pipeline's error has a line for each table that failed, which opens with its name.
function stateOf(node, own, error) {
  if (error?.split("\n").some((line) => line.startsWith(`${node.name}: `))) return "failed";
  return own.length ? "succeeded" : "waiting";
}

function box(node, { x, y }, results, error) {
  const own = results.filter((result) => result.name === node.name);
  const state = stateOf(node, own, error);
  const note = state === "failed" ? state : own.findLast((result) => result.refresh && result.refresh !== "layout")?.refresh;
  const letters = [...node.name];
  return svg(
    "g",
    { class: `${node.kind} ${state}`, transform: `translate(${x} ${y})` },
    svg("title", {}, node.name),
    svg("rect", { width: WIDTH, height: HEIGHT, rx: 6 }),
    svg("text", { class: "name", x: 10, y: 20 }, letters.length > NAME_CHARS ? `${letters.slice(0, NAME_CHARS - 1).join("")}…` : node.name),
    svg("text", { x: 10, y: 37 }, note ? `${node.kind} · ${note}` : node.kind),
  );
}

export function graph(nodes, results, error) {
  if (!nodes.length) return [];
  const { places, width, height } = layout(nodes);
  const edges = nodes.flatMap((node) => node.inputs.map((input) => edge(places.get(input), places.get(node.name))));
  const boxes = nodes.map((node) => box(node, places.get(node.name), results, error));
  return [heading("Pipeline"), svg("svg", { width, height, role: "img", "aria-label": "The pipeline's tables" }, edges, boxes)];
}
