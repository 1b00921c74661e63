/**
 * What the user has written, and everything that changes it. The parts of the page listen for these events:
 * "text" when another branch is shown, "token" when it grows, "choice", "sampling", and "busy".
 */

import { recall, remember, rememberLater } from "../address.js";
import { post } from "../server.js";
import { Task } from "../task.js";
import { pack, unpack } from "./link.js";
import { childFor, endAfter, idsTo, pathTo, Root } from "./tree.js";

/** @import {Work} from "../task.js" */
/** @import {Info, Place, Sampling} from "../types.js" */
/** @import {Branching, Prompt, Token, TokenNode} from "./tree.js" */

/** @typedef {Token & {candidates: import("./candidates.js").Prediction[]}} Written */

const SHOW_EVERY_MS = 60; // Drawing each token as it comes would take the processor from the model.
const SAVE_EVERY_TOKENS = 200;
const DEFAULT_LENGTH = 60;
const DEFAULT_CHAT_LENGTH = 400;

export class Session extends EventTarget {
  /** @type {Root[]} */
  roots = [];
  /** @type {TokenNode[]} The branch that is shown. */
  path = [];
  /** @type {TokenNode | undefined} */
  chosen;
  task = new Task();
  isWriting = false;
  /** @type {Promise<unknown> | undefined} */
  #restoring;

  /** @param {Info} info */
  constructor(info) {
    super();
    this.info = info;
    const settings = Object.entries(info.sampling).map(([name, value]) => {
      return [name, recallNumber(name) ?? value ?? 1];
    });
    /** @type {Sampling} */
    this.sampling = Object.fromEntries(settings);
    this.length = recallNumber("length");
    for (const event of ["text", "choice", "busy"]) this.on(event, () => this.#save());
  }

  #save() {
    // Until there is a text, the address may hold one that is yet to be restored.
    if (this.end) rememberLater("tree", () => pack(this.info.model, this));
  }

  /**
   * @param {string} event
   * @param {() => void} listener
   */
  on(event, listener) {
    this.addEventListener(event, listener);
  }

