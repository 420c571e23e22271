//! Mail between nodes.
//!
//! Two nodes have at most one [`Link`] at a time. What is sent on it arrives in order, or the link goes down at both
//! ends. Nothing that was meant for one link travels on the next.

use std::{collections::BTreeMap, mem};

use serde::{Serialize, de::DeserializeOwned};

use crate::model::{NodeId, ReplicaId, ShardId, Timestamp};

/// One note may overdraw it.
const PACKET_SIZE: usize = 1 << 20;

#[derive(Debug, Clone, Copy)]
pub struct Link {
    /// Tells it from this process's other links.
    pub serial: u64,
    pub replica: ReplicaId,
    pub shard_count: ShardId,
}

/// The part of a node that a packet is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Port {
    Shard(ShardId),
    Council,
    Operator,
}

/// Every port hears of a link before anything comes on it.
#[derive(Clone)]
pub enum PeerEvent {
    Up(Link),
    Down(NodeId),
    Packet(NodeId, Vec<u8>),
}

/// Notes of one turn for one port of one node.
pub struct Packet {
    pub node: NodeId,
    /// The serial of the link that it is for.
    pub link: u64,
    pub port: Port,
    /// It may be lost, repeated or overtaken on a link that stays up.
    pub is_expendable: bool,
    pub bytes: Vec<u8>,
}

/// One port's view of the links, and its outbox for them.
#[derive(Default)]
pub struct Peers {
    /// Each with when it came up.
    links: BTreeMap<NodeId, (Link, Timestamp)>,
    unsent: BTreeMap<(NodeId, Port, bool), Vec<u8>>,
    full: Vec<Packet>,
}

impl Peers {
    pub fn add(&mut self, link: Link, now: Timestamp) {
        self.links.insert(link.replica.node(), (link, now));
    }

    pub fn remove(&mut self, node: NodeId) {
        self.links.remove(&node);
        self.unsent.retain(|(to, ..), _| *to != node);
        self.full.retain(|packet| packet.node != node);
    }

    pub fn link(&self, node: NodeId) -> Option<&Link> {
        self.links.get(&node).map(|(link, _)| link)
    }

    pub fn links(&self) -> impl Iterator<Item = &Link> {
        self.links.values().map(|(link, _)| link)
    }

    pub fn linked_since(&self, node: NodeId) -> Option<Timestamp> {
        self.links.get(&node).map(|(_, since)| *since)
    }

    /// A node with another data folder is another replica.
    pub fn reaches(&self, replica: ReplicaId) -> bool {
        self.link(replica.node()).is_some_and(|link| link.replica == replica)
    }

    /// Without a link the note is dropped.
    pub fn send(&mut self, node: NodeId, port: Port, is_expendable: bool, note: &impl Serialize) {
        let Some((link, _)) = self.links.get(&node) else { return };
        let bytes = self.unsent.entry((node, port, is_expendable)).or_default();
        if bytes.len() >= PACKET_SIZE {
            self.full.push(Packet { node, link: link.serial, port, is_expendable, bytes: mem::take(bytes) });
        }
        encode_to(bytes, note);
    }

    pub fn take_packets(&mut self) -> impl Iterator<Item = Packet> {
        let last = mem::take(&mut self.unsent).into_iter().map(|((node, port, is_expendable), bytes)| Packet {
            node,
            link: self.links[&node].0.serial,
            port,
            is_expendable,
            bytes,
        });
        self.full.drain(..).chain(last)
    }
}

pub fn encode_to(out: &mut Vec<u8>, value: &impl Serialize) {
    postcard::to_io(value, out).expect("plain data can be encoded");
}

/// The values that [`encode_to`] has put end to end. They come from a node that has proved the secret, or from
/// under a checksum, so only a fault in shardmq makes one unreadable.
pub fn decode_all<Value: DeserializeOwned>(mut bytes: &[u8]) -> impl Iterator<Item = Value> {
    std::iter::from_fn(move || {
        let taken = (!bytes.is_empty()).then(|| postcard::take_from_bytes(bytes))?;
        let (value, rest) =
            taken.inspect_err(|error| tracing::error!(%error, "cannot decode a cluster's data")).ok()?;
        bytes = rest;
        Some(value)
    })
}
