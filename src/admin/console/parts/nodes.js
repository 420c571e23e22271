// What the pages about queues and connections add in a cluster.
import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { isClustered } from "../core/session.js";
import { badge, muted, name, row } from "../ui/elements.js";

/** @import { QueueLocation } from "../core/types.js" */
/** @import { Column } from "../ui/table.js" */

/** @type {Column<{node: string}>} */
const NODE_COLUMN = { title: "Node", sort: "node", minor: true, cell: ({ node }) => nodeName(node) };

/**
 * In a cluster, a row's node takes the place of its shard.
 * @template {{node: string}} Row
 * @param {Column<Row>[]} columns
 * @returns {Column<Row>[]}
 */
export function withNodes(columns) {
  return columns.map((column) => (isClustered() && column.sort === "shard" ? NODE_COLUMN : column));
}

/**
 * Shows the part of a node's name before the host, which is already unique.
 * @param {string} node
 */
export function nodeName(node) {
  return h("span", { title: node }, name(node.replace(/@.*/, "")));
}

/** @param {QueueLocation} queue */
export function stateBadge({ state }) {
  return state !== "running" && badge(state, "warning");
}

/** @param {QueueLocation} queue */
export function placeFacts({ node, leader, members, online = [], lag = {} }) {
  if (!isClustered()) return {};
  if (!members) return { Node: name(node) };
  const line = (/** @type {string} */ member) =>
    h(
      "div",
      {},
      row(
        name(member),
        !online.includes(member) && badge("offline", "warning"),
        Boolean(lag[member]) && muted(`${count(lag[member])} behind`),
      ),
    );
  return { Leader: leader ? name(leader) : "none", Members: members.map(line) };
}
