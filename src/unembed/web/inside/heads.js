/** Draws a map of the attention heads, and where one head looks. */

import { el, fill, section, segmented } from "../dom.js";
import { count, percent, signed, visible } from "../format.js";
import { drawGrid, heatLegend, scaleOf, shade, shareLegend } from "../grid.js";
import { passageOf, untinted } from "../passage.js";
import { chip } from "../tokens.js";

/** @import { Child } from "../dom.js" */
/** @import { Cell } from "../grid.js" */
/** @import { Attention, Head, Inspection } from "../records.js" */

export const MAX_PICTURED_TOKENS = 48;
const LISTED = 3;

/** @param {Head} head */
export function headName({ layer, head }) {
  return `${layer}.${head}`;
}

/** Draws a whole pattern with a pixel for each weight. @param {Attention} head */
function picture({ rows }) {
  const canvas = el("canvas", { width: rows.length, height: rows.length });
  const image = new ImageData(rows.length, rows.length);
  for (const [query, row] of rows.entries()) {
    for (const [key, weight] of row.entries()) {
      image.data.set([86, 118, 235, 255 * Math.sqrt(weight)], 4 * (query * rows.length + key));
    }
  }
  canvas.getContext("2d")?.putImageData(image, 0, 0);
  return canvas;
}

/**
 * @typedef {{heads: Head[], cells: Cell[], intro: Child[], legend?: Child}} HeadMap
 * @param {Inspection} result
 * @returns {HeadMap}
 */
function mapOfEffects({ heads = [], followed }) {
  const heatOf = scaleOf(heads.map(({ logit }) => logit));
  const cells = heads.map((head) => ({
    heat: heatOf(head.logit),
    title: `Head ${headName(head)} adds ${signed(head.logit)}`,
  }));
  const target = [chip(followed?.token ?? ""), followed?.versus && [" over ", chip(followed.versus)]].flat();
  const steps = [-1, -0.5, 0, 0.5, 1].map((heat) => /** @type {[string, number]} */ ([signed(heat / heatOf(1)), heat]));
  const intro = ["Blue heads push directly for ", ...target, ", and orange ones against."];
  return { heads, cells, intro, legend: heatLegend("Adds to the logit", steps) };
}

/** @param {Inspection} result @returns {HeadMap} */
function mapOfPatterns({ attention: heads = [], prompt_tokens: tokens }) {
  if (tokens.length <= MAX_PICTURED_TOKENS && heads[0].rows.length === tokens.length) {
    const cells = heads.map((head) => ({ content: picture(head), heat: 0, title: `Head ${headName(head)}` }));
    return {
      heads,
      cells,
      intro: ["In each picture a row is a token, and its marks are the tokens that it looks at."],
    };
  }
  const cells = heads.map((head) => {
    const weight = 1 - head.rows[head.rows.length - 1][0];
    return {
      heat: Math.sqrt(weight),
      title: `Head ${headName(head)} gives ${percent(weight)} to tokens past the first`,
    };
  });
  const intro = ["Pale heads rest on the first token, as heads do when they find nothing."];
  return { heads, cells, intro, legend: shareLegend("Weight past the first token") };
}

/** @param {HeadMap} map @param {Head} chosen @param {(head: Head) => void} onChoose */
function drawMap({ heads, cells }, chosen, onChoose) {
  /** @param {keyof Head} key */
  const distinct = (key) => [...new Set(heads.map((head) => head[key]))].sort((a, b) => a - b);
  const [layers, numbers] = [distinct("layer"), distinct("head")];
  const byName = new Map(heads.map((head, i) => [headName(head), cells[i]]));
  const step = layers.length > 16 && layers.length > layers[layers.length - 1] ? 5 : 1;
  const shown = byName.has(headName(chosen)) ? chosen : heads[0];
  const grid = drawGrid({
    label: "Attention heads, by layer",
    kind: "heads",
    columns: ["", ...layers.map((layer) => el("span", { class: layer % step ? "between" : null }, String(layer)))],
    rows: numbers.map((head) => ({
      name: String(head),
      cells: layers.map((layer) => byName.get(headName({ layer, head }))),
    })),
    chosen: [numbers.indexOf(shown.head), layers.indexOf(shown.layer)],
    onChoose: (row, column) => onChoose({ layer: layers[column], head: numbers[row] }),
  });
  grid.style.setProperty("--layers", String(layers.length));
  return el("figure", { class: "head-map" }, el("span", {}, "Layer"), el("span", {}, "Head"), grid);
}

/**
 * Draws the map, and under it the chosen head, which at first is the one that adds most.
 *
 * @param {Inspection} result
 * @param {object} state
 * @param {(head: Head) => Child | Child[]} state.drawHead
 * @param {(head: Head) => Child} [state.drawSwitch]
 * @param {string | null} [state.head] The name of the head to start with.
 * @param {string | null} [state.map] "effects" or "patterns".
 * @param {(key: "head" | "map", value: string) => void} [state.onChange]
 */
