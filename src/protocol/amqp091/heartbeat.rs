//! Keeps a quiet connection alive, and notices a dead one.

use std::time::Duration;

use super::{output::Output, state::ConnectionState};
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

    /// Sends a heartbeat if one is due. Returns false if the client has been silent for too long.
    pub(super) fn check(&mut self, state: &mut ConnectionState, now: Timestamp) -> bool {
        if !state.takes_input() && !state.is_congested() {
            // The broker chose not to read, so silence proves nothing.
            self.received(now);
        }
        let is_alive = self.dead_at() > now;
        if is_alive {
            self.send_if_due(&mut state.output, now);
        }
        is_alive
    }

    pub(super) fn send_if_due(&mut self, output: &mut Output, now: Timestamp) {
        if !self.interval.is_zero() && self.send_at() <= now {
            self.sent(now);
            if output.is_empty() {
                output.raw(|out| Frame { kind: FrameKind::Heartbeat, channel: 0, payload: &[] }.encode(out));
            }
        }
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
