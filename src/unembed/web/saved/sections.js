/** Draws the parts of a saved result that are plain heat maps and tables. */

import { el, fill, keepingFocus, section } from "../dom.js";
import { count, fixed, percent, printable, signed } from "../format.js";
import { drawGrid, scaleOf } from "../grid.js";
import { bar, chip } from "../tokens.js";

/**
 * @typedef {Record<string, any>} Row A row of one of the result's tables. `x_se` is the standard error of `x_mean`.
 *
 * @typedef {object} Section
 * @property {string} title
 * @property {string} intro
 * @property {{columns: string[], rows: {name: string, cells: (import("../grid.js").Cell | null)[]}[]}} [map] Its
 *   cells' `heat` is the value itself, and not yet scaled.
 * @property {Row[]} rows
 * @property {string} bar The column that gets bars, if any.
 */

const FIRST_ROWS = 12;
const SHARES = /^(text_)?prob(_before)?$|^(recovered|agreement|weight)$/;
const WHOLE_NUMBERS = /^(id|rank|layer|head|position|expert|region|count|word_count)$/;
const CHANGES = /change$|^rise$/;

/** @param {string} name @param {number} value */
function numberText(name, value) {
  if (SHARES.test(name)) return name === "recovered" ? `${fixed(100 * value, 1)}%` : percent(value);
  if (WHOLE_NUMBERS.test(name)) return name === "id" ? String(value) : count(Math.round(value));
  return CHANGES.test(name) ? signed(value, 3) : fixed(value, 3);
}

/** @param {Row} row @param {string} column */
function cellOf(row, column) {
  const [value, name] = [row[column], column.replace(/_mean$/, "")];
  if (value === null || value === undefined)
    return el("td", { class: "number" }, name === "layer" && !row.part ? "embed" : "");
  if (typeof value !== "number") return el("td", {}, /^(token|text)$/.test(name) ? chip(value) : printable(value));
  const error = row[`${name}_se`];
  const margin =
    typeof error === "number" && el("span", { class: "label" }, ` ± ${numberText(name, error).replace("+", "")}`);
  return el("td", { class: "number" }, numberText(name, value), margin);
}

/** Draws a table that shows more rows when asked, and is sorted by the column whose title is clicked. @param {Section} part */
function drawRows({ rows: given, bar: barred }) {
  const columns = [...new Set(given.flatMap(Object.keys))].filter((name) => !name.endsWith("_se"));
  const shareOf = scaleOf(given.map((row) => row[barred] ?? 0));
  const element = el("div", { class: "stack" });
  let [rows, shown] = [given, given.length > 3 * FIRST_ROWS ? FIRST_ROWS : given.length];
  let [sortedBy, direction] = ["", 1];

  /** @param {string} name */
  function sort(name) {
    [sortedBy, direction] = [name, name === sortedBy ? -direction : -1];
    rows = given.toSorted((a, b) => direction * (Number(a[name] > b[name]) - Number(a[name] < b[name])));
    draw();
  }

  function showMore() {
    shown *= 10;
    draw();
  }

  function draw() {
    const titles = columns.flatMap((name) => {
      const order = name === sortedBy ? ["descending", "", "ascending"][direction + 1] : null;
      const button = el(
        "button",
        { "data-key": name, onclick: () => sort(name) },
        name.replace(/_mean$/, "").replaceAll("_", " "),
      );
      const kind = typeof given[0][name] === "string" ? null : "number";
      return [el("th", { scope: "col", class: kind, "aria-sort": order }, button), name === barred && el("td")];
    });
    const barOf = (/** @type {number} */ value) =>
      el("td", {}, bar(Math.abs(shareOf(value)), value < 0 ? "negative" : ""));
    const lines = rows.slice(0, shown).map((row) => {
      const cells = columns.flatMap((name) => [cellOf(row, name), name === barred && barOf(row[name] ?? 0)]);
      return el("tr", {}, cells);
    });
    const table = el("table", { class: "list rows" }, el("thead", {}, el("tr", {}, titles)), el("tbody", {}, lines));
    const more = el(
      "button",
      { "data-key": "more rows", onclick: showMore },
      `Show more of the ${count(rows.length)} rows`,
    );
    keepingFocus(element, () =>
      fill(element, el("div", { class: "scrolls" }, table), shown < rows.length && el("div", {}, more)),
    );
  }

  draw();
  return element;
}

/** @param {string} label @param {NonNullable<Section["map"]>} map */
function drawMap(label, { columns, rows }) {
  const heatOf = scaleOf(rows.flatMap(({ cells }) => cells.map((cell) => cell?.heat ?? 0)));
  const scaled = rows.map(({ name, cells }) => ({
    name,
    cells: cells.map((cell) => (cell ? { ...cell, heat: heatOf(cell.heat) } : undefined)),
  }));
  return drawGrid({ label, kind: columns.length > 18 ? "tight" : "", columns, rows: scaled });
}

/** @param {Section} part */
export function drawSection(part) {
  const { title, intro, map, rows } = part;
  return section(printable(title), printable(intro), map && drawMap(title, map), rows.length > 0 && drawRows(part));
}
