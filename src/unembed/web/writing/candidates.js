/** Draws the tokens that could come at one place, with their odds before and after the sampler. */

import { el } from "../dom.js";
import { count, percent, visible } from "../format.js";
import { bar, chip } from "../tokens.js";

/** @import {Candidate} from "../types.js" */

/**
 * @typedef {Candidate & {rank?: number, sample_prob?: number, cut_by?: string, is_end?: boolean}} Prediction
 *
 * @typedef {object} Options
 * @property {number} [chosen] The id of the token that the text has.
 * @property {number[]} [taken] The ids of the tokens that have a branch.
 * @property {number} [vocabulary] How many tokens there are in all.
 * @property {(candidate: Prediction) => void} [onChoose]
 */

/** @param {string} step */
function cutLabel(step) {
  return step === "greedy" ? "cut by temperature 0" : `cut by ${step}`;
}

/**
 * @param {Prediction[]} candidates
 * @param {Options} options
 */
export function drawCandidates(candidates, { chosen, taken = [], vocabulary, onChoose }) {
  const isSampled = candidates.some((each) => each.sample_prob !== undefined);
  const scale = Math.max(...candidates.flatMap((each) => [Math.exp(each.logprob), each.sample_prob ?? 0]));

  /** @param {number} prob @param {string} kind */
  const odds = (prob, kind) =>
    el("span", { class: "odds" }, el("span", { class: "number" }, percent(prob)), kind && bar(prob / scale, kind));

  /** @param {Prediction} candidate @param {number} index */
  function row(candidate, index) {
    const { id, token, logprob, rank = index + 1, sample_prob = 0, cut_by } = candidate;
    const mark = id === chosen ? "in the text" : taken.includes(id) && "branch";
    const cells = [
      el(
        "span",
        { class: "name" },
        chip(token),
        mark && el("span", { class: "mark" }, mark),
        rank > index + 1 && el("span", { class: "mark" }, `#${count(rank)}`),
      ),
      odds(Math.exp(logprob), isSampled ? "muted" : "positive"),
      isSampled && (cut_by ? el("span", { class: "cut" }, cutLabel(cut_by)) : odds(sample_prob, "positive")),
    ];
    const attributes = { class: "candidate", "data-key": id, "aria-current": id === chosen, title: visible(token) };
    return onChoose
      ? el("button", { ...attributes, onclick: () => onChoose(candidate) }, cells)
      : el("div", attributes, cells);
  }

  /** @param {(candidate: Prediction) => number} probOf */
  function remainder(probOf) {
    const prob = 1 - candidates.reduce((sum, each) => sum + probOf(each), 0);
    return odds(prob < 1e-9 ? 0 : prob, "");
  }

  const head = el(
    "div",
    { class: "candidate label" },
    el("span", {}, "Token"),
    el("span", {}, "The model's odds"),
    isSampled && el("span", {}, "Chance of being drawn"),
  );
  const others = el("span", {}, vocabulary ? `${count(vocabulary - candidates.length)} others` : "All others");
  const rest = el(
    "div",
    { class: "candidate rest" },
    others,
    remainder((each) => Math.exp(each.logprob)),
    isSampled && remainder((each) => each.sample_prob ?? 0),
  );
  const list = el("div", { class: `candidates ${isSampled ? "sampled" : ""}` }, head, candidates.map(row), rest);
  list.addEventListener("keydown", (event) => {
    const from = /** @type {HTMLElement} */ (event.target);
    const to = { ArrowUp: from.previousElementSibling, ArrowDown: from.nextElementSibling }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    if (to instanceof HTMLButtonElement) to.focus();
  });
  return list;
}
