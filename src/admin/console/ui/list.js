// A live table that the broker pages, sorts and filters, so that its cost does not grow with the list.
import { get, hasStatus } from "../core/api.js";
import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { recall, remember } from "../core/route.js";
import { empty, muted } from "./elements.js";
import { live, refresh } from "./live.js";
import { table } from "./table.js";

/** @import { Content } from "../core/dom.js" */
/** @import { Paged } from "../core/types.js" */

const PAGE_SIZE = 50;
const TYPING_PAUSE_MS = 150;

/**
 * @template Row
 * @typedef {object} List
 * @property {() => string} source The API's path.
 * @property {import("./table.js").Column<Row>[]} columns
 * @property {(row: Row) => unknown} key
 * @property {string} none What to say when there is no row.
 * @property {string[]} [fields] The fields to fetch, if not all.
 * @property {string[]} [filters] The entries of the address that go to the API as they are.
 * @property {string} [hint] What the search box says, if it matches more than names.
 * @property {string} [id] Keeps its page and order apart from those of another list on the same page.
 */

/**
 * @template Row
 * @param {List<Row>} list
 */
export function pagedList({ source, columns, key, none, fields = [], filters = [], id = "" }) {
  const [pageKey, sortKey] = [`${id}page`, `${id}sort`];

  return live(async () => {
    const sort = recall(sortKey) || (columns[0]?.sort ?? "");
    const [field, descending] = [sort.replace(/^-/, ""), sort.startsWith("-")];
    const narrowed = Object.fromEntries(filters.map((name) => [name, recall(name)]));
    const query = { ...narrowed, sort: field, sort_reverse: descending, columns: fields.join() };
    /** @type {Paged<Row>} */
    const { items, page, page_count, filtered_count } = await load(source(), query, Number(recall(pageKey)) || 1);
    if (!items.length) return empty(Object.values(narrowed).some(Boolean) ? "Nothing matches." : none);

    /** @type {import("./table.js").Order["change"]} */
    const change = (by, reverse) => show({ [sortKey]: reverse ? `-${by}` : by, [pageKey]: "" });
    const turn = (/** @type {number} */ to) => show({ [pageKey]: String(to) });
    return [
      table(columns, items, key, { field, descending, change }),
      page_count > 1 && pager({ page, size: PAGE_SIZE, total: filtered_count, turn }),
    ];
  });
}

/**
 * Returns that page, or the first if the list has become too short to have it.
 * @param {string} source
 * @param {Record<string, string | boolean>} query
 * @param {number} page
 */
async function load(source, query, page) {
  const fetchPage = (/** @type {number} */ page) => get(source, { ...query, page, page_size: PAGE_SIZE });
  try {
    return await fetchPage(page);
  } catch (error) {
    if (page !== 1 && hasStatus(error, 400)) return fetchPage(1);
    throw error;
  }
}

/** @param {Record<string, string>} changes */
function show(changes) {
  remember(changes);
  refresh();
}

/** @param {{page: number, size: number, total: number, turn: (page: number) => void}} position */
export function pager({ page, size, total, turn }) {
  const last = Math.ceil(total / size);
  /** @type {(label: string, to: number) => Content} */
  const step = (label, to) => {
    const possible = to !== page && to >= 1 && to <= last;
    // The button is not `disabled`, because that would drop the focus on reaching the last page.
    return h(
      "button",
      { type: "button", "aria-disabled": String(!possible), onclick: () => possible && turn(to) },
      label,
    );
  };
  return h(
    "div",
    { class: "pager" },
    muted(`${count((page - 1) * size + 1)}–${count(Math.min(page * size, total))} of ${count(total)}`),
    h(
      "div",
      { class: "actions" },
      step("First", 1),
      step("Previous", page - 1),
      step("Next", page + 1),
      step("Last", last),
    ),
  );
}

/**
 * A page's main list, under a box that filters it by name.
 * @template Row
 * @param {List<Row>} list
 * @param {Content[]} controls More filters.
 */
export function searchableList(list, ...controls) {
  const { hint = "Filter by name" } = list;
  let pause = 0;
  const search = h("input", {
    type: "search",
    value: recall("name"),
    placeholder: hint,
    "aria-label": hint,
    spellcheck: "false",
    oninput() {
      clearTimeout(pause);
      pause = setTimeout(() => search.isConnected && narrow("name", search.value), TYPING_PAUSE_MS);
    },
  });
  return h(
    "section",
    { class: "card" },
    h("search", {}, search, ...controls),
    pagedList({ ...list, filters: ["name", ...(list.filters ?? [])] }),
  );
}

/**
 * @param {string} filter
 * @param {string} value
 */
export function narrow(filter, value) {
  show({ [filter]: value, page: "" });
}
