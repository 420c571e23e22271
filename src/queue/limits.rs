//! Expiry and length limits. As in RabbitMQ, both act only at the front of a queue, and only on ready messages.

use super::{Context, DeathReason, dead_letters::DeadLetters, level::Front, levels::Levels, messages::Messages};
use crate::{catalog::QueueSettings, model::Timestamp};

/// Gives up the messages at the front that expire before `cutoff`. Returns false if it has to wait for a load, or has
/// run out of budget.
pub(super) fn drop_expired(
    cutoff: Timestamp,
    messages: &mut Messages,
    dead_letters: &mut DeadLetters,
    settings: &QueueSettings,
    context: &mut Context<'_>,
) -> bool {
    let mut is_done = true;
    for index in 0..messages.levels.all().len() {
        while let level = &mut messages.levels.all_mut()[index]
            && level.ready() > 0
            && level.front_expiry().is_none_or(|expiry| expiry < cutoff)
        {
            level.set_front_expiry(None);
            let Some(front) = level.front(Front::Oldest, context.store) else {
                is_done = false;
                break;
            };
            let first_expiry = front.lifetime.expiry_of(front.run.first_entry());
            if first_expiry >= cutoff {
                level.set_front_expiry(Some(first_expiry));
            } else if context.budget == 0 {
                return false;
            } else {
                let expiries = front.run.entries().map(|entry| front.lifetime.expiry_of(entry));
                let count = expiries.take(context.budget).take_while(|expiry| *expiry < cutoff).count();
                context.budget -= count;
                let positions = level.take(Front::Oldest, count as u32);
                dead_letters.add(positions, DeathReason::Expired, messages, settings, context);
            }
        }
    }
    is_done
}

pub(super) fn next_expiry(levels: &Levels) -> Timestamp {
    let waiting = levels.all().iter().filter(|level| level.ready() > 0);
    waiting.filter_map(|level| level.front_expiry()).min().unwrap_or(Timestamp::NEVER)
}

/// Whether one more message with a body of this size would be over a limit.
pub(super) fn is_full(body_size: u64, messages: &Messages, settings: &QueueSettings) -> bool {
    let (count, bytes) = messages.role().proposed().map_or((0, 0), |proposed| (proposed.messages, proposed.body_size));
    settings.max_length.is_some_and(|limit| messages.levels.ready() + count >= limit)
        || settings.max_length_bytes.is_some_and(|limit| messages.levels.ready_bytes() + bytes + body_size > limit)
}

/// Gives up the oldest messages until the queue is within its limits. The `claimed` ones do not count, as consumers have
/// asked for credit to take them. Returns false if it has to wait for a load, or has run out of budget.
pub(super) fn drop_overflow(
    claimed: u64,
    messages: &mut Messages,
    dead_letters: &mut DeadLetters,
    settings: &QueueSettings,
    context: &mut Context<'_>,
) -> bool {
    loop {
        let levels = &mut messages.levels;
        let unclaimed = levels.ready().saturating_sub(claimed);
        let excess = settings.max_length.map_or(0, |limit| unclaimed.saturating_sub(limit));
        let bytes_over =
            |levels: &Levels| settings.max_length_bytes.map_or(0, |limit| levels.ready_bytes().saturating_sub(limit));
        // The excess may be only an error in the estimate for paged-out messages.
        if bytes_over(levels) > 0 && !levels.all_mut().iter_mut().all(|level| level.correct_ready_bytes(context.store))
        {
            return false;
        }
        let excess_bytes = bytes_over(levels);
        let is_over_limit = unclaimed > 0 && (excess > 0 || excess_bytes > 0);
        let Some(level) = levels.first(Front::Oldest).filter(|_| is_over_limit) else { return true };
        if context.budget == 0 {
            // A policy can put a long backlog far over its limit at once.
            return false;
        }
        let Some(front) = level.front(Front::Oldest, context.store) else { return false };
        let (mut count, mut bytes) = (0, 0);
        for entry in front.run.entries() {
            if count >= excess && bytes >= excess_bytes {
                break;
            }
            count += 1;
            bytes += entry.message.body_size();
        }
        context.budget = context.budget.saturating_sub(count as usize);
        let positions = level.take(Front::Oldest, count as u32);
        dead_letters.add(positions, DeathReason::Overflow, messages, settings, context);
    }
}
