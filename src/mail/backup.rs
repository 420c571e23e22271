//! What a backup asks of a queue, and the answers. Both are sent between nodes by position: add new variants at the
//! end.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::model::NodeId;

/// No call changes a message, so a proxy may repeat any of them at the next leader.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum BackupCall {
    Survey {
        confirms_leader: bool,
    },
    Read(BackupRead),
    /// Stops dead-lettering and moves out of the queue for this long. A repeat starts the hold afresh.
    Hold {
        backup: u64,
        milliseconds: u32,
    },
    /// Says which of these positions of one log still have a message, and what has happened to those.
    Describe {
        from: u64,
        end: u64,
    },
    /// Ends a hold.
    Release {
        backup: u64,
    },
    /// Asks about the dead letters that a held queue has had no room for, and has passed on to other queues.
    Refusals,
}

/// Asks for the first stored messages among some positions of one log.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct BackupRead {
    pub from: u64,
    pub end: u64,
    pub size_max: u32,
    /// The first message is read even if it is over `size_max`.
    pub takes_any_size: bool,
    /// Messages that came straight from a publisher are skipped.
    pub skips_publishes: bool,
}

/// Each answers the [`BackupCall`] in the same place.
#[derive(Serialize, Deserialize)]
pub enum BackupReply {
    Survey(Survey),
    /// `next` is the first position that the read has not covered.
    Messages {
        entries: Bytes,
        count: u64,
        next: u64,
    },
    Held {
        /// Some messages are already on their way to other queues.
        is_busy: bool,
        /// Every message that the queue has ever had is still ready.
        is_untouched: bool,
        /// A hold cannot keep this queue from passing on the dead letters that it has no room for.
        may_refuse: bool,
    },
    State {
        state: Bytes,
        next: u64,
    },
    /// The hold was intact if it lasted on one leader, and no message went to another queue meanwhile.
    Released {
        was_intact: bool,
    },
    Refusals {
        /// At least one has been on its way since the hold began.
        has_any: bool,
        /// Those that are on their way have numbers among these. Later ones get higher numbers.
        in_flight: Option<Range<u64>>,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Survey {
    /// For each log, these are the positions that its messages are among, and their number.
    pub logs: Vec<(Range<u64>, u64)>,
    /// The node and the process that serve a classic queue in a cluster. After a crash, positions may be used again.
    pub host: Option<(NodeId, u64)>,
}

impl BackupCall {
    /// Whether a leader answers only after a commit, which proves that no other node has replaced it.
    pub fn confirms_leader(self) -> bool {
        matches!(self, Self::Survey { confirms_leader: true } | Self::Release { .. })
    }
}
