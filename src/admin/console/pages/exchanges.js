import { path, send } from "../core/api.js";
import { count } from "../core/format.js";
import { go } from "../core/route.js";
import { EXCHANGE_ARGUMENTS } from "../parts/arguments.js";
import { features } from "../parts/features.js";
import { byName, exchangeLink } from "../parts/links.js";
import { inChosenVhost, VHOST_COLUMN, vhostFilter, vhostSelect } from "../parts/vhosts.js";
import { openDialog } from "../ui/dialog.js";
import { button, heading } from "../ui/elements.js";
import { checkbox, field, inline, input, option, select } from "../ui/form.js";
import { searchableList } from "../ui/list.js";
import { pairs } from "../ui/pairs.js";

const TYPES = ["direct", "topic", "fanout", "headers", "x-consistent-hash", "x-local-random", "x-delayed-message"];

/** @type {import("../ui/table.js").Column<import("../core/types.js").Exchange>[]} */
const COLUMNS = [
  { title: "Name", sort: "name", cell: (exchange) => exchangeLink(exchange.vhost, exchange.name) },
  VHOST_COLUMN,
  { title: "Type", sort: "type", cell: (exchange) => exchange.type },
  { title: "Features", minor: true, cell: features },
  {
    title: "Delayed",
    sort: "messages_delayed",
    kind: "number",
    cell: ({ messages_delayed }) => messages_delayed !== undefined && count(messages_delayed),
  },
];

export function exchangesPage() {
  const list = { source: inChosenVhost("exchanges"), columns: COLUMNS, key: byName, none: "No exchanges." };
  return [
    heading("Exchanges", { actions: button("Declare exchange", declare, "primary") }),
    searchableList(list, vhostFilter()),
  ];
}

function declare() {
  const [name, vhost, type] = [input({ required: true }), vhostSelect(), select(TYPES)];
  const [durable, autoDelete, internal] = [checkbox(true), checkbox(), checkbox()];
  const exchangeArguments = pairs("Arguments", "argument", EXCHANGE_ARGUMENTS);
  openDialog({
    title: "Declare an exchange",
    verb: "Declare",
    content: [
      field("Name", name),
      inline(field("Vhost", vhost), field("Type", type)),
      inline(option("Durable", durable), option("Auto-delete", autoDelete), option("Internal", internal)),
      exchangeArguments.element,
    ],
    async submit() {
      const body = {
        type: type.value,
        durable: durable.checked,
        auto_delete: autoDelete.checked,
        internal: internal.checked,
        arguments: exchangeArguments.read(),
      };
      await send("PUT", path`exchanges/${vhost.value}/${name.value}`, { body });
      go("exchange", { vhost: vhost.value, name: name.value });
      return "Exchange declared.";
    },
  });
}
