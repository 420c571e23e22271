//! Carries out a batch's requests, and has each queue dispatch once at the end.

use std::mem;

use super::{table::Table, waiting::Waiting};
use crate::{
    catalog::{Catalog, Command},
    mail::{Event, Parcel, Parcels, Question, Reply, Request},
    model::{ChannelAddress, ConsumerAddress, QueueAddress},
    queue::Context,
};

pub(super) struct Requests<'a> {
    pub(super) table: &'a mut Table,
    pub(super) waiting: &'a mut Waiting,
    pub(super) catalog: &'a Catalog,
    pub(super) context: Context<'a>,
}

impl Requests<'_> {
    pub(super) fn handle(&mut self, requests: &mut Vec<Request>, published: &mut Parcels) {
        let mut messages = published.read().map(Parcel::into_message);
        let mut requests = requests.drain(..).peekable();
        while let Some(request) = requests.next() {
            let Self { table, catalog, context, .. } = self;
            match request {
                Request::Publish(mut address) | Request::PublishAgain(mut address) => {
                    let message = messages.next().expect("a publish comes with its message");
                    while let Some(&Request::PublishAgain(next)) = requests.peek() {
                        if let Some(queue) = table.touch(mem::replace(&mut address, next), catalog) {
                            queue.enqueue(message.clone(), context);
                        }
                        requests.next();
                    }
                    if let Some(queue) = table.touch(address, catalog) {
                        queue.enqueue(message, context);
                    }
                }
                Request::Settle(settlement) => {
                    if let Some(queue) = table.touch(settlement.queue, catalog) {
                        queue.settle(settlement, context);
                    }
                }
                Request::Receipt { from, group, is_stored } => {
                    self.waiting.add(from, Event::Receipt { group }, is_stored, context.store);
                }
                Request::Ask { from, queue, question } => self.answer(from, queue, question),
                Request::Lend { queue, consumer, asked, granted } => {
                    if let Some(queue) = table.touch(queue, catalog) {
                        queue.use_loan(consumer.id, asked, granted, context);
                    }
                    context.outbox.event(consumer.channel, Event::LoanEnded { slots: granted });
                }
                Request::Drained { session, cost } => {
                    context.outlets.drained(session, cost);
                    while let Some((queue, consumer)) = context.outlets.next_to_unblock(session) {
                        if let Some(queue) = table.touch(queue, catalog) {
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
        let Some(queue) = self.table.touch(address, self.catalog) else {
            return context.outbox.reply(from, Reply::Gone);
        };
        // The answer must not depend on how requests happened to be batched.
        queue.dispatch(context);
        let reply = match question {
            Question::Count => queue.counts(),
            Question::Get => return queue.get(from, context),
            Question::Purge => {
                let (counts, journaled) = (queue.counts(), context.store.journaled());
                queue.purge(context);
                let is_stored = context.store.journaled() > journaled;
                return self.waiting.add(from, Event::Reply(counts), is_stored, context.store);
            }
            Question::Consume(id, options) => {
                let consumer = ConsumerAddress { channel: from, id };
                queue.consume(consumer, options).map_or_else(Reply::Refused, |()| Reply::Done)
            }
            Question::SetNeedsLoans(consumer, needs_loans) => {
                queue.set_needs_loans(consumer, needs_loans);
                Reply::Done
            }
            Question::Cancel(consumer) => match queue.cancel(consumer) {
                true => return self.delete(address, from, Reply::Done),
                false => Reply::Done,
            },
            Question::Delete { if_unused, if_empty } => match queue.check_deletable(if_unused, if_empty) {
                Ok(()) => {
                    let counts = queue.counts();
                    return self.delete(address, from, counts);
                }
                Err(exception) => Reply::Refused(exception),
            },
        };
        context.outbox.reply(from, reply);
    }

    /// The queue dies at once, and `from` hears of it once the catalog shows it.
    fn delete(&mut self, address: QueueAddress, from: ChannelAddress, reply: Reply) {
        self.table.kill(address, &mut self.context);
        self.context.outbox.change_catalog(Command::DeleteQueue(address), Some((from, reply)));
    }
}
