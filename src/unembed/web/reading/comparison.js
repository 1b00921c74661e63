/** Draws a text by where two models' predictions differ. */

import { el, fill, segmented } from "../dom.js";
import { fixed, percent, printable } from "../format.js";
import { heatLegend, shade } from "../grid.js";
import { drawFigures, drawOdds } from "../odds.js";
import { drawReader } from "./reader.js";
import { PERPLEXITY, startNote } from "./score.js";

/** @import { ComparedToken, Comparison } from "../records.js" */

const KL = "KL divergence, in nats. It is 0 where both models give every token the same probability.";
const FULL_RATIO = 10; // A token that one model finds this many times likelier has the strongest shade.
const COLOURINGS = { divergence: "How much they differ", favourite: "Which expected the text" };

/** @param {number} side @param {string[]} names */
function modelLabel(side, names) {
  return el("span", { class: "side-name" }, el("b", { class: `side-${side}` }, "AB"[side]), printable(names[side]));
}

/** @param {ComparedToken} token @param {string[]} names */
function drawToken(token, names) {
  const sides = token.logprobs.map((logprob, side) => {
    const odds = drawOdds([...token.top_logprobs[side], { ...token, logprob }], token.id);
    return el("div", { class: `side side-${side}` }, modelLabel(side, names), odds);
  });
  const probabilities = token.logprobs.map(
    (logprob, side) => /** @type {[string, string]} */ ([percent(Math.exp(logprob)), `for ${"AB"[side]}`]),
  );
  return [drawFigures([...probabilities, [token.kl.toPrecision(2), "divergence", KL]]), ...sides];
}

/**
 * @param {Comparison} comparison
 * @param {string[]} names
 * @param {import("./reader.js").ReaderOptions & {colouring?: string | null, onColour?: (name: string) => void}} options
 */
export function drawComparison(comparison, names, options) {
  const { tokens, mean_kl: mean, perplexities } = comparison;
  const legend = el("div");
  const full = 4 * Number(mean.toPrecision(1)) || 1;

  /** @param {string} colouring */
  function paint(colouring) {
    const isDivergence = colouring === "divergence";
    for (const [i, { kl, logprobs }] of tokens.entries()) {
      shade(reader.spans[i], isDivergence ? kl / full : (logprobs[0] - logprobs[1]) / Math.log(FULL_RATIO));
    }
    reader.element.classList.toggle("divergence", isDivergence);
    /** @type {[string, number][]} */
    const steps = isDivergence
      ? [0, 0.25, 0.5, 1].map((heat) => [String(Number((heat * full).toPrecision(2))), heat])
      : [
          [`A, ${FULL_RATIO} times`, 1],
          ["A, twice", 0.3],
          ["the same", 0],
          ["B, twice", -0.3],
          [`B, ${FULL_RATIO} times`, -1],
        ];
    fill(legend, heatLegend(isDivergence ? "KL divergence" : "Likelier for", steps));
  }

  const colouring = options.colouring === "favourite" ? "favourite" : "divergence";
  const choice = segmented("What the colours show", COLOURINGS, colouring, (value) => {
    options.onColour?.(value);
    paint(value);
  });
  const figures = drawFigures([
    [percent(comparison.agreement), "same best guess"],
    [mean.toPrecision(2), "mean divergence", KL],
    [fixed(perplexities[0], 1), "perplexity of A", PERPLEXITY],
    [fixed(perplexities[1], 1), "perplexity of B", PERPLEXITY],
  ]);
  const reader = drawReader(
    {
      tokens,
      sizes: tokens.map(({ kl }) => kl),
      listTitle: "Most different",
      above: [figures, el("div", { class: "option" }, choice)],
      legend: el("div", { class: "stack" }, legend, startNote(comparison.start_token)),
      drawDetail: (index) => drawToken(tokens[index], names),
    },
    options,
  );
  paint(colouring);
  return reader.element;
}
