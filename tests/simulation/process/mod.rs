//! One run of the broker. Its threads take steps, in an order that the seed chooses.
//!
//! This folder stands in for `src/server`. All that it drives is the broker's own code.

mod catalog;
mod disk_threads;
mod mail;
mod shard;
mod space_watch;

use std::{collections::VecDeque, sync::Arc};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use shardmq::internals::{
    broker::{Queues, Shard},
    catalog::{Catalog, Command, DEFAULT_VHOST},
    mail::{Batch, CatalogRequest, LoginRequest, Outbox, Reply, Request},
    model::{ChannelAddress, ConnectionId, QueueAddress, ShardId, Timestamp},
    protocol::amqp091::{self, Context, Pools},
    server,
    store::{JournalSeries, Limits, StoreError, SyncMode},
};

use self::catalog::CatalogWriter;
pub use self::{
    catalog::{CatalogFile, PASSWORD, USER},
    disk_threads::{DiskThreads, DiskWatch},
    mail::{Envelope, Letter, Outgoing},
    shard::ShardLoop,
    space_watch::SpaceWatch,
};
use crate::{
    machine::{Choose, Machine},
    topology::{Slot, short},
};

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    pub shard_count: ShardId,
    pub sync: SyncMode,
    pub limits: Limits,
    /// For what cannot move to disk.
    pub memory_limit: u64,
    pub move_after: Option<u64>,
}

pub struct Process {
    pub writer: CatalogWriter,
    pub watch: DiskWatch,
    pub space: SpaceWatch,
    pub pools: Pools,
    pub answers_owed_to_operator: usize,
    shards: Vec<ShardLoop>,
    disks: Vec<DiskThreads>,
    logins: VecDeque<LoginRequest>,
    threads: Vec<Thread>,
}

struct Thread {
    role: Role,
    /// How likely it is to be the next to run.
    speed: u32,
    /// It sends these one by one, so others can act on the first before the last has arrived.
    outgoing: Outgoing,
}

#[derive(Debug, Clone, Copy)]
enum Role {
    Shard(usize),
    Journal(usize),
    Segments(usize),
    Catalog,
    Logins,
    Watch,
    Space,
}

