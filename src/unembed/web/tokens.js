/** Draws tokens, their tints and bars. */

import { el } from "./dom.js";
import { visible } from "./format.js";

const TINT_FLOORS = [0.5, 0.1, 0.01, 1e-3, 1e-5];
const TINT_LABELS = ["≥50%", "≥10%", "≥1%", "≥0.1%", "≥0.001%", "less"];

/** Names the class that tints a token more strongly the less likely it was. @param {number} logprob */
export function tint(logprob) {
  return `tint-${TINT_FLOORS.filter((floor) => Math.exp(logprob) < floor).length}`;
}

export function tintLegend(title = "Probability") {
  const steps = TINT_LABELS.map((label, i) => el("span", { class: `swatch tint-${i}` }, label));
  return el("p", { class: "legend" }, el("span", {}, title), steps);
}

/** Draws a token by itself, with its white space as faint symbols. @param {string} token */
export function chip(token) {
  const parts = visible(token).split(/([␣↵⇥]+)/);
  return el(
    "bdi",
    { class: token.trim() ? "chip" : "chip blank" },
    parts.map((part, i) => (i % 2 ? el("span", { class: "space" }, part) : part)),
  );
}

/** Draws a bar that fills this share of its track. @param {number} share */
export function bar(share, kind = "") {
  return el("span", { class: `bar ${kind}`, "--share": share, "aria-hidden": true });
}
