/** Runs one piece of work at a time, and shows its progress, a way to cancel it, and any error. */

import { el, fill } from "./dom.js";

const PATIENCE_MS = 300; // Work that ends sooner than this shows nothing.

/**
 * @typedef {object} Work
 * @property {AbortSignal} signal
 * @property {(done: number, total: number) => void} progress
 * @property {() => void} showsItself Says that the work can now be seen, so that it needs no progress bar.
 */

export class Task {
  element = el("div", { class: "task", role: "status" });
  /** @type {AbortController | undefined} */
  #running;
  /** @type {(() => void) | undefined} */
  #next;

  /**
   * Cancels any earlier work and starts this, as in `task.run("Reading", async (work) => draw(await post(…, work)))`.
   *
   * @param {string} label
   * @param {(work: Work) => Promise<void>} job
   */
  async run(label, job) {
    this.cancel();
    const controller = new AbortController();
    this.#running = controller;
    const retry = el("button", { type: "button", onclick: () => this.run(label, job) }, "Try again");
    const onCancel = () => {
      this.cancel();
      this.#show("notice", el("span", {}, "Cancelled."), retry);
    };
    const meter = el("progress", { "aria-label": label });
    const cancel = el("button", { type: "button", onclick: onCancel }, "Cancel");
    const timer = setTimeout(() => this.#show("working", el("span", {}, `${label}…`), meter, cancel), PATIENCE_MS);
    controller.signal.addEventListener("abort", () => clearTimeout(timer));
    const showsItself = () => {
      clearTimeout(timer);
      if (this.element.firstChild) this.#show("");
    };
    try {
      await job({
        signal: controller.signal,
        progress: (value, max) => Object.assign(meter, { max, value }),
        showsItself,
      });
      if (!controller.signal.aborted) this.#show("");
    } catch (error) {
      if (!controller.signal.aborted) this.#show("error", message(error), retry);
    } finally {
      clearTimeout(timer);
      if (!controller.signal.aborted) {
        this.#running = undefined;
        this.#next?.();
      }
    }
  }

  /**
   * Runs short work once any earlier work has ended, unless newer work comes first. A slider that is being dragged
   * would otherwise cancel each answer before it came.
   *
   * @param {string} label
   * @param {(work: Work) => Promise<void>} job
   */
  runNext(label, job) {
    this.#next = () => this.run(label, job);
    if (!this.#running) this.#next();
  }

  cancel() {
    this.#running?.abort();
    this.#running = this.#next = undefined;
    this.#show("");
  }

  /**
   * @param {string} state
   * @param {import("./dom.js").Child[]} children
   */
  #show(state, ...children) {
    this.element.className = `task ${state}`;
    fill(this.element, children);
  }
}

/** Draws an error's message, with what is between backticks as code. @param {unknown} error */
export function message(error) {
  const parts = (error instanceof Error ? error.message : String(error)).split(/`([^`]+)`/);
  return el(
    "span",
    {},
    parts.map((part, i) => (i % 2 ? el("code", {}, part) : part)),
  );
}
