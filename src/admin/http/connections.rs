//! Connections, their channels and their consumers.

use std::sync::Arc;

use serde_json::{Value as Json, json};

use super::{
    Answer, Call, Refusal,
    auth::Role,
    call::done,
    figures,
    listing::{Row, field_of},
};
use crate::{
    admin::{
        Operator,
        json::{joined, of_table},
    },
    amqp::ReplyCode,
    catalog::QueueEntry,
    session::{ChannelReport, ConsumerReport, SessionReport},
};

struct ConnectionRow(Arc<Operator>, SessionReport);

pub(super) async fn list(call: Call) -> Answer {
    let sessions = sessions(&call, Role::Monitoring).await?;
    call.list(sessions.into_iter().map(|session| ConnectionRow(call.operator.clone(), session)).collect()).await
}

pub(super) async fn show(call: Call) -> Answer {
    call.show(
        sessions(&call, Role::Monitoring)
            .await?
            .pop()
            .map(|session| ConnectionRow(call.operator.clone(), session).json()),
    )
}

pub(super) async fn close(call: Call) -> Answer {
    let reason = call.headers.get("x-reason").map(|reason| String::from_utf8_lossy(reason.as_bytes()).into_owned());
    let reason = reason.unwrap_or_else(|| "Closed via management plugin".into());
    for SessionReport { id, endpoints, .. } in sessions(&call, Role::Administrator).await? {
        tracing::info!(peer = %endpoints.peer, by = ?call.user.name, reason, "closing connection");
        if !call.operator.close(id, reason.as_str().into()).await {
            let node = call.operator.name_of(id.node());
            return Err(ReplyCode::InternalError.because(format_args!("node {node} does not answer")).into());
        }
    }
    done()
}

pub(super) async fn channels(call: Call) -> Answer {
    let sessions = sessions(&call, Role::Monitoring).await?;
    call.list(channels_of(&sessions).map(|(session, it)| channel(session, it, &call.operator)).collect()).await
}

pub(super) async fn show_channel(call: Call) -> Answer {
    let sessions = sessions(&call, Role::Monitoring).await?;
    let found = channels_of(&sessions).find(|(session, it)| call.part("channel") == Some(&channel_name(session, it)));
    let (session, report) = found.ok_or_else(Refusal::not_found)?;
    let consumers =
        consumers_among(&call, &sessions, |own, it, _| own.id == session.id && it.number == report.number).await;
    let details = json!({ "consumer_details": consumers, "deliveries": [], "publishes": [] });
    call.show(Some(joined(channel(session, report, &call.operator), details)))
}

pub(super) async fn consumers(call: Call) -> Answer {
    let vhost = call
        .part("vhost")
        .map(|name| call.catalog.vhost(&name.into()).map_err(|_| Refusal::not_found()))
        .transpose()?;
    let mut sessions = call.operator.sessions().await;
    sessions.retain(|session| {
        vhost.is_none_or(|vhost| vhost.name == session.vhost)
            && (call.has_role(Role::Monitoring) || call.catalog.vhost(&session.vhost).is_ok_and(|it| call.may_see(it)))
    });
    call.list(consumers_among(&call, &sessions, |_, _, _| true).await).await
}

pub(super) async fn consumers_among(
    call: &Call,
    sessions: &[SessionReport],
    is_wanted: impl Fn(&SessionReport, &ChannelReport, &ConsumerReport) -> bool,
) -> Vec<Json> {
    let mut wanted = Vec::new();
    for (session, channel) in channels_of(sessions) {
        for consumer in channel.consumers.iter().filter(|consumer| is_wanted(session, channel, consumer)) {
            let queue = call.catalog.queue(consumer.queue).filter(|queue| !queue.spec.is_reply_queue());
            wanted.extend(queue.map(|queue| (session, channel, consumer, queue)));
        }
    }
    let has_one_active = |queue: &&QueueEntry| queue.rules.settings.single_active_consumer;
    let reports = call.operator.queues(wanted.iter().map(|it| it.3).filter(has_one_active).collect()).await;
    let active: std::collections::HashSet<_> = reports.into_iter().filter_map(|queue| queue.report.active).collect();
    let rows = wanted.into_iter().map(|(session, channel, consumer, queue)| {
        let status = match has_one_active(&queue) {
            false => "up",
            true if active.contains(&consumer.id) => "single_active",
            true => "waiting",
        };
        let details = json!({
            "name": channel_name(session, channel),
            "number": channel.number,
            "connection_name": name(session),
            "node": call.operator.name_of(session.id.node()),
            "user": session.user.to_string(),
        });
        json!({
            "consumer_tag": consumer.tag.to_string(),
            "queue": { "name": queue.spec.name.to_string(), "vhost": queue.spec.vhost.to_string() },
            "channel_details": joined(connection_details(session), details),
            "ack_required": !consumer.no_ack,
            "exclusive": consumer.exclusive,
            "prefetch_count": consumer.prefetch,
            "consumer_timeout": consumer.timeout_milliseconds,
            "arguments": of_table(consumer.arguments.as_table()),
            "active": status != "waiting",
            "activity_status": status,
        })
    });
    rows.collect()
}

