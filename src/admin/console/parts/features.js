// Badges for what sets a queue or an exchange apart from a plain durable one.
import { badge, row } from "../ui/elements.js";

/** @type {Record<string, string>} */
const ARGUMENT_LABELS = {
  "x-message-ttl": "TTL",
  "x-expires": "expires",
  "x-max-length": "limit",
  "x-max-length-bytes": "limit",
  "x-dead-letter-exchange": "DLX",
  "x-max-priority": "priority",
  "x-single-active-consumer": "single active",
  "x-ack-timeout": "ack time-out",
  "x-delayed-retry-type": "retry",
  "x-group-by": "groups",
  "x-dedup-window": "dedup",
  "alternate-exchange": "alternate",
};

/** @param {Partial<import("../core/types.js").Queue & import("../core/types.js").Exchange>} object */
export function features(object) {
  const isOn = (/** @type {unknown} */ value) => (value ?? false) !== false && value !== "disabled";
  const given = Object.entries(ARGUMENT_LABELS).filter(([name]) => isOn(object.arguments?.[name]));
  return row(
    object.type === "quorum" && badge("quorum"),
    !object.durable && badge("transient"),
    object.exclusive && badge("exclusive"),
    object.auto_delete && badge("auto-delete"),
    object.internal && badge("internal"),
    [...new Set(given.map(([, label]) => label))].map((label) => badge(label)),
    [object.policy, object.operator_policy].map((policy) => policy && badge(policy, "accent")),
  );
}
