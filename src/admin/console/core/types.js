// The parts of the API's answers that the console reads.

/** @typedef {Record<string, unknown>} Fields */
/** @typedef {Partial<Record<`${string}_details`, {rate: number}>> & {duplicate?: number}} MessageStats */
/**
 * @typedef {Partial<Record<
 *   "messages" | "messages_ready" | "messages_unacknowledged" | "messages_delayed" | "messages_parked", number
 * >>} Depth
 */
/** @typedef {{vhost: string, name: string}} Named */

/**
 * @template Item
 * @typedef {{items: Item[], page: number, page_count: number, filtered_count: number}} Paged
 */

/**
 * @typedef {object} Overview
 * @property {string} cluster_name
 * @property {string} [node]
 * @property {string} shardmq_version
 * @property {string[]} alarms
 * @property {number} unavailable_queues
 * @property {MessageStats} [message_stats]
 * @property {Depth} queue_totals
 * @property {Record<"queues" | "exchanges" | "connections" | "channels" | "consumers", number>} object_totals
 * @property {{protocol: string, ip_address: string, port: number}[]} [listeners]
 */

/**
 * @typedef {{name: string, io_driver?: string | null} &
 *   Record<"mem_used" | "mem_limit" | "disk_free" | "fd_used" | "fd_total" | "uptime", number>} BrokerNode
 */

/**
 * @typedef {{
 *   name: string, node: string, has_majority: boolean, nodes: Member[], unavailable_queues: number,
 *   under_replicated_queues: number, troubled_queues: (Named & QueueLocation)[],
 *   rebalance: { active: boolean, replicas_moved: number },
 * }} Cluster
 */

/**
 * @typedef {{
 *   id: number, name: string, address: string, standing: string, reachable: boolean, catalog_leader: boolean,
 *   disk_alarm: string | null,
 *   classic_queues: number, leaders: number, replicas: number, greatest_lag: number, critical_queues: number,
 *   critical_to_catalog: boolean, io_driver: string | null,
 * }} Member
 */

/**
 * @typedef {{
 *   state: string, node: string, leader?: string | null, members?: string[], online?: string[],
 *   lag?: Record<string, number>,
 * }} QueueLocation
 */

/**
 * @typedef {Depth & {
 *   id: number, cpu: number | null, busy: number, busy_seconds: number, queues: number, connections: number,
 *   consumers: number, memory: number, message_stats?: MessageStats, batches: number, batched_messages: number,
 *   cross_shard_messages: number, syncs: number, sync_seconds: number,
 * }} Shard
 */

/**
 * @typedef {Named & Depth & QueueLocation & {
 *   type: string, durable: boolean, auto_delete: boolean, exclusive: boolean, arguments: Fields, shard: number,
 *   consumers: number, warnings: string[], policy?: string | null, operator_policy?: string | null,
 *   effective_policy_definition?: Fields, message_stats?: MessageStats, consumer_details?: Consumer[],
 *   messages_dropped_by_reason?: Fields, next_due?: number | null, messages_blocked?: number,
 *   blocked_groups?: BlockedGroup[], dedup_keys?: number, paused: boolean, idle_since?: string,
 *   consumer_utilisation?: number | null,
 * }} Queue
 */

/** @typedef {{group: string, messages: number}} BlockedGroup */

/**
 * @typedef {object} Consumer
 * @property {string} consumer_tag
 * @property {{name: string, connection_name: string, user: string}} channel_details
 * @property {boolean} ack_required
 * @property {boolean} active
 * @property {number} prefetch_count
 * @property {number} [messages_unacknowledged]
 * @property {Fields} arguments
 */

/**
 * @typedef {Named & {
 *   type: string, durable: boolean, auto_delete: boolean, internal: boolean, arguments: Fields,
 *   policy?: string | null, message_stats?: MessageStats, messages_delayed?: number, next_due?: number | null,
 * }} Exchange
 */

/**
 * @typedef {object} Binding
 * @property {string} vhost
 * @property {string} source
 * @property {string} destination
 * @property {"queue" | "exchange"} destination_type
 * @property {string} routing_key
 * @property {Fields} arguments
 * @property {string} properties_key
 */

/**
 * @typedef {object} Message
 * @property {string} payload
 * @property {"string" | "base64"} payload_encoding
 * @property {number} payload_bytes
 * @property {boolean} redelivered
 * @property {boolean} [parked]
 * @property {string} [id] A ready or parked message has this.
 * @property {number} [due] Only a delayed message has this and a handle.
 * @property {string} [handle]
 * @property {string} exchange
 * @property {string} routing_key
 * @property {number} message_count How many messages follow it.
 * @property {Fields & {headers?: Fields}} properties
 */

/**
 * @typedef {object} RouteStep
 * @property {string} exchange
 * @property {string} type
 * @property {Binding[]} bindings
 * @property {boolean} picks_at_random
 * @property {number} unmatched
 * @property {(Binding & {reason: string})[]} missed Those of the unmatched bindings that are closest to matching.
 * @property {string | null} alternate_exchange
 * @property {number} [delay] A delayed exchange holds the message for this many milliseconds.
 */

/**
 * @typedef {Named & {
 *   user: string, state: string, ssl: boolean, channels: number, shard: number, connected_at: number,
 *   timeout: number, frame_max: number, auth_mechanism: string, client_properties?: Fields,
 *   recv_oct_details?: {rate: number}, send_oct_details?: {rate: number}, node: string,
 * }} Connection
 */

/**
 * @typedef {Named & {
 *   user: string, confirm: boolean, transactional: boolean, consumer_count: number, prefetch_count: number,
 *   messages_unacknowledged: number, connection_details: {name: string}, message_stats?: MessageStats,
 *   client: string | null,
 * }} Channel
 */

/** @typedef {{name: string, tags: string[], password_hash: string, hashing_algorithm: string}} User */
/** @typedef {{vhost: string, exchange?: string, configure?: string, write: string, read: string}} Permission */

/**
 * @typedef {Depth & {
 *   name: string, description?: string, tags?: string[], default_queue_type?: string,
 *   protected_from_deletion?: boolean, tracing?: boolean, exchange_messages_delayed?: number,
 * }} Vhost
 */

/**
 * @typedef {Named & {
 *   pattern: string, "apply-to": string, priority: number, definition: Fields, legacy_reach?: boolean,
 *   warnings?: string[],
 * }} Policy
 */

export {};
