//! The replicas of a Raft group, with a network that loses, repeats, reorders, changes and invents their packets.
//!
//! Nothing may panic. While no packet has been forged, no link may be closed either, and all must commit the same.

use std::time::Duration;

use shardmq::internals::{
    mail::{decode_all, encode_to},
    model::{NodeId, ReplicaId, Timestamp},
};

use super::{input::Input, replica::Replica};

const NODES: NodeId = 4;
const KINDS: usize = 11;
const PACKETS_MAX: usize = 64;

/// A `replication::Message` as it is sent: its kind, sender, receiver, six numbers, whether it rejects, its context,
/// its entries and its snapshot.
type WireMessage = (u8, u64, u64, [u64; 6], bool, Vec<u8>, Vec<WireEntry>, Option<WireSnapshot>);
/// Its index, term, data and change of members.
type WireEntry = (u64, u64, Vec<u8>, Vec<u8>);
/// Its index, term, voters, learners and data.
type WireSnapshot = (u64, u64, Vec<u64>, Vec<u64>, Vec<u8>);

struct Cluster {
    replicas: Vec<Replica>,
    packets: Vec<Packet>,
    now: Timestamp,
    is_honest: bool,
    /// The longest series of values that any replica has applied.
    committed: Vec<u16>,
    proposals: u16,
}

#[derive(Clone)]
struct Packet {
    from: NodeId,
    to: NodeId,
    bytes: Vec<u8>,
}

/// Gives how many values were committed.
pub fn run(bytes: &[u8]) -> usize {
    let mut input = Input(bytes);
    let may_forge = !input.one_in(4);
    let voters: Vec<_> = (1..=input.pick(&[3, 1, 2])).map(id_of).collect();
    let replicas = (1..=NODES).map(|node| Replica::new(id_of(node), &voters, (1..=NODES).map(id_of))).collect();
    let now = Timestamp(1 << 40);
    let mut cluster =
        Cluster { replicas, packets: Vec::new(), now, is_honest: true, committed: Vec::new(), proposals: 0 };
    while !input.is_empty() {
        cluster.step(may_forge, &mut input);
    }
    for _ in 0..4 {
        cluster.round(None);
    }
    cluster.committed.len()
}

fn id_of(node: NodeId) -> ReplicaId {
    ReplicaId::new(node, 0)
}

fn any_node(input: &mut Input<'_>) -> NodeId {
    1 + input.below(NODES.into()) as NodeId
}

impl Cluster {
    fn replica(&mut self, node: NodeId) -> &mut Replica {
        &mut self.replicas[usize::from(node - 1)]
    }

    fn step(&mut self, may_forge: bool, input: &mut Input<'_>) {
        let node = any_node(input);
        match input.below(20) {
            0..=2 => self.round(None),
            3 | 4 => self.round(Some(node)),
            5 => self.work(node),
            6 => self.replica(node).sync(),
            7 | 8 => {
                self.proposals += 1;
                let value = self.proposals;
                self.replica(node).propose(value);
            }
            9 => self.now = self.now + Duration::from_millis(input.pick(&[120, 10, 2000])),
            10 => {
                let other = any_node(input);
                self.replica(node).group.link_changed(other);
                self.replica(other).group.link_changed(node);
            }
            11 => {
                let wanted: Vec<_> = (1..=NODES).filter(|_| !input.one_in(3)).map(id_of).collect();
                self.replicas.iter_mut().for_each(|replica| replica.reconcile_voters(&wanted));
            }
            12 => match input.below(4) {
                0 => self.replica(node).cut_power(),
                1 => self.replica(node).checkpoint(),
                2 => self.replica(node).trim(),
                _ => {
                    let (transferee, now) = (id_of(any_node(input)), self.now);
                    self.replica(node).transfer_leadership(transferee, now);
                }
            },
            13..=15 if may_forge => self.invent(node, input),
            _ => self.pick_packet(may_forge, input),
        }
    }

    /// All packets arrive and every replica works. Every journal but that of `stalled` syncs.
    fn round(&mut self, stalled: Option<NodeId>) {
        self.now = self.now + Duration::from_millis(20);
        for packet in std::mem::take(&mut self.packets) {
            self.deliver(&packet);
        }
        for node in 1..=NODES {
            self.work(node);
            if stalled != Some(node) {
                self.replica(node).sync();
                self.work(node);
            }
        }
    }

