import { get, send } from "../core/api.js";
import { count } from "../core/format.js";
import { may } from "../core/session.js";
import { byName, queueLink } from "../parts/links.js";
import { nodeName, stateBadge } from "../parts/nodes.js";
import { countColumn } from "../parts/traffic.js";
import { VHOST_COLUMN } from "../parts/vhosts.js";
import { openDialog } from "../ui/dialog.js";
import { badge, button, card, empty, heading, name, notice, row, tiles } from "../ui/elements.js";
import { live } from "../ui/live.js";
import { table } from "../ui/table.js";

/** @import { Cluster, Member, Named, QueueLocation } from "../core/types.js" */
/** @import { Column } from "../ui/table.js" */

/** @type {Column<Member>[]} */
const NODE_COLUMNS = [
  { title: "Node", cell: (node) => nodeName(node.name) },
  { title: "State", cell: state },
  { title: "Address", minor: true, cell: (node) => name(node.address) },
  { ...countColumn("Classic queues", "classic_queues"), minor: true },
  countColumn("Leaders", "leaders"),
  { ...countColumn("Replicas", "replicas"), minor: true },
  countColumn("Lag", "greatest_lag"),
  { title: "I/O driver", minor: true, cell: (node) => node.io_driver ?? "–" },
];

/** @type {Column<Named & QueueLocation>[]} */
const QUEUE_COLUMNS = [
  { title: "Queue", cell: (queue) => queueLink(queue.vhost, queue.name) },
  VHOST_COLUMN,
  { title: "State", cell: (queue) => stateBadge(queue) || badge("short of replicas") },
  { title: "Node", minor: true, cell: (queue) => nodeName(queue.node) },
  {
    title: "Online",
    kind: "number",
    cell: ({ online, members }) => members && `${online?.length} of ${members.length}`,
  },
];

export function clusterPage() {
  return [heading("Cluster", { actions: may("administrator") && button("Rebalance", rebalance) }), live(draw)];
}

function rebalance() {
  openDialog({
    title: "Rebalance",
    content: "This evens out the replicas and leaders of quorum queues, a few at a time. Classic queues do not move.",
    verb: "Start",
    submit: async () => {
      await send("POST", "rebalance/queues");
      return "Rebalancing has started.";
    },
  });
}

async function draw() {
  /** @type {Cluster} */
  const cluster = await get("cluster");
  const { nodes } = cluster;
  return [
    !cluster.has_majority &&
      notice("error", [name(cluster.node), " does not reach a majority of the nodes, so it can declare nothing."]),
    tiles({
      "Nodes up": `${nodes.filter((node) => node.reachable).length} of ${nodes.length}`,
      "Queues out of reach": count(cluster.unavailable_queues),
      "Short of replicas": count(cluster.under_replicated_queues),
      "Greatest lag": count(Math.max(0, ...nodes.map((node) => node.greatest_lag))),
      Rebalancing: cluster.rebalance.active ? `${count(cluster.rebalance.replicas_moved)} replicas moved` : "no",
    }),
    card(
      "Nodes",
      table(NODE_COLUMNS, nodes, (node) => node.id),
    ),
    troubledQueues(cluster),
  ];
}

/** @param {Member} node */
function state({ reachable, disk_alarm, standing, catalog_leader, critical_queues, critical_to_catalog }) {
  return row(
    reachable ? badge("up", "good") : badge("down", "warning"),
    disk_alarm !== null && badge(disk_alarm, "warning"),
    standing !== "active" && badge(standing, "warning"),
    catalog_leader && badge("leads the catalog", "accent"),
    (critical_to_catalog || critical_queues > 0) && badge("needed for a majority"),
  );
}

/** @param {Cluster} cluster */
function troubledQueues({ troubled_queues: shown, unavailable_queues, under_replicated_queues }) {
  const unlisted = unavailable_queues + under_replicated_queues - shown.length;
  return card("Queues in trouble", [
    shown.length ? table(QUEUE_COLUMNS, shown, byName) : empty("Every queue is within reach, with all its replicas."),
    unlisted > 0 && empty(`And ${count(unlisted)} more.`),
  ]);
}
