/** The tab that follows the chosen token through the output layer. */

import { commandBox } from "../command.js";
import { el, fill, keepingFocus } from "../dom.js";
import { post } from "../server.js";
import { Task } from "../task.js";
import { chip } from "../tokens.js";
import { drawOutputLayer } from "./steps.js";

/** @import {Place, View} from "../types.js" */
/** @import {Session} from "../writing/session.js" */

/** @param {Session} session @returns {View} */
export function outputView(session) {
  /** @param {HTMLElement} root */
  function mount(root) {
    const task = new Task();
    const result = el("div", { class: "result stack" });
    fill(root, task.element, result);
    return (/** @type {Place} */ { ids, token, sampling }) => {
      const previous = session.chosen?.previous;
      if (!previous) return;
      task.runNext("Predicting", async (work) => {
        const body = { ids, token: token.id, sampling, chat: previous.root.isChat };
        const { inspection, spread, command, end_ids } = await post("output-layer", body, work);
        const [winner, second] = inspection.positions[0].draw;
        const take = () => session.take(previous, { ...winner, is_end: end_ids.includes(winner.id) });
        const actions = [
          second && el("button", { "data-key": "race", onclick: () => session.nextSeed() }, "Race again"),
          winner.id !== token.id &&
            el("button", { "data-key": "race", onclick: take }, "Write on from ", chip(winner.token)),
          second && el("span", { class: "label" }, `Seed ${sampling.seed}`),
        ];
        keepingFocus(result, () =>
          fill(result, drawOutputLayer({ ...inspection, spread }, actions), commandBox(command)),
        );
      });
    };
  }
  return { name: "output", title: "Output layer", mount };
}
