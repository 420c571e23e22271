// A line chart of the last minutes. The broker keeps no history, so the samples are the page's own polls.
import { h, svg } from "../core/dom.js";
import { compact } from "../core/format.js";
import { POLL_MS } from "./live.js";

const MINUTE_MS = 60_000;
const SPAN_MAX_MS = 5 * MINUTE_MS;
/** A longer pause, as when the tab was hidden, breaks the line: nothing was measured then. */
const GAP_MS = 3 * POLL_MS;
/** The plot's own units. CSS stretches it to fit. */
const SIZE = 1000;

/** @typedef {{time: number, values: Record<string, number>}} Sample */

export class Chart {
  /** @type {Sample[]} */
  #samples = [];
  #format;
  #formatTick;

  /**
   * @param {(value: number) => string} format For the legend.
   * @param {(value: number) => string} formatTick For the axis.
   */
  constructor(format, formatTick = compact) {
    this.#format = format;
    this.#formatTick = formatTick;
  }

  /**
   * Adds a sample and draws the chart.
   * @param {Record<string, number>} values Each line's value now, by its label.
   * @param {number} [top] The end of the scale, if it is fixed.
   */
  plot(values, top) {
    const now = Date.now();
    this.#samples = [...this.#samples.filter(({ time }) => now - time <= SPAN_MAX_MS), { time: now, values }];
    const minutes = Math.max(1, Math.ceil((now - (this.#samples[0]?.time ?? now)) / MINUTE_MS));
    const end = top ?? roundUp(Math.max(...this.#samples.flatMap((sample) => Object.values(sample.values))));

    const series = Object.entries(values).map(([label, value], index) => {
      const colour = `series-${index % 8}`;
      return {
        line: svg("path", { class: colour, d: this.#trace(label, now, minutes * MINUTE_MS, end) }),
        key: h("li", { class: colour }, `${label} `, h("b", {}, this.#format(value))),
      };
    });
    const ticks = [end, end / 2, 0].map((value) => h("span", {}, this.#formatTick(value)));
    const grid = svg("path", { class: "grid", d: [0, SIZE / 2, SIZE].map((y) => `M0 ${y}H${SIZE}`).join("") });
    const lines = series.map(({ line }) => line).reverse();
    return h(
      "figure",
      { class: "chart" },
      h("div", { class: "y-axis", "aria-hidden": "true" }, ticks),
      svg("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", "aria-hidden": "true" }, grid, lines),
      h("div", { class: "x-axis", "aria-hidden": "true" }, h("span", {}, `${minutes} min ago`), h("span", {}, "now")),
      h(
        "figcaption",
        {},
        h(
          "ul",
          {},
          series.map(({ key }) => key),
        ),
      ),
    );
  }

  /**
   * @param {string} label
   * @param {number} now
   * @param {number} spanMs
   * @param {number} top
   */
  #trace(label, now, spanMs, top) {
    const steps = this.#samples.map(({ time, values }, index) => {
      const x = SIZE * (1 - (now - time) / spanMs);
      const y = SIZE * (1 - (values[label] ?? 0) / top);
      const point = `${x.toFixed(1)} ${y.toFixed(1)}`;
      const joined = time - (this.#samples[index - 1]?.time ?? 0) <= GAP_MS;
      // With round caps, a line of no length shows a lone sample as a dot.
      return joined ? `L${point}` : `M${point}h0`;
    });
    return steps.join("");
  }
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