export function drawHeads(result, { drawHead, drawSwitch, head, map, onChange }) {
  const { heads = [], attention = [] } = result;
  const strongest = heads.toSorted((a, b) => b.logit - a.logit);
  const preferred = attention.length && attention.length < heads.length ? attention : [...strongest, ...attention];
  /** @type {Head} */
  let chosen = [...heads, ...attention].find((each) => headName(each) === head) ?? preferred[0];
  const [overview, detail] = [el("div", { class: "stack" }), el("div", { class: "stack head" })];

  function showHead() {
    const share = heads.find((each) => headName(each) === headName(chosen));
    const about = `head ${chosen.head} of layer ${chosen.layer}${share ? `, adds ${signed(share.logit)}` : ""}`;
    const title = el("h3", {}, `Head ${headName(chosen)} `, el("span", { class: "label" }, about));
    fill(detail, el("div", { class: "row" }, title, drawSwitch?.(chosen)), drawHead(chosen));
  }

  /** @param {string} kind */
  function showMap(kind) {
    const made = kind === "effects" ? mapOfEffects(result) : mapOfPatterns(result);
    const grid = drawMap(made, chosen, (each) => {
      chosen = each;
      onChange?.("head", headName(each));
      showHead();
    });
    fill(overview, grid, el("p", { class: "note" }, made.intro), made.legend);
  }

  const hasBoth = heads.length > 0 && attention.length > 1;
  const kind = !heads.length || (hasBoth && map === "patterns") ? "patterns" : "effects";
  const choices = { effects: "What they add", patterns: "Where they look" };
  const choice = segmented("What the map shows", choices, kind, (value) => {
    onChange?.("map", value);
    showMap(value);
  });
  const hasMap = heads.length > 0 || attention.length > 1;
  if (hasMap) showMap(kind);
  showHead();
  const intro = "An attention head looks back at earlier tokens, and carries forward what it finds.";
  return section(
    "Where it looks",
    intro,
    hasBoth && el("div", { class: "option" }, choice),
    hasMap && overview,
    detail,
  );
}

/** @param {Attention} head @param {string[]} tokens */
function drawMatrix({ rows }, tokens) {
  const grid = drawGrid({
    label: "The weight that each token gives to each earlier one",
    kind: "matrix",
    columns: ["", ...tokens.map(chip)],
    rows: rows.map((row, query) => ({
      name: chip(tokens[query]),
      cells: row.map((weight, key) => ({
        content: weight >= 0.005 && String(Math.round(100 * weight)),
        heat: Math.sqrt(weight),
        title: `${visible(tokens[query])} gives ${percent(weight)} to ${visible(tokens[key])}`,
      })),
    })),
  });
  return el("details", {}, el("summary", {}, "Every token at once, in percent"), grid);
}

/** Shades the text by the weights of one token, which at first is the last. @param {Attention} head @param {string[]} tokens */
export function drawPattern(head, tokens) {
  const first = tokens.length - head.rows.length;
  const summary = el("p", { "aria-live": "polite" });
  const passage = passageOf(untinted(tokens), (query) => {
    const row = head.rows[query - first] ?? [];
    for (const [key, token] of passage.spans.entries()) {
      shade(token, Math.sqrt(row[key] ?? 0)).classList.toggle("unseen", key > query);
      token.title = key < row.length ? percent(row[key]) : "";
    }
    const keys = [...row.keys()].filter((key) => row[key] >= 0.005).sort((a, b) => row[b] - row[a]);
    const named = keys
      .slice(0, LISTED)
      .flatMap((key, i) => [i ? ", " : "", chip(tokens[key]), ` ${percent(row[key])}`]);
    if (!row.length) fill(summary, `Only the weights of the last ${count(head.rows.length)} tokens are kept here.`);
    else if (!keys.length) fill(summary, "From ", chip(tokens[query]), " it looks at many tokens, each only a little.");
    else fill(summary, "From ", chip(tokens[query]), " it looks most at ", named, ".");
  });
  passage.element.classList.add("small");
  passage.choose(tokens.length - 1);
  const habits = [
    (head.previous_token ?? 0) >= 0.3 && "It tends to look at the previous token. ",
    (head.induction ?? 0) >= 0.3 && "It tends to look at what followed the same token before, as induction heads do. ",
  ];
  const hint = "Choose another token to look back from there. A head that finds nothing rests on the first.";
  const matrix = !first && tokens.length <= MAX_PICTURED_TOKENS && drawMatrix(head, tokens);
  return [summary, passage.element, shareLegend("Weight"), el("p", { class: "note" }, habits, hint), matrix];
}
