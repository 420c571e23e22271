// The dialog that purges a queue.
import { get, path, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { plural } from "../core/format.js";
import { askWithPreview, subject } from "../ui/dialog.js";
import { withheldNote } from "./traffic.js";

/** @import { Depth, Named } from "../core/types.js" */

/**
 * @param {Named} queue
 * @param {() => void} changed
 */
export function purge({ vhost, name }, changed) {
  const effects = async () => consequence(name, await get(path`queues/${vhost}/${name}`));
  askWithPreview("Purge this queue?", effects, "Purge", async () => {
    await send("DELETE", path`queues/${vhost}/${name}/contents`);
    changed();
    return "Queue purged.";
  });
}

/**
 * @param {string} queue
 * @param {Depth} depth
 */
function consequence(queue, depth) {
  const { messages_ready: ready, messages_unacknowledged: unacked, messages_delayed = 0, messages_parked = 0 } = depth;
  if (ready === undefined) return h("p", {}, subject(queue), " is out of reach, so its messages cannot be counted.");
  return h(
    "p",
    {},
    `This removes ${plural(ready + messages_delayed + messages_parked, "message")} from `,
    subject(queue),
    " for good.",
    withheldNote(depth),
    Boolean(unacked) && ` It leaves ${plural(Number(unacked), "unacked message")}.`,
  );
}
