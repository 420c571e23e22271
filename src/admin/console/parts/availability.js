// Says on every page when its figures are partial, because nodes do not answer, or stale, because this one does not.
import { ApiError, send } from "../core/api.js";
import { byId, h, patch } from "../core/dom.js";
import { currentUser } from "../core/session.js";
import { onPoll } from "../ui/live.js";

/** @typedef {{unreachable_nodes: string[], has_majority: boolean}} Availability */

/** The broker answers this request without asking a shard or another node, so it needs little time. */
const TIMEOUT_MS = 5000;
const names = new Intl.ListFormat("en-GB");
const element = h("div", { class: "availability" });
let answeredAt = new Date();
let isChecking = false;

/** Every page shows the same element, so that the notice does not come and go with each click. */
export function availabilityNotice() {
  check();
  return element;
}

export function forgetAvailability() {
  patch(element);
  patch(byId("offline"));
}

async function check() {
  if (isChecking || !currentUser()) return;
  isChecking = true;
  try {
    patch(element, partialNotice(await send("GET", "availability", { signal: AbortSignal.timeout(TIMEOUT_MS) })));
    answeredAt = new Date();
    patch(byId("offline"));
  } catch (error) {
    // A proxy answers for a broker that is down with a status from 500 on.
    const isSilent = error instanceof ApiError && (error.status === 0 || error.status >= 500);
    const since = answeredAt.toLocaleTimeString();
    const text = `The broker does not answer. This page is stale: the last answer came at ${since}. Trying again…`;
    patch(byId("offline"), isSilent && currentUser() && text);
  } finally {
    isChecking = false;
  }
}

/** @param {Availability} availability */
function partialNotice({ unreachable_nodes: nodes, has_majority }) {
  if (!nodes.length && has_majority) return null;
  const [verb, owner] = nodes.length === 1 ? ["does", "its"] : ["do", "their"];
  const cause = `${names.format(nodes)} ${verb} not answer`;
  return h(
    "div",
    { class: "notice warning", role: "status" },
    nodes.length > 0 && h("p", {}, `Figures are partial: ${cause}, so ${owner} messages and clients are left out.`),
    !has_majority &&
      h("p", {}, "This node is not part of a majority, so its lists of queues, users and the like may be stale."),
  );
}

onPoll(check);
