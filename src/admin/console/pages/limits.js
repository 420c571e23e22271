import { path, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { bytes, count, plural } from "../core/format.js";
import { may } from "../core/session.js";
import { vhostSelect } from "../parts/vhosts.js";
import { askFirst, openDialog, subject } from "../ui/dialog.js";
import { badge, button, gauge, heading, muted, name, row } from "../ui/elements.js";
import { field, inline, input, select } from "../ui/form.js";
import { searchableList } from "../ui/list.js";

/**
 * @typedef {object} Limit
 * @property {"vhost" | "user"} scope
 * @property {string} name The vhost or the user.
 * @property {string} limit
 * @property {number} value A negative value limits nothing.
 * @property {number | null} used
 * @property {number} waiting
 * @property {"ok" | "reached" | "slowed" | "blocked" | "unlimited"} state
 */

const RATES = ["max-publish-rate", "max-publish-bytes-rate"];
const LIMITS = {
  vhost: ["max-connections", "max-queues", ...RATES, "max-message-bytes"],
  user: ["max-connections", "max-channels", ...RATES],
};
/** @type {Record<string, string>} */
const EFFECTS = {
  "max-connections": "Further connections are refused. Those that are open stay.",
  "max-queues": "Further queues are refused. Those that exist stay.",
  "max-channels": "A connection that opens a further channel is closed.",
  "max-publish-rate": "Publishers are slowed to this many messages a second. 0 blocks them.",
  "max-publish-bytes-rate": "Publishers are slowed to this much a second. 0 blocks them.",
  "max-message-bytes": "Publishers are blocked while the queues hold this much. Consumers go on.",
};
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

/** @type {import("../ui/table.js").Column<Limit>[]} */
const COLUMNS = [
  {
    title: "Applies to",
    sort: "name",
    cell: (limit) => [row(muted(limit.scope), name(limit.name)), h("div", { class: "instead-of-minor" }, limit.limit)],
  },
  { title: "Limit", sort: "limit", minor: true, cell: ({ limit }) => limit },
  { title: "Value", kind: "number", cell: ({ limit, value }) => (value < 0 ? "none" : amount(limit, value)) },
  { title: "State", sort: "state", cell: state },
  { title: "In use", cell: use },
  {
    title: "Actions",
    kind: "controls",
    cell: (limit) =>
      may("administrator") && [
        button("Edit", () => edit(limit.scope, limit), "quiet"),
        button("Clear", () => clear(limit), "quiet danger"),
      ],
  },
];

export function limitsPage() {
  const actions = may("administrator") && [
    button("Limit a user", () => edit("user")),
    button("Limit a vhost", () => edit("vhost"), "primary"),
  ];
  return [
    heading("Limits", { actions }),
    searchableList({
      source: () => "limits",
      columns: COLUMNS,
      key: ({ scope, name, limit }) => [scope, name, limit],
      none: "No limits are set.",
    }),
  ];
}

/** @param {string} limit */
function countsBytes(limit) {
  return limit.includes("bytes");
}

/**
 * @param {string} limit
 * @param {number} value
 */
function amount(limit, value) {
  return (countsBytes(limit) ? bytes(Number(value)) : count(Number(value))) + (RATES.includes(limit) ? "/s" : "");
}

/** @param {Limit} limit */
function use({ limit, value, used }) {
  if (used === null) return muted("not measured");
  const text = amount(limit, used);
  return value > 0 ? gauge(`Use of ${limit}`, used / Number(value), text) : text;
}

/** @param {Limit} limit */
function state({ state, waiting }) {
  if (state === "unlimited") return badge(state);
  return row(
    badge(state, state === "ok" ? "good" : "warning"),
    waiting > 0 && muted(`${plural(waiting, "publisher")} waiting`),
  );
}

/**
 * Returns the index of the largest unit that divides the size.
 * @param {number} size
 */
function unitOf(size) {
  return size > 0 ? UNITS.findLastIndex((_, power) => size % 1024 ** power === 0) : 0;
}

/**
 * @param {Limit["scope"]} scope
 * @param {Limit} [present] Left out to set any limit.
 */
function edit(scope, present) {
  const fixedHolder = present && input({ value: present.name, disabled: true });
  const holder = fixedHolder ?? (scope === "vhost" ? vhostSelect() : input({ required: true }));
  const limit = select(LIMITS[scope], present?.limit);
  limit.disabled = Boolean(present);
  const before = Number(present?.value ?? -1);
  const power = present && countsBytes(present.limit) ? unitOf(before) : 0;
  const value = input({ type: "number", required: true, min: 0, value: before < 0 ? "" : before / 1024 ** power });
  const unit = select(UNITS, present ? UNITS[power] : "MiB");
  const [unitField, effect] = [field("Unit", unit), h("p", { class: "muted" })];
  const valueRow = inline(field("Value", value));
  const followLimit = () => {
    effect.textContent = EFFECTS[limit.value] ?? "";
    value.step = countsBytes(limit.value) ? "any" : "1";
    if (countsBytes(limit.value)) valueRow.append(unitField);
    else unitField.remove();
  };
  limit.onchange = followLimit;
  followLimit();
  openDialog({
    title: present ? "Edit limit" : `Limit a ${scope}`,
    verb: "Save",
    content: [inline(field(scope === "vhost" ? "Vhost" : "User", holder), field("Limit", limit)), valueRow, effect],
    async submit() {
      const factor = countsBytes(limit.value) ? 1024 ** UNITS.indexOf(unit.value) : 1;
      const body = { value: Math.ceil(value.valueAsNumber * factor) };
      if (!Number.isSafeInteger(body.value)) throw new Error("That value is too large.");
      await send("PUT", path`${scope}-limits/${present?.name ?? holder.value}/${limit.value}`, { body });
      return "Limit saved.";
    },
  });
}

/** @param {Limit} limit */
function clear({ scope, name, limit }) {
  askFirst("Clear this limit?", [`The ${scope} `, subject(name), ` will have no ${limit}.`], "Clear", async () => {
    await send("DELETE", path`${scope}-limits/${name}/${limit}`);
    return "Limit cleared.";
  });
}
