//! Keeps a quorum queue from counting as unused while its consumers are on their way back.
//!
//! A consumer outlives a change of leader and a broken link, but the leader knows of it only once its proxy has
//! subscribed again. Until then neither `x-expires` nor a deletion with `if-unused` may take the queue.

use std::{mem, time::Duration};

use super::{peer_message::ToHost, proxy_session::SessionKey};
use crate::{mail::QueueCall, model::Timestamp, queue::Queue};

/// A proxy finds a leader that it can reach within this time.
const RETURN_TIME: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct ReturningConsumers {
    until: Timestamp,
    /// Each of these deletions comes with its session's key and id.
    held: Vec<(SessionKey, u64, ToHost)>,
}

impl ReturningConsumers {
    pub(super) fn expect(&mut self, queue: &mut Queue, now: Timestamp) {
        self.until = now + RETURN_TIME;
        queue.keep_until(self.until);
    }

    /// Returns the item, unless it has to wait.
    pub(super) fn admit(&mut self, key: SessionKey, session: u64, item: ToHost, now: Timestamp) -> Option<ToHost> {
        if now < self.until && matches!(item, ToHost::Call { call: QueueCall::Delete { if_unused: true, .. }, .. }) {
            self.held.push((key, session, item));
            return None;
        }
        Some(item)
    }

    pub(super) fn take_due(&mut self, now: Timestamp) -> Vec<(SessionKey, u64, ToHost)> {
        if now < self.until { Vec::new() } else { mem::take(&mut self.held) }
    }

    pub(super) fn deadline(&self) -> Option<Timestamp> {
        (!self.held.is_empty()).then_some(self.until)
    }
}
