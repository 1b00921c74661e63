/** Builds elements. A string always becomes text, never markup. */

/** @typedef {Node | string | null | undefined | false} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} Attributes */

/**
 * @template {HTMLElement | SVGElement} E
 * @param {E} element
 * @param {Attributes} attributes
 * @param {(Child | Child[])[]} children
 */
function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, String(value));
    else if (typeof value === "boolean" && !name.startsWith("aria-")) element.toggleAttribute(name, value);
    else if (value != null) element.setAttribute(name, String(value));
  }
  fill(element, ...children);
  return element;
}

/**
 * Makes an element, as in `el("button", {class: "quiet", onclick: stop, "--share": 0.4}, "Stop")`.
 * An attribute that starts with `--` sets a CSS variable, which the content security policy allows.
 *
 * @template {keyof HTMLElementTagNameMap} T
 * @param {T} tag
 * @param {Attributes} [attributes]
 * @param {(Child | Child[])[]} children
 */
export function el(tag, attributes = {}, ...children) {
  return build(document.createElement(tag), attributes, children);
}

/**
 * Makes an SVG element, as `el` makes an HTML one.
 *
 * @template {keyof SVGElementTagNameMap} T
 * @param {T} tag
 * @param {Attributes} [attributes]
 * @param {(Child | Child[])[]} children
 */
export function svg(tag, attributes = {}, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/**
 * Replaces an element's children, leaving out those that are null, undefined or false.
 *
 * @param {Element} element
 * @param {(Child | Child[])[]} children
 */
export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat()) if (child) element.append(child);
}

/**
 * Makes a section with a heading, a sentence or two that explain it, and its content.
 *
 * @param {string} title
 * @param {Child | Child[]} intro
 * @param {(Child | Child[])[]} children
 */
export function section(title, intro, ...children) {
  return el("section", { class: "section" }, el("h3", {}, title), el("p", { class: "intro" }, intro), ...children);
}

/**
 * Makes a row of buttons of which one is pressed. `choices` maps each value to its label.
 *
 * @param {string} label
 * @param {Record<string, string>} choices
 * @param {string} chosen
 * @param {(value: string) => void} onChoose
 */
export function segmented(label, choices, chosen, onChoose) {
  const group = el("div", { class: "segmented", role: "group", "aria-label": label });
  for (const [value, text] of Object.entries(choices)) {
    const button = el("button", { type: "button", value, "aria-pressed": value === chosen }, text);
    button.addEventListener("click", () => {
      press(group, value);
      onChoose(value);
    });
    group.append(button);
  }
  return group;
}

/**
 * Shows which of a group's buttons is pressed.
 *
 * @param {Element} group
 * @param {string} value
 */
export function press(group, value) {
  for (const button of group.querySelectorAll("button")) button.ariaPressed = String(button.value === value);
}

/**
 * Redraws a part of the page, and gives the focus back to the element that has the same `data-key`.
 *
 * @param {Element} part
 * @param {() => void} redraw
 */
export function keepingFocus(part, redraw) {
  const key = part.contains(document.activeElement) && document.activeElement?.getAttribute("data-key");
  redraw();
  const again = key && part.querySelector(`[data-key="${CSS.escape(key)}"]`);
  if (again instanceof HTMLElement) again.focus({ preventScroll: true });
}
