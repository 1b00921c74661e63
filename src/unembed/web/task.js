/** Runs one piece of work at a time, and shows its progress, a way to cancel it, and any error. */

import { el, fill } from "./dom.js";

const PATIENCE_MS = 300; // Work that ends sooner than this shows nothing.

/** @typedef {{signal: AbortSignal, progress: (done: number, total: number) => void}} Work */

export class Task {
  element = el("div", { class: "task", role: "status" });
  /** @type {AbortController | undefined} */
  #running;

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
    try {
      await job({ signal: controller.signal, progress: (value, max) => Object.assign(meter, { max, value }) });
      if (!controller.signal.aborted) this.#show("");
    } catch (error) {
      if (!controller.signal.aborted) this.#show("error", message(error), retry);
    } finally {
      clearTimeout(timer);
    }
  }

  cancel() {
    this.#running?.abort();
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
  return el("span", {}, parts.map((part, i) => (i % 2 ? el("code", {}, part) : part)));
}
