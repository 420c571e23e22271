//! The machines, the network and the clients, and the passing of time.

use std::{collections::BTreeMap, time::Duration};

use rand::{RngExt, SeedableRng, seq::IndexedRandom};
use shardmq::internals::{
    catalog::DEFAULT_VHOST,
    controller::BootstrapSeed,
    mail::{PeerEvent, PeerLink, Port},
    model::{FeatureLevel, NodeId, QueueAddress, Timestamp},
    store::Limits,
};

use super::{
    bad_disks::DiskFaults,
    client::{Client, News},
    ledger::Ledger,
    network::{Network, Pair, pair},
    node::{Node, Settings},
    queues::{Queue, binding, first_commands},
    rebalancing::Rebalancing,
    work::Features,
};
use crate::{
    Random,
    disk::{IgnoredSync, SimulatedDisk},
    machine::{Choose, Machine, Socket},
    message::Number,
    process::Envelope,
    topology::short,
};

/// No honest stretch of work takes nearly this many.
const STEPS_MAX: usize = 2_000_000;

pub struct World {
    pub now: Timestamp,
    pub random: Random,
    pub hosts: BTreeMap<NodeId, Host>,
    pub network: Network,
    pub clients: Vec<Client>,
    pub ledger: Ledger,
    pub limits: Limits,
    pub group_size: usize,
    pub ignored_sync: Option<IgnoredSync>,
    /// Whether time may pass while there is work to do.
    pub is_sluggish: bool,
    /// The messages that were published on a node which has had no link since.
    pub stranded: BTreeMap<Number, NodeId>,
    /// Bindings are numbered as they are asked for.
    pub bindings_asked: usize,
    pub bindings_answered: Vec<usize>,
    /// A node that an operator wants removed, and the one to add in its place.
    pub leaving: Option<(NodeId, NodeId)>,
    pub has_lost_a_disk: bool,
    /// Only some stories have an operator who moves replicas.
    pub rebalancing: Option<Rebalancing>,
    pub was_conversion_asked: bool,
    /// Clients acknowledge each delivery as it arrives.
    pub acks_at_once: bool,
    /// How often a node has ended while it led the queue `Work`, and what that was when each client connected.
    leaders_lost: u32,
    leaders_lost_at_connect: Vec<u32>,
}

pub struct Host {
    pub machine: Machine,
    pub node: Option<Node>,
    pub frozen_until: Timestamp,
    pub disk: DiskFaults,
    /// How far its clock is ahead.
    skew: Duration,
    /// Its node has nothing to do before this time, unless some input comes. That spares most steps a look at it.
    idle_until: Option<Timestamp>,
}

impl Host {
    fn deadline(&self, now: Timestamp) -> Timestamp {
        let (is_frozen, is_stalled) = (self.frozen_until > now, self.disk.is_stalled(now));
        let due = self.node.as_ref().filter(|_| !is_frozen).and_then(|node| node.deadline(is_stalled, &self.machine));
        let times =
            [due.map(|due| due.before(self.skew)), is_frozen.then_some(self.frozen_until), self.disk.next_change(now)];
        times.into_iter().flatten().min().unwrap_or(Timestamp::NEVER)
    }
}

impl World {
    pub fn new(mut random: Random, node_count: NodeId, limits: Limits, ignored_sync: Option<IgnoredSync>) -> Self {
        let group_size = random.one_of(&[3, node_count.into()]);
        let (hosts, network, clients, ledger, stranded, bindings_answered, leaders_lost_at_connect) =
            Default::default();
        let mut world = Self {
            now: Timestamp(1_000_000),
            random,
            hosts,
            network,
            clients,
            ledger,
            limits,
            group_size,
            ignored_sync,
            is_sluggish: false,
            stranded,
            bindings_asked: 0,
            bindings_answered,
            leaving: None,
            has_lost_a_disk: false,
            rebalancing: None,
            was_conversion_asked: false,
            acks_at_once: false,
            leaders_lost: 0,
            leaders_lost_at_connect,
        };
        (1..=node_count).for_each(|id| world.install(id));
        world
    }

    /// Call it before any node starts.
    pub fn use_features(&mut self, features: Features) {
        trace!("{features:?}");
        self.ledger.features = features;
        for host in self.hosts.values_mut() {
            host.skew = host.skew.min(features.skew_max);
        }
    }

