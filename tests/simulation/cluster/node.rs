//! One run of a node. As in a single broker's [`Process`](crate::process::Process), its threads take steps.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use shardmq::internals::{
    broker::{Queues, Shard},
    catalog::{Catalog, Cluster, Command},
    controller::{BootstrapSeed, Controller, Hello, Setup, Stored},
    mail::{CatalogRequest, Outbox, Packet, PeerEvent, Port},
    model::{DiskAlarm, NodeId, ShardId, Timestamp},
    protocol::amqp091::{self, Context, Pools},
    server,
    store::{JournalSeries, Limits, Report, StoreError, SyncMode},
};

use crate::{
    machine::{Choose, Machine},
    process::{DiskThreads, DiskWatch, Envelope, Letter, Outgoing, ShardLoop, check_logins},
};

pub struct Node {
    pub catalog: Arc<Catalog>,
    pub shards: Vec<ShardLoop>,
    /// They have no limits unless a script sets some.
    pub pools: Pools,
    /// What the network has not taken yet.
    pub packets: Vec<Packet>,
    controller: Controller,
    /// Its thread stands still while its journal does, as the real one's does. Otherwise it meets more interleavings.
    controller_waits_for_disk: bool,
    inputs: VecDeque<Input>,
    /// Each shard's, and then the controller's.
    disks: Vec<DiskThreads>,
    pub watch: DiskWatch,
    threads: Vec<(Role, Outgoing)>,
}

pub struct Settings {
    pub id: NodeId,
    pub peers: BTreeMap<NodeId, String>,
    pub shard_count: ShardId,
    pub limits: Limits,
    pub seed: BootstrapSeed,
}

enum Input {
    Requests(Vec<CatalogRequest>),
    Peer(PeerEvent),
    Report(Report),
    Alarm(Option<DiskAlarm>),
}

#[derive(Debug, Clone, Copy)]
enum Role {
    Shard(usize),
    Journal(usize),
    Segments(usize),
    Controller,
    Watch,
}

impl Node {
    pub fn start(settings: Settings, machine: &mut Machine) -> Result<Self, StoreError> {
        let Settings { id, peers: addresses, shard_count, limits, seed } = settings;
        let (run, count) = (machine.random.random(), usize::from(shard_count));
        let mut stored = Stored::read(&machine.disk, run, shard_count)?;
        let catalog = stored.catalog.take();
        let new = || Catalog::of_node(stored.replica_for(id, machine.random.random()), run, shard_count);
        let catalog = Arc::new(catalog.unwrap_or_else(new));
        let sessions = amqp091::Settings { move_after: machine.random.one_of(&[None, Some(8)]), ..Default::default() };
        let mut shards = Vec::new();
        let pools = Pools::new(u64::MAX, count);
        let (recovered_shards, takeover) = server::recover(&machine.disk, &catalog, count)?;
        takeover.run(&machine.disk)?;
        for (recovered_shard, shard) in recovered_shards.into_iter().zip(0..) {
            let queues = Queues::new(shard, limits, recovered_shard, &catalog, machine.now);
            let random = StdRng::from_rng(&mut machine.random);
            let mut context = Context::new(catalog.clone(), Outbox::new(shard, count), sessions, random);
            context.pools = pools.clone();
            shards.push(ShardLoop::new(Shard::new(context, queues)));
        }
        let series =
            (0..shard_count).chain([JournalSeries::OF_CATALOG]).map(|shard| JournalSeries { incarnation: run, shard });
        let disks = series.map(|series| DiskThreads::new(&machine.disk, series, SyncMode::Always)).collect();
        let (cluster_id, journal_size) = (machine.random.random(), limits.journal as u64);
        let setup = Setup { addresses, shard_count, has_data: false, seed, cluster_id, journal_size };
        let controller = Controller::new(setup, stored, catalog.clone(), machine.now);
        let roles =
            (0..count).map(Role::Shard).chain((0..=count).flat_map(|it| [Role::Journal(it), Role::Segments(it)]));
        let threads = roles.chain([Role::Controller, Role::Watch]).map(|role| (role, Outgoing::default())).collect();
        // No input, but a first turn.
        let inputs = VecDeque::from([Input::Requests(Vec::new())]);
        Ok(Self {
            catalog,
            shards,
            pools,
            packets: Vec::new(),
            controller,
            controller_waits_for_disk: machine.random.one_in(2),
            inputs,
            disks,
            watch: DiskWatch::default(),
            threads,
        })
    }

    pub fn cluster(&self) -> &Cluster {
        self.catalog.cluster.as_ref().expect("it is a node")
    }

    pub fn hello(&self) -> Hello {
        Hello::of(self.cluster(), self.shards.len() as ShardId, false)
    }

    pub fn catalog_leader(&self) -> Option<NodeId> {
        self.controller.leader()
    }

    pub fn has_journal_work(&self, now: Timestamp) -> bool {
        self.disks.iter().any(|disk| disk.is_journal_ready(now))
    }

    pub fn administer(&mut self, command: Command) {
        self.inputs.push_back(Input::Requests(vec![CatalogRequest {
            command,
            by: Default::default(),
            then: None,
            reply_shard: 0,
        }]));
    }

    /// Without a port it is for all.
    pub fn tell(&mut self, port: Option<Port>, event: PeerEvent) {
        match port {
            Some(Port::Shard(shard)) => self.shards[usize::from(shard)].inbox.push_back(Envelope::Peer(event)),
            Some(_) => self.inputs.push_back(Input::Peer(event)),
            None => {
                self.shards.iter_mut().for_each(|shard| shard.inbox.push_back(Envelope::Peer(event.clone())));
                self.inputs.push_back(Input::Peer(event));
            }
        }
    }

