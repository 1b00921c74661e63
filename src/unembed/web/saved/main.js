/**
 * Draws the result that a saved file holds. `unembed/views/page.py` puts this module in that file with all that it
 * imports, so those may use only named imports, and may export only declarations.
 */

import { el, section } from "../dom.js";
import { counted, printable } from "../format.js";
import { drawComparison } from "../reading/comparison.js";
import { drawScore } from "../reading/score.js";
import { drawGeneration } from "./generation.js";
import { drawInspection, drawTokenIds } from "./inspection.js";
import { drawSection } from "./sections.js";

/** @import { Child } from "../dom.js" */
/** @import { Section } from "./sections.js" */

/** @type {{kind: string, models: string[], result: any, before: string, notes: string[], sections: Section[]}} */
const { kind, models, result, before, notes, sections } = JSON.parse(
  document.getElementById("data")?.textContent ?? "",
);

/** @param {Child} content */
function card(content) {
  return content && el("div", { class: "card" }, content);
}

/** @param {{text: string, tokens: string[], ids: number[]}} tokenization */
function drawTokenization({ text, tokens, ids }) {
  const intro = `The model reads these ${counted([...text].length, "character")} as the ids under the tokens.`;
  return section(counted(ids.length, "token"), intro, drawTokenIds(tokens, ids));
}

/** @type {Record<string, () => Child | Child[]>} */
const VIEWS = {
  Comparison: () => drawComparison(result, models, { before }),
  Generation: () => drawGeneration(result, before),
  Inspection: () => drawInspection(result).map(card),
  Score: () => drawScore(result, { before }),
  Tokenization: () => card(drawTokenization(result)),
};

const title = el("h1", {}, printable(models.join(" and ")));
const header = el("header", {}, title, el("p", { class: "label" }, printable(notes.join(" · "))));
document.body.append(
  el("main", { class: "saved stack" }, header, VIEWS[kind]?.(), sections.map(drawSection).map(card)),
);

// A notebook asks for the page's height, so that its frame needs no scroll bar.
addEventListener("message", ({ source }) => {
  if (source !== parent) return;
  const observer = new ResizeObserver(() =>
    parent.postMessage(Math.ceil(document.body.getBoundingClientRect().height), "*"),
  );
  observer.observe(document.body);
});