    /// A new machine, with an empty disk.
    pub fn install(&mut self, id: NodeId) {
        let (disk, random) =
            (SimulatedDisk::new(self.random.random(), self.ignored_sync), Random::from_rng(&mut self.random));
        let machine = Machine::new(self.now, random, disk);
        let skew = Duration::from_millis(self.random.one_of(&[0, 0, 700, 20_000])).min(self.ledger.features.skew_max);
        let never = Timestamp::default();
        let replaced = self.hosts.insert(
            id,
            Host { machine, node: None, frozen_until: never, disk: DiskFaults::default(), skew, idle_until: None },
        );
        replaced.into_iter().for_each(|host| self.ledger.coverage.add(host.machine.coverage));
    }

    pub fn ids(&self) -> Vec<NodeId> {
        self.hosts.keys().copied().collect()
    }

    pub fn node(&mut self, id: NodeId) -> Option<&mut Node> {
        self.hosts.get_mut(&id)?.node.as_mut()
    }

    pub fn start(&mut self, id: NodeId) {
        let peers = self.hosts.keys().map(|id| (*id, format!("node{id}:1"))).collect();
        let Some(host) = self.hosts.get_mut(&id).filter(|host| host.node.is_none()) else { return };
        let seed = BootstrapSeed { first: first_commands(self.group_size, &self.ledger.features), later: Vec::new() };
        let settings = Settings { id, peers, shard_count: self.random.random_range(1..=3), limits: self.limits, seed };
        trace!("{} node {id} starts with {} shards", self.now.0, settings.shard_count);
        host.machine.now = self.now + host.skew;
        match Node::start(settings, &mut host.machine) {
            Ok(node) => host.node = Some(node),
            Err(error) => require!(!error.is_damage(), Storage, "node {id}: {error}"),
        }
    }

    pub fn kill(&mut self, id: NodeId, loses_power: bool) {
        trace!("{} node {id} ends; power cut: {loses_power}", self.now.0);
        self.leaders_lost += u32::from(self.leader_of(Queue::Work) == Some(id));
        if !self.is_conversion_stored() {
            self.ledger.excuse_transient_messages();
        }
        self.ledger.stability.note_end_of(id, self.now);
        let Some(host) = self.hosts.get_mut(&id) else { return };
        (host.node, host.frozen_until) = (None, Timestamp::default());
        host.machine.disk.resume();
        if loses_power {
            self.ledger.coverage.count("power cut");
            host.machine.disk.cut_power();
        }
        self.clients.retain(|client| client.node != id);
        let notice = if loses_power { super::network::TIMEOUT } else { Duration::from_millis(4) };
        self.cut_links(id, notice);
        self.network.forget(id);
    }

    pub fn cut(&mut self, pair: Pair, notice: Duration) {
        self.network.cut(pair, notice, self.now, &mut self.random);
        for client in &mut self.clients {
            client.has_lost_a_link |= [pair.0, pair.1].contains(&client.node);
        }
    }

    pub fn cut_links(&mut self, id: NodeId, notice: Duration) {
        self.ids().into_iter().for_each(|other| self.cut(pair(id, other), notice));
    }

    /// None unless the node takes clients.
    pub fn connect(&mut self, id: NodeId) -> Option<&mut Client> {
        let Host { machine, node: Some(node), .. } = self.hosts.get_mut(&id)? else { return None };
        node.catalog.takes_clients().then_some(())?;
        let (socket, shard) = (machine.sockets.len(), self.random.random_range(0..node.shards.len()));
        machine.sockets.push(Socket::default());
        node.shards[shard].inbox.push_back(Envelope::Connection(socket));
        trace!("{} client {} connects to node {id}", self.now.0, self.leaders_lost_at_connect.len());
        self.clients.push(Client::new(self.leaders_lost_at_connect.len(), id, socket, self.ledger.features));
        self.leaders_lost_at_connect.push(self.leaders_lost);
        self.clients.last_mut()
    }

    pub fn leader_of(&mut self, queue: Queue) -> Option<NodeId> {
        self.ids().into_iter().find(|id| {
            let Some((node, address)) = self.find(*id, queue) else { return false };
            node.shards[usize::from(address.shard())].shard.report_replica(address).is_some_and(|it| it.is_serving)
        })
    }

    pub fn find(&mut self, id: NodeId, queue: Queue) -> Option<(&mut Node, QueueAddress)> {
        let node = self.node(id)?;
        let address = node.catalog.vhost(&DEFAULT_VHOST.into()).ok()?.find_queue(short(queue.name()))?.address;
        Some((node, address))
    }

