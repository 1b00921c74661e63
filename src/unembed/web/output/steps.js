/** Explains the output layer in steps, with one token's real numbers: from the hidden state to the draw. */

import { el, fill, press, section } from "../dom.js";
import { count, fixed, percent, signed } from "../format.js";
import { bar, chip } from "../tokens.js";
import { drawProduct } from "./product.js";
import { histogram, strip } from "./strip.js";

/** @import {Child} from "../dom.js" */
/** @import {Candidate} from "../types.js" */

/**
 * @typedef {Candidate & {rank: number, logit: number, exp: number, prob: number, embedding: number[], bias?: number}} Product
 * @typedef {Candidate & {sample_logprob: number, noise: number, score: number}} Contender
 *
 * @typedef {object} Explanation
 * @property {number[]} hidden
 * @property {[number, number]} projection_shape
 * @property {boolean} tied
 * @property {number} max_logit
 * @property {number} exp_sum
 * @property {Product[]} products
 * @property {Product} input_token
 * @property {number} input_rank_before_blocks
 * @property {number} [logit_scale]
 * @property {number} [logit_cap]
 *
 * @typedef {{low: number, high: number, median: number, counts: number[]}} Spread All the logits, in equal bins.
 *
 * @typedef {object} Inspection
 * @property {Explanation} explanation
 * @property {Spread} [spread]
 * @property {{id: number}} followed
 * @property {Record<string, unknown>} [sampler]
 * @property {{kept?: Record<string, number>, draw?: Contender[]}[]} positions
 */

/** @param {string} text */
const term = (text) => el("strong", {}, text);
/** @param {string} text */
const numberCell = (text, kind = "") => el("td", { class: `number ${kind}` }, text);

/** @param {string[]} titles The first names the tokens, and an empty one a column of bars. @param {HTMLElement[]} rows */
function table(titles, rows) {
  const head = titles.map((title, i) => (title ? el("th", { class: i ? "number" : "" }, title) : el("td")));
  return el("table", { class: "figures" }, el("thead", {}, el("tr", {}, head)), el("tbody", {}, rows));
}

/** @param {Candidate} candidate @param {boolean} isMarked @param {Child[]} cells */
function tokenRow(candidate, isMarked, ...cells) {
  return el("tr", { "aria-current": isMarked }, el("td", {}, chip(candidate.token)), cells);
}

/** @param {Explanation} explanation */
function hiddenStep({ hidden }) {
  const intro = [
    `After reading the text up to this place, the model has put all that it expects of the next token into a list of ${count(hidden.length)} numbers. This list is the `,
    term("hidden state"),
    ". No single number means much. The pattern is what counts.",
  ];
  const first = `${hidden
    .slice(0, 12)
    .map((value) => fixed(value))
    .join(",  ")},  …`;
  const figure = el(
    "figure",
    { class: "vector" },
    strip(hidden, "The hidden state, as a bar for each number"),
    el("figcaption", {}, first),
  );
  const note = el("p", { class: "note" }, "Each bar is one number. The few tallest are cut short.");
  return section("The model sums up the text", intro, figure, note);
}

/** @param {Explanation} explanation @param {Product} own */
function productStep(explanation, own) {
  const intro = [
    `Every token has a list of ${count(explanation.hidden.length)} numbers too, learned in training: its row of a table called the `,
    term(explanation.tied ? "embedding" : "output embedding"),
    ". To see how well a token fits, multiply the two lists pair by pair, and add up. Pairs with the same sign raise the total, and the others lower it. This is a ",
    term("dot product"),
    ".",
  ];
  const figure = el("div", {}, drawProduct(explanation, own));
  const picker = el("div", { class: "row picker", role: "group", "aria-label": "Whose row to show" });
  for (const product of explanation.products) {
    const onclick = () => {
      press(picker, String(product.id));
      fill(figure, drawProduct(explanation, product));
    };
    picker.append(el("button", { value: product.id, "aria-pressed": product === own, onclick }, chip(product.token)));
  }
  return section("It compares that with a token", intro, picker, figure);
}

