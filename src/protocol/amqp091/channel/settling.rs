//! Turns acks, nacks and recovers into settlements of the channel's endpoint.

use super::state::ChannelState;
use crate::{
    amqp::{Exception, FRAME_OVERHEAD, Frame, FrameKind, ReplyCode, method::BasicAck},
    endpoint::Run,
    mail::Outcome,
    model::Timestamp,
    protocol::amqp091::{ConnectionState, Context},
};

const ACK_SIZE: usize = 13;
/// This bounds the frames that are looked at in vain if a tag is unknown.
const ACKS_IN_A_ROW_MAX: u32 = 256;

pub(super) fn outcome_of_nack(requeue: bool) -> Outcome {
    if requeue { Outcome::Nacked } else { Outcome::Rejected }
}

pub(super) fn outcome_of_reject(requeue: bool) -> Outcome {
    if requeue { Outcome::Failed } else { Outcome::Rejected }
}

/// Returns false if no unacknowledged delivery has this tag. With `multiple`, the tag 0 stands for all of them.
#[inline]
pub(super) fn settle(
    tag: u64,
    multiple: bool,
    outcome: Outcome,
    channel: &mut ChannelState,
    context: &mut Context,
) -> bool {
    if multiple {
        return settle_through(tag, outcome, channel, context);
    }
    let Some(run) = channel.endpoint.unacked_mut().take(tag, 1) else { return false };
    settle_run(run, outcome, channel, context);
    true
}

/// Acknowledges `tag`, together with the acks at the start of `input` that go on from it one by one. Most clients send
/// one for each delivery. Returns false, and takes nothing, if `tag` is unknown.
#[inline]
pub(super) fn ack_in_a_row(tag: u64, input: &mut &[u8], channel: &mut ChannelState, context: &mut Context) -> bool {
    let (mut count, mut rest) = (1, *input);
    while count < ACKS_IN_A_ROW_MAX
        && let Ok(Some(Frame { kind: FrameKind::Method, channel: number, payload })) = Frame::take(&mut rest, ACK_SIZE)
        && let Some(Ok(BasicAck { delivery_tag, multiple: false })) = BasicAck::decode(payload)
        && number == channel.number()
        && delivery_tag.checked_sub(tag) == Some(count.into())
    {
        count += 1;
    }
    let mut settled = 0;
    while settled < count
        && let Some(run) = channel.endpoint.unacked_mut().take(tag + u64::from(settled), count - settled)
    {
        settled += run.count();
        settle_run(run, Outcome::Acked, channel, context);
    }
    *input = &input[settled.saturating_sub(1) as usize * (ACK_SIZE + FRAME_OVERHEAD)..];
    settled > 0
}

fn settle_through(tag: u64, outcome: Outcome, channel: &mut ChannelState, context: &mut Context) -> bool {
    if tag != 0 && channel.endpoint.unacked().get(tag).is_none() {
        return false;
    }
    let last_tag = if tag == 0 { u64::MAX } else { tag };
    while let Some(run) = channel.endpoint.unacked_mut().take_oldest(last_tag) {
        settle_run(run, outcome, channel, context);
    }
    true
}

#[inline]
fn settle_run(run: Run, outcome: Outcome, channel: &mut ChannelState, context: &mut Context) {
    if let Some(transaction) = &mut channel.transaction {
        transaction.hold_settlement(run, outcome);
    } else {
        channel.counters.note_settlement(&run, outcome);
        channel.endpoint.settle(run, outcome, &mut context.outbox);
    }
}

pub(super) fn recover(requeue: bool, channel: &mut ChannelState, context: &mut Context) -> Result<(), Exception> {
    if !requeue {
        return Err(ReplyCode::NotImplemented.because("requeue=false"));
    }
    channel.endpoint.requeue_all(&mut context.outbox);
    Ok(())
}

/// Returns the deliveries whose ack time-out has passed. An acknowledgement counts only once it is committed.
pub(super) fn time_out(channel: &mut ChannelState, connection: &ConnectionState, context: &mut Context) {
    let uncommitted = channel.transaction.iter_mut().flat_map(|transaction| transaction.runs_mut());
    let runs = channel.endpoint.time_out(uncommitted, context.now, &mut context.outbox);
    for runs in runs.chunk_by(|one, next| one.queue() == next.queue()) {
        let Some(queue) = context.catalog.queue(runs[0].queue()) else { continue };
        let (peer, vhost, queue) = (connection.addresses.peer, &queue.spec.vhost, &queue.spec.name);
        let count: u64 = runs.iter().map(|run| u64::from(run.count())).sum();
        tracing::warn!(%peer, channel = channel.number(), ?vhost, ?queue, count, "deliveries have timed out");
    }
}

/// Fails if a consumer time-out has passed. Call it after [`time_out`].
pub(super) fn check_deadlines(
    channel: &ChannelState,
    connection: &mut ConnectionState,
    now: Timestamp,
) -> Result<(), Exception> {
    let runs = channel.endpoint.unacked().iter().chain(channel.uncommitted_runs());
    let Some(deadline) = runs.filter_map(Run::deadline).min() else { return Ok(()) };
    if deadline > now {
        connection.check_acks_by(deadline);
        return Ok(());
    }
    Err(ReplyCode::PreconditionFailed.because(format_args!(
        "delivery acknowledgement on channel {} timed out; x-consumer-timeout or --consumer-timeout sets the limit",
        channel.number()
    )))
}
