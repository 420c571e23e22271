//! Connections, their channels and their consumers.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use serde_json::{Value as Json, json};

use super::{
    ApiError, ApiResult, Call,
    auth::Role,
    availability,
    call::{done, found},
    figures,
    listing::{Row, field_of},
};
use crate::{
    admin::{
        Operator,
        json::{joined, of_table},
    },
    model::ErrorKind,
    protocol::amqp091::{ChannelReport, ConnectionReport, ConsumerReport},
};

struct ConnectionRow(Arc<Operator>, ConnectionReport);

struct ChannelRow {
    json: Json,
    client_names: Vec<String>,
}

pub(super) async fn list(call: Call) -> ApiResult {
    let connections = connections(&call, Role::Monitoring).await?;
    call.list(connections.into_iter().map(|connection| ConnectionRow(call.operator.clone(), connection)).collect())
        .await
}

pub(super) async fn show(call: Call) -> ApiResult {
    call.show(
        connections(&call, Role::Monitoring)
            .await?
            .pop()
            .map(|connection| ConnectionRow(call.operator.clone(), connection).json()),
    )
}

pub(super) async fn close(call: Call) -> ApiResult {
    let reason = call.headers.get("x-reason").map(|reason| String::from_utf8_lossy(reason.as_bytes()).into_owned());
    let reason = reason.unwrap_or_else(|| "Closed via management plugin".into());
    let chosen = connections(&call, Role::Administrator).await?;
    let mut unreachable = BTreeSet::from_iter(availability::unreachable_nodes(&call));
    for ConnectionReport { id, addresses, .. } in chosen {
        tracing::info!(peer = %addresses.peer, by = ?call.user.name, reason, "closing connection");
        if !call.operator.close(id, reason.as_str().into()).await {
            let node = call.operator.name_of(id.node());
            if call.part("connection").is_some() {
                return Err(ErrorKind::Unavailable.because(format_args!("node {node} does not answer")).into());
            }
            unreachable.insert(node);
        }
    }
    // A user may have connections on a node that could not list them. RabbitMQ succeeds then, so this is no error.
    let is_whole = call.part("connection").is_some() || unreachable.is_empty();
    if is_whole { done() } else { found(json!({ "unreachable_nodes": unreachable })) }
}

pub(super) async fn channels(call: Call) -> ApiResult {
    let connections = connections(&call, Role::Monitoring).await?;
    let rows = channels_of(&connections).map(|(connection, it)| ChannelRow {
        json: channel(connection, it, &call.operator),
        client_names: client_names(connection),
    });
    call.list(rows.collect()).await
}

pub(super) async fn show_channel(call: Call) -> ApiResult {
    let connections = connections(&call, Role::Monitoring).await?;
    let named =
        channels_of(&connections).find(|(connection, it)| call.part("channel") == Some(&channel_name(connection, it)));
    let (connection, report) = named.ok_or_else(ApiError::not_found)?;
    let consumers =
        consumers_among(&call, &connections, |own, it, _| own.id == connection.id && it.number == report.number).await;
    let details = json!({ "consumer_details": consumers, "deliveries": [], "publishes": [] });
    call.show(Some(joined(channel(connection, report, &call.operator), details)))
}

pub(super) async fn consumers(call: Call) -> ApiResult {
    let vhost = call
        .part("vhost")
        .map(|name| call.catalog.vhost(&name.into()).map_err(|_| ApiError::not_found()))
        .transpose()?;
    let mut connections = call.operator.connections().await;
    connections.retain(|connection| {
        vhost.is_none_or(|vhost| vhost.name == connection.vhost)
            && (call.has_role(Role::Monitoring)
                || call.catalog.vhost(&connection.vhost).is_ok_and(|it| call.may_see(it)))
    });
    call.list(consumers_among(&call, &connections, |_, _, _| true).await).await
}

