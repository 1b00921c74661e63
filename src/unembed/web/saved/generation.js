/** Draws a saved generation: its text, and the candidates for any of its tokens. */

import { el } from "../dom.js";
import { fixed, percent } from "../format.js";
import { drawFigures } from "../odds.js";
import { drawReader } from "../reading/reader.js";
import { tintLegend } from "../tokens.js";
import { drawCandidates } from "../writing/candidates.js";

/** @import { Candidate } from "../types.js" */
/** @typedef {Candidate & {top_logprobs: Candidate[], entropy: number, sample_logprob: number, part?: string}} Token */

/** @param {Token} token */
function drawToken(token) {
  const { id, logprob, sample_logprob: sampled, entropy, top_logprobs: top } = token;
  const figures = drawFigures([
    [percent(Math.exp(logprob)), "probability"],
    [percent(Math.exp(sampled)), "in the draw", "Its chance after the temperature and the filters."],
    [`${fixed(entropy / Math.LN2, 1)} bits`, "entropy", "How unsure the model was here."],
  ]);
  const candidates = top.some((each) => each.id === id) ? top : [...top, token];
  return [figures, drawCandidates(candidates, { chosen: id })];
}

/** @param {{tokens: Token[]}} generation @param {string} prompt */
export function drawGeneration({ tokens }, prompt) {
  const content = {
    tokens,
    sizes: tokens.map(({ logprob }) => -logprob),
    listTitle: "Least likely",
    above: [el("p", { class: "note" }, "Choose any token, to see what else the model might have written there.")],
    legend: tintLegend(),
    drawDetail: (/** @type {number} */ index) => drawToken(tokens[index]),
  };
  const { element, spans } = drawReader(content, { before: prompt });
  for (const [i, { part }] of tokens.entries()) spans[i].classList.toggle("reasoning", part === "reasoning");
  return element;
}