/** @param {Spread} spread @param {Product} own */
function spreadFigure({ low, high, median, counts }, own) {
  const at = (own.logit - low) / (high - low || 1);
  const marker = el("span", { class: "marker", "--at": at }, chip(own.token));
  const axis = el(
    "div",
    { class: "axis label" },
    el("span", {}, `lowest, ${fixed(low)}`),
    el("span", {}, `highest, ${fixed(high)}`),
  );
  const caption = `How many tokens got each score, on a logarithmic scale. Half are below ${fixed(median)}. The table zooms in on the leaders.`;
  const plot = el("div", {}, histogram(counts, "A histogram of all the logits"), marker);
  return el("figure", { class: "spread" }, plot, axis, el("figcaption", { class: "note" }, caption));
}

/** @param {Explanation} explanation @param {Product} own @param {Spread} [spread] */
function logitStep({ products, projection_shape: [vocabulary] }, own, spread) {
  const intro = [
    `It does the same for all ${count(vocabulary)} tokens. A token's score is called its `,
    term("logit"),
    ". A logit isn't a probability: it can be any number, even a negative one. All that matters is how far it is ahead of the others, or behind.",
  ];
  const logits = products.map((each) => each.logit);
  const low = Math.floor(Math.min(...logits));
  const high = Math.ceil(Math.max(...logits));
  const dot = (/** @type {number} */ logit) =>
    el("td", { class: "wide" }, el("span", { class: "dot", "--share": (logit - low) / (high - low || 1) }));
  const rows = products.map((each) =>
    tokenRow(each, each === own, numberCell(count(each.rank), "muted"), numberCell(fixed(each.logit)), dot(each.logit)),
  );
  const axis = el("div", { class: "axis label" }, el("span", {}, fixed(low, 0)), el("span", {}, fixed(high, 0)));
  rows.push(el("tr", {}, el("td", { colspan: 3 }), el("td", {}, axis)));
  return section(
    "Every token gets a score",
    intro,
    spread && spreadFigure(spread, own),
    table(["Token", "Rank", "Logit", ""], rows),
  );
}

/** @param {number} weight */
function weightText(weight) {
  return weight > 0 && weight < 1e-3 ? weight.toExponential(0).replace("-", "−") : fixed(weight, 3);
}

/** @param {Explanation} explanation @param {Product} own */
function softmaxStep({ products, max_logit, exp_sum, projection_shape: [vocabulary] }, own) {
  const intro = [
    "Give the best token a weight of 1, and divide by e, about 2.72, for each point that a token is behind it. A token's probability is then its share of all the weight. This is the ",
    term("softmax"),
    ".",
  ];
  const rest = Math.max(
    0,
    products.reduce((left, each) => left - each.exp, exp_sum),
  );
  const scale = Math.max(1, rest);
  /** @param {number} weight @param {string} kind */
  const cells = (weight, kind) => [
    numberCell(weightText(weight)),
    numberCell(percent(weight / exp_sum)),
    el("td", { class: "wide" }, bar(weight / scale, kind)),
  ];
  const rows = [
    ...products.map((each) =>
      tokenRow(each, each === own, numberCell(fixed(max_logit - each.logit)), ...cells(each.exp, "")),
    ),
    el(
      "tr",
      { class: "muted" },
      el("td", { colspan: 2 }, `${count(vocabulary - products.length)} others`),
      cells(rest, "muted"),
    ),
    el(
      "tr",
      { class: "sum" },
      el("td", { colspan: 2 }, "All together"),
      numberCell(fixed(exp_sum, 3)),
      numberCell("100%"),
      el("td"),
    ),
  ];
  const outcome = el(
    "p",
    { class: "outcome" },
    chip(own.token),
    ` gets ${weightText(own.exp)} ÷ ${fixed(exp_sum, 3)} = `,
    term(percent(own.prob)),
    ".",
  );
  return section(
    "Scores become probabilities",
    intro,
    table(["Token", "Behind by", "Weight", "Probability", ""], rows),
    outcome,
  );
}

