import { get, path, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, dateAndTime, percent } from "../core/format.js";
import { go } from "../core/route.js";
import { bindingsInto } from "../parts/bindings.js";
import { publishers } from "../parts/clients.js";
import { delayedBrowser } from "../parts/delayed.js";
import { features } from "../parts/features.js";
import { connectionLink, DEFAULT_EXCHANGE, link, named } from "../parts/links.js";
import { queueBrowser } from "../parts/messages.js";
import { placeFacts } from "../parts/nodes.js";
import { pauseButton } from "../parts/pause.js";
import { publish } from "../parts/publish.js";
import { purge } from "../parts/purge.js";
import { depthFigures, trafficCharts, withheldNote } from "../parts/traffic.js";
import { move, redrive } from "../parts/transfer.js";
import { askFirst, subject } from "../ui/dialog.js";
import {
  badge,
  button,
  card,
  empty,
  facts,
  fields,
  heading,
  name,
  notice,
  row,
  sideBySide,
  tiles,
} from "../ui/elements.js";
import { live } from "../ui/live.js";
import { table } from "../ui/table.js";

/** @import { BlockedGroup, Consumer, Depth, Named, Queue } from "../core/types.js" */

const CONSUMERS_SHOWN = 100;

/** @type {import("../ui/table.js").Column<Consumer>[]} */
const CONSUMER_COLUMNS = [
  {
    title: "Tag",
    cell: (consumer) => [
      row(
        name(consumer.consumer_tag),
        !consumer.active && badge("waiting"),
        !consumer.ack_required && badge("auto-ack"),
      ),
      h("div", { class: "instead-of-minor" }, channelLink(consumer)),
    ],
  },
  { title: "Channel", minor: true, cell: channelLink },
  { title: "User", minor: true, cell: ({ channel_details }) => name(channel_details.user) },
  { title: "Prefetch", kind: "number", cell: (consumer) => consumer.prefetch_count || "none" },
  { title: "Unacked", kind: "number", cell: (consumer) => count(consumer.messages_unacknowledged) },
];

/** @type {import("../ui/table.js").Column<BlockedGroup>[]} */
const GROUP_COLUMNS = [
  { title: "Group", cell: ({ group }) => name(group) },
  { title: "Blocked", kind: "number", cell: ({ messages }) => count(messages) },
];

/** @param {URLSearchParams} query */
export function queuePage(query) {
  const queue = named(query);
  const messages = queueBrowser(queue);
  const delayed = delayedBrowser("queues", queue, messages.changed);
  const purged = () => Promise.all([messages.changed(), delayed.changed()]);
  /** @type {Depth} */
  let depth = {};
  const pause = pauseButton(queue);
  const browseDelayed = button("Browse delayed", delayed.open);
  browseDelayed.hidden = true;
  const actions = [
    button("Publish", () => publish(queue.vhost, DEFAULT_EXCHANGE, queue.name), "primary"),
    button("Browse", messages.open),
    browseDelayed,
    button("Move", () => move(queue, messages.changed)),
    button("Redrive", () => redrive(queue, messages.changed)),
    pause.element,
    button("Purge", () => purge(queue, purged), "danger"),
    button("Delete", () => remove(queue, depth), "danger"),
  ];
  const state = live(async () => {
    /** @type {Queue} */
    const now = await get(path`queues/${queue.vhost}/${queue.name}`);
    depth = now;
    pause.show(now);
    // Most queues never delay a message. Once the button is there it stays, so that the others do not move about.
    if (now.messages_delayed) browseDelayed.hidden = false;
    return [
      now.state !== "running" && now.state !== "paused" && notice("error", outage(now)),
      now.paused && notice("warning", "This queue is paused. It takes messages, but delivers none."),
      now.warnings.length > 0 && notice("warning", "This queue needs a look:", now.warnings),
      tiles({ ...depthFigures(now), ...occasionalFigures(now), Consumers: count(now.consumers) }),
      await trafficCharts(path`queues/${queue.vhost}/${queue.name}/history`, now, now.message_stats),
      sideBySide(settings(now), status(now)),
      blockedGroups(now.blocked_groups ?? []),
      consumers(now.consumer_details ?? []),
    ];
  });
  return [
    heading(queue.name, { above: [link("Queues", "queues"), " in ", name(queue.vhost)], actions }),
    state,
    publishers(queue),
    messages.element,
    delayed.element,
    bindingsInto(queue, "queue"),
  ];
}

/**
 * Gives those counts that are above 0.
 * @param {Queue} queue
 */
function occasionalFigures({ messages_blocked, messages_parked }) {
  const figures = Object.entries({ Blocked: messages_blocked, Parked: messages_parked });
  return Object.fromEntries(figures.filter(([, value]) => value).map(([label, value]) => [label, count(value)]));
}

/** @param {Queue} queue */
function outage({ state, members }) {
  if (state === "minority") return "Too few of this queue's replicas are within reach to choose a leader.";
  return members ? "This queue has no leader within reach." : "This queue's node is out of reach.";
}

/** @param {Queue} queue */
function settings(queue) {
  const { type, durable, exclusive, auto_delete } = queue;
  return card(
    "Settings",
    facts({
      Type: row(type, durable && badge("durable"), features({ durable, exclusive, auto_delete })),
      Arguments: fields(queue.arguments),
      Policy: queue.policy && name(queue.policy),
      "Operator policy": queue.operator_policy && name(queue.operator_policy),
      "From policies": fields(queue.effective_policy_definition),
    }),
  );
}

/** @param {Queue} queue */
function status(queue) {
  const { next_due, dedup_keys } = queue;
  const duplicates = queue.message_stats?.duplicate;
  return card(
    "Status",
    facts({
      ...placeFacts(queue),
      Shard: queue.shard,
      "Dropped messages": fields(queue.messages_dropped_by_reason),
      "Duplicates dropped": duplicates ? count(duplicates) : undefined,
      "Dedup keys": dedup_keys ? count(dedup_keys) : undefined,
      "Consumer utilisation":
        queue.consumers > 0 && queue.consumer_utilisation != null ? percent(queue.consumer_utilisation) : undefined,
      "Idle since": queue.idle_since && dateAndTime(Date.parse(queue.idle_since)),
      "Next due": next_due && dateAndTime(next_due),
    }),
  );
}

/** @param {BlockedGroup[]} groups */
function blockedGroups(groups) {
  const key = (/** @type {BlockedGroup} */ { group }) => group;
  return groups.length > 0 && card("Largest blocked groups", table(GROUP_COLUMNS, groups, key));
}

/** @param {Consumer} consumer */
function channelLink({ channel_details }) {
  return connectionLink(channel_details.connection_name, channel_details.name);
}

/** @param {Consumer[]} all */
function consumers(all) {
  const key = (/** @type {Consumer} */ consumer) => [consumer.channel_details.name, consumer.consumer_tag];
  return card("Consumers", [
    all.length ? table(CONSUMER_COLUMNS, all.slice(0, CONSUMERS_SHOWN), key) : empty("No consumers."),
    all.length > CONSUMERS_SHOWN && empty(`And ${count(all.length - CONSUMERS_SHOWN)} more.`),
  ]);
}

/**
 * @param {Named} queue
 * @param {Depth} depth
 */
function remove({ vhost, name }, depth) {
  const consequence = [
    subject(name),
    " will be lost, with its messages and bindings.",
    withheldNote(depth),
    " Its consumers are cancelled.",
  ];
  askFirst("Delete this queue?", consequence, "Delete", async () => {
    await send("DELETE", path`queues/${vhost}/${name}`);
    go("queues");
    return "Queue deleted.";
  });
}
