//! Drives one shard: gather what is ready, let the shard work, flush once.

use std::{
    convert::Infallible,
    io,
    net::TcpStream,
    ops::ControlFlow,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use arc_swap::{ArcSwap, Cache};
use rustls::ServerConfig;
use shardmq_shards::{Inbox, Mesh, Reactor};

use super::{
    Admitted, Clock, ShardInput, boot_clock, catalog_writer,
    cluster::{Packets, send_packets},
    cpu_sampler::CpuSampler,
    disk_threads::DiskQueue,
    disk_watch::Failures,
    logins, send_batches,
    tls::Tls,
    transport::{Detached, READ_SIZE_MAX, Transport},
};
use crate::{
    admin::AuditTrail,
    broker::Shard,
    catalog::Catalog,
    mail::Batch,
    model::{ConnectionId, IdMap, Timestamp},
    protocol::amqp091::{Interest, SocketAddresses},
};

/// The shard works on this much input at a time, while it is still in the cache.
const WORK_SIZE: usize = 128 << 10;
const INPUTS_PER_TURN: usize = 256;
/// Batches are handed over together until they have this many messages, which then are still in the cache.
const MESSAGES_AT_ONCE: u64 = 1024;
/// An idle shard with stored or delayed messages checks this often whether the wall clock has been set.
const CLOCK_CHECK_PERIOD: Duration = Duration::from_secs(1);

/// How a shard reaches everything outside it, apart from its sockets.
pub(super) struct Handles {
    pub(super) audit: Arc<AuditTrail>,
    pub(super) inbox: Inbox<ShardInput>,
    pub(super) mesh: Mesh<ShardInput>,
    pub(super) catalog: Cache<Arc<ArcSwap<Catalog>>, Arc<Catalog>>,
    pub(super) catalog_requests: catalog_writer::Sender,
    pub(super) logins: logins::Sender,
    pub(super) disk: DiskQueue,
    pub(super) clock: Clock,
    pub(super) network: Packets,
    pub(super) failures: Failures,
    pub(super) cpu_sampler: CpuSampler,
}

pub(super) struct ShardLoop {
    shard: Shard,
    reactor: Reactor,
    handles: Handles,
    transports: IdMap<ConnectionId, Transport>,
    /// These batches have been taken from the inbox, and not handed over yet.
    #[allow(clippy::vec_box, reason = "batches travel boxed")]
    batches: Vec<Box<Batch>>,
    closing: Option<flume::Sender<Infallible>>,
    clock_check_at: Timestamp,
}

impl ShardLoop {
    pub(super) fn new(shard: Shard, reactor: Reactor, handles: Handles) -> Self {
        Self {
            shard,
            reactor,
            handles,
            transports: IdMap::default(),
            batches: Vec::new(),
            closing: None,
            clock_check_at: Timestamp::default(),
        }
    }

    pub(super) async fn run(mut self) {
        // The buffer is the shard's, so an idle connection has none.
        let mut buffer = vec![0; READ_SIZE_MAX];
        let (mut ready, mut touched) = (Vec::new(), Vec::new());
        loop {
            if self.handles.cpu_sampler.shares_full_cpu() {
                // The kernel would share the CPU equally, so the lighter shards would spend their part on tiny batches
                // while the backlog waits at the heaviest. Taking turns keeps all the batches large.
                thread::yield_now();
            }
            let deadline = self.deadline();
            self.reactor.wait(&mut self.handles.inbox, deadline).await;
            if self.read_inbox().is_break() {
                let now = self.handles.clock.now();
                self.follow_wall_clock(now);
                self.shard.stop();
                return self.handles.disk.submit(self.shard.store(), now);
            }
            self.send_migrating();
            self.reactor.take_ready(&mut ready);
            let mut unworked = 0;
            for &token in &ready {
                if unworked >= WORK_SIZE {
                    self.shard.work();
                    unworked = 0;
                }
                unworked += self.read_socket(ConnectionId(token), &mut buffer);
            }

            let now = self.observe();
            self.follow_wall_clock(now);
            if let Some(loads) = self.handles.cpu_sampler.sample(now) {
                self.shard.observe_loads(loads);
            }
            self.shard.work();

            // The disk comes first, because it then works while the sockets are written to.
            self.handles.disk.submit(self.shard.store(), now);
            self.send_mail();
            self.send_migrating();
            self.shard.take_touched(&mut touched);
            for &id in &touched {
                self.flush_socket(id);
            }
            self.send_mail();
            if self.closing.is_some() && self.shard.is_quiet() {
                self.closing = None;
            }
        }
    }

    fn deadline(&mut self) -> Option<Instant> {
        let store = self.shard.store();
        let clock_check_at = (store.journaled() > 0 || store.has_due_times).then_some(self.clock_check_at);
        self.shard.deadline().into_iter().chain(clock_check_at).min().map(|time| self.handles.clock.instant(time))
    }

    /// The wall clock is read in every turn, so no message is confirmed before a correction for a jump is stored.
    fn follow_wall_clock(&mut self, now: Timestamp) {
        self.shard.set_clock_offset(self.handles.clock.offset_at(now));
        if now >= self.clock_check_at {
            self.clock_check_at = now + CLOCK_CHECK_PERIOD;
        }
    }

    /// Returns the time that the shard now has.
    fn observe(&mut self) -> Timestamp {
        let now = self.handles.clock.now();
        self.shard.observe(now, self.handles.catalog.load());
        self.shard.check_lease(boot_clock::now);
        now
    }

    fn read_inbox(&mut self) -> ControlFlow<()> {
        let mut messages = 0;
        for _ in 0..INPUTS_PER_TURN {
            let Some(input) = self.handles.inbox.take() else { break };
            if let ShardInput::Batch(batch) = &input {
                messages += batch.messages();
            }
            self.receive(input)?;
            if messages >= MESSAGES_AT_ONCE {
                messages = 0;
                self.hand_over_batches();
            }
        }
        self.hand_over_batches();
        ControlFlow::Continue(())
    }

    fn hand_over_batches(&mut self) {
        if !self.batches.is_empty() {
            self.observe();
            self.shard.receive_batches(self.batches.drain(..));
        }
    }

    fn receive(&mut self, input: ShardInput) -> ControlFlow<()> {
        if !matches!(input, ShardInput::Batch(_)) {
            self.hand_over_batches();
            self.observe();
        }
        match input {
            ShardInput::Batch(batch) => self.batches.push(batch),
            ShardInput::Report(report) => self.shard.receive_report(report),
            ShardInput::Peer(event) => self.shard.receive_peer_event(event),
            ShardInput::Alarm(reason) => self.shard.set_alarm(reason),
            ShardInput::DiskSpace(space) => self.shard.set_disk_space(space),
            ShardInput::ShardTask(task) => task(&mut self.shard),
            ShardInput::Connection(stream, admitted, addresses, tls) => self.adopt(stream, admitted, *addresses, tls),
            ShardInput::RoomWanted => self.shard.drop_slow_handshakes(),
            ShardInput::MigratingConnection(migrating, transport) => {
                let id = migrating.id;
                self.shard.adopt(*migrating);
                if let Some(transport) = transport {
                    self.attach(id, Ok(transport));
                }
            }
            ShardInput::CloseConnections(closing) => {
                self.closing = Some(closing);
                self.shard.shut_down();
            }
            ShardInput::Stop => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    }

    fn adopt(
        &mut self,
        stream: TcpStream,
        admitted: Admitted,
        addresses: SocketAddresses,
        tls: Option<Arc<ServerConfig>>,
    ) {
        let Admitted { descriptor, memory, silence } = admitted;
        let id = self.shard.connect(addresses);
        self.shard.begin_handshake(id, memory, silence);
        let tls = tls.map(|config| Tls::new(config).map(Box::new)).transpose();
        self.attach(id, tls.map(|tls| Detached { stream, tls, descriptor }));
        if let Some(transport) = self.transports.get_mut(&id) {
            transport.is_in_handshake = true;
        }
    }

    fn attach(&mut self, id: ConnectionId, transport: io::Result<Detached>) {
        match transport.and_then(|transport| Transport::attach(transport, id, &self.reactor)) {
            Ok(transport) => {
                self.transports.insert(id, transport);
            }
            Err(error) => self.disconnect(id, &error),
        }
    }

    /// Returns the number of bytes read.
    fn read_socket(&mut self, id: ConnectionId, buffer: &mut [u8]) -> usize {
        let Some(transport) = self.transports.get_mut(&id) else { return 0 };
        let read = transport.read(buffer, self.shard.interest(id), self.shard.input_size_max(id));
        if transport.is_in_handshake {
            let size = transport.take_received(read.as_ref().map_or(0, |input| input.len()));
            transport.is_in_handshake = self.shard.count_handshake_input(id, size);
        }
        match read {
            Ok([]) => self.shard.touch(id),
            Ok(input) => {
                if let Some(name) = transport.take_client_name() {
                    self.shard.certify(id, name);
                }
                self.shard.observe(self.handles.clock.now(), self.handles.catalog.load());
                self.shard.check_lease(boot_clock::now);
                let before = self.shard.outbox().publish_counts();
                let piece_size = if transport.has_large_messages() { input.len() } else { WORK_SIZE };
                for (index, piece) in input.chunks(piece_size).enumerate() {
                    if index > 0 {
                        self.shard.work();
                    }
                    self.shard.receive(id, piece);
                }
                transport.fit_reads(input.len(), self.shard.outbox().publish_counts().since(before));
                return input.len();
            }
            Err(error) => self.disconnect(id, &error),
        }
        0
    }

    fn flush_socket(&mut self, id: ConnectionId) {
        let (mut written, mut is_flushed) = (Ok(0), true);
        if let (Some(transport), Some(output)) = (self.transports.get_mut(&id), self.shard.output(id)) {
            written = transport.write(output);
            is_flushed = output.is_empty();
        }
        self.shard.wrote(id, *written.as_ref().unwrap_or(&0));
        match (written, self.shard.interest(id), self.transports.get_mut(&id)) {
            (Err(error), ..) => self.disconnect(id, &error),
            (_, Interest::HangUp, _) => {
                self.transports.remove(&id);
            }
            (_, interest, Some(transport)) => transport.follow(interest, is_flushed),
            (_, _, None) => {}
        }
    }

    fn disconnect(&mut self, id: ConnectionId, error: &io::Error) {
        self.transports.remove(&id);
        self.shard.disconnected(id, (error.kind() == io::ErrorKind::InvalidData).then(|| format!("TLS: {error}")));
    }

    fn send_migrating(&mut self) {
        for migrating in self.shard.take_migrating() {
            let transport = self.transports.remove(&migrating.id).map(Transport::detach);
            self.handles
                .mesh
                .send(migrating.to.into(), ShardInput::MigratingConnection(Box::new(migrating), transport));
        }
    }

    fn send_mail(&mut self) {
        let outbox = self.shard.outbox();
        self.handles.audit.record(outbox.take_audit_events());
        send_batches(outbox, &self.handles.mesh);
        for login in outbox.take_logins() {
            self.handles.logins.send(login.into()).expect("the thread for logins outlives the shards");
        }
        catalog_writer::send_requests(outbox, &self.handles.catalog_requests);
        if let Some(peers) = self.shard.peers() {
            send_packets(peers, &self.handles.network);
            if let Some(failure) = self.shard.take_failure() {
                self.handles.failures.send(failure).expect("the watch outlives those that report to it");
            }
        }
    }
}
