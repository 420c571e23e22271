// Numbers and values as people read them. A figure that the broker did not give is a dash, not a zero.

const MISSING = "–";
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const fine = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

/** @param {number} [value] */
export function count(value) {
  return Number.isFinite(value) ? whole.format(Number(value)) : MISSING;
}

/** @param {number} [value] */
export function decimal(value) {
  return Number(value) < 100 ? fine.format(Number(value)) : count(value);
}

/** @param {number} value */
export function compact(value) {
  return short.format(value);
}

/** @param {number} [perSecond] */
export function rate(perSecond = 0) {
  return `${decimal(perSecond)}/s`;
}

/** @param {number} fraction */
export function percent(fraction) {
  return `${count(fraction * 100)}%`;
}

/** @param {number} [size] */
export function bytes(size) {
  if (typeof size !== "number") return MISSING;
  const power = Math.min(4, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  return `${decimal(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} milliseconds */
export function duration(milliseconds) {
  const minutes = Math.floor(milliseconds / 60_000);
  const hours = Math.floor(minutes / 60);
  if (hours >= 24) return `${Math.floor(hours / 24)} d ${hours % 24} h`;
  if (hours > 0) return `${hours} h ${minutes % 60} min`;
  return minutes > 0 ? `${minutes} min` : `${Math.floor(milliseconds / 1000)} s`;
}

/** @param {number} milliseconds Since the Unix epoch. */
export function dateAndTime(milliseconds) {
  return new Date(milliseconds).toLocaleString();
}

/**
 * @param {number} amount
 * @param {string} noun
 */
export function plural(amount, noun) {
  return `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;
}

/** @param {unknown} value An argument, header or property. */
export function fieldValue(value) {
  return typeof value === "string" && value !== "" ? value : JSON.stringify(value, null, 2);
}
