/** Draws one token's dot product, with a cursor that reads off each of its terms. */

import { el, fill } from "../dom.js";
import { count, fixed } from "../format.js";
import { chip } from "../tokens.js";
import { strip, totalLine } from "./strip.js";

/** @import {Explanation, Product} from "./steps.js" */

/** Says what a model does between the dot product and the logit, if anything. @param {Explanation} explanation @param {Product} product */
function adjustments({ logit_scale, logit_cap }, { bias }) {
  const steps = [
    bias !== undefined && `adds a bias of ${fixed(bias)}`,
    logit_scale && `multiplies by ${Number(logit_scale.toPrecision(4))}`,
    logit_cap && `squeezes the result to within ±${logit_cap}`,
  ];
  return steps.filter(Boolean).join(", then ");
}

/**
 * @param {Explanation} explanation
 * @param {Product} product
 */
export function drawProduct(explanation, product) {
  const { hidden } = explanation;
  const terms = hidden.map((value, i) => value * product.embedding[i]);
  let total = 0;
  const totals = terms.map((term) => (total += term));
  const lanes = [
    { sign: "", title: ["Hidden state"], values: hidden, digits: 2, draw: strip },
    { sign: "×", title: ["Row of ", chip(product.token)], values: product.embedding, digits: 3, draw: strip },
    { sign: "=", title: ["Products"], values: terms, digits: 3, draw: strip },
    { sign: "Σ", title: ["Total so far"], values: totals, digits: 2, draw: totalLine },
  ].map((lane) => ({ ...lane, reading: el("b", { class: "number" }) }));

  const cursor = el("input", {
    type: "range",
    min: 1,
    max: hidden.length,
    "aria-label": "Which pair of numbers to read",
  });
  const which = el("span", { class: "label" });
  const figure = el("figure", { class: "lanes" });
  /** @param {number} index */
  function read(index) {
    cursor.valueAsNumber = index + 1;
    figure.style.setProperty("--at", String((index + 0.5) / hidden.length));
    fill(which, `Pair ${count(index + 1)} of ${count(hidden.length)}`);
    for (const { values, digits, reading } of lanes) reading.textContent = fixed(values[index], digits);
    cursor.ariaValueText = lanes.map(({ sign, reading }) => `${sign} ${reading.textContent}`).join(" ");
  }
  cursor.addEventListener("input", () => read(cursor.valueAsNumber - 1));

  for (const { sign, title, values, draw, reading } of lanes) {
    const label = el("span", { class: "label" }, title);
    const plot = el("div", { class: "plot" }, draw(values, label.textContent));
    plot.addEventListener("pointermove", (event) => {
      const { left, width } = plot.getBoundingClientRect();
      read(Math.min(hidden.length - 1, Math.max(0, Math.floor(((event.clientX - left) / width) * hidden.length))));
    });
    figure.append(el("div", { class: "lane" }, label, el("span", {}, el("i", {}, sign), reading)), plot);
  }
  figure.append(which, cursor);
  read(terms.indexOf(Math.max(...terms)));

  const more = adjustments(explanation, product);
  const logit = el("strong", {}, fixed(product.logit));
  const sum = `All ${count(hidden.length)} products add up to `;
  const isLogit = !more && Math.abs(total - product.logit) < 0.005;
  const how = more ? `This model then ${more}, which gives` : "With this model's rounded arithmetic, that becomes";
  const outcome = isLogit
    ? [sum, logit, ". That is the logit of "]
    : [`${sum}${fixed(total)}. ${how} `, logit, ", the logit of "];
  return el("div", { class: "stack" }, figure, el("p", { class: "outcome" }, outcome, chip(product.token), "."));
}
