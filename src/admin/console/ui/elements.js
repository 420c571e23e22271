// The small pieces that pages are made of.
import { ApiError } from "../core/api.js";
import { byId, h } from "../core/dom.js";
import { isPlain, literal } from "../core/json.js";

/** @import { Content } from "../core/dom.js" */
/** @import { Fields } from "../core/types.js" */

const TOAST_MS = 4000;
/** A table keeps a name of up to this many characters on one line. */
const SHORT_NAME_LENGTH = 20;

export function brand() {
  return h("div", { class: "brand" }, h("img", { src: "console/logo.svg", alt: "" }), "shardmq");
}

/**
 * @param {string} title
 * @param {{above?: Content, actions?: Content}} parts
 */
export function heading(title, { above, actions } = {}) {
  return h(
    "header",
    { class: "heading" },
    h("div", {}, above && h("p", { class: "muted" }, above), h("h1", {}, name(title))),
    h("div", { class: "actions" }, actions),
  );
}

/**
 * @param {string} title
 * @param {Content} content
 * @param {Content} [actions]
 */
export function card(title, content, actions) {
  return h(
    "section",
    { class: "card", "aria-label": title },
    h("header", {}, h("h2", {}, title), h("div", { class: "actions" }, actions)),
    content,
  );
}

/** @param {Content[]} cards */
export function sideBySide(...cards) {
  return h("div", { class: "side-by-side" }, ...cards);
}

/**
 * @param {string} label
 * @param {() => unknown} onclick
 * @param {"primary" | "danger" | "quiet" | "quiet danger"} [look]
 */
export function button(label, onclick, look) {
  const once = (/** @type {MouseEvent} */ event) => isRepeatedClick(event) || onclick();
  return h("button", { type: "button", class: look, onclick: once }, label);
}

/**
 * Whether this is the second click of a double click. The first has done the work, or has put another button there.
 * @param {MouseEvent} event
 */
export function isRepeatedClick(event) {
  return event.detail > 1;
}

/**
 * Shows user-supplied text. Its spaces are preserved, and its writing direction cannot affect what follows.
 * @param {string} text
 */
export function name(text) {
  // Browsers would break a connection's name between the two characters of its arrow.
  const parts = text.split(/(->)/).map((part) => (part === "->" ? h("span", { class: "unbroken" }, part) : part));
  return h("bdi", { class: text.length > SHORT_NAME_LENGTH && "long" }, parts);
}

/**
 * @param {string} text
 * @param {"good" | "warning" | "accent"} [tone]
 */
export function badge(text, tone) {
  return h("span", { class: `badge ${tone ?? ""}` }, text);
}

/** @param {Content[]} content */
export function row(...content) {
  return h("span", { class: "row" }, ...content);
}

/** @param {Content} content */
export function muted(content) {
  return h("span", { class: "muted" }, content);
}

/** @param {string} text */
export function empty(text) {
  return h("p", { class: "empty" }, text);
}

/**
 * @param {"good" | "warning" | "error"} tone
 * @param {Content} text
 * @param {string[]} items
 */
export function notice(tone, text, items = []) {
  const lines = items.map((item) => h("li", {}, item));
  return h(
    "div",
    { class: `notice ${tone}`, "data-key": "notice", role: tone === "good" ? "status" : "alert" },
    h("p", {}, text),
    lines.length > 0 && h("ul", {}, lines),
  );
}

/** @param {unknown} error */
export function failure(error) {
  if (error instanceof ApiError && error.problems.length)
    return notice("error", "Nothing was changed:", error.problems);
  return notice("error", error instanceof Error ? error.message : String(error));
}

/** @param {string} text */
export function toast(text) {
  const element = h("p", {}, text);
  byId("toasts").replaceChildren(element);
  setTimeout(() => element.remove(), TOAST_MS);
}

/** @param {Record<string, Content>} figures Large numbers, by label. */
export function tiles(figures) {
  const tile = (/** @type {[string, Content]} */ [label, value]) =>
    h("div", {}, h("dt", {}, label), h("dd", {}, value));
  return h("dl", { class: "tiles" }, Object.entries(figures).map(tile));
}

/** @param {Record<string, Content>} values By label; those that are empty are left out. */
export function facts(values) {
  const known = Object.entries(values).filter(([, value]) => value || value === 0);
  return h(
    "dl",
    { class: "facts" },
    known.map(([label, value]) => [h("dt", {}, label), h("dd", {}, value)]),
  );
}

/** @param {Fields} [table] Arguments, headers or properties. */
export function fields(table = {}) {
  const lines = Object.entries(table).map(([key, value]) =>
    h("li", {}, muted([name(isPlain(key) ? key : literal(key)), ": "]), h("bdi", { dir: "ltr" }, literal(value, 2))),
  );
  return lines.length > 0 && h("ul", { class: "fields" }, lines);
}

/**
 * @param {string} label
 * @param {number} fraction
 * @param {string} text
 */
export function gauge(label, fraction, text) {
  const meter = h("meter", { value: fraction, high: 0.85, optimum: 0, "aria-label": label });
  return h("span", { class: "gauge" }, meter, h("span", {}, text));
}
