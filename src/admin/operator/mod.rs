//! The HTTP API's access to the shards.
//!
//! Each request that needs a queue has an endpoint of its own. So its gets, publishes and deletes take the same path as
//! a client's, under the same guarantees. Statistics come from short tasks on the shards, and in a cluster also from
//! the other nodes' operators.

mod clients;
mod events;
mod heads;
mod lease;
mod limits;
mod local_client;
mod logins;
mod membership;
mod moving;
mod peer_rpc;
mod queues;
mod sampler;
mod scan;
mod stats;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::oneshot;

pub(super) use self::{
    local_client::LocalClient,
    logins::NodeLogins,
    moving::{ChosenMover, Destination, Skipped},
    queues::QueueStatus,
    scan::Scan,
    stats::{DropReport, NodeReport, ShardReport, Totals},
};
use super::{AuditTrail, Node, SyncTimes, Usage, history::Histories};
use crate::{
    broker::{OnOtherShard, Shard},
    catalog::{Catalog, ClusterHealth, Command},
    mail::{Batch, Credentials, Outbox, Peers},
    model::{BootTime, ConnectionId, Error, ErrorKind, NodeId, QueueAddress, ShardId, Timestamp},
    protocol::amqp091::Traffic,
};

/// Runs on a shard's thread, between its other work.
pub type ShardTask = Box<dyn FnOnce(&mut Shard) + Send>;

/// What the operator needs from the server.
pub trait Handles: Send + Sync {
    fn now(&self) -> Timestamp;
    fn boot_time(&self) -> BootTime;
    fn catalog(&self) -> Arc<Catalog>;
    fn audit(&self) -> &Arc<AuditTrail>;
    /// Sends the batches and the changes for the catalog.
    fn send(&self, outbox: &mut Outbox);
    /// A password hash takes much time and memory, so one thread computes them for all protocols.
    fn check_password(&self, credentials: Credentials) -> oneshot::Receiver<bool>;
    fn send_packets(&self, peers: &mut Peers);
    fn catalog_leader(&self) -> Option<NodeId>;
    fn run_on_shard(&self, shard: ShardId, task: ShardTask);
    fn usage(&self) -> Usage;
    fn sync_times(&self, shard: ShardId) -> SyncTimes;
    /// The time is on the clock of [`now`](Self::now).
    fn certificate_expiry(&self) -> Option<Timestamp>;
}

pub struct Operator {
    pub(super) node: Node,
    pub(super) handles: Box<dyn Handles>,
    /// A node streams one backup at a time, which bounds the memory that backups take.
    pub(super) backup_turn: Arc<tokio::sync::Mutex<()>>,
    clients: Mutex<local_client::LocalClients>,
    peer_rpcs: Mutex<peer_rpc::PeerRpcs>,
    /// This counts the operator's own publishes and gets.
    traffic: Mutex<Traffic>,
    /// There is one sample for each shard.
    cpu_samples: Mutex<Vec<stats::CpuSample>>,
    histories: Mutex<Histories>,
}

impl Operator {
    pub fn new(node: Node, handles: impl Handles + 'static) -> Self {
        let cpu_samples = Mutex::new(vec![stats::CpuSample::at_start(node.started_at); node.cpus.len()]);
        let (backup_turn, clients, peer_rpcs, traffic, histories) = Default::default();
        Self { node, handles: Box::new(handles), backup_turn, clients, peer_rpcs, traffic, cpu_samples, histories }
    }

    /// Takes the mail that was sent to the operator's address.
    pub fn receive(&self, batch: Batch) {
        let clients = locked(&self.clients);
        for (to, event) in batch.events {
            clients.forward(to, event);
        }
    }

    /// Returns once every shard can see the change.
    pub(super) async fn change(self: &Arc<Self>, command: Command) -> Result<(), Error> {
        self.client().change(command).await
    }

    pub(super) fn traffic(&self) -> MutexGuard<'_, Traffic> {
        locked(&self.traffic)
    }

    pub(super) async fn run_on_shard<Output: Send + 'static>(
        &self,
        shard: ShardId,
        task: impl FnOnce(&mut Shard) -> Output + Send + 'static,
    ) -> Output {
        let (sender, answer) = oneshot::channel();
        self.handles.run_on_shard(shard, Box::new(move |shard| drop(sender.send(task(shard)))));
        answer.await.expect("the shards outlive the operator")
    }

    async fn close_own(&self, id: ConnectionId, reason: Arc<str>) {
        let mut next = Err(OnOtherShard(id.shard()));
        while let Err(OnOtherShard(shard)) = next {
            let reason = reason.clone();
            next = self.run_on_shard(shard, move |shard| shard.close(id, &reason)).await;
        }
    }

    /// Gives the disk alarms of this node and of those that it reaches.
    pub(super) async fn health(&self) -> ClusterHealth {
        self.run_on_shard(0, |shard| shard.health().clone()).await
    }

    /// Fails if an alarm blocks publishes to any of these queues.
    pub(super) async fn check_no_alarm(&self, queues: &[QueueAddress]) -> Result<(), Error> {
        match self.health().await.blocks(queues, &self.handles.catalog()) {
            Some(reason) => Err(ErrorKind::Unavailable.because(format_args!("publishers are blocked: {reason}"))),
            None => Ok(()),
        }
    }

    pub(super) fn shards(&self) -> std::ops::Range<ShardId> {
        0..self.node.cpus.len() as ShardId
    }
}

fn locked<Value>(mutex: &Mutex<Value>) -> MutexGuard<'_, Value> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
