//! Bounds the bytes of one kind that all of a shard's queues have in flight to each node.
//!
//! Once a node's window is full, the queues wait for turns in the order in which they asked. A queue that wants more
//! after its turn goes to the back, so a busy queue cannot starve the others.
//!
//! A queue with little to send may skip its turn, so that busy queues do not delay it. Those bytes count against a second
//! window of the same size, or else many small senders could keep the first one full for ever.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::ByteCounts;
use crate::model::NodeId;

/// Every `u64` here is a queue id.
#[derive(Default)]
pub struct SendWindows {
    by_node: BTreeMap<NodeId, SendWindow>,
}

/// One queue has this many bytes in flight to one node.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct WindowUsage {
    pub in_turn: usize,
    pub out_of_turn: usize,
}

#[derive(Default)]
struct SendWindow {
    in_turn: ByteCounts,
    out_of_turn: ByteCounts,
    waiting: VecDeque<u64>,
    waiting_set: BTreeSet<u64>,
}

impl WindowUsage {
    pub fn total(self) -> usize {
        self.in_turn + self.out_of_turn
    }

    /// The first window is freed first, since other queues may wait for it.
    pub fn release(&mut self, size: usize) {
        let in_turn = size.min(self.in_turn);
        self.in_turn -= in_turn;
        self.out_of_turn -= size - in_turn;
    }
}

impl SendWindows {
    /// A queue that has at most this many bytes in flight may skip its turn.
    pub fn allowance(window_size: usize) -> usize {
        window_size / 256
    }

    /// Returns the bytes in flight to all nodes.
    #[cfg(any(test, feature = "internals"))]
    pub fn total(&self) -> usize {
        self.by_node.values().map(|window| window.in_turn.total() + window.out_of_turn.total()).sum()
    }

    pub fn set_usage(&mut self, queue: u64, node: NodeId, usage: WindowUsage) {
        self.by_node.entry(node).or_default().set_usage(queue, usage);
    }

    /// Records that the queue has nothing in flight to any node. It keeps its place among the waiting queues.
    pub fn release(&mut self, queue: u64) {
        for window in self.by_node.values_mut() {
            window.set_usage(queue, WindowUsage::default());
        }
    }

    /// Whether a queue may send to the node without waiting for a turn.
    pub fn has_room(&self, node: NodeId, window_size: usize) -> bool {
        self.by_node.get(&node).is_none_or(|window| window.waiting.is_empty() && window.in_turn.total() < window_size)
    }

    /// Whether a queue whose turn it is may send more.
    pub fn has_room_in_turn(&self, node: NodeId, window_size: usize) -> bool {
        self.by_node.get(&node).is_none_or(|window| window.in_turn.total() < window_size)
    }

    pub fn has_room_out_of_turn(&self, node: NodeId, window_size: usize) -> bool {
        self.by_node.get(&node).is_none_or(|window| window.out_of_turn.total() < window_size)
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
            if window.in_turn.total() < window_size
                && let Some(queue) = window.waiting.pop_front()
            {
                window.waiting_set.remove(&queue);
                return Some((queue, *node));
            }
        }
        None
    }
}

impl SendWindow {
    fn set_usage(&mut self, queue: u64, usage: WindowUsage) {
        self.in_turn.set(queue, usage.in_turn);
        self.out_of_turn.set(queue, usage.out_of_turn);
    }
}
