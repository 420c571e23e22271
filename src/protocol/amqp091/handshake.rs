//! From the protocol header to `connection.open-ok`.

use std::{sync::Arc, time::Duration};

use super::{
    Affinity, CATCHING_UP_TIME, ClientProperties, Connection, Context, Phase, Pool, Reservation, heartbeat::Heartbeat,
};
use crate::amqp::{
    Exception, FRAME_OVERHEAD, LongStr, Method, PROTOCOL_HEADER, ReplyCode, ShortStr, Table, TableBuf, Value,
    method::{ConnectionOpenOk, ConnectionStart, ConnectionStartOk, ConnectionTune, ConnectionTuneOk},
};
use crate::{
    catalog::{Limit, User},
    model::Timestamp,
};

pub const HANDSHAKE_TIME_LIMIT: Duration = Duration::from_secs(10);
pub const MISSED_HANDSHAKE: &str = "the handshake was not finished within 10 s";
/// The specification's minimum.
pub(super) const FRAME_MAX_MIN: usize = 4096;
pub(super) const OFFER: ConnectionTune = ConnectionTune { channel_max: 2047, frame_max: 131_072, heartbeat: 60 };

/// Properties of this size fill the largest frame, together with the rest of a content header.
pub const PROPERTIES_SIZE_MAX: usize = OFFER.frame_max as usize - FRAME_OVERHEAD - 12;

/// The RabbitMQ release whose behaviour shardmq follows.
pub const COMPATIBILITY_LEVEL: &str = "4.2.5";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const CAPABILITIES: [&str; 9] = [
    "consumer_priorities",
    "direct_reply_to",
    "exchange_exchange_bindings",
    "connection.blocked",
    "publisher_confirms",
    "basic.nack",
    "consumer_cancel_notify",
    "authentication_failure_close",
    "per_consumer_qos",
];

/// The product that the broker announces. Clients choose their behaviour from it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Identity {
    #[default]
    RabbitMq,
    Shardmq,
}

/// What the client must send next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum HandshakeStep {
    Header,
    StartOk,
    TuneOk,
    Open,
}

impl Connection {
    pub fn has_opened(&self) -> bool {
        self.has_opened
    }

    pub fn is_in_handshake(&self) -> bool {
        matches!(self.phase, Phase::Handshake { .. })
    }

    /// Takes off the time for which the socket was open before the connection began. A minimum remains, because the
    /// broker itself may have been paused.
    pub fn shorten_handshake(&mut self, silence: Duration) {
        if let Phase::Handshake { deadline, .. } = &mut self.phase {
            *deadline = self.connected_at + HANDSHAKE_TIME_LIMIT.saturating_sub(silence).max(CATCHING_UP_TIME);
        }
    }

    /// Drops a connection that has not opened. If it is already ending, its cause has been logged before.
    pub fn evict(&mut self, cause: &str, now: Timestamp) {
        if let Phase::Handshake { .. } = self.phase {
            self.drop_because(cause, now);
        } else {
            self.hang_up(now);
        }
    }

    pub(super) fn miss_handshake_deadline(&mut self, now: Timestamp) {
        self.drop_because(MISSED_HANDSHAKE, now);
    }

    pub(super) fn greet(&mut self, header: &[u8], context: &Context) {
        if header != PROTOCOL_HEADER {
            self.state.output.raw(|out| out.extend_from_slice(&PROTOCOL_HEADER));
            return self.finish_because(format_args!("wrong protocol header {}", header.escape_ascii()), context.now);
        }
        let start = ConnectionStart {
            version_major: 0,
            version_minor: 9,
            server_properties: Table::default(),
            mechanisms: LongStr(self.mechanisms(context)),
            locales: LongStr(b"en_US"),
        };
        self.state.send(
            0,
            &ConnectionStart { server_properties: context.settings.identity.properties().as_table(), ..start },
        );
        self.expect(HandshakeStep::StartOk);
    }

