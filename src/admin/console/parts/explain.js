// Shows where a message would go, without publishing it.
import { path, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { plural } from "../core/format.js";
import { openDialog } from "../ui/dialog.js";
import { badge, fields, muted, notice, row } from "../ui/elements.js";
import { field, input } from "../ui/form.js";
import { pairs } from "../ui/pairs.js";
import { MESSAGE_PROPERTIES } from "./arguments.js";
import { destination, routingKey } from "./bindings.js";
import { exchangeLink, queueLink } from "./links.js";

/** @import { Named, RouteStep } from "../core/types.js" */

/** A fanout may reach thousands of queues. */
const SHOWN_MAX = 50;

/** @param {Named} exchange */
export function explain({ vhost, name }) {
  const key = input();
  const headers = pairs("Headers", "header");
  const properties = pairs("Properties", "property", MESSAGE_PROPERTIES);

  openDialog({
    title: "Explain a route",
    verb: "Explain",
    content: [field("Routing key", key, "Nothing is published."), headers.element, properties.element],
    async submit() {
      const body = { routing_key: key.value, headers: headers.read(), properties: properties.read() };
      /** @type {{queues: string[], steps: RouteStep[]}} */
      const { queues, steps } = await send("POST", path`exchanges/${vhost}/${name}/explain`, { body });
      const reached = row(
        `Reaches ${plural(queues.length, "queue")}:`,
        firstOf(queues, (queue) => h("span", { class: "chip" }, queueLink(vhost, queue))),
      );
      const route = steps.map((each) => step(vhost, each));
      return h(
        "div",
        { class: "stack" },
        queues.length ? notice("good", reached) : notice("warning", "Reaches no queue."),
        h("ol", { class: "route" }, route),
      );
    },
  });
}

/**
 * @param {string} vhost
 * @param {RouteStep} step
 */
function step(vhost, { exchange, type, bindings, unmatched, alternate_exchange, delay }) {
  return h(
    "li",
    {},
    row(h("strong", {}, exchangeLink(vhost, exchange)), badge(type)),
    delay !== undefined && h("div", {}, `It holds the message for ${delay} ms first.`),
    firstOf(bindings, (binding) =>
      h("div", {}, row(routingKey(binding), "→", destination(binding)), fields(binding.arguments)),
    ),
    unmatched > 0 && h("div", {}, muted(`${plural(unmatched, "binding")} did not match.`)),
    alternate_exchange &&
      h("div", {}, "Its alternate exchange ", exchangeLink(vhost, alternate_exchange), " takes over."),
  );
}

/**
 * @template Item
 * @param {Item[]} items
 * @param {(item: Item) => Node} draw
 */
function firstOf(items, draw) {
  const rest = items.length - SHOWN_MAX;
  return [...items.slice(0, SHOWN_MAX).map(draw), rest > 0 && muted(`and ${rest} more`)];
}