  /** @param {string} event */
  #tell(event) {
    this.dispatchEvent(new Event(event));
  }

  get end() {
    return this.path.at(-1);
  }

  get isFull() {
    return this.path.length >= this.info.max_positions;
  }

  /** @returns {Place | undefined} */
  get place() {
    const { chosen, sampling } = this;
    return chosen?.previous && { ids: idsTo(chosen.previous), token: chosen.token, sampling };
  }

  /** The conversation with its last answer, unless this branch is no longer one that the chat template could write. */
  get conversation() {
    const asked = this.path.findLast((node) => node.messages);
    if (!asked?.messages) return undefined;
    const answer = this.path.slice(asked.position + 1, this.end?.token.is_end ? -1 : undefined);
    if (!answer.length || answer.some((node) => node.token.is_end || node.origin === "markup")) return undefined;
    const content = answer.map((node) => node.text).join("");
    return [...asked.messages, { role: "assistant", content: content.trimStart() }];
  }

  /** @param {Sampling} changes */
  adjust(changes) {
    this.sampling = { ...this.sampling, ...changes };
    for (const [name, value] of Object.entries(this.sampling)) remember(name, String(value));
    this.#tell("sampling");
  }

  nextSeed() {
    this.adjust({ seed: this.sampling.seed + 1 });
  }

  /** @param {number | undefined} length */
  setLength(length) {
    this.length = length;
    remember("length", length ? String(length) : null);
  }

  /** @param {TokenNode | undefined} node */
  choose(node) {
    this.chosen = node;
    this.#tell("choice");
  }

  /** Shows the branch that goes through a node, and chooses that node. @param {TokenNode} node */
  visit(node) {
    this.stop();
    this.#show(endAfter(node));
    this.choose(node.previous ? node : this.path.find((each) => each.origin === "drawn"));
  }

  /** Deletes a node and all that follows it. @param {TokenNode} node */
  prune(node) {
    this.stop();
    const { parent, root } = node;
    parent.children = parent.children.filter((each) => each !== node);
    if (parent.next === node) parent.next = undefined;
    if (!root.children.length) this.roots = this.roots.filter((each) => each !== root);
    const instead = parent.children[0] ?? this.roots.at(-1)?.children[0];
    if (this.path[node.position] === node && instead) this.visit(instead);
    else this.#show(this.end);
  }

  stop() {
    this.task.cancel();
    this.#setWriting(false);
  }

  /** Writes after a prompt. A second time, that would give the same text, so the seed moves on. @param {Prompt} prompt */
  async start(prompt) {
    await this.#restoring; // Writing would cancel it, and then replace the link's branches.
    const known = this.roots.find((root) => JSON.stringify(root.prompt) === JSON.stringify(prompt));
    if (known) this.nextSeed();
    return this.#run(async (work) => {
      const { tokens } = await post("encode", { prompt, chat: typeof prompt !== "string" }, work);
      const root = known ?? new Root(prompt);
      if (!known) this.roots.push(root);
      await this.#write(insert(root, tokens, prompt), work);
    });
  }

  /** Adds a message to the conversation, and calls `onSent` once it is safely in the tree. @param {string} content @param {() => void} onSent */
  reply(content, onSent) {
    const root = this.path[0].root;
    const prompt = [...(this.conversation ?? []), { role: "user", content }];
    return this.#run(async (work) => {
      const { tokens } = await post("encode", { prompt, chat: true }, work);
      onSent();
      await this.#write(insert(root, tokens, prompt), work);
    });
  }

  writeMore() {
    return this.#run((work) => this.#write(this.path[this.path.length - 1], work, this.chosen));
  }

  /** Draws a token and what follows it again, with the next seed. @param {TokenNode} node */
  rewrite({ previous }) {
    this.nextSeed();
    if (previous) this.#run((work) => this.#write(previous, work));
  }

  /**
   * Puts a candidate after a node and writes on, or returns to its branch if it has one.
   *
   * @param {TokenNode} previous
   * @param {Token} candidate
   */
  take(previous, candidate) {
    const node = childFor(previous, candidate, "chosen");
    if (node.children.length || node.token.is_end) this.visit(node);
    else this.#run((work) => this.#write(node, work, node));
  }

  /**
   * Puts the user's own text after a node, and writes on.
   *
   * @param {TokenNode} previous
   * @param {string} text
   * @param {() => void} onTaken
   */
  type(previous, text, onTaken) {
    return this.#run(async (work) => {
      const { tokens } = await post("append", { ids: idsTo(previous), text, chat: previous.root.isChat }, work);
      const end = insert(previous, tokens);
      onTaken();
      await this.#write(end, work, pathTo(end)[previous.position + 1]);
    });
  }

  /** Restores the branches that the address has. Returns false if it has none. */
  restore() {
    const packed = recall("tree");
    if (!packed) return false;
    this.task.run("Restoring the text", (work) => {
      const restored = unpack(this.info.model, packed, work).then(({ roots, end, chosen }) => {
        this.roots = roots;
        this.#show(end);
        this.choose(chosen);
      });
      this.#restoring = Promise.allSettled([restored]);
      return restored;
    });
    return true;
  }

  /** @param {TokenNode | undefined} end */
  #show(end) {
    this.path = pathTo(end);
    for (const node of this.path) node.parent.next = node;
    this.#tell("text");
  }

  /** @param {boolean} isWriting */
  #setWriting(isWriting) {
    this.isWriting = isWriting;
    this.#tell("busy");
  }

  /** @param {(work: Work) => Promise<void>} job */
  #run(job) {
    return this.task.run("Reading the text", async (work) => {
      const finish = () => this.#setWriting(false);
      work.signal.addEventListener("abort", finish);
      this.#setWriting(true);
      try {
        await job(work);
      } finally {
        if (!work.signal.aborted) finish();
      }
    });
  }

  /**
   * Streams tokens after a node. The first of them is chosen, unless `chosen` is given.
   *
   * @param {TokenNode} start
   * @param {Work} work
   * @param {TokenNode} [chosen]
   */
  async #write(start, work, chosen) {
    const { sampling } = this;
    const { isChat } = start.root;
    const count = this.length ?? (isChat ? DEFAULT_CHAT_LENGTH : DEFAULT_LENGTH);
    /** @type {Written[]} */
    const arrived = [];
    let timer = 0;
    const flush = () => {
      clearTimeout(timer);
      timer = 0;
      if (work.signal.aborted || !arrived.length) return;
      work.showsItself();
      this.#extend(arrived.splice(0), sampling);
      timer = window.setTimeout(flush, SHOW_EVERY_MS);
    };
    const onEvent = (/** @type {Written} */ token) => {
      arrived.push(token);
      if (!timer) flush();
    };
    // The model starts work while the page is redrawn.
    const body = { ids: idsTo(start), chat: isChat, sampling, count };
    const writing =
      body.ids.length < this.info.max_positions && post("write", body, { ...work, onEvent }).finally(flush);
    this.#show(start);
    this.choose(chosen);
    await writing;
  }

  /**
   * @param {Written[]} tokens
   * @param {Sampling} sampling The settings that drew them.
   */
  #extend(tokens, sampling) {
    const { path } = this;
    const first = path.length;
    for (const { candidates, ...token } of tokens) {
      const last = path[path.length - 1];
      last.next = childFor(last, token, "drawn");
      if (last.next.origin === "drawn") Object.assign(last.next, { sampling, candidates });
      if (path.push(last.next) % SAVE_EVERY_TOKENS === 0) this.#save();
    }
    this.#tell("token");
    if (!this.chosen) this.choose(path[first]);
  }
}

/**
 * Adds tokens that the user gave, and returns the last one's node.
 *
 * @param {Branching} parent
 * @param {Token[]} tokens
 * @param {Prompt} [prompt] The prompt that they encode.
 */
function insert(parent, tokens, prompt) {
  const add = (/** @type {Branching} */ node, /** @type {Token} */ token) =>
    childFor(node, token, token.is_markup ? "markup" : "typed");
  const end = tokens.slice(1).reduce(add, add(parent, tokens[0]));
  if (Array.isArray(prompt)) end.messages = prompt;
  return end;
}

/** @param {string} key */
function recallNumber(key) {
  const value = Number.parseFloat(recall(key) ?? "");
  return Number.isFinite(value) ? value : undefined;
}
