// JSON that keeps 64-bit integers exact: headers often carry ids that a double would round.

const { rawJSON } = /** @type {{rawJSON?: (source: string) => unknown}} */ (JSON);

/** @param {string} text */
export function parseJson(text) {
  return JSON.parse(text, keepExact);
}

/**
 * @param {string} _key
 * @param {unknown} value
 * @param {{source: string}} [context]
 */
function keepExact(_key, value, context) {
  const rounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  return rounded && rawJSON && context ? rawJSON(context.source) : value;
}