    /// Takes at most this many steps, in no time unless it is sluggish.
    pub fn take_steps(&mut self, count: usize) {
        self.flush_clients();
        (0..count).take_while(|_| self.step()).for_each(drop);
    }

    pub fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        self.flush_clients();
        for _ in 0..STEPS_MAX {
            if !self.step() {
                if self.now >= end {
                    return;
                }
                self.now = self.deadline().map_or(end, |deadline| deadline.min(end));
            } else if self.is_sluggish && self.now >= end {
                return;
            }
        }
        broken!(Stuck, "the cluster is busy without end");
    }

    /// When anything next happens by itself.
    fn deadline(&self) -> Option<Timestamp> {
        let of_hosts = self.hosts.values().map(|host| host.idle_until.unwrap_or_else(|| host.deadline(self.now)));
        of_hosts.chain(self.network.deadline()).min().filter(|deadline| *deadline != Timestamp::NEVER)
    }

    fn tell(&mut self, id: NodeId, port: Option<Port>, event: PeerEvent) {
        if let Some(Host { node: Some(node), idle_until, .. }) = self.hosts.get_mut(&id) {
            node.tell(port, event);
            *idle_until = None;
        }
    }

    /// This also makes each node look for whatever else the story has changed.
    fn flush_clients(&mut self) {
        for host in self.hosts.values_mut() {
            host.idle_until = None;
        }
        for client in &mut self.clients {
            client.flush(&mut self.hosts.get_mut(&client.node).unwrap().machine.sockets[client.socket]);
        }
    }

    /// Returns whether anything could happen now.
    fn step(&mut self) -> bool {
        if self.is_sluggish && self.random.one_in(40) {
            self.now = self.now + Duration::from_millis(self.random.one_of(&[1, 1, 1, 5, 5, 60]));
        }
        self.ledger.now = self.now;
        while let Some(arrival) = self.network.take_due(self.now) {
            if matches!(arrival.event, PeerEvent::Down(_)) {
                self.ledger.stability.disturb();
            }
            self.tell(arrival.to, arrival.port, arrival.event);
        }
        let mut ids = self.ids();
        let first = self.random.random_range(0..ids.len());
        ids.rotate_left(first);
        let has_stepped = ids.into_iter().any(|id| self.step_node(id)) || self.link_up();
        if !has_stepped && self.hosts.values().all(|host| host.frozen_until <= self.now) {
            self.ledger.stability.note_idle(self.now);
        }
        has_stepped
    }

    fn step_node(&mut self, id: NodeId) -> bool {
        let host = self.hosts.get_mut(&id).unwrap();
        let Host { machine, node, frozen_until, disk, skew, idle_until } = host;
        machine.now = self.now + *skew;
        if idle_until.is_some_and(|time| self.now < time) {
            return false;
        }
        *idle_until = None;
        let Some(node) = node.as_mut().filter(|_| *frozen_until <= self.now) else { return false };
        disk.apply_to(node, self.now, machine);
        let ready = node.ready_threads(disk.is_stalled(self.now), machine);
        let Some(&thread) = ready.choose(&mut self.random) else {
            host.idle_until = Some(host.deadline(self.now));
            return false;
        };
        let had_lease = node.catalog.has_lease(machine.boot_time());
        node.step(thread, machine);
        self.ledger.may_lack_windows |= machine.has_refused_a_journal;
        let has_new_lease = !had_lease && node.catalog.has_lease(machine.boot_time());
        if machine.disk.has_halted() {
            let loses_power = self.random.one_in(2);
            self.kill(id, loses_power);
            return true;
        }
        for packet in node.packets.drain(..) {
            self.network.send(id, packet, self.now, &mut self.random, &mut self.ledger.coverage);
        }
        let is_shard = thread < node.shards.len();
        let mut heard = Vec::new();
        self.clients.retain_mut(|client| {
            let Some(socket) = machine.sockets.get_mut(client.socket).filter(|_| client.node == id) else {
                return true;
            };
            let mut news = Vec::new();
            client.listen(socket, &mut self.ledger, &mut news);
            // A request that fails returns the channel's deliveries first, and only then closes it.
            let may_be_ending = client.is_ending || !client.awaited.is_empty();
            self.ledger.attempts.note_client(client.id, may_be_ending, self.now);
            heard.extend(news.into_iter().map(|news| (client.id, news)));
            !socket.is_forgotten
        });
        if is_shard && self.ledger.features.are_used {
            self.watch_leaders(id, thread);
        }
        heard.into_iter().for_each(|(client, news)| self.judge(id, client, news));
        if has_new_lease {
            self.check_bindings(id);
        }
        self.check_copies(id, thread);
        true
    }

    fn judge(&mut self, id: NodeId, client: usize, news: News) {
        let has_outlived_a_leader = self.leaders_lost > self.leaders_lost_at_connect[client];
        match news {
            News::Confirmed(number) => {
                let is_stranded = self.stranded.remove(&number).is_some() && self.ledger.is_replicated(number);
                require!(!is_stranded, Confirm, "node {id} has confirmed message {number} all by itself");
                self.ledger.coverage.count_if(has_outlived_a_leader, "confirmed after a change of leader");
                self.ledger.note_stored(number);
            }
            News::Delivered(delivery) => {
                let is_consumed_work = delivery.queue == Queue::Work && delivery.subscription.is_some();
                self.ledger.coverage.count_if(has_outlived_a_leader && is_consumed_work, "consumer outlived a leader");
                self.ledger.check_attempt(delivery);
                let is_prompt = |it: &&mut Client| it.id == client && self.acks_at_once && !it.is_ending;
                if let Some(client) = self.clients.iter_mut().find(is_prompt) {
                    client.settle(delivery.id.1, None, &mut self.ledger);
                    self.flush_clients();
                }
            }
            News::Bound(number) => {
                self.bindings_answered.push(number);
                for id in self.ids() {
                    self.check_bindings(id);
                }
                // At once, and through every node, since that is when a stale one would miss the binding.
                for client in self.clients.iter_mut().filter(|client| !client.is_ending) {
                    client.publish_by_binding(number, &mut self.ledger);
                }
                self.flush_clients();
            }
        }
    }

    /// A node that has a lease has every binding that was answered, even if it is frozen, cut off or removed.
    fn check_bindings(&mut self, id: NodeId) {
        let host = self.hosts.get_mut(&id).unwrap();
        host.machine.now = self.now + host.skew;
        let Some(node) = host.node.as_ref().filter(|node| node.cluster().has_joined()) else { return };
        let has_lease = node.catalog.has_lease(host.machine.boot_time());
        let vhost = node.catalog.vhost(&DEFAULT_VHOST.into()).unwrap();
        for number in &self.bindings_answered {
            let wanted = binding("amq.direct", Queue::Work, &number.to_string());
            let is_seen = vhost.bindings_to(&wanted.destination).any(|it| **it == wanted);
            require!(is_seen || !has_lease, Protocol, "node {id} has a lease, and lacks binding {number}");
            self.ledger.coverage.count(if is_seen { "binding seen" } else { "binding answered without a node" });
        }
    }

    /// Links two nodes that can be, or parts two that no longer admit each other. Returns whether it did.
    fn link_up(&mut self) -> bool {
        let awake = self.hosts.iter().filter(|(_, host)| host.frozen_until <= self.now);
        let awake: Vec<_> = awake.filter_map(|(id, host)| Some((*id, host.node.as_ref()?))).collect();
        let admits = |one: &Node, other: &Node| one.hello().admit(&other.hello(), one.cluster(), true).is_ok();
        let link_to = |node: &Node| PeerLink {
            serial: 0,
            replica: node.cluster().own,
            shard_count: node.hello().shard_count,
            feature_level: FeatureLevel::CURRENT,
        };
        let mut pairs =
            awake.iter().flat_map(|lower| awake.iter().filter(|it| it.0 > lower.0).map(move |it| (lower, it)));
        let found = pairs.find(|(one, other)| match admits(one.1, other.1) && admits(other.1, one.1) {
            true => self.network.may_link((one.0, other.0)),
            false => self.network.is_linked((one.0, other.0)),
        });
        let Some((pair, links)) = found.map(|(one, other)| ((one.0, other.0), [one.1, other.1].map(link_to))) else {
            return false;
        };
        if self.network.is_linked(pair) {
            self.cut(pair, Duration::from_millis(4));
            return true;
        }
        trace!("{} the link {pair:?} is up", self.now.0);
        for (id, link) in [pair.0, pair.1].into_iter().zip(self.network.link(pair, links)) {
            self.tell(id, None, PeerEvent::Up(link));
            self.stranded.retain(|_, node| *node != id);
        }
        true
    }
}
