//! One shard: its connections and queues, and the mail between them.
//!
//! A driver works a [`Shard`] in turns:
//!
//! 1. [`Shard::observe`] the time and the catalog after gathering any input, [`Shard::check_lease`], and hand the
//!    input over;
//! 2. [`Shard::work`], and hand the [`Shard::store`]'s work to the disk;
//! 3. write each of [`Shard::take_touched`] to its socket, and call [`Shard::wrote`];
//! 4. send what is in the [`Shard::outbox`].
//!
//! In a cluster, step 4 also sends the packets of [`Shard::peers`].
//!
//! After steps 1 and 2, it sends each of [`Shard::take_migrating`] on its way.

mod balancer;
mod catalog_commit;
mod checkpoint;
mod cluster;
mod connections;
mod conversions;
mod deadlines;
mod drops_in_doubt;
mod fanout;
mod held_bytes;
#[cfg(feature = "internals")]
mod in_flight;
mod lease;
mod load;
mod memory;
mod migration;
mod overdraft;
mod pending_replies;
mod queues;
mod table;
mod turn;
mod unused;

use std::{sync::Arc, time::Duration};

#[cfg(feature = "internals")]
pub use self::in_flight::InFlight;
use self::{
    balancer::{Balancer, Step},
    connections::Connections,
    held_bytes::HeldBytes,
    migration::Migrations,
    unused::UnusedQueues,
};
pub use self::{
    catalog_commit::CatalogCommit,
    cluster::{ReplicaReport, replay_wal},
    connections::OnOtherShard,
    load::Load,
    migration::MigratingConnection,
    overdraft::Overdraft,
    queues::{Queues, RecoveredShard},
};
use crate::{
    audit::{Actor, AuditEvent, Class},
    catalog::{Catalog, ClusterHealth},
    mail::{Batch, Outbox, PeerEvent, Peers},
    model::{BootTime, ClientKind, ConnectionId, CpuLoads, DiskAlarm, Name, QueueAddress, Timestamp},
    protocol::amqp091::{ConnectionReport, Context, Interest, Output, Reservation, SocketAddresses, Trace, Traffic},
    queue::{Drops, QueueReport},
    store::{DiskSpace, Report, Store, StoreError},
};

/// Mail within a shard is answered in the same turn, but only this often: a channel with many held frames
/// must not keep the sockets waiting.
const ROUNDS_MAX: usize = 8;
const SHUTDOWN: &str = "broker forced connection closure with reason 'shutdown'";
const DRAINED: &str = "this node is out of service; connect to another";

pub struct Shard {
    context: Context,
    connections: Connections,
    queues: Queues,
    migrations: Migrations,
    balancer: Balancer,
    load: Load,
    held_bytes: HeldBytes,
    unused_queues: UnusedQueues,
    is_shutting_down: bool,
}

impl Shard {
    pub fn new(context: Context, mut queues: Queues) -> Self {
        if let Some(cluster) = &mut queues.cluster {
            cluster.set_leaderless_pool(context.pools.leaderless.clone());
        }
        Self {
            context,
            connections: Connections::default(),
            queues,
            migrations: Migrations::default(),
            balancer: Balancer::default(),
            load: Load::default(),
            held_bytes: HeldBytes::default(),
            unused_queues: UnusedQueues::default(),
            is_shutting_down: false,
        }
    }

    /// The catalog must be loaded after the input was gathered. It is then at least as new as any that the
    /// input's sender had seen.
    pub fn observe(&mut self, now: Timestamp, catalog: &Arc<Catalog>) {
        self.context.now = now;
        if !Arc::ptr_eq(&self.context.catalog, catalog) {
            let earlier = std::mem::replace(&mut self.context.catalog, catalog.clone());
            if earlier.access_revision != catalog.access_revision {
                self.connections.touch_all(|connection| connection.review_access(&mut self.context));
                self.context.traffic.forget_deleted_vhosts(catalog, now);
            }
            if earlier.rules_revision != catalog.rules_revision {
                self.queues.follow_conversions(&earlier, catalog, &mut self.context.outbox, now);
            }
            if earlier.takes_clients() && !catalog.takes_clients() {
                self.connections.touch_all(|connection| connection.force_close(DRAINED, now));
            }
        }
    }

    /// Call it after each [`observe`](Self::observe). `clock` is read only in a cluster.
    #[inline]
    pub fn check_lease(&mut self, clock: impl FnOnce() -> BootTime) {
        if self.context.catalog.cluster.is_some() {
            lease::follow(clock(), &mut self.context, &mut self.connections, &mut self.queues);
        }
    }

    /// The wall clock is this many milliseconds ahead of the time that the shard is given.
    #[inline]
    pub fn set_clock_offset(&mut self, offset: i64) {
        self.queues.set_clock_offset(offset, &self.context.catalog, &mut self.context.outbox, self.context.now);
    }

