//! Plays an operator who lists a queue's messages, and later deletes or moves some by their ids.

use std::collections::BTreeMap;

use rand::{RngExt, seq::IndexedRandom};
use shardmq::internals::{
    mail::{Event, Extent, Listed, MessageCall, MessageReply, Outbox, QueueCall, Reply, Request, Subset, Unavailable},
    model::{ChannelAddress, ConnectionId, QueueAddress},
};

use super::{
    broker::Broker,
    client::Unacked,
    message::{self, Number},
    model::{Claim, KnownId, Model, Promise},
};
use crate::{Random, machine::Choose};

/// On this channel, a connection's serial is a key of `Operator::requests`.
pub const OPERATOR_CHANNEL: u16 = 3;
const KNOWN_IDS_MAX: usize = 24;

#[derive(Default)]
pub struct Operator {
    requests: BTreeMap<u64, (QueueAddress, Option<KnownId>)>,
}

impl Operator {
    pub fn act(&mut self, queue: u64, random: &mut Random, broker: &mut Broker, model: &mut Model) {
        let chosen = model.queue(queue).known_ids.choose(random).copied().filter(|_| !random.one_in(4));
        let calls = match (chosen.map(|known| known.id), random.random_range(0..5)) {
            (None, _) => {
                vec![MessageCall::Browse { subset: Subset::Ready, skip: random.one_of(&[0, 2, 30]), count: 8 }]
            }
            (Some(id), 0) => {
                let extent = Extent { from: id.position, end: id.position + 20 };
                vec![MessageCall::Read { subset: Subset::Ready, extent, with_bodies: true }]
            }
            (Some(id), 1 | 2) => vec![MessageCall::Take(id)],
            // A deletion is answered only once it is stored. The first answer shows when it takes effect.
            (Some(id), _) => vec![MessageCall::Show(id), MessageCall::Delete(id)],
        };
        trace!("the operator asks queue {queue} about message {:?}", chosen.map(|known| known.number));
        let (queue, serial) = (broker.address_of(queue), self.requests.len() as u64);
        self.requests.insert(serial, (queue, chosen));
        let from = ChannelAddress { connection: ConnectionId::new(queue.shard(), serial), number: OPERATOR_CHANNEL };
        let mut outbox = Outbox::off_shard(broker.shard_count());
        for call in calls {
            outbox.request(queue.shard(), Request::Call { from, queue, call: QueueCall::Message(call) });
        }
        broker.send(outbox);
        let has_waited = replies(serial, broker).next().is_none();
        broker.coverage.count_if(has_waited && chosen.is_some(), "chosen message on disk");
    }

    /// Gives the message that a move has taken, which the client must settle.
    pub fn take_event(&mut self, serial: u64, event: Event, broker: &mut Broker, model: &mut Model) -> Option<Unacked> {
        let reply = match event {
            Event::Reply(Reply::Message(reply)) => *reply,
            Event::Reply(Reply::Gone) => return None,
            _ => panic!("the operator has got the wrong kind of answer"),
        };
        let (address, chosen) = self.requests[&serial];
        let (queue, number) = (address.id(), chosen.map_or(Number::MAX, |known| known.number));
        match reply {
            MessageReply::Browsed { messages, .. } | MessageReply::Read { messages, .. } => {
                note_ids(&messages, address, model);
            }
            MessageReply::Shown(message) => {
                assert_eq!(message::number_of(message.view()), number, "an id names another message");
                broker
                    .coverage
                    .count_if(chosen.is_some_and(|known| known.has_outlived_a_run), "id that outlived a run");
                if !replies(serial, broker).any(|reply| matches!(reply, MessageReply::Unavailable(_))) {
                    model.queue(queue).take(number, broker.now);
                    model.queue(queue).remove(number);
                }
            }
            MessageReply::Deleted => {
                broker.coverage.count("deletion by id");
                model.promise(&Claim::Purged { queue, number }, Promise::OnDisk);
            }
            MessageReply::Taken(found, _) => {
                assert_eq!(message::number_of(found.message.view()), number, "an id names another message");
                let is_marked = model.queue(queue).take(number, broker.now);
                assert_eq!(found.redelivered, is_marked, "the redelivered mark of message {number}");
                broker.coverage.count("move by id");
                return Some(Unacked { queue, number, position: found.position, consumer: None });
            }
            MessageReply::Unavailable(Unavailable::Gone) => {
                assert!(!model.queue(queue).keeps_id(number), "the id of message {number} no longer names it");
                broker.coverage.count("stale id");
            }
            MessageReply::Unavailable(Unavailable::Unacked) => broker.coverage.count("id of an unacked message"),
            MessageReply::Unavailable(Unavailable::Delayed) => broker.coverage.count("id of a retry"),
            _ => panic!("the operator has not asked for this"),
        }
        None
    }
}

/// Gives the answers to a request that the client has yet to read.
fn replies(serial: u64, broker: &Broker) -> impl Iterator<Item = &MessageReply> {
    broker.events.iter().filter_map(move |(to, event, _)| {
        let Event::Reply(Reply::Message(reply)) = event else { return None };
        (to.connection == ConnectionId::new(to.connection.shard(), serial)).then_some(&**reply)
    })
}

fn note_ids(messages: &[Listed], address: QueueAddress, model: &mut Model) {
    let known = &mut model.queue(address.id()).known_ids;
    for listed in messages {
        let number = message::number_of(listed.message.view());
        known.push(KnownId { number, id: listed.id(address), has_outlived_a_run: false });
    }
    known.drain(..known.len().saturating_sub(KNOWN_IDS_MAX));
}
