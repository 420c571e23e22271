// The names that the editors suggest, each with an example that also gives its type.

const QUEUE_SETTINGS = {
  "message-ttl": 60000,
  expires: 1800000,
  "max-length": 100000,
  "max-length-bytes": 1073741824,
  overflow: "reject-publish",
  "dead-letter-exchange": "dlx",
  "dead-letter-routing-key": "failed",
  "dead-letter-strategy": "at-least-once",
  "delivery-limit": 20,
  "consumer-timeout": 1800000,
  "ack-timeout": 30000,
  "delayed-retry-type": "failed",
  "delayed-retry-min": 1000,
  "delayed-retry-max": 60000,
  "delayed-retry-backoff": "exponential",
  "group-by": "routing-key",
  "dedup-window": 600000,
  "dedup-header": "idempotency-key",
};

export const QUEUE_ARGUMENTS = {
  ...Object.fromEntries(Object.entries(QUEUE_SETTINGS).map(([name, example]) => [`x-${name}`, example])),
  "x-max-priority": 10,
  "x-single-active-consumer": true,
};

export const EXCHANGE_ARGUMENTS = {
  "alternate-exchange": "unrouted",
  "hash-header": "customer",
  "hash-property": "message_id",
  "x-delayed-type": "direct",
};

export const BINDING_ARGUMENTS = { "x-match": "all" };

export const POLICY_KEYS = { ...QUEUE_SETTINGS, "alternate-exchange": "unrouted" };

export const MESSAGE_PROPERTIES = {
  content_type: "application/json",
  content_encoding: "gzip",
  priority: 5,
  correlation_id: "request-17",
  reply_to: "replies",
  expiration: "60000",
  message_id: "order-42",
  timestamp: 1700000000,
  type: "order.created",
  user_id: "guest",
  app_id: "shop",
  cluster_id: "east",
};
