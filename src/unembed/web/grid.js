/** Draws heat maps, and the shades and legends that they share with texts. */

import { el } from "./dom.js";

/** @typedef {import("./dom.js").Child} Child */
/** @typedef {{content?: Child, heat: number, title: string, kind?: string}} Cell Its `heat` is from −1 to 1. */

/**
 * Shades an element: blue for a heat above zero, and orange for one below.
 *
 * @template {HTMLElement} E
 * @param {E} element
 * @param {number} heat
 */
export function shade(element, heat) {
  element.classList.add("heat");
  element.classList.toggle("cold", heat < 0);
  element.style.setProperty("--heat", Math.min(1, Math.abs(heat)).toFixed(3));
  return element;
}

/** Returns the function that gives each of these values its heat, with the largest at ±1. @param {number[]} values */
export function scaleOf(values) {
  const largest = values.reduce((most, value) => Math.max(most, Math.abs(value)), 0) || 1;
  return (/** @type {number} */ value) => value / largest;
}

/**
 * @param {string} title
 * @param {[string, number][]} steps Each is a label and its heat.
 */
export function heatLegend(title, steps) {
  const swatches = steps.map(([label, heat]) => shade(el("span", { class: "swatch" }, label), heat));
  return el("p", { class: "legend" }, el("span", {}, title), swatches);
}

/** The legend for shares whose heat is their square root, which keeps small ones visible. @param {string} title */
export function shareLegend(title) {
  return heatLegend(
    title,
    [1, 10, 30, 60, 100].map((share) => [`${share}%`, Math.sqrt(share / 100)]),
  );
}

/**
 * Draws a heat map. With `onChoose`, a cell can be chosen with the mouse or the arrow keys.
 *
 * @param {object} grid
 * @param {string} grid.label
 * @param {string} [grid.kind] A class for the table.
 * @param {Child[]} grid.columns The first heads the rows' names.
 * @param {{name: Child, cells: (Cell | undefined)[]}[]} grid.rows
 * @param {[number, number]} [grid.chosen] A row and a column.
 * @param {(row: number, column: number) => void} [grid.onChoose]
 */
export function drawGrid({ label, kind = "", columns, rows, chosen, onChoose }) {
  const cells = rows.map((row) =>
    row.cells.map((cell) =>
      cell ? shade(el("td", { title: cell.title, class: cell.kind }, cell.content), cell.heat) : el("td"),
    ),
  );
  const header = columns.map((name) => el("th", { scope: "col" }, name));
  const body = el("tbody");
  for (const [i, { name }] of rows.entries()) body.append(el("tr", {}, el("th", { scope: "row" }, name), cells[i]));
  const table = el(
    "table",
    { class: `grid ${kind}`, "aria-label": label },
    el("thead", {}, el("tr", {}, header)),
    body,
  );
  if (onChoose && chosen) makeChoosable(table, cells, chosen, onChoose);
  return el("div", { class: "scrolls", tabindex: onChoose ? null : 0 }, table);
}

/**
 * @param {HTMLElement} table
 * @param {HTMLElement[][]} cells
 * @param {[number, number]} chosen
 * @param {(row: number, column: number) => void} onChoose
 */
function makeChoosable(table, cells, chosen, onChoose) {
  let [row, column] = chosen;
  const mark = (/** @type {boolean} */ isChosen) =>
    Object.assign(cells[row][column], { ariaSelected: String(isChosen), tabIndex: isChosen ? 0 : -1 });
  /** @param {number} toRow @param {number} toColumn */
  const choose = (toRow, toColumn) => {
    if (!cells[toRow]?.[toColumn]?.title) return false;
    mark(false);
    [row, column] = [toRow, toColumn];
    mark(true).focus();
    onChoose(row, column);
    return true;
  };
  table.role = "grid";
  mark(true);
  table.addEventListener("click", ({ target }) => {
    const cell = /** @type {Element} */ (target).closest("td");
    if (cell) choose(/** @type {HTMLTableRowElement} */ (cell.parentElement).sectionRowIndex, cell.cellIndex - 1);
  });
  table.addEventListener("keydown", (event) => {
    const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!step) return;
    event.preventDefault();
    for (let far = 1; cells[row + far * step[0]]?.[column + far * step[1]]; far++) {
      if (choose(row + far * step[0], column + far * step[1])) break; // Empty cells are skipped.
    }
  });
}
