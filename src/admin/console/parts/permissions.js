// A user's permissions in each vhost, and on each topic exchange.
import { get, path, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { askFirst, openDialog, subject } from "../ui/dialog.js";
import { button, card, empty, muted, name, toast } from "../ui/elements.js";
import { field, input, select } from "../ui/form.js";
import { live } from "../ui/live.js";
import { table } from "../ui/table.js";
import { VHOST_COLUMN } from "./vhosts.js";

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
    const open = (/** @type {Permission | undefined} */ entry = undefined) =>
      edit(kind, user, entry).catch((error) => toast(error.message));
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
          button("Edit", () => open(entry), "quiet"),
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
      button("Set", () => open()),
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
async function edit({ title, collection, parts }, user, entry) {
  /** @type {[Permission[], {name: string}[]]} */
  const [present, vhosts] = await Promise.all([
    get(path`users/${user}/${collection}`),
    get("vhosts", { columns: "name", sort: "name" }),
  ]);
  const names = vhosts.map(({ name }) => name);
  const vhost = select(names, (entry ?? present[0])?.vhost);
  vhost.disabled = Boolean(entry);
  const hasExchange = parts.some(([, part]) => part === "exchange");
  const exchange = input({ required: true, disabled: Boolean(entry), value: entry?.exchange });
  const patterns = parts
    .filter(([, part]) => part !== "exchange")
    .map(([label, part]) => ({ label, part, control: input(), isEdited: false }));
  const note = h("small");

  // Saving replaces every pattern, so those that the user leaves alone must be the present ones.
  function load() {
    const found = present.find((it) => it.vhost === vhost.value && (!hasExchange || it.exchange === exchange.value));
    for (const { part, control, isEdited } of patterns) if (!isEdited) control.value = found?.[part] ?? ".*";
    note.textContent = found
      ? "Saving replaces the user's present patterns here."
      : "The user has no patterns here yet.";
  }
  for (const each of patterns) each.control.oninput = () => Object.assign(each, { isEdited: true });
  vhost.oninput = exchange.oninput = load;
  load();

  openDialog({
    title: `Set ${title.toLowerCase()}`,
    verb: "Save",
    content: [
      field("Vhost", vhost),
      hasExchange && field("Exchange", exchange),
      note,
      patterns.map(({ label, control }) => field(label, control)),
      h("small", {}, "Patterns are regular expressions. An empty one allows nothing."),
    ],
    async submit() {
      const body = Object.fromEntries(patterns.map(({ part, control }) => [part, control.value]));
      if (hasExchange) body.exchange = exchange.value;
      await send("PUT", path`${collection}/${vhost.value}/${user}`, { body });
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
