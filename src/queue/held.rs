//! Mail for clients that waits until the [delivery window](super::delivery_window) covers it.
//!
//! The messages count as handed out meanwhile, so no limit or time to live drops one that a consumer had room for.

use std::collections::VecDeque;

use super::{Context, levels::Levels};
use crate::{
    mail::{Delivery, Event, Reply},
    model::{ChannelAddress, ConsumerId, Message, MessageCow},
};

/// The mail is in order. While any waits, all later mail of these kinds waits too.
#[derive(Default)]
pub(super) struct Held(VecDeque<HeldMail>);

pub(super) struct HeldMail {
    pub(super) to: ChannelAddress,
    /// The position that the window must cover, if the mail has a stored message.
    pub(super) last: Option<u64>,
    pub(super) mail: Mail,
}

pub(super) enum Mail {
    Delivery(Delivery, Vec<Message>),
    /// The answer to a `basic.get`, with what it took of the connection's window.
    Got {
        reply: Reply,
        position: u64,
        no_ack: bool,
        cost: usize,
    },
    CreditReturn {
        slots: u32,
    },
}

impl Held {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returned credit does not name its consumer, so it may be that of any.
    pub(super) fn may_be_for(&self, consumer: ConsumerId) -> bool {
        self.0.iter().any(|held| match &held.mail {
            Mail::Delivery(delivery, _) => delivery.consumer == consumer,
            Mail::Got { .. } => false,
            Mail::CreditReturn { .. } => true,
        })
    }

    #[cold]
    pub(super) fn push(&mut self, mail: HeldMail) {
        self.0.push_back(mail);
    }

    /// The first mail may also wait only for the sync of its own messages.
    pub(super) fn awaits_window(&self, levels: &mut Levels) -> bool {
        self.0.front().and_then(|held| held.last).is_some_and(|last| !levels.holding(last).window.covers(last + 1))
    }

    /// Sends what no longer has to wait.
    pub(super) fn release(&mut self, levels: &mut Levels, Context { outbox, .. }: &mut Context<'_>) {
        let mut is_covered = |last: u64| last < levels.holding(last).deliverable_end();
        while let Some(HeldMail { to, mail, .. }) = self.0.pop_front_if(|held| held.last.is_none_or(&mut is_covered)) {
            match mail {
                Mail::Delivery(delivery, messages) => {
                    outbox.deliver(to, delivery, messages.into_iter().map(MessageCow::Owned))
                }
                Mail::Got { reply, .. } => outbox.reply(to, reply),
                Mail::CreditReturn { slots } => outbox.event(to, Event::CreditReturn { slots }),
            }
        }
        if self.is_empty() {
            *self = Self::default();
        }
    }

    pub(super) fn take(&mut self) -> VecDeque<HeldMail> {
        std::mem::take(&mut self.0)
    }
}
