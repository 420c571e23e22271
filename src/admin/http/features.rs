//! RabbitMQ's feature flags and deprecated features, which frameworks and upgrade scripts check.

use serde_json::{Value as Json, json};

use super::{ApiError, ApiResult, Call, auth::Role, call::done};
use crate::catalog::Vhost;

/// These are RabbitMQ's flags for what a client can see. They are always on, because a cluster's feature level does
/// the work of flags here.
const FLAGS: [(&str, &str); 14] = [
    ("detailed_queues_endpoint", "The route queues/detailed"),
    ("drop_unroutable_metric", "Counts of the unroutable messages that are dropped"),
    ("empty_basic_get_metric", "Counts of the gets that find no message"),
    ("implicit_default_bindings", "The default exchange reaches every queue without stored bindings"),
    ("maintenance_mode_status", "Nodes can be drained"),
    ("quorum_queue", "Quorum queues"),
    ("quorum_queue_non_voters", "A new replica catches up before it votes"),
    ("rabbit_exchange_type_local_random", "The exchange type x-local-random"),
    ("rabbitmq_4.0.0", "Clients written for RabbitMQ 4.0"),
    ("rabbitmq_4.1.0", "Clients written for RabbitMQ 4.1"),
    ("rabbitmq_4.2.0", "Clients written for RabbitMQ 4.2"),
    ("stream_queue", "Announced for frameworks that will not start without it; a stream cannot be declared yet"),
    ("user_limits", "Limits on a user's connections and channels"),
    ("virtual_host_metadata", "Descriptions and tags of vhosts"),
];

/// A feature that RabbitMQ has deprecated.
struct Deprecated {
    name: &'static str,
    description: &'static str,
    is_permitted: bool,
    /// This is `None` if the definitions do not show the use.
    is_used_in: Option<fn(&Vhost) -> bool>,
}

const DEPRECATED: [Deprecated; 3] = [
    Deprecated {
        name: "classic_queue_mirroring",
        description: "Policies that mirror classic queues have no effect; use quorum queues",
        is_permitted: false,
        is_used_in: Some(|vhost| vhost.policies().any(|policy| policy.definition.as_table().get("ha-mode").is_some())),
    },
    Deprecated {
        name: "global_qos",
        description: "A prefetch for a whole channel, which RabbitMQ has deprecated and shardmq keeps",
        is_permitted: true,
        is_used_in: None,
    },
    Deprecated {
        name: "transient_nonexcl_queues",
        description: "Queues that are neither durable nor exclusive, which RabbitMQ has deprecated and shardmq keeps",
        is_permitted: true,
        is_used_in: Some(|vhost| vhost.queues().any(|queue| !queue.spec.durable && queue.spec.owner.is_none())),
    },
];

pub(super) async fn list_flags(call: Call) -> ApiResult {
    let rows = FLAGS.map(|(name, description)| {
        json!({
            "name": name,
            "desc": description,
            "doc_url": "",
            "state": "enabled",
            "stability": "stable",
            "require_level": "none",
            "experiment_level": "supported",
            "callbacks": [],
            "provided_by": "shardmq",
        })
    });
    call.list(rows.into()).await
}

pub(super) async fn enable_flag(call: Call) -> ApiResult {
    let name = call.part("name").unwrap_or_default();
    if !FLAGS.iter().any(|(known, _)| *known == name) {
        return Err(ApiError::bad_request(format_args!("the feature flag '{name}' is unsupported")));
    }
    done()
}

pub(super) async fn list_deprecated(call: Call) -> ApiResult {
    call.list(DEPRECATED.iter().map(Deprecated::row).collect()).await
}

/// A user without the monitoring tag learns only of its own vhosts.
pub(super) async fn list_deprecated_in_use(call: Call) -> ApiResult {
    let vhosts = || call.catalog.vhosts().filter(|vhost| call.has_role(Role::Monitoring) || call.may_see(vhost));
    let used = DEPRECATED.iter().filter(|feature| feature.is_used_in.is_some_and(|is_used| vhosts().any(is_used)));
    let rows = used.map(Deprecated::row).collect();
    call.list(rows).await
}

impl Deprecated {
    fn row(&self) -> Json {
        let (state, phase) =
            if self.is_permitted { ("permitted", "permitted_by_default") } else { ("denied", "removed") };
        json!({
            "name": self.name,
            "desc": self.description,
            "doc_url": "",
            "state": state,
            "deprecation_phase": phase,
            "provided_by": "shardmq",
        })
    }
}
