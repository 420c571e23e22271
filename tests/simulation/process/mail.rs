//! What the broker's threads send each other.

use std::collections::VecDeque;

use shardmq::internals::{
    broker::MigratingConnection,
    mail::{Batch, CatalogRequest, LoginRequest, Outbox, Packet, PeerEvent},
    model::{DiskAlarm, ShardId, Timestamp},
    store::{Append, DiskSpace, Job, Report, Store, StoreError},
};

use super::shard::Attachment;
use crate::machine::SocketId;

pub enum Letter {
    ToShard(ShardId, Envelope),
    Append(ShardId, Append),
    Job(ShardId, Job),
    ToCatalog(Vec<CatalogRequest>),
    Login(LoginRequest),
    Packet(Packet),
    Failure(StoreError),
}

/// What a shard's inbox holds.
pub enum Envelope {
    Batch(Box<Batch>),
    Report(Report),
    Peer(PeerEvent),
    Alarm(Option<DiskAlarm>),
    DiskSpace(DiskSpace),
    Connection(SocketId),
    MigratingConnection(Box<MigratingConnection>, Attachment),
    /// An operator closes this connection, if the shard has it.
    Close(SocketId),
    CloseConnections,
    Stop,
}

/// The letters that one thread is about to send, in order.
#[derive(Default)]
pub struct Outgoing(VecDeque<Letter>);

impl Outgoing {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take_if(&mut self, is_sent: impl FnOnce() -> bool) -> Option<Letter> {
        self.0.pop_front_if(|_| is_sent())
    }

    pub fn add(&mut self, letters: impl IntoIterator<Item = Letter>) {
        self.0.extend(letters);
    }

    pub fn add_disk_work(&mut self, shard: ShardId, store: &mut Store, now: Timestamp) {
        self.add(store.take_append(now).map(|append| Letter::Append(shard, append)));
        self.add(store.take_jobs().into_iter().map(|job| Letter::Job(shard, job)));
    }

    pub fn add_mail(&mut self, outbox: &mut Outbox) {
        self.add(outbox.take_batches().map(|(shard, batch)| Letter::ToShard(shard, Envelope::Batch(batch))));
        outbox.take_audit_events();
        self.add(outbox.take_logins().into_iter().map(Letter::Login));
        self.add(Some(outbox.take_catalog_requests()).filter(|requests| !requests.is_empty()).map(Letter::ToCatalog));
    }
}
