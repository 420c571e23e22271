//! Decides whether a channel may take its next publish during an alarm, or while its node has no lease.
//!
//! A publish that must wait stays in the channel's held frames, with all that follows it. It is checked and routed only
//! when it goes on, so the catalog of that time decides. In a cluster, an alarm holds up only the publishes whose queues
//! need the unhealthy node, so the gate routes each one on trial.

use std::time::Duration;

use super::{extension, held::HeldFrames};
use crate::{
    amqp::{ContentHeader, Frame, FrameKind, MethodId, Properties, method::BasicPublish},
    catalog::{LEASE_WAIT_MAX, WithoutLease},
    endpoint::Publish,
    model::Timestamp,
    protocol::amqp091::{ConnectionState, Context},
    routing::Copies,
};

/// The publishes in the socket have waited as long as those that were read. This is the time to read and refuse them.
const REFUSAL_TIME: Duration = Duration::from_secs(1);
/// In a cluster a blocked publish is routed again this often, since its bindings and its queues' replicas may change.
const ALARM_RETRY_DELAY: Duration = Duration::from_secs(1);
/// In a cluster an alarm holds up a settlement for this long. The publishes before it then go through: the settlement
/// must not overtake them, as the client may rely on their order.
const SETTLEMENT_WAIT_MAX: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct PublishGate {
    /// The first held frame is a publish that has had to wait for the node's lease.
    awaits_lease: bool,
    lease_wait: RefusalTimer,
    /// This runs while blocked publishes keep the broker from reading a client that has messages to settle.
    unread_wait: RefusalTimer,
    settlement_wait: SettlementWait,
}

/// How long a settlement has waited behind publishes that an alarm blocks.
#[derive(Clone, Copy, Default)]
enum SettlementWait {
    #[default]
    None,
    Until(Timestamp),
    /// The frames that are held at this time go through, as far as the last settlement.
    EndedAt(Timestamp),
}

/// How long the publishes that await an answer have waited.
#[derive(Clone, Copy, Default)]
enum RefusalTimer {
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
    pub(super) is_confirming: bool,
    pub(super) has_deliveries: bool,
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

/// Whether the gate must look at this frame. Only messages are held up, so that consumers can go on making room.
#[inline]
pub(super) fn stops(frame: Frame<'_>, context: &Context) -> bool {
    context.gates_publishes
        && frame.kind == FrameKind::Method
        && MethodId::of(frame.payload) == BasicPublish::ID
        && !extension::begins_with(frame)
}

/// Gives the reason if the first held frame, which there must be, is a publish that an alarm blocks.
pub(super) fn alarm_for(held: &HeldFrames, connection: &ConnectionState, context: &Context) -> Option<&'static str> {
    let (frame, header) = held.first_two();
    if !stops(frame, context) || !context.health.has_any_alarm() {
        return None;
    }
    if let Some(reason) = context.health.blocks_all(&context.catalog) {
        return Some(reason);
    }
    let method = BasicPublish::decode(frame.payload)?.ok()?;
    let header = ContentHeader::decode(header.filter(|header| header.kind == FrameKind::Header)?.payload).ok()?;
    let properties = Properties::decode(header.properties).ok()?;
    let publish = Publish::new(method.exchange, method.routing_key, &properties, header.properties).ok()?;
    let queues = publish.route_unchecked(context.catalog.vhost(&connection.vhost).ok()?, context.outbox.publishes());
    context.health.blocks(&queues, &context.catalog)
}

