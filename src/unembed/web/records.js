/**
 * The results of the Python API, as far as the views read their JSON. `unembed/results/` describes each field.
 *
 * @typedef {import("./types.js").Piece} Piece
 * @typedef {import("./types.js").Candidate} Candidate
 * @typedef {Candidate & {prob: number, rank: number, prob_before?: number}} Prediction
 *
 * @typedef {{layer: number | null, top_logprobs: Prediction[], named: Prediction[]}} LayerView
 *
 * @typedef {object} Position
 * @property {number} position
 * @property {number} entropy
 * @property {Prediction[]} top_logprobs
 * @property {Prediction | null} next
 * @property {Prediction[]} named
 * @property {Prediction[]} [displaced]
 * @property {LayerView[]} [layers]
 *
 * @typedef {{id: number, token: string, versus?: string}} Target
 * @typedef {{layer: number, head: number}} Head
 * @typedef {Head & {rows: number[][], previous_token: number | null, induction: number | null}} Attention
 * @typedef {{site: string, layer: number | null, head: number | null, neuron?: number, position?: number}} Site
 * @typedef {{prob: number, top: Candidate}} Outcome
 * @typedef {Site & Outcome & {change: number, logprob_change: number}} Cause
 * @typedef {{prob: number, tokens: Cause[], heads: Cause[], neurons: Cause[], together: Outcome | null}} Why
 *
 * @typedef {object} Inspection
 * @property {string[]} prompt_tokens
 * @property {Position[]} positions
 * @property {Target} [followed]
 * @property {(Head & {logit: number})[]} [heads]
 * @property {Attention[]} [attention]
 * @property {Why} [why]
 * @property {number} [mean_from]
 *
 * @typedef {Candidate & {rank: number, top_logprobs: Candidate[], logprob_before?: number}} ScoredToken
 *
 * @typedef {object} Score
 * @property {ScoredToken[]} tokens
 * @property {number} perplexity
 * @property {number} [perplexity_before]
 * @property {number} bits_per_byte
 * @property {string | null} start_token
 *
 * @typedef {Piece & {logprobs: number[], kl: number, top_logprobs: Candidate[][]}} ComparedToken
 *
 * @typedef {object} Comparison
 * @property {ComparedToken[]} tokens
 * @property {number[]} perplexities
 * @property {number} mean_kl
 * @property {number} agreement
 * @property {string | null} start_token
 */

export {};
