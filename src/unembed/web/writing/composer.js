/** The form in which the user types a prompt. What is typed is kept in the address. */

import { recall, remember } from "../address.js";
import { el, fill, press, segmented } from "../dom.js";

/** @import {Session} from "./session.js" */
/** @import {Prompt} from "./tree.js" */

const EXAMPLES = {
  text: ["The cat sat on the", "The capital of France is", "def fibonacci(n):"],
  chat: ["Why is the sky blue?", "Write a haiku.", "What is 17 + 25?"],
};

/**
 * Makes a text box that grows with its text, in which Enter submits the form and Shift+Enter starts a new line.
 *
 * @param {string} key Its text's name in the address.
 * @param {string} label
 */
export function textBox(key, label) {
  const box = el("textarea", { rows: 1, dir: "auto", "aria-label": label, placeholder: label }, recall(key));
  box.addEventListener("input", () => remember(key, box.value));
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    box.form?.requestSubmit();
  });
  return box;
}

/**
 * @param {HTMLTextAreaElement} box
 * @param {string} text
 */
export function setText(box, text) {
  box.value = text;
  box.dispatchEvent(new Event("input"));
}

export class Composer {
  #box = textBox("prompt", "Type the start of a text");
  #system = textBox("system", "A system message, which tells the model how to behave (optional)");
  #submit = el("button", { class: "primary" });
  #examples = el("div", { class: "examples" });
  #modes = segmented("Kind of prompt", { text: "Text", chat: "Chat" }, "", (mode) => this.#setMode(mode === "chat"));
  #noChat = el(
    "p",
    { class: "note" },
    "This model only continues texts. To chat, start ",
    el("code", {}, "unembed ui -m smollm2-instruct"),
    ".",
  );
  #isChat = false;

  /** @param {Session} session */
  constructor(session) {
    this.session = session;
    const box = el("div", { class: "prompt" }, this.#box, this.#submit);
    const below = el("div", { class: "row" }, this.#modes, this.#examples);
    this.element = el("form", { class: "composer stack" }, box, this.#system, below, this.#noChat);
    this.element.addEventListener("submit", (event) => {
      event.preventDefault();
      session.start(this.#prompt);
    });
    this.#system.classList.add("system");
    this.#setMode(session.info.can_chat && recall("mode") !== "text");

    // The form follows the branch that is shown, unless that would replace something new that the user has typed.
    let root = session.end?.root;
    session.on("text", () => {
      const isKnown = root && JSON.stringify(root.prompt) === JSON.stringify(this.#prompt);
      const isAnother = root !== session.end?.root;
      root = session.end?.root;
      if (root && isAnother && isKnown) this.#fill(root.prompt);
    });
  }

  /** Writes after this prompt. @param {Prompt} prompt */
  write(prompt) {
    this.#fill(prompt);
    this.session.start(this.#prompt);
  }

  /** Writes after an example, unless the user has already typed something. */
  begin() {
    if (!this.#box.value) this.#writeExample(EXAMPLES[this.#isChat ? "chat" : "text"][0]);
  }

  /** @param {string} text */
  #writeExample(text) {
    setText(this.#box, text);
    this.session.start(this.#prompt);
  }

  /** @returns {Prompt} */
  get #prompt() {
    if (!this.#isChat) return this.#box.value;
    const system = this.#system.value ? [{ role: "system", content: this.#system.value }] : [];
    return [...system, { role: "user", content: this.#box.value }];
  }

  /** @param {Prompt} prompt */
  #fill(prompt) {
    this.#setMode(typeof prompt !== "string");
    setText(this.#box, typeof prompt === "string" ? prompt : prompt[prompt.length - 1].content);
    if (typeof prompt !== "string") setText(this.#system, prompt.length > 1 ? prompt[0].content : "");
  }

  /** @param {boolean} wantsChat */
  #setMode(wantsChat) {
    this.#isChat = wantsChat && this.session.info.can_chat;
    const mode = this.#isChat ? "chat" : "text";
    if (this.session.info.can_chat) remember("mode", mode);
    press(this.#modes, mode);
    this.#noChat.hidden = wantsChat === this.#isChat;
    this.#system.hidden = !this.#isChat;
    this.#submit.textContent = this.#isChat ? "Ask" : "Write";
    this.#box.placeholder = this.#box.ariaLabel = this.#isChat ? "Type a message" : "Type the start of a text";
    const button = (/** @type {string} */ text) =>
      el("button", { type: "button", class: "quiet", onclick: () => this.#writeExample(text) }, text);
    fill(this.#examples, el("span", { class: "label" }, "Try"), EXAMPLES[mode].map(button));
  }
}
