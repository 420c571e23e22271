//! Decides where a published message goes in a queue that is not plain: to a priority, to the delay logs, or nowhere.

use std::{mem, time::Duration};

use super::{
    Context, DropReason,
    dedup::{self, HashedKey, KeyKind, Verdict},
    delays::{Delays, with_due},
    messages::Messages,
    role::Role,
    timers::Timers,
};
use crate::{
    catalog::QueueSettings,
    mail::ConfirmTo,
    model::{DELAY_MAX, Delay, Envelope, Flags, MessageCow, MessageView, PackedRun, QueueKind, Timestamp},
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
        let key = dedup::key_of(message, self.messages, self.settings, context);
        let extra = self.check_key(key, message, confirm_to, context)?;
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
        self.take_key(extra, queue.stores(message.view().is_persistent()));
        if let Some(due) = due {
            let delays = &mut Timers::get_or_add(self.timers, &self.messages.levels).delays;
            return delays.add(message.view(), due, extra, self.messages, context);
        }
        let _for_later_queues;
        if queue.kind() == QueueKind::Quorum && !message.view().is_persistent() {
            let persistent = context.store.made_persistent(message.view());
            // A clone tells the log that other queues will get the message too.
            _for_later_queues = message.view().owner().is_some_and(|it| it.clones() > 0).then(|| persistent.clone());
            message = MessageCow::Owned(persistent);
        }
        let view = message.view();
        let priority = priority_of(view.envelope(), self.settings);
        if view.flags().contains(Flags::ASKS_FOR_DELAY) {
            self.messages.append(
                LogId::of_priority(priority),
                with_due(view.parts(), None, &mut Vec::new()),
                extra,
                context,
            );
        } else if extra == Extra::None {
            self.messages.enqueue(priority, message, context);
        } else {
            self.messages.append(LogId::of_priority(priority), message, extra, context);
        }
    }

    /// Takes messages that ask for no delay into a local queue whose only rule is de-duplication. The lookups of their
    /// keys overlap, and transient messages are appended as runs.
    pub(super) fn enqueue_run(&mut self, run: PackedRun<'_>, confirm_to: ConfirmTo, context: &mut Context<'_>) {
        let keys: Vec<_> = run.messages().map(|it| dedup::key_of(it, self.messages, self.settings, context)).collect();
        let is_stored = self.messages.levels.queue().stores(run.flags().contains(Flags::PERSISTENT));
        let (mut rest, mut accepted) = (run, 0);
        for ((index, message), key) in (0..).zip(run.messages()).zip(keys) {
            match self.check_key(key, message, confirm_to.later(index), context) {
                Some(extra) if is_stored => {
                    self.enqueue(MessageCow::Borrowed(message), Accepted { due: None, extra }, context);
                }
                Some(extra) => {
                    self.take_key(extra, false);
                    accepted += 1;
                }
                None if is_stored => {}
                None => {
                    self.messages.enqueue_run(rest.split_off_front(mem::take(&mut accepted)), context);
                    rest.split_off_front(1);
                }
            }
        }
        self.messages.enqueue_run(rest.split_off_front(accepted), context);
    }

    /// Works like [`check`](Self::check), and gives what the message's record needs.
    #[inline]
    fn check_key(
        &mut self,
        key: Option<HashedKey>,
        message: MessageView<'_>,
        confirm_to: ConfirmTo,
        context: &mut Context<'_>,
    ) -> Option<Extra> {
        let Some(key) = key else { return Some(Extra::None) };
        match dedup::check(key, message, confirm_to, self.messages, self.settings, context) {
            Verdict::New => return Some(Extra::Key(key.key)),
            Verdict::Duplicate => self.timers().duplicates += 1,
            Verdict::NoRoom => {
                context.outbox.refuse(confirm_to);
                context.count_drops(self.messages.levels.queue(), DropReason::DedupKeysFull, 1);
            }
        }
        None
    }

    #[inline]
    fn take_key(&mut self, extra: Extra, is_stored: bool) {
        if let Extra::Key(key) = extra {
            // The timers commit the key.
            self.timers();
            self.messages.keys.get_or_insert_default().add(key, KeyKind::of(is_stored));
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
        if due.since(now) > DELAY_MAX + Duration::from_millis(1) {
            self.timers().ignored_delays += 1;
            return None;
        }
        // A message whose time has come must not overtake those with the same time that the queue still holds, or that
        // a crash would have it hold again.
        let delays = self.timers.as_ref().map(|timers| &timers.delays);
        let is_behind = |it: &Delays| it.has_moves_in_flight() || it.first_time().is_some_and(|first| first <= due);
        (due > now || delays.is_some_and(is_behind)).then_some(due)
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
