/** The Inside view: the logit lens, the attention heads and what matters most, for the chosen token. */

import { recall, remember } from "../address.js";
import { commandBox } from "../command.js";
import { el, fill, keepingFocus, section, segmented } from "../dom.js";
import { counted } from "../format.js";
import { post } from "../server.js";
import { Task } from "../task.js";
import { drawHeads, drawPattern, headName, MAX_PICTURED_TOKENS } from "./heads.js";
import { drawLens } from "./lens.js";
import { Switches } from "./switches.js";
import { drawWhy } from "./why.js";

/** @import { Child } from "../dom.js" */
/** @import { Head } from "../records.js" */
/** @import { Work } from "../task.js" */
/** @import { Place, View } from "../types.js" */

const PARTS = { layers: "Layers", attention: "Attention", why: "What matters" };
const MAX_LENS_POSITIONS = 64;
const MAX_TOKENS_UNASKED = 64; // Explaining a longer text takes so long that it waits to be asked for.

class Inside {
  #part = Object.keys(PARTS).find((name) => name === recall("inside")) ?? "layers";
  #task = new Task();
  #patternTask = new Task();
  #content = el("div", { class: "result stack" });
  #switches = new Switches(
    (options, work) => this.#inspect(options, work),
    () => this.#part === "why" || this.#show(),
  );
  #place = /** @type {Place} */ ({});

  /** @param {HTMLElement} root */
  constructor(root) {
    const parts = segmented("What to see inside", PARTS, this.#part, (part) => {
      this.#part = part;
      remember("inside", part);
      this.#show();
    });
    const switches = [this.#switches.form(), this.#switches.panel];
    fill(
      root,
      el(
        "div",
        { class: "inside stack" },
        el("div", { class: "parts" }, parts),
        this.#task.element,
        this.#content,
        switches,
      ),
    );
  }

  /** @param {Place} place */
  moveTo(place) {
    const { ids, token } = this.#place;
    if (token?.id === place.token.id && ids.join() === place.ids.join()) return; // Only the sampling has changed.
    this.#place = place;
    this.#switches.refresh();
    this.#show();
  }

  /** @param {object} options @param {Work} work */
  #inspect(options, work) {
    const { ids, token } = this.#place;
    return post("inspect", { ids, token: token.id, ablate: this.#switches.sites, ...options }, work);
  }

  #show() {
    this.#patternTask.cancel();
    const { length } = this.#place.ids;
    if (this.#part === "layers") this.#run("Reading each layer", (work) => this.#lens(length, work));
    else if (this.#part === "attention") this.#run("Measuring each head", (work) => this.#heads(length, work));
    else if (length <= MAX_TOKENS_UNASKED) this.#explain();
    else this.#run("", async () => this.#offerToExplain(length));
  }

  /** @param {string} label @param {(work: Work) => Promise<Child[]>} draw */
  #run(label, draw) {
    this.#task.run(label, async (work) => {
      const children = await draw(work);
      keepingFocus(this.#content, () => fill(this.#content, children));
    });
  }

  /** @param {number} length @param {Work} work */
  async #lens(length, work) {
    const hasChoice = length > 1 && length <= MAX_LENS_POSITIONS;
    const positions = hasChoice && recall("lens") === "all" ? "all" : "last";
    const choice = segmented("Which tokens", { last: "Here", all: "After every token" }, positions, (value) => {
      remember("lens", value);
      this.#show();
    });
    for (const button of choice.querySelectorAll("button")) button.dataset.key = button.value;
    const { inspection, command } = await this.#inspect({ layers: true, positions }, work);
    return [drawLens(inspection, hasChoice && el("div", { class: "option" }, choice)), commandBox(command)];
  }

  /** @param {number} length @param {Work} work */
  async #heads(length, work) {
    const attention = length <= MAX_PICTURED_TOKENS ? ["all"] : [];
    const overview = await this.#inspect({ heads: true, attention }, work);
    const drawHead = (/** @type {Head} */ head) => {
      this.#patternTask.cancel();
      if (!overview.attending_layers.includes(head.layer)) {
        const note =
          "This layer is recurrent. It keeps a summary of the text and doesn't look back, so it has no weights.";
        return [el("p", { class: "note" }, note), commandBox(overview.command)];
      }
      const pattern = el("div", { class: "stack pattern" });
      this.#patternTask.run("Following the head", async (work) => {
        const { inspection, command } = await this.#inspect({ heads: true, attention: [headName(head)] }, work);
        fill(pattern, drawPattern(inspection.attention[0], inspection.prompt_tokens), commandBox(command));
      });
      return [this.#patternTask.element, pattern];
    };
    const drawSwitch = (/** @type {Head} */ head) => {
      const button = this.#switches.button(headName(head));
      // A head that is switched off no longer adds most, but it must stay in sight.
      button.addEventListener("click", () => remember("head", headName(head)));
      return button;
    };
    const state = { head: recall("head"), map: recall("map"), onChange: remember };
    return [drawHeads(overview.inspection, { drawHead, drawSwitch, ...state })];
  }

  #explain() {
    this.#run("Switching off each part in turn", async (work) => {
      const { inspection, command } = await this.#inspect({ why: true, ablate: [] }, work);
      return [drawWhy(inspection, (site) => this.#switches.button(site)), commandBox(command)];
    });
  }

  /** @param {number} length */
  #offerToExplain(length) {
    const intro = `To find out, the model runs once without each of the ${counted(length, "token")} before this one, and once without each head. For a text this long, that can take minutes.`;
    const button = el("button", { type: "button", class: "primary", onclick: () => this.#explain() }, "Find out");
    return [section("What does this token depend on?", intro, el("div", {}, button))];
  }
}

/** @type {View} */
export const insideView = {
  name: "inside",
  title: "Inside",
  mount(root) {
    const inside = new Inside(root);
    return (place) => inside.moveTo(place);
  },
};