    fn work(&mut self, node: NodeId) {
        let replica = &mut self.replicas[usize::from(node - 1)];
        for packet in replica.work(self.now) {
            if packet.closes_link() {
                assert!(!self.is_honest, "node {node} has refused a sound packet");
            } else if self.packets.len() < PACKETS_MAX {
                self.packets.push(Packet { from: node, to: packet.node, bytes: packet.bytes });
            }
        }
        if self.is_honest {
            assert!(replica.group.take_failure().is_none(), "node {node} has stopped");
            let agrees = replica.values.iter().zip(&self.committed).all(|(own, other)| own == other);
            assert!(agrees, "node {node} has applied {:?}, and another {:?}", replica.values, self.committed);
        }
        if replica.values.len() > self.committed.len() {
            self.committed = replica.values.clone();
        }
    }

    fn deliver(&mut self, packet: &Packet) {
        let now = self.now;
        self.replica(packet.to).receive(packet.from, &packet.bytes, now);
    }

    fn pick_packet(&mut self, may_forge: bool, input: &mut Input<'_>) {
        if self.packets.is_empty() {
            return;
        }
        let place = input.below(self.packets.len());
        let mut packet = if input.one_in(4) { self.packets[place].clone() } else { self.packets.remove(place) };
        match input.below(6) {
            0 => return,
            1 if may_forge => {
                self.is_honest = false;
                input.harm(&mut packet.bytes);
            }
            2 | 3 if may_forge => {
                self.is_honest = false;
                let messages = decode_all::<WireMessage>(&std::mem::take(&mut packet.bytes));
                for mut message in messages.expect("the wire format is the one that this target knows") {
                    change(&mut message, input);
                    encode_to(&mut packet.bytes, &message);
                }
            }
            _ => {}
        }
        self.deliver(&packet);
    }

    /// The message nearly fits the receiver's state, as only those get far.
    fn invent(&mut self, to: NodeId, input: &mut Input<'_>) {
        let (from, kind, group) = (any_node(input), input.below(KINDS) as u8, &self.replica(to).group);
        let (own_term, last) = (group.term(), group.last_index());
        let term = if kind == 0 { 0 } else { near(own_term, input) };
        let (log_term, index, commit) = (near(own_term, input), near(last, input), near(last, input));
        let numbers = [term, log_term, index, commit, near(own_term, input), near(last, input)];
        let mut message = (kind, id_of(from).0, id_of(to).0, numbers, input.one_in(4), Vec::new(), Vec::new(), None);
        if kind <= 1 {
            for offset in 1..=input.below(4) as u64 {
                message.6.push(entry(index.wrapping_add(offset), term, input));
            }
        } else if kind == 5 {
            message.7 = Some(snapshot(index, log_term, input));
        }
        if input.one_in(4) {
            change(&mut message, input);
        }
        let mut bytes = Vec::new();
        encode_to(&mut bytes, &message);
        self.is_honest = false;
        self.deliver(&Packet { from, to, bytes });
    }
}

fn change(message: &mut WireMessage, input: &mut Input<'_>) {
    let (kind, from, _, numbers, reject, _, entries, base) = message;
    match input.below(12) {
        place @ 0..6 => numbers[place] = near(numbers[place], input),
        6 => *kind = input.below(KINDS + 1) as u8,
        7 => *from = member(input),
        8 => *reject = !*reject,
        9 => entries.push(entry(near(numbers[2].wrapping_add(1), input), near(numbers[0], input), input)),
        10 => entries.reverse(),
        _ => *base = input.flag().then(|| snapshot(near(numbers[2], input), near(numbers[0], input), input)),
    }
}

fn near(number: u64, input: &mut Input<'_>) -> u64 {
    match input.below(10) {
        0..=4 => number,
        5 => number.wrapping_add(1),
        6 => number.wrapping_sub(1),
        7 => number.wrapping_add(input.number(8)),
        8 => 0,
        _ => input.number(8),
    }
}

fn member(input: &mut Input<'_>) -> u64 {
    if input.one_in(16) { input.number(2) } else { id_of(any_node(input)).0 }
}

fn entry(index: u64, term: u64, input: &mut Input<'_>) -> WireEntry {
    let mut change = Vec::new();
    if input.one_in(3) {
        encode_to(&mut change, &(input.pick(&[0u8, 1, 2, 2, 1, 0, 3]), member(input)));
    }
    let data = if input.one_in(16) { input.bytes(4).to_vec() } else { vec![1] };
    (index, term, data, change)
}

fn snapshot(index: u64, term: u64, input: &mut Input<'_>) -> WireSnapshot {
    let (mut voters, mut learners) = (Vec::new(), Vec::new());
    for node in 1..=NODES {
        match input.below(8) {
            0..=2 => voters.push(id_of(node).0),
            3 | 4 => learners.push(id_of(node).0),
            5 => voters.push(member(input)),
            _ => {}
        }
    }
    (index, term, voters, learners, Vec::new())
}
