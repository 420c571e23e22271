//! Bounds the publishes that a shard's relays have on their way to each node.
//!
//! A publisher's credit counts a message once, however many queues get it. That is right while they share it, but each
//! relay sends a copy of its own. So relays with much to send take turns.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::tally::Tally;
use crate::{model::NodeId, store::Limits};

const WINDOW_MAX: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Pacing {
    windows: BTreeMap<NodeId, Window>,
}

#[derive(Default)]
struct Window {
    in_flight: Tally,
    line: VecDeque<u64>,
    in_line: BTreeSet<u64>,
}

/// What one relay may have on its way without a turn, so that a fanout holds up no modest publisher.
pub(super) fn allowance(limits: &Limits) -> usize {
    window_size(limits) / 256
}

/// One relay's turn may overdraw it.
fn window_size(limits: &Limits) -> usize {
    (limits.memory_hard / 8).min(WINDOW_MAX)
}

impl Pacing {
    /// The queue's relay has `size` bytes on their way to `node`, and none to any other.
    pub(super) fn count(&mut self, queue: u64, node: Option<NodeId>, size: usize) {
        self.windows.values_mut().for_each(|window| window.in_flight.set(queue, 0));
        if let Some(node) = node {
            self.windows.entry(node).or_default().in_flight.set(queue, size);
        }
    }

    pub(super) fn line_up(&mut self, queue: u64, node: NodeId) {
        let window = self.windows.entry(node).or_default();
        window.line.extend(window.in_line.insert(queue).then_some(queue));
    }

    pub(super) fn next_turn(&mut self, limits: &Limits) -> Option<(u64, NodeId)> {
        self.windows.iter_mut().find_map(|(node, window)| {
            let queue = window.line.pop_front_if(|_| window.in_flight.total() < window_size(limits))?;
            window.in_line.remove(&queue);
            Some((queue, *node))
        })
    }
}
