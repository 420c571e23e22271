// Requests to the broker's HTTP API.
import { parseJson } from "./json.js";

const READ_TIMEOUT_MS = 15_000;
const TOKEN_KEY = "shardmq.token";

/** The token is in this tab's storage and not in a cookie, so no other site's request ever carries it. */
export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  set: (/** @type {string} */ value) => sessionStorage.setItem(TOKEN_KEY, value),
  clear: () => sessionStorage.removeItem(TOKEN_KEY),
};

/** The API keeps these reasons of RabbitMQ's, because its clients match on them. */
const SENTENCES = new Map([
  ["Not Found", "This does not exist, or no longer does."],
  ["vhost_or_user_not_found", "The vhost or the user does not exist, or no longer does."],
]);

export class ApiError extends Error {
  /**
   * @param {number} status 0 if the broker did not answer.
   * @param {string} reason
   * @param {{problems?: string[]}} answer
   */
  constructor(status, reason, answer = {}) {
    super(SENTENCES.get(reason) ?? reason);
    this.status = status;
    this.answer = answer;
    this.problems = answer.problems ?? [];
  }
}

/**
 * @param {unknown} error
 * @param {number} status
 */
export function hasStatus(error, status) {
  return error instanceof ApiError && error.status === status;
}

/**
 * A tag for template literals that makes each value one path segment: path`queues/${vhost}/${name}`.
 * @param {TemplateStringsArray} parts
 * @param {string[]} names
 */
export function path(parts, ...names) {
  // With an empty name, the request would reach another object.
  if (names.includes("")) throw new Error("A name cannot be empty.");
  // Browsers resolve `.` and `..` even when they are escaped. X-Padded-Dots makes the broker remove the extra dots.
  return String.raw(parts, ...names.map((name) => (/^\.+$/.test(name) ? `${name}..` : encodeURIComponent(name))));
}

/**
 * @typedef {object} Options
 * @property {object} [body] A Blob is sent as it is, anything else as JSON.
 * @property {Record<string, string>} [headers]
 * @property {AbortSignal} [signal]
 */

/**
 * Returns the response if it is a success, and throws an ApiError if not.
 * @param {string} method
 * @param {string} target What follows `/api/`.
 * @param {Options} options
 */
export async function request(method, target, { body, headers, signal } = {}) {
  const response = await fetch(`api/${target}`, {
    method,
    signal,
    cache: "no-store",
    body: body instanceof Blob ? body : JSON.stringify(body),
    headers: {
      Authorization: `Bearer ${token.get()}`,
      "Content-Type": "application/json",
      "X-Padded-Dots": "true",
      "X-Requested-With": "shardmq-console",
      ...headers,
    },
  }).catch(noAnswer);
  if (response.ok) return response;
  if (response.status === 401 && target !== "whoami" && target !== "login") dispatchEvent(new Event("unauthorized"));
  const refusal = await response.json().catch(() => ({}));
  throw new ApiError(response.status, refusal.reason ?? `The broker answered ${response.status}.`, refusal);
}

/** @returns {never} */
function noAnswer() {
  throw new ApiError(0, "The broker does not answer.");
}

/**
 * Returns the parsed answer, or undefined if it has no body.
 * @param {string} method
 * @param {string} target
 * @param {Options} [options]
 */
export async function send(method, target, options) {
  const text = await (await request(method, target, options)).text().catch(noAnswer);
  return text ? parseJson(text) : undefined;
}

/**
 * @param {string} target
 * @param {Record<string, string | number | boolean>} query Empty values are left out.
 */
export function get(target, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, value]) => (value === "" ? [] : [[name, String(value)]]));
  const search = pairs.length ? `?${new URLSearchParams(pairs)}` : "";
  return send("GET", target + search, { signal: AbortSignal.timeout(READ_TIMEOUT_MS) });
}

/**
 * A PUT that refuses to replace what is there, so that "Add" never resets a user or a policy.
 * @param {string} target
 * @param {object} body
 */
export async function create(target, body) {
  try {
    await get(target);
  } catch (error) {
    if (hasStatus(error, 404)) return send("PUT", target, { body });
    throw error;
  }
  throw new Error("That name is already taken.");
}
