/** The panel beside the text, whose tabs each tell something about the chosen token. */

import { recall, remember } from "./address.js";
import { el, fill, press, segmented } from "./dom.js";
import { percent, printable } from "./format.js";
import { chip } from "./tokens.js";

/** @import {Page, Place, View} from "./types.js" */
/** @import {Session} from "./writing/session.js" */

const CONTEXT_TOKENS = 8;

/**
 * @param {Session} session
 * @param {Page} page
 * @param {View[]} views
 */
export function panelOf(session, page, views) {
  /** @type {{view: View, root: HTMLElement, show?: (place: Place) => void, isStale: boolean}[]} */
  const tabs = views.map((view) => ({ view, root: el("div", { class: `tab stack tab-${view.name}` }), isStale: true }));
  let open = tabs.find((tab) => tab.view.name === recall("tab")) ?? tabs[0];
  const titles = Object.fromEntries(views.map((view) => [view.name, view.title]));
  const switcher = segmented("What to show", titles, open.view.name, (name) => {
    open = tabs.find((tab) => tab.view.name === name) ?? open;
    remember("tab", name);
    draw();
  });

  /** @param {number} by @param {string} label @param {string} symbol */
  function stepButton(by, label, symbol) {
    const step = () => session.chosen && session.choose(session.path[session.chosen.position + by] ?? session.chosen);
    return el("button", { class: "quiet step", "aria-label": label, title: label, onclick: step }, symbol);
  }

  const heading = el("h2", { class: "place" });
  const steps = el("div", { class: "steps" }, stepButton(-1, "Previous token", "‹"), stepButton(1, "Next token", "›"));
  const hint = el("p", { class: "intro hint" });
  const top = el("header", {}, heading, steps, switcher);
  const element = el(
    "section",
    { class: "card panel", "aria-label": "The chosen token" },
    top,
    hint,
    tabs.map((tab) => tab.root),
  );

  function drawHeading() {
    const { chosen, path } = session;
    if (!chosen) return fill(heading);
    const start = Math.max(0, chosen.position - CONTEXT_TOKENS);
    const before = path
      .slice(start, chosen.position)
      .map((node) => node.text)
      .join("");
    const context = el(
      "span",
      { class: "context" },
      el("bdi", {}, start > 0 && "…", printable(before).replaceAll("\n", " ↵ ")),
    );
    const { token, logprob } = chosen.token;
    fill(
      heading,
      context,
      chip(token),
      logprob !== null && el("span", { class: "number" }, percent(Math.exp(logprob))),
    );
  }

  function draw() {
    const { place, chosen, isWriting } = session;
    if (!chosen && isWriting && open.show) return; // The first new token is about to be chosen.
    drawHeading();
    press(switcher, open.view.name);
    hint.hidden = Boolean(place);
    hint.textContent = chosen
      ? "This is the first token. Nothing comes before it, so the model didn't predict it. Choose a later one."
      : "Choose any token of the text, to see what else the model might have written there, and why.";
    for (const tab of tabs) tab.root.hidden = !place || tab !== open;
    if (!place || !open.isStale) return;
    open.isStale = false;
    open.show ??= open.view.mount(open.root, page);
    open.show(place);
  }

  for (const event of ["choice", "sampling"]) {
    session.on(event, () => {
      for (const tab of tabs) tab.isStale = true;
      draw();
    });
  }
  session.on("busy", draw);
  draw();
  return element;
}