/** @param {Contender[]} draw */
function raceTable(draw) {
  const ends = draw.flatMap((each) => [each.sample_logprob, each.score]);
  const low = Math.min(...ends);
  const share = (/** @type {number} */ value) => (value - low) / (Math.max(...ends) - low || 1);
  const rows = draw.map((each, i) => {
    const run = el("span", {
      class: `run ${each.noise < 0 ? "back" : ""}`,
      "--from": share(each.sample_logprob),
      "--to": share(each.score),
    });
    const cells = [
      numberCell(percent(Math.exp(each.sample_logprob)), "optional"),
      numberCell(fixed(each.sample_logprob)),
      numberCell(signed(each.noise)),
      numberCell(fixed(each.score)),
    ];
    return tokenRow(each, i === 0, ...cells, el("td", { class: "wide" }, run));
  });
  const figures = table(["Token", "Chance", "Start", "Luck", "Finish", ""], rows);
  figures.querySelector("th:nth-child(2)")?.classList.add("optional");
  return figures;
}

/** @param {Inspection} inspection @param {Contender[]} draw @param {Product} own @param {Child[]} actions */
function drawStep({ sampler = {}, positions, explanation }, draw, own, actions) {
  const kept = Object.entries(positions[positions.length - 1].kept ?? {});
  const left = kept.at(-1)?.[1] ?? explanation.projection_shape[0];
  const filters = kept.map(([name]) => name).join(" and ");
  const temperature = sampler.temperature ?? 1;
  const narrowing = [
    temperature !== 1 &&
      `A temperature of ${temperature} ${Number(temperature) < 1 ? "widens" : "narrows"} the gaps between the logits. `,
    filters && `After ${filters}, ${left === 1 ? "only one token is" : `${count(left)} tokens are`} left. `,
  ];
  const race =
    "The draw is a race. Likelier tokens start further ahead, at the logarithm of their chance, and each gets a random push from the seed. Over many races, each wins exactly as often as its chance says.";
  const intro =
    temperature === 0
      ? "At a temperature of 0 there is no luck: the highest logit always wins."
      : [...narrowing, left > 1 && race];
  const [winner] = draw;
  const outcome =
    winner.id === own.id
      ? [chip(own.token), " wins, and is added to the text. Then it all starts again, for the next token."]
      : [
          chip(winner.token),
          " wins with these settings. The text has ",
          chip(own.token),
          ", which was typed, chosen, or drawn with other settings.",
        ];
  return section(
    "One token is drawn",
    intro,
    left > 1 && raceTable(draw),
    el("p", { class: "outcome" }, outcome),
    el("div", { class: "row" }, actions),
  );
}

/**
 * Draws an inspection that has an `explanation`. The last step is left out unless it has a `draw` too.
 *
 * @param {Inspection} inspection
 * @param {Child[]} [actions] Buttons to put under the draw.
 */
export function drawOutputLayer(inspection, actions = []) {
  const { explanation, followed, positions } = inspection;
  const own = explanation.products.find((each) => each.id === followed.id) ?? explanation.products[0];
  const { draw } = positions[positions.length - 1];
  const steps = [
    { name: "Hidden state", value: `${count(explanation.hidden.length)} numbers`, element: hiddenStep(explanation) },
    { name: "Dot product", value: ["× ", chip(own.token)], element: productStep(explanation, own) },
    { name: "Logit", value: fixed(own.logit), element: logitStep(explanation, own, inspection.spread) },
    { name: "Softmax", value: percent(own.prob), element: softmaxStep(explanation, own) },
    ...(draw?.length
      ? [{ name: "Draw", value: chip(draw[0].token), element: drawStep(inspection, draw, own, actions) }]
      : []),
  ];
  const overview = steps.map(({ name, value, element }) => {
    const onclick = () => element.scrollIntoView({ block: "start" });
    return el("button", { onclick }, el("span", { class: "label" }, name), el("b", {}, value));
  });
  return el(
    "div",
    { class: "output-layer" },
    el("nav", { class: "overview", "aria-label": "Steps" }, overview),
    steps.map((step) => step.element),
  );
}
