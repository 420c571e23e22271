// Choosing a vhost, for a list or in a form.
import { get, path } from "../core/api.js";
import { h } from "../core/dom.js";
import { recall } from "../core/route.js";
import { muted, name } from "../ui/elements.js";
import { select } from "../ui/form.js";
import { narrow } from "../ui/list.js";

/** @type {import("../ui/table.js").Column<{vhost: string}>} */
export const VHOST_COLUMN = { title: "Vhost", sort: "vhost", cell: (row) => name(row.vhost) };

/**
 * Shows the vhost under a name when the screen has no room for the vhost column. It omits the default vhost.
 * @param {{vhost: string}} row
 */
export function vhostLine({ vhost }) {
  return vhost !== "/" && h("div", { class: "instead-of-minor" }, muted(name(vhost)));
}

/**
 * The vhosts that the user can see. They arrive a moment after the element.
 * @param {string} [blank] The label of a first choice that stands for all of them.
 */
export function vhostSelect(blank) {
  const chosen = recall("vhost");
  const element = select([...new Set([...(blank ? [""] : []), ...(chosen ? [chosen] : [])])], chosen, blank);
  element.required = !blank;
  get("vhosts", { columns: "name", sort: "name" }).then(
    (/** @type {{name: string}[]} */ vhosts) => {
      const others = vhosts.filter(({ name }) => name !== chosen);
      element.append(...others.map(({ name }) => h("option", { value: name }, name)));
    },
    (error) => element.append(h("option", { value: "", disabled: true }, error.message)),
  );
  return element;
}

export function vhostFilter() {
  const element = vhostSelect("All vhosts");
  element.ariaLabel = "Filter by vhost";
  element.onchange = () => narrow("vhost", element.value);
  return element;
}

/**
 * The API's path for a list, within the vhost that the filter names.
 * @param {string} collection
 */
export function inChosenVhost(collection) {
  return () => (recall("vhost") ? collection + path`/${recall("vhost")}` : collection);
}
