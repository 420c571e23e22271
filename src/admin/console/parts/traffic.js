// Message counts and rates, as columns and as charts.
import { count, plural, rate } from "../core/format.js";
import { muted, sideBySide } from "../ui/elements.js";
import { chartCard, loadHistory } from "./history.js";

/** @import { Depth, MessageStats } from "../core/types.js" */
/** @import { Line, Timeline, Values } from "../ui/chart.js" */
/** @import { Column } from "../ui/table.js" */
/** @typedef {"publish" | "deliver_get" | "ack" | "redeliver"} Event */
/** @typedef {`${Event}_rate` | "messages_ready" | "messages_unacknowledged"} HistoryColumn */

/** @type {Column<Depth>[]} */
export const DEPTH_COLUMNS = [
  countColumn("Ready", "messages_ready"),
  countColumn("Unacked", "messages_unacknowledged"),
  { ...countColumn("Delayed", "messages_delayed"), minor: true },
  countColumn("Total", "messages"),
];

export const DEPTH_FIELDS = ["messages_ready", "messages_unacknowledged", "messages_delayed", "messages"];

/**
 * @template {string} Field
 * @param {string} title
 * @param {Field} field
 * @returns {Column<Partial<Record<Field, number>>>}
 */
export function countColumn(title, field) {
  return { title, sort: field, kind: "number", cell: (row) => faintIfZero(row[field], count) };
}

/**
 * @param {string} title
 * @param {string} event Such as `publish`.
 * @returns {Column<{message_stats?: MessageStats}>}
 */
export function rateColumn(title, event) {
  const cell = (/** @type {{message_stats?: MessageStats}} */ row) =>
    faintIfZero(rateOf(row.message_stats, event), rate);
  return { title, sort: rateField(event), kind: "number", minor: true, cell };
}

/** @param {string} event */
export function rateField(event) {
  return `message_stats.${event}_details.rate`;
}

/**
 * @param {MessageStats | undefined} stats
 * @param {string} event
 */
export function rateOf(stats, event) {
  return stats?.[`${event}_details`]?.rate ?? 0;
}

/** @param {Depth} depth */
export function depthFigures(depth) {
  return {
    Ready: count(depth.messages_ready),
    Unacked: count(depth.messages_unacknowledged),
    ...(Boolean(depth.messages_delayed) && { Delayed: count(depth.messages_delayed) }),
    Total: count(depth.messages),
  };
}

/**
 * Draws a chart of rates and one of depth. Their legends give the present figures.
 * @param {string} source The API's path for the history.
 * @param {Depth} depth
 * @param {MessageStats} [stats] A queue that is out of reach has none.
 */
export async function trafficCharts(source, depth, stats) {
  /** @type {Timeline & Record<HistoryColumn, Values>} */
  const history = await loadHistory(source);
  /** @type {(label: string, event: Event) => Line} */
  const flow = (label, event) => ({
    label,
    now: stats ? rate(rateOf(stats, event)) : count(undefined),
    values: history[`${event}_rate`],
  });
  const flows = [
    flow("Published", "publish"),
    flow("Delivered", "deliver_get"),
    flow("Acked", "ack"),
    flow("Redelivered", "redeliver"),
  ];
  const held = [
    { label: "Ready", now: count(depth.messages_ready), values: history.messages_ready },
    { label: "Unacked", now: count(depth.messages_unacknowledged), values: history.messages_unacknowledged },
  ];
  return sideBySide(chartCard("Messages per second", history, flows), chartCard("Queued messages", history, held));
}

/**
 * @param {number | undefined} value
 * @param {(value?: number) => string} format
 */
function faintIfZero(value, format) {
  return value ? format(value) : muted(format(value));
}

/**
 * Returns a sentence for a deletion prompt, because delayed and parked messages are easy to overlook.
 * @param {Depth} depth
 */
export function withheldNote({ messages_delayed: delayed, messages_parked: parked }) {
  const kinds = [delayed && plural(delayed, "delayed message"), parked && plural(parked, "parked message")];
  return kinds.some(Boolean) && ` That includes ${kinds.filter(Boolean).join(" and ")}.`;
}
