// Every page: its address, its place in the menu, and the tag it needs.
import { isClustered } from "./core/session.js";
import { channelsPage } from "./pages/channels.js";
import { clusterPage } from "./pages/cluster.js";
import { connectionPage } from "./pages/connection.js";
import { connectionsPage } from "./pages/connections.js";
import { definitionsPage } from "./pages/definitions.js";
import { eventsPage } from "./pages/events.js";
import { exchangePage } from "./pages/exchange.js";
import { exchangesPage } from "./pages/exchanges.js";
import { limitsPage } from "./pages/limits.js";
import { overviewPage } from "./pages/overview.js";
import { policiesPage } from "./pages/policies.js";
import { queuePage } from "./pages/queue.js";
import { queuesPage } from "./pages/queues.js";
import { shardsPage } from "./pages/shards.js";
import { userPage } from "./pages/user.js";
import { usersPage } from "./pages/users.js";
import { vhostsPage } from "./pages/vhosts.js";

/**
 * @typedef {object} Page
 * @property {string} path
 * @property {(query: URLSearchParams) => Node[]} draw
 * @property {string} [label] Its entry in the menu.
 * @property {string} [under] For a page about one object, the path of its list.
 * @property {import("./core/session.js").Tag} [needs]
 * @property {boolean} [clusterOnly]
 */

/** @type {Page[]} */
const PAGES = [
  { path: "", label: "Overview", draw: overviewPage },
  { path: "cluster", label: "Cluster", needs: "monitoring", clusterOnly: true, draw: clusterPage },
  { path: "shards", label: "Shards", needs: "monitoring", draw: shardsPage },
  { path: "queues", label: "Queues", draw: queuesPage },
  { path: "queue", under: "queues", draw: queuePage },
  { path: "exchanges", label: "Exchanges", draw: exchangesPage },
  { path: "exchange", under: "exchanges", draw: exchangePage },
  { path: "connections", label: "Connections", draw: connectionsPage },
  { path: "connection", under: "connections", draw: connectionPage },
  { path: "channels", label: "Channels", draw: channelsPage },
  { path: "events", label: "Events", needs: "monitoring", draw: eventsPage },
  { path: "policies", label: "Policies", needs: "policymaker", draw: policiesPage },
  { path: "limits", label: "Limits", draw: limitsPage },
  { path: "users", label: "Users", needs: "administrator", draw: usersPage },
  { path: "user", under: "users", needs: "administrator", draw: userPage },
  { path: "vhosts", label: "Vhosts", needs: "administrator", draw: vhostsPage },
  { path: "definitions", label: "Definitions", needs: "administrator", draw: definitionsPage },
];

export function pages() {
  return PAGES.filter((page) => !page.clusterOnly || isClustered());
}
