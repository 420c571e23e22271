// An exchange's unroutable keys and a queue's publishers, each with its client.
import { get, hasStatus, path } from "../core/api.js";
import { count, dateAndTime, duration, rate } from "../core/format.js";
import { badge, card, empty, muted, name, row } from "../ui/elements.js";
import { live } from "../ui/live.js";
import { table } from "../ui/table.js";

/** @import { Named } from "../core/types.js" */
/** @typedef {{connection_name: string, user_provided_name: string | null, user: string}} Client */
/** @typedef {Client & {routing_key: string, count: number, last_at: number, returned: boolean}} UnroutableKey */
/** @typedef {Client & {rate: number, rate_estimated: boolean, idle_ms: number}} Publisher */

const PUBLISHERS_SHOWN = 100;

/** @type {import("../ui/table.js").Column<Client>[]} */
const CLIENT_COLUMNS = [
  {
    // The connection may have closed, so this is no link.
    title: "Client",
    cell: ({ connection_name, user_provided_name }) =>
      user_provided_name ? row(name(user_provided_name), muted(name(connection_name))) : name(connection_name),
  },
  { title: "User", minor: true, cell: ({ user }) => name(user) },
];

/** @type {import("../ui/table.js").Column<UnroutableKey>[]} */
const KEY_COLUMNS = [
  {
    title: "Routing key",
    cell: ({ routing_key, returned }) =>
      row(
        routing_key ? name(routing_key) : muted("(empty)"),
        returned ? badge("returned") : badge("dropped", "warning"),
      ),
  },
  ...CLIENT_COLUMNS,
  { title: "Last seen", minor: true, cell: ({ last_at }) => dateAndTime(last_at) },
  { title: "Messages", kind: "number", cell: (key) => count(key.count) },
];

/** @type {import("../ui/table.js").Column<Publisher>[]} */
const PUBLISHER_COLUMNS = [
  ...CLIENT_COLUMNS,
  { title: "Last message", kind: "number", minor: true, cell: ({ idle_ms }) => `${duration(idle_ms)} ago` },
  { title: "Rate", kind: "number", cell: (it) => `${it.rate_estimated ? "about " : ""}${rate(it.rate)}` },
];

/** @param {Named} exchange */
export function unroutableKeys({ vhost, name }) {
  const key = (/** @type {UnroutableKey} */ { routing_key }) => routing_key;
  return listCard(
    "Unroutable keys",
    () => path`exchanges/${vhost}/${name}/unroutable`,
    (keys) => (keys.length ? table(KEY_COLUMNS, keys, key) : empty("No unroutable keys.")),
  );
}

/** @param {Named} queue */
export function publishers({ vhost, name }) {
  const key = (/** @type {Publisher} */ { connection_name, user }) => [connection_name, user];
  return listCard(
    "Publishers",
    () => path`queues/${vhost}/${name}/publishers`,
    (all) => [
      all.length
        ? table(PUBLISHER_COLUMNS, all.slice(0, PUBLISHERS_SHOWN), key)
        : empty("No publishers in the last minute."),
      all.length > PUBLISHERS_SHOWN && empty(`And ${count(all.length - PUBLISHERS_SHOWN)} slower ones.`),
    ],
  );
}

/**
 * @param {string} title
 * @param {() => string} source
 * @param {(rows: any[]) => import("../core/dom.js").Content} draw
 */
function listCard(title, source, draw) {
  return live(async () => {
    try {
      return card(title, draw(await get(source())));
    } catch (error) {
      if (hasStatus(error, 401)) return card(title, empty("Your permissions do not let you read this."));
      // The page's first region already says that the object has gone.
      if (hasStatus(error, 404)) return null;
      throw error;
    }
  });
}
