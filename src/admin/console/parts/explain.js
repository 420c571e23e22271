// Shows where a message would go, without publishing it.
import { path, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { plural } from "../core/format.js";
import { openDialog } from "../ui/dialog.js";
import { badge, fields, muted, name, notice, row } from "../ui/elements.js";
import { field, input } from "../ui/form.js";
import { destination, routingKey } from "./bindings.js";
import { exchangeLink, queueLink } from "./links.js";
import { propertyEditors } from "./publish.js";

/** @import { Binding, Named, RouteStep } from "../core/types.js" */
/** @typedef {{queues: string[], one_of: string[][], refused?: string, not_permitted?: string, steps: RouteStep[]}} Route */

/** A fanout may reach thousands of queues. */
const SHOWN_MAX = 50;
/** Beside bindings that match, a longer list of those that do not starts folded. */
const OPEN_MISSED_MAX = 5;

/** @param {Named} exchange */
export function explain({ vhost, name }) {
  const key = input();
  const properties = propertyEditors();

  openDialog({
    title: "Explain a route",
    verb: "Explain",
    content: [field("Routing key", key, "Nothing is published."), properties.elements],
    async submit() {
      const body = { routing_key: key.value, properties: properties.read() };
      /** @type {Route} */
      const route = await send("POST", path`exchanges/${vhost}/${name}/explain`, { body });
      const steps = route.steps.map((each) => step(vhost, each, route));
      const denial = route.not_permitted && notice("warning", `You may not publish it: ${route.not_permitted}.`);
      return h("div", { class: "stack" }, summary(vhost, route), denial, h("ol", { class: "route" }, steps));
    },
  });
}

/**
 * @param {string} vhost
 * @param {Route} route
 */
function summary(vhost, { queues, one_of, refused }) {
  if (refused) return notice("warning", `A publish is refused: ${refused}. These steps show what else would happen.`);
  if (!queues.length && !one_of.length) return notice("warning", "Reaches no queue.");
  /** @type {(start: string, names: string[]) => Node} */
  const line = (start, names) =>
    row(
      start,
      firstOf(names, (queue) => h("span", { class: "chip" }, queueLink(vhost, queue))),
    );
  return notice("good", [
    queues.length > 0 && line(`Reaches ${plural(queues.length, "queue")}:`, queues),
    one_of.map((names) => line(`Reaches one of ${plural(names.length, "queue")}, at random:`, names)),
  ]);
}

/**
 * @param {string} vhost
 * @param {RouteStep} step
 * @param {Route} route
 */
function step(vhost, step, { steps }) {
  const { exchange, type, bindings, unmatched, missed, alternate_exchange: alternate, delay } = step;
  const shown = (/** @type {Binding} */ binding) => [
    row(routingKey(binding), "→", destination(binding)),
    fields(binding.arguments),
  ];
  const closest = unmatched > missed.length ? `. These ${missed.length} are the closest:` : ":";
  const alternateExists = steps.some((each) => each.exchange === alternate);
  return h(
    "li",
    {},
    row(h("strong", {}, exchangeLink(vhost, exchange)), badge(type)),
    delay !== undefined && h("div", {}, `It holds the message for ${delay} ms first.`),
    step.picks_at_random && bindings.length > 1 && h("div", {}, "It picks one of these bindings at random."),
    firstOf(bindings, (binding) => h("div", { class: "matched" }, shown(binding))),
    bindings.length + unmatched === 0 && h("div", {}, muted("It has no bindings.")),
    unmatched > 0 &&
      h(
        "details",
        { open: bindings.length === 0 || unmatched <= OPEN_MISSED_MAX },
        h("summary", { class: "missed" }, `${plural(unmatched, "binding")} did not match${closest}`),
        missed.map((binding) => h("div", {}, shown(binding), h("p", {}, muted(name(binding.reason))))),
      ),
    alternate !== null &&
      h(
        "div",
        {},
        "Its alternate exchange ",
        exchangeLink(vhost, alternate),
        alternateExists ? " takes over." : " does not exist.",
      ),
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