    /// Call it about ten times a second while the shard works. It may make connections move to a less busy shard.
    pub fn observe_loads(&mut self, loads: CpuLoads) {
        if self.context.moves_connections() {
            match self.balancer.step(self.context.outbox.shard(), &loads) {
                Step::Nothing => {}
                Step::Measure => self.connections.reset_work(),
                Step::Shed(shedding) => self.connections.shed(shedding, self.context.now),
            }
        }
        self.context.loads = loads;
    }

    pub fn connect(&mut self, addresses: SocketAddresses) -> ConnectionId {
        let id = self.connections.add(addresses, &mut self.context);
        if !self.context.catalog.takes_clients() {
            self.disconnected(id, Some(DRAINED.into()));
        }
        id
    }

    /// `memory` covers the connection and its socket until the handshake is over. The socket has already waited for
    /// `silence` before it came here.
    pub fn begin_handshake(&mut self, id: ConnectionId, memory: Reservation, silence: Duration) {
        self.connections.begin_handshake(id, memory, silence);
    }

    /// The socket has given `size` bytes, before any decryption. Returns whether its input still has to be counted.
    pub fn count_handshake_input(&mut self, id: ConnectionId, size: usize) -> bool {
        self.connections.count_handshake_input(id, size, &self.context)
    }

    /// Makes room for a new connection that waits for a descriptor or for memory.
    pub fn drop_slow_handshakes(&mut self) {
        self.connections.drop_slow_handshakes(self.context.now);
    }

    /// Returns the most to read from a socket now. A connection would only buffer anything more.
    #[inline]
    pub fn input_size_max(&self, id: ConnectionId) -> usize {
        let quota_credit = self.context.narrowed_quota_credit().filter(|_| self.connections.has_quota(id));
        self.context.credit().min(quota_credit.unwrap_or(usize::MAX))
    }

    pub fn receive(&mut self, id: ConnectionId, input: &[u8]) {
        self.connections.receive(id, input, &mut self.context);
    }

    /// `fault` is why the driver has closed the socket, if the peer has not.
    pub fn disconnected(&mut self, id: ConnectionId, fault: Option<String>) {
        self.connections.touch(id);
        match (self.connections.get(id), fault) {
            (Some(connection), Some(fault)) => connection.drop_because(fault, self.context.now),
            (Some(connection), None) => connection.disconnected(self.context.now),
            (None, _) => {}
        }
    }

    /// The client has shown a certificate with this name.
    pub fn certify(&mut self, id: ConnectionId, name: Name) {
        if let Some(connection) = self.connections.get(id) {
            connection.certify(name);
        }
    }

    /// Marks a connection for this turn, since its socket may have room again.
    pub fn touch(&mut self, id: ConnectionId) {
        self.connections.touch(id);
    }

    /// The queues dispatch once for all the batches, so that many small ones still make long runs of deliveries.
    pub fn receive_batches(&mut self, batches: impl IntoIterator<Item = Box<Batch>>) {
        for batch in batches {
            self.load.from_other_shards += batch.messages();
            self.carry_out(batch);
        }
        self.queues.dispatch(&self.context.catalog, &mut self.context.outbox, self.context.now);
    }

    fn carry_out_and_dispatch(&mut self, batch: Box<Batch>) {
        self.carry_out(batch);
        self.queues.dispatch(&self.context.catalog, &mut self.context.outbox, self.context.now);
    }

    fn carry_out(&mut self, mut batch: Box<Batch>) {
        if batch.messages() > 0 {
            self.load.batch_sizes.record(batch.messages());
        }
        let Batch { events, delivered, .. } = &mut *batch;
        let mut messages = delivered.read();
        for (channel, event) in events.drain(..) {
            match self.connections.touch(channel.connection) {
                Some(connection) => connection.handle_event(channel.number, event, &mut messages, &mut self.context),
                None if self.context.outbox.kind_of(channel.connection) == ClientKind::Remote => {
                    self.context.outbox.event(channel, event)
                }
                None if channel == self.context.tracer.address() => {
                    self.context.tracer.handle(event, &mut messages, &mut self.context.outbox, self.context.now);
                }
                // A connection outlasts the mail to it, so this one is moving.
                None => self.migrations.held_mail(channel.connection).keep(channel, event, &mut messages),
            }
        }

        self.queues.carry_out(&mut batch, &self.context.catalog, &mut self.context.outbox, self.context.now);
        for &id in &batch.slow_consumers {
            if let Some(connection) = self.connections.touch(id) {
                connection.drop_if_stalled(self.context.now);
            }
        }
        for &message in &batch.moves {
            self.migrations.handle(message, &mut self.connections, &mut self.context.outbox);
        }
        self.context.outbox.recycle(batch);
    }

