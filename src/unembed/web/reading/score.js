/** Draws a text by how surprising each token was to the model. */

import { el } from "../dom.js";
import { count, fixed, percent } from "../format.js";
import { drawFigures, drawOdds } from "../odds.js";
import { chip, tintLegend } from "../tokens.js";
import { drawReader } from "./reader.js";

/** @import { Score, ScoredToken } from "../records.js" */

export const PERPLEXITY = "On average, the model was as unsure as if it were choosing among this many tokens.";

/** Writes a log-probability as surprisal. @param {number} logprob */
function bits(logprob) {
  return `${fixed(-logprob / Math.LN2, 1)} bits`;
}

/** Says that the model read a BOS token first, if it did. @param {string | null} token */
export function startNote(token) {
  return (
    token && el("p", { class: "note" }, "The model read ", chip(token), " first, which marks the start of a text.")
  );
}

/** @param {ScoredToken} token */
function drawToken(token) {
  const { logprob, logprob_before: before, rank, top_logprobs: top } = token;
  /** @type {[string, string, string?][]} */
  const figures = [
    [percent(Math.exp(logprob)), "probability"],
    [bits(logprob), "surprisal", "Each bit halves the probability."],
    [count(rank), "rank", "Its place among all the tokens that could have come here."],
  ];
  if (before !== undefined) figures.push([percent(Math.exp(before)), "before the change"]);
  const advice = ["To save what the model expected too, add ", el("code", {}, "--top 5"), "."];
  const heading = el("p", { class: "label" }, top.length ? "What the model expected" : advice);
  return [drawFigures(figures), heading, top.length > 0 && drawOdds([...top, token], token.id)];
}

/** @param {Score} score @param {import("./reader.js").ReaderOptions} options */
export function drawScore(score, options) {
  const { tokens, perplexity_before: before } = score;
  /** @type {[string, string, string?][]} */
  const figures = [
    [count(tokens.length), tokens.length === 1 ? "token" : "tokens"],
    [fixed(score.perplexity, 1), "perplexity", PERPLEXITY],
    [fixed(score.bits_per_byte), "bits per byte", "Lower is better, and any two models can be compared by it."],
  ];
  if (before !== undefined) figures.push([fixed(before, 1), "perplexity before the change"]);
  const reader = drawReader(
    {
      tokens,
      sizes: tokens.map(({ logprob }) => -logprob),
      listTitle: "Most surprising",
      above: [drawFigures(figures)],
      legend: el("div", { class: "stack" }, tintLegend(), startNote(score.start_token)),
      drawDetail: (index) => drawToken(tokens[index]),
    },
    options,
  );
  return reader.element;
}
