//! Bounds the publishes that a shard's proxies have in flight to each node.
//!
//! A publisher's credit counts a message once, however many queues get it. That suits local queues, which share the
//! message, but each proxy sends its own copy. Proxies that have much to send therefore take turns.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::byte_counts::ByteCounts;
use crate::{model::NodeId, store::Limits};

const WINDOW_MAX: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Pacing {
    windows: BTreeMap<NodeId, SendWindow>,
}

#[derive(Default)]
struct SendWindow {
    in_flight: ByteCounts,
    /// The proxies of these queues wait for a turn, in this order.
    waiting: VecDeque<u64>,
    waiting_set: BTreeSet<u64>,
}

/// A proxy may have this many bytes in flight without taking turns, so that a fanout does not delay small publishers.
pub(super) fn allowance(limits: &Limits) -> usize {
    window_size(limits) / 256
}

/// One proxy's turn may exceed the window.
fn window_size(limits: &Limits) -> usize {
    (limits.memory_hard / 8).min(WINDOW_MAX)
}

impl Pacing {
    /// Records that the queue's proxy has `size` bytes in flight to `node`, and none to any other node.
    pub(super) fn set_in_flight(&mut self, queue: u64, node: Option<NodeId>, size: usize) {
        for window in self.windows.values_mut() {
            window.in_flight.set(queue, 0);
        }
        if let Some(node) = node {
            self.windows.entry(node).or_default().in_flight.set(queue, size);
        }
    }

    pub(super) fn request_turn(&mut self, queue: u64, node: NodeId) {
        let window = self.windows.entry(node).or_default();
        let is_new = window.waiting_set.insert(queue);
        if is_new {
            window.waiting.push_back(queue);
        }
    }

    pub(super) fn next_turn(&mut self, limits: &Limits) -> Option<(u64, NodeId)> {
        for (node, window) in &mut self.windows {
            if window.in_flight.total() < window_size(limits)
                && let Some(queue) = window.waiting.pop_front()
            {
                window.waiting_set.remove(&queue);
                return Some((queue, *node));
            }
        }
        None
    }
}
