// The types of arguments, headers, properties and policy settings, and how each is typed into an input.
import { isPlain, literal, parseExactly } from "./json.js";

/** @typedef {keyof typeof EXPECTED} ValueType */

const EXPECTED = {
  text: "text",
  number: "a number such as 42 or 1.5",
  boolean: "true or false",
  list: 'a list such as ["a", 1]',
  table: 'a table such as {"a": 1}',
  null: "null",
};

export const VALUE_TYPES = Object.keys(EXPECTED);

/** @type {Record<string, ValueType>} */
const TYPE_BY_FIRST_CHARACTER = { '"': "text", "[": "list", "{": "table", t: "boolean", f: "boolean", n: "null" };
const JSON_STRING_AND_COLON = /("(?:[^"\\]|\\.)*")\s*(:?)/g;

/**
 * @param {unknown} value
 * @returns {ValueType}
 */
export function typeOf(value) {
  return TYPE_BY_FIRST_CHARACTER[JSON.stringify(value).charAt(0)] ?? "number";
}

/**
 * Gives the type that an input suggests: that of its JSON, or else text.
 * @param {string} input
 */
export function guessType(input) {
  const value = tryJson(input.trim());
  if (value === undefined) return "text";
  const type = typeOf(value);
  // A space around a number or a word is more likely to be part of a text.
  return input.trim() === input || type === "list" || type === "table" ? type : "text";
}

/**
 * Reads an input as this type, or throws an error that completes "The header x …".
 * @param {string} input
 * @param {ValueType} type
 */
export function readValue(input, type) {
  const value = tryJson(type === "null" && input === "" ? "null" : input);
  if (type === "text") return typeof value === "string" ? value : input;
  if (value === undefined || typeOf(value) !== type) {
    throw new Error(`has the type ${type}, so it must be ${EXPECTED[type]}. Change its value or its type.`);
  }
  if (type === "number" && !Number.isFinite(Number(input))) throw new Error("is too large for a number.");
  if (nameCount(input) !== nameCount(JSON.stringify(value))) throw new Error("has a table with one name twice.");
  return value;
}

/**
 * Gives the input that `readValue` turns into this value.
 * @param {unknown} value
 */
export function inputFor(value) {
  return typeof value === "string" && isPlain(value) && readValue(value, "text") === value ? value : literal(value);
}

/** @param {string} text */
function tryJson(text) {
  try {
    return parseExactly(text);
  } catch {
    return undefined;
  }
}

/** @param {string} json */
function nameCount(json) {
  return [...json.matchAll(JSON_STRING_AND_COLON)].filter(([, , colon]) => colon).length;
}
