// Charts of the history that the broker keeps. All of them show the same range, which the tab remembers.
import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { chart } from "../ui/chart.js";
import { card } from "../ui/elements.js";
import { refresh } from "../ui/live.js";

/** @import { Line, Scale, Timeline } from "../ui/chart.js" */

const RANGE_KEY = "shardmq.range";
/** Each range's length in seconds, by its label. */
const RANGES = { "10 min": 600, Hour: 3600, Day: 86_400 };

/**
 * Until a range is chosen, it is an hour, or ten minutes for a history that would be a sliver of that.
 * @param {string} source The API's path.
 */
export async function loadHistory(source) {
  const chosen = Number(sessionStorage.getItem(RANGE_KEY));
  const history = await get(source, { age: chosen || RANGES.Hour });
  const isShort = history.now - (history.timestamps[0] ?? history.now) <= 1000 * RANGES["10 min"];
  return { ...history, spanMs: 1000 * (chosen || (isShort ? RANGES["10 min"] : RANGES.Hour)) };
}

/**
 * @param {string} title
 * @param {Timeline} timeline
 * @param {Line[]} lines
 * @param {Scale} [scale]
 */
export function chartCard(title, timeline, lines, scale) {
  const buttons = Object.entries(RANGES).map(([label, seconds]) => {
    const onclick = () => {
      sessionStorage.setItem(RANGE_KEY, String(seconds));
      refresh();
    };
    const isShown = 1000 * seconds === timeline.spanMs;
    return h("button", { type: "button", class: "quiet", "aria-pressed": String(isShown), onclick }, label);
  });
  const ranges = h("div", { class: "ranges", role: "group", "aria-label": "Time range" }, buttons);
  return card(title, chart(timeline, lines, scale), ranges);
}
