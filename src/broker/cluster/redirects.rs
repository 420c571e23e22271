//! Passes the requests that still have a converted queue's earlier address to its proxy, on the node that hosted it.
//!
//! Their senders treat the queue as a local one, so they ask only its shard for a receipt. They get one from the proxy
//! too, since a publish is not safe before its commit.

use std::{collections::BTreeMap, mem};

use super::{proxies::Proxies, proxy_consumers::CONVERTED_POSITIONS, proxy_sessions::ProxySessions};
use crate::{
    mail::{Batch, Event, QueueCall, Recipient, Request},
    model::{IdMap, QueueAddress},
    queue::Context,
};

#[derive(Default)]
pub(super) struct Redirects {
    all: IdMap<QueueAddress, Redirect>,
    /// The shard's receipts must cover these queues. Each comes with the number of its last redirected publish, once
    /// the proxy has given it one.
    unconfirmed: BTreeMap<QueueAddress, Option<u64>>,
}

#[derive(Clone, Copy)]
pub(super) struct Redirect {
    pub(super) before: QueueAddress,
    pub(super) after: QueueAddress,
    /// This is the id of the session that took over the node's own clients. Their earlier deliveries end with it.
    pub(super) session: u64,
}

impl Redirects {
    pub(super) fn add(&mut self, redirect: Redirect) {
        self.all.insert(redirect.after, redirect);
    }

    /// Returns whether the queue had a redirect.
    pub(super) fn remove(&mut self, queue: QueueAddress) -> bool {
        self.unconfirmed.remove(&queue);
        self.all.remove(&queue).is_some()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Call it before the proxies take their requests.
    pub(super) fn apply(
        &mut self,
        batch: &mut Batch,
        proxies: &Proxies,
        sessions: &mut ProxySessions,
        context: &mut Context<'_>,
    ) {
        self.unconfirmed.retain(|queue, last| {
            proxies.get(queue.id()).is_some_and(|proxy| proxy.is_unconfirmed(*last.get_or_insert(proxy.published())))
        });
        if self.unconfirmed.is_empty() && !batch.requests.iter().any(|request| self.is_outdated(request)) {
            return;
        }
        for mut request in mem::take(&mut batch.requests) {
            match request {
                Request::Receipt { from, barrier, is_stored } => {
                    self.ask_proxies(Recipient::Channel(from, barrier), is_stored, batch, context);
                }
                Request::DeadLetterReceipt { from, barrier, is_stored } => {
                    self.ask_proxies(Recipient::DeadLetters(from, barrier), is_stored, batch, context);
                }
                Request::TimedOut { queue, consumer, count } if self.is_outdated(&request) => {
                    let Redirect { before, after, session } = self.all[&queue];
                    // The queue's own deliveries are settled without the proxy, and must not overtake their count.
                    if sessions.get_if_current((after.id(), context.catalog.own_node()), session).is_some() {
                        batch.requests.push(Request::TimedOut { queue: before, consumer, count });
                    }
                    request = Request::TimedOut { queue: after, consumer, count };
                }
                _ if self.is_outdated(&request) => {
                    let still_counts = self.redirect(&mut request, sessions, context);
                    if !still_counts {
                        continue;
                    }
                }
                _ => {}
            }
            batch.requests.push(request);
        }
    }

    fn is_outdated(&self, request: &Request) -> bool {
        match request {
            Request::Publish { queue, .. }
            | Request::PublishAgain(queue)
            | Request::Call { queue, .. }
            | Request::CreditGrant { queue, .. } => !queue.is_relayed() && self.all.contains_key(queue),
            Request::TimedOut { queue, .. } => self.all.contains_key(queue),
            Request::Settle(settlement) => {
                let is_for_proxy =
                    settlement.queue.is_relayed() && CONVERTED_POSITIONS.contains(&settlement.span.first);
                !is_for_proxy && self.all.contains_key(&settlement.queue)
            }
            _ => false,
        }
    }

    /// Returns false for the settlement of a delivery that is back in its queue.
    fn redirect(&mut self, request: &mut Request, sessions: &mut ProxySessions, context: &mut Context<'_>) -> bool {
        match request {
            Request::Publish { queue, .. } | Request::PublishAgain(queue) | Request::CreditGrant { queue, .. } => {
                *queue = self.all[queue].after;
                self.unconfirmed.insert(*queue, None);
            }
            Request::Call { from, queue, call } => {
                *queue = self.all[queue].after;
                if let QueueCall::Consume(consumer, _) = *call {
                    context.outbox.event(*from, Event::Converted { consumer, queue: *queue });
                }
            }
            Request::Settle(settlement) => {
                let Redirect { before, after, session } = self.all[&settlement.queue];
                if CONVERTED_POSITIONS.contains(&settlement.span.first) {
                    settlement.queue = after;
                } else if sessions.get_if_current((after.id(), context.catalog.own_node()), session).is_some() {
                    // The queue made this delivery itself, so the proxy does not know it.
                    settlement.queue = before;
                } else {
                    return false;
                }
                self.unconfirmed.insert(after, None);
            }
            _ => {}
        }
        true
    }

    fn ask_proxies(&self, to: Recipient, is_stored: bool, batch: &mut Batch, context: &mut Context<'_>) {
        for &queue in self.unconfirmed.keys() {
            context.outbox.announce_extra_receipt(to);
            batch.requests.push(Request::RelayReceipt { queue, to, is_stored });
        }
    }
}
