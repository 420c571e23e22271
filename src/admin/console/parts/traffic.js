// Message counts and rates, as columns and as charts.
import { count, plural, rate } from "../core/format.js";
import { Chart } from "../ui/chart.js";
import { card, muted, sideBySide } from "../ui/elements.js";

/** @import { Depth, MessageStats } from "../core/types.js" */
/** @import { Column } from "../ui/table.js" */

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

/** Returns a function that adds a sample to a chart of rates and one of depth, and draws both. */
export function trafficCharts() {
  const [rates, depths] = [new Chart(rate), new Chart(count)];
  return (/** @type {Depth} */ depth, /** @type {MessageStats | undefined} */ stats) => {
    const flow = {
      Published: rateOf(stats, "publish"),
      Delivered: rateOf(stats, "deliver_get"),
      Acked: rateOf(stats, "ack"),
      Redelivered: rateOf(stats, "redeliver"),
    };
    const held = { Ready: depth.messages_ready ?? 0, Unacked: depth.messages_unacknowledged ?? 0 };
    return sideBySide(card("Messages per second", rates.plot(flow)), card("Queued messages", depths.plot(held)));
  };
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
