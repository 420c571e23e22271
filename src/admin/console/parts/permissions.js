// A user's permissions in each vhost, and on each topic exchange.
import { get, path, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { askFirst, openDialog, subject } from "../ui/dialog.js";
import { button, card, empty, muted, name } from "../ui/elements.js";
import { field, input } from "../ui/form.js";
import { live } from "../ui/live.js";
import { table } from "../ui/table.js";
import { VHOST_COLUMN, vhostSelect } from "./vhosts.js";

/** @import { Permission } from "../core/types.js" */
/** @import { Column } from "../ui/table.js" */

/**
 * @typedef {object} Kind
 * @property {string} title
 * @property {string} collection
 * @property {string} none
 * @property {string} revoked What follows from removing an entry.
 * @property {[label: string, field: "exchange" | "configure" | "write" | "read"][]} parts
 */

/** @type {Kind[]} */
const KINDS = [
  {
    title: "Permissions",
    collection: "permissions",
    none: "None: this user can open no vhost.",
    revoked: " will no longer be able to use ",
    parts: [
      ["Configure", "configure"],
      ["Write", "write"],
      ["Read", "read"],
    ],
  },
  {
    title: "Topic permissions",
    collection: "topic-permissions",
    none: "None: every routing key is allowed.",
    revoked: " will be able to use every routing key on ",
    parts: [
      ["Exchange", "exchange"],
      ["Write", "write"],
      ["Read", "read"],
    ],
  },
];

/** @param {string} user */
export function permissionCards(user) {
  return KINDS.map((kind) => {
    /** @type {Column<Permission>[]} */
    const columns = [
      VHOST_COLUMN,
      ...kind.parts.map(([title, part]) => ({
        title,
        cell: (/** @type {Permission} */ entry) => pattern(entry[part]),
      })),
      {
        title: "Actions",
        kind: "controls",
        cell: (entry) => [
          button("Edit", () => edit(kind, user, entry), "quiet"),
          button("Remove", () => remove(kind, user, entry), "quiet danger"),
        ],
      },
    ];
    const list = live(async () => {
      /** @type {Permission[]} */
      const entries = await get(path`users/${user}/${kind.collection}`);
      return entries.length ? table(columns, entries, (entry) => [entry.vhost, entry.exchange]) : empty(kind.none);
    });
    return card(
      kind.title,
      list,
      button("Set", () => edit(kind, user)),
    );
  });
}

/** @param {string} [text] */
function pattern(text) {
  return text ? h("code", {}, name(text)) : muted("nothing");
}

/**
 * @param {Kind} kind
 * @param {string} user
 * @param {Permission} [entry]
 */
function edit({ title, collection, parts }, user, entry) {
  const vhost = entry ? input({ value: entry.vhost, disabled: true }) : vhostSelect();
  const inputs = parts.map(([label, part]) => {
    const attributes = part === "exchange" ? { required: true, disabled: Boolean(entry) } : { value: ".*" };
    return { label, part, control: input(entry ? { ...attributes, value: entry[part] } : attributes) };
  });
  openDialog({
    title: `Set ${title.toLowerCase()}`,
    verb: "Save",
    content: [
      field("Vhost", vhost),
      inputs.map(({ label, control }) => field(label, control)),
      h("small", {}, "Patterns are regular expressions. An empty one allows nothing."),
    ],
    async submit() {
      const body = Object.fromEntries(inputs.map(({ part, control }) => [part, control.value]));
      await send("PUT", path`${collection}/${entry?.vhost ?? vhost.value}/${user}`, { body });
      return `${title} saved.`;
    },
  });
}

/**
 * @param {Kind} kind
 * @param {string} user
 * @param {Permission} entry
 */
function remove({ title, collection, revoked }, user, { vhost, exchange }) {
  const consequence = [subject(user), revoked, subject(exchange ?? vhost), "."];
  askFirst(`Remove these ${title.toLowerCase()}?`, consequence, "Remove", async () => {
    await send("DELETE", path`${collection}/${vhost}/${user}` + (exchange === undefined ? "" : path`/${exchange}`));
    return `${title} removed.`;
  });
}
