/** Puts the page together. */

import { recall, remember } from "./address.js";
import { el, fill, press, segmented } from "./dom.js";
import { headerWith } from "./header.js";
import { insideView } from "./inside/view.js";
import { outputView } from "./output/view.js";
import { panelOf } from "./panel.js";
import { readingView } from "./reading/view.js";
import { post } from "./server.js";
import { Task } from "./task.js";
import { branchesOf } from "./writing/branches.js";
import { candidatesView } from "./writing/candidates-view.js";
import { Composer } from "./writing/composer.js";
import { Session } from "./writing/session.js";
import { commandOf, sheetOf } from "./writing/sheet.js";

/** @import {Info, Page, View} from "./types.js" */

/** @type {View[]} Further tabs about the chosen token. */
const TABS = [insideView];
/** @type {View[]} The views that take the whole page, and are never given a place. */
const PAGES = [readingView];

const middle = el("div", { class: "middle" });
const main = el("main");

/**
 * @param {Session} session
 * @param {Composer} composer
 * @param {Page} page
 * @returns {View}
 */
function writingView(session, composer, page) {
  /** @param {HTMLElement} root */
  function mount(root) {
    const sheet = sheetOf(session);
    const panel = panelOf(session, page, [candidatesView(session), outputView(session), ...TABS]);
    const parts = [composer.element, session.task.element, sheet.element, branchesOf(session), commandOf(session)];
    fill(root, el("div", { class: "column" }, parts), panel);
    sheet.text.addEventListener("keydown", (event) => {
      const candidate = panel.querySelector('button.candidate[aria-current="true"]');
      if (event.key !== "Enter" || !(candidate instanceof HTMLElement)) return;
      event.preventDefault();
      candidate.focus();
    });
    root.addEventListener("keydown", (event) => {
      if (event.key !== "Escape") return;
      if (session.isWriting) session.stop();
      sheet.text.focus();
    });
    return () => {};
  }
  return { name: "writing", title: "Writing", mount };
}

/** @param {Info} info */
function start(info) {
  const session = new Session(info);
  const composer = new Composer(session);
  /** @type {Page} */
  const page = {
    info,
    write(text) {
      hasBegun = true;
      open("writing");
      composer.write(text);
    },
  };
  const views = [writingView(session, composer, page), ...PAGES];
  const switcher = segmented("View", Object.fromEntries(views.map((view) => [view.name, view.title])), "", open);
  /** @type {Map<View, HTMLElement>} */
  const roots = new Map();

  /** @param {string | null} name */
  function open(name) {
    const view = views.find((each) => each.name === name) ?? views[0];
    remember("view", view === views[0] ? null : view.name);
    press(switcher, view.name);
    for (const [each, root] of roots) root.hidden = each !== view;
    if (roots.has(view)) return;
    const root = main.appendChild(el("div", { class: `view view-${view.name}` }));
    roots.set(view, root);
    view.mount(root, page);
    if (view === views[0] && !session.restore() && !hasBegun) composer.begin();
  }

  let hasBegun = false;
  document.title = `unembed · ${info.model}`;
  fill(middle, el("span", { class: "model" }, info.model), switcher);
  fill(main);
  open(recall("view"));
}

const loading = new Task();
main.append(loading.element);
document.body.append(headerWith(middle), main);
loading.run("Loading", async (work) => {
  const [{ models }, controls] = await Promise.all([post("about", {}, work), post("controls", {}, work)]);
  start({ models, model: models[0].title, max_positions: models[0].context, ...controls });
});
