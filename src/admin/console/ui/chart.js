// A line chart over time. A value that was not measured breaks its line.
import { h, svg } from "../core/dom.js";
import { compact, decimal } from "../core/format.js";

/** The plot's own units. CSS stretches it to fit. */
const SIZE = 1000;
const clockTime = new Intl.DateTimeFormat(undefined, { timeStyle: "short" });
const dayAndTime = new Intl.DateTimeFormat(undefined, { weekday: "short", hour: "numeric", minute: "2-digit" });
const sampleTime = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
const HALF_DAY_MS = 12 * 3_600_000;

/** @typedef {(number | null)[]} Values One for each timestamp. */
/** @typedef {{label: string, now: string, values: Values}} Line */
/** @typedef {{now: number, timestamps: number[], spanMs: number}} Timeline The times are by the broker's clock. */
/** @typedef {{top?: number, format?: (value: number) => string}} Scale Without a `top`, the scale fits the values. */

/**
 * @param {Timeline} timeline
 * @param {Line[]} lines
 * @param {Scale} scale
 */
export function chart(timeline, lines, { top, format } = {}) {
  const measured = lines.flatMap((line) => line.values).filter((value) => value !== null);
  const end = top ?? roundUp(measured.reduce((largest, value) => Math.max(largest, value), 0));
  const colour = (/** @type {number} */ index) => `series-${index % 8}`;
  const paths = lines.map(({ values }, index) =>
    svg("path", { class: colour(index), d: trace(timeline, values, end) }),
  );
  const keys = lines.map(({ label, now }, index) => h("li", { class: colour(index) }, `${label} `, h("b", {}, now)));
  const ticks = [end, end / 2, 0].map((value) => h("span", {}, (format ?? compact)(value)));
  const grid = svg("path", { class: "grid", d: [0, SIZE / 2, SIZE].map((y) => `M0 ${y}H${SIZE}`).join("") });
  const plot = { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", "aria-hidden": "true" };
  return h(
    "figure",
    { class: "chart" },
    h("div", { class: "y-axis", "aria-hidden": "true" }, ticks),
    svg("svg", plot, grid, paths.reverse(), svg("g", {}, readouts(timeline, lines, format ?? decimal))),
    h("div", { class: "x-axis", "aria-hidden": "true" }, timeLabels(timeline.spanMs)),
    h("figcaption", {}, h("ul", {}, keys)),
    measured.length === 0 && h("p", { class: "no-samples" }, "No samples in this time"),
  );
}

/**
 * Covers the step that leads up to each sample with a strip, whose tooltip gives the time and the values.
 * @param {Timeline} timeline
 * @param {Line[]} lines
 * @param {(value: number) => string} format
 */
function readouts(timeline, lines, format) {
  const { now, timestamps, spanMs } = timeline;
  const timeFormat = spanMs > HALF_DAY_MS ? dayAndTime : sampleTime;
  const browserNow = Date.now();
  return timestamps.slice(1).map((time, before) => {
    const figures = lines.map(({ label, values }) => {
      const value = values[before + 1];
      return `${label}: ${typeof value === "number" ? format(value) : "not measured"}`;
    });
    const x = across(timeline, timestamps[before] ?? time);
    const text = [timeFormat.format(browserNow - (now - time)), ...figures].join("\n");
    return svg("rect", { x, width: across(timeline, time) - x, height: SIZE }, svg("title", {}, text));
  });
}

/**
 * Returns a time's distance from the plot's left edge.
 * @param {Timeline} timeline
 * @param {number} time
 */
function across({ now, spanMs }, time) {
  return SIZE * (1 - (now - time) / spanMs);
}

/**
 * The labels use the browser's clock, so they are right even if the broker's is not.
 * @param {number} spanMs
 */
function timeLabels(spanMs) {
  const format = spanMs > HALF_DAY_MS ? dayAndTime : clockTime;
  const earlier = [1, 0.5].map((share) => format.format(Date.now() - share * spanMs));
  return [...earlier, "now"].map((label) => h("span", {}, label));
}

/**
 * @param {Timeline} timeline
 * @param {Values} values
 * @param {number} top
 */
function trace(timeline, values, top) {
  const steps = timeline.timestamps.map((time, index) => {
    const value = values[index];
    if (typeof value !== "number") return "";
    const point = `${across(timeline, time).toFixed(1)} ${(SIZE * (1 - value / top)).toFixed(1)}`;
    // With round caps, a line of no length shows a lone sample as a dot.
    return typeof values[index - 1] === "number" ? `L${point}` : `M${point}h0`;
  });
  return steps.join("");
}

/**
 * Rounds up to a number whose half is also round and whole, because the axis labels both.
 * @param {number} value
 */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  const steps = unit === 1 ? [2, 4, 6, 8] : [1, 1.2, 1.6, 2, 3, 4, 6, 8];
  return unit * (steps.find((step) => step * unit >= value) ?? 10);
}
