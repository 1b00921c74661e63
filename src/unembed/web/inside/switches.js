/** Keeps the heads and neurons that are switched off, and shows the odds before and after. */

import { recall, remember } from "../address.js";
import { commandBox } from "../command.js";
import { el, fill } from "../dom.js";
import { drawOdds } from "../odds.js";
import { Task } from "../task.js";

/** @import { Work } from "../task.js" */
/** @typedef {(options: object, work: Work) => Promise<any>} Inspect Calls the server about the chosen token. */

export class Switches {
  sites = recall("off")?.split(",") ?? [];
  #list = el("div", { class: "row" });
  #odds = el("div", { class: "result stack" });
  #task = new Task();
  panel = el(
    "aside",
    { class: "switched-off stack", "aria-label": "Switched off" },
    this.#list,
    this.#task.element,
    this.#odds,
  );
  #inspect;
  #onChange;

  /** @param {Inspect} inspect @param {() => void} onChange */
  constructor(inspect, onChange) {
    this.#inspect = inspect;
    this.#onChange = onChange;
  }

  /** @param {string[]} sites */
  #set(sites) {
    this.sites = sites;
    remember("off", sites.join());
    for (const button of document.querySelectorAll("button.switch")) this.#label(button);
    this.refresh();
    this.#onChange();
  }

  /** @param {Element} button */
  #label(button) {
    const site = button.getAttribute("data-key") ?? "";
    const action = this.sites.includes(site) ? "Switch on" : "Switch off";
    button.classList.toggle("off", this.sites.includes(site));
    button.textContent = action;
    button.ariaLabel = `${action} ${site}`;
  }

  /** @param {string} site */
  #toggle(site) {
    this.#set(this.sites.includes(site) ? this.sites.filter((each) => each !== site) : [...this.sites, site]);
  }

  /** Makes the button that switches a site off, or on again. @param {string} site */
  button(site) {
    const button = el("button", {
      type: "button",
      class: "switch",
      "data-key": site,
      onclick: () => this.#toggle(site),
    });
    this.#label(button);
    return button;
  }

  /** Makes the form that switches off any site by its name, once the server has accepted that. */
  form() {
    const task = new Task();
    const input = el("input", { type: "text", size: 10, required: true, placeholder: "1.0", spellcheck: "false" });
    const add = async (/** @type {Work} */ work) => {
      const site = input.value.trim();
      await this.#inspect({ ablate: [site] }, work);
      input.value = "";
      if (!this.sites.includes(site)) this.#toggle(site);
    };
    const onsubmit = (/** @type {Event} */ event) => {
      event.preventDefault();
      task.run("Checking the name", add);
    };
    const label = el("label", {}, "Name ", input);
    const names = "In layer 1, 1.0 is head 0, 1.n25 is neuron 25, 1.attn is all its heads and 1.mlp all its neurons.";
    const form = el("form", { class: "row", onsubmit }, label, el("button", {}, "Switch off"));
    const content = el("div", { class: "stack" }, el("p", { class: "note" }, names), form, task.element);
    return el("details", {}, el("summary", {}, "Switch off any head or neuron"), content);
  }

  /** Shows what is switched off, and what that does to the chosen token. */
  refresh() {
    this.panel.hidden = !this.sites.length;
    if (!this.sites.length) return this.#task.cancel();
    const buttons = this.sites.map((site) => {
      const attributes = { type: "button", "aria-label": `Switch ${site} on again`, onclick: () => this.#toggle(site) };
      return el("button", attributes, `${site} ×`);
    });
    const reset = el("button", { type: "button", class: "quiet", onclick: () => this.#set([]) }, "Switch all on");
    fill(this.#list, el("h3", {}, "Switched off"), buttons, reset);
    this.#task.run("Running without them", async (work) => {
      const { inspection, command } = await this.#inspect({ ablate: this.sites }, work);
      const [{ named, top_logprobs: top, displaced }] = inspection.positions;
      const terminal = el(
        "details",
        {},
        el("summary", { class: "label" }, "The same in a terminal"),
        commandBox(command, ""),
      );
      fill(this.#odds, drawOdds([...named, ...top.slice(0, 2), ...displaced.slice(0, 1)], named[0].id), terminal);
    });
  }
}
