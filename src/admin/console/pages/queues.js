import { path, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { go, recall } from "../core/route.js";
import { QUEUE_ARGUMENTS } from "../parts/arguments.js";
import { features } from "../parts/features.js";
import { byName, queueLink } from "../parts/links.js";
import { stateBadge, withNodes } from "../parts/nodes.js";
import { countColumn, DEPTH_COLUMNS, DEPTH_FIELDS, rateColumn, rateField } from "../parts/traffic.js";
import { inChosenVhost, VHOST_COLUMN, vhostFilter, vhostLine, vhostSelect } from "../parts/vhosts.js";
import { openDialog } from "../ui/dialog.js";
import { badge, button, heading, row } from "../ui/elements.js";
import { checkbox, field, inline, input, option, select } from "../ui/form.js";
import { narrow, searchableList } from "../ui/list.js";
import { pairs } from "../ui/pairs.js";

/** @import { Queue } from "../core/types.js" */

/** @type {import("../ui/table.js").Column<Queue>[]} */
const COLUMNS = [
  {
    title: "Name",
    sort: "name",
    cell: (queue) => [
      row(queueLink(queue.vhost, queue.name), stateBadge(queue), warningBadge(queue)),
      vhostLine(queue),
    ],
  },
  { ...VHOST_COLUMN, minor: true },
  { title: "Features", minor: true, cell: features },
  { title: "Shard", sort: "shard", kind: "number", minor: true, cell: (queue) => queue.shard },
  { ...countColumn("Consumers", "consumers"), minor: true },
  ...DEPTH_COLUMNS,
  rateColumn("In", "publish"),
  rateColumn("Out", "deliver_get"),
];

const FIELDS = [
  ...["vhost", "name", "type", "durable", "exclusive", "auto_delete", "arguments", "policy", "operator_policy"],
  ...[
    "state",
    "node",
    "warnings",
    "shard",
    "consumers",
    ...DEPTH_FIELDS,
    rateField("publish"),
    rateField("deliver_get"),
  ],
];

export function queuesPage() {
  const list = {
    source: inChosenVhost("queues"),
    columns: withNodes(COLUMNS),
    fields: FIELDS,
    filters: ["shard"],
    key: byName,
    none: "No queues yet.",
  };
  return [
    heading("Queues", { actions: button("Declare queue", declare, "primary") }),
    searchableList(list, vhostFilter(), recall("shard") && shardFilter(recall("shard"))),
  ];
}

/** @param {string} shard */
function shardFilter(shard) {
  const label = `Shard ${shard}`;
  const element = select(["", label], label, "All shards");
  element.ariaLabel = "Filter by shard";
  element.onchange = () => narrow("shard", element.value && shard);
  return element;
}

/** @param {Queue} queue */
function warningBadge({ warnings }) {
  return warnings.length > 0 && h("span", { title: warnings.join("\n") }, badge("warning", "warning"));
}

function declare() {
  const [name, vhost] = [input({ required: true }), vhostSelect()];
  const type = select(["", "classic", "quorum"], "", "As the vhost");
  const [durable, autoDelete] = [checkbox(true), checkbox()];
  const queueArguments = pairs("Arguments", "argument", QUEUE_ARGUMENTS);
  openDialog({
    title: "Declare a queue",
    verb: "Declare",
    content: [
      field("Name", name),
      inline(field("Vhost", vhost), field("Type", type)),
      inline(option("Durable", durable), option("Auto-delete", autoDelete)),
      queueArguments.element,
    ],
    async submit() {
      const body = {
        durable: durable.checked,
        auto_delete: autoDelete.checked,
        arguments: { "x-queue-type": type.value || undefined, ...queueArguments.read() },
      };
      await send("PUT", path`queues/${vhost.value}/${name.value}`, { body });
      go("queue", { vhost: vhost.value, name: name.value });
      return "Queue declared.";
    },
  });
}
