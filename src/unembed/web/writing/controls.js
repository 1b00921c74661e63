/** The sampling controls, each of which says what it does to the chosen token's candidates. */

import { el } from "../dom.js";
import { count } from "../format.js";

/** @import {Session} from "./session.js" */

/** @typedef {{name: string, label: string, help: string, stops: number[], off?: number}} Slider */

/** @param {number} first @param {number} last @param {number} step */
function range(first, last, step) {
  return Array.from({ length: Math.round((last - first) / step) + 1 }, (_, i) => Number((first + i * step).toFixed(3)));
}

/** @type {Slider[]} */
const SLIDERS = [
  {
    name: "temperature",
    label: "Temperature",
    help: "Low plays it safe, and high evens out the odds.",
    stops: range(0, 2.5, 0.05),
  },
  {
    name: "top_k",
    label: "Top-k",
    help: "Keeps only this many of the likeliest tokens.",
    stops: [...range(1, 20, 1), ...range(25, 50, 5), 75, 100, 200, 500, 0],
    off: 0,
  },
  {
    name: "top_p",
    label: "Top-p",
    help: "Keeps the likeliest tokens that add up to this.",
    stops: range(0.01, 1, 0.01),
    off: 1,
  },
  {
    name: "min_p",
    label: "Min-p",
    help: "Cuts tokens below this share of the best one.",
    stops: range(0, 1, 0.01),
    off: 0,
  },
  {
    name: "typical_p",
    label: "Typical-p",
    help: "Keeps the tokens that are about as surprising as usual.",
    stops: range(0.01, 1, 0.01),
    off: 1,
  },
  {
    name: "repeat_penalty",
    label: "Repeat penalty",
    help: "Lowers tokens that the text already has.",
    stops: range(1, 2, 0.05),
    off: 1,
  },
];
const USUAL_SLIDERS = 4;

/** @param {Session} session @param {Slider} slider */
function sliderFor(session, { name, label, help, stops, off }) {
  const input = el("input", { type: "range", max: stops.length - 1, "aria-label": label, "aria-description": help });
  const value = el("b", { class: "number" });
  const effect = el("span", { class: "effect", "data-filter": name.replace("_", "-") });
  function show() {
    const now = session.sampling[name];
    const distances = stops.map((stop) => Math.abs(stop - now));
    input.valueAsNumber = distances.indexOf(Math.min(...distances));
    value.textContent = input.ariaValueText = now === off ? "off" : String(now);
  }
  input.addEventListener("input", () => session.adjust({ [name]: stops[input.valueAsNumber] }));
  session.on("sampling", show);
  show();
  return el(
    "label",
    { class: "control" },
    el("span", {}, label, value),
    input,
    effect,
    el("span", { class: "note" }, help),
  );
}

/** @param {string} label @param {string} help @param {HTMLInputElement} input @param {() => void} onValid */
function numberField(label, help, input, onValid) {
  input.ariaLabel = label;
  input.addEventListener("input", () => input.validity.valid && onValid());
  return el("label", { class: "control" }, el("span", {}, label), input, el("span", { class: "note" }, help));
}

/** @param {Session} session */
export function controlsOf(session) {
  const seed = el("input", { type: "number", required: true, min: 0, max: 1e15, value: session.sampling.seed });
  session.on("sampling", () => {
    if (seed.valueAsNumber !== session.sampling.seed) seed.valueAsNumber = session.sampling.seed;
  });
  const length = el("input", { type: "number", min: 1, max: 1e6, value: session.length, placeholder: "automatic" });
  const sliders = SLIDERS.map((slider) => sliderFor(session, slider));
  const rest = [
    ...sliders.slice(USUAL_SLIDERS),
    numberField("Seed", "The same seed gives the same text.", seed, () => session.adjust({ seed: seed.valueAsNumber })),
    numberField("Length", "How many tokens to write at a time.", length, () =>
      session.setLength(length.valueAsNumber || undefined),
    ),
  ];
  const hasMore = SLIDERS.slice(USUAL_SLIDERS).some(({ name, off }) => session.sampling[name] !== off);
  const more = el(
    "details",
    { open: hasMore },
    el("summary", { class: "label" }, "More settings"),
    el("div", { class: "controls" }, rest),
  );
  const element = el(
    "div",
    { class: "stack" },
    el("div", { class: "controls" }, sliders.slice(0, USUAL_SLIDERS)),
    more,
  );

  /** Says under each filter how many tokens it cuts. @param {Record<string, number>} kept @param {number} vocabulary */
  function showCuts(kept, vocabulary) {
    const { temperature, repeat_penalty } = session.sampling;
    /** @type {Record<string, string | false>} */
    const effects = {
      temperature: temperature !== 1 && `${temperature < 1 ? "Sharpens" : "Flattens"} the odds`,
      "repeat-penalty": repeat_penalty !== 1 && `${repeat_penalty > 1 ? "Lowers" : "Raises"} repeats`,
    };
    let before = vocabulary;
    for (const [name, after] of Object.entries(kept)) {
      effects[name === "greedy" ? "temperature" : name] = `Keeps ${count(after)} of ${count(before)}`;
      before = after;
    }
    for (const effect of element.querySelectorAll(".effect")) {
      const text = effects[effect.getAttribute("data-filter") ?? ""];
      effect.textContent = text || "No effect";
      effect.classList.toggle("idle", !text);
    }
  }

  return { element, showCuts };
}
