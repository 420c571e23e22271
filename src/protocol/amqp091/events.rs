//! Describes logins, connections, channels and consumers as events. Only a refusal is logged, so the others are made
//! only while something is bound to the event exchange.

use super::{context::Context, report::ClientProperties, state::ConnectionState};
use crate::{
    amqp::{Exception, Table},
    audit::{Actor, AuditEvent, Class},
    catalog::REPLY_PREFIX,
    model::{Name, Timestamp},
};

/// What `consumer.created` says about a consumer.
pub(super) struct StartedConsumer<'a> {
    pub(super) tag: &'a Name,
    pub(super) queue: &'a Name,
    pub(super) no_ack: bool,
    pub(super) exclusive: bool,
    pub(super) prefetch: u16,
    pub(super) arguments: Table<'a>,
}

impl ConnectionState {
    pub(super) fn actor(&self) -> Actor {
        Actor { user: self.user.name.clone(), peer: Some(self.addresses.peer) }
    }
}

pub(super) fn logged_in(mechanism: &Name, state: &ConnectionState, context: &mut Context) {
    publish("user.authentication.success", state, context, |event| {
        with_login(event, mechanism, state).name("name", &state.user.name)
    });
}

/// `name` is what the client has sent. Unless a user has that name, it may be a password in the wrong field.
pub(super) fn login_failed(name: &Name, mechanism: &Name, error: &str, state: &ConnectionState, context: &mut Context) {
    let user = context.catalog.user(name.as_short()).map(|user| user.name.clone()).unwrap_or_default();
    let event = AuditEvent::new("user.authentication.failure", Class::Refusal, &Actor { user, ..state.actor() });
    context.outbox.audit(with_login(event, mechanism, state).name("name", name).text("error", error));
}

pub(super) fn connection_refused(vhost: &Name, refusal: &Exception, state: &ConnectionState, context: &mut Context) {
    let event = AuditEvent::new("connection.refused", Class::Refusal, &state.actor()).unpublished();
    context.outbox.audit(event.name("vhost", vhost).text("error", &refusal.to_string()));
}

pub(super) fn connection_created(
    client: &ClientProperties,
    heartbeat_seconds: u64,
    connected_at: Timestamp,
    state: &ConnectionState,
    context: &mut Context,
) {
    publish("connection.created", state, context, |event| {
        with_socket(with_connection(event, client, state), &client.mechanism, state)
            .text("type", "network")
            .number("port", state.addresses.local.port())
            .number("timeout", heartbeat_seconds)
            .number("frame_max", state.output.frame_max())
            .number("channel_max", state.channel_max)
            .number("connected_at", connected_at.0)
    });
}

pub(super) fn connection_closed(client: &ClientProperties, state: &ConnectionState, context: &mut Context) {
    publish("connection.closed", state, context, |event| with_connection(event, client, state));
}

pub(super) fn channel_created(number: u16, state: &ConnectionState, context: &mut Context) {
    publish("channel.created", state, context, |event| with_channel(event, number, state));
}

/// Call it after the channel's consumers have been reported.
pub(super) fn channel_closed(number: u16, state: &ConnectionState, context: &mut Context) {
    publish("channel.closed", state, context, |event| with_channel(event, number, state).number("consumer_count", 0));
}

pub(super) fn consumer_created(channel: u16, it: StartedConsumer<'_>, state: &ConnectionState, context: &mut Context) {
    if !is_reply_queue(it.queue) {
        publish("consumer.created", state, context, |event| {
            with_consumer(event, channel, it.tag, it.queue, state)
                .flag("ack_required", !it.no_ack)
                .flag("exclusive", it.exclusive)
                .number("prefetch_count", it.prefetch)
                .table("arguments", it.arguments)
        });
    }
}

pub(super) fn consumer_deleted(channel: u16, tag: &Name, queue: &Name, state: &ConnectionState, context: &mut Context) {
    if !is_reply_queue(queue) {
        publish("consumer.deleted", state, context, |event| with_consumer(event, channel, tag, queue, state));
    }
}

fn publish(
    key: &'static str,
    state: &ConnectionState,
    context: &mut Context,
    describe: impl FnOnce(AuditEvent) -> AuditEvent,
) {
    if context.catalog.has_event_subscribers() {
        context.outbox.audit(describe(AuditEvent::new(key, Class::Activity, &state.actor())));
    }
}

fn with_login(event: AuditEvent, mechanism: &Name, state: &ConnectionState) -> AuditEvent {
    with_socket(event, mechanism, state).text("connection_name", &state.name()).text("connection_type", "network")
}

fn with_socket(event: AuditEvent, mechanism: &Name, state: &ConnectionState) -> AuditEvent {
    let addresses = &state.addresses;
    event
        .text("protocol", "{0,9,1}")
        .name("auth_mechanism", mechanism)
        .text("host", &addresses.local.ip().to_string())
        .text("peer_host", &addresses.peer.ip().to_string())
        .number("peer_port", addresses.peer.port())
        .flag("ssl", addresses.is_tls)
}

fn with_connection(event: AuditEvent, client: &ClientProperties, state: &ConnectionState) -> AuditEvent {
    with_owner(event, state)
        .text("name", &state.name())
        .text("pid", &pid(state, 0))
        .table("client_properties", client.properties.as_table())
}

fn with_channel(event: AuditEvent, number: u16, state: &ConnectionState) -> AuditEvent {
    with_owner(event, state)
        .text("name", &format!("{} ({number})", state.name()))
        .number("number", number)
        .text("pid", &pid(state, number))
        .text("connection", &pid(state, 0))
}

fn with_consumer(event: AuditEvent, channel: u16, tag: &Name, queue: &Name, state: &ConnectionState) -> AuditEvent {
    event
        .name("vhost", &state.vhost)
        .name("queue", queue)
        .name("consumer_tag", tag)
        .text("channel", &pid(state, channel))
}

fn with_owner(event: AuditEvent, state: &ConnectionState) -> AuditEvent {
    event.name("vhost", &state.vhost).name("user", &state.user.name)
}

/// RabbitMQ's events refer to a connection or a channel by the id of its Erlang process. Channel 0 is the connection.
fn pid(state: &ConnectionState, channel: u16) -> String {
    format!("<{}.{channel}>", state.id.0)
}

fn is_reply_queue(name: &Name) -> bool {
    name.as_bytes().starts_with(REPLY_PREFIX.as_bytes())
}
