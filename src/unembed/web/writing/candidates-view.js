/** The tab that shows the chosen token's candidates, lets the user take another, and holds the sampling controls. */

import { commandBox } from "../command.js";
import { el, fill, keepingFocus } from "../dom.js";
import { post } from "../server.js";
import { Task } from "../task.js";
import { drawCandidates } from "./candidates.js";
import { controlsOf } from "./controls.js";

/** @import {Place, View} from "../types.js" */
/** @import {Prediction} from "./candidates.js" */
/** @import {TokenNode} from "./tree.js" */
/** @import {Session} from "./session.js" */

const MANY = 50;

/** @param {Session} session */
function ownTextForm(session) {
  const input = el("input", {
    type: "text",
    required: true,
    "aria-label": "Your own text",
    placeholder: "Or type your own",
  });
  const form = el("form", { class: "own" }, input);
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const { chosen } = session;
    if (!chosen?.previous) return;
    // A word's token starts with its space, which people don't think to type.
    const space = chosen.text.startsWith(" ") && /^[\p{L}\p{N}]/u.test(input.value) ? " " : "";
    session.type(chosen.previous, space + input.value, () => form.reset());
  });
  return form;
}

/** @param {Session} session @returns {View} */
export function candidatesView(session) {
  /** @param {HTMLElement} root */
  function mount(root) {
    const task = new Task();
    const vocabulary = session.info.models[0].vocab;
    const list = el("div", { class: "result" });
    const command = el("div");
    const controls = controlsOf(session);
    /** @type {number | undefined} */
    let top;
    /** @type {TokenNode | undefined} */
    let drawnFor;
    const more = el("button", { class: "quiet" }, "Show more");
    more.addEventListener("click", () => {
      top = top ? undefined : MANY;
      more.textContent = top ? "Show fewer" : "Show more";
      if (session.place) show(session.place);
    });
    const again = el(
      "button",
      { onclick: () => session.chosen && session.rewrite(session.chosen) },
      "Draw again from here",
    );
    const intro = el(
      "p",
      { class: "intro" },
      "The model writes one token at a time: a word, or a piece of one. These could have come here. Choose one to see where it leads, or click any other token in the text.",
    );
    const actions = el("div", { class: "row" }, again, ownTextForm(session), more);
    fill(root, intro, task.element, list, actions, el("hr"), controls.element, command);

    /** @param {TokenNode} node @param {TokenNode} previous @param {Prediction[]} rows */
    function draw(node, previous, rows) {
      const taken = previous.children.map((each) => each.token.id);
      const onChoose = (/** @type {Prediction} */ candidate) => session.take(previous, candidate);
      const options = { chosen: node.token.id, taken, vocabulary, onChoose };
      const table = drawCandidates(rows, options);
      // Replacing the rows for nothing would lose a click that has begun on one.
      if (node !== drawnFor || !table.isEqualNode(list.firstChild)) keepingFocus(list, () => fill(list, table));
      drawnFor = node;
    }

    /** @param {Place} place */
    function show({ ids, token, sampling }) {
      const node = session.chosen;
      const previous = node?.previous;
      if (!previous) return;
      if (node.candidates && node.sampling === sampling && !top) draw(node, previous, node.candidates);
      task.runNext("Predicting", async (work) => {
        const body = { ids, token: token.id, sampling, top, chat: previous.root.isChat };
        const answer = await post("candidates", body, work);
        if (node !== session.chosen) return;
        /** @type {{top_logprobs: Prediction[], named: Prediction[], kept: Record<string, number>}} */
        const { top_logprobs: likeliest, named, kept } = answer.inspection.positions[0];
        const rows = [...likeliest, ...named.filter((each) => each.rank && each.rank > likeliest.length)];
        draw(
          node,
          previous,
          rows.map((each) => ({ ...each, is_end: answer.end_ids.includes(each.id) })),
        );
        controls.showCuts(kept, vocabulary);
        fill(command, commandBox(answer.command));
      });
    }
    return show;
  }
  return { name: "candidates", title: "Candidates", mount };
}
