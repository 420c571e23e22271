import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { bytes, count, duration, percent, plural } from "../core/format.js";
import { isClustered, may } from "../core/session.js";
import { byName, link, queueLink } from "../parts/links.js";
import { DEPTH_COLUMNS, DEPTH_FIELDS, depthFigures, trafficCharts } from "../parts/traffic.js";
import { VHOST_COLUMN, vhostLine } from "../parts/vhosts.js";
import { card, empty, facts, gauge, heading, name, notice, sideBySide, tiles } from "../ui/elements.js";
import { live } from "../ui/live.js";
import { table } from "../ui/table.js";

/** @import { BrokerNode, Overview, Paged, Queue, Shard } from "../core/types.js" */

const DEEPEST_SHOWN = 6;

export function overviewPage() {
  return [heading("Overview"), live(draw)];
}

async function draw() {
  const columns = ["vhost", "name", ...DEPTH_FIELDS].join();
  /** @type {[Overview, Paged<Queue>, BrokerNode[], Shard[]]} */
  const [overview, deepest, nodes, shards] = await Promise.all([
    get("overview"),
    get("queues", { sort: "messages", sort_reverse: true, page: 1, page_size: DEEPEST_SHOWN, columns }),
    may("monitoring") ? get("nodes") : [],
    may("monitoring") ? get("shards") : [],
  ]);
  const node = nodes.find((node) => node.name === overview.node);
  const totals = overview.object_totals;
  return [
    overview.alarms.length > 0 && notice("error", "An alarm is blocking publishers:", overview.alarms),
    overview.unavailable_queues > 0 &&
      notice("warning", `The message counts leave out ${plural(overview.unavailable_queues, "unavailable queue")}.`),
    tiles({
      ...depthFigures(overview.queue_totals),
      Queues: link(count(totals.queues), "queues"),
      Connections: link(count(totals.connections), "connections"),
      Consumers: count(totals.consumers),
    }),
    await trafficCharts("overview/history", overview.queue_totals, overview.message_stats),
    sideBySide(deepestQueues(deepest.items), broker(overview, node, shards)),
  ];
}

/** @param {Queue[]} queues */
function deepestQueues(queues) {
  const waiting = queues.filter((queue) => queue.messages);
  /** @type {import("../ui/table.js").Column<Queue>[]} */
  const columns = [
    { title: "Queue", cell: (queue) => [queueLink(queue.vhost, queue.name), vhostLine(queue)] },
    { ...VHOST_COLUMN, minor: true },
    ...DEPTH_COLUMNS,
  ];
  return card("Deepest queues", waiting.length ? table(columns, waiting, byName) : empty("No queue holds a message."));
}

/**
 * @param {Overview} overview
 * @param {BrokerNode | undefined} node
 * @param {Shard[]} shards
 */
function broker(overview, node, shards) {
  const busiest = Math.max(0, ...shards.map((shard) => shard.busy));
  const listeners = overview.listeners?.map(({ protocol, ip_address, port }) => {
    const host = ip_address.includes(":") ? `[${ip_address}]` : ip_address;
    return h("div", {}, `${protocol} ${host}:${port}`);
  });
  return card(
    "Broker",
    facts({
      Name: name(overview.cluster_name),
      Node: isClustered() && node && name(node.name),
      Version: overview.shardmq_version,
      Uptime: node && duration(node.uptime),
      "I/O driver": node?.io_driver ?? undefined,
      "Busiest shard": node && gauge("Busiest shard", busiest, percent(busiest)),
      Memory:
        node && gauge("Memory", node.mem_used / node.mem_limit, `${bytes(node.mem_used)} of ${bytes(node.mem_limit)}`),
      "Free disk": node && bytes(node.disk_free),
      Listeners: listeners?.length ? listeners : undefined,
    }),
  );
}
