// The bindings into or out of a queue or an exchange, with bind and unbind.
import { path, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { isPlain, literal } from "../core/json.js";
import { askFirst, openDialog, subject } from "../ui/dialog.js";
import { badge, button, card, fields, muted, name, row } from "../ui/elements.js";
import { field, inline, input, select } from "../ui/form.js";
import { pagedList } from "../ui/list.js";
import { pairs } from "../ui/pairs.js";
import { BINDING_ARGUMENTS } from "./arguments.js";
import { exchangeLink, queueLink } from "./links.js";
import { nameInput } from "./name-input.js";

/** @import { Binding, Named } from "../core/types.js" */
/** @import { Column } from "../ui/table.js" */
/** @typedef {Pick<Binding, "vhost" | "source" | "destination"> & {destination_type: string}} Ends */

/**
 * @param {Named} target
 * @param {"queue" | "exchange"} type
 */
export function bindingsInto({ vhost, name }, type) {
  const bind = () => {
    const source = nameInput(vhost, () => "exchanges");
    askBinding([field("From exchange", source.input), source.suggestions], () => ({
      vhost,
      source: source.input.value,
      destination: name,
      destination_type: type,
    }));
  };
  const list = bindingList(
    "into",
    () =>
      type === "queue" ? path`queues/${vhost}/${name}/bindings` : path`exchanges/${vhost}/${name}/bindings/destination`,
    { title: "From", sort: "source", cell: (binding) => exchangeLink(vhost, binding.source) },
  );
  return card(type === "queue" ? "Bindings" : "Bindings to this exchange", list, button("Bind", bind));
}

/** @param {Named} exchange */
export function bindingsOutOf({ vhost, name }) {
  const bind = () => {
    const type = select(["queue", "exchange"]);
    const target = nameInput(vhost, () => `${type.value}s`);
    askBinding([inline(field("To", type), field("Name", target.input)), target.suggestions], () => ({
      vhost,
      source: name,
      destination: target.input.value,
      destination_type: type.value,
    }));
  };
  const list = bindingList("out", () => path`exchanges/${vhost}/${name}/bindings/source`, {
    title: "To",
    sort: "destination",
    cell: destination,
  });
  return card("Bindings from this exchange", list, button("Bind", bind));
}

/** @param {Binding} binding */
export function destination({ vhost, destination, destination_type }) {
  if (destination_type === "queue") return queueLink(vhost, destination);
  return row(exchangeLink(vhost, destination), badge("exchange"));
}

/** @param {Binding} binding */
export function routingKey({ routing_key }) {
  if (!routing_key) return muted("(no key)");
  return h("code", {}, name(isPlain(routing_key) ? routing_key : literal(routing_key)));
}

/**
 * @param {string} id
 * @param {() => string} source
 * @param {Column<Binding>} otherEnd
 */
function bindingList(id, source, otherEnd) {
  return pagedList({
    id,
    source,
    none: "No bindings.",
    key: (binding) => [binding.source, binding.destination_type, binding.destination, binding.properties_key],
    columns: [
      otherEnd,
      {
        title: "Key and arguments",
        sort: "routing_key",
        cell: (binding) => [routingKey(binding), fields(binding.arguments)],
      },
      {
        title: "Actions",
        kind: "controls",
        cell: (binding) => binding.source && button("Unbind", () => unbind(binding), "quiet danger"),
      },
    ],
  });
}

/**
 * @param {Node[]} endInputs
 * @param {() => Ends} ends
 */
function askBinding(endInputs, ends) {
  const key = input();
  const bindingArguments = pairs("Arguments", "argument", BINDING_ARGUMENTS);
  openDialog({
    title: "Add a binding",
    verb: "Bind",
    content: [endInputs, field("Routing key", key), bindingArguments.element],
    async submit() {
      await send("POST", between(ends()), { body: { routing_key: key.value, arguments: bindingArguments.read() } });
      return "Bound.";
    },
  });
}

/** @param {Binding} binding */
function unbind(binding) {
  const { source, destination, properties_key } = binding;
  const consequence = [
    subject(source),
    " will no longer route ",
    routingKey(binding),
    " to ",
    subject(destination),
    ".",
  ];
  askFirst("Remove this binding?", consequence, "Unbind", async () => {
    await send("DELETE", between(binding) + path`/${properties_key}`);
    return "Unbound.";
  });
}

/** @param {Ends} ends */
function between({ vhost, source, destination, destination_type }) {
  return path`bindings/${vhost}/e/${source}/${destination_type === "queue" ? "q" : "e"}/${destination}`;
}
