"use strict";
// Only one page of rows is ever in the document, and every cell is set as text.
const PAGE = 100, STATUS = 1, COMMAND = 5;
const byId = (id) => document.getElementById(id);
const rows = JSON.parse(byId("rows").textContent).map((cells) => ({
  cells,
  text: cells.slice(0, COMMAND).join("\n").toLowerCase(),
}));
let matching = rows, first = 0;

function cell(text, column) {
  const inner = document.createElement(column === COMMAND ? "code" : "span");
  inner.textContent = text;
  if (column === STATUS) inner.className = "status " + text;
  const outer = document.createElement("td");
  outer.append(inner);
  return outer;
}

function show(from) {
  first = from;
  const page = matching.slice(first, first + PAGE);
  byId("problems").tBodies[0].replaceChildren(...page.map((row) => {
    const line = document.createElement("tr");
    line.append(...row.cells.map(cell));
    return line;
  }));
  const [start, end, total] = [first + 1, first + page.length, matching.length].map((n) => n.toLocaleString("en"));
  byId("shown").textContent = page.length ? `${start} to ${end} of ${total}` : "No files";
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + PAGE >= matching.length;
}

function filter() {
  const words = byId("filter").value.toLowerCase().split(/\s+/), status = byId("status").value;
  matching = rows.filter((row) => (!status || row.cells[STATUS] === status) && words.every((word) => row.text.includes(word)));
  show(0);
}

const headers = [...byId("problems").tHead.rows[0].cells].slice(0, COMMAND);
headers.forEach((header, column) => header.addEventListener("click", () => {
  const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  headers.forEach((other) => other.removeAttribute("aria-sort"));
  header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  rows.sort(({ cells: a }, { cells: b }) => sign * ((a[column] > b[column]) - (a[column] < b[column])));
  filter();
}));
byId("filter").addEventListener("input", filter);
byId("status").addEventListener("change", filter);
byId("previous").addEventListener("click", () => show(first - PAGE));
byId("next").addEventListener("click", () => show(first + PAGE));
filter();
