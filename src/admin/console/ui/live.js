// Regions of a page that keep themselves current while the tab is visible.
import { hasStatus } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { failure, notice } from "./elements.js";

/** @import { Content } from "../core/dom.js" */

const POLL_MS = 2000;

/** @type {Set<Region>} */
const regions = new Set();

class Region {
  #problem = h("div", { class: "problem" });
  #content = h("div", { class: "stack" });
  #latest = 0;
  #draw;
  element = h("div", { class: "live" }, this.#problem, this.#content);
  loading = false;

  /** @param {() => Promise<Content>} draw */
  constructor(draw) {
    this.#draw = draw;
  }

  async update() {
    const turn = ++this.#latest;
    this.loading = true;
    const [outcome] = await Promise.allSettled([this.#draw()]);
    // A slow response must not replace the response to a later request.
    if (turn !== this.#latest) return;
    this.loading = false;

    const error = outcome.status === "rejected" ? outcome.reason : undefined;
    const gone = hasStatus(error, 404);
    patch(this.#problem, error && explain(error));
    this.#content.classList.toggle("stale", Boolean(error));
    if (outcome.status === "fulfilled") patch(this.#content, outcome.value);
    else if (gone) patch(this.#content);
  }
}

/** @param {unknown} error */
function explain(error) {
  if (hasStatus(error, 404)) return notice("warning", "This does not exist, or no longer does.");
  if (hasStatus(error, 0)) return notice("warning", "This part of the page got no answer, and is stale.");
  return failure(error);
}

/**
 * Returns an element that shows the result of `draw`, now and at every poll, until it leaves the page.
 * Inputs and other live regions belong beside it, not in it.
 * @param {() => Promise<Content>} draw
 */
export function live(draw) {
  const region = new Region(draw);
  regions.add(region);
  region.update();
  return region.element;
}

/** Updates every region at once, after something has changed. */
export function refresh() {
  for (const region of shown()) region.update();
}

/** @param {() => void} task It runs at every poll while the tab is visible, and when the tab becomes visible. */
export function onPoll(task) {
  const poll = () => document.hidden || task();
  setInterval(poll, POLL_MS);
  document.addEventListener("visibilitychange", poll);
}

function shown() {
  for (const region of regions) if (!region.element.isConnected) regions.delete(region);
  return regions;
}

onPoll(() => {
  for (const region of shown()) if (!region.loading) region.update();
});
