//! Finds out what a data folder holds, by starting a broker on a copy and taking every message.

use std::collections::BTreeSet;

use shardmq::internals::{
    catalog::Catalog,
    mail::{Event, Outbox, QueueCall, Reply, Request},
    model::{ChannelAddress, ConnectionId, Timestamp},
    store::{Limits, StoreError, SyncMode},
};

use super::{
    broker::{Broker, Settings},
    message::{self, Publish},
    model::{Contents, KnownKeys},
};
use crate::disk::SimulatedDisk;

/// By this time every message is due.
const FAR_FUTURE: Timestamp = Timestamp(1 << 41);

pub fn contents(disk: &SimulatedDisk, catalog: &Catalog) -> Result<Contents, StoreError> {
    let mut broker = start_on_copy(disk, catalog, FAR_FUTURE)?;
    let from = ChannelAddress { connection: ConnectionId::new(0, 0), number: 1 };
    let mut contents = Contents::new();
    for queue in Vec::from_iter(broker.catalog.queue_addresses()) {
        let messages = contents.entry(queue.id()).or_default();
        broker.request(0, Request::Call { from, queue, call: QueueCall::Count });
        for turn in 0.. {
            if broker.report(queue.id()).work.delayed == 0 {
                break;
            }
            assert!(turn < 1000, "queue {} keeps messages that are due", queue.id());
            broker.catch_up();
        }
        broker.events.clear();
        loop {
            broker.request(0, Request::Call { from, queue, call: QueueCall::Get { no_ack: false } });
            if broker.events.is_empty() {
                broker.catch_up();
            }
            match broker.events.pop_front().expect("a get is answered").1 {
                Event::Reply(Reply::Got { message, redelivered, .. }) => {
                    messages.push((message::number_of(message.view()), redelivered));
                }
                _ => break,
            }
        }
    }
    Ok(contents)
}

/// Gives those of the `keys` that make a publish a duplicate at the time `now`.
pub fn known_keys(disk: &SimulatedDisk, catalog: &Catalog, mut keys: KnownKeys, now: Timestamp) -> KnownKeys {
    if keys.values().all(BTreeSet::is_empty) {
        return keys;
    }
    let mut broker = start_on_copy(disk, catalog, now).expect("a crash does no damage");
    for queue in Vec::from_iter(broker.catalog.queue_addresses()) {
        let mut duplicates = 0;
        keys.entry(queue.id()).or_default().retain(|key| {
            let mut outbox = Outbox::off_shard(1);
            Publish { key: Some(*key), ..Publish::plain(0, true) }.send(&[queue], None, &mut outbox);
            broker.send(outbox);
            let before = std::mem::replace(&mut duplicates, broker.report(queue.id()).work.duplicates);
            duplicates > before
        });
    }
    keys
}

fn start_on_copy(disk: &SimulatedDisk, catalog: &Catalog, now: Timestamp) -> Result<Broker, StoreError> {
    let settings = Settings { run: u64::MAX, shard_count: 1, sync: SyncMode::Always, limits: Limits::new(1 << 30, 1) };
    Broker::start(&disk.copy(), catalog, settings, now)
}
