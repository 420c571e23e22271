//! Enqueues the messages that go to several of a shard's queues.

use std::vec::Drain;

use smallvec::SmallVec;

use super::table::QueueTable;
use crate::{
    mail::{ConfirmTo, Request},
    model::{Message, MessageCow, QueueAddress},
    queue::Context,
};

/// This many messages stay in the cache while each queue takes them.
const GROUP_MAX: usize = 64;

/// Messages in a row that all go to the same queues.
pub(super) struct Fanout {
    queues: SmallVec<[QueueAddress; 16]>,
    messages: SmallVec<[(Message, ConfirmTo); 4]>,
}

impl Fanout {
    /// `queue` and `confirm_to` are from the publish that was just taken from `requests`. This takes its
    /// `PublishAgain`s, and any following publishes with the same ones.
    pub(super) fn take<'a>(
        queue: QueueAddress,
        confirm_to: ConfirmTo,
        requests: &mut Drain<'_, Request>,
        published: &mut impl Iterator<Item = MessageCow<'a>>,
    ) -> Self {
        let mut next_message = || published.next().expect("a publish comes with its message").into_owned();
        let mut fanout = Self { queues: SmallVec::from_elem(queue, 1), messages: SmallVec::new() };
        while let Some(&Request::PublishAgain(queue)) = requests.as_slice().first() {
            fanout.queues.push(queue);
            requests.next();
        }
        fanout.messages.push((next_message(), confirm_to));
        while fanout.messages.len() < GROUP_MAX
            && let Some(confirm_to) = fanout.match_publish(requests.as_slice())
        {
            requests.nth(fanout.queues.len() - 1);
            fanout.messages.push((next_message(), confirm_to));
        }
        fanout
    }

    #[inline(never)]
    pub(super) fn enqueue(self, table: &mut QueueTable, context: &mut Context<'_>) {
        let has_persistent = self.messages.iter().any(|(message, _)| message.view().is_persistent());
        // The journal has a message only once if its records follow each other. Otherwise each queue takes all the
        // messages at once, which saves looking it up for each.
        let is_stored = self.queues.iter().any(|queue| queue.stores(has_persistent));
        for group in self.messages.chunks(if is_stored { 1 } else { GROUP_MAX }) {
            for &address in &self.queues {
                let Some(queue) = table.get_and_mark_dirty(address, context.catalog, context.now) else {
                    group.iter().for_each(|(_, confirm_to)| table.turn_away(address, *confirm_to, context));
                    continue;
                };
                for (message, confirm_to) in group {
                    queue.enqueue(MessageCow::Owned(message.clone()), *confirm_to, context);
                }
            }
        }
    }

    /// Gives whom the first request confirms to, if it is a publish to exactly these queues.
    fn match_publish(&self, requests: &[Request]) -> Option<ConfirmTo> {
        let [Request::Publish { queue, confirm_to, count: 1 }, rest @ ..] = requests else { return None };
        let others = rest.iter().map_while(|request| match request {
            Request::PublishAgain(queue) => Some(queue),
            _ => None,
        });
        (*queue == self.queues[0] && others.eq(&self.queues[1..])).then_some(*confirm_to)
    }
}
