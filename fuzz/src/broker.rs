//! Two real shards with their store, worked in turns by one thread.

use std::{
    collections::{BTreeMap, VecDeque},
    net::Ipv4Addr,
    sync::Arc,
    time::Duration,
};

use rand::{SeedableRng, rngs::StdRng};
use shardmq::internals::{
    amqp::TableBuf,
    broker::{CatalogCommit, MigratingConnection, Queues, Shard},
    catalog::{Catalog, PasswordHash, Permission, QueueSpec, Record, User},
    mail::{Batch, Outbox, Reply},
    model::{ConnectionId, DiskAlarm, QueueAddress, Timestamp},
    protocol::amqp091::{Context, Interest, Pools, Settings, SocketAddresses},
    server,
    store::{self, JournalSeries, JournalWriter, Limits, Report, StoreError, SyncMode},
};
use shardmq_shards::Placement;

use super::{disk::MemoryDisk, socket::Socket};

pub const SHARDS: usize = 2;
/// Work that needs no time to pass ends long before this many turns.
const TURNS_MAX: usize = 10_000;

pub struct Broker {
    pub catalog: Arc<Catalog>,
    pub sockets: BTreeMap<ConnectionId, Socket>,
    now: Timestamp,
    disk: MemoryDisk,
    cores: Vec<Core>,
}

struct Core {
    shard: Shard,
    /// The sockets that it has now.
    connections: Vec<ConnectionId>,
    inbox: VecDeque<Mail>,
    series: JournalSeries,
    journal: JournalWriter,
}

enum Mail {
    Batch(Box<Batch>),
    Report(Report),
    /// With whether its socket is still open.
    MigratingConnection(Box<MigratingConnection>, bool),
}

/// Has the user guest, and the durable queues `a` and `b` with the ids 1 and 2.
pub fn catalog() -> Catalog {
    let mut catalog = Catalog::new(Placement::new(SHARDS as u16));
    catalog.restore(Record::User(Arc::new(User::new("guest".into(), PasswordHash::None, Vec::new())))).unwrap();
    catalog.restore(Record::Permission(Permission::full("/".into(), "guest".into()))).unwrap();
    for (name, id) in [("a".into(), 1), ("b".into(), 2)] {
        let (vhost, arguments) = ("/".into(), TableBuf::default());
        let spec = Arc::new(QueueSpec { vhost, name, durable: true, auto_delete: false, owner: None, arguments });
        catalog.restore(Record::Queue { id, spec }).unwrap();
    }
    catalog
}

impl Broker {
    pub fn start(disk: &MemoryDisk, catalog: Catalog) -> Result<Self, StoreError> {
        let (recovered_shards, takeover) = server::recover(disk, &catalog, SHARDS)?;
        takeover.run(disk)?;
        let (catalog, now) = (Arc::new(catalog), Timestamp(1 << 40));
        // Small, so that a few messages are enough for paging and checkpoints.
        let limits = Limits { page: 1024, segment_min: 128, journal: 32 << 10, ..Limits::new(64 << 10, SHARDS) };
        let pools = Pools::new(1 << 20, SHARDS);
        let cores = (0..).zip(recovered_shards).map(|(id, recovered_shard)| {
            let queues = Queues::new(id, limits, recovered_shard, &catalog, now);
            let settings = Settings { move_after: Some(1), ..Settings::default() };
            let mut context =
                Context::new(catalog.clone(), Outbox::new(id, SHARDS), settings, StdRng::seed_from_u64(id.into()));
            context.pools = pools.clone();
            let series = JournalSeries { incarnation: 1, shard: id };
            let journal = JournalWriter::new(Arc::new(disk.clone()), series, SyncMode::Always);
            Core {
                shard: Shard::new(context, queues),
                connections: Vec::new(),
                inbox: VecDeque::new(),
                series,
                journal,
            }
        });
        Ok(Self { cores: cores.collect(), catalog, sockets: BTreeMap::new(), now, disk: disk.clone() })
    }

    pub fn connect(&mut self, index: usize, first_bytes: Vec<u8>) -> ConnectionId {
        let (core, address) = (&mut self.cores[index], (Ipv4Addr::LOCALHOST, 0).into());
        core.shard.observe(self.now, &self.catalog);
        let id = core.shard.connect(SocketAddresses { peer: address, local: address, is_tls: false });
        core.connections.push(id);
        self.sockets.entry(id).or_default().unsent = first_bytes;
        id
    }

    /// Ready or unacknowledged, in all queues.
    pub fn messages(&self) -> u64 {
        let report = |address: QueueAddress| self.cores[usize::from(address.shard())].shard.report_queue(address);
        self.catalog.queue_addresses().filter_map(report).map(|queue| queue.ready + queue.unacked).sum()
    }

    pub fn set_alarm(&mut self, is_on: bool) {
        self.cores.iter_mut().for_each(|core| core.shard.set_alarm(is_on.then_some(DiskAlarm::LowSpace)));
    }

    pub fn wait(&mut self, time: Duration) {
        self.now = self.now + time;
        self.settle();
    }

    pub fn settle(&mut self) {
        let is_idle = |broker: &mut Self| (0..SHARDS).filter(|index| broker.turn(*index, usize::MAX)).count() == 0;
        assert!((0..TURNS_MAX).any(|_| is_idle(self)), "the work never ends");
    }

