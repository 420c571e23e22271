// Says what a change to a policy, or deleting an exchange, would affect. The broker works that out.
import { h } from "../core/dom.js";
import { count, plural } from "../core/format.js";
import { subject } from "../ui/dialog.js";
import { muted, name, notice } from "../ui/elements.js";

/** @import { Content } from "../core/dom.js" */

/**
 * @template Item
 * @typedef {{count: number, items: Item[]}} Listed The first few items of a list.
 */
/** @typedef {{name: string, type: string, other_policy: string | null}} Reached */
/** @typedef {Listed<Reached> & {queues: number, exchanges: number}} Objects */
/**
 * @typedef {{
 *   name: string, over_limit: number, is_estimate: boolean, is_dead_lettered: boolean, expiring: number,
 * }} Loss
 */
/**
 * @typedef {Record<"applies" | "outranked" | "released", Objects> & {
 *   messages_over_limit: number, messages_expiring: number, is_estimate: boolean, losses: Listed<Loss>,
 *   unreachable: Listed<string>, warnings?: string[],
 * }} PolicyEffects
 */
/**
 * @typedef {{bindings: number, messages_delayed: number | null} & Record<
 *   "unbound_queues" | "unbound_exchanges" | "auto_deleted" | "dead_letter_exchange_of" | "alternate_exchange_of",
 *   Listed<string>
 * >} ExchangeRemoval
 */

/** @param {PolicyEffects} effects */
export function policyEffects(effects) {
  const { applies, outranked, warnings = [] } = effects;
  return [
    objects(applies, `It will apply to ${amount(applies)}`, "in place of the policy") ||
      h("p", {}, "It applies to no queue or exchange that exists now."),
    objects(outranked, `Another policy outranks it on ${amount(outranked)}`, "has the policy"),
    ...policyRemovalEffects(effects),
    warnings.length > 0 && notice("warning", "About this policy:", warnings),
  ];
}

/** @param {PolicyEffects} effects */
export function policyRemovalEffects(effects) {
  const { released } = effects;
  return [
    objects(released, `It will stop applying to ${amount(released)}`, "gets the policy"),
    mayLoseMessages(effects) ? lossNotice(effects) : h("p", {}, "No waiting message is removed."),
  ];
}

/** @param {PolicyEffects} effects */
export function mayLoseMessages({ losses, unreachable }) {
  return losses.count > 0 || unreachable.count > 0;
}

/** @param {PolicyEffects} effects */
function lossNotice({ messages_over_limit, messages_expiring, is_estimate, losses, unreachable }) {
  const about = (/** @type {boolean} */ isEstimate) => (isEstimate ? "about " : "");
  const sentences = [
    messages_over_limit && `This removes ${about(is_estimate)}${plural(messages_over_limit, "message")} at once.`,
    messages_expiring && `Queues that stay unused will expire with ${plural(messages_expiring, "message")}.`,
    unreachable.count && `The messages of ${plural(unreachable.count, "queue")} cannot be counted.`,
  ];
  const lines = losses.items.flatMap(({ name, over_limit, is_estimate, is_dead_lettered, expiring }) => [
    over_limit &&
      `${name}: ${about(is_estimate)}${count(over_limit)} ${is_dead_lettered ? "dead-lettered" : "dropped"}`,
    expiring && `${name}: ${count(expiring)} lost if it expires`,
  ]);
  const items = [...lines, rest(losses), ...unreachable.items.map((name) => `${name}: out of reach`)];
  return notice(
    "warning",
    sentences.filter(Boolean).join(" "),
    items.filter((item) => typeof item === "string"),
  );
}

/**
 * @param {string} exchange
 * @param {ExchangeRemoval} removal
 */
export function exchangeRemovalEffects(exchange, removal) {
  const { bindings, messages_delayed: delayed, unbound_queues: queues, unbound_exchanges: exchanges } = removal;
  const { auto_deleted, dead_letter_exchange_of: deadLettering, alternate_exchange_of: alternating } = removal;
  const lost = plural(bindings, "binding") + (delayed ? ` and ${plural(delayed, "delayed message")}` : "");
  return [
    h("p", {}, subject(exchange), ` will be deleted with ${lost}. Publishing to it will fail.`),
    delayed === null && notice("warning", "Its delayed messages will be lost. They are out of reach, and not counted."),
    list(queues, `It unbinds ${plural(queues.count, "queue")}, without removing any message`, name),
    list(exchanges, `It unbinds ${plural(exchanges.count, "exchange")}`, name),
    list(auto_deleted, `It takes ${plural(auto_deleted.count, "auto-delete exchange")} with it`, name),
    list(deadLettering, `The dead letters of ${plural(deadLettering.count, "queue")} will have nowhere to go`, name),
    list(alternating, `It is the alternate exchange of ${plural(alternating.count, "exchange")}`, name),
  ];
}

/** @param {Objects} objects */
function amount({ queues, exchanges }) {
  return [queues && plural(queues, "queue"), exchanges && plural(exchanges, "exchange")].filter(Boolean).join(" and ");
}

/**
 * @param {Objects} all
 * @param {string} title
 * @param {string} relation What stands before the other policy's name.
 */
function objects(all, title, relation) {
  return list(all, title, (object) => [
    name(object.name),
    object.type === "exchange" && muted(" (exchange)"),
    object.other_policy !== null && muted([` ${relation} `, name(object.other_policy)]),
  ]);
}

/**
 * @template Item
 * @param {Listed<Item>} all
 * @param {string} title
 * @param {(item: Item) => Content} draw
 */
function list(all, title, draw) {
  const items = all.items.map((item) => h("li", {}, draw(item)));
  const last = rest(all) && h("li", {}, rest(all));
  return all.count > 0 && h("div", { class: "affected" }, h("p", {}, `${title}:`), h("ul", {}, items, last));
}

/** @param {Listed<unknown>} all */
function rest(all) {
  return all.count > all.items.length && `and ${count(all.count - all.items.length)} more`;
}
