/** Keeps the page's state after the `#` of its address, which a browser never sends to a server. */

const DELAY_MS = 350; // Browsers limit how often the address may change.
const SETTLE_MS = 150; // Changing it is slow, so whatever the user asked for is shown first.
const state = new URLSearchParams(location.hash.slice(1));
/** @type {Map<string, () => string>} */
const deferred = new Map();
let timer = 0;
let lastWritten = 0;

function writeSoon() {
  timer ||= window.setTimeout(link, Math.max(SETTLE_MS, lastWritten + DELAY_MS - performance.now()));
}

/** @param {string} key */
export function recall(key) {
  return state.get(key);
}

/**
 * Stores a value, or removes it if it is null or empty.
 *
 * @param {string} key
 * @param {string | null} value
 */
export function remember(key, value) {
  if (value) state.set(key, value);
  else state.delete(key);
  writeSoon();
}

/**
 * Stores a value that is slow to compute and changes often. It is computed only when the address is next written.
 *
 * @param {string} key
 * @param {() => string} compute
 */
export function rememberLater(key, compute) {
  deferred.set(key, compute);
  writeSoon();
}

/** Brings the address up to date, and returns it. */
export function link() {
  clearTimeout(timer);
  timer = 0;
  lastWritten = performance.now();
  for (const [key, compute] of deferred) state.set(key, compute());
  deferred.clear();
  history.replaceState(null, "", `#${state}`);
  return location.href;
}

addEventListener("hashchange", () => {
  clearTimeout(timer);
  location.reload();
});
