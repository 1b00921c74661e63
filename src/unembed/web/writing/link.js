/** Writes the tree of branches into a link, and reads it back. A link has only ids, and the model supplies the rest. */

import { post } from "../server.js";
import { childFor, idsTo, Root } from "./tree.js";

/** @import {Work} from "../task.js" */
/** @import {Sampling} from "../types.js" */
/** @import {Branching, Message, Origin, Prompt, TokenNode} from "./tree.js" */

/**
 * @typedef {object} Run Consecutive tokens of one origin. Nodes are numbered in the order of the runs.
 * @property {number} [after] The number of the node before it, unless it starts a prompt.
 * @property {Prompt} [prompt]
 * @property {string} ids In base 36, with a dot between each two.
 * @property {Origin} origin
 * @property {Sampling} [sampling]
 * @property {Message[]} [messages]
 *
 * @typedef {{roots: Root[], end?: TokenNode, chosen?: TokenNode}} Texts
 * @typedef {{model: string, runs: Run[], end: number, chosen: number}} Packed
 */

const DAMAGED = "This link is incomplete or damaged, so its branches can't be shown.";

/**
 * @param {string} model
 * @param {Texts} texts
 */
export function pack(model, { roots, end, chosen }) {
  /** @type {Map<TokenNode | undefined, number>} */
  const numbers = new Map();
  /** @type {Run[]} */
  const runs = [];
  const starts = roots.flatMap((root) => root.children).reverse();
  for (let first = starts.pop(); first; first = starts.pop()) {
    const { origin, sampling, previous, root } = first;
    const ids = [];
    let last = first;
    for (;;) {
      numbers.set(last, numbers.size);
      ids.push(last.token.id.toString(36));
      const [child] = last.children;
      if (last.children.length !== 1 || last.messages || child.origin !== origin || child.sampling !== sampling) break;
      last = child;
    }
    const place = previous ? { after: numbers.get(previous) } : { prompt: root.prompt };
    runs.push({ ...place, ids: ids.join("."), origin, sampling, messages: last.messages });
    starts.push(...last.children.toReversed());
  }
  const json = JSON.stringify({ model, runs, end: numbers.get(end), chosen: numbers.get(chosen) });
  return new TextEncoder().encode(json).toBase64({ alphabet: "base64url", omitPadding: true });
}

/** @param {unknown} value */
function isMessages(value) {
  return Array.isArray(value) && value.length > 0 && value.every((each) => typeof each?.content === "string");
}

/** @param {string} text @returns {Packed} */
function parse(text) {
  try {
    /** @type {Packed} */
    const packed = JSON.parse(new TextDecoder().decode(Uint8Array.fromBase64(text, { alphabet: "base64url" })));
    let count = 0;
    for (const { after, prompt, ids, messages } of packed.runs) {
      const hasPlace = after === undefined ? typeof prompt === "string" || isMessages(prompt) : after < count;
      if (!hasPlace || (messages && !isMessages(messages))) throw new Error("A run is malformed.");
      count += ids.split(".").length;
    }
    return packed;
  } catch (error) {
    throw new Error(DAMAGED, { cause: error });
  }
}

/**
 * @param {string} model
 * @param {string} text
 * @param {Work} work
 * @returns {Promise<Texts>}
 */
export async function unpack(model, text, { signal, progress }) {
  const packed = parse(text);
  if (packed.model !== model) {
    throw new Error(`This link's branches were written by ${packed.model}, but this server runs ${model}.`);
  }
  const total = packed.runs.reduce((sum, run) => sum + run.ids.split(".").length, 0);
  const roots = [];
  /** @type {TokenNode[]} */
  const nodes = [];
  for (const run of packed.runs) {
    const previous = run.after === undefined ? undefined : nodes[run.after];
    const root = previous?.root ?? new Root(run.prompt ?? "");
    if (!previous) roots.push(root);
    const before = idsTo(previous);
    const ids = [...before, ...run.ids.split(".").map((id) => Number.parseInt(id, 36))];
    const work = { signal, progress: (/** @type {number} */ done) => progress(nodes.length + done, total) };
    const { tokens } = await post("score", { ids, start: before.length, chat: root.isChat }, work);
    /** @type {Branching} */
    let parent = previous ?? root;
    for (const token of tokens) {
      parent = childFor(parent, token, run.origin);
      parent.sampling = run.sampling;
      nodes.push(parent);
    }
    nodes[nodes.length - 1].messages = run.messages;
  }
  return { roots, end: nodes[packed.end], chosen: nodes[packed.chosen] };
}
