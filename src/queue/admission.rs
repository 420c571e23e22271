//! Keeps a queue with ordered groups supplied with messages that its clients may have now.

use super::{
    Context, Wanted,
    dead_letters::{DeadLetters, DeathReason},
    dispatcher::Dispatcher,
    groups::Pause,
    level::Front,
    messages::Messages,
};
use crate::catalog::QueueSettings;

/// This many messages are admitted at a time, so that deliveries come in runs.
const BATCH_SIZE: u64 = 256;

pub(super) struct Admission<'a> {
    pub(super) settings: &'a QueueSettings,
    pub(super) messages: &'a mut Messages,
    pub(super) dead_letters: &'a mut DeadLetters,
    pub(super) may_expire: bool,
}

impl Admission<'_> {
    /// Call it before each client's turn. Unless it succeeds, no client may be served yet: a get must not be told that
    /// the queue is empty before the scan has ended.
    #[inline(never)]
    pub(super) fn prepare(&mut self, dispatcher: &Dispatcher, context: &mut Context<'_>) -> Result<(), Pause> {
        let has_get = matches!(dispatcher.getters.waiting.front(), Some((_, Wanted::One { .. })));
        if !has_get && dispatcher.consumers.next().is_none() {
            return Ok(());
        }
        loop {
            self.admit(dispatcher.consumers.asked(), context)?;
            if !self.may_expire || !self.drop_next_if_expired(context)? {
                return Ok(());
            }
        }
    }

    /// Consumers have `claimed` this many messages with their requests for credit. It fails only if no other is ready.
    fn admit(&mut self, claimed: u64, context: &mut Context<'_>) -> Result<(), Pause> {
        let (levels, mut scanned) = (&mut self.messages.levels, Ok(()));
        if levels.deliverable() <= claimed + BATCH_SIZE / 2 {
            for level in levels.all_mut() {
                scanned = scanned.and(level.admit(claimed + BATCH_SIZE, context.store, &mut context.budget));
            }
        }
        if levels.deliverable() > claimed { Ok(()) } else { scanned }
    }

    /// The next message to deliver need not be the oldest, which is the only one that expiry looks at otherwise.
    fn drop_next_if_expired(&mut self, context: &mut Context<'_>) -> Result<bool, Pause> {
        let Some(level) = self.messages.levels.first(Front::Deliverable) else { return Ok(false) };
        let next = level.front(Front::Deliverable, context.store).ok_or(Pause::Load)?;
        if next.unexpired(context.now).next().is_some() {
            return Ok(false);
        }
        context.budget = context.budget.checked_sub(1).ok_or(Pause::Budget)?;
        let positions = level.take(Front::Deliverable, 1);
        self.dead_letters.add(positions, DeathReason::Expired, self.messages, self.settings, context);
        Ok(true)
    }
}
