//! The one thread that changes the catalog. It sees no message traffic.

use std::{
    io,
    sync::Arc,
    thread::{self, JoinHandle},
};

use arc_swap::ArcSwap;
use shardmq_shards::Mesh;

use super::Envelope;
use crate::{
    catalog::Catalog,
    mail::{CatalogRequest, Outbox, Reply},
};

pub(super) type Sender = flume::Sender<Vec<CatalogRequest>>;

/// The thread ends when every sender is dropped.
pub(super) fn spawn(published: Arc<ArcSwap<Catalog>>, mesh: Mesh<Envelope>) -> io::Result<(Sender, JoinHandle<()>)> {
    let (sender, receiver) = flume::unbounded::<Vec<CatalogRequest>>();
    let thread = thread::Builder::new().name("catalog".into()).spawn(move || {
        let mut outbox = Outbox::off_shard(mesh.shard_count());
        while let Ok(first) = receiver.recv() {
            let mut catalog = Catalog::clone(&published.load());
            for CatalogRequest { command, then } in first.into_iter().chain(receiver.drain().flatten()) {
                let result = catalog.apply(&command);
                if let Some((channel, reply)) = then {
                    outbox.reply(channel, result.map_or_else(Reply::Refused, |()| reply));
                }
            }
            published.store(Arc::new(catalog));
            outbox.take_batches().for_each(|(shard, batch)| mesh.send(shard.into(), Envelope::Batch(batch)));
        }
    })?;
    Ok((sender, thread))
}
