// Regions of a page that keep themselves current while the tab is visible.
import { hasStatus } from "../core/api.js";
import { byId, h, patch } from "../core/dom.js";
import { failure, notice } from "./elements.js";

/** @import { Content } from "../core/dom.js" */

export const POLL_MS = 2000;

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
    const offline = hasStatus(error, 0);
    patch(byId("offline"), offline && "The broker does not answer. Trying again…");
    const gone = hasStatus(error, 404);
    patch(
      this.#problem,
      gone ? notice("warning", "This does not exist, or no longer does.") : error && !offline && failure(error),
    );
    this.#content.classList.toggle("stale", Boolean(error));
    if (outcome.status === "fulfilled") patch(this.#content, outcome.value);
    else if (gone) patch(this.#content);
  }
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

function poll() {
  if (document.hidden) return;
  if (!shown().size) patch(byId("offline"));
  for (const region of shown()) if (!region.loading) region.update();
}

function shown() {
  for (const region of regions) if (!region.element.isConnected) regions.delete(region);
  return regions;
}

setInterval(poll, POLL_MS);
document.addEventListener("visibilitychange", poll);
