//! Carries out a batch's requests, and has each queue dispatch once at the end.

use std::mem;

use super::{
    table::Table,
    waiting::{Notice, Waiting},
};
use crate::{
    catalog::Contact,
    cluster::no_majority,
    mail::{Event, Parcels, Question, Recipient, Reply, Request},
    model::{ChannelAddress, ConsumerAddress, QueueAddress},
    queue::{Context, Subset, Wanted},
};

pub(super) struct Requests<'a> {
    pub(super) table: &'a mut Table,
    pub(super) waiting: &'a mut Waiting,
    pub(super) context: Context<'a>,
}

impl Requests<'_> {
    pub(super) fn handle(&mut self, requests: &mut Vec<Request>, published: &mut Parcels) {
        let mut messages = published.take();
        let mut requests = requests.drain(..);
        while let Some(request) = requests.next() {
            let Self { table, context, .. } = self;
            let (catalog, now) = (context.catalog, context.now);
            match request {
                Request::Publish { queue, origin, count: count @ 2.. } => {
                    let run = (0..count).zip(&mut messages);
                    match table.touch(queue, catalog, now) {
                        Some(queue) => {
                            run.for_each(|(index, message)| queue.enqueue(message, origin.later(index), context))
                        }
                        None => run.for_each(|(index, _)| table.turn_away(queue, origin.later(index), context)),
                    }
                }
                Request::Publish { queue: mut address, origin, .. } => {
                    let message = messages.next().expect("a publish comes with its message");
                    while let Some(&Request::PublishAgain(next)) = requests.as_slice().first() {
                        table.enqueue(mem::replace(&mut address, next), message.clone(), origin, context);
                        requests.next();
                    }
                    table.enqueue(address, message, origin, context);
                }
                Request::PublishAgain(_) => unreachable!("it follows a publish, which takes it"),
                Request::Settle(settlement) => {
                    if let Some(queue) = table.touch(settlement.queue, catalog, now) {
                        queue.settle(settlement, context);
                        // While this consumer alone has room, it gets the backlog in one run. At the end of the batch
                        // it would take turns with others, a message at a time.
                        let next = requests.as_slice().first();
                        if !matches!(next, Some(Request::Settle(next)) if next.consumer == settlement.consumer)
                            && queue.has_backlog_to_share()
                        {
                            queue.dispatch(context);
                        }
                    } else {
                        context.settle_in_deleted_queue(settlement);
                    }
                }
                Request::RelayReceipt { .. } => unreachable!("a relay takes it"),
                Request::Review(queue) => table.review_soon(queue),
                // An operator, who may be moving messages.
                Request::Receipt { from, group, is_stored }
                    if usize::from(from.session.shard()) == context.outbox.shard_count() =>
                {
                    self.waiting.add_for_handover(
                        Notice::Receipt(Recipient::Channel(from, group)),
                        is_stored,
                        context.store,
                    );
                }
                Request::Receipt { from, group, is_stored } => {
                    self.waiting.add(Notice::Receipt(Recipient::Channel(from, group)), is_stored, context.store);
                }
                Request::DeadLetterReceipt { from, group, is_stored } => {
                    self.waiting.add_for_handover(
                        Notice::Receipt(Recipient::DeadLetters(from, group)),
                        is_stored,
                        context.store,
                    );
                }
                Request::DeadLettersTaken { group } => {
                    let confirmed = context.post.take_receipt(group);
                    for (source, positions) in confirmed.sources {
                        table
                            .stored(source)
                            .into_iter()
                            .for_each(|queue| queue.release_dead_letters(positions.clone(), context));
                        table.touch(source, catalog, now);
                    }
                    for queue in confirmed.unblocked {
                        table.touch(queue, catalog, now);
                    }
                }
                Request::Ask { from, queue, question } => self.answer(from, queue, question),
                Request::Lend { queue, consumer, asked, granted } => match table.touch(queue, catalog, now) {
                    Some(queue) => queue.use_loan(consumer, asked, granted, context),
                    None => context.outbox.event(consumer.channel, Event::LoanEnded { slots: granted }),
                },
                Request::Drained { session, cost } => {
                    context.outlets.drained(session, cost);
                    while let Some((queue, consumer)) = context.outlets.next_to_unblock(session, &context.store.limits)
                    {
                        if let Some(queue) = table.touch(queue, catalog, now) {
                            queue.unblock(consumer);
                            queue.dispatch(context);
                        }
                    }
                }
            }
        }
        self.table.dispatch(&mut self.context);
    }

    fn answer(&mut self, from: ChannelAddress, address: QueueAddress, question: Question) {
        let context = &mut self.context;
        let is_cut_off = self.table.contact() == Contact::CutOff;
        if is_cut_off && address.is_durable() && matches!(question, Question::Delete { .. }) {
            return context.outbox.reply(from, Reply::Refused(no_majority()));
        }
        let Some(queue) = self.table.touch(address, context.catalog, context.now) else {
            return match question {
                Question::Delete { .. } => self.table.delete(address, Some((from, Reply::Gone)), context),
                // A declare would find the queue in the catalog and ask again, without pause, until it is gone there.
                Question::Count if self.table.is_winding_up(address) => {
                    self.table.delete(address, Some((from, Reply::Gone)), context)
                }
                _ => context.outbox.reply(from, Reply::Gone),
            };
        };
        // The answer must not depend on how requests happened to be batched.
        queue.dispatch(context);
        let reply = match question {
            Question::Count => queue.counts(context.now),
            Question::Get { no_ack } => return queue.get(from, Wanted::One { no_ack }, context),
            Question::Take(count) => return queue.get(from, Wanted::UpTo(count), context),
            Question::TakeParked(count) => return queue.get(from, Wanted::Parked(count), context),
            Question::Browse { skip, count } => {
                queue.browse(from, Subset::Ready, skip, count);
                return queue.dispatch(context);
            }
            Question::BrowseParked { skip, count } => {
                queue.browse(from, Subset::Parked, skip, count);
                return queue.dispatch(context);
            }
            Question::Purge | Question::PurgeParked => {
                let counts = queue.counts_with_parked();
                if matches!(question, Question::Purge) {
                    queue.purge(context);
                }
                queue.purge_parked(context);
                // Also if it was empty: that may be the work of another purge, which is not synced yet.
                let is_stored = address.is_durable();
                return self.waiting.add(Notice::Reply(from, counts), is_stored, context.store);
            }
            Question::Consume(id, options) => {
                let consumer = ConsumerAddress { channel: from, id };
                queue.consume(consumer, options).map_or_else(Reply::Refused, |()| Reply::Done)
            }
            Question::SetNeedsLoans(consumer, needs_loans) => {
                queue.set_needs_loans(consumer, needs_loans, context);
                Reply::Done
            }
            Question::Pause(consumer) => {
                queue.pause(consumer, context);
                Reply::Done
            }
            Question::Cancel(consumer) => match queue.cancel(consumer, context) {
                true => return self.table.delete(address, Some((from, Reply::Done)), context),
                false => Reply::Done,
            },
            Question::Delete { if_unused, if_empty } => match queue.check_deletable(if_unused, if_empty) {
                Ok(()) => {
                    let counts = queue.counts_with_parked();
                    return self.table.delete(address, Some((from, counts)), context);
                }
                Err(exception) => Reply::Refused(exception),
            },
        };
        context.outbox.reply(from, reply);
    }
}
