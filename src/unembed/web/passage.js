/** Makes a finished text whose tokens can be shaded and chosen. */

import { el } from "./dom.js";
import { printable } from "./format.js";
import { TokenText } from "./writing/text.js";

/** @import { Shown } from "./writing/text.js" */

/**
 * Gives each token its text. A character that spans several tokens goes to the last of them.
 *
 * @param {(import("./types.js").Piece & {logprob?: number})[]} pieces
 * @returns {Shown[]}
 */
export function decoded(pieces) {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  return pieces.map(({ bytes, token, logprob = null }, i) => ({
    text: bytes.length ? decoder.decode(Uint8Array.from(bytes), { stream: i + 1 < pieces.length }) : token,
    token: { token, logprob },
    origin: bytes.length ? "drawn" : "markup",
  }));
}

/** Leaves tokens that are known only by their names untinted. @param {string[]} tokens @returns {Shown[]} */
export function untinted(tokens) {
  return tokens.map((token) => ({ text: token, token: { token, logprob: null }, origin: "read" }));
}

/**
 * @param {Shown[]} tokens
 * @param {(index: number) => void} onChoose
 * @param {string} [before] Text to show first, which can't be chosen.
 */
export function passageOf(tokens, onChoose, before = "") {
  const text = new TokenText(choose);
  const { element } = text;
  element.classList.add("passage");
  text.show(tokens);
  const spans = [...element.querySelectorAll("span")];
  const context = printable(tokens[0]?.text.startsWith(" ") ? before.replace(/ $/, "") : before); // A shared space shows once.
  if (context) (element.firstElementChild ?? element).prepend(el("span", { class: "before" }, context));
  let chosen = -1;

  /** @param {number} index */
  function choose(index) {
    chosen = index;
    text.choose(index);
    onChoose(index);
  }

  // The text can scroll to its chosen token only once it is on the page.
  const observer = new ResizeObserver(() => {
    if (!element.clientHeight) return;
    observer.disconnect();
    text.choose(chosen);
  });
  observer.observe(element);
  return { element, spans, choose };
}
