/** Draws a vector as a row of thin bars, and a running total as a line. */

import { svg } from "../dom.js";

const HEIGHT = 100;
const TALLEST = 2; // as a multiple of the 95th percentile

/** @param {number} width @param {string} label @param {SVGElement[]} parts */
function frame(width, label, parts) {
  const attributes = {
    viewBox: `0 0 ${width} ${HEIGHT}`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": label,
  };
  return svg("svg", { class: "strip", ...attributes }, parts);
}

/** Maps values to heights, so that they and zero just fit. @param {number[]} values */
function scaleFor(values) {
  const high = Math.max(0, ...values);
  const span = high - Math.min(0, ...values) || 1;
  return (/** @type {number} */ value) => (((high - value) / span) * HEIGHT).toFixed(2);
}

/** Draws a bar for each value. The few that would dwarf the rest are cut off. @param {number[]} all @param {string} label */
export function strip(all, label) {
  const sizes = Float64Array.from(all, Math.abs).sort();
  const limit = TALLEST * sizes[Math.floor(0.95 * sizes.length)] || Infinity;
  const values = all.map((value) => Math.min(Math.max(value, -limit), limit));
  const y = scaleFor(values);
  const bars = (/** @type {number} */ sign) =>
    values.map((value, x) => (value * sign > 0 ? `M${x} ${y(0)}V${y(value)}h1V${y(0)}z` : "")).join("");
  return frame(values.length, label, [
    svg("path", { class: "up", d: bars(1) }),
    svg("path", { class: "down", d: bars(-1) }),
  ]);
}

/** @param {number[]} totals @param {string} label */
export function totalLine(totals, label) {
  const y = scaleFor(totals);
  const line = `M0 ${y(0)}${totals.map((total, x) => `L${x + 1} ${y(total)}`).join("")}`;
  return frame(totals.length, label, [
    svg("path", { class: "area", d: `${line}V${y(0)}z` }),
    svg("path", { class: "line", d: line }),
  ]);
}

/** Draws a histogram on a logarithmic scale, on which a count of one can still be seen. @param {number[]} counts @param {string} label */
export function histogram(counts, label) {
  const heights = counts.map((each) => (each ? Math.log(2 * each) : 0));
  const y = scaleFor(heights);
  const d = heights.map((height, x) => `M${x + 0.1} ${y(0)}V${y(height)}h0.8V${y(0)}z`).join("");
  return frame(counts.length, label, [svg("path", { class: "counts", d })]);
}
