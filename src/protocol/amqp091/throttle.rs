//! What a connection keeps while its vhost or its user has a quota.

use super::context::Context;
use crate::{
    catalog::{Quotas, SLOWED_FOR},
    model::{Name, Timestamp},
};

/// A full vhost lets a consumer publish about this much between two settlements.
const ALLOWANCE: u64 = 256 << 10;

pub(super) struct Throttle {
    pub(super) quotas: Quotas,
    /// The channels that wait for a quota look again at this time.
    pub(super) retry_at: Option<Timestamp>,
    /// The client has been told that a quota blocks it.
    pub(super) has_blocked: bool,
    /// No publish has been let into the full vhost at once since the client's last acknowledgement.
    pub(super) may_answer: bool,
    /// This many more bytes may be let into the full vhost before the client's next settlement.
    pub(super) allowance: u64,
    /// A channel's latest wait for a quota ends at this time.
    waits_until: Option<Timestamp>,
}

impl Throttle {
    /// Returns `None` if no quota applies.
    pub(super) fn of(vhost: &Name, user: &Name, context: &Context) -> Option<Box<Self>> {
        let quotas = Some(context.catalog.quotas_of(vhost, user)).filter(|quotas| !quotas.is_empty())?;
        Some(Box::new(Self {
            quotas,
            retry_at: None,
            has_blocked: false,
            may_answer: true,
            allowance: ALLOWANCE,
            waits_until: None,
        }))
    }

    /// Only an acknowledgement is sure to have made room.
    pub(super) fn note_settlement(&mut self, is_ack: bool) {
        self.may_answer |= is_ack;
        self.allowance = ALLOWANCE;
    }

    pub(super) fn retry_by(&mut self, time: Timestamp) {
        self.retry_at = Some(self.retry_at.map_or(time, |earlier| earlier.min(time)));
        self.waits_until = self.waits_until.max(Some(time));
    }

    pub(super) fn is_slowing(&self, now: Timestamp) -> bool {
        self.waits_until.is_some_and(|time| now < time + SLOWED_FOR)
    }

    /// Whether the client has been told that it is blocked, and still is.
    pub(super) fn still_blocks(&self) -> bool {
        self.has_blocked && self.quotas.blocking().is_some()
    }
}
