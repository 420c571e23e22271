// Moving messages to another queue, and sending dead letters back.
import { get, path, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, plural } from "../core/format.js";
import { openDialog, subject } from "../ui/dialog.js";
import { muted, notice } from "../ui/elements.js";
import { field, input } from "../ui/form.js";
import { live } from "../ui/live.js";
import { nameInput } from "./name-input.js";

/** @import { Content } from "../core/dom.js" */
/** @import { Named } from "../core/types.js" */

/**
 * @param {Named} queue
 * @param {() => void} changed
 */
export function move(queue, changed) {
  transfer(queue, changed, { title: "Move messages", ...moveForm(queue) });
}

/**
 * Gives the parts of a dialog that asks where to move messages.
 * @param {Named} queue
 */
export function moveForm(queue) {
  const target = nameInput(queue.vhost, () => "queues");
  return {
    verb: /** @type {const} */ ("Move"),
    content: [
      h("p", {}, "A message leaves ", subject(queue.name), " only once the other queue has it."),
      field("To queue", target.input),
      target.suggestions,
    ],
    body: () => ({ to: target.input.value }),
  };
}

/**
 * @param {Named} queue
 * @param {() => void} changed
 */
export function redrive(queue, changed) {
  transfer(queue, changed, {
    title: "Redrive dead letters",
    verb: "Redrive",
    content: [
      h("p", {}, "Each dead letter in ", subject(queue.name), " goes back to the queue that it last died in."),
      h("p", {}, "Each parked message goes to the back of its own queue."),
    ],
    body: () => ({}),
  });
}

/**
 * @param {Named} queue
 * @param {() => void} changed
 * @param {{title: string, verb: "Move" | "Redrive", content: Content, body: () => object}} kind
 */
function transfer({ vhost, name }, changed, { title, verb, content, body }) {
  const limit = input({ type: "number", min: 1, placeholder: "All that are ready" });
  const progress = h("div", { class: "outcome", role: "status" });

  openDialog({
    title,
    verb,
    content: [h("div", { class: "stack" }, content), field("How many", limit), progress],
    async submit(closed) {
      const source = path`queues/${vhost}/${name}`;
      const remaining = async () => {
        const { messages } = await get(source, { columns: "messages" });
        return muted(`${count(messages)} still in the queue. Closing this stops the work and loses nothing.`);
      };
      progress.append(live(remaining));
      try {
        const options = { body: { ...body(), count: limit.valueAsNumber || undefined }, signal: closed };
        const { moved, left, reasons } = await send("POST", `${source}/${verb.toLowerCase()}`, options);
        const done = `Moved ${plural(moved, "message")}.`;
        return left ? notice("warning", `${done} ${count(left)} stayed in place:`, reasons) : done;
      } finally {
        progress.replaceChildren();
        changed();
      }
    },
  });
}
