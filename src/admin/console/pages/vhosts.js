import { create, path, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { link } from "../parts/links.js";
import { DEPTH_COLUMNS, withheldNote } from "../parts/traffic.js";
import { askFirst, openDialog, subject } from "../ui/dialog.js";
import { badge, button, heading, name, row } from "../ui/elements.js";
import { field, input, select } from "../ui/form.js";
import { searchableList } from "../ui/list.js";

/** @import { Vhost } from "../core/types.js" */

/** @type {import("../ui/table.js").Column<Vhost>[]} */
const COLUMNS = [
  { title: "Name", sort: "name", cell: ({ name }) => link(name, "queues", { vhost: name }) },
  {
    title: "Description",
    minor: true,
    cell: ({ description, tags, protected_from_deletion, tracing }) =>
      row(
        description && name(description),
        tags?.map((tag) => badge(tag)),
        protected_from_deletion && badge("protected", "good"),
        tracing && badge("tracing", "warning"),
      ),
  },
  { title: "Queue type", minor: true, cell: queueType },
  ...DEPTH_COLUMNS.map((column) => ({ ...column, minor: column.title !== "Total" })),
  {
    title: "Actions",
    kind: "controls",
    cell: (vhost) => [
      button("Edit", () => edit(vhost), "quiet"),
      button(vhost.tracing ? "Stop tracing" : "Trace", () => switchTracing(vhost), "quiet"),
      vhost.protected_from_deletion
        ? button("Unprotect", () => unprotect(vhost), "quiet")
        : [button("Protect", () => protect(vhost), "quiet"), button("Delete", () => remove(vhost), "quiet danger")],
    ],
  },
];

export function vhostsPage() {
  return [
    heading("Vhosts", { actions: button("Add vhost", () => edit(), "primary") }),
    searchableList({ source: () => "vhosts", columns: COLUMNS, key: (vhost) => vhost.name, none: "No vhosts." }),
  ];
}

/** @param {Vhost} [vhost] */
function queueType(vhost) {
  return vhost?.default_queue_type === "quorum" ? "quorum" : "classic";
}

/** @param {Vhost} [vhost] Left out to add one. */
function edit(vhost) {
  const name = input({ required: true, value: vhost?.name, disabled: Boolean(vhost) });
  const description = input({ value: vhost?.description });
  const tags = input({ value: vhost?.tags?.join(", "), placeholder: "production, eu" });
  const type = select(["classic", "quorum"], queueType(vhost));
  openDialog({
    title: vhost ? "Edit vhost" : "Add vhost",
    verb: "Save",
    content: [
      field("Name", name),
      field("Description", description),
      field("Tags", tags),
      field("Default queue type", type),
    ],
    async submit() {
      const target = path`vhosts/${vhost?.name ?? name.value}`;
      const body = { description: description.value, tags: tags.value, default_queue_type: type.value };
      await (vhost ? send("PUT", target, { body }) : create(target, body));
      return "Vhost saved.";
    },
  });
}

/** @param {Vhost} vhost */
function switchTracing({ name, tracing }) {
  const consequence = tracing
    ? " will no longer be copied to amq.rabbitmq.trace."
    : " will be copied to amq.rabbitmq.trace, for every user who may read that exchange. This slows the vhost down.";
  openDialog({
    title: tracing ? "Stop tracing this vhost?" : "Trace this vhost?",
    verb: tracing ? "Stop tracing" : "Trace",
    content: h("p", {}, "Each message that is published or delivered in ", subject(name), consequence),
    async submit() {
      await send(tracing ? "DELETE" : "PUT", path`vhosts/${name}/tracing`);
      return tracing ? "Tracing is off." : "Tracing is on.";
    },
  });
}

/** @param {Vhost} vhost */
function protect({ name }) {
  openDialog({
    title: "Protect this vhost?",
    verb: "Protect",
    content: h("p", {}, subject(name), " cannot be deleted until the protection is lifted."),
    async submit() {
      await send("POST", path`vhosts/${name}/deletion/protection`);
      return "Vhost protected.";
    },
  });
}

/** @param {Vhost} vhost */
function unprotect({ name }) {
  askFirst("Lift the protection?", [subject(name), " can then be deleted."], "Unprotect", async () => {
    await send("DELETE", path`vhosts/${name}/deletion/protection`);
    return "Protection lifted.";
  });
}

/** @param {Vhost} vhost */
function remove(vhost) {
  const { name, messages_parked, messages_delayed = 0, exchange_messages_delayed = 0 } = vhost;
  const consequence = [
    "Every queue, message, exchange and policy in ",
    subject(name),
    " will be lost, and its connections closed.",
    withheldNote({ messages_parked, messages_delayed: messages_delayed + exchange_messages_delayed }),
  ];
  askFirst("Delete this vhost?", consequence, "Delete", async () => {
    await send("DELETE", path`vhosts/${name}`);
    return "Vhost deleted.";
  });
}