    /// The threads that have something to do. The disk's do not while it `is_stalled`.
    pub fn ready_threads(&self, is_stalled: bool, machine: &Machine) -> Vec<usize> {
        let is_ready = |(role, outgoing): &(Role, Outgoing)| {
            !outgoing.is_empty()
                || match *role {
                    Role::Shard(index) => self.shards[index].is_ready(machine),
                    Role::Journal(index) => !is_stalled && self.disks[index].is_journal_ready(machine.now),
                    Role::Segments(index) => !is_stalled && self.disks[index].is_job_ready(machine.now),
                    Role::Controller if self.is_controller_blocked(is_stalled, machine) => false,
                    Role::Controller => {
                        !self.inputs.is_empty() || self.controller.deadline().is_some_and(|it| it <= machine.now)
                    }
                    Role::Watch => self.watch.is_ready(machine.now),
                }
        };
        (0..self.threads.len()).filter(|thread| is_ready(&self.threads[*thread])).collect()
    }

    /// When a thread next wakes by itself.
    pub fn deadline(&self, is_stalled: bool, machine: &Machine) -> Option<Timestamp> {
        let controller = self.controller.deadline().filter(|_| !self.is_controller_blocked(is_stalled, machine));
        self.deadline_with(controller, is_stalled, machine)
    }

    /// Whether it wakes for nothing but its lease.
    pub fn is_asleep(&self, machine: &Machine) -> bool {
        self.deadline_with(self.controller.deadline_apart_from_leases(), false, machine).is_none()
    }

    fn is_controller_blocked(&self, is_stalled: bool, machine: &Machine) -> bool {
        is_stalled && self.controller_waits_for_disk && self.disks[self.shards.len()].is_journal_ready(machine.now)
    }

    fn deadline_with(&self, controller: Option<Timestamp>, is_stalled: bool, machine: &Machine) -> Option<Timestamp> {
        let journals = self.disks.iter().filter(|_| !is_stalled).map(DiskThreads::journal_deadline);
        let jobs = self.disks.iter().filter(|_| !is_stalled).map(|disk| disk.jobs.deadline());
        let others = [controller, self.watch.deadline(machine.now)];
        self.shards.iter().map(ShardLoop::deadline).chain(journals).chain(jobs).chain(others).flatten().min()
    }

    pub fn step(&mut self, thread: usize, machine: &mut Machine) {
        let (role, mut outgoing) = (self.threads[thread].0, std::mem::take(&mut self.threads[thread].1));
        if outgoing.is_empty() {
            match role {
                Role::Shard(index) => self.shards[index].step(&self.catalog, machine, &mut outgoing),
                Role::Journal(index) => self.disks[index].write_journal(machine, &mut outgoing),
                Role::Segments(index) => self.disks[index].run_job(machine, &mut outgoing),
                Role::Controller => self.hold_controller(machine, &mut outgoing),
                Role::Watch => {
                    self.watch.announce(self.shards.len(), machine.now, &mut outgoing);
                    self.inputs.push_back(Input::Alarm(self.watch.announced));
                }
            }
        }
        while let Some(letter) = outgoing.take_if(|| !machine.random.one_in(12)) {
            self.deliver(letter, machine);
        }
        self.threads[thread].1 = outgoing;
    }

    fn hold_controller(&mut self, machine: &Machine, outgoing: &mut Outgoing) {
        let now = machine.now;
        for input in self.inputs.drain(..) {
            match input {
                Input::Requests(requests) => self.controller.request(requests, now),
                Input::Peer(event) => self.controller.receive(event, now),
                Input::Alarm(alarm) => self.controller.set_alarm(alarm, now),
                Input::Report(report) => self.controller.receive_report(report, now),
            }
        }
        self.controller.work(now, machine.boot_time());
        self.controller.take_snapshot().into_iter().for_each(|catalog| self.catalog = catalog);
        outgoing.add_mail(self.controller.outbox());
        outgoing.add(self.controller.peers().take_packets().map(Letter::Packet));
        outgoing.add_disk_work(JournalSeries::OF_CATALOG, self.controller.store(), now);
        outgoing.add(self.controller.take_failure().map(Letter::Failure));
    }

    fn deliver(&mut self, letter: Letter, machine: &Machine) {
        let controller = self.shards.len();
        match letter {
            Letter::ToShard(JournalSeries::OF_CATALOG, Envelope::Report(report)) => {
                self.inputs.push_back(Input::Report(report))
            }
            Letter::ToShard(shard, envelope) => self.shards[usize::from(shard)].inbox.push_back(envelope),
            Letter::Append(shard, append) => self.disks[controller.min(shard.into())].appends.push(append),
            Letter::Job(shard, job) => self.disks[controller.min(shard.into())].jobs.push(job, machine.now),
            Letter::ToCatalog(requests) => self.inputs.push_back(Input::Requests(requests)),
            Letter::Packet(packet) => self.packets.push(packet),
            Letter::Failure(error) => self.watch.note_failure(&error, machine.now),
            Letter::Login(login) => {
                let mut answers = Outgoing::default();
                check_logins([login], controller, &mut answers);
                std::iter::from_fn(|| answers.take_if(|| true)).for_each(|letter| self.deliver(letter, machine));
            }
        }
    }
}
