import { h } from "../core/dom.js";
import { connectionLink } from "../parts/links.js";
import { countColumn, rateColumn } from "../parts/traffic.js";
import { VHOST_COLUMN } from "../parts/vhosts.js";
import { badge, heading, muted, name, row } from "../ui/elements.js";
import { searchableList } from "../ui/list.js";

/** @import { Channel } from "../core/types.js" */

/** @type {import("../ui/table.js").Column<Channel>[]} */
const COLUMNS = [
  {
    title: "Name",
    sort: "name",
    cell: (channel) => [
      connectionLink(channel.connection_details.name, channel.name),
      channel.client && h("div", {}, muted(name(channel.client))),
    ],
  },
  { title: "User", sort: "user", minor: true, cell: (channel) => name(channel.user) },
  { ...VHOST_COLUMN, minor: true },
  {
    title: "Mode",
    minor: true,
    cell: (channel) => row(channel.confirm && badge("confirm"), channel.transactional && badge("tx")),
  },
  countColumn("Consumers", "consumer_count"),
  { ...countColumn("Prefetch", "prefetch_count"), minor: true },
  countColumn("Unacked", "messages_unacknowledged"),
  rateColumn("Published", "publish"),
  rateColumn("Delivered", "deliver_get"),
];

export function channelsPage() {
  return [
    heading("Channels"),
    searchableList({ ...channelList(() => "channels"), hint: "Filter by name, client or user" }),
  ];
}

/**
 * @param {() => string} source
 * @returns {import("../ui/list.js").List<Channel>}
 */
export function channelList(source) {
  return { source, columns: COLUMNS, key: (channel) => channel.name, none: "No channel is open." };
}
