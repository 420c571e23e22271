// Browsing delayed messages, and delivering or cancelling one.
import { path, send } from "../core/api.js";
import { dateAndTime } from "../core/format.js";
import { askFirst, subject } from "../ui/dialog.js";
import { button, row } from "../ui/elements.js";
import { browser } from "./browse.js";

/** @import { Message, Named } from "../core/types.js" */

/**
 * @param {"queues" | "exchanges"} kind
 * @param {Named} holder
 * @param {() => void} [delivered]
 */
export function delayedBrowser(kind, { vhost, name }, delivered) {
  const source = () => path`${kind}/${vhost}/${name}/delayed`;
  const actions = (/** @type {Message} */ message) =>
    row(
      button("Deliver now", () => deliver(message)),
      button("Cancel message", () => cancel(message), "danger"),
    );
  const list = browser(vhost, { title: "Delayed messages", none: "No message is delayed.", source, actions });

  /** @param {Message} message */
  function deliver({ handle = "", due = 0 }) {
    const consequence = [subject(name), ` will release it now, instead of at ${dateAndTime(due)}.`];
    askFirst("Deliver this message now?", consequence, "Deliver now", async () => {
      // A refusal may mean that the handles have changed, so the list is reloaded either way.
      await send("POST", source() + path`/${handle}/deliver`).finally(list.changed);
      delivered?.();
      return "Message delivered.";
    });
  }

  /** @param {Message} message */
  function cancel({ handle = "", due = 0 }) {
    const consequence = ["The message in ", subject(name), ` that is due at ${dateAndTime(due)} will be lost.`];
    askFirst("Cancel this message?", consequence, "Drop message", async () => {
      await send("DELETE", source() + path`/${handle}`).finally(list.changed);
      return "Message cancelled.";
    });
  }

  return list;
}