pub(super) async fn consumers_among(
    call: &Call,
    connections: &[ConnectionReport],
    is_wanted: impl Fn(&ConnectionReport, &ChannelReport, &ConsumerReport) -> bool,
) -> Vec<Json> {
    let mut wanted = Vec::new();
    for (connection, channel) in channels_of(connections) {
        for consumer in channel.consumers.iter().filter(|consumer| is_wanted(connection, channel, consumer)) {
            let queue = call.catalog.queue(consumer.queue).filter(|queue| !queue.spec.is_reply_queue());
            if let Some(queue) = queue {
                wanted.push((connection, channel, consumer, queue));
            }
        }
    }
    let queues: BTreeMap<_, _> = wanted.iter().map(|(.., queue)| (queue.address, *queue)).collect();
    let reports = call.operator.queues(queues.into_values().collect()).await;
    let active: HashSet<_> = reports.iter().filter_map(|queue| queue.report.active).collect();
    let unacked: HashMap<_, HashMap<_, _>> = reports
        .into_iter()
        .filter_map(|queue| Some((queue.entry.address, queue.report.activity?.unacked.into_iter().collect())))
        .collect();
    let rows = wanted.into_iter().map(|(connection, channel, consumer, queue)| {
        let status = if !queue.rules.settings.single_active_consumer {
            "up"
        } else if active.contains(&consumer.id) {
            "single_active"
        } else {
            "waiting"
        };
        let details = json!({
            "name": channel_name(connection, channel),
            "number": channel.number,
            "connection_name": name(connection),
            "node": call.operator.name_of(connection.id.node()),
            "user": connection.user.to_string(),
        });
        json!({
            "consumer_tag": consumer.tag.to_string(),
            "queue": { "name": queue.spec.name.to_string(), "vhost": queue.spec.vhost.to_string() },
            "channel_details": joined(connection_details(connection), details),
            "ack_required": !consumer.no_ack,
            "exclusive": consumer.exclusive,
            "prefetch_count": consumer.prefetch,
            "messages_unacknowledged": unacked.get(&queue.address).map(|it| it.get(&consumer.id).unwrap_or(&0)),
            "consumer_timeout": consumer.timeout_milliseconds,
            "arguments": of_table(consumer.arguments.as_table()),
            "active": status != "waiting",
            "activity_status": status,
        })
    });
    rows.collect()
}

/// Returns the connections that the path selects. Only a user with `role` can reach other users' connections.
async fn connections(call: &Call, role: Role) -> Result<Vec<ConnectionReport>, ApiError> {
    let vhost = call.part("vhost").map(|_| call.vhost()).transpose()?;
    let wanted =
        call.part("connection").or_else(|| Some(call.part("channel")?.rsplit_once(" (").unwrap_or_default().0));
    let user = call.part("user").map(|_| call.name("user"));
    let mut connections = call.operator.connections().await;
    connections.retain(|connection| {
        vhost.is_none_or(|vhost| vhost.name == connection.vhost)
            && user.as_ref().is_none_or(|user| *user == connection.user)
            && wanted.is_none_or(|wanted| wanted == name(connection))
    });
    let owner = match wanted {
        Some(_) => Some(connections.first().ok_or_else(ApiError::not_found)?.user.clone()),
        None => user,
    };
    if owner.is_some_and(|owner| owner != call.user.name) {
        role.check(&call.user)?;
    }
    connections.retain(|connection| call.has_role(role) || connection.user == call.user.name);
    Ok(connections)
}

pub(super) fn channels_of(
    connections: &[ConnectionReport],
) -> impl Iterator<Item = (&ConnectionReport, &ChannelReport)> {
    connections.iter().flat_map(|connection| connection.channels.iter().map(move |channel| (connection, channel)))
}

pub(super) fn name(connection: &ConnectionReport) -> String {
    format!("{} -> {}", connection.addresses.peer, connection.addresses.local)
}

/// Returns the name that the client gave its connection or, if it gave none, the name of its library.
fn label(connection: &ConnectionReport) -> Option<String> {
    let properties = connection.client_properties.properties.as_table();
    let text = properties.get("connection_name").or_else(|| properties.get("product"))?.as_text()?;
    Some(String::from_utf8_lossy(text).into())
}