impl Process {
    pub fn start(file: &CatalogFile, settings: Settings, machine: &mut Machine) -> Result<Self, StoreError> {
        let (count, run) = (usize::from(settings.shard_count), machine.random.random());
        let writer = CatalogWriter::open(file.clone(), settings.shard_count);
        let connections = amqp091::Settings { move_after: settings.move_after, ..Default::default() };
        let pools = Pools::new(settings.memory_limit, count);
        let (mut shards, mut disks) = (Vec::new(), Vec::new());
        let (recovered_shards, takeover) = server::recover(&machine.disk, &writer.published, count)?;
        let space = SpaceWatch::open(&machine.disk, count);
        takeover.run(&machine.disk)?;
        for (recovered_shard, id) in recovered_shards.into_iter().zip(0..) {
            let queues = Queues::new(id, settings.limits, recovered_shard, &writer.published, machine.now);
            let (outbox, random) = (Outbox::new(id, count), StdRng::from_rng(&mut machine.random));
            let mut context = Context::new(writer.published.clone(), outbox, connections, random);
            context.pools = pools.clone();
            shards.push(ShardLoop::new(Shard::new(context, queues)));
            disks.push(DiskThreads::new(&machine.disk, JournalSeries { incarnation: run, shard: id }, settings.sync));
        }
        let roles = (0..count).flat_map(|index| [Role::Shard(index), Role::Journal(index), Role::Segments(index)]);
        let threads = roles.chain([Role::Catalog, Role::Logins, Role::Watch, Role::Space]);
        let threads = threads.map(|role| Thread { role, speed: 1, outgoing: Outgoing::default() }).collect();
        let mut process = Self {
            writer,
            watch: DiskWatch::default(),
            space,
            pools,
            answers_owed_to_operator: 0,
            shards,
            disks,
            logins: VecDeque::new(),
            threads,
        };
        if process.space.is_ready(machine.now) {
            // The first measurement comes before any shard's first turn.
            let mut outgoing = Outgoing::default();
            process.measure_space(machine, &mut outgoing);
            while let Some(letter) = outgoing.take_if(|| true) {
                process.deliver(letter, machine);
            }
        }
        Ok(process)
    }

    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.writer.published
    }

    pub fn shard_count(&self) -> usize {
        self.shards.len()
    }

    pub fn shard(&mut self, index: usize) -> &mut Shard {
        &mut self.shards[index].shard
    }

    pub fn send(&mut self, shard: usize, envelope: Envelope) {
        self.shards[shard].inbox.push_back(envelope);
    }

    pub fn send_to_all(&mut self, envelope: impl Fn() -> Envelope) {
        self.shards.iter_mut().for_each(|shard| shard.inbox.push_back(envelope()));
    }

    pub fn administer(&mut self, command: Command) {
        self.writer.requests.push(CatalogRequest { command, by: Default::default(), then: None, reply_shard: 0 });
    }

    /// As the HTTP API does. To a queue, an operator is a channel on the shard after the last.
    pub fn ask_as_operator(&mut self, slot: Slot, request: impl FnOnce(ChannelAddress, QueueAddress) -> Request) {
        let Some(queue) = self.address_of(slot) else { return };
        let from = ChannelAddress { connection: ConnectionId::new(self.shards.len() as ShardId, 1), number: 1 };
        let mut batch = Box::<Batch>::default();
        batch.requests.push(request(from, queue));
        self.send(queue.shard().into(), Envelope::Batch(batch));
        self.answers_owed_to_operator += 1;
    }

    pub fn address_of(&self, slot: Slot) -> Option<QueueAddress> {
        Some(self.catalog().vhost(&DEFAULT_VHOST.into()).ok()?.find_queue(short(slot.name))?.address)
    }

    /// Makes some threads much slower than others.
    pub fn shuffle_speeds(&mut self, machine: &mut Machine) {
        self.threads.iter_mut().for_each(|thread| thread.speed = machine.random.one_of(&[1, 10, 100, 100]));
    }

    /// Lets one shard run whenever it can, all but surely.
    pub fn favour(&mut self, shard: usize) {
        for thread in &mut self.threads {
            thread.speed = if matches!(thread.role, Role::Shard(index) if index == shard) { 1_000_000 } else { 1 };
        }
    }

    /// Returns whether any thread had something to do.
    pub fn step(&mut self, machine: &mut Machine) -> bool {
        let ready: Vec<_> = (0..self.threads.len()).filter(|it| self.is_ready(&self.threads[*it], machine)).collect();
        let Ok(&chosen) = ready.choose_weighted(&mut machine.random, |it| self.threads[*it].speed) else {
            return false;
        };
        let (role, mut outgoing) = (self.threads[chosen].role, std::mem::take(&mut self.threads[chosen].outgoing));
        if outgoing.is_empty() {
            trace!("{} {role:?}", machine.now.0);
            self.work(role, machine, &mut outgoing);
        }
        while let Some(letter) = outgoing.take_if(|| !machine.random.one_in(5)) {
            self.deliver(letter, machine);
        }
        self.threads[chosen].outgoing = outgoing;
        true
    }

    /// When a thread next wakes by itself.
    pub fn deadline(&self, machine: &Machine) -> Option<Timestamp> {
        let shards = self.shards.iter().map(ShardLoop::deadline);
        let disks = self.disks.iter().flat_map(|disk| [disk.journal_deadline(), disk.jobs.deadline()]);
        shards
            .chain(disks)
            .chain([self.writer.retry_at, self.watch.deadline(machine.now), self.space.deadline()])
            .flatten()
            .min()
    }

    pub fn have_shards_stopped(&self) -> bool {
        self.shards.iter().all(ShardLoop::has_stopped)
    }

    pub fn has_a_journal_failed(&self) -> bool {
        self.disks.iter().any(|disk| disk.has_journal_failed)
    }

    /// The end of a clean stop, once every thread is idle.
    pub fn close_journals(self, machine: &Machine) -> Result<(), StoreError> {
        let closed: Vec<_> = self.disks.into_iter().map(|disk| disk.close(&machine.disk)).collect();
        closed
            .into_iter()
            .collect::<Result<(), _>>()
            .and_then(|()| server::record_clean_stop(&machine.disk, &self.writer.published))
    }

    fn is_ready(&self, thread: &Thread, machine: &Machine) -> bool {
        !thread.outgoing.is_empty()
            || match thread.role {
                Role::Shard(index) => self.shards[index].is_ready(machine),
                Role::Journal(index) => self.disks[index].is_journal_ready(machine.now),
                Role::Segments(index) => self.disks[index].is_job_ready(machine.now),
                Role::Catalog => self.writer.is_ready(machine.now),
                Role::Logins => !self.logins.is_empty(),
                Role::Watch => self.watch.is_ready(machine.now),
                Role::Space => self.space.is_ready(machine.now),
            }
    }

    fn work(&mut self, role: Role, machine: &mut Machine, outgoing: &mut Outgoing) {
        match role {
            Role::Shard(index) => self.shards[index].step(&self.writer.published, machine, outgoing),
            Role::Journal(index) => self.disks[index].write_journal(machine, outgoing),
            Role::Segments(index) => self.disks[index].run_job(machine, outgoing),
            Role::Catalog => self.writer.serve(self.shards.len(), machine, outgoing),
            Role::Logins => check_logins(self.logins.drain(..), self.shards.len(), outgoing),
            Role::Watch => self.watch.announce(self.shards.len(), machine.now, outgoing),
            Role::Space => self.measure_space(machine, outgoing),
        }
    }

    fn measure_space(&mut self, machine: &Machine, outgoing: &mut Outgoing) {
        if let Some(space) = self.space.check(machine.now) {
            outgoing.add((0..).take(self.shards.len()).map(|shard| Letter::ToShard(shard, Envelope::DiskSpace(space))));
        }
        self.watch.is_low_on_space = self.space.is_low();
    }

    fn deliver(&mut self, letter: Letter, machine: &Machine) {
        match letter {
            Letter::ToShard(shard, Envelope::Batch(batch)) if usize::from(shard) == self.shards.len() => {
                self.answers_owed_to_operator -= batch.events.len();
            }
            Letter::ToShard(shard, mut envelope) => {
                if let (Some(plant), Envelope::Batch(batch)) = (machine.plant, &mut envelope) {
                    plant.tamper_with(batch);
                }
                self.send(shard.into(), envelope);
            }
            Letter::Append(shard, append) => self.disks[usize::from(shard)].appends.push(append),
            Letter::Job(_, job) if machine.plant.is_some_and(|plant| plant.swallows(&job)) => {}
            Letter::Job(shard, job) => self.disks[usize::from(shard)].jobs.push(job, machine.now),
            Letter::ToCatalog(requests) => self.writer.requests.extend(requests),
            Letter::Login(request) => self.logins.push_back(request),
            Letter::Packet(_) => unreachable!("a broker on its own has no peers"),
            Letter::Failure(error) => self.watch.note_failure(&error, machine.now),
        }
    }
}

pub fn check_logins(logins: impl IntoIterator<Item = LoginRequest>, shard_count: usize, outgoing: &mut Outgoing) {
    let mut outbox = Outbox::off_shard(shard_count);
    for LoginRequest { from, credentials } in logins {
        outbox.reply(from, if credentials.verify(&mut Default::default()) { Reply::Done } else { Reply::Empty });
    }
    outgoing.add_mail(&mut outbox);
}
