// The button that pauses a queue, or resumes a paused one.
import { path, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { openDialog, subject } from "../ui/dialog.js";
import { button } from "../ui/elements.js";

/** @import { Named, Queue } from "../core/types.js" */

/** @param {Named} queue */
export function pauseButton(queue) {
  let isPaused = false;
  const element = button("Pause", () => (isPaused ? resume(queue) : pause(queue)));
  const show = (/** @type {Queue} */ { paused }) => {
    isPaused = paused;
    element.textContent = paused ? "Resume" : "Pause";
  };
  return { element, show };
}

/** @param {Named} queue */
function pause({ vhost, name }) {
  const consequence = " will deliver nothing until it is resumed. Its messages can still expire or reach a limit.";
  openDialog({
    title: "Pause this queue?",
    content: h("p", {}, subject(name), consequence),
    verb: "Pause",
    submit: () => send("PUT", path`queues/${vhost}/${name}/pause`).then(() => "Queue paused."),
  });
}

/** @param {Named} queue */
function resume({ vhost, name }) {
  openDialog({
    title: "Resume this queue?",
    content: h("p", {}, subject(name), " will deliver its messages again."),
    verb: "Resume",
    submit: () => send("PUT", path`queues/${vhost}/${name}/resume`).then(() => "Queue resumed."),
  });
}
