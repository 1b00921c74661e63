/** Lays out a text beside what is known of its chosen token, for a score, a comparison or a generation. */

import { el, fill } from "../dom.js";
import { printable, visible } from "../format.js";
import { decoded, passageOf } from "../passage.js";
import { chip } from "../tokens.js";

/** @import { Child } from "../dom.js" */

const LISTED = 8;
const CONTEXT_TOKENS = 6;

/**
 * @typedef {object} ReaderOptions
 * @property {string} [before] Text that the model read first.
 * @property {number} [chosen] The token to start with, which is otherwise the most notable.
 * @property {(index: number) => void} [onChoose]
 * @property {(textBefore: string) => Child} [drawAction] Draws what can be done at the chosen token.
 */

/**
 * @param {object} content
 * @param {import("../types.js").Piece[]} content.tokens Those that have a `logprob` are tinted by it.
 * @param {number[]} content.sizes How notable each token is.
 * @param {string} content.listTitle The heading of the most notable.
 * @param {Child[]} content.above
 * @param {Child} content.legend
 * @param {(index: number) => Child[]} content.drawDetail
 * @param {ReaderOptions} options
 */
export function drawReader({ tokens, sizes, listTitle, above, legend, drawDetail }, options) {
  const shown = decoded(tokens);
  const texts = shown.map(({ text }) => text);
  const detail = el("div", { class: "stack", "aria-live": "polite" });
  let isStarting = true;
  const onChoose = (/** @type {number} */ index) => {
    const before = printable(texts.slice(Math.max(0, index - CONTEXT_TOKENS), index).join("")).trim();
    const context = before && el("bdi", { class: "context" }, `${index > CONTEXT_TOKENS ? "…" : ""}${before} `);
    const action = index > 0 && options.drawAction?.(texts.slice(0, index).join(""));
    fill(detail, el("h3", {}, context, chip(tokens[index].token)), drawDetail(index), action);
    if (!isStarting) options.onChoose?.(index);
  };
  const passage = passageOf(shown, onChoose, options.before);

  // A text's first token has nothing to be predicted from, so it is nearly always surprising.
  const candidates = [...sizes.keys()].slice(options.before || sizes.length < 2 ? 0 : 1);
  const notable = candidates.sort((a, b) => sizes[b] - sizes[a]).slice(0, LISTED);
  if (tokens.length)
    passage.choose(options.chosen !== undefined && tokens[options.chosen] ? options.chosen : notable[0]);
  isStarting = false;
  const buttons = notable.map((index) => {
    const attributes = {
      type: "button",
      "aria-label": visible(tokens[index].token),
      onclick: () => passage.choose(index),
    };
    return el("button", attributes, chip(tokens[index].token));
  });
  const list =
    tokens.length > LISTED && el("p", { class: "notable" }, el("span", { class: "label" }, listTitle), buttons);
  const main = el("div", { class: "stack card" }, above, list, passage.element, legend);
  const aside = tokens.length > 0 && el("aside", { class: "card", "aria-label": "The chosen token" }, detail);
  return { element: el("div", { class: "reader" }, el("div", {}, main, aside)), spans: passage.spans };
}
