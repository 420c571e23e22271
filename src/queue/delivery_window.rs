//! Keeps `redelivered` true to its word across a crash or a failover.
//!
//! A queue stores how far each level may deliver, before it delivers that far. Whoever takes over marks the messages
//! up to there, and no others. The window is renewed ahead of need, and its size follows the rate of delivery.

use std::time::Duration;

use super::levels::Levels;
use crate::model::Timestamp;

const SIZE_MIN: u64 = 16;
/// After a crash, at most this many messages of a level are marked beyond the last that was handed out.
const SIZE_MAX: u64 = 16_384;
/// A window that lasts less than this doubles, and any other halves.
const RENEWAL_INTERVAL: Duration = Duration::from_millis(250);
/// A window that has not been renewed for this long shrinks to the least size, or closes if the queue has no consumer.
const IDLE_TIME: Duration = Duration::from_secs(1);

/// One level's part. Each field is 0 until the level has delivered a stored message.
#[derive(Clone, Copy, Default)]
pub(super) struct LevelWindow {
    /// No client has had a message from here on.
    pub(super) delivered_end: u64,
    /// The end in the queue's latest metadata.
    requested_end: u64,
    /// The end that is safely stored.
    stored_end: u64,
}

pub(super) struct DeliveryWindow {
    size: u64,
    /// How far the last renewal reached beyond the deliveries.
    reach: u64,
    renewed_at: Timestamp,
    is_half_used: bool,
    /// The ticket of the renewal that is on its way.
    awaited: Option<u64>,
    /// No window can be stored, and every message will be marked after a crash. So none has to wait.
    is_suspended: bool,
}

impl LevelWindow {
    pub(super) fn delivered_up_to(delivered_end: u64) -> Self {
        Self { delivered_end, ..Self::default() }
    }

    #[inline]
    pub(super) fn covers(&self, end: u64) -> bool {
        end <= self.stored_end
    }

    /// This is `u64::MAX` while no window can be stored.
    #[inline]
    pub(super) fn stored_end(&self) -> u64 {
        self.stored_end
    }

    /// Gives the end to store, unless the level has delivered nothing.
    pub(super) fn end(&self) -> Option<u64> {
        Some(self.requested_end.max(self.delivered_end)).filter(|end| *end > 0)
    }
}

impl Default for DeliveryWindow {
    fn default() -> Self {
        Self {
            size: SIZE_MIN,
            reach: 0,
            renewed_at: Timestamp::default(),
            is_half_used: false,
            awaited: None,
            is_suspended: false,
        }
    }
}

impl DeliveryWindow {
    /// Notes that the stored messages before `end` are being handed to a client.
    #[inline]
    pub(super) fn hand_out(&mut self, level: &mut LevelWindow, end: u64) {
        level.delivered_end = level.delivered_end.max(end);
        self.is_half_used |= end + self.size / 2 > level.requested_end;
    }

    /// Whether there is nothing to do for it in this dispatch.
    #[inline]
    pub(super) fn is_at_rest(&self, now: Timestamp) -> bool {
        let may_shrink = self.reach > 0 && now >= self.renewed_at + IDLE_TIME;
        !(self.is_half_used || self.awaited.is_some() || self.is_suspended || may_shrink)
    }

    #[inline]
    pub(super) fn shrinks_at(&self, has_consumers: bool) -> Timestamp {
        if self.reach > idle_reach(has_consumers) && self.awaited.is_none() && !self.is_suspended {
            self.renewed_at + IDLE_TIME
        } else {
            Timestamp::NEVER
        }
    }

    /// `ticket` is the last one that is safely stored.
    pub(super) fn stored(&mut self, ticket: u64, levels: &mut Levels) {
        if self.awaited.take_if(|awaited| *awaited <= ticket).is_some() {
            for level in levels.all_mut() {
                level.window.stored_end = level.window.requested_end;
            }
        }
    }

    pub(super) fn suspend(&mut self, levels: &mut Levels) {
        *self = Self { is_suspended: true, ..Self::default() };
        for level in levels.all_mut() {
            level.window.stored_end = u64::MAX;
        }
    }

    /// Returns whether it was suspended.
    pub(super) fn resume(&mut self, levels: &mut Levels) -> bool {
        let was_suspended = std::mem::take(&mut self.is_suspended);
        if was_suspended {
            for level in levels.all_mut() {
                level.window.stored_end = 0;
            }
        }
        was_suspended
    }

    /// Moves the ends on if that is due. If so, store them and call [`await_ticket`](Self::await_ticket).
    pub(super) fn renew(&mut self, is_exhausted: bool, levels: &mut Levels, now: Timestamp) -> bool {
        let is_due = (self.is_half_used || is_exhausted) && self.awaited.is_none();
        if is_due {
            let size = if now.since(self.renewed_at) < RENEWAL_INTERVAL { self.size * 2 } else { self.size / 2 };
            self.size = size.clamp(SIZE_MIN, SIZE_MAX);
            self.set_reach(self.size, levels, now);
        }
        is_due
    }

    /// Takes the ends back if that is due, and returns whether it did. Nothing needs to wait until they are stored.
    pub(super) fn shrink(&mut self, has_consumers: bool, levels: &mut Levels, now: Timestamp) -> bool {
        let is_due = self.shrinks_at(has_consumers) <= now;
        if is_due {
            for level in levels.all_mut() {
                level.window.delivered_end = level.window.delivered_end.min(level.seen_end());
            }
            self.size = SIZE_MIN;
            self.set_reach(idle_reach(has_consumers), levels, now);
        }
        is_due
    }

    /// Gives up the renewal that is on its way, because later tickets are of another kind. The next dispatch renews.
    pub(super) fn forget_ticket(&mut self) {
        self.is_half_used |= self.awaited.take().is_some();
    }

    pub(super) fn await_ticket(&mut self, ticket: u64) {
        self.awaited = Some(ticket);
    }

    fn set_reach(&mut self, reach: u64, levels: &mut Levels, now: Timestamp) {
        self.reach = reach;
        self.renewed_at = now;
        self.is_half_used = false;
        for window in levels.all_mut().iter_mut().map(|level| &mut level.window) {
            window.requested_end = if window.delivered_end > 0 { window.delivered_end + reach } else { 0 };
            window.stored_end = window.stored_end.min(window.requested_end);
        }
    }
}

#[inline]
fn idle_reach(has_consumers: bool) -> u64 {
    if has_consumers { SIZE_MIN } else { 0 }
}
