/** Shows the command that gives the same result as a view. */

import { el } from "./dom.js";

/** @param {string} command */
export function commandBox(command, title = "The same in a terminal") {
  // An option is kept whole, since a line could otherwise break after its first hyphen.
  const words = command.split(/(?<= )(--?[a-z][a-z-]*)/).map((part, i) => (i % 2 ? el("span", {}, part) : part));
  const code = el("code", {}, words);
  const button = copyButton("Copy", () => command);
  return el("div", { class: "command" }, el("span", { class: "label" }, title), el("div", {}, code, button));
}

/**
 * Makes a button that copies a text, and says so for a moment.
 *
 * @param {string} label
 * @param {() => string} text
 */
export function copyButton(label, text) {
  const button = el("button", { type: "button", class: "quiet", "aria-live": "polite" }, label);
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(text());
      button.textContent = "Copied";
    } catch {
      button.textContent = "The browser won't copy";
    }
    setTimeout(() => button.replaceChildren(label), 1500);
  });
  return button;
}
