import { get, path, send } from "../core/api.js";
import { bytes, dateAndTime } from "../core/format.js";
import { currentRoute, go } from "../core/route.js";
import { isClustered } from "../core/session.js";
import { link, named } from "../parts/links.js";
import { askFirst, subject } from "../ui/dialog.js";
import { badge, button, card, empty, facts, fields, heading, name, row, sideBySide } from "../ui/elements.js";
import { pagedList } from "../ui/list.js";
import { live } from "../ui/live.js";
import { channelList } from "./channels.js";

/** @import { Connection } from "../core/types.js" */

/** @param {URLSearchParams} query */
export function connectionPage(query) {
  const { name } = named(query);
  const actions = button("Close connection", () => closeConnection(name), "danger");
  return [
    heading(name, { above: link("Connections", "connections"), actions }),
    live(async () => details(await get(path`connections/${name}`))),
    card("Channels", pagedList(channelList(() => path`connections/${name}/channels`))),
  ];
}

/** @param {Connection} connection */
export function connectionState({ state, ssl }) {
  return row(badge(state, state === "running" ? "good" : "warning"), ssl && badge("TLS"));
}

/** @param {string} name */
export function closeConnection(name) {
  const consequence = [subject(name), " will be closed, and its unacked messages requeued. The client may reconnect."];
  askFirst("Close this connection?", consequence, "Close connection", async () => {
    await send("DELETE", path`connections/${name}`, { headers: { "X-Reason": "Closed from the console" } });
    if (currentRoute().path === "connection") go("connections");
    return "Connection closed.";
  });
}

/** @param {Connection} connection */
function details(connection) {
  const { capabilities: _, ...client } = connection.client_properties ?? {};
  return sideBySide(
    card(
      "Details",
      facts({
        State: connectionState(connection),
        User: name(connection.user),
        Vhost: name(connection.vhost),
        Node: isClustered() && name(connection.node),
        Shard: connection.shard,
        Connected: dateAndTime(connection.connected_at),
        Login: connection.auth_mechanism,
        Heartbeat: connection.timeout ? `${connection.timeout} s` : "off",
        "Largest frame": bytes(connection.frame_max),
      }),
    ),
    card("Client", fields(client) || empty("The client says nothing about itself.")),
  );
}
