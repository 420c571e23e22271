//! Bounds the publishes that a shard's proxies have in flight to each node.
//!
//! A publisher's credit counts a message once, however many queues get it. That suits local queues, which share the
//! message, but each proxy sends its own copy. Proxies that have much to send therefore take turns.

use crate::{
    mail::{SendWindows, WindowUsage},
    model::NodeId,
    store::Limits,
};

const WINDOW_MAX: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Pacing {
    windows: SendWindows,
}

/// A proxy may have this many bytes in flight without taking turns, so that a fanout does not delay small publishers.
pub(super) fn allowance(limits: &Limits) -> usize {
    SendWindows::allowance(window_size(limits))
}

/// One proxy's turn may exceed the window.
fn window_size(limits: &Limits) -> usize {
    (limits.memory_hard / 8).min(WINDOW_MAX)
}

impl Pacing {
    /// Records what the queue's proxy has in flight to `node`, and that it has nothing in flight to any other node.
    pub(super) fn set_in_flight(&mut self, queue: u64, node: Option<NodeId>, usage: WindowUsage) {
        self.windows.release(queue);
        if let Some(node) = node {
            self.windows.set_usage(queue, node, usage);
        }
    }

    #[cfg(feature = "internals")]
    pub(super) fn in_flight(&self) -> usize {
        self.windows.total()
    }

    pub(super) fn has_room(&self, node: NodeId, limits: &Limits) -> bool {
        self.windows.has_room(node, window_size(limits))
    }

    pub(super) fn has_room_out_of_turn(&self, node: NodeId, limits: &Limits) -> bool {
        self.windows.has_room_out_of_turn(node, window_size(limits))
    }

    pub(super) fn request_turn(&mut self, queue: u64, node: NodeId) {
        self.windows.request_turn(queue, node);
    }

    pub(super) fn next_turn(&mut self, limits: &Limits) -> Option<(u64, NodeId)> {
        self.windows.next_turn(window_size(limits))
    }
}
