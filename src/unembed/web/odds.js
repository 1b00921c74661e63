/** Draws a short list of tokens with their probabilities, and plain tables and figures. */

import { el } from "./dom.js";
import { percent } from "./format.js";
import { bar, chip } from "./tokens.js";

/** @typedef {import("./dom.js").Child} Child */

/**
 * Draws a table whose cells are elements or text. A title that starts with `>` heads a column of numbers.
 *
 * @param {string[]} titles
 * @param {(Child | Child[])[][]} rows
 */
export function drawTable(titles, rows, kind = "") {
  const classes = titles.map((title) => (title.startsWith(">") ? "number" : null));
  const header = titles.map((title, i) => el("th", { scope: "col", class: classes[i] }, title.replace(/^>/, "")));
  const body = el("tbody");
  for (const row of rows) {
    const cells = row.map((content, i) => el("td", { class: classes[i] }, content));
    body.append(el("tr", {}, cells));
  }
  const head = titles.some((title) => title.length > 1) && el("thead", {}, el("tr", {}, header));
  return el("table", { class: `list ${kind}` }, head, body);
}

/**
 * Draws each candidate once, with a bar. Those from a changed model have a second bar, for what they had before.
 *
 * @param {(import("./types.js").Candidate & {prob_before?: number})[]} candidates
 * @param {number} [chosenId]
 */
export function drawOdds(candidates, chosenId) {
  const unique = [...new Map(candidates.map((each) => [each.id, each])).values()];
  const rows = unique.map(({ id, token, logprob, prob_before: before }) => {
    const name = id === chosenId ? el("mark", {}, chip(token)) : chip(token);
    const prob = Math.exp(logprob);
    if (before === undefined)
      return [name, bar(prob, id === chosenId || chosenId === undefined ? "" : "muted"), percent(prob)];
    return [name, [bar(before, "muted"), bar(prob)], el("span", { class: "label" }, percent(before)), percent(prob)];
  });
  return drawTable(rows[0].length > 3 ? ["", "", ">Before", ">After"] : ["", "", ">"], rows, "odds");
}

/** Draws a row of large numbers. @param {[string, string, string?][]} figures Each is a value, a name and a hint. */
export function drawFigures(figures) {
  const items = figures.map(([value, name, title]) => el("div", { title }, el("dt", {}, name), el("dd", {}, value)));
  return el("dl", { class: "stats" }, items);
}
