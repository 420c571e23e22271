// JSON that keeps numbers exact. Headers often carry ids that a double would round, and AMQP tells 1.0 from 1.

/** @typedef {{rawJSON: string}} RawNumber */

const { rawJSON, isRawJSON } =
  /** @type {{rawJSON?: (source: string) => unknown, isRawJSON?: (value: unknown) => value is RawNumber}} */ (JSON);

/** These fields of the API's answers hold what clients and operators have typed. */
const TABLES = ["arguments", "client_properties", "definition", "effective_policy_definition", "headers"];

/**
 * Parses an answer of the API. Outside its tables, a figure such as 1.0 is a plain number.
 * @param {string} text
 */
export function parseJson(text) {
  return /** @type {ReturnType<typeof JSON.parse>} */ (withPlainFigures(parseExactly(text)));
}

/**
 * Parses JSON so that `JSON.stringify` writes each number as it was given.
 * @param {string} text
 * @returns {unknown}
 */
export function parseExactly(text) {
  return JSON.parse(text, keepExact);
}

/**
 * @param {string} _key
 * @param {unknown} value
 * @param {{source: string}} [context]
 */
function keepExact(_key, value, context) {
  const wouldChange = typeof value === "number" && context && String(value) !== context.source;
  return wouldChange && rawJSON ? rawJSON(context.source) : value;
}

/**
 * @param {unknown} value
 * @returns {unknown}
 */
function withPlainFigures(value) {
  if (isRawJSON?.(value)) return /^-?\d+$/.test(value.rawJSON) ? value : Number(value.rawJSON);
  if (Array.isArray(value)) return value.map(withPlainFigures);
  if (typeof value !== "object" || value === null) return value;
  const entries = Object.entries(value);
  return Object.fromEntries(entries.map(([key, each]) => [key, TABLES.includes(key) ? each : withPlainFigures(each)]));
}

/**
 * Writes a value so that its type and all of its characters show: text has quotes, and what is invisible is escaped.
 * @param {unknown} value
 * @param {number} [indent]
 */
export function literal(value, indent) {
  const escaped = (/** @type {string} */ unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const json = JSON.stringify(value ?? null, null, indent);
  return json.replace(/(?![ \n])[\p{Cc}\p{Cf}\p{Z}]/gu, (character) => character.split("").map(escaped).join(""));
}

/**
 * Whether text is as it looks without quotes: it has no invisible character, and no space at either end.
 * @param {string} text
 */
export function isPlain(text) {
  return text !== "" && !/^ | $|(?! )[\p{Cc}\p{Cf}\p{Z}]/u.test(text);
}
