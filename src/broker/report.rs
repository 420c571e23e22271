//! What an operator may ask of a shard. Each answer is quick: the asker takes long lists a piece at a time.

use super::Shard;
use crate::{
    model::{Histogram, QueueAddress, SessionId},
    queue::QueueReport,
    session::{SessionReport, Traffic},
};

/// How a shard's work has come to it.
#[derive(Clone, Copy, Default)]
pub struct Load {
    /// The messages in each batch that had any.
    pub batch_sizes: Histogram<1, 4>,
    pub from_other_shards: u64,
}

impl Shard {
    pub fn load(&self) -> Load {
        self.load
    }

    pub fn traffic(&self) -> &Traffic {
        &self.context.traffic
    }

    pub fn alarm(&self) -> Option<&'static str> {
        self.context.alarm
    }

    pub fn session_ids(&self) -> Vec<SessionId> {
        self.sessions.ids()
    }

    /// None for one that is not open.
    pub fn report_session(&mut self, id: SessionId) -> Option<SessionReport> {
        self.sessions.get(id)?.report(self.context.now)
    }

    pub fn report_queue(&self, address: QueueAddress) -> Option<QueueReport> {
        self.queues.report(address, self.context.now)
    }
}
