/** The bar at the top of the page, with the buttons that change how the page looks. */

import { link } from "./address.js";
import { copyButton } from "./command.js";
import { el } from "./dom.js";

const { dataset } = document.documentElement;

/**
 * Makes a button that switches a `data-` attribute of the page between two values. This browser remembers the choice.
 *
 * @param {string} key
 * @param {Record<string, string>} labels For each value, the label of the button that leads to it.
 * @param {string} usual
 */
function lookButton(key, labels, usual) {
  const other = () => Object.keys(labels).find((value) => value !== (dataset[key] ?? usual)) ?? usual;
  const stored = localStorage.getItem(key);
  if (stored) dataset[key] = stored;
  const button = el("button", { class: "quiet" }, labels[other()]);
  button.addEventListener("click", () => {
    const value = other();
    dataset[key] = value;
    if (value === usual) localStorage.removeItem(key);
    else localStorage.setItem(key, value);
    button.textContent = labels[other()];
  });
  return button;
}

/** @param {HTMLElement} middle */
export function headerWith(middle) {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const buttons = [
    copyButton("Copy link", link),
    lookButton("size", { usual: "Smaller", large: "Larger" }, "usual"),
    lookButton("theme", { light: "Light", dark: "Dark" }, system),
  ];
  return el("header", { class: "top" }, el("h1", {}, "unembed"), middle, el("div", { class: "looks" }, buttons));
}
