/** Draws a saved inspection: the prompt, its candidates, and each analysis that has a view on the live page. */

import { el, fill, section } from "../dom.js";
import { count, counted, fixed, percent } from "../format.js";
import { drawHeads, drawPattern, headName } from "../inside/heads.js";
import { drawLens } from "../inside/lens.js";
import { drawWhy } from "../inside/why.js";
import { drawOdds } from "../odds.js";
import { drawOutputLayer } from "../output/steps.js";
import { passageOf } from "../passage.js";
import { chip, tintLegend } from "../tokens.js";
import { drawCandidates } from "../writing/candidates.js";

/** @import { Head, Inspection, Position } from "../records.js" */
/** @typedef {Inspection & {prompt_ids: number[], vocab_size: number, logit_difference?: number, logit_difference_before?: number}} Saved */

const FIRST_CANDIDATES = 50;
const MAX_CANDIDATES = 5000;

/** @param {Position} position @param {number} vocabulary */
function drawPosition({ top_logprobs: top, named, next, displaced }, vocabulary) {
  const element = el("div", { class: "stack" });
  /** @param {number} shown */
  function draw(shown) {
    const listed = [...top.slice(0, shown), ...named, ...(next ? [next] : []), ...(displaced ?? []).slice(0, shown)];
    const candidates = [...new Map(listed.map((each) => [each.id, each])).values()];
    const isChanged = top[0].prob_before !== undefined;
    const more = el("button", { onclick: () => draw(10 * shown) }, "Show more");
    fill(
      element,
      isChanged && drawOdds(candidates, (next ?? named[0])?.id),
      (!isChanged || "sample_prob" in top[0]) && drawCandidates(candidates, { chosen: next?.id, vocabulary }),
      shown < Math.min(top.length, MAX_CANDIDATES) && el("div", {}, more),
    );
  }
  draw(FIRST_CANDIDATES);
  return element;
}

/** @param {Saved} result */
function drawFacts({ positions, followed, logit_difference: lead, logit_difference_before: before }) {
  const facts = positions[positions.length - 1].named.map(({ token, rank, prob }) =>
    el("p", {}, chip(token), ` has rank ${count(rank)}, with ${percent(prob)}.`),
  );
  if (lead !== undefined && followed?.versus !== undefined) {
    const value = [el("strong", {}, fixed(lead, 3)), before !== undefined && `, from ${fixed(before, 3)}`];
    facts.push(
      el("p", {}, "The logit of ", chip(followed.token), " less that of ", chip(followed.versus), " is ", value, "."),
    );
  }
  return facts;
}

/** @param {string[]} tokens @param {number[]} ids */
export function drawTokenIds(tokens, ids) {
  const chips = tokens.map((token, i) => el("li", {}, chip(token), el("span", { class: "label" }, String(ids[i]))));
  return el("ol", { class: "token-ids", tabindex: 0 }, chips);
}

/** @param {Saved} result */
function drawLastPosition(result) {
  const { prompt_tokens: tokens, prompt_ids: ids, positions, vocab_size: vocabulary } = result;
  const intro = `After a prompt of ${counted(ids.length, "token")}, shown with their ids. The prediction's entropy is ${fixed(positions[0].entropy / Math.LN2, 1)} bits.`;
  const odds = drawPosition(positions[0], vocabulary);
  return section("The next token", intro, drawTokenIds(tokens, ids), odds, drawFacts(result));
}

/** @param {Saved} result */
function drawEveryPosition(result) {
  const { prompt_tokens: tokens, positions, vocab_size: vocabulary } = result;
  const shown = tokens.map((token, i) => {
    const logprob = positions[i - 1]?.next?.logprob ?? null;
    return { text: token, token: { token, logprob }, origin: "drawn" };
  });
  const detail = el("div", { class: "stack" });
  const passage = passageOf(shown, (index) => {
    const facts = index === tokens.length - 1 ? drawFacts(result) : [];
    fill(detail, el("h3", {}, "After ", chip(tokens[index])), drawPosition(positions[index], vocabulary), facts);
  });
  passage.element.classList.add("small");
  passage.choose(tokens.length - 1);
  const intro = "Choose any token, to see what the model predicted after it.";
  return section("The next token, at every position", intro, passage.element, tintLegend(), detail);
}

/** @param {Saved} result */
function drawAttention(result) {
  const drawHead = (/** @type {Head} */ head) => {
    const pattern = result.attention?.find((each) => headName(each) === headName(head));
    const advice = ["To save where it looks too, add ", el("code", {}, `--attention ${headName(head)}`), "."];
    return pattern ? drawPattern(pattern, result.prompt_tokens) : el("p", { class: "note" }, advice);
  };
  return drawHeads(result, { drawHead });
}

/** @param {import("../output/steps.js").Explanation} explanation */
function drawInputToken({ input_token: own, input_rank_before_blocks: before, tied }) {
  const ranks = ` ranks #${count(before)} as its own successor. After the blocks it ranks #${count(own.rank)}, with ${percent(own.prob)}. `;
  return section("Why not the input token?", [
    "Projected before any block, the last input ",
    chip(own.token),
    ranks,
    !tied && "With a separate projection, nothing draws a token to itself.",
    tied && own.rank > before && "The blocks rewrite the vector, so that it stands for the next token.",
  ]);
}

/** @param {Saved & Parameters<typeof drawOutputLayer>[0]} result */
export function drawInspection(result) {
  return [
    result.positions.length > 1 ? drawEveryPosition(result) : drawLastPosition(result),
    drawWhy(result),
    result.positions[0].layers && drawLens(result),
    result.explanation && drawOutputLayer(result),
    result.explanation && drawInputToken(result.explanation),
    (result.heads || result.attention) && drawAttention(result),
  ];
}
