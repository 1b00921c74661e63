/**
 * The contract between the page and its views, and the records that they share.
 *
 * A view has two parts. Its `draw…` functions turn plain JSON records into elements, and import nothing that calls the
 * server, so that a saved file can use them too. Its `view.js` fetches those records, and is listed in `main.js`.
 *
 * @typedef {object} View
 * @property {string} name Its name in the address.
 * @property {string} title
 * @property {(root: HTMLElement, page: Page) => (place: Place) => void} mount Fills `root` when the view is first
 *   opened. The function that it returns is called whenever the view is shown at a place that it hasn't seen last.
 *
 * @typedef {object} Page
 * @property {Info} info
 * @property {(text: string) => void} write Opens the Writing view with this text as its prompt.
 *
 * @typedef {object} Info
 * @property {string} model
 * @property {{name: string, title: string, layers: number, width: number, vocab: number, context: number}[]} models
 * @property {boolean} can_chat
 * @property {number} max_positions
 * @property {Sampling} sampling The settings to start with.
 *
 * @typedef {object} Place The chosen token, and the text before it, which is never empty.
 * @property {number[]} ids The tokens before it.
 * @property {Piece} token
 * @property {Sampling} sampling
 *
 * @typedef {{id: number, token: string, bytes: number[]}} Piece
 * @typedef {Piece & {logprob: number}} Candidate
 * @typedef {Record<string, number>} Sampling Settings by their names in Python, with the seed.
 */

export {};
