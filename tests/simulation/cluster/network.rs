//! The links between nodes. It stands in for `src/server/cluster/network.rs`, and keeps only that one's promises.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use rand::RngExt;
use shardmq::internals::{
    mail::{Packet, PeerEvent, PeerLink, Port},
    model::{NodeId, Timestamp},
};

use crate::{Random, coverage::Coverage, machine::Choose};

/// How long a silent peer takes to count as down.
pub const TIMEOUT: Duration = Duration::from_millis(1500);

/// The lower id first.
pub type Pair = (NodeId, NodeId);

pub fn pair(one: NodeId, other: NodeId) -> Pair {
    (one.min(other), one.max(other))
}

#[derive(Default)]
pub struct Network {
    pub partitioned: BTreeSet<Pair>,
    /// In percent, for Raft's packets.
    pub loss: u32,
    /// In milliseconds.
    pub delay_max: u64,
    /// The shards' packets between these nodes wait behind a backlog until this time. The catalog's overtake them.
    pub congested_until: BTreeMap<Pair, Timestamp>,
    links: BTreeMap<Pair, Wire>,
    /// By time, and then in the order in which they were sent.
    arrivals: BTreeMap<(Timestamp, u64), Arrival>,
    sent: u64,
}

struct Wire {
    serial: u64,
    is_broken: bool,
    /// The nodes that have not heard of its end.
    ends: BTreeSet<NodeId>,
    /// When the last packet to each of the two arrives.
    busy_until: [Timestamp; 2],
}

pub struct Arrival {
    pub to: NodeId,
    /// None for all.
    pub port: Option<Port>,
    pub event: PeerEvent,
    from: NodeId,
    serial: u64,
    /// It arrives after packets that were sent later.
    is_overtaken: bool,
}

impl Network {
    pub fn is_linked(&self, pair: Pair) -> bool {
        self.links.get(&pair).is_some_and(|wire| !wire.is_broken)
    }

    /// Both nodes have heard of the end of the last one.
    pub fn may_link(&self, pair: Pair) -> bool {
        !self.links.contains_key(&pair) && !self.partitioned.contains(&pair)
    }

    /// Gives the link as each sees it, for the lower id first. `links` are what the lower and the higher are.
    pub fn link(&mut self, pair: Pair, [lower, higher]: [PeerLink; 2]) -> [PeerLink; 2] {
        self.sent += 1;
        let (serial, ends) = (self.sent, BTreeSet::from([pair.0, pair.1]));
        self.links.insert(pair, Wire { serial, is_broken: false, ends, busy_until: Default::default() });
        [higher, lower].map(|link| PeerLink { serial, ..link })
    }

    /// What is on its way is lost. Each end notices by itself, within this time.
    pub fn cut(&mut self, pair: Pair, notice_max: Duration, now: Timestamp, random: &mut Random) {
        let Some(wire) = self.links.get_mut(&pair).filter(|wire| !wire.is_broken) else { return };
        trace!("{} the link {pair:?} breaks", now.0);
        wire.is_broken = true;
        let serial = wire.serial;
        for (to, from) in [pair, (pair.1, pair.0)] {
            let at = now + random.random_range(notice_max * 3 / 4..=notice_max);
            self.add(at, Arrival { to, port: None, event: PeerEvent::Down(from), from, serial, is_overtaken: false });
        }
    }

    /// The node's process has ended, and its next knows of no link.
    pub fn forget(&mut self, node: NodeId) {
        self.links.values_mut().for_each(|wire| wire.ends.retain(|end| *end != node));
        self.links.retain(|_, wire| !wire.ends.is_empty());
    }

    pub fn send(&mut self, from: NodeId, packet: Packet, now: Timestamp, random: &mut Random, coverage: &mut Coverage) {
        require!(!packet.closes_link(), Protocol, "node {from} has had a bad packet from node {}", packet.node);
        let Packet { node: to, link: serial, port, is_expendable, bytes } = packet;
        let Some(wire) = self.links.get_mut(&pair(from, to)).filter(|it| it.serial == serial && !it.is_broken) else {
            return;
        };
        let delay = Duration::from_millis(random.random_range(0..=self.delay_max));
        let busy_until = &mut wire.busy_until[usize::from(to > from)];
        *busy_until = (*busy_until).max(now + delay);
        let congested_until = self.congested_until.get(&pair(from, to)).filter(|_| matches!(port, Port::Shard(_)));
        let at = (*busy_until).max(congested_until.copied().unwrap_or_default());
        let arrival = |bytes| {
            let event = PeerEvent::Packet(from, bytes);
            Arrival { to, port: Some(port), event, from, serial, is_overtaken: false }
        };
        if !is_expendable || !random.random_ratio(self.loss, 100) {
            return self.add(at, arrival(bytes));
        }
        let (late, fate) = (at + Duration::from_millis(random.one_of(&[1, 30, 400, 3000])), random.random_range(0..3));
        coverage.count(["packet lost", "packet overtaken", "packet repeated"][fate]);
        if fate == 2 {
            self.add(at, arrival(bytes.clone()));
        }
        if fate > 0 {
            self.add(late, Arrival { is_overtaken: true, ..arrival(bytes) });
        }
    }

    /// A real link keeps the order. Raft does not rely on that, but a node that discards a replica does.
    pub fn lose_overtaken(&mut self, node: NodeId) {
        self.arrivals.retain(|_, it| !it.is_overtaken || (it.from != node && it.to != node));
    }

    pub fn deadline(&self) -> Option<Timestamp> {
        self.arrivals.keys().next().map(|(at, _)| *at)
    }

    pub fn take_due(&mut self, now: Timestamp) -> Option<Arrival> {
        while self.deadline()? <= now {
            let arrival = self.arrivals.pop_first()?.1;
            let pair = pair(arrival.from, arrival.to);
            let Some(wire) = self.links.get_mut(&pair).filter(|wire| wire.serial == arrival.serial) else { continue };
            let arrives = if arrival.port.is_some() { !wire.is_broken } else { wire.ends.remove(&arrival.to) };
            if wire.ends.is_empty() {
                self.links.remove(&pair);
            }
            if arrives {
                return Some(arrival);
            }
        }
        None
    }

    fn add(&mut self, at: Timestamp, arrival: Arrival) {
        self.sent += 1;
        self.arrivals.insert((at, self.sent), arrival);
    }
}
