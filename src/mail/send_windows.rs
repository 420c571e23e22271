//! Bounds the bytes of one kind that all of a shard's queues have in flight to each node.
//!
//! Once a node's window is full, the queues wait for turns in the order in which they asked. A queue that wants more
//! after its turn goes to the back, so a busy queue cannot starve the others.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::ByteCounts;
use crate::model::NodeId;

/// Every `u64` here is a queue id.
#[derive(Default)]
pub struct SendWindows {
    by_node: BTreeMap<NodeId, SendWindow>,
}

#[derive(Default)]
struct SendWindow {
    in_flight: ByteCounts,
    waiting: VecDeque<u64>,
    waiting_set: BTreeSet<u64>,
}

impl SendWindows {
    pub fn in_flight(&self, node: NodeId) -> usize {
        self.by_node.get(&node).map_or(0, |window| window.in_flight.total())
    }

    pub fn set_in_flight(&mut self, queue: u64, node: NodeId, size: usize) {
        self.by_node.entry(node).or_default().in_flight.set(queue, size);
    }

    /// Records that the queue has nothing in flight to any node. It keeps its place among the waiting queues.
    pub fn release(&mut self, queue: u64) {
        for window in self.by_node.values_mut() {
            window.in_flight.set(queue, 0);
        }
    }

    /// Whether a queue may send to the node without waiting for a turn.
    pub fn has_room(&self, node: NodeId, window_size: usize) -> bool {
        self.by_node.get(&node).is_none_or(|window| window.waiting.is_empty() && window.in_flight.total() < window_size)
    }

    pub fn request_turn(&mut self, queue: u64, node: NodeId) {
        let window = self.by_node.entry(node).or_default();
        let is_new = window.waiting_set.insert(queue);
        if is_new {
            window.waiting.push_back(queue);
        }
    }

    /// Returns a queue that may now send to a node. Record what it sends, which may overdraw the window, before asking
    /// for the next.
    pub fn next_turn(&mut self, window_size: usize) -> Option<(u64, NodeId)> {
        for (node, window) in &mut self.by_node {
            if window.in_flight.total() < window_size
                && let Some(queue) = window.waiting.pop_front()
            {
                window.waiting_set.remove(&queue);
                return Some((queue, *node));
            }
        }
        None
    }
}
