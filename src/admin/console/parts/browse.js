// Pages through a list of messages. It loads on request only, so that what is being read stays put.
import { get, send } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { bytes, count, dateAndTime } from "../core/format.js";
import { badge, button, card, empty, facts, failure, fields, muted, name, row } from "../ui/elements.js";
import { pager } from "../ui/list.js";
import { exchangeLink } from "./links.js";

/** @import { Content } from "../core/dom.js" */
/** @import { Message } from "../core/types.js" */

const PAGE_SIZE = 10;
const BODY_BYTES_MAX = 64 * 1024;
const PREVIEW_LENGTH = 200;

/**
 * @typedef {object} MessageList
 * @property {string} title
 * @property {string} none What to show if it is empty.
 * @property {() => string} source Gives its path in the API.
 * @property {() => Record<string, string>} [filter] Gives the conditions of a search, if there is one.
 * @property {Content} [tools] What to show above the messages.
 * @property {(message: Message) => Content} [actions]
 * @property {(ids: string[]) => Content} [onChosen] Gives the buttons for the messages that are ticked.
 */

/**
 * @param {string} vhost
 * @param {MessageList} list
 */
export function browser(vhost, { title, none, source, filter, tools, actions, onChosen }) {
  const content = h("div");
  const reload = button("Reload", () => show(1));
  const element = card(title, h("div", {}, tools, content), [muted("Looking changes nothing."), reload]);
  element.hidden = true;
  let loading = new AbortController();
  let loads = 0;
  let current = 1;

  /** @param {number} page */
  async function show(page) {
    loading.abort();
    loading = new AbortController();
    const { signal } = loading;
    const drawn = await draw(page, signal).catch(failure);
    if (!signal.aborted) patch(content, drawn);
  }

  /**
   * @param {number} page
   * @param {AbortSignal} signal
   * @returns {Promise<Content>}
   */
  async function draw(page, signal) {
    const offset = (page - 1) * PAGE_SIZE;
    const conditions = filter?.() ?? {};
    const query = { ...conditions, offset: `${offset}`, count: `${PAGE_SIZE}`, truncate: `${BODY_BYTES_MAX}` };
    const isSearch = Object.keys(conditions).length > 0;
    // A search takes as long as the queue is deep, so it has no time limit.
    const searched = () => send("GET", `${source()}?${new URLSearchParams(query)}`, { signal });
    /** @type {Message[]} */
    const messages = await (isSearch ? searched() : get(source(), query));
    const last = messages.at(-1);
    if (!last) return page > 1 ? draw(1, signal) : empty(isSearch ? "No message matches." : none);
    current = page;
    const total = offset + messages.length + last.message_count;
    const choice = onChosen && chooser(onChosen);
    const entries = messages.map((message, index) => {
      const number = offset + index + 1;
      const box = message.id && choice?.box(message.id, number);
      return h("div", { class: "choosable" }, box, entry(vhost, message, number, actions?.(message)));
    });
    return [
      h("div", { "data-key": ++loads }, entries, choice?.bar),
      pager({ page, size: PAGE_SIZE, total, turn: show }),
    ];
  }

  return {
    element,
    async open() {
      await show(1);
      element.hidden = false;
      element.scrollIntoView({ block: "nearest" });
      reload.focus();
    },
    /** Shows the first page, when the filter has changed. */
    restart() {
      patch(content, empty("Reading the queue…"));
      return show(1);
    },
    /** Reloads the list when its messages are known to have left the queue. */
    changed: () => element.hidden || show(current),
  };
}

/**
 * Makes the boxes that choose messages of one page, and a bar with what can be done to those.
 * @param {(ids: string[]) => Content} buttons
 */
function chooser(buttons) {
  /** @type {Map<HTMLInputElement, string>} */
  const boxes = new Map();
  const bar = h("div", { class: "actions chosen", hidden: true });

  function update() {
    const ids = [...boxes].filter(([box]) => box.checked).map(([, id]) => id);
    bar.hidden = ids.length === 0;
    patch(bar, muted(`${count(ids.length)} chosen`), buttons(ids));
  }

  return {
    bar,
    /** @type {(id: string, number: number) => Content} */
    box(id, number) {
      const box = h("input", { type: "checkbox", "aria-label": `Choose message ${number}`, onchange: update });
      boxes.set(box, id);
      return box;
    },
  };
}

/**
 * @param {string} vhost
 * @param {Message} message
 * @param {number} position
 * @param {Content} actions
 */
function entry(vhost, message, position, actions) {
  const { headers, ...properties } = message.properties;
  const binary = message.payload_encoding === "base64";
  return h(
    "details",
    { class: "message" },
    h(
      "summary",
      {},
      muted(count(position)),
      h("code", {}, message.payload.slice(0, PREVIEW_LENGTH) || muted("(empty)")),
      row(
        binary && badge("base64"),
        message.parked ? badge("parked", "warning") : message.redelivered && badge("redelivered"),
        Boolean(headers?.["x-death"]) && badge("dead letter", "warning"),
        message.due !== undefined && `due ${dateAndTime(message.due)}`,
        muted(bytes(message.payload_bytes)),
      ),
    ),
    facts({
      Id: message.id && h("code", {}, message.id),
      Exchange: exchangeLink(vhost, message.exchange),
      "Routing key": message.routing_key && name(message.routing_key),
      Properties: fields(properties),
      Headers: fields(headers),
      Body: [
        h("pre", { tabindex: 0 }, message.payload),
        message.payload_bytes > BODY_BYTES_MAX && muted(`The first ${bytes(BODY_BYTES_MAX)} are shown.`),
      ],
      Actions: actions,
    }),
  );
}
