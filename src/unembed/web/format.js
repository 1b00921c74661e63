/** Writes numbers and tokens for reading. */

/** @param {number} value */
export function count(value) {
  return value.toLocaleString("en");
}

/**
 * @param {number} value
 * @param {string} noun
 */
export function counted(value, noun) {
  return `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** Writes a number with a true minus sign. @param {number} value */
export function fixed(value, digits = 2) {
  return value
    .toFixed(digits)
    .replace(/^-(?=[0.]*$)/, "")
    .replace("-", "−");
}

/** @param {number} value */
export function signed(value, digits = 2) {
  return fixed(value, digits).replace(/^(?!−)/, "+");
}

/** Writes a probability so that it never rounds to 0% or 100% unless it is that. @param {number} prob */
export function percent(prob) {
  if (prob === 0 || prob >= 1) return prob ? "100%" : "0%";
  if (prob >= 0.9995) return ">99.9%";
  if (prob < 1e-5) return "<0.001%";
  return `${prob >= 0.01 ? (100 * prob).toFixed(1) : (100 * prob).toPrecision(prob >= 1e-3 ? 2 : 1)}%`;
}

/** @param {string} character */
function escaped(character) {
  const code = (character.codePointAt(0) ?? 0).toString(16);
  if (code.length > 4) return `\\U${code.padStart(8, "0")}`;
  return code.length > 2 ? `\\u${code.padStart(4, "0")}` : `\\x${code.padStart(2, "0")}`;
}

/** Escapes control characters other than tabs and newlines, and the marks that reorder text. @param {string} text */
export function printable(text) {
  return text.replace(/(?![\t\n])[\p{Cc}\p{Bidi_Control}\p{Zl}\p{Zp}]/gu, escaped);
}

/** Shows a token's white space as symbols, and escapes whatever else can't be seen. @param {string} token */
export function visible(token) {
  const symbols = token.replaceAll(" ", "␣").replaceAll("\n", "↵").replaceAll("\t", "⇥");
  return symbols.replace(/[\p{Cc}\p{Cf}\p{Z}]/gu, escaped);
}
