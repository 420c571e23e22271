//! Finds out what a data folder holds, by starting a broker on a copy and taking every message.

use shardmq::internals::{
    catalog::Catalog,
    mail::{Event, QueueCall, Reply, Request},
    model::{ChannelAddress, ConnectionId, Timestamp},
    store::{Limits, StoreError, SyncMode},
};

use super::{
    broker::{Broker, Settings},
    message,
    model::Contents,
};
use crate::disk::SimulatedDisk;

pub fn contents(disk: &SimulatedDisk, catalog: &Catalog) -> Result<Contents, StoreError> {
    let settings = Settings { run: u64::MAX, shard_count: 1, sync: SyncMode::Always, limits: Limits::new(1 << 30, 1) };
    let mut broker = Broker::start(&disk.copy(), catalog, settings, Timestamp::default())?;
    let from = ChannelAddress { connection: ConnectionId::new(0, 0), number: 1 };
    let mut contents = Contents::new();
    for queue in Vec::from_iter(broker.catalog.queue_addresses()) {
        let messages = contents.entry(queue.id()).or_default();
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
