//! Serves the overview and the cluster's name.

use std::net::SocketAddr;

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value as Json, json};

use super::{ApiResult, Call, auth::Role, availability, call::found, figures, history};
use crate::{
    admin::{
        Node,
        json::{self, joined},
    },
    catalog::{Command, Record, Vhost},
    model::Reading,
    protocol::amqp091::{COMPATIBILITY_LEVEL, Churn},
    routing::ExchangeKind,
};

const CLUSTER_NAME: &str = "cluster_name";

/// A user without the monitoring tag gets the totals of its own vhosts and connections.
pub(super) async fn show(call: Call) -> ApiResult {
    let (operator, sees_all) = (&call.operator, call.has_role(Role::Monitoring));
    let vhosts: Vec<_> = call.catalog.vhosts().filter(|vhost| sees_all || call.may_see(vhost)).collect();
    let queues = operator.queues(vhosts.iter().copied().flat_map(Vhost::queues).collect()).await;
    let (totals, mut connections) = (operator.totals().await, operator.connections().await);
    connections.retain(|connection| sees_all || connection.user == call.user.name);
    let mut own_flows = Reading::default();
    for flows in vhosts.iter().filter_map(|vhost| totals.by_vhost.get(&vhost.id)) {
        own_flows += flows;
    }
    let message_stats = figures::flows(figures::OF_CLIENTS, if sees_all { &totals.flows } else { &own_flows });

    let mut overview = json!({
        "management_version": COMPATIBILITY_LEVEL,
        "product_name": "shardmq",
        "product_version": env!("CARGO_PKG_VERSION"),
        "shardmq_version": env!("CARGO_PKG_VERSION"),
        "cluster_name": call.cluster_name(),
        "cluster_tags": call.global_parameter::<json::Object>("cluster_tags").unwrap_or_default(),
        "node_tags": {},
        "sample_retention_policies": history::retention_policies(),
        "disable_stats": false,
        "default_queue_type": "classic",
        "is_op_policy_updating_enabled": true,
        "enable_queue_totals": false,
        "statistics_db_event_queue": 0,
        "alarms": Vec::from_iter(operator.health().await.reason()),
        "message_stats": joined(message_stats, figures::levels([("disk_reads", 0), ("disk_writes", 0)])),
        "churn_rates": churn(&call, &totals.churn),
        "queue_totals": figures::depths(&queues),
        "unreachable_nodes": availability::unreachable_nodes(&call),
        "unavailable_queues": queues.iter().filter(|queue| !queue.is_running()).count(),
        "object_totals": {
            "connections": connections.len(),
            "channels": connections.iter().map(|connection| connection.channels.len()).sum::<usize>(),
            "consumers": queues.iter().map(|queue| u64::from(queue.report.consumers)).sum::<u64>(),
            "exchanges": vhosts.iter().map(|vhost| vhost.exchanges().count() + 1).sum::<usize>(),
            "queues": queues.len(),
        },
    });
    if sees_all {
        let name = operator.own_name();
        let (listeners, contexts) =
            (listeners(&name, &operator.node), contexts(&name, &operator.node.http_addresses()));
        overview = joined(overview, json!({ "node": name, "listeners": listeners, "contexts": contexts }));
    }
    overview = call.with_samples(overview, &history::Subject::overview(&call))?;
    call.show(Some(joined(overview, software())))
}

pub(super) async fn version(_: Call) -> ApiResult {
    found(json!(COMPATIBILITY_LEVEL))
}

pub(super) async fn cluster_name(call: Call) -> ApiResult {
    found(json!({ "name": call.cluster_name() }))
}

pub(super) async fn set_cluster_name(call: Call) -> ApiResult {
    #[derive(Deserialize)]
    struct Body {
        name: String,
    }
    let Body { name } = json::read(call.fields()?)?;
    call.change(Command::Put(Record::Parameter { name: CLUSTER_NAME.into(), json: json!(name).to_string().into() }))
        .await
}

/// Responds with an empty list, for kinds of object that shardmq does not have.
pub(super) async fn none(_: Call) -> ApiResult {
    found(json!([]))
}

impl Call {
    pub(super) fn cluster_name(&self) -> String {
        self.global_parameter(CLUSTER_NAME).unwrap_or_else(|| {
            let id = self.catalog.cluster.as_ref().and_then(|cluster| cluster.membership.id);
            id.map_or_else(|| self.operator.own_name(), |id| format!("shardmq-{:08x}", id as u32))
        })
    }

    /// A value of another type counts as none.
    fn global_parameter<Value: DeserializeOwned>(&self, name: &str) -> Option<Value> {
        let (_, json) = self.catalog.parameters().find(|(own, _)| own.as_short() == name)?;
        serde_json::from_str(json).ok()
    }
}

/// Returns the fields that the overview and a node have in common.
pub(super) fn software() -> Json {
    json!({
        "rabbitmq_version": COMPATIBILITY_LEVEL,
        "erlang_version": "",
        "erlang_full_version": "",
        "crypto_lib_version": "",
        "rates_mode": "basic",
        "exchange_types": ExchangeKind::ALL.map(|kind| json!({ "name": kind.name(), "description": "", "enabled": true })),
    })
}

pub(super) fn churn(call: &Call, churn: &Churn) -> Json {
    figures::levels([
        ("connection_created", churn.connections_opened),
        ("connection_closed", churn.connections_closed),
        ("channel_created", churn.channels_opened),
        ("channel_closed", churn.channels_closed),
        ("queue_declared", churn.queues_declared),
        ("queue_created", call.catalog.queues_created),
        ("queue_deleted", call.catalog.queues_deleted),
    ])
}

fn listeners(name: &str, node: &Node) -> Json {
    let listeners = node.ports.iter().map(|port| {
        json!({
            "node": name,
            "protocol": port.protocol,
            "ip_address": port.address.ip(),
            "port": port.address.port(),
            "tls": port.is_tls,
            "socket_opts": {},
        })
    });
    listeners.collect()
}

pub(super) fn contexts(name: &str, http_addresses: &[SocketAddr]) -> Json {
    let contexts = http_addresses.iter().map(|address| {
        json!({
            "node": name,
            "description": "shardmq console",
            "path": "/",
            "ip": address.ip(),
            "port": address.port().to_string(),
            "cowboy_opts": "",
            "ssl_opts": [],
        })
    });
    contexts.collect()
}
