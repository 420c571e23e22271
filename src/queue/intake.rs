//! Decides where a published message goes in a queue that is not plain: to a priority, to the delay logs, or nowhere.

use std::time::Duration;

use super::{
    Context, DropReason,
    dedup::{self, KeyKind, Verdict},
    delays::with_due,
    messages::Messages,
    role::Role,
    timers::Timers,
};
use crate::{
    catalog::{QueueSettings, TTL_MAX},
    mail::ConfirmTo,
    model::{Delay, Envelope, Flags, MessageCow, MessageView, QueueKind, Timestamp},
    routing::exchange_delay,
    store::{Extra, LogId},
};

/// A quorum queue with no `x-max-priority` has two priorities, and this is the highest of the normal one.
const QUORUM_NORMAL_PRIORITY_MAX: u8 = 4;

pub(super) struct Intake<'a> {
    pub(super) settings: &'a QueueSettings,
    pub(super) messages: &'a mut Messages,
    pub(super) timers: &'a mut Option<Box<Timers>>,
}

/// What is known about a message that the queue takes, unless it is full.
#[derive(Clone, Copy)]
pub(super) struct Accepted {
    /// This is the wall clock's time. `None` means that the message is ready at once.
    pub(super) due: Option<Timestamp>,
    extra: Extra,
}

impl Intake<'_> {
    /// `None` means that the message is a duplicate, or has been refused because there is no room for its key.
    #[inline]
    pub(super) fn check(
        &mut self,
        message: MessageView<'_>,
        confirm_to: ConfirmTo,
        context: &mut Context<'_>,
    ) -> Option<Accepted> {
        let extra = match dedup::check(message, confirm_to, self.messages, self.settings, context) {
            Verdict::NoKey => Extra::None,
            Verdict::New(key) => Extra::Key(key),
            Verdict::Duplicate => {
                self.timers().duplicates += 1;
                return None;
            }
            Verdict::NoRoom => {
                context.outbox.refuse(confirm_to);
                context.count_drops(self.messages.levels.queue(), DropReason::DedupKeysFull, 1);
                return None;
            }
        };
        let due = if self.settings.is_of_delayed_exchange {
            self.due_time_in_exchange(message, context)
        } else if message.flags().contains(Flags::ASKS_FOR_DELAY) {
            self.due_time(message, context)
        } else {
            None
        };
        Some(Accepted { due, extra })
    }

    #[inline]
    pub(super) fn enqueue(&mut self, mut message: MessageCow<'_>, accepted: Accepted, context: &mut Context<'_>) {
        let (queue, Accepted { due, extra }) = (self.messages.levels.queue(), accepted);
        let _for_later_queues;
        if queue.kind() == QueueKind::Quorum && !message.view().is_persistent() {
            let persistent = context.store.made_persistent(message.view());
            // A clone tells the log that other queues will get the message too.
            _for_later_queues = message.view().owner().is_some_and(|it| it.clones() > 0).then(|| persistent.clone());
            message = MessageCow::Owned(persistent);
        }
        let view = message.view();
        if let Extra::Key(key) = extra {
            self.timers();
            self.messages.keys.get_or_insert_default().add(key, KeyKind::of(queue.stores(view.is_persistent())));
        }
        if let Some(due) = due {
            let delays = &mut Timers::get_or_add(self.timers, &self.messages.levels).delays;
            return delays.add(view, due, extra, self.messages, context);
        }
        let priority = priority_of(view.envelope(), self.settings);
        if view.flags().contains(Flags::ASKS_FOR_DELAY) {
            self.messages.append(LogId::of_priority(priority), with_due(view, None, &mut Vec::new()), extra, context);
        } else if extra == Extra::None {
            self.messages.enqueue(priority, message, context);
        } else {
            self.messages.append(LogId::of_priority(priority), message, extra, context);
        }
    }

    fn due_time(&mut self, message: MessageView<'_>, context: &Context<'_>) -> Option<Timestamp> {
        let now = context.wall_clock();
        let due = match message.envelope().delay()? {
            Delay::For(Duration::ZERO) => return None,
            Delay::For(duration) => context.wall_clock_after(duration),
            Delay::Until(time) => time,
            Delay::Invalid => Timestamp::NEVER,
        };
        if matches!(self.messages.role(), Role::Follower) {
            return None;
        }
        if due.since(now) > Duration::from_millis(TTL_MAX + 1) {
            self.timers().ignored_delays += 1;
            return None;
        }
        // A message whose time has come must not overtake those with the same time that the queue still holds.
        let first_held = self.timers.as_ref().and_then(|timers| timers.delays.first_time());
        (due > now || first_held.is_some_and(|first| first <= due)).then_some(due)
    }

    fn due_time_in_exchange(&self, message: MessageView<'_>, context: &Context<'_>) -> Option<Timestamp> {
        let delay = message.properties().headers.and_then(exchange_delay).unwrap_or_default();
        (!matches!(self.messages.role(), Role::Follower)).then(|| context.wall_clock_after(delay))
    }

    fn timers(&mut self) -> &mut Timers {
        Timers::get_or_add(self.timers, &self.messages.levels)
    }
}

#[inline]
pub(super) fn priority_of(envelope: Envelope<'_>, settings: &QueueSettings) -> u8 {
    match settings.max_priority {
        0 if !settings.has_quorum_behaviour || settings.group_by.is_some() => 0,
        0 => u8::from(envelope.priority() > QUORUM_NORMAL_PRIORITY_MAX),
        highest => envelope.priority().min(highest),
    }
}
