//! Decides whether a channel may take its next publish under the quotas of its vhost and its user.
//!
//! On a connection with a quota every publish is held first. The gate then charges a batch of them at once, exactly as
//! they are, and they go on when their turn has come. Frames keep their order, and none is refused or dropped.

use std::{mem, time::Duration};

use super::{
    extension,
    gate::GatedChannel,
    held::{HeldFrames, is_settlement},
};
use crate::{
    amqp::{
        ContentHeader, Frame, FrameKind, MethodId,
        method::{BasicAck, BasicPublish},
    },
    catalog::{Action, Amount, Quota, Resource, Waiter},
    model::Timestamp,
    protocol::amqp091::{ConnectionState, Context, throttle::Throttle},
};

/// A blocked channel looks this often whether there is room again.
pub(in crate::protocol::amqp091) const BLOCKED_RETRY_DELAY: Duration = Duration::from_millis(50);
/// Each waiting channel adds this to the others' delays, so that together they look at most 4,000 times a second.
const DELAY_PER_WAITER: Duration = Duration::from_micros(250);
/// Blocked publishes hold up a settlement for this long, and then go through. The settlement makes room, but it must not
/// overtake them, as the client may rely on their order.
const SETTLEMENT_WAIT_MAX: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct QuotaGate {
    waiter: Option<Waiter>,
    /// The publishes that have been charged go on at this time.
    turn_at: Timestamp,
    /// Blocked publishes have held up a settlement since this time.
    settlement_waits_since: Option<Timestamp>,
}

/// Whether the gate must look at this frame. Call it for each frame that comes.
#[inline]
pub(super) fn stops(frame: Frame<'_>, connection: &mut ConnectionState) -> bool {
    let Some(throttle) = &mut connection.throttle else { return false };
    if is_settlement(frame) {
        throttle.note_settlement(is_ack(frame));
    }
    is_publish(frame)
}

impl QuotaGate {
    pub(super) fn is_waiting(&self) -> bool {
        self.waiter.is_some()
    }

    /// Returns whether the first held frame, which there must be, may go on now.
    #[inline]
    pub(super) fn admits(
        &mut self,
        held: &mut HeldFrames,
        channel: GatedChannel,
        connection: &mut ConnectionState,
        context: &Context,
    ) -> bool {
        let Some(mut throttle) = connection.throttle.take() else { return true };
        self.waiter = self.decide(held, channel, &mut throttle, connection, context);
        connection.throttle = Some(throttle);
        // A publish whose size is not known yet waits for its header, unless that will never come.
        !self.is_waiting() && (held.paid_end > 0 || channel.is_abandoned || !is_gated(held, channel))
    }

    /// Returns the channel's place among the waiting ones, if it must wait.
    fn decide(
        &mut self,
        held: &mut HeldFrames,
        channel: GatedChannel,
        throttle: &mut Throttle,
        connection: &mut ConnectionState,
        context: &Context,
    ) -> Option<Waiter> {
        let (now, deadline, body_size_max) = (context.now, connection.quota_deadline, context.settings.body_size_max);
        // Publishes that may not wait are still charged.
        let may_wait = now < deadline && channel.is_open;
        if held.paid_end > 0 {
            let waiter = self.waiter.take().filter(|_| may_wait && now < self.turn_at)?;
            throttle.retry_by(self.turn_at.min(deadline));
            return Some(waiter);
        }
        if !is_gated(held, channel) || held.first_two().1.is_none() {
            return None;
        }
        self.waiter = None;
        if !is_permitted(held.first_two().0, connection) {
            // It is about to be refused. If it were charged, a user who may only read could hold up the publishers.
            (_, held.paid_end) = next_batch(held, Amount::default(), usize::MAX, body_size_max);
            return None;
        }
        if may_wait
            && let Some((waiter, time)) = wait_for_room(held, channel, throttle, connection, now)
            && !self.lets_settlement_through(held, channel, throttle, connection, context)
        {
            throttle.retry_by(deadline.min(time + DELAY_PER_WAITER.saturating_mul(waiter.count() as u32)));
            return Some(waiter);
        }
        self.settlement_waits_since = None;
        let end_max = if held.exempt_end > 0 { held.exempt_end } else { usize::MAX };
        let (amount, end) = next_batch(held, throttle.quotas.batch_max(&context.catalog, now), end_max, body_size_max);
        held.paid_end = end;
        let (quota, turn_at) = throttle.quotas.charge(amount, &context.catalog, now).filter(|_| may_wait)?;
        let waiter = quota.add_waiter(now);
        self.turn_at = turn_at;
        throttle.retry_by(turn_at.min(deadline));
        Some(waiter)
    }

