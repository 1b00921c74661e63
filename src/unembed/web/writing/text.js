/** Draws a text whose tokens are tinted by their probability, and can be chosen with a pointer or the arrow keys. */

import { el } from "../dom.js";
import { percent, printable, visible } from "../format.js";
import { tint } from "../tokens.js";

/** @typedef {{text: string, token: {token: string, logprob: number | null, is_end?: boolean}, origin: string}} Shown */

const BLOCK_TOKENS = 120; // A line break starts a new block after this many, so that a new token lays out only its own.
const FOLLOWING_PIXELS = 48; // The view follows new text while it is this near the end.
let texts = 0;

export class TokenText {
  element = el("div", { class: "prose text", role: "listbox", tabindex: 0, "aria-orientation": "horizontal" });
  /** @type {Shown[]} */
  #shown = [];
  /** @type {HTMLElement[]} */
  #spans = [];
  #chosen = -1;
  #name = `text${++texts}`;
  #isFollowing = true;
  #frame = 0;

  /** @param {(index: number) => void} onChoose */
  constructor(onChoose) {
    const { element } = this;
    element.ariaLabel = "The text. The arrow keys choose a token.";
    element.addEventListener("click", (event) => {
      const index = this.#spans.indexOf(/** @type {HTMLElement} */ (event.target));
      if (index >= 0) onChoose(index);
    });
    element.addEventListener("keydown", (event) => {
      const index = event.altKey || event.ctrlKey || event.metaKey ? undefined : this.#indexAfter(event.key);
      if (index === undefined || !this.#spans.length) return;
      event.preventDefault();
      onChoose(Math.min(Math.max(index, 0), this.#spans.length - 1));
    });
    let lastTop = 0;
    element.addEventListener("scroll", () => {
      const isNearEnd = element.scrollHeight - element.scrollTop - element.clientHeight < FOLLOWING_PIXELS;
      if (isNearEnd || element.scrollTop < lastTop) this.#isFollowing = isNearEnd;
      lastTop = element.scrollTop;
    });
  }

  /** Shows these tokens, and keeps the elements of those that it already shows. @param {Shown[]} tokens */
  show(tokens) {
    let kept = 0;
    while (kept < tokens.length && tokens[kept] === this.#shown[kept]) kept++;
    this.#shown.length = kept;
    for (const span of this.#spans.splice(kept)) {
      if (span.previousSibling instanceof Text) span.previousSibling.remove();
      span.remove();
    }
    while (this.element.lastChild && !this.element.lastChild.firstChild) this.element.lastChild.remove();
    for (const token of tokens.slice(kept)) this.#append(token);
    this.#isFollowing = true;
  }

  /** Shows the tokens that have just been added to those that it shows. @param {Shown[]} tokens */
  extend(tokens) {
    for (const token of tokens.slice(this.#shown.length)) this.#append(token);
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      if (this.#isFollowing) this.element.scrollTop = this.element.scrollHeight;
    });
  }

  /** Marks the token at this index as chosen, or none for -1. @param {number} index */
  choose(index) {
    this.#spans[this.#chosen]?.removeAttribute("aria-selected");
    this.#chosen = index;
    const span = this.#spans[index];
    span?.setAttribute("aria-selected", "true");
    if (!span) return this.element.removeAttribute("aria-activedescendant");
    this.element.setAttribute("aria-activedescendant", span.id);
    const [box, view] = [span.getBoundingClientRect(), this.element.getBoundingClientRect()];
    const isHidden = box.top < view.top || box.bottom > view.bottom;
    if (isHidden) this.element.scrollTop += box.top - view.top - view.height / 2;
  }

  /** Marks the tokens at which another branch begins. @param {(index: number) => boolean} isFork */
  markForks(isFork) {
    for (const [index, span] of this.#spans.entries()) span.classList.toggle("fork", isFork(index));
  }

  /** @param {Shown} shown */
  #append(shown) {
    const { text, token, origin } = shown;
    const isTinted = token.logprob !== null && (origin === "drawn" || origin === "chosen");
    const classes = ["token", origin, token.is_end && "markup", isTinted && tint(token.logprob ?? 0)];
    const odds = token.logprob === null ? "" : `  ${percent(Math.exp(token.logprob))}`;
    const attributes = {
      id: `${this.#name}-${this.#spans.length}`,
      role: "option",
      title: visible(token.token) + odds,
    };
    const hasSpace = /^ \S/.test(text); // It is left untinted, so that words stand apart.
    const span = el(
      "span",
      { class: classes.filter(Boolean).join(" "), ...attributes },
      printable(text.slice(hasSpace ? 1 : 0)),
    );
    span.classList.toggle("break", text.startsWith("\n"));
    let block = this.element.lastElementChild;
    if (!block || (block.childElementCount > BLOCK_TOKENS && this.#shown.at(-1)?.text.endsWith("\n"))) {
      block = this.element.appendChild(el("div", { dir: "auto", role: "none" }));
    }
    if (hasSpace) block.append(" ");
    block.append(span);
    this.#shown.push(shown);
    this.#spans.push(span);
  }

  /** @param {string} key */
  #indexAfter(key) {
    if (key === "ArrowUp" || key === "ArrowDown") return this.#onNextLine(key === "ArrowUp" ? -1 : 1);
    return { ArrowLeft: this.#chosen - 1, ArrowRight: this.#chosen + 1, Home: 0, End: Infinity }[key];
  }

  /** Finds the token above or below the chosen one. @param {1 | -1} step */
  #onNextLine(step) {
    const boxOf = (/** @type {number} */ index) =>
      [...(this.#spans[index]?.getClientRects() ?? [])].findLast((box) => box.width);
    const from = boxOf(this.#chosen);
    let best = { index: this.#chosen + step, distance: Infinity };
    let line;
    for (let index = this.#chosen + step; from && this.#spans[index]; index += step) {
      const box = boxOf(index);
      if (!box || Math.abs(box.bottom - from.bottom) < from.height / 2) continue;
      line ??= box;
      if (Math.abs(box.bottom - line.bottom) > line.height / 2) break;
      const distance = Math.abs(box.left + box.right - from.left - from.right);
      if (distance < best.distance) best = { index, distance };
    }
    return best.index;
  }
}