/// Those that the path picks. Only a user with `role` reaches other users' connections.
async fn sessions(call: &Call, role: Role) -> Result<Vec<SessionReport>, Refusal> {
    let vhost = call.part("vhost").map(|_| call.vhost()).transpose()?;
    let connection =
        call.part("connection").or_else(|| Some(call.part("channel")?.rsplit_once(" (").unwrap_or_default().0));
    let user = call.part("user").map(|_| call.name("user"));
    let mut sessions = call.operator.sessions().await;
    sessions.retain(|session| {
        vhost.is_none_or(|vhost| vhost.name == session.vhost)
            && user.as_ref().is_none_or(|user| *user == session.user)
            && connection.is_none_or(|connection| connection == name(session))
    });
    let owner = match connection {
        Some(_) => Some(sessions.first().ok_or_else(Refusal::not_found)?.user.clone()),
        None => user,
    };
    if owner.is_some_and(|owner| owner != call.user.name) {
        role.check(&call.user)?;
    }
    sessions.retain(|session| call.has_role(role) || session.user == call.user.name);
    Ok(sessions)
}

fn channels_of(sessions: &[SessionReport]) -> impl Iterator<Item = (&SessionReport, &ChannelReport)> {
    sessions.iter().flat_map(|session| session.channels.iter().map(move |channel| (session, channel)))
}

fn name(session: &SessionReport) -> String {
    format!("{} -> {}", session.endpoints.peer, session.endpoints.local)
}

fn channel_name(session: &SessionReport, channel: &ChannelReport) -> String {
    format!("{} ({})", name(session), channel.number)
}

pub(super) fn connection_details(session: &SessionReport) -> Json {
    json!({ "name": name(session), "peer_host": session.endpoints.peer.ip(), "peer_port": session.endpoints.peer.port() })
}

/// What a connection and its channels both say.
fn common(session: &SessionReport, operator: &Operator) -> Json {
    let own = json!({
        "node": operator.name_of(session.id.node()),
        "vhost": session.vhost.to_string(),
        "user": session.user.to_string(),
        "user_who_performed_action": session.user.to_string(),
        "state": if session.is_blocked { "blocked" } else { "running" },
    });
    joined(own, figures::of_erlang_process())
}

impl Row for ConnectionRow {
    fn json(&self) -> Json {
        let Self(operator, session) = self;
        let properties = of_table(session.introduction.properties.as_table());
        let mut own = json!({
            "shard": session.shard,
            "type": "network",
            "protocol": "AMQP 0-9-1",
            "host": session.endpoints.local.ip(),
            "port": session.endpoints.local.port(),
            "ssl": session.endpoints.is_tls,
            "auth_mechanism": session.introduction.mechanism.to_string(),
            "client_properties": properties,
            "connected_at": session.connected_at.0,
            "timeout": session.heartbeat_seconds,
            "frame_max": session.frame_max,
            "channel_max": session.channel_max,
            "channels": session.channels.len(),
            "send_pend": session.unsent_size,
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
        let traffic = figures::flows(figures::OF_SOCKETS, &session.flows);
        [connection_details(session), common(session, operator), traffic].into_iter().fold(own, joined)
    }

    fn field(&self, path: &str) -> Json {
        match path {
            "name" => name(&self.1).into(),
            "vhost" => self.1.vhost.to_string().into(),
            _ => field_of(&self.json(), path).clone(),
        }
    }
}

fn channel(session: &SessionReport, channel: &ChannelReport, operator: &Operator) -> Json {
    let own = json!({
        "name": channel_name(session, channel),
        "number": channel.number,
        "connection_details": connection_details(session),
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
    joined(own, common(session, operator))
}
