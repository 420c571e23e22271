//! Turns acks, nacks and recovers into settlements of the channel's endpoint.

use super::state::ChannelState;
use crate::{
    amqp::{Exception, ReplyCode},
    endpoint::Run,
    mail::Outcome,
    model::Timestamp,
    protocol::amqp091::{ConnectionState, Context},
};

pub(super) fn outcome_of_nack(requeue: bool) -> Outcome {
    if requeue { Outcome::Nacked } else { Outcome::Rejected }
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
    let Some(run) = channel.endpoint.unacked_mut().take(tag) else { return false };
    settle_run(run, outcome, channel, context);
    true
}

fn settle_through(tag: u64, outcome: Outcome, channel: &mut ChannelState, context: &mut Context) -> bool {
    if tag != 0 && !channel.endpoint.unacked().contains(tag) {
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

/// Fails if a delivery has been unacknowledged for too long. An acknowledgement counts only once it is committed.
pub(super) fn check_deadlines(
    channel: &ChannelState,
    connection: &mut ConnectionState,
    now: Timestamp,
) -> Result<(), Exception> {
    let runs = channel.endpoint.unacked().iter().chain(channel.uncommitted_runs());
    let Some(deadline) = runs.map(Run::deadline).min() else { return Ok(()) };
    if deadline > now {
        connection.check_acks_by(deadline);
        return Ok(());
    }
    Err(ReplyCode::PreconditionFailed.because(format_args!(
        "delivery acknowledgement on channel {} timed out; x-consumer-timeout or --consumer-timeout sets the limit",
        channel.number()
    )))
}
