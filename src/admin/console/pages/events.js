import { h } from "../core/dom.js";
import { dateAndTime } from "../core/format.js";
import { isClustered } from "../core/session.js";
import { badge, fields, heading, muted, name, row } from "../ui/elements.js";
import { searchableList } from "../ui/list.js";

/** @import { Content } from "../core/dom.js" */

/**
 * @typedef {object} AuditEvent
 * @property {number} timestamp
 * @property {string} node
 * @property {string} event
 * @property {string | null} user
 * @property {string | null} peer
 * @property {string | null} vhost
 * @property {string | null} name
 * @property {import("../core/types.js").Fields} details
 */

/** @type {import("../ui/table.js").Column<AuditEvent>[]} */
const COLUMNS = [
  {
    title: "Time",
    minor: true,
    cell: ({ timestamp, node }) => twoLines(unbroken(dateAndTime(timestamp)), isClustered() && unbroken(node)),
  },
  {
    title: "Event",
    cell: (event) => [
      badge(event.event, isWarning(event) ? "warning" : undefined),
      h("div", { class: "instead-of-minor" }, twoLines(summary(event), dateAndTime(event.timestamp))),
    ],
  },
  {
    title: "User",
    cell: ({ user, peer }) => twoLines(user === null ? muted(peer ? "unknown" : "the broker") : name(user), peer),
  },
  {
    title: "Object",
    minor: true,
    cell: (event) => twoLines(objectOf(event), event.vhost !== null && ["in ", name(event.vhost)]),
  },
  { title: "Details", minor: true, cell: (event) => fields(event.details) },
];

export function eventsPage() {
  return [
    heading("Events"),
    searchableList({
      source: () => "events",
      columns: COLUMNS,
      hint: "Filter by event, user, address or name",
      key: (event) => event,
      none: "Nothing has been changed or refused since the broker started.",
    }),
  ];
}

/** @param {AuditEvent} event */
function objectOf({ name: own, details: { source_name: source, destination_name: destination } }) {
  if (typeof source === "string" && typeof destination === "string") return [name(source), " → ", name(destination)];
  return own !== null && name(own);
}

/**
 * Stands in for the object and the details on a narrow screen.
 * @param {AuditEvent} event
 */
function summary(event) {
  const { method, path } = event.details;
  if (path) return name(`${method} ${path}`);
  return row(objectOf(event), event.vhost !== null && muted(["in ", name(event.vhost)]));
}

/** @param {AuditEvent} event */
function isWarning({ event, details }) {
  return Boolean(details.error) || Number(details.status) >= 400 || event === "alarm.set" || event.startsWith("audit.");
}

/**
 * @param {Content} first
 * @param {Content} second
 */
function twoLines(first, second) {
  return [h("div", {}, first), second && h("small", { class: "muted" }, second)];
}

/** @param {string} text */
function unbroken(text) {
  return h("span", { class: "unbroken" }, text);
}
