//! The one thread that changes the catalog. It sees no message traffic.
//!
//! A durable change is on the disk before any shard can see it. So no message is ever confirmed into a queue
//! that a crash would make the broker forget.

use std::{
    io,
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use arc_swap::ArcSwap;
use flume::RecvTimeoutError;
use shardmq_shards::Mesh;

use super::{Envelope, disk_watch::Failures};
use crate::{
    amqp::{Exception, ReplyCode},
    catalog::{Catalog, Command},
    mail::{CatalogRequest, Event, Outbox, Reply, Request},
    model::ShardId,
    store::{CatalogFile, StoreError},
};

const RETRY_DELAY: Duration = Duration::from_secs(1);

pub(super) type Sender = flume::Sender<Vec<CatalogRequest>>;

pub(super) struct CatalogWriter {
    pub(super) file: CatalogFile,
    pub(super) published: Arc<ArcSwap<Catalog>>,
    pub(super) mesh: Mesh<Envelope>,
    pub(super) failures: Failures,
}

pub(super) fn send_requests(outbox: &mut Outbox, writer: &Sender) {
    let requests = outbox.take_catalog_requests();
    if !requests.is_empty() {
        writer.send(requests).expect("the catalog's writer outlives those that write to it");
    }
}

impl CatalogWriter {
    /// The thread ends when every sender is dropped.
    pub(super) fn spawn(mut self) -> io::Result<(Sender, JoinHandle<()>)> {
        let (sender, receiver) = flume::unbounded::<Vec<CatalogRequest>>();
        let thread = thread::Builder::new().name("catalog".into()).spawn(move || {
            loop {
                let first = match self.file.is_current() {
                    true => receiver.recv().map_err(RecvTimeoutError::from),
                    false => receiver.recv_timeout(RETRY_DELAY),
                };
                match first {
                    Ok(first) => self.serve(first.into_iter().chain(receiver.drain().flatten()).collect()),
                    Err(RecvTimeoutError::Timeout) => {
                        self.file.commit(&self.published.load(), &[]).unwrap_or_else(|error| self.report(error))
                    }
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
        })?;
        Ok((sender, thread))
    }

    fn serve(&mut self, requests: Vec<CatalogRequest>) {
        let (mut catalog, mut changes) = (Catalog::clone(&self.published.load()), Vec::new());
        let mut results: Vec<_> =
            requests.iter().map(|request| catalog.apply(&request.command, &mut changes)).collect();
        if !changes.is_empty()
            && let Err(error) = self.file.commit(&catalog, &changes)
        {
            let refusal = ReplyCode::InternalError.because(format_args!("cannot store the change: {error}"));
            catalog = Catalog::clone(&self.published.load());
            results = requests.iter().map(|it| apply_without_disk(&mut catalog, &it.command, &refusal)).collect();
            self.report(error);
        }
        let catalog = Arc::new(catalog);
        let earlier = self.published.swap(catalog.clone());

        let mut outbox = Outbox::off_shard(self.mesh.shard_count());
        if catalog.access_revision != earlier.access_revision {
            (0..self.mesh.shard_count()).for_each(|shard| outbox.wake(shard as ShardId));
        }
        catalog
            .queues_to_review(&earlier)
            .into_iter()
            .for_each(|queue| outbox.request(queue.shard(), Request::Review(queue)));
        for (request, result) in requests.into_iter().zip(results) {
            if let Command::DeleteQueue(queue) = request.command {
                outbox.wake(queue.shard());
            }
            if let Some((channel, reply)) = request.then {
                outbox.event_at(
                    request.reply_shard,
                    channel,
                    Event::Reply(result.map_or_else(Reply::Refused, |()| reply)),
                );
            }
        }
        super::send_batches(&mut outbox, &self.mesh);
    }

    fn report(&self, error: StoreError) {
        self.failures.send(error).expect("the watch outlives those that report to it");
    }
}

/// Refuses what would have to be stored. A queue that its shard has killed goes all the same, and is erased
/// by the next commit that works.
fn apply_without_disk(catalog: &mut Catalog, command: &Command, refusal: &Exception) -> Result<(), Exception> {
    let (mut changed, mut changes) = (catalog.clone(), Vec::new());
    changed.apply(command, &mut changes)?;
    if changes.is_empty() || matches!(command, Command::DeleteQueue(_)) {
        *catalog = changed;
    }
    if changes.is_empty() { Ok(()) } else { Err(refusal.clone()) }
}
