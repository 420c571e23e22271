import { ApiError, path, request, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, plural } from "../core/format.js";
import { countColumn } from "../parts/traffic.js";
import { vhostSelect } from "../parts/vhosts.js";
import { openDialog, subject } from "../ui/dialog.js";
import { card, heading, notice, sideBySide } from "../ui/elements.js";
import { field, form, input, submitButton } from "../ui/form.js";
import { table } from "../ui/table.js";

/** @import { Column } from "../ui/table.js" */
/** @typedef {Record<"new" | "changed" | "same" | "ignored" | "conflicting" | "invalid", number>} Counts */
/**
 * @typedef {object} Preview
 * @property {Record<string, Counts>} counts
 * @property {string[]} vhosts
 * @property {string[]} changed
 * @property {string[]} not_honoured
 * @property {string[]} [problems]
 */

const LISTS = {
  vhosts: "Vhosts",
  vhost_settings: "Vhost limits and protection",
  users: "Users",
  permissions: "Permissions",
  topic_permissions: "Topic permissions",
  global_parameters: "Global parameters",
  parameters: "Parameters",
  policies: "Policies",
  exchanges: "Exchanges",
  queues: "Queues",
  bindings: "Bindings",
};
const VHOSTS_SHOWN = 20;

/** This is long enough for the browser to start saving the file. */
const DOWNLOAD_GRACE_MS = 60_000;

export function definitionsPage() {
  return [heading("Definitions"), sideBySide(card("Export", exportForm()), card("Import", importForm()))];
}

/** @param {string} vhost Empty for the whole broker. */
function target(vhost) {
  return vhost ? path`definitions/${vhost}` : "definitions";
}

function exportForm() {
  const vhost = vhostSelect("The whole broker");
  const about = "Vhosts, users, permissions, policies, exchanges, queues and bindings, in RabbitMQ's format.";
  const inputs = [h("p", {}, about), field("From", vhost, "The file holds password hashes, and no messages.")];
  return form(inputs, submitButton("Download"), async () => {
    const href = URL.createObjectURL(await (await request("GET", target(vhost.value))).blob());
    h("a", { href, download: "shardmq-definitions.json" }).click();
    setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_GRACE_MS);
    return null;
  });
}

function importForm() {
  const chooser = input({ type: "file", accept: ".json,application/json", required: true });
  const vhost = vhostSelect("The whole broker");
  const about = "A file from shardmq or RabbitMQ. It is checked whole, and you are asked before anything changes.";
  const inputs = [h("p", {}, about), field("File", chooser), field("Into", vhost)];
  return form(inputs, submitButton("Check and import"), async () => {
    const [file] = chooser.files ?? [];
    if (!file) return null;
    const into = target(vhost.value);
    const preview = await previewOf(file, into);
    if (preview.problems) return [notice("error", "Nothing was changed:", preview.problems), ...summary(preview)];
    if (!Object.keys(preview.counts).length) throw new Error("The file has no definitions: its lists are empty.");
    const { changed, not_honoured } = preview;
    openDialog({
      title: "Import these definitions?",
      verb: "Import",
      destructive: true,
      content: [
        h(
          "p",
          {},
          subject(file.name),
          vhost.value ? [" goes into the vhost ", subject(vhost.value)] : " goes into the whole broker",
          ". An import removes nothing.",
        ),
        summary(preview),
        changed.length > 0 && notice("warning", "These exist, and get the file's settings:", changed),
        Boolean(preview.counts.users?.changed) &&
          h("p", {}, "A user whose password changes keeps the connections that are open."),
        not_honoured.length > 0 && notice("warning", "These will be left out, or have no effect:", not_honoured),
      ],
      async submit() {
        await send("POST", into, { body: file });
        return "Definitions imported.";
      },
    });
    return null;
  });
}

/**
 * A refusal has a preview too, unless the file could not be read as definitions.
 * @param {File} file
 * @param {string} into
 * @returns {Promise<Preview>}
 */
function previewOf(file, into) {
  // An older node behind the same address knows only `dry_run`.
  return send("POST", `${into}?dry_run=true&preview=true`, { body: file }).catch((error) => {
    if (error instanceof ApiError && "counts" in error.answer) return error.answer;
    throw error;
  });
}

/** @param {Preview} preview */
function summary({ counts, vhosts }) {
  const rows = Object.entries(LISTS).flatMap(([list, title]) => (counts[list] ? [{ ...counts[list], title }] : []));
  /** @type {Column<Counts & {title: string}>[]} */
  const columns = [
    { title: "Kind", cell: (row) => row.title },
    countColumn("New", "new"),
    countColumn("Changed", "changed"),
    countColumn("Same", "same"),
    countColumn("Ignored", "ignored"),
  ];
  if (rows.some((row) => row.conflicting)) columns.push(countColumn("In conflict", "conflicting"));
  if (rows.some((row) => row.invalid)) columns.push(countColumn("Invalid", "invalid"));
  const named = vhosts.slice(0, VHOSTS_SHOWN).flatMap((vhost, index) => [index > 0 && ", ", subject(vhost)]);
  const unnamed = vhosts.length - VHOSTS_SHOWN;
  return [
    vhosts.length > 0 &&
      h(
        "p",
        {},
        `The file has ${plural(vhosts.length, "vhost")}: `,
        named,
        unnamed > 0 && ` and ${count(unnamed)} more`,
        ".",
      ),
    h(
      "div",
      { class: "counts" },
      table(columns, rows, (row) => row.title),
    ),
  ];
}