    /// Reads at most `read_size` bytes of each socket. Returns whether there was anything to do.
    pub fn turn(&mut self, index: usize, read_size: usize) -> bool {
        let core = &mut self.cores[index];
        core.shard.observe(self.now, &self.catalog);
        let mut is_busy = !core.inbox.is_empty();
        for mail in core.inbox.drain(..) {
            match mail {
                Mail::Batch(batch) => core.shard.receive_batches([batch]),
                Mail::Report(report) => core.shard.receive_report(report),
                Mail::MigratingConnection(migrating, has_socket) => {
                    core.connections.extend(has_socket.then_some(migrating.id));
                    core.shard.adopt(*migrating);
                }
            }
        }
        self.send(index);
        let core = &mut self.cores[index];
        is_busy |= core.read_sockets(&mut self.sockets, read_size);
        is_busy |= core.shard.deadline().into_iter().chain(core.journal.deadline()).any(|due| due <= self.now);
        core.shard.work();
        self.send(index);
        self.cores[index].write_sockets(&mut self.sockets);
        self.send(index);
        self.cores[index].use_disk(&self.disk, self.now);
        is_busy || self.cores.iter().any(|core| !core.inbox.is_empty())
    }

    /// Hangs up on every client, after which no session may be left, and stops cleanly.
    pub fn stop(mut self) {
        self.sockets.values_mut().for_each(|socket| (socket.has_ended, socket.is_stalled) = (true, false));
        self.set_alarm(false);
        self.settle();
        assert!(self.cores.iter().all(|core| core.shard.is_quiet()), "a connection outlives its client");
        for mut core in self.cores {
            core.shard.stop();
            core.use_disk(&self.disk, self.now);
            core.journal.close().unwrap();
        }
        store::mark_clean_stop(&self.disk).unwrap();
    }

    /// Also does the work of the threads for logins and for the catalog.
    fn send(&mut self, index: usize) {
        let (outbox, mut replies) = (self.cores[index].shard.outbox(), Outbox::off_shard(SHARDS));
        outbox.take_audit_events();
        for login in outbox.take_logins() {
            let is_right = login.credentials.password.upgrade().is_some_and(|password| *password == b"guest");
            replies.reply(login.from, if is_right { Reply::Done } else { Reply::Empty });
        }
        let (requests, mut batches) = (outbox.take_catalog_requests(), Vec::from_iter(outbox.take_batches()));
        if !requests.is_empty() {
            let CatalogCommit { catalog, mut mail, .. } =
                CatalogCommit::new(&self.catalog, requests, SHARDS, |_, _| Ok(()));
            self.catalog = Arc::new(catalog);
            batches.extend(mail.take_batches());
        }
        for (to, batch) in batches.into_iter().chain(replies.take_batches()) {
            self.cores[usize::from(to)].inbox.push_back(Mail::Batch(batch));
        }
        for migrating in self.cores[index].shard.take_migrating() {
            let has_socket = self.cores[index].connections.extract_if(.., |id| *id == migrating.id).count() > 0;
            self.cores[usize::from(migrating.to)]
                .inbox
                .push_back(Mail::MigratingConnection(Box::new(migrating), has_socket));
        }
    }
}

impl Core {
    fn read_sockets(&mut self, sockets: &mut BTreeMap<ConnectionId, Socket>, read_size: usize) -> bool {
        let mut has_read = false;
        self.connections.retain(|&id| {
            let socket = sockets.get_mut(&id).unwrap();
            if !socket.is_stalled && self.shard.output(id).is_some_and(|output| !output.is_empty()) {
                self.shard.touch(id);
            }
            match self.shard.interest(id) {
                Interest::Pause | Interest::HangUp => return true,
                _ if !socket.unsent.is_empty() => {
                    let size = read_size.min(socket.unsent.len()).min(self.shard.input_size_max(id));
                    self.shard.receive(id, socket.unsent.drain(..size).as_slice());
                }
                _ if socket.has_ended => {
                    self.shard.disconnected(id, None);
                    has_read = true;
                    return false;
                }
                _ => return true,
            }
            has_read = true;
            true
        });
        has_read
    }

    fn write_sockets(&mut self, sockets: &mut BTreeMap<ConnectionId, Socket>) {
        let mut touched = Vec::new();
        self.shard.take_touched(&mut touched);
        for id in touched {
            let (socket, mut size) = (sockets.get_mut(&id).unwrap(), 0);
            if let Some(output) = self.shard.output(id).filter(|_| !socket.is_stalled) {
                output.slices().for_each(|slice| socket.receive(&slice));
                size = output.len();
                output.consume(size);
            }
            self.shard.wrote(id, size);
            let interest = self.shard.interest(id);
            socket.is_closed |= matches!(interest, Interest::Finish | Interest::HangUp);
            self.connections.retain(|other| *other != id || interest != Interest::HangUp);
        }
    }

    fn use_disk(&mut self, disk: &MemoryDisk, now: Timestamp) {
        self.shard.store().take_append(now).into_iter().for_each(|append| self.journal.add(append));
        self.inbox.extend(self.journal.work(now).unwrap().map(Mail::Report));
        for job in self.shard.store().take_jobs() {
            let (report, error) = job.run(disk, self.series);
            assert!(error.is_none(), "a job failed: {error:?}");
            self.inbox.extend(report.map(Mail::Report));
        }
    }
}
