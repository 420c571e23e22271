//! The one thread that changes the catalog. It sees no message traffic.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use flume::RecvTimeoutError;
use shardmq_shards::Mesh;

use super::{DataDir, ShardInput, disk_watch::Failures};
use crate::{
    admin::AuditTrail,
    broker::CatalogCommit,
    catalog::Catalog,
    mail::{CatalogRequest, Outbox, PeerEvent},
    model::DiskAlarm,
    store::{CatalogFile, Disk, StoreError},
};

const RETRY_DELAY: Duration = Duration::from_secs(1);

pub(super) type Sender = flume::Sender<Input>;

pub(super) enum Input {
    Requests(Vec<CatalogRequest>),
    /// Only a cluster node gets these.
    Peer(PeerEvent),
    /// This is the alarm of a cluster node's own disk. `None` ends it.
    Alarm(Option<DiskAlarm>),
}

impl Input {
    fn into_requests(self) -> Vec<CatalogRequest> {
        if let Self::Requests(requests) = self { requests } else { Vec::new() }
    }
}

pub(super) struct CatalogWriter {
    pub(super) audit: Arc<AuditTrail>,
    pub(super) file: CatalogFile,
    pub(super) folder: Arc<DataDir>,
    pub(super) published: Arc<ArcSwap<Catalog>>,
    pub(super) mesh: Mesh<ShardInput>,
    pub(super) failures: Failures,
}

pub(super) fn send_requests(outbox: &mut Outbox, writer: &Sender) {
    let requests = outbox.take_catalog_requests();
    if !requests.is_empty() {
        writer.send(Input::Requests(requests)).expect("the catalog's writer outlives those that write to it");
    }
}

impl CatalogWriter {
    /// Runs until every sender is dropped, and returns the last catalog.
    pub(super) fn run(mut self, receiver: &flume::Receiver<Input>) -> Arc<Catalog> {
        // The retry has a fixed time, so that a stream of transient changes cannot put it off.
        let mut retry_at = None;
        loop {
            let first = match retry_at {
                None => receiver.recv().map_err(RecvTimeoutError::from),
                Some(due) if due <= Instant::now() => Err(RecvTimeoutError::Timeout),
                Some(due) => receiver.recv_deadline(due),
            };
            match first {
                Ok(first) => {
                    self.serve([first].into_iter().chain(receiver.drain()).flat_map(Input::into_requests).collect())
                }
                Err(RecvTimeoutError::Timeout) => {
                    retry_at = None;
                    self.serve(Vec::new());
                }
                Err(RecvTimeoutError::Disconnected) => {
                    if retry_at.is_some() {
                        self.serve(Vec::new());
                    }
                    return self.published.load_full();
                }
            }
            if self.published.load().has_in_doubt() {
                retry_at.get_or_insert_with(|| Instant::now() + RETRY_DELAY);
            } else {
                retry_at = None;
            }
        }
    }

    fn serve(&mut self, requests: Vec<CatalogRequest>) {
        let CatalogCommit { catalog, mut mail, failure } =
            CatalogCommit::new(&self.published.load_full(), requests, self.mesh.shard_count(), |catalog, changes| {
                if CatalogFile::only_adds(changes) {
                    self.file.commit(catalog, changes)
                } else {
                    self.folder.reserve().borrow(&*self.folder, || self.file.commit(catalog, changes))
                }
            });
        if let Some(error) = failure {
            self.report(error);
        }
        self.published.store(Arc::new(catalog));
        self.audit.record(mail.take_audit_events());
        super::send_batches(&mut mail, &self.mesh);
    }

    fn report(&self, error: StoreError) {
        self.failures.send(error).expect("the watch outlives those that report to it");
    }
}
