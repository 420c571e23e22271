//! The work of a queue that has delayed messages, retries or de-duplication keys. Other queues do not have this.

use super::{
    Context,
    dead_letters::{DeadLetters, SourceQueue},
    dedup,
    delays::{DelayedCalls, Delays},
    levels::Levels,
    messages::Messages,
    role::Role,
};
use crate::model::Timestamp;

/// Only a local queue or a leader has this. It counts from when it took the queue over.
pub(super) struct Timers {
    pub(super) delays: Delays,
    pub(super) calls: DelayedCalls,
    /// This many publishes had a due time that the queue could not use.
    pub(super) ignored_delays: u64,
    pub(super) duplicates: u64,
}

impl Timers {
    pub(super) fn get_or_add<'a>(timers: &'a mut Option<Box<Self>>, levels: &Levels) -> &'a mut Self {
        timers.get_or_insert_with(|| {
            let delays = Delays::of(levels);
            Box::new(Self { delays, calls: DelayedCalls::default(), ignored_delays: 0, duplicates: 0 })
        })
    }

    /// Call it at the start of a dispatch. Unless it `may_move`, every message stays in its log. Returns when to call it
    /// again, if no dispatch comes before.
    #[inline(never)]
    pub(super) fn serve(
        &mut self,
        may_move: bool,
        messages: &mut Messages,
        dead_letters: &mut DeadLetters,
        source: SourceQueue<'_>,
        context: &mut Context<'_>,
    ) -> Timestamp {
        debug_assert!(!matches!(messages.role(), Role::Follower), "a follower has no timers");
        context.store.has_due_times = true;
        let (delays, settings) = (&mut self.delays, source.settings);
        delays.poll(messages, context);
        let mut resume_at = dedup::commit_keys(messages, settings, context);
        resume_at = resume_at.min(self.calls.answer(delays, may_move, messages, settings, context));
        resume_at = resume_at.min(requeue_retries(&mut messages.levels, context));
        if may_move {
            resume_at = resume_at.min(if settings.is_of_delayed_exchange {
                delays.forward(dead_letters, &mut messages.levels, source, context)
            } else {
                delays.release(messages, settings, context)
            });
            if messages.may_have_internal_logs(context) {
                resume_at = resume_at.min(delays.take_surplus_retries(messages, context));
            }
            resume_at = resume_at.min(delays.sort(messages, context));
        }
        resume_at.min(delays.end_moves(messages, context))
    }
}

/// Makes the messages ready whose wait for a retry is over. Returns when the next one's is.
fn requeue_retries(levels: &mut Levels, context: &mut Context<'_>) -> Timestamp {
    let time = context.wall_clock();
    for level in levels.all_mut() {
        while context.budget > 0
            && let Some(positions) = level.retries.as_mut().and_then(|retries| retries.take_due(time))
        {
            context.budget -= 1;
            level.requeue(positions);
        }
    }
    levels.first_retry().map_or(Timestamp::NEVER, |time| context.own_time(time))
}
