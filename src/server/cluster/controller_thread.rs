//! The thread that drives the [`Controller`], in place of a standalone broker's catalog writer. It syncs its own
//! journal.

use std::sync::{
    Arc,
    atomic::{AtomicU8, Ordering::Relaxed},
};

use arc_swap::ArcSwap;
use flume::RecvTimeoutError;
use shardmq_shards::Mesh;

use super::{Packets, send_packets};
use crate::{
    admin::AuditTrail,
    audit::AuditEvent,
    catalog::{Catalog, QuorumStatus},
    controller::Controller,
    server::{
        Clock, DataDir, ShardInput, administrator_reset, boot_clock, catalog_writer::Input, disk_watch::Failures,
        send_batches,
    },
    store::{JournalSeries, JournalWriter, StoreError, SyncMode},
};

pub(in crate::server) struct ControllerThread {
    pub(in crate::server) controller: Controller,
    pub(in crate::server) audit: Arc<AuditTrail>,
    pub(in crate::server) has_reset_file: bool,
    /// These describe what the node brings to its cluster when it joins.
    pub(in crate::server) events_of_join: Vec<AuditEvent>,
    pub(in crate::server) folder: Arc<DataDir>,
    pub(in crate::server) incarnation: u64,
    pub(in crate::server) clock: Clock,
    pub(in crate::server) published: Arc<ArcSwap<Catalog>>,
    /// This is the id of the catalog's leader, or 0 if there is none.
    pub(in crate::server) leader: Arc<AtomicU8>,
    pub(in crate::server) mesh: Mesh<ShardInput>,
    pub(in crate::server) network: Packets,
    pub(in crate::server) failures: Failures,
}

impl ControllerThread {
    /// Runs until every sender is dropped, and returns the last catalog.
    pub(in crate::server) fn run(mut self, inputs: &flume::Receiver<Input>) -> Arc<Catalog> {
        let series = JournalSeries { incarnation: self.incarnation, shard: JournalSeries::OF_CATALOG };
        let mut journal = JournalWriter::new(self.folder.clone(), series, SyncMode::Always);
        loop {
            self.controller.work(self.clock.now(), boot_clock::now());
            self.flush();
            for job in self.controller.store().take_jobs() {
                // If a job fails to remove a file, the next replacement of the journal does so.
                self.report(job.run(&*self.folder, series).1);
            }
            if let Some(append) = self.controller.store().take_append(self.clock.now()) {
                journal.add(append);
            }
            let report = match journal.work(self.clock.now()) {
                Ok(report) => report,
                Err(error) => {
                    self.report(Some(error));
                    None
                }
            };
            let due = match report {
                Some(_) => Some(self.clock.now()),
                None => self.controller.deadline().into_iter().chain(journal.deadline()).min(),
            };
            if let Some(report) = report {
                self.controller.receive_report(report, self.clock.now());
            }
            let first = match due {
                Some(due) => inputs.recv_deadline(self.clock.instant(due)),
                None => inputs.recv().map_err(RecvTimeoutError::from),
            };
            if matches!(first, Err(RecvTimeoutError::Disconnected)) {
                self.report(journal.close().err());
                return self.published.load_full();
            }
            for input in first.into_iter().chain(inputs.drain()) {
                match input {
                    Input::Requests(requests) => self.controller.request(requests, self.clock.now()),
                    Input::Alarm(alarm) => self.controller.set_alarm(alarm, self.clock.now()),
                    Input::Peer(event) => self.controller.receive(event, self.clock.now()),
                }
            }
        }
    }

    fn flush(&mut self) {
        // Once the request to join has left, the cluster may apply its reset without this node ever hearing of that.
        if self.has_reset_file && self.controller.has_proposed() {
            self.has_reset_file = false;
            if let Err(error) = administrator_reset::remove(&self.folder) {
                tracing::error!("{error:#}");
            }
        }
        let earlier = self.controller.take_snapshot().map(|catalog| self.published.swap(catalog));
        self.leader.store(self.controller.leader().unwrap_or(0), Relaxed);
        self.audit.record(self.controller.outbox().take_audit_events());
        send_batches(self.controller.outbox(), &self.mesh);
        send_packets(self.controller.peers(), &self.network);
        // Logging comes last, so that a change is in effect by the time that anyone reads of it.
        if let Some(earlier) = earlier {
            if earlier.check_joined().is_err() && self.published.load().check_joined().is_ok() {
                self.audit.record(self.events_of_join.drain(..));
            }
            log_status_changes(&earlier, &self.published.load());
        }
        let failure = self.controller.take_failure();
        self.report(failure);
    }

    fn report(&self, error: Option<StoreError>) {
        if let Some(error) = error {
            self.failures.send(error).expect("the watch outlives those that report to it");
        }
    }
}

fn log_status_changes(earlier: &Catalog, later: &Catalog) {
    let (Some(before), Some(after)) = (&earlier.cluster, &later.cluster) else { return };
    if after.has_joined() && !before.has_joined() {
        tracing::info!(node = after.own.node(), members = after.membership.members.len(), "joined the cluster");
    }
    if after.feature_level > before.feature_level && before.membership.id.is_some() {
        tracing::info!(feature_level = after.feature_level.0, "the cluster's feature level has risen");
    }
    match (before.quorum_status(), after.quorum_status()) {
        (QuorumStatus::Joining | QuorumStatus::InQuorum, QuorumStatus::CutOff) => {
            tracing::warn!("cut off from the catalog's leader")
        }
        (QuorumStatus::CutOff, QuorumStatus::InQuorum) => tracing::info!("in touch with the catalog's leader again"),
        _ => {}
    }
}