    pub fn receive_report(&mut self, report: Report) {
        self.queues.take_report(report, &self.context.catalog, &mut self.context.outbox, self.context.now);
    }

    pub fn receive_peer_event(&mut self, event: PeerEvent) {
        self.queues.take_peer_event(event, &self.context.catalog, &mut self.context.outbox, self.context.now);
        self.follow_alarms();
    }

    /// Returns `None` outside a cluster.
    pub fn peers(&mut self) -> Option<&mut Peers> {
        self.queues.cluster.as_mut().map(|cluster| cluster.peers())
    }

    /// Returns the error for which this node must stop, if there is one.
    pub fn take_failure(&mut self) -> Option<StoreError> {
        self.queues.cluster.as_mut()?.take_failure()
    }

    /// Says how much of the disk the shard's own writes may use.
    pub fn set_disk_space(&mut self, space: DiskSpace) {
        self.queues.set_disk_space(space, &self.context.catalog, &mut self.context.outbox, self.context.now);
    }

    /// Sets or clears the alarm of this node's own disk.
    pub fn set_alarm(&mut self, alarm: Option<DiskAlarm>) {
        if let Some(cluster) = &mut self.queues.cluster {
            cluster.set_alarm(alarm, self.context.now);
            self.follow_alarms();
        } else {
            let mut health = self.health().clone();
            health.set_own_alarm(alarm, self.context.now);
            self.set_health(health);
        }
    }

    fn follow_alarms(&mut self) {
        if let Some(health) = self.queues.cluster.as_mut().and_then(|cluster| cluster.take_changed_health().cloned()) {
            self.set_health(health);
        }
    }

    fn set_health(&mut self, health: ClusterHealth) {
        let had_alarm = self.health().has_any_alarm();
        // Every shard hears of an alarm, and the first one reports it.
        if self.context.outbox.shard() == 0 && health.own_alarm().is_some() != self.health().own_alarm().is_some() {
            let key = if health.own_alarm().is_some() { "alarm.set" } else { "alarm.cleared" };
            let event = AuditEvent::new(key, Class::Administration, &Actor::default());
            self.context.outbox.audit(event.text("source", "disk"));
        }
        self.queues.set_health(&health);
        self.context.set_health(health);
        if had_alarm {
            self.connections.touch_all(|connection| connection.unblock(&mut self.context));
        }
    }

    /// Records the state that is saved only at a clean stop. The store's next append is the last.
    pub fn stop(&mut self) {
        self.queues.stop();
    }

    /// Closes every connection with 320.
    pub fn shut_down(&mut self) {
        self.is_shutting_down = true;
        self.connections.touch_all(|connection| connection.force_close(SHUTDOWN, self.context.now));
    }

    pub fn work(&mut self) {
        self.context.outbox.tick(self.context.now);
        self.connections.tick(&mut self.context);
        self.queues.tick(&self.context.catalog, &mut self.context.outbox, self.context.now);
        for _ in 0..ROUNDS_MAX {
            self.advance();
            let Some(batch) = self.context.outbox.take_own_mail() else { break };
            self.carry_out_and_dispatch(batch);
        }
        self.advance();
        self.held_bytes.update(&self.queues, &self.context.catalog, self.context.outbox.shard(), self.context.now);
    }

    fn advance(&mut self) {
        self.connections.advance(&mut self.context);
        self.context.flush_traces();
        self.queues.maintain(&self.context.catalog, &mut self.context.outbox, self.context.now);
    }

    /// Replaces the contents of `ids` with the connections that may have output, or a new [`Interest`].
    pub fn take_touched(&mut self, ids: &mut Vec<ConnectionId>) {
        self.connections.take_touched(ids);
    }

    pub fn output(&mut self, id: ConnectionId) -> Option<&mut Output> {
        self.connections.get(id).map(|connection| connection.output())
    }

    pub fn interest(&mut self, id: ConnectionId) -> Interest {
        match self.connections.interest(id) {
            // The socket moves with the connection, and the new shard reads its input.
            Interest::HangUp if self.migrations.is_about_to_leave(id) => Interest::Pause,
            interest => interest,
        }
    }

    /// Ends a touched connection's turn, after its socket took `size` bytes.
    pub fn wrote(&mut self, id: ConnectionId, size: usize) {
        if let Some(shard) = self.connections.wrote(id, size, &mut self.context) {
            self.migrations.begin(id, shard, &mut self.context.outbox);
        }
    }

    pub fn outbox(&mut self) -> &mut Outbox {
        &mut self.context.outbox
    }

    pub fn store(&mut self) -> &mut Store {
        self.queues.store()
    }

