/** The tree of branches. Each prompt has a root, and each node below that is one token. */

/** @import {Piece, Sampling} from "../types.js" */

/**
 * @typedef {{role: string, content: string}} Message
 * @typedef {string | Message[]} Prompt
 * @typedef {Piece & {logprob: number | null, is_end?: boolean, is_markup?: boolean}} Token
 * @typedef {"typed" | "markup" | "chosen" | "drawn"} Origin Who put a token there: the user, a template or the sampler.
 */

const LONGEST_PARTIAL_CHARACTER = 3; // bytes

export class TokenNode {
  /** @type {TokenNode[]} */
  children = [];
  /** @type {TokenNode | undefined} The child that was shown last. */
  next;
  /** @type {Sampling | undefined} The settings that drew it. */
  sampling;
  /** @type {import("./candidates.js").Prediction[] | undefined} Its candidates under those settings. */
  candidates;
  /** @type {Message[] | undefined} The conversation whose answer comes after it. */
  messages;

  /**
   * @param {Branching} parent
   * @param {Token} token
   * @param {Origin} origin
   */
  constructor(parent, token, origin) {
    /** @type {TokenNode | undefined} */
    this.previous = parent instanceof TokenNode ? parent : undefined;
    /** @type {Root} */
    this.root = rootOf(parent);
    /** @type {number} */
    this.position = this.previous ? this.previous.position + 1 : 0;
    this.token = token;
    this.origin = origin;
    const before = this.previous?.lastBytes ?? [];
    /** @type {number[]} */
    this.lastBytes = [...before, ...token.bytes].slice(-LONGEST_PARTIAL_CHARACTER);
    const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
    decoder.decode(Uint8Array.from(before), { stream: true });
    /** A character that spans several tokens is in the text of the last one. */
    this.text = decoder.decode(Uint8Array.from(token.bytes), { stream: true });
  }

  /** @returns {Branching} */
  get parent() {
    return this.previous ?? this.root;
  }
}

export class Root {
  /** @type {TokenNode[]} */
  children = [];
  /** @type {TokenNode | undefined} */
  next;

  /** @param {Prompt} prompt */
  constructor(prompt) {
    this.prompt = prompt;
    this.isChat = typeof prompt !== "string";
  }
}

/** @typedef {Root | TokenNode} Branching */

/** @param {Branching} node @returns {Root} */
function rootOf(node) {
  return node instanceof TokenNode ? node.root : node;
}

/**
 * Returns the child that has this token, which is added if there is none.
 *
 * @param {Branching} parent
 * @param {Token} token
 * @param {Origin} origin
 */
export function childFor(parent, token, origin) {
  let child = parent.children.find((each) => each.token.id === token.id);
  if (!child) {
    child = new TokenNode(parent, token, origin);
    parent.children.push(child);
  }
  return child;
}

/** Lists the nodes from the start of the text up to this one. @param {TokenNode | undefined} node */
export function pathTo(node) {
  const path = [];
  for (let each = node; each; each = each.previous) path.push(each);
  return path.reverse();
}

/** @param {TokenNode | undefined} node */
export function idsTo(node) {
  return pathTo(node).map((each) => each.token.id);
}

/** Follows the branches that were shown last, to the end of the text. @param {TokenNode} node */
export function endAfter(node) {
  let end = node;
  while (end.children.length) end = end.next ?? end.children[0];
  return end;
}

/** Lists a node and those that follow it, up to the next fork. @param {TokenNode} node */
export function stretchFrom(node) {
  const stretch = [node];
  for (let last = node; last.children.length === 1; last = last.children[0]) stretch.push(last.children[0]);
  return stretch;
}
