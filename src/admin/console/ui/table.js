// A table, from rows and a description of its columns.
import { h } from "../core/dom.js";

/** @import { Content } from "../core/dom.js" */

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} title
 * @property {(row: Row) => Content} cell
 * @property {string} [sort] The API's field to sort by.
 * @property {"number" | "controls"} [kind]
 * @property {boolean} [minor] Left out on a narrow screen.
 */

/** @typedef {{field: string, descending: boolean, change: (field: string, descending: boolean) => void}} Order */

/**
 * @template Row
 * @param {Column<Row>[]} columns
 * @param {Row[]} rows
 * @param {(row: Row) => unknown} key What tells a row from the others.
 * @param {Order} [order]
 */
export function table(columns, rows, key, order) {
  const headers = columns.map((column) => header(column, order));
  const lines = rows.map((row) => {
    const cells = columns.map((column) => h("td", { class: classes(column) }, column.cell(row)));
    return h("tr", { "data-key": JSON.stringify(key(row)) }, cells);
  });
  return h("div", { class: "table" }, h("table", {}, h("thead", {}, h("tr", {}, headers)), h("tbody", {}, lines)));
}

/**
 * @template Row
 * @param {Column<Row>} column
 * @param {Order} [order]
 */
function header(column, order) {
  const attributes = { scope: "col", class: classes(column) };
  const { sort, title, kind } = column;
  if (!order || !sort) return h("th", attributes, h("span", { class: kind === "controls" && "unseen" }, title));

  const current = order.field === sort;
  // A numeric column sorts largest first by default.
  const onclick = () => order.change(sort, current ? !order.descending : kind === "number");
  return h(
    "th",
    { ...attributes, "aria-sort": current && (order.descending ? "descending" : "ascending") },
    h("button", { type: "button", onclick }, title),
  );
}

/** @param {{kind?: string, minor?: boolean}} column */
function classes({ kind = "", minor }) {
  return minor ? `${kind} minor` : kind;
}
