/** The card that shows the current branch's text, and the command that writes it. */

import { commandBox } from "../command.js";
import { el, fill } from "../dom.js";
import { count, counted } from "../format.js";
import { post } from "../server.js";
import { tintLegend } from "../tokens.js";
import { setText, textBox } from "./composer.js";
import { TokenText } from "./text.js";
import { idsTo } from "./tree.js";

/** @import {Session} from "./session.js" */

/** @param {Session} session */
function replyForm(session) {
  const box = textBox("reply", "Reply");
  const form = el("form", { class: "prompt reply" }, box, el("button", {}, "Send"));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (box.value && session.conversation) session.reply(box.value, () => setText(box, ""));
  });
  return form;
}

/** @param {Session} session */
export function sheetOf(session) {
  const text = new TokenText((index) => session.choose(session.path[index]));
  const size = el("span", { class: "label size" });
  const action = el("button", { onclick: () => (session.isWriting ? session.stop() : session.writeMore()) });
  const reply = replyForm(session);
  const footer = el("div", { class: "row" }, action, size, tintLegend());
  const element = el("section", { class: "card sheet" }, text.element, reply, footer);

  const hasEnded = () => Boolean(session.end?.token.is_end && session.end.origin !== "markup");

  function showSize() {
    const full = `The model's context of ${count(session.info.max_positions)} tokens is full.`;
    size.textContent = session.isFull ? full : counted(session.path.length, "token");
  }

  function showState() {
    const { path, end, isWriting } = session;
    element.hidden = !end;
    text.element.ariaBusy = String(isWriting);
    text.markForks((index) => path[index].parent.children.length > 1);
    action.textContent = isWriting ? "Stop" : hasEnded() ? "Ended" : "Continue";
    action.disabled = !isWriting && (session.isFull || hasEnded());
    reply.hidden = !(end?.root.isChat && (isWriting || session.conversation));
    showSize();
  }

  session.on("text", () => {
    text.show(session.path);
    showState();
  });
  session.on("token", () => {
    text.extend(session.path);
    showSize();
  });
  session.on("choice", () => text.choose(session.chosen?.position ?? -1));
  session.on("busy", showState);
  showState();
  return { element, text: text.element };
}

/** Shows the command that writes the last tokens that were drawn with one set of settings. @param {Session} session */
export function commandOf(session) {
  const element = el("div", { class: "written" });
  let asking = new AbortController();

  async function update() {
    asking.abort();
    asking = new AbortController();
    const { path, end, isWriting } = session;
    const same = JSON.stringify(end?.sampling);
    if (isWriting || !end?.sampling) return fill(element);
    const before = path.findLast((node) => JSON.stringify(node.sampling) !== same);
    const drawn = path.slice((before?.position ?? 0) + 1).filter((node) => !node.token.is_end).length;
    if (!drawn) return fill(element);
    const body = { ids: idsTo(before), messages: before?.messages, sampling: end.sampling, count: drawn };
    const isAll = path.find((node) => node.origin === "drawn")?.previous === before;
    const title = isAll ? undefined : `The last ${counted(drawn, "token")} in a terminal`;
    try {
      fill(element, commandBox((await post("write-command", body, asking)).command, title));
    } catch {
      fill(element); // Whatever else the user does next will say what is wrong.
    }
  }

  session.on("text", update);
  session.on("busy", update);
  return element;
}
