//! Decides whether a channel may take its next publish during an alarm, or while its node has no lease.
//!
//! A publish that must wait stays in the channel's held frames, with all that follows it. It is checked and routed only
//! when it goes on, so the catalog of that time decides.

use std::time::Duration;

use super::held::HeldFrames;
use crate::{
    amqp::{ContentHeader, Frame, FrameKind, MethodId, Properties, method::BasicPublish},
    catalog::{LEASE_WAIT_MAX, WithoutLease},
    model::Timestamp,
    protocol::amqp091::{ConnectionState, Context},
    routing::Copies,
};

/// The publishes in the socket have waited as long as those that were read. This is the time to read and refuse them.
const REFUSAL_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct PublishGate {
    /// The first held frame is a publish that has had to wait for the node's lease.
    awaits_lease: bool,
    lease_wait: LeaseWait,
}

/// How long the publishes that await an answer have waited for a lease.
#[derive(Clone, Copy, Default)]
enum LeaseWait {
    #[default]
    None,
    Until(Timestamp),
    RefusingUntil(Timestamp),
}

/// What the gate needs to know about its channel.
#[derive(Clone, Copy)]
pub(super) struct GatedChannel {
    pub(super) is_open: bool,
    /// A message is half received, so a publish would be out of place.
    pub(super) expects_content: bool,
    /// The channel is in confirm mode or in a transaction.
    pub(super) awaits_answers: bool,
    pub(super) is_abandoned: bool,
    pub(super) outlasts_client: bool,
}

/// What to do with a channel's first held frame.
pub(super) enum Verdict {
    Pass,
    Alarm(&'static str),
    AwaitLease,
    /// The routing keys in the content header decide, and that frame has not come yet.
    AwaitHeader,
    Refuse,
}

/// Whether the gate must look at this frame. Only publishes are held up, so that consumers can go on making room.
#[inline]
pub(super) fn stops(frame: Frame<'_>, context: &Context) -> bool {
    context.gates_publishes && frame.kind == FrameKind::Method && MethodId::of(frame.payload) == BasicPublish::ID
}

impl PublishGate {
    pub(super) fn awaits_lease(&self) -> bool {
        self.awaits_lease
    }

    pub(super) fn decide(
        &mut self,
        held: &HeldFrames,
        channel: GatedChannel,
        connection: &mut ConnectionState,
        context: &Context,
    ) -> Verdict {
        if context.has_lease {
            self.lease_wait = LeaseWait::None;
        }
        let verdict = if context.gates_publishes && channel.is_open {
            self.decide_while_gated(held, channel, connection, context)
        } else {
            Verdict::Pass
        };
        if !matches!(verdict, Verdict::Alarm(_)) {
            self.awaits_lease = matches!(verdict, Verdict::AwaitLease);
        }
        verdict
    }

    fn decide_while_gated(
        &mut self,
        held: &HeldFrames,
        channel: GatedChannel,
        connection: &mut ConnectionState,
        context: &Context,
    ) -> Verdict {
        let (frame, header) = held.first_two();
        if !stops(frame, context) {
            return Verdict::Pass;
        }
        // With a lease, the frames that outlast their client would have been carried out before the alarm.
        if let Some(reason) = context.alarm
            && !channel.outlasts_client
        {
            return Verdict::Alarm(reason);
        }
        // A frame that is out of place or malformed passes, and so gets its error at once.
        if context.has_lease || channel.expects_content {
            return Verdict::Pass;
        }
        let Some(Ok(publish)) = BasicPublish::decode(frame.payload) else { return Verdict::Pass };
        let Some(header) = header else {
            return if channel.is_abandoned { Verdict::Pass } else { Verdict::AwaitHeader };
        };
        let Ok(vhost) = context.catalog.vhost(&connection.vhost) else { return Verdict::Pass };
        match vhost.without_lease(publish.exchange, publish.routing_key, &copies_in(header).keys) {
            WithoutLease::Send => Verdict::Pass,
            WithoutLease::SendUnconfirmed if channel.awaits_answers => Verdict::Refuse,
            WithoutLease::SendUnconfirmed => Verdict::Pass,
            // A client that has gone would never learn of a refusal.
            WithoutLease::Hold if channel.awaits_answers && !channel.is_abandoned => {
                self.wait_or_refuse(connection, context.now)
            }
            WithoutLease::Hold => Verdict::AwaitLease,
        }
    }

    fn wait_or_refuse(&mut self, connection: &mut ConnectionState, now: Timestamp) -> Verdict {
        self.lease_wait = match self.lease_wait {
            LeaseWait::Until(end) if end <= now => LeaseWait::RefusingUntil(now + REFUSAL_TIME),
            LeaseWait::Until(end) | LeaseWait::RefusingUntil(end) if now < end => self.lease_wait,
            _ => LeaseWait::Until(now + LEASE_WAIT_MAX),
        };
        let LeaseWait::Until(end) = self.lease_wait else { return Verdict::Refuse };
        connection.refusal_at = Some(connection.refusal_at.map_or(end, |earlier| earlier.min(end)));
        Verdict::AwaitLease
    }
}

/// A bad content header gives no copies here. It fails when its message is published.
fn copies_in(frame: Frame<'_>) -> Copies<'_> {
    let header = ContentHeader::decode(frame.payload).ok().filter(|_| frame.kind == FrameKind::Header);
    let headers = header.and_then(|header| Properties::decode(header.properties).ok()?.headers);
    Copies::of(headers.unwrap_or_default()).unwrap_or_default()
}
