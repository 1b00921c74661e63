/** Draws the logit lens: what the model would predict if it stopped after each layer. */

import { el, section } from "../dom.js";
import { count, percent, visible } from "../format.js";
import { drawGrid, heatLegend, shade, shareLegend } from "../grid.js";
import { drawTable } from "../odds.js";
import { bar, chip } from "../tokens.js";

/** @import { Child } from "../dom.js" */
/** @import { Inspection, LayerView, Prediction } from "../records.js" */

const SHOWN = 3;
const LENS =
  "The model reworks its guess in layer after layer, here from the bottom up. The logit lens shows what it would say after each. ";

/** @param {LayerView} view */
function layerName({ layer }) {
  return layer === null ? "embed" : String(layer);
}

/** Returns the token that was asked about, or else the last layer's best. @param {LayerView[]} layers */
function followedIn(layers) {
  const { named, top_logprobs: top } = layers[layers.length - 1];
  return named[0] ?? top[0];
}

/** Says from which layer on a token is the likeliest. @param {LayerView[]} layers @returns {Child[]} */
function whenItLeads(layers) {
  const last = layers[layers.length - 1];
  const { id, token, rank } = followedIn(layers);
  if (rank > 1) return [chip(token), ` ends at rank ${count(rank)}.`];
  const first = layers[layers.findLastIndex((view) => view.top_logprobs[0].id !== id) + 1];
  if (first === last) return [chip(token), " takes the lead only in the last layer."];
  return [chip(token), first.layer === null ? " leads from the start." : ` leads from layer ${first.layer} on.`];
}

/** @param {Prediction} guess @param {boolean} isFollowed */
function drawGuess({ token, prob }, isFollowed) {
  const parts = [chip(token), el("span", { class: "number" }, prob < 0.01 ? "<1%" : `${Math.round(100 * prob)}%`)];
  return shade(
    el("span", { class: `guess ${isFollowed ? "" : "other"}`, title: `${visible(token)} ${percent(prob)}` }, parts),
    Math.sqrt(prob),
  );
}

/** @param {LayerView[]} layers */
function drawOnePosition(layers) {
  const titles = layers[0].named.flatMap(({ token }) => [`>Rank of ${visible(token)}`, "Its probability", ">"]);
  const rows = layers.toReversed().map((view) => [
    el("span", { class: "label" }, layerName(view)),
    el(
      "span",
      { class: "guesses" },
      view.top_logprobs.slice(0, SHOWN).map((guess) => drawGuess(guess, guess.id === followedIn(layers).id)),
    ),
    ...view.named.flatMap(({ rank, prob }) => [
      el(rank === 1 ? "strong" : "span", {}, count(rank)),
      bar(prob),
      percent(prob),
    ]),
  ]);
  return el("div", { class: "scrolls" }, drawTable([">Layer", "Best guesses", ...titles], rows, "lens"));
}

/** @param {Inspection} result */
function drawEveryPosition({ positions, prompt_tokens: tokens }) {
  const stacks = positions.map((position) => position.layers ?? []);
  /** @param {string} label @param {(view: LayerView, last: LayerView) => import("../grid.js").Cell} cellOf */
  const grid = (label, cellOf) =>
    drawGrid({
      label,
      kind: "lens",
      columns: ["After", ...tokens.map(chip)],
      rows: stacks[0]
        .map((view, i) => ({
          name: layerName(view),
          cells: stacks.map((stack) => cellOf(stack[i], stack[stack.length - 1])),
        }))
        .reverse(),
    });
  const best = grid("The best guess after each token and layer", ({ top_logprobs: [{ id, token, prob }] }, last) => ({
    kind: id === last.top_logprobs[0].id ? undefined : "other",
    content: chip(token),
    heat: Math.sqrt(prob),
    title: `${visible(token)} ${percent(prob)}`,
  }));
  const heatOf = (/** @type {number} */ rank) => Math.max(0, 1 - Math.log10(rank) / 3);
  const ranks = stacks[0][0].named.map(({ token }, i) =>
    el(
      "details",
      {},
      el("summary", {}, "The rank of ", chip(token), " among all tokens"),
      grid(`The rank of ${visible(token)}`, ({ named }) => ({
        content: count(named[i].rank),
        heat: heatOf(named[i].rank),
        title: percent(named[i].prob),
      })),
      heatLegend(
        "Rank",
        [1, 10, 100, 1000].map((rank) => [count(rank), heatOf(rank)]),
      ),
    ),
  );
  const note = el("p", { class: "note" }, "A guess is blue where it is already the one that the last layer makes.");
  return [best, shareLegend("Probability"), note, ...ranks];
}

/** @param {Inspection} result @param {Child} [controls] */
export function drawLens(result, controls) {
  const layers = result.positions[result.positions.length - 1].layers ?? [];
  const content = result.positions.length > 1 ? drawEveryPosition(result) : drawOnePosition(layers);
  return section("How the guess forms", [LENS, ...whenItLeads(layers)], controls, content);
}