    pub(super) fn continue_handshake(
        &mut self,
        step: HandshakeStep,
        method: Method<'_>,
        context: &mut Context,
    ) -> Result<(), Exception> {
        match (step, method) {
            (HandshakeStep::StartOk, Method::ConnectionStartOk(start)) => {
                self.client_properties = Arc::new(ClientProperties {
                    properties: start.client_properties.sorted(),
                    mechanism: start.mechanism.into(),
                });
                self.state.wants_blocked_notices = has_capability(&start, "connection.blocked");
                self.state.wants_cancel_notices = has_capability(&start, "consumer_cancel_notify");
                self.log_in(&start, has_capability(&start, "authentication_failure_close"), context)?;
            }
            (HandshakeStep::TuneOk, Method::ConnectionTuneOk(tune)) => {
                check_tuning(tune)?;
                self.state.channel_max = tune.channel_max;
                self.state.output.set_frame_max(tune.frame_max as usize);
                self.heartbeat = Heartbeat::every(tune.heartbeat, context.now);
                self.expect(HandshakeStep::Open);
            }
            (HandshakeStep::Open, Method::ConnectionOpen(open)) => {
                // The user may have been deleted, or have lost tags, since the login.
                self.state.user = context.catalog.same_user(&self.state.user)?.clone();
                let (catalog, user) = (&context.catalog, &self.state.user.name);
                let vhost = catalog.vhost(&open.vhost.into())?;
                self.state.grants = vhost.grants_of(user)?.clone();
                let permits = [
                    catalog.take_permit(Limit::VhostConnections, &vhost.name)?,
                    catalog.take_permit(Limit::UserConnections, user)?,
                ];
                self.permits = Some((take_connection(&context.pools.connections)?, permits));
                self.state.vhost = vhost.name.clone();
                self.state.vhost_id = vhost.id;
                self.state.send(0, &ConnectionOpenOk {});
                self.phase = Phase::Running;
                self.has_opened = true;
                if context.settings.move_after.is_some() && context.outbox.shard_count() > 1 {
                    self.state.affinity = Affinity::new(context.outbox.shard_count(), context.now);
                }
                tracing::debug!(peer = %self.state.addresses.peer, user = ?self.state.user.name, vhost = ?self.state.vhost, "connected");
            }
            _ => {
                let label = method.label();
                return Err(ReplyCode::CommandInvalid.because(format_args!("{label} is out of order in the handshake")));
            }
        }
        Ok(())
    }

    fn expect(&mut self, next: HandshakeStep) {
        if let Phase::Handshake { step, .. } = &mut self.phase {
            *step = next;
        }
    }

    pub(super) fn admit(&mut self, user: Arc<User>) {
        self.state.user = user;
        self.state.send(0, &OFFER);
        self.expect(HandshakeStep::TuneOk);
    }
}

fn take_connection(connections: &Pool) -> Result<Reservation, Exception> {
    connections.take_one().ok_or_else(|| {
        ReplyCode::NotAllowed.because(format_args!(
            "connection refused: node connection limit ({}) is reached; it follows the broker's limit on open files",
            connections.max()
        ))
    })
}

fn has_capability(start: &ConnectionStartOk<'_>, name: &str) -> bool {
    matches!(start.client_properties.get("capabilities"), Some(Value::Table(all)) if all.get(name) == Some(Value::Bool(true)))
}

fn check_tuning(tune: ConnectionTuneOk) -> Result<(), Exception> {
    let limits = [
        ("frame_max", tune.frame_max, FRAME_MAX_MIN as u32..=OFFER.frame_max),
        ("channel_max", tune.channel_max.into(), 1..=OFFER.channel_max.into()),
    ];
    match limits.into_iter().find(|(_, value, allowed)| !allowed.contains(value)) {
        Some((name, value, allowed)) => Err(ReplyCode::NotAllowed.because(format_args!(
            "negotiated {name} = {value} is not between {} and {}",
            allowed.start(),
            allowed.end()
        ))),
        None => Ok(()),
    }
}

impl Identity {
    fn properties(self) -> TableBuf {
        let (product, version) = match self {
            Self::RabbitMq => ("RabbitMQ", COMPATIBILITY_LEVEL),
            Self::Shardmq => ("shardmq", VERSION),
        };
        let capabilities: TableBuf =
            CAPABILITIES.into_iter().map(|name| (ShortStr::truncated(name), Value::Bool(true))).collect();
        TableBuf::default()
            .with("capabilities", Value::Table(capabilities.as_table()))
            .with(
                "information",
                Value::text(&format!("shardmq {VERSION}, compatible with RabbitMQ {COMPATIBILITY_LEVEL}")),
            )
            .with("platform", Value::text("Rust"))
            .with("product", Value::text(product))
            .with("shardmq_version", Value::text(VERSION))
            .with("version", Value::text(version))
    }
}
