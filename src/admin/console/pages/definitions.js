import { path, request, send } from "../core/api.js";
import { h } from "../core/dom.js";
import { vhostSelect } from "../parts/vhosts.js";
import { openDialog, subject } from "../ui/dialog.js";
import { card, heading, notice, sideBySide } from "../ui/elements.js";
import { field, form, input, submitButton } from "../ui/form.js";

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
    /** @type {{not_honoured: string[]} | undefined} */
    const check = await send("POST", `${into}?dry_run=true`, { body: file });
    openDialog({
      title: "Import these definitions?",
      verb: "Import",
      destructive: true,
      content: [
        h(
          "p",
          {},
          subject(file.name),
          " replaces the users, permissions and policies that it names. It removes nothing.",
        ),
        check && notice("warning", "These will be left out, or have no effect:", check.not_honoured),
      ],
      async submit() {
        await send("POST", into, { body: file });
        return "Definitions imported.";
      },
    });
    return null;
  });
}
