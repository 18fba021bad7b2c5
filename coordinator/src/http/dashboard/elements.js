// Builds the page from nodes. Strings always become text nodes, so no user's text is read as markup.

function filled(node, attributes, children) {
  // The content security policy allows styles through the object model only.
  const { style = {}, ...others } = attributes;
  Object.assign(node.style, style);
  for (const [name, value] of Object.entries(others)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child !== null));
  return node;
}

export const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const heading = (...children) => html("h2", {}, ...children);

export const quiet = (text) => html("p", { class: "quiet" }, text);

export const badge = (state, text = state) => html("span", { class: `state ${state}` }, text);

// `columns` maps each heading to a function of a row.
export function table(rows, columns) {
  const head = Object.keys(columns).map((name) => html("th", {}, name));
  const cells = (row) => Object.values(columns).map((cell) => html("td", {}, cell(row)));
  return html("table", {}, html("tr", {}, head), rows.map((row) => html("tr", {}, cells(row))));
}

export const count = (number) => number.toLocaleString("en");

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${["KiB", "MiB", "GiB", "TiB"][power - 1]}` : `${bytes} B`;
}

export function duration(seconds) {
  if (seconds < 60) return `${seconds.toFixed(seconds < 10 ? 2 : 0)} s`;
  const minutes = Math.floor(seconds / 60);
  return minutes < 60 ? `${minutes} min ${Math.floor(seconds % 60)} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}
