/** Calls the server that the page came from. Every failure becomes an Error whose message is fit to show. */

const GONE = "The server isn't answering. Start `unembed ui` again, and then try again. Your text is kept.";

/**
 * Yields each JSON line of a route's answer as it arrives.
 *
 * @param {string} route
 * @param {object} body
 * @param {AbortSignal} [signal]
 * @returns {AsyncGenerator<any>}
 */
async function* lines(route, body, signal) {
  try {
    const headers = { "content-type": "application/json" };
    const response = await fetch(`ui/${route}`, { method: "POST", headers, body: JSON.stringify(body), signal });
    const reader = /** @type {ReadableStream} */ (response.body).pipeThrough(new TextDecoderStream()).getReader();
    let pending = "";
    for (let isDone = false; !isDone;) {
      const { value = "\n", done } = await reader.read();
      isDone = done;
      const parts = value.split("\n");
      parts[0] = pending + parts[0];
      pending = parts.pop() ?? "";
      for (const line of parts.filter(Boolean)) {
        signal?.throwIfAborted();
        const record = JSON.parse(line);
        if (record.error) throw new Error(record.error.message);
        yield record;
      }
    }
  } catch (error) {
    throw error instanceof TypeError || error instanceof SyntaxError ? new Error(GONE, { cause: error }) : error;
  }
}

/**
 * Returns a route's result, and reports any progress and events that come before it.
 *
 * @param {string} route
 * @param {object} body
 * @param {{signal?: AbortSignal, progress?: (done: number, total: number) => void, onEvent?: (event: any) => void}} [work]
 * @returns {Promise<any>}
 */
export async function post(route, body, { signal, progress, onEvent } = {}) {
  let result;
  for await (const record of lines(route, body, signal)) {
    if (record.progress) progress?.(record.progress[0], record.progress[1]);
    else if (record.event) onEvent?.(record.event);
    else result = record.result;
  }
  if (!result) throw new Error(GONE);
  return result;
}
