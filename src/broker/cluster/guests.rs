//! Turns what queues say to other nodes' channels into items for their relays.

use super::{
    notes::ToRelay,
    ties::{Guest, Ties},
};
use crate::{
    broker::turn::Turn,
    mail::{Batch, Delivery, Event, Outcome, QueueCall, Reply, Request, Settlement, Span},
    model::ConnectionId,
};

impl Ties {
    pub(super) fn take_guest_mail(&mut self, turn: &mut Turn<'_>) {
        let Some(mut batch) = turn.context.outbox.take_guest_mail() else { return };
        let Batch { events, delivered, .. } = &mut *batch;
        let mut delivered = delivered.take();
        for (to, event) in events.drain(..) {
            let count = if let Event::Deliver(delivery) = &event { delivery.span.count } else { 0 };
            let messages = delivered.by_ref().take(count as usize).collect();
            let Some(guest) = self.guests.get_mut(&to.connection) else {
                // A deleted queue may deliver until it has heard of that.
                if let Event::Deliver(Delivery { cost, .. }) = event {
                    self.requests.push(Request::Drained { connection: to.connection, cost });
                }
                continue;
            };
            let key = guest.key;
            let item = match (event, self.all.get_mut(&key).filter(|tie| tie.id == guest.tie)) {
                (Event::Reply(reply), _) => self.take_reply(to.connection, reply),
                (_, None) => None,
                (Event::Deliver(Delivery { consumer, span, redelivered, cost, .. }), Some(tie)) => {
                    guest.owed += cost;
                    tie.handed.insert(span.positions(), Some(consumer));
                    Some(ToRelay::Deliver { consumer, span, redelivered, cost, messages })
                }
                (Event::Receipt { group: was_stored }, Some(tie)) => {
                    tie.marks_stored -= was_stored as usize;
                    Some(ToRelay::Marked)
                }
                (Event::Refused { number }, Some(tie)) => {
                    tie.last_refused = number;
                    Some(ToRelay::Refused(number))
                }
                (Event::Cancelled(consumer), Some(tie)) => {
                    tie.consumers.remove(&consumer);
                    self.dismiss(to.connection);
                    Some(ToRelay::Cancelled(consumer))
                }
                (Event::CreditRequest { consumer, slots }, _) => Some(ToRelay::CreditRequest { consumer, slots }),
                (Event::CreditReturn { .. }, _) => Some(ToRelay::CreditReturn),
            };
            item.into_iter().for_each(|item| self.tell(key, item));
        }
        drop(delivered);
        for connection in &batch.slow_consumers {
            if let Some(&Guest { key, consumer: Some(consumer), .. }) = self.guests.get(connection) {
                self.tell(key, ToRelay::InTheWay(consumer));
            }
        }
        turn.context.outbox.recycle(batch);
    }

    fn take_reply(&mut self, connection: ConnectionId, reply: Reply) -> Option<ToRelay> {
        let mut guest = self.guests.remove(&connection)?;
        let (ticket, call) = guest.asked.take()?;
        let positions: Vec<_> = match (&reply, call) {
            (Reply::Got { position, .. }, _) => vec![*position],
            (Reply::Found { messages, .. }, QueueCall::Take(_) | QueueCall::TakeParked(_)) => {
                messages.iter().map(|found| found.position).collect()
            }
            _ => Vec::new(),
        };
        let Some(tie) = self.get(guest.key, guest.tie) else {
            let unsent = positions.into_iter().map(|first| Settlement {
                queue: guest.queue,
                consumer: None,
                span: Span { first, count: 1 },
                outcome: Outcome::Unsent,
            });
            self.requests.extend(unsent.map(Request::Settle));
            return None;
        };
        tie.asks_open -= 1;
        tie.handed.extend(positions.into_iter().map(|position| (position..position + 1, None)));
        let (key, is_replicated) = (guest.key, tie.queue.is_replicated());
        match (call, &reply) {
            (QueueCall::Consume(consumer, _), Reply::Done) => {
                tie.consumers.insert(consumer, connection);
                self.guests.insert(connection, Guest { consumer: Some(consumer), ..guest });
            }
            (QueueCall::Cancel(consumer), _) => {
                tie.consumers.remove(&consumer).into_iter().for_each(|it| self.dismiss(it))
            }
            (QueueCall::Purge | QueueCall::PurgeParked, _) if is_replicated => {
                self.after_commit.push((key, guest.tie, ToRelay::Answer { ticket, reply }));
                return None;
            }
            _ => {}
        }
        Some(ToRelay::Answer { ticket, reply })
    }
}
