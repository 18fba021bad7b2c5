// A pipeline's tables, each to the right of its inputs.

import { heading, svg } from "./elements.js";

const [WIDTH, HEIGHT, GAP_X, GAP_Y, NAME_CHARS] = [180, 48, 56, 16, 20];

// The nodes come after their inputs. A line that passes a column takes a row there, so that it runs behind no table.
function layout(nodes) {
  const routes = new Map();
  const taken = [];
  const place = (column) => {
    const row = taken[column] ?? 0;
    taken[column] = row + 1;
    return { column, x: 1 + column * (WIDTH + GAP_X), y: 1 + row * (HEIGHT + GAP_Y) };
  };
  const lines = [];
  for (const node of nodes) {
    const own = place(Math.max(-1, ...node.inputs.map((input) => routes.get(input)[0].column)) + 1);
    routes.set(node.name, [own]);
    for (const route of node.inputs.map((input) => routes.get(input))) {
      while (route.at(-1).column < own.column - 1) route.push(place(route.at(-1).column + 1));
      lines.push([...route.filter(({ column }) => column < own.column), own]);
    }
  }
  return { routes, lines, width: taken.length * (WIDTH + GAP_X) - GAP_X + 2, height: Math.max(...taken) * (HEIGHT + GAP_Y) - GAP_Y + 2 };
}

function edge(places) {
  const middle = ({ y }) => y + HEIGHT / 2;
  const bend = (to, index) => `C${to.x - GAP_X / 2} ${middle(places[index])} ${to.x - GAP_X / 2} ${middle(to)} ${to.x} ${middle(to)}`;
  const bends = places.slice(1).map(bend).join(` h${WIDTH} `);
  return svg("path", { d: `M${places[0].x + WIDTH} ${middle(places[0])} ${bends} m-6 -4 l6 4 l-6 4` });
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
  const { routes, lines, width, height } = layout(nodes);
  const edges = lines.map(edge);
  const boxes = nodes.map((node) => box(node, routes.get(node.name)[0], results, error));
  return [heading("Pipeline"), svg("svg", { width, height, role: "img", "aria-label": "The pipeline's tables" }, edges, boxes)];
}