/// Call it when a publish stays blocked by an alarm.
pub(in crate::protocol::amqp091) fn retry_after_alarm(connection: &mut ConnectionState, context: &Context) {
    if context.catalog.cluster.is_some() {
        connection.retry_publishes_by(context.now + ALARM_RETRY_DELAY);
    }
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
            self.lease_wait = RefusalTimer::None;
        }
        let verdict = if context.gates_publishes && channel.is_open {
            self.decide_while_gated(held, channel, connection, context)
        } else {
            Verdict::Pass
        };
        if !matches!(verdict, Verdict::Alarm(_)) {
            self.awaits_lease = matches!(verdict, Verdict::AwaitLease);
            if let SettlementWait::Until(_) = self.settlement_wait {
                self.settlement_wait = SettlementWait::None;
            }
            if let RefusalTimer::Until(_) = self.unread_wait {
                self.unread_wait = RefusalTimer::None;
            }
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
        if !channel.outlasts_client
            && let Some(reason) = alarm_for(held, connection, context)
        {
            let must_settle = self.has_settlement_waited_enough(held, channel, context);
            if !must_settle {
                let must_refuse = self.has_left_input_unread_enough(channel, connection, context);
                return if must_refuse { Verdict::Refuse } else { Verdict::Alarm(reason) };
            }
        }
        // A frame that is out of place or malformed passes, and so gets its error at once.
        if channel.expects_content {
            return Verdict::Pass;
        }
        let Some(Ok(publish)) = BasicPublish::decode(frame.payload) else { return Verdict::Pass };
        let Some(header) = header else {
            return if channel.is_abandoned { Verdict::Pass } else { Verdict::AwaitHeader };
        };
        if context.has_lease {
            return Verdict::Pass;
        }
        let Ok(vhost) = context.catalog.vhost(&connection.vhost) else { return Verdict::Pass };
        match vhost.without_lease(publish.exchange, publish.routing_key, &copies_in(header).keys) {
            WithoutLease::Send => Verdict::Pass,
            WithoutLease::SendUnconfirmed if channel.awaits_answers => Verdict::Refuse,
            WithoutLease::SendUnconfirmed => Verdict::Pass,
            // A client that has gone would never learn of a refusal.
            WithoutLease::Hold if channel.awaits_answers && !channel.is_abandoned => {
                let is_over = self.lease_wait.run(connection, context.now);
                if is_over { Verdict::Refuse } else { Verdict::AwaitLease }
            }
            WithoutLease::Hold => Verdict::AwaitLease,
        }
    }

    fn has_settlement_waited_enough(&mut self, held: &HeldFrames, channel: GatedChannel, context: &Context) -> bool {
        let (now, blocks_all) = (context.now, context.health.blocks_all(&context.catalog).is_some());
        let waits = !blocks_all && channel.has_deliveries && held.has_settlement();
        self.settlement_wait = match self.settlement_wait {
            _ if !waits => SettlementWait::None,
            SettlementWait::Until(end) if end <= now => SettlementWait::EndedAt(now),
            SettlementWait::Until(_) => self.settlement_wait,
            SettlementWait::EndedAt(end) if end == now => self.settlement_wait,
            SettlementWait::None | SettlementWait::EndedAt(_) => SettlementWait::Until(now + SETTLEMENT_WAIT_MAX),
        };
        matches!(self.settlement_wait, SettlementWait::EndedAt(_))
    }

    /// The client's settlements may be in the socket, behind more publishes than can be held. Only nacks reach them.
    fn has_left_input_unread_enough(
        &mut self,
        channel: GatedChannel,
        connection: &mut ConnectionState,
        context: &Context,
    ) -> bool {
        let may_refuse = channel.is_confirming && !channel.is_abandoned && !channel.expects_content;
        let is_refusing = matches!(self.unread_wait, RefusalTimer::RefusingUntil(end) if context.now < end);
        let may_hide_settlements = connection.holds_too_much() && connection.reservations.usage().unacked_runs > 0;
        if !may_refuse
            || !(is_refusing || may_hide_settlements)
            || context.health.blocks_all(&context.catalog).is_some()
        {
            self.unread_wait = RefusalTimer::None;
            return false;
        }
        self.unread_wait.run(connection, context.now)
    }
}

impl RefusalTimer {
    /// Starts or continues the wait. Returns whether the publish is to be refused now.
    fn run(&mut self, connection: &mut ConnectionState, now: Timestamp) -> bool {
        *self = match *self {
            Self::Until(end) if end <= now => Self::RefusingUntil(now + REFUSAL_TIME),
            Self::Until(end) | Self::RefusingUntil(end) if now < end => *self,
            _ => Self::Until(now + LEASE_WAIT_MAX),
        };
        let Self::Until(end) = *self else { return true };
        connection.retry_publishes_by(end);
        false
    }
}

/// A bad content header gives no copies here. It fails when its message is published.
fn copies_in(frame: Frame<'_>) -> Copies<'_> {
    let header = ContentHeader::decode(frame.payload).ok().filter(|_| frame.kind == FrameKind::Header);
    let headers = header.and_then(|header| Properties::decode(header.properties).ok()?.headers);
    Copies::of(headers.unwrap_or_default()).unwrap_or_default()
}
