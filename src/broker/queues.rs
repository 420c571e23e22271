//! A shard's queues: takes their requests, and has them dispatch once for each batch.

use std::{collections::hash_map, mem};

use crate::{
    catalog::{Catalog, Command},
    mail::{Event, Outbox, Parcel, Parcels, Question, Reply, Request},
    model::{ChannelAddress, ConsumerAddress, IdMap, QueueAddress},
    queue::{Context, Outlets, Queue},
};

#[derive(Default)]
pub(super) struct Queues {
    table: Table,
    outlets: Outlets,
}

#[derive(Default)]
struct Table {
    live: IdMap<QueueAddress, Box<Entry>>,
    /// Deleted here, but still in the catalog.
    dead: IdMap<QueueAddress, ()>,
    to_dispatch: Vec<QueueAddress>,
}

struct Entry {
    queue: Queue,
    in_to_dispatch: bool,
}

impl Queues {
    pub(super) fn handle(
        &mut self,
        requests: &mut Vec<Request>,
        published: &mut Parcels,
        catalog: &Catalog,
        outbox: &mut Outbox,
    ) {
        let (table, context) = (&mut self.table, &mut Context { outbox, outlets: &mut self.outlets });
        let mut messages = published.read().map(Parcel::into_message);
        let mut requests = requests.drain(..).peekable();
        while let Some(request) = requests.next() {
            match request {
                Request::Publish(mut address) | Request::PublishAgain(mut address) => {
                    let message = messages.next().expect("a publish comes with its message");
                    while let Some(&Request::PublishAgain(next)) = requests.peek() {
                        if let Some(queue) = table.touch(mem::replace(&mut address, next), catalog) {
                            queue.enqueue(message.clone());
                        }
                        requests.next();
                    }
                    if let Some(queue) = table.touch(address, catalog) {
                        queue.enqueue(message);
                    }
                }
                Request::Settle(settlement) => {
                    if let Some(queue) = table.touch(settlement.queue, catalog) {
                        queue.settle(settlement);
                    }
                }
                Request::Receipt { from, group } => context.outbox.event(from, Event::Receipt { group }),
                Request::Ask { from, queue, question } => table.answer(from, queue, question, catalog, context),
                Request::Lend { queue, consumer, asked, granted } => {
                    if let Some(queue) = table.touch(queue, catalog) {
                        queue.use_loan(consumer.id, asked, granted, context);
                    }
                    context.outbox.event(consumer.channel, Event::LoanEnded { slots: granted });
                }
                Request::Drained { session, cost } => {
                    context.outlets.drained(session, cost);
                    while let Some((queue, consumer)) = context.outlets.next_to_unblock(session) {
                        if let Some(entry) = table.live.get_mut(&queue) {
                            entry.queue.unblock(consumer);
                            entry.queue.dispatch(context);
                        }
                    }
                }
            }
        }
        table.dispatch(context);
        table.dead.retain(|address, ()| catalog.queue(*address).is_some());
    }
}

impl Table {
    /// Gives a queue to change. It will dispatch at the end of the batch.
    ///
    /// A queue comes into being here, on its first request. Whoever sent that found it in a catalog no newer
    /// than this one, so no request can overtake the queue's creation.
    #[inline]
    fn touch(&mut self, address: QueueAddress, catalog: &Catalog) -> Option<&mut Queue> {
        let entry = match self.live.entry(address) {
            hash_map::Entry::Occupied(entry) => entry.into_mut(),
            hash_map::Entry::Vacant(place) => {
                let spec = catalog.queue(address).filter(|_| !self.dead.contains_key(&address))?;
                place.insert(Box::new(Entry { queue: Queue::new(address, spec.clone()), in_to_dispatch: false }))
            }
        };
        if !mem::replace(&mut entry.in_to_dispatch, true) {
            self.to_dispatch.push(address);
        }
        Some(&mut entry.queue)
    }

    fn dispatch(&mut self, context: &mut Context<'_>) {
        for address in self.to_dispatch.drain(..) {
            if let Some(entry) = self.live.get_mut(&address) {
                entry.in_to_dispatch = false;
                entry.queue.dispatch(context);
            }
        }
    }

    fn answer(
        &mut self,
        from: ChannelAddress,
        address: QueueAddress,
        question: Question,
        catalog: &Catalog,
        context: &mut Context<'_>,
    ) {
        let Some(queue) = self.touch(address, catalog) else { return context.outbox.reply(from, Reply::Gone) };
        // The answer must not depend on how requests happened to be batched.
        queue.dispatch(context);
        let reply = match question {
            Question::Count => queue.counts(),
            Question::Get => queue.get(),
            Question::Purge => {
                let counts = queue.counts();
                queue.purge();
                counts
            }
            Question::Consume(id, options) => queue
                .consume(ConsumerAddress { channel: from, id }, options)
                .map_or_else(Reply::Refused, |()| Reply::Done),
            Question::SetNeedsLoans(consumer, needs_loans) => {
                queue.set_needs_loans(consumer, needs_loans);
                Reply::Done
            }
            Question::Cancel(consumer) => match queue.cancel(consumer) {
                true => return self.delete(address, from, Reply::Done, context),
                false => Reply::Done,
            },
            Question::Delete { if_unused, if_empty } => match queue.check_deletable(if_unused, if_empty) {
                Ok(()) => {
                    let counts = queue.counts();
                    return self.delete(address, from, counts, context);
                }
                Err(exception) => Reply::Refused(exception),
            },
        };
        context.outbox.reply(from, reply);
    }

    /// The queue dies at once, and `from` hears of it once the catalog shows it.
    fn delete(&mut self, address: QueueAddress, from: ChannelAddress, reply: Reply, context: &mut Context<'_>) {
        if let Some(entry) = self.live.remove(&address) {
            entry.queue.delete(context);
        }
        self.dead.insert(address, ());
        context.outbox.change_catalog(Command::DeleteQueue(address), Some((from, reply)));
    }
}
