// Pages through a list of messages. It loads on request only, so that what is being read stays put.
import { get, path } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { bytes, count, dateAndTime } from "../core/format.js";
import { badge, button, card, empty, facts, failure, fields, muted, name, row } from "../ui/elements.js";
import { pager } from "../ui/list.js";
import { exchangeLink } from "./links.js";

/** @import { Content } from "../core/dom.js" */
/** @import { Message, Named } from "../core/types.js" */

const PAGE_SIZE = 10;
const BODY_BYTES_MAX = 64 * 1024;
const PREVIEW_LENGTH = 200;

/**
 * @typedef {object} MessageList
 * @property {string} title
 * @property {string} none What to show if it is empty.
 * @property {() => string} source Gives its path in the API.
 * @property {(message: Message) => Content} [actions]
 */

/**
 * Shows a queue's ready and parked messages.
 * @param {Named} queue
 */
export function queueBrowser({ vhost, name }) {
  const source = () => path`queues/${vhost}/${name}/messages`;
  return browser(vhost, { title: "Messages", none: "No message is ready.", source });
}

/**
 * @param {string} vhost
 * @param {MessageList} list
 */
export function browser(vhost, { title, none, source, actions }) {
  const content = h("div");
  const reload = button("Reload", () => show(1));
  const element = card(title, content, [muted("Looking changes nothing."), reload]);
  element.hidden = true;
  let latest = 0;

  /** @param {number} page */
  async function show(page) {
    const turn = ++latest;
    const drawn = await draw(page).catch(failure);
    if (turn === latest) patch(content, drawn);
  }

  /**
   * @param {number} page
   * @returns {Promise<Content>}
   */
  async function draw(page) {
    const offset = (page - 1) * PAGE_SIZE;
    const query = { offset, count: PAGE_SIZE, truncate: BODY_BYTES_MAX };
    /** @type {Message[]} */
    const messages = await get(source(), query);
    const last = messages.at(-1);
    if (!last) return page > 1 ? draw(1) : empty(none);
    const total = offset + messages.length + last.message_count;
    const entries = messages.map((message, index) => entry(vhost, message, offset + index + 1, actions?.(message)));
    return [h("div", { "data-key": latest }, entries), pager({ page, size: PAGE_SIZE, total, turn: show })];
  }

  return {
    element,
    async open() {
      await show(1);
      element.hidden = false;
      element.scrollIntoView({ block: "nearest" });
      reload.focus();
    },
    /** Reloads the list when its messages are known to have left the queue. */
    changed: () => element.hidden || show(1),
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
