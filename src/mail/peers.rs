//! Mail between nodes.
//!
//! Two nodes have at most one [`PeerLink`] at a time. What is sent on it arrives in order, or the link goes down at both
//! ends. Nothing that was meant for one link travels on the next.

use std::{
    collections::{BTreeMap, BTreeSet},
    io, mem,
};

use serde::{Serialize, de::DeserializeOwned};

use crate::model::{FeatureLevel, NodeId, ReplicaId, ShardId, Timestamp};

/// A packet is full at this size. Its last message may exceed it. Larger packets would be copied as they grow.
const PACKET_SIZE: usize = 128 << 10;
/// This is room for the small fields that follow a large one.
const TRAILER_SIZE: usize = 256;

#[derive(Debug, Clone, Copy)]
pub struct PeerLink {
    /// This number distinguishes the link from this process's other links.
    pub serial: u64,
    pub replica: ReplicaId,
    pub shard_count: ShardId,
    /// The highest level that both nodes support. The peer can decode all of it, whatever level its own catalog is at.
    pub feature_level: FeatureLevel,
}

/// The part of a node that a packet is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Port {
    Shard(ShardId),
    Controller,
    Operator,
}

/// Every port gets `Up` for a link before any packet arrives on it.
#[derive(Clone)]
pub enum PeerEvent {
    Up(PeerLink),
    Down(NodeId),
    Packet(NodeId, Vec<u8>),
}

/// The messages of one turn for one port of one node.
pub struct Packet {
    pub node: NodeId,
    /// The serial of the link that it is for.
    pub link: u64,
    pub port: Port,
    /// It may be lost on a link that stays up.
    pub is_expendable: bool,
    pub bytes: Vec<u8>,
}

impl Packet {
    /// An empty packet is not sent. It asks the network to close the link.
    pub fn closes_link(&self) -> bool {
        self.bytes.is_empty()
    }
}

/// One port's view of the links, and its outbox for them.
#[derive(Default)]
pub struct Peers {
    /// Each link is kept with the time when it came up.
    links: BTreeMap<NodeId, (PeerLink, Timestamp)>,
    unsent: BTreeMap<(NodeId, Port, bool), Vec<u8>>,
    full: Vec<Packet>,
    /// The nodes whose links this port has asked to close.
    closing: BTreeSet<NodeId>,
}

impl Peers {
    pub fn add(&mut self, link: PeerLink, now: Timestamp) {
        self.links.insert(link.replica.node(), (link, now));
    }

    pub fn remove(&mut self, node: NodeId) {
        self.links.remove(&node);
        self.closing.remove(&node);
        self.unsent.retain(|(to, ..), _| *to != node);
        self.full.retain(|packet| packet.node != node);
    }

    pub fn link(&self, node: NodeId) -> Option<&PeerLink> {
        self.links.get(&node).map(|(link, _)| link)
    }

    pub fn links(&self) -> impl Iterator<Item = &PeerLink> {
        self.links.values().map(|(link, _)| link)
    }

    pub fn linked_since(&self, node: NodeId) -> Option<Timestamp> {
        self.links.get(&node).map(|(_, since)| *since)
    }

    /// A node with another data folder is another replica.
    pub fn reaches(&self, replica: ReplicaId) -> bool {
        self.link(replica.node()).is_some_and(|link| link.replica == replica)
    }

    /// The message is dropped if there is no link to the node.
    pub fn send(&mut self, node: NodeId, port: Port, is_expendable: bool, message: &impl Serialize) {
        let Some((link, _)) = self.links.get(&node) else { return };
        let bytes = self.unsent.entry((node, port, is_expendable)).or_default();
        if bytes.len() >= PACKET_SIZE {
            self.full.push(Packet { node, link: link.serial, port, is_expendable, bytes: mem::take(bytes) });
        }
        encode_to(bytes, message);
    }

    /// Gives all of a packet's messages, or none. A packet that cannot be decoded closes the link, and those that
    /// follow it are dropped, so both nodes recover as they do from any lost link.
    pub fn decode<PeerMessage: DeserializeOwned>(&mut self, node: NodeId, packet: &[u8]) -> Vec<PeerMessage> {
        if self.closing.contains(&node) {
            return Vec::new();
        }
        decode_all(packet).unwrap_or_else(|error| {
            self.close(node, &format!("it cannot be decoded: {error}"));
            Vec::new()
        })
    }

    /// Closes the link after a packet that no healthy node would send.
    #[cold]
    pub fn close(&mut self, node: NodeId, cause: &str) {
        let Some((link, _)) = self.links.get(&node) else { return };
        if self.closing.insert(node) {
            tracing::error!(node, cause, "closing the link with a peer that has sent a bad packet");
            let bytes = Vec::new();
            self.full.push(Packet { node, link: link.serial, port: Port::Controller, is_expendable: false, bytes });
        }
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
    postcard::to_io(value, WithTrailer(out)).expect("plain data can be encoded");
}

/// A buffer that had grown to just fit a large field would be copied for the very next byte.
struct WithTrailer<'a>(&'a mut Vec<u8>);

impl io::Write for WithTrailer<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.len() > TRAILER_SIZE {
            self.0.reserve(bytes.len() + TRAILER_SIZE);
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Decodes the values that [`encode_to`] has put end to end. It gives all or none, so that nothing is applied in part.
pub fn decode_all<Value: DeserializeOwned>(mut bytes: &[u8]) -> postcard::Result<Vec<Value>> {
    let mut values = Vec::new();
    while !bytes.is_empty() {
        let (value, rest) = postcard::take_from_bytes(bytes)?;
        values.push(value);
        bytes = rest;
    }
    Ok(values)
}
