/** The Reading view: a pasted text by surprisal, or by where two models differ. */

import { recall, remember } from "../address.js";
import { commandBox } from "../command.js";
import { el, fill, segmented } from "../dom.js";
import { post } from "../server.js";
import { Task } from "../task.js";
import { drawComparison } from "./comparison.js";
import { drawScore } from "./score.js";

/** @import { Work } from "../task.js" */
/** @import { Page, View } from "../types.js" */

const EXAMPLE =
  "Once upon a time, a little girl lived at the edge of a dark forest. Every morning she drank a cup of hot gravel, " +
  "put on her red coat, and walked to school. One day, on the way home, she met a big bad accountant.";
const MAX_LINKED_CHARACTERS = 100_000; // The server reads no more, and a browser refuses a far longer address.

class Reading {
  #text = el("textarea", { "aria-label": "The text to read", placeholder: "Paste a text here", required: true });
  #task = new Task();
  #content = el("div", { class: "result stack" });
  #page;
  #names;
  /** Which model reads: "0", "1" or "both". */
  #reader = "0";

  /** @param {HTMLElement} root @param {Page} page */
  constructor(root, page) {
    this.#page = page;
    this.#names = page.info.models.map(({ name }) => name);
    this.#text.value = recall("reading") ?? EXAMPLE;
    this.#text.addEventListener("input", () => {
      remember("reading", this.#text.value.length <= MAX_LINKED_CHARACTERS ? this.#text.value : null);
      remember("reading-token", null);
    });
    this.#text.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) this.#text.form?.requestSubmit();
    });
    const onsubmit = (/** @type {Event} */ event) => {
      event.preventDefault();
      this.#read();
    };
    const hint = el("span", { class: "note" }, "Paste any text to see where it surprises the model.");
    const row = el("div", { class: "row" }, el("button", { class: "primary" }, "Read"), hint, this.#chooseReader());
    const form = el("form", { class: "stack", onsubmit }, this.#text, row);
    fill(root, el("div", { class: "reading stack" }, form, this.#task.element, this.#content));
    this.#read();
  }

  #chooseReader() {
    if (this.#names.length < 2) return null;
    const [first, second] = this.#names.map((name) => name.split(/[\\/]/).findLast(Boolean));
    const choices = { 0: `A: ${first}`, 1: `B: ${second}`, both: "Where they differ" };
    this.#reader = Object.keys(choices).find((name) => name === recall("reader")) ?? "both";
    return segmented("Which model reads", choices, this.#reader, (reader) => {
      this.#reader = reader;
      remember("reader", reader);
      this.#read();
    });
  }

  #read() {
    this.#task.run("Reading", async (work) => {
      fill(this.#content, await this.#draw(work));
    });
  }

  /** @param {Work} work */
  async #draw(work) {
    const text = this.#text.value;
    const isComparison = this.#reader === "both";
    const reply = await (isComparison
      ? post("compare", { text }, work)
      : post("read", { text, model: +this.#reader }, work));
    const options = {
      chosen: Number(recall("reading-token") ?? Number.NaN),
      onChoose: (/** @type {number} */ index) => remember("reading-token", String(index)),
      drawAction: (/** @type {string} */ before) =>
        el(
          "div",
          {},
          el("button", { type: "button", onclick: () => this.#page.write(before) }, "Write from here instead"),
        ),
      colouring: recall("colours"),
      onColour: (/** @type {string} */ name) => remember("colours", name),
    };
    return [
      isComparison ? drawComparison(reply.comparison, this.#names, options) : drawScore(reply.score, options),
      commandBox(reply.command, reply.file && `The same in a terminal, with the text saved as ${reply.file}`),
    ];
  }
}

/** @type {View} */
export const readingView = {
  name: "reading",
  title: "Reading",
  mount(root, page) {
    new Reading(root, page);
    return () => {};
  },
};
