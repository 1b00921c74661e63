/** Draws the tree of branches as an outline, with a row for each stretch of text between two forks. */

import { el, fill, keepingFocus } from "../dom.js";
import { percent, printable, visible } from "../format.js";
import { stretchFrom } from "./tree.js";

/** @import {Session} from "./session.js" */
/** @import {TokenNode} from "./tree.js" */

const SHOWN_TOKENS = 40;
const TOKENS_BEFORE_A_FORK = 7;

/** @param {TokenNode[]} nodes */
function words(nodes) {
  const text = nodes.map((node) => (node.origin === "markup" || node.token.is_end ? " " : node.text)).join("");
  return printable(text.replace(/\s*\n\s*/g, " ↵ "));
}

/** Summarises a stretch by its start and, if it leads to a fork, by its end. @param {TokenNode[]} stretch */
function summary(stretch) {
  const own = stretch.filter((node, i) => node.origin !== "markup" || stretch[i - 1]?.origin !== "markup");
  const [first] = stretch;
  const isSplit = stretch[stretch.length - 1].children.length > 0 && own.length > 2 * TOKENS_BEFORE_A_FORK;
  const lead = first.previous && el("b", {}, visible(first.token.token.replace(/^ (?=\S)/, "")));
  const start = own.slice(lead ? 1 : 0, isSplit ? -TOKENS_BEFORE_A_FORK : undefined).slice(0, SHOWN_TOKENS);
  const end = isSplit && el("span", { class: "ending" }, words(own.slice(-TOKENS_BEFORE_A_FORK)));
  return [el("span", { class: "opening" }, lead, words(start)), end];
}

/** @param {Session} session */
export function branchesOf(session) {
  const list = el("ul", { class: "branches" });
  const element = el("section", { class: "stack outline" }, el("h2", { class: "label" }, "Branches"), list);

  /** @param {TokenNode} node @param {string} key @returns {HTMLElement} */
  function item(node, key) {
    const stretch = stretchFrom(node);
    const { children } = stretch[stretch.length - 1];
    const { logprob } = node.token;
    const odds = logprob !== null && el("span", { class: "number" }, percent(Math.exp(logprob)));
    const isShown = session.path[node.position] === node;
    const visit = el(
      "button",
      { class: "quiet branch", "data-key": key, "aria-current": isShown, onclick: () => session.visit(node) },
      odds,
      summary(stretch),
    );
    const canPrune = (node.previous ? node.parent.children : session.roots).length > 1;
    const prune =
      canPrune &&
      el(
        "button",
        {
          class: "quiet prune",
          "aria-label": "Delete this branch",
          title: "Delete this branch",
          onclick: () => session.prune(node),
        },
        "×",
      );
    const below =
      children.length > 0 &&
      el(
        "ul",
        {},
        children.map((child, i) => item(child, `${key}.${i}`)),
      );
    return el("li", {}, el("div", {}, visit, prune), below);
  }

  function draw() {
    const firsts = session.roots.flatMap((root) => root.children);
    keepingFocus(list, () =>
      fill(
        list,
        firsts.map((node, i) => item(node, String(i))),
      ),
    );
    element.hidden = list.querySelectorAll("li").length < 2;
  }

  let updates = 0;
  session.on("text", draw);
  session.on("busy", () => {
    updates = 0;
    draw();
  });
  session.on("token", () => ++updates <= 16 && updates % 4 === 0 && draw()); // A row shows only a branch's start.
  draw();
  return element;
}
