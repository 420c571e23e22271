//! The packets that wait for a link. The controller's go first, since a lease would run out behind a backlog of messages.
//!
//! The shards' send windows usually keep the backlog small. But a window forgets what a deposed leader or a deleted queue
//! has sent, so the backlog has limits too. Past them it drops Raft's packets, and Raft sends them again.

use std::{cell::Cell, rc::Rc};

use flume::{Receiver, Sender};

use crate::mail::{Packet, Port};

const COUNT_MAX: usize = 4096;
/// Packets up to this size are limited only in number, so that votes and acknowledgements get past a backlog of entries.
const SMALL_PACKET_MAX: usize = 1024;

pub(super) struct BacklogSender {
    controller: Sender<Packet>,
    others: Sender<Packet>,
    /// This is the size of the expendable packets among the `others`.
    size: Rc<Cell<usize>>,
    size_max: usize,
}

pub(super) struct BacklogReceiver {
    controller: Receiver<Packet>,
    others: Receiver<Packet>,
    size: Rc<Cell<usize>>,
}

/// One packet may overdraw `size_max`.
pub(super) fn backlog(size_max: usize) -> (BacklogSender, BacklogReceiver) {
    let (to_controller, controller) = flume::unbounded();
    let (to_others, others) = flume::unbounded();
    let size = Rc::new(Cell::new(0));
    let sender = BacklogSender { controller: to_controller, others: to_others, size: size.clone(), size_max };
    (sender, BacklogReceiver { controller, others, size })
}

fn counted_size(packet: &Packet) -> usize {
    if packet.is_expendable && packet.port != Port::Controller { packet.bytes.len() } else { 0 }
}

impl BacklogSender {
    pub(super) fn send(&self, packet: Packet) {
        let packets = if packet.port == Port::Controller { &self.controller } else { &self.others };
        let size = counted_size(&packet);
        let is_full = packets.len() >= COUNT_MAX || (size > SMALL_PACKET_MAX && self.size.get() >= self.size_max);
        if packet.is_expendable && is_full {
            return;
        }
        self.size.set(self.size.get() + size);
        // If the link has failed, its own task reports that.
        let _ = packets.send(packet);
    }
}

impl BacklogReceiver {
    /// Returns `None` once the sender is dropped.
    pub(super) async fn next(&self) -> Option<Packet> {
        let packet = match self.controller.try_recv().or_else(|_| self.others.try_recv()) {
            Ok(packet) => packet,
            Err(_) => tokio::select! {
                packet = self.controller.recv_async() => packet.ok()?,
                packet = self.others.recv_async() => packet.ok()?,
            },
        };
        self.size.set(self.size.get() - counted_size(&packet));
        Some(packet)
    }

    pub(super) fn next_for_controller(&self) -> Option<Packet> {
        self.controller.try_recv().ok()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.controller.is_empty() && self.others.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_full_backlog_drops_only_the_shards_large_raft_packets() {
        let (sender, receiver) = backlog(25_000);
        let send = |port, is_expendable, size| {
            sender.send(Packet { node: 1, link: 1, port, is_expendable, bytes: vec![0; size] });
        };
        for _ in 0..2 {
            for _ in 0..100 {
                send(Port::Shard(0), true, 10_000);
            }
            send(Port::Shard(0), true, 50);
            send(Port::Shard(0), false, 20_000);
            send(Port::Controller, true, 30_000);
            let sizes = std::iter::from_fn(|| Some(receiver.next().now_or_never()??.bytes.len()));
            assert_eq!(Vec::from_iter(sizes), [30_000, 10_000, 10_000, 10_000, 50, 20_000]);
        }
    }
}