    /// Returns when the next turn is due even without input.
    pub fn deadline(&self) -> Option<Timestamp> {
        if self.context.outbox.has_own_mail() || self.connections.any_touched() {
            return Some(Timestamp::default());
        }
        [
            self.connections.deadline(),
            self.queues.deadline(),
            self.context.outbox.deadline(),
            self.held_bytes.deadline(),
            lease::deadline(&self.context),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Returns whether stopping now would cut nothing short.
    pub fn is_quiet(&self) -> bool {
        self.connections.is_empty() && !self.queues.has_dead_letters_in_flight()
    }

    /// Call it after mail or work, before any socket is written to.
    pub fn take_migrating(&mut self) -> Vec<MigratingConnection> {
        self.migrations.take_ready()
    }

    pub fn adopt(&mut self, MigratingConnection { id, connection, mail, .. }: MigratingConnection) {
        self.connections.insert(id, connection);
        self.load.arrivals += 1;
        // Its mail may hold deliveries that its user has lost the right to.
        if let Some(connection) = self.connections.touch(id) {
            connection.review_access(&mut self.context);
        }
        for batch in [mail, self.migrations.take_held_mail(id)].into_iter().flatten() {
            self.carry_out_and_dispatch(batch);
        }
        // It has missed whatever either shard told all of its connections meanwhile.
        let Some(connection) = self.connections.touch(id) else { return };
        connection.unblock(&mut self.context);
        if self.is_shutting_down {
            connection.force_close(SHUTDOWN, self.context.now);
        } else if !self.context.catalog.takes_clients() {
            connection.force_close(DRAINED, self.context.now);
        }
    }

    /// Traces what a request of the HTTP API has done with a message.
    pub fn trace(&mut self, trace: &Trace<'_>) {
        self.context.trace(trace);
    }

    pub fn load(&self) -> Load {
        self.load
    }

    pub fn traffic(&self) -> &Traffic {
        &self.context.traffic
    }

    pub fn traffic_mut(&mut self) -> &mut Traffic {
        &mut self.context.traffic
    }

    /// Returns the disk alarms of this node and of those that it reaches.
    pub fn health(&self) -> &ClusterHealth {
        self.context.health()
    }

    /// Returns the connections that this shard accepted, wherever they are now.
    pub fn connection_ids(&self) -> Vec<ConnectionId> {
        self.connections.accepted_here(&self.context.outbox)
    }

    /// Returns `None` for a connection that is not open.
    pub fn report_connection(&mut self, id: ConnectionId) -> Result<Option<ConnectionReport>, OnOtherShard> {
        let connection = self.connections.find(id, &self.context.outbox)?;
        let report = connection.and_then(|connection| connection.report(self.context.outbox.shard(), self.context.now));
        let clock_offset = self.store().clock_offset;
        Ok(report.map(|report| ConnectionReport { connected_at: report.connected_at.shifted(clock_offset), ..report }))
    }

    /// Closes one connection with 320.
    pub fn close(&mut self, id: ConnectionId, reason: &str) -> Result<(), OnOtherShard> {
        self.connections.touch(id);
        if let Some(connection) = self.connections.find(id, &self.context.outbox)? {
            connection.force_close(reason, self.context.now);
        }
        Ok(())
    }

    /// Returns `None` unless this node has a replica of the queue.
    pub fn report_replica(&self, address: QueueAddress) -> Option<ReplicaReport> {
        self.queues.report_replica(address)
    }

    /// Whether the queue has been converted, and has yet to store its earlier transient messages.
    pub fn is_converting(&self, address: QueueAddress) -> bool {
        self.queues.is_converting(address)
    }

    pub fn drops(&self) -> &Drops {
        self.queues.drops()
    }

    /// Gives only the message counts and the flows, which are cheap enough to read regularly.
    pub fn report_queue_counts(&self, address: QueueAddress) -> Option<QueueReport> {
        self.queues.report_counts(address, self.context.now)
    }

    pub fn report_queue(&self, address: QueueAddress) -> Option<QueueReport> {
        self.queues.report(address, self.context.now)
    }

    /// Reports on a queue for which [`report_queue`](Self::report_queue) has nothing.
    pub fn report_unused_queue(&mut self, address: QueueAddress) -> QueueReport {
        let Context { catalog, now, .. } = &self.context;
        QueueReport::of_unused(self.unused_queues.since(address.id(), catalog.next_queue_id(), *now), *now)
    }

    #[cfg(feature = "internals")]
    pub fn in_flight(&mut self) -> InFlight {
        let connections = self.connections.ids().into_iter();
        InFlight {
            input_credit: connections.filter_map(|id| Some(self.connections.get(id)?.credit_in_use())).sum(),
            ingress: self.context.ingress(),
            mail_for_migrating: self.migrations.held_mail_count(),
            ..self.queues.in_flight()
        }
    }
}
