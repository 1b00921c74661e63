/** Draws what a prediction depends on: the tokens, heads and neurons without which it changes most. */

import { el, fill, section } from "../dom.js";
import { percent, signed, visible } from "../format.js";
import { heatLegend, scaleOf, shade } from "../grid.js";
import { drawTable } from "../odds.js";
import { passageOf, untinted } from "../passage.js";
import { bar, chip } from "../tokens.js";

/** @import { Child } from "../dom.js" */
/** @import { Cause, Inspection, Outcome, Target, Why } from "../records.js" */

// Heads rest their attention on the first position, whichever token is there.
const FIRST_TOKEN = " Losing the first token can upset any prediction, so that proves little.";

/** @param {string[]} tokens @param {Why} why @param {Target} target */
function drawTokens(tokens, why, target) {
  // A lone token's logit also moves with a shift that all logits share.
  const losses = why.tokens.map((each) => -(target.versus === undefined ? each.logprob_change : each.change));
  const heatOf = scaleOf(losses.length > 1 ? losses.slice(1) : losses);
  const summary = el("p", { "aria-live": "polite" });
  const passage = passageOf(untinted(tokens), (index) => {
    const { prob, top } = why.tokens[index];
    const leader = top.id === target.id ? ", and still leads." : [", and ", chip(top.token), " leads."];
    const outcome = [chip(target.token), " has ", el("strong", {}, percent(prob))];
    fill(summary, "Without ", chip(tokens[index]), ", ", outcome, leader, !index && FIRST_TOKEN);
  });
  for (const [i, token] of passage.spans.entries()) shade(token, heatOf(losses[i]));
  passage.element.classList.add("small");
  passage.choose(losses.reduce((best, loss, i) => (!best || loss > losses[best] ? i : best), 0));
  const legend = heatLegend("A token", [
    ["helps", 1],
    ["a little", 0.35],
    ["makes no difference", 0],
    ["hinders", -0.7],
  ]);
  return [passage.element, legend, summary];
}

/** @param {Why} why @param {Target} target @param {(site: string) => Child} [drawSwitch] */
function drawParts(why, target, drawSwitch) {
  /** @param {Child | Child[]} name @param {Outcome & Partial<Cause>} outcome */
  const row = (name, { prob, top, site, change }) => [
    el("span", { class: "part" }, name),
    [bar(why.prob, "muted"), bar(prob)],
    percent(prob),
    ...(target.versus === undefined ? [] : [change === undefined ? "" : signed(change)]),
    top.id === target.id ? el("span", { class: "label" }, "the same") : chip(top.token),
    site && drawSwitch?.(site),
  ];
  const rows = [...why.heads, ...why.neurons].map((cause) =>
    row([cause.neuron === undefined ? "head " : "neuron ", el("strong", {}, cause.site)], cause),
  );
  if (why.together) rows.push(row("all of these", why.together));
  const lead = target.versus === undefined ? [] : [">Its lead"];
  const titles = ["Without", "Before and after", `>${visible(target.token)} has`, ...lead, "Likeliest", ""];
  return rows.length > 0 && el("div", { class: "scrolls" }, drawTable(titles, rows, "causes"));
}

/** @param {Inspection} result @param {(site: string) => Child} [drawSwitch] */
export function drawWhy({ why, followed: target, prompt_tokens: tokens, mean_from: means }, drawSwitch) {
  if (!why || !target) return null;
  const action = means ? "set to their means" : "switched off";
  const intro = [
    ["The model gives ", chip(target.token), " a probability of ", el("strong", {}, percent(why.prob))],
    `. To see why, the tokens before it, the heads and the neurons were ${action}, one at a time.`,
  ].flat();
  const title = `Why ${visible(target.token)}${target.versus === undefined ? "" : ` and not ${visible(target.versus)}`}?`;
  return section(
    title.replaceAll(" ␣", " "),
    intro,
    drawTokens(tokens, why, target),
    drawParts(why, target, drawSwitch),
  );
}