/// People know a client by these names, and seldom by its address.
fn client_names(connection: &ConnectionReport) -> Vec<String> {
    label(connection).into_iter().chain([connection.user.to_string()]).collect()
}

pub(super) fn channel_name(connection: &ConnectionReport, channel: &ChannelReport) -> String {
    format!("{} ({})", name(connection), channel.number)
}

pub(super) fn connection_details(connection: &ConnectionReport) -> Json {
    json!({ "name": name(connection), "peer_host": connection.addresses.peer.ip(), "peer_port": connection.addresses.peer.port() })
}

/// Returns the fields that a connection and its channels have in common.
fn common(connection: &ConnectionReport, operator: &Operator) -> Json {
    let own = json!({
        "node": operator.name_of(connection.id.node()),
        "vhost": connection.vhost.to_string(),
        "user": connection.user.to_string(),
        "user_who_performed_action": connection.user.to_string(),
        "state": connection.state.name(),
    });
    joined(own, figures::of_erlang_process())
}

impl Row for ConnectionRow {
    fn json(&self) -> Json {
        let Self(operator, connection) = self;
        let properties = of_table(connection.client_properties.properties.as_table());
        let mut own = json!({
            "shard": connection.shard,
            "type": "network",
            "protocol": "AMQP 0-9-1",
            "host": connection.addresses.local.ip(),
            "port": connection.addresses.local.port(),
            "ssl": connection.addresses.is_tls,
            "auth_mechanism": connection.client_properties.mechanism.to_string(),
            "client_properties": properties,
            "connected_at": connection.connected_at.0,
            "timeout": connection.heartbeat_seconds,
            "frame_max": connection.frame_max,
            "channel_max": connection.channel_max,
            "channels": connection.channels.len(),
            "send_pend": connection.unsent_size,
            "recv_cnt": 0,
            "send_cnt": 0,
        });
        for unknown in [
            "peer_cert_issuer",
            "peer_cert_subject",
            "peer_cert_validity",
            "ssl_cipher",
            "ssl_hash",
            "ssl_key_exchange",
            "ssl_protocol",
        ] {
            own[unknown] = json!("");
        }
        if let Some(name) = properties["connection_name"].as_str() {
            own["user_provided_name"] = json!(name);
        }
        let traffic = figures::flows(figures::OF_SOCKETS, &connection.flows);
        [connection_details(connection), common(connection, operator), traffic].into_iter().fold(own, joined)
    }

    fn field(&self, path: &str) -> Json {
        match path {
            "name" => name(&self.1).into(),
            "vhost" => self.1.vhost.to_string().into(),
            _ => field_of(&self.json(), path).clone(),
        }
    }

    fn other_names(&self) -> Vec<String> {
        client_names(&self.1)
    }
}

impl Row for ChannelRow {
    fn json(&self) -> Json {
        self.json.clone()
    }

    fn field(&self, path: &str) -> Json {
        self.json.field(path)
    }

    fn other_names(&self) -> Vec<String> {
        self.client_names.clone()
    }
}

fn channel(connection: &ConnectionReport, channel: &ChannelReport, operator: &Operator) -> Json {
    let own = json!({
        "name": channel_name(connection, channel),
        "number": channel.number,
        "connection_details": connection_details(connection),
        "client": label(connection),
        "confirm": channel.confirms,
        "transactional": channel.is_transactional,
        "consumer_count": channel.consumers.len(),
        "prefetch_count": channel.prefetch,
        "global_prefetch_count": channel.global_prefetch,
        "messages_unacknowledged": channel.unacked,
        "messages_unconfirmed": channel.unconfirmed,
        "messages_uncommitted": channel.uncommitted,
        "acks_uncommitted": channel.uncommitted_acks,
        "message_stats": figures::flows(figures::OF_CLIENTS, &channel.flows),
        "cached_segments": 0,
        "pending_raft_commands": 0,
    });
    joined(own, common(connection, operator))
}
