//! Who decides on the changes to a queue's messages.

use std::collections::BTreeMap;

use crate::{model::MessageView, store::LogId};

pub enum Role {
    /// The queue has no replicas. It journals each change and applies it at once.
    Local,
    /// The leader proposes each change, and every replica applies it once it is committed. Until then a settled message
    /// is like an unacknowledged one, and a new one is not there. So a leader that is deposed has nothing to undo.
    Leader(Box<Proposed>),
    /// A follower treats every message as handed out, so it dispatches none.
    Follower,
}

/// The messages that a leader has proposed and not yet applied.
#[derive(Default)]
pub struct Proposed {
    by_log: BTreeMap<LogId, u64>,
    /// These two leave out the internal logs.
    pub(super) messages: u64,
    pub(super) body_size: u64,
}

impl Role {
    #[inline]
    pub(super) fn proposed(&self) -> Option<&Proposed> {
        match self {
            Self::Leader(proposed) => Some(proposed),
            Self::Local | Self::Follower => None,
        }
    }
}

impl Proposed {
    pub(super) fn in_log(&self, log: LogId) -> u64 {
        self.by_log.get(&log).copied().unwrap_or(0)
    }

    pub(super) fn add(&mut self, position: u64, message: MessageView<'_>) {
        let log = LogId::of(position);
        *self.by_log.entry(log).or_default() += 1;
        if !log.is_internal() {
            self.messages += 1;
            self.body_size += message.body_size();
        }
    }

    pub(super) fn remove(&mut self, position: u64, message: MessageView<'_>) {
        let log = LogId::of(position);
        self.by_log.entry(log).and_modify(|count| *count -= 1);
        if !log.is_internal() {
            self.messages -= 1;
            self.body_size -= message.body_size();
        }
    }
}
