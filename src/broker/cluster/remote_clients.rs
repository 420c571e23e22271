//! Turns the events that queues send to remote clients into items for their proxies.

use super::{
    peer_message::ToProxy,
    proxy_session::{ProxySessions, RemoteClient},
};
use crate::{
    broker::turn::Turn,
    mail::{Batch, Delivery, Event, Outcome, QueueCall, Reply, Request, Settlement, Span},
    model::ConnectionId,
};

impl ProxySessions {
    pub(super) fn forward_events(&mut self, turn: &mut Turn<'_>) {
        let Some(mut batch) = turn.context.outbox.take_remote_mail() else { return };
        let Batch { events, delivered, .. } = &mut *batch;
        let mut delivered = delivered.take();
        for (to, event) in events.drain(..) {
            let count = if let Event::Deliver(delivery) = &event { delivery.span.count } else { 0 };
            let messages = delivered.by_ref().take(count as usize).collect();
            let Some(client) = self.clients.get_mut(&to.connection) else {
                // A deleted queue may deliver until it learns of its deletion.
                if let Event::Deliver(Delivery { cost, .. }) = event {
                    self.requests.push(Request::Drained { connection: to.connection, cost });
                }
                continue;
            };
            let key = client.key;
            let item = match (event, self.all.get_mut(&key).filter(|session| session.id == client.session)) {
                (Event::Reply(reply), _) => self.handle_reply(to.connection, reply),
                (_, None) => None,
                (Event::Deliver(Delivery { consumer, span, redelivered, cost, .. }), Some(session)) => {
                    client.owed += cost;
                    session.unsettled.insert(span.positions(), Some(consumer));
                    Some(ToProxy::Deliver { consumer, span, redelivered, cost, messages })
                }
                (Event::Receipt { barrier: was_stored }, Some(session)) => {
                    session.stored_barriers -= was_stored as usize;
                    Some(ToProxy::BarrierPassed)
                }
                (Event::Refused { number }, Some(session)) => {
                    session.last_refused = number;
                    Some(ToProxy::Refused(number))
                }
                (Event::Cancelled(consumer), Some(session)) => {
                    session.consumers.remove(&consumer);
                    self.remove_client(to.connection);
                    Some(ToProxy::Cancelled(consumer))
                }
                (Event::CreditRequest { consumer, slots }, _) => Some(ToProxy::CreditRequest { consumer, slots }),
                (Event::CreditReturn { .. }, _) => Some(ToProxy::CreditReturn),
            };
            if let Some(item) = item {
                self.send(key, item);
            }
        }
        drop(delivered);
        for connection in &batch.slow_consumers {
            if let Some(&RemoteClient { key, consumer: Some(consumer), .. }) = self.clients.get(connection) {
                self.send(key, ToProxy::SlowConsumer(consumer));
            }
        }
        turn.context.outbox.recycle(batch);
    }

    fn handle_reply(&mut self, connection: ConnectionId, reply: Reply) -> Option<ToProxy> {
        let mut client = self.clients.remove(&connection)?;
        let (ticket, call) = client.pending_call.take()?;
        let positions: Vec<_> = match (&reply, call) {
            (Reply::Got { position, .. }, _) => vec![*position],
            (Reply::Found { messages, .. }, QueueCall::Take(_) | QueueCall::TakeParked(_)) => {
                messages.iter().map(|found| found.position).collect()
            }
            _ => Vec::new(),
        };
        let Some(session) = self.get(client.key, client.session) else {
            let unsent = positions.into_iter().map(|first| Settlement {
                queue: client.queue,
                consumer: None,
                span: Span { first, count: 1 },
                outcome: Outcome::Unsent,
            });
            self.requests.extend(unsent.map(Request::Settle));
            return None;
        };
        session.pending_calls -= 1;
        session.unsettled.extend(positions.into_iter().map(|position| (position..position + 1, None)));
        let (key, is_replicated) = (client.key, session.queue.is_replicated());
        match (call, &reply) {
            (QueueCall::Consume(consumer, _), Reply::Done) => {
                session.consumers.insert(consumer, connection);
                self.clients.insert(connection, RemoteClient { consumer: Some(consumer), ..client });
            }
            (QueueCall::Cancel(consumer), _) => {
                if let Some(cancelled) = session.consumers.remove(&consumer) {
                    self.remove_client(cancelled);
                }
            }
            (QueueCall::Purge | QueueCall::PurgeParked, _) if is_replicated => {
                self.after_commit.push((key, client.session, ToProxy::Answer { ticket, reply }));
                return None;
            }
            _ => {}
        }
        Some(ToProxy::Answer { ticket, reply })
    }
}
