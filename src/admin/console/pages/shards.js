import { get } from "../core/api.js";
import { bytes, count, decimal, percent, rate } from "../core/format.js";
import { currentUser } from "../core/session.js";
import { chartCard, loadHistory } from "../parts/history.js";
import { link } from "../parts/links.js";
import { countColumn, DEPTH_COLUMNS, rateColumn } from "../parts/traffic.js";
import { card, gauge, heading, name } from "../ui/elements.js";
import { live } from "../ui/live.js";
import { table } from "../ui/table.js";

/** @import { Shard } from "../core/types.js" */
/** @import { Timeline, Values } from "../ui/chart.js" */
/** @import { Column } from "../ui/table.js" */
/** @typedef {Shard & {batchSize?: number, crossings?: number, syncMs?: number}} Load */

/** @type {Column<Shard>} */
const SHARD_COLUMN = {
  title: "Shard",
  cell: (shard) => link(`Shard ${shard.id}`, "queues", { shard: String(shard.id) }),
};

/** @type {Column<Load>[]} */
const LOAD_COLUMNS = [
  SHARD_COLUMN,
  { title: "Busy", cell: (shard) => gauge(`Shard ${shard.id} busy`, shard.busy, percent(shard.busy)) },
  { title: "CPU", kind: "number", minor: true, cell: (shard) => count(shard.cpu ?? undefined) },
  rateColumn("In", "publish"),
  rateColumn("Out", "deliver_get"),
  {
    title: "Cross-shard",
    kind: "number",
    minor: true,
    cell: ({ crossings }) => (crossings === undefined ? "–" : rate(crossings)),
  },
  { title: "Per batch", kind: "number", cell: (shard) => decimal(shard.batchSize) },
  { title: "Sync", kind: "number", cell: ({ syncMs }) => (Number.isFinite(syncMs) ? `${decimal(syncMs)} ms` : "–") },
];

/** @type {Column<Shard>[]} */
const CONTENT_COLUMNS = [
  SHARD_COLUMN,
  countColumn("Queues", "queues"),
  { ...countColumn("Connections", "connections"), minor: true },
  { ...countColumn("Consumers", "consumers"), minor: true },
  ...DEPTH_COLUMNS,
  { title: "Memory", kind: "number", minor: true, cell: (shard) => bytes(shard.memory) },
];

export function shardsPage() {
  let previous = { time: 0, shards: /** @type {Shard[]} */ ([]) };

  const draw = async () => {
    /** @type {Shard[]} */
    const shards = await get("shards");
    const time = performance.now();
    const loads = shards.map((shard, index) => loadSince(previous.shards[index], shard, (time - previous.time) / 1000));
    previous = { time, shards };
    /** @type {Timeline & {busy: Values[]}} */
    const history = await loadHistory("shards/history");
    const lines = shards.map(({ id, busy }) => ({
      label: `Shard ${id}`,
      now: percent(busy),
      values: history.busy[id] ?? [],
    }));
    return [
      chartCard("Busy time", history, lines, { top: 1, format: percent }),
      card(
        "Load",
        table(LOAD_COLUMNS, loads, (shard) => shard.id),
      ),
      card(
        "Contents",
        table(CONTENT_COLUMNS, shards, (shard) => shard.id),
      ),
    ];
  };
  const node = currentUser()?.cluster_node;
  return [heading("Shards", { above: node && name(node) }), live(draw)];
}

/**
 * Turns the running totals into figures for the time between two polls.
 * @param {Shard | undefined} before
 * @param {Shard} now
 * @param {number} seconds
 * @returns {Load}
 */
function loadSince(before, now, seconds) {
  if (!before) return now;
  return {
    ...now,
    batchSize: (now.batched_messages - before.batched_messages) / (now.batches - before.batches),
    crossings: (now.cross_shard_messages - before.cross_shard_messages) / seconds,
    syncMs: (1000 * (now.sync_seconds - before.sync_seconds)) / (now.syncs - before.syncs),
  };
}
