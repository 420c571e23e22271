// A queue's ready and parked messages: searching them, and working on chosen ones.
import { path, request, send } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { count, plural } from "../core/format.js";
import { button, empty, failure, muted, name, row, toast } from "../ui/elements.js";
import { input, submitButton } from "../ui/form.js";
import { table } from "../ui/table.js";
import { browser } from "./browse.js";
import { deleteChosen, moveChosen, redriveChosen } from "./chosen.js";

/** @import { Message, Named } from "../core/types.js" */

/** @typedef {{queue: string, reason: string, messages: number}} DeathGroup */

/** This is long enough for the browser to start saving the file. */
const DOWNLOAD_GRACE_MS = 60_000;

/** @param {Named} queue */
export function queueBrowser(queue) {
  const source = (route = "messages") => path`queues/${queue.vhost}/${queue.name}/${route}`;
  const label = "Search bodies, headers and ids";
  const text = input({ type: "search", placeholder: label, "aria-label": label });
  const deaths = h("div");
  const chosenGroup = h("span");
  /** @type {Record<string, string>} */
  let filter = {};

  const search = h(
    "form",
    { class: "actions message-search" },
    text,
    submitButton("Search", ""),
    button("Sum up dead letters", sumUp),
    chosenGroup,
  );
  search.onsubmit = (event) => {
    event.preventDefault();
    narrow({ ...filter, search: text.value });
  };
  text.oninput = () => text.value || !filter.search || narrow({ ...filter, search: "" });

  const list = browser(queue.vhost, {
    title: "Messages",
    none: "No message is ready.",
    source,
    filter: () => filter,
    tools: [h("search", {}, search), deaths],
    actions,
    onChosen: (ids) => [
      button("Move chosen", () => moveChosen(queue, ids, changed)),
      button("Redrive chosen", () => redriveChosen(queue, ids, changed)),
      button("Delete chosen", () => deleteChosen(queue, ids, changed), "danger"),
    ],
  });

  function changed() {
    if (deaths.hasChildNodes()) sumUp();
    return list.changed();
  }

  /** @param {Record<string, string>} conditions */
  function narrow(conditions) {
    filter = Object.fromEntries(Object.entries(conditions).filter(([, value]) => value));
    const { death_queue = "", death_reason } = filter;
    const showAll = button("Show all", () => narrow({ search: filter.search ?? "" }), "quiet");
    patch(chosenGroup, death_reason && row(muted(["Only ", name(death_reason), " in ", name(death_queue)]), showAll));
    list.restart();
  }

  async function sumUp() {
    patch(deaths, empty("Reading the queue…"));
    patch(deaths, await send("GET", source("dead-letters")).then(summary, failure));
  }

  /** @param {{messages: number, dead_letters: number, groups: DeathGroup[]}} sums */
  function summary({ messages, dead_letters, groups }) {
    const show = (/** @type {DeathGroup} */ group) =>
      narrow({ ...filter, death_queue: group.queue, death_reason: group.reason });
    /** @type {import("../ui/table.js").Column<DeathGroup>[]} */
    const columns = [
      { title: "Reason", cell: (group) => name(group.reason) },
      { title: "Died in", cell: (group) => name(group.queue) },
      { title: "Messages", kind: "number", cell: (group) => count(group.messages) },
      { title: "Actions", kind: "controls", cell: (group) => button("Show", () => show(group), "quiet") },
    ];
    return [
      groups.length > 0 && table(columns, groups, (group) => [group.queue, group.reason]),
      empty(`${plural(dead_letters, "dead letter")} among ${plural(messages, "message")}.`),
    ];
  }

  /** @param {Message} message */
  function actions({ id, parked, properties }) {
    if (!id) return null;
    const canGoBack = Boolean(parked || properties.headers?.["x-death"]);
    return row(
      button("Download body", () => download(id).catch((error) => toast(error.message))),
      button("Move message", () => moveChosen(queue, [id], changed)),
      canGoBack && button("Redrive message", () => redriveChosen(queue, [id], changed)),
      button("Delete message", () => deleteChosen(queue, [id], changed), "danger"),
    );
  }

  /** @param {string} id */
  async function download(id) {
    const href = URL.createObjectURL(await (await request("GET", source() + path`/${id}/body`)).blob());
    h("a", { href, download: `message-${id}.bin` }).click();
    setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_GRACE_MS);
  }

  return { element: list.element, open: list.open, changed };
}
