import { create, get, path, send } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { may } from "../core/session.js";
import { POLICY_KEYS } from "../parts/arguments.js";
import { byName } from "../parts/links.js";
import { mayLoseMessages, policyEffects, policyRemovalEffects } from "../parts/previews.js";
import { VHOST_COLUMN, vhostSelect } from "../parts/vhosts.js";
import { askWithPreview, openDialog, subject } from "../ui/dialog.js";
import { badge, button, card, fields, heading, muted, name, notice, row } from "../ui/elements.js";
import { field, inline, input, select } from "../ui/form.js";
import { pagedList } from "../ui/list.js";
import { pairs } from "../ui/pairs.js";

/** @import { Content } from "../core/dom.js" */
/** @import { Policy } from "../core/types.js" */
/** @import { PolicyEffects } from "../parts/previews.js" */
/** @typedef {{title: string, noun: string, collection: string, targets: string[]}} Kind */

const TYPING_PAUSE_MS = 300;
const QUEUE_TARGETS = ["queues", "classic_queues", "quorum_queues"];
/** @type {Kind} */
const POLICY = {
  title: "Policies",
  noun: "policy",
  collection: "policies",
  targets: [...QUEUE_TARGETS, "exchanges", "all"],
};
/** @type {Kind} */
const OPERATOR_POLICY = {
  title: "Operator policies",
  noun: "operator policy",
  collection: "operator-policies",
  targets: QUEUE_TARGETS,
};

export function policiesPage() {
  return [heading("Policies"), policyCard(POLICY, true), policyCard(OPERATOR_POLICY, may("administrator"))];
}

/**
 * @param {Kind} kind
 * @param {boolean} editable
 */
function policyCard(kind, editable) {
  /** @param {Policy} policy */
  const controls = (policy) => [
    button("Edit", () => edit(kind, policy), "quiet"),
    button("Delete", () => remove(kind, policy), "quiet danger"),
  ];
  /** @type {import("../ui/table.js").Column<Policy>[]} */
  const columns = [
    { title: "Name", sort: "name", cell: (policy) => row(name(policy.name), warningBadge(policy)) },
    VHOST_COLUMN,
    { title: "Pattern", minor: true, cell: (policy) => h("code", {}, name(policy.pattern)) },
    { title: "Applies to", minor: true, cell: (policy) => policy["apply-to"] },
    { title: "Priority", sort: "priority", kind: "number", minor: true, cell: (policy) => policy.priority },
    { title: "Definition", minor: true, cell: (policy) => fields(policy.definition) },
    { title: "Actions", kind: "controls", cell: (policy) => editable && controls(policy) },
  ];
  const list = pagedList({
    id: kind.collection,
    source: () => kind.collection,
    columns,
    key: byName,
    none: "None yet.",
  });
  return card(kind.title, list, editable && button(`Add ${kind.noun}`, () => edit(kind)));
}

/** @param {Policy} policy */
function warningBadge({ warnings, legacy_reach }) {
  const text = legacy_reach ? "legacy reach" : "warning";
  return warnings && h("span", { title: warnings.join("\n") }, badge(text, "warning"));
}

/**
 * @param {Kind} kind
 * @param {Policy} [policy] Left out to add one.
 */
function edit({ noun, collection, targets }, policy) {
  const name = input({ required: true, value: policy?.name, disabled: Boolean(policy) });
  const vhost = policy ? input({ value: policy.vhost, disabled: true }) : vhostSelect();
  const pattern = input({ required: policy?.pattern !== "", value: policy?.pattern, placeholder: "^orders\\." });
  const appliesTo = select([...new Set([...targets, policy?.["apply-to"] ?? "queues"])], policy?.["apply-to"]);
  const priority = input({ type: "number", required: true, value: policy?.priority ?? 0 });
  const definition = pairs("Definition", "setting", POLICY_KEYS, policy?.definition ?? { "": "" });
  const inputs = h(
    "div",
    { class: "inputs" },
    inline(field("Name", name), field("Vhost", vhost)),
    field("Pattern", pattern, "A regular expression. Limits take effect at once, and may drop messages."),
    inline(field("Applies to", appliesTo), field("Priority", priority)),
    definition.element,
  );
  const target = () => collection + path`/${policy?.vhost ?? vhost.value}/${policy?.name ?? name.value}`;
  const body = () => ({
    pattern: pattern.value,
    "apply-to": appliesTo.value,
    priority: priority.valueAsNumber,
    definition: definition.read(),
  });
  const preview = previewOf(inputs, async () => send("POST", `${target()}/preview`, { body: body() }));

  let warnedOf = "";
  openDialog({
    title: `${policy ? "Edit" : "Add"} ${noun}`,
    verb: "Save",
    content: [
      policy?.legacy_reach && notice("warning", "As it is stored now:", policy.warnings),
      inputs,
      preview.element,
    ],
    async submit() {
      const request = { target: target(), body: body() };
      if (mayLoseMessages(await preview.update()) && warnedOf !== JSON.stringify(request)) {
        warnedOf = JSON.stringify(request);
        return notice("warning", "Nothing is saved yet, because messages may be lost. Press Save again to go ahead.");
      }
      await (policy ? send("PUT", request.target, { body: request.body }) : create(request.target, request.body));
      return "Policy saved.";
    },
  });
}

/**
 * Shows what the policy in these inputs would do, whenever the typing pauses.
 * @param {HTMLElement} inputs
 * @param {() => Promise<PolicyEffects>} ask
 */
function previewOf(inputs, ask) {
  const element = h("section", { class: "preview", "aria-label": "Preview" });
  let pause = 0;
  let latest = 0;

  /** @param {Content[]} content */
  function show(...content) {
    element.classList.remove("stale");
    patch(element, ...content);
  }

  async function update() {
    clearTimeout(pause);
    const turn = ++latest;
    const effects = await ask().catch((error) => {
      if (turn === latest) show();
      throw error;
    });
    if (turn === latest) show(...policyEffects(effects));
    return effects;
  }

  function updateSoon() {
    element.classList.add("stale");
    clearTimeout(pause);
    pause = setTimeout(() => {
      if (!inputs.isConnected) return;
      if (inputs.querySelector("input:invalid")) show(muted("Fill in the form to see what it applies to."));
      // Half-typed input is often refused. Save reports any fault that remains.
      else update().catch(() => {});
    }, TYPING_PAUSE_MS);
  }

  inputs.oninput = updateSoon;
  updateSoon();
  return { element, update };
}

/**
 * @param {Kind} kind
 * @param {Policy} policy
 */
function remove({ noun, collection }, { vhost, name }) {
  const effects = async () => [
    h("p", {}, subject(name), " will be deleted."),
    policyRemovalEffects(await get(collection + path`/${vhost}/${name}/removal`)),
  ];
  askWithPreview(`Delete this ${noun}?`, effects, "Delete", async () => {
    await send("DELETE", collection + path`/${vhost}/${name}`);
    return "Policy deleted.";
  });
}
