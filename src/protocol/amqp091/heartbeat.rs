//! Keeps a quiet connection alive, and notices a dead one.

use std::time::Duration;

use super::Connection;
use crate::{
    amqp::{Frame, FrameKind},
    model::Timestamp,
};

#[derive(Default)]
pub(super) struct Heartbeat {
    /// Zero turns heartbeats off.
    pub(super) interval: Duration,
    last_sent: Timestamp,
    last_received: Timestamp,
}

impl Heartbeat {
    pub(super) fn every(seconds: u16, now: Timestamp) -> Self {
        Self { interval: Duration::from_secs(seconds.into()), last_sent: now, last_received: now }
    }

    pub(super) fn sent(&mut self, now: Timestamp) {
        self.last_sent = now;
    }

    pub(super) fn received(&mut self, now: Timestamp) {
        self.last_received = now;
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        (!self.interval.is_zero()).then(|| self.send_at().min(self.dead_at()))
    }

    fn send_at(&self) -> Timestamp {
        self.last_sent + self.interval / 2
    }

    /// The client is dead when it has missed two intervals. The extra half spares one whose second heartbeat is just
    /// late.
    fn dead_at(&self) -> Timestamp {
        self.last_received + self.interval * 5 / 2
    }
}

impl Connection {
    pub(super) fn check_heartbeat(&mut self, now: Timestamp) {
        if !self.state.takes_input() && !self.state.is_congested() {
            // The broker chose not to read, so silence proves nothing.
            self.heartbeat.received(now);
        }
        if self.heartbeat.dead_at() <= now {
            let seconds = self.heartbeat.interval.as_secs();
            self.drop_because(format_args!("missed heartbeats from the client, at an interval of {seconds} s"), now);
        } else {
            self.send_heartbeat_if_due(now);
        }
    }

    pub(super) fn send_heartbeat_if_due(&mut self, now: Timestamp) {
        if !self.heartbeat.interval.is_zero() && self.heartbeat.send_at() <= now {
            self.heartbeat.sent(now);
            if self.state.output.is_empty() {
                self.state.output.raw(|out| Frame { kind: FrameKind::Heartbeat, channel: 0, payload: &[] }.encode(out));
            }
        }
    }
}
