// Links to the pages about single objects.
import { h } from "../core/dom.js";
import { href } from "../core/route.js";
import { name } from "../ui/elements.js";

/** What the API calls the exchange with the empty name. */
export const DEFAULT_EXCHANGE = "amq.default";

/**
 * @param {string} text
 * @param {string} path
 * @param {Record<string, string>} [query]
 */
export function link(text, path, query) {
  return h("a", { href: href(path, query) }, name(text));
}

/**
 * @param {string} vhost
 * @param {string} name
 */
export function queueLink(vhost, name) {
  return link(name, "queue", { vhost, name });
}

/**
 * @param {string} vhost
 * @param {string} name
 */
export function exchangeLink(vhost, name) {
  return link(name || "(default)", "exchange", { vhost, name: name || DEFAULT_EXCHANGE });
}

/**
 * @param {string} name
 * @param {string} text
 */
export function connectionLink(name, text = name) {
  return link(text, "connection", { name });
}

/**
 * The object that a page's address names.
 * @param {URLSearchParams} query
 */
export function named(query) {
  return { vhost: query.get("vhost") ?? "/", name: query.get("name") ?? "" };
}

/** @param {import("../core/types.js").Named} object */
export function byName({ vhost, name }) {
  return [vhost, name];
}
