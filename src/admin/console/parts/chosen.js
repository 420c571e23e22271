// The dialogs that delete, move or redrive messages by their ids.
import { path, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, plural } from "../core/format.js";
import { openDialog, subject } from "../ui/dialog.js";
import { notice } from "../ui/elements.js";
import { moveForm } from "./transfer.js";

/** @import { Content } from "../core/dom.js" */
/** @import { Named } from "../core/types.js" */

/** @typedef {(queue: Named, ids: string[], changed: () => void) => void} Action */

/** @type {Action} */
export function deleteChosen(queue, ids, changed) {
  const consequence = [`${plural(ids.length, "message")} in `, subject(queue.name), " will be lost."];
  ask(queue, ids, changed, { verb: "Delete", content: h("p", {}, consequence, " The others keep their order.") });
}

/** @type {Action} */
export function moveChosen(queue, ids, changed) {
  ask(queue, ids, changed, moveForm(queue));
}

/** @type {Action} */
export function redriveChosen(queue, ids, changed) {
  const about = "A dead letter goes back to the queue that it last died in, and a parked message to the back of ";
  ask(queue, ids, changed, { verb: "Redrive", content: h("p", {}, about, subject(queue.name), ".") });
}

/**
 * @param {Named} queue
 * @param {string[]} ids
 * @param {() => void} changed
 * @param {{verb: "Delete" | "Move" | "Redrive", content: Content, body?: () => object}} kind
 */
function ask({ vhost, name }, ids, changed, { verb, content, body }) {
  openDialog({
    title: `${verb} ${plural(ids.length, "message")}?`,
    verb,
    destructive: verb === "Delete",
    content: h("div", { class: "stack" }, content),
    async submit(closed) {
      const route = path`queues/${vhost}/${name}/messages/${verb.toLowerCase()}`;
      /** @type {{deleted?: number, moved?: number, skipped: {id: string, reason: string}[]}} */
      const { deleted, moved, skipped } = await send("POST", route, {
        body: { ...body?.(), ids },
        signal: closed,
      }).finally(changed);
      const done = `${verb === "Delete" ? "Deleted" : "Moved"} ${plural(deleted ?? moved ?? 0, "message")}.`;
      const reasons = skipped.map(({ id, reason }) => `${id}: ${reason}`);
      return reasons.length ? notice("warning", `${done} Skipped ${count(reasons.length)}:`, reasons) : done;
    },
  });
}
