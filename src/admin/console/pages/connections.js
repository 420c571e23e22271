import { h } from "../core/dom.js";
import { bytes, fieldValue } from "../core/format.js";
import { connectionLink } from "../parts/links.js";
import { withNodes } from "../parts/nodes.js";
import { countColumn } from "../parts/traffic.js";
import { VHOST_COLUMN } from "../parts/vhosts.js";
import { button, heading, muted, name } from "../ui/elements.js";
import { searchableList } from "../ui/list.js";
import { closeConnection, connectionState } from "./connection.js";

/** @import { Connection } from "../core/types.js" */

/** @type {import("../ui/table.js").Column<Connection>[]} */
const COLUMNS = [
  { title: "Name", sort: "name", cell: (connection) => [connectionLink(connection.name), client(connection)] },
  { title: "User", sort: "user", cell: (connection) => name(connection.user) },
  { ...VHOST_COLUMN, minor: true },
  { title: "State", sort: "state", minor: true, cell: connectionState },
  { title: "Shard", sort: "shard", kind: "number", minor: true, cell: (connection) => connection.shard },
  { ...countColumn("Channels", "channels"), minor: true },
  byteRateColumn("From client", "recv_oct_details"),
  byteRateColumn("To client", "send_oct_details"),
  {
    title: "Actions",
    kind: "controls",
    cell: ({ name }) => button("Close", () => closeConnection(name), "quiet danger"),
  },
];

const FIELDS = [
  ...["name", "user", "vhost", "state", "ssl", "node", "shard", "channels", "recv_oct_details", "send_oct_details"],
  ...["client_properties.connection_name", "client_properties.product"],
];

export function connectionsPage() {
  return [
    heading("Connections"),
    searchableList({
      source: () => "connections",
      columns: withNodes(COLUMNS),
      fields: FIELDS,
      key: (connection) => connection.name,
      none: "No client is connected.",
      hint: "Filter by name, client or user",
    }),
  ];
}

/** @param {Connection} connection */
function client({ client_properties }) {
  const label = client_properties?.connection_name ?? client_properties?.product;
  return label !== undefined && h("div", {}, muted(name(fieldValue(label))));
}

/**
 * @param {string} title
 * @param {"recv_oct_details" | "send_oct_details"} field
 * @returns {import("../ui/table.js").Column<Connection>}
 */
function byteRateColumn(title, field) {
  const cell = (/** @type {Connection} */ connection) => `${bytes(connection[field]?.rate ?? 0)}/s`;
  return { title, sort: `${field}.rate`, kind: "number", minor: true, cell };
}
