import { get, path, send } from "../core/api.js";
import { count, dateAndTime } from "../core/format.js";
import { go } from "../core/route.js";
import { bindingsInto, bindingsOutOf } from "../parts/bindings.js";
import { unroutableKeys } from "../parts/clients.js";
import { delayedBrowser } from "../parts/delayed.js";
import { explain } from "../parts/explain.js";
import { features } from "../parts/features.js";
import { DEFAULT_EXCHANGE, link, named } from "../parts/links.js";
import { exchangeRemovalEffects } from "../parts/previews.js";
import { publish } from "../parts/publish.js";
import { askWithPreview } from "../ui/dialog.js";
import { badge, button, card, empty, facts, fields, heading, name, row } from "../ui/elements.js";
import { live } from "../ui/live.js";

/** @import { Exchange, Named } from "../core/types.js" */

/** @param {URLSearchParams} query */
export function exchangePage(query) {
  const exchange = named(query);
  const isDefault = exchange.name === DEFAULT_EXCHANGE;
  const delayed = delayedBrowser("exchanges", exchange);
  const actions = [
    button("Publish", () => publish(exchange.vhost, exchange.name), "primary"),
    button("Explain a route", () => explain(exchange)),
    !exchange.name.startsWith("amq.") && button("Delete", () => remove(exchange), "danger"),
  ];
  const above = [link("Exchanges", "exchanges"), " in ", name(exchange.vhost)];
  return [
    heading(isDefault ? "Default exchange" : exchange.name, { above, actions }),
    live(async () => settings(await get(path`exchanges/${exchange.vhost}/${exchange.name}`), delayed.open)),
    delayed.element,
    ...(isDefault
      ? [card("Bindings", empty("Every queue is bound to this exchange, with its name as the key."))]
      : [bindingsOutOf(exchange), bindingsInto(exchange, "exchange")]),
    unroutableKeys(exchange),
  ];
}

/**
 * @param {Exchange} exchange
 * @param {() => void} browse
 */
function settings(exchange, browse) {
  const { type, durable, auto_delete, internal, policy, messages_delayed, next_due } = exchange;
  return card(
    "Settings",
    facts({
      Type: row(type, durable && badge("durable"), features({ durable, auto_delete, internal })),
      Arguments: fields(exchange.arguments),
      Policy: policy && name(policy),
      "Delayed messages": messages_delayed !== undefined && count(messages_delayed),
      "Next due": next_due && dateAndTime(next_due),
    }),
    messages_delayed !== undefined && button("Browse delayed", browse),
  );
}

/** @param {Named} exchange */
function remove({ vhost, name }) {
  const effects = async () => exchangeRemovalEffects(name, await get(path`exchanges/${vhost}/${name}/removal`));
  askWithPreview("Delete this exchange?", effects, "Delete", async () => {
    await send("DELETE", path`exchanges/${vhost}/${name}`);
    go("exchanges");
    return "Exchange deleted.";
  });
}