    /// Exempts the publishes that have held up a settlement for long enough. Returns whether it has done so.
    fn lets_settlement_through(
        &mut self,
        held: &mut HeldFrames,
        channel: GatedChannel,
        throttle: &mut Throttle,
        connection: &ConnectionState,
        context: &Context,
    ) -> bool {
        let is_held = channel.has_deliveries && held.has_settlement();
        let may_follow = throttle.allowance > 0 && may_hold_up_settlement(channel, connection);
        if !(is_held || may_follow) || throttle.quotas.blocking().is_some_and(Quota::is_rate) {
            self.settlement_waits_since = None;
            return false;
        }
        if context.now.since(*self.settlement_waits_since.get_or_insert(context.now)) < SETTLEMENT_WAIT_MAX {
            return false;
        }
        if is_held {
            held.exempt_end = held.settlements_end();
        } else {
            held.exempt_end = held.len();
            // The last message may be larger than what has been read of it.
            let (amount, _) = next_batch(held, Amount::MAX, usize::MAX, context.settings.body_size_max);
            throttle.allowance = throttle.allowance.saturating_sub(amount.bytes.max(held.len() as u64));
        }
        true
    }
}

/// Whether a settlement that the broker cannot see may depend on the channel's publishes. The client may await their
/// confirms or its commit first, or the settlement may be in the socket, behind more publishes than can be held.
fn may_hold_up_settlement(channel: GatedChannel, connection: &ConnectionState) -> bool {
    connection.reservations.usage().unacked_runs > 0 && (channel.awaits_answers || connection.holds_too_much())
}

/// Returns a place among the waiting channels, and a time to look again, if the vhost has no room for the first publish.
fn wait_for_room(
    held: &mut HeldFrames,
    channel: GatedChannel,
    throttle: &mut Throttle,
    connection: &mut ConnectionState,
    now: Timestamp,
) -> Option<(Waiter, Timestamp)> {
    if held.exempt_end > 0 {
        return None;
    }
    let blocking = throttle.quotas.blocking();
    let (quota, time) = match blocking {
        Some(quota) => (quota, now + BLOCKED_RETRY_DELAY),
        None => throttle.quotas.awaiting_measurement(connection.credit_used as u64, now)?,
    };
    // A worker that answers each delivery with one message adds no more messages than it removes.
    let is_answer = !quota.is_rate()
        && ((channel.has_deliveries && has_ack_after_one_publish(held))
            || (blocking.is_some()
                && may_hold_up_settlement(channel, connection)
                && mem::take(&mut throttle.may_answer)));
    if is_answer {
        // Only the first publish begins before this offset.
        held.exempt_end = 1;
        return None;
    }
    if blocking.is_some() && !(throttle.has_blocked && connection.is_blocked) {
        connection.block(&quota.to_string());
        throttle.has_blocked = true;
    }
    Some((quota.add_waiter(now), time))
}

/// A frame that is out of place is not gated, and so gets its error at once.
fn is_gated(held: &HeldFrames, channel: GatedChannel) -> bool {
    channel.is_open && !channel.expects_content && is_publish(held.first_two().0)
}

fn is_publish(frame: Frame<'_>) -> bool {
    frame.kind == FrameKind::Method && MethodId::of(frame.payload) == BasicPublish::ID && !extension::begins_with(frame)
}

fn is_ack(frame: Frame<'_>) -> bool {
    frame.kind == FrameKind::Method && MethodId::of(frame.payload) == BasicAck::ID
}

fn is_permitted(frame: Frame<'_>, connection: &ConnectionState) -> bool {
    let grants = &connection.grants;
    let may_write_to = |exchange| grants.check(Action::Write, Resource::exchange(&connection.vhost, exchange)).is_ok();
    grants.may_write_anything()
        || matches!(BasicPublish::decode(frame.payload), Some(Ok(publish)) if may_write_to(publish.exchange))
}

fn has_ack_after_one_publish(held: &HeldFrames) -> bool {
    held.frames().skip(1).map(|(_, frame)| frame).take_while(|frame| !is_publish(*frame)).any(is_ack)
}

/// Returns the first publishes that fit in `max` and begin before `end_max`, but at least one, and the offset of the
/// next. The first must have its second frame.
fn next_batch(held: &HeldFrames, max: Amount, end_max: usize, body_size_max: usize) -> (Amount, usize) {
    let (mut frames, mut amount) = (held.frames(), Amount::default());
    while let Some((offset, _)) = frames.find(|(_, frame)| is_publish(*frame)) {
        let Some((_, header)) = frames.next() else { return (amount, offset) };
        let with_it =
            Amount { messages: amount.messages + 1, bytes: amount.bytes + announced_size(header, body_size_max) };
        if offset > 0 && (offset >= end_max || with_it.messages > max.messages || with_it.bytes > max.bytes) {
            return (amount, offset);
        }
        amount = with_it;
    }
    (amount, held.len())
}

/// A message that will be refused for its header costs no bytes.
fn announced_size(frame: Frame<'_>, body_size_max: usize) -> u64 {
    let header = ContentHeader::decode(frame.payload).ok().filter(|_| frame.kind == FrameKind::Header);
    let header = header.filter(|header| header.body_size <= body_size_max as u64);
    header.map_or(0, |header| header.body_size + header.properties.len() as u64)
}
