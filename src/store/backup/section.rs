//! What a backup's frames hold. It is encoded by position, so add new variants at the end and never change a field.

use std::ops::Range;

use bytes::Buf;
use serde::{Deserialize, Serialize};

use crate::{
    model::{MessageView, Timestamp},
    store::{LogId, QueueMetadata, SPAN_MAX, record::is_possible_place},
};

/// Starts a frame's payload. The rest of the payload is the section's *data*.
#[derive(Serialize, Deserialize)]
pub enum Section {
    /// The backup expects to have about this many messages. This also shows a reader that the broker is alive.
    Progress {
        expected: u64,
    },
    /// The data has this many entries, in order of position. They follow the earlier ones of the same log.
    Messages {
        queue: u64,
        count: u64,
    },
    /// The last pass begins, so the states of any earlier attempt at it are void.
    LastPass,
    /// The data is a [`LogState`]. A message counts only if a state of the last pass lists it.
    State {
        queue: u64,
    },
    /// The data is records of the catalog.
    Definitions,
    End {
        next_queue_id: u64,
        queues: u64,
        messages: u64,
    },
    /// The broker has given up for this reason.
    Failed(String),
}

/// A stretch of one log, as it was at the end of the backup.
#[derive(Serialize, Deserialize)]
pub struct LogState {
    /// This is the whole queue's.
    pub metadata: QueueMetadata,
    pub pages: Vec<PageState>,
    /// Clients have had these messages, and have returned each this often.
    pub delivery_counts: Vec<(Range<u64>, u32)>,
    pub parked: Vec<Range<u64>>,
    /// These wait for a retry until this time of the wall clock.
    pub retries: Vec<(Range<u64>, Timestamp)>,
}

#[derive(Serialize, Deserialize)]
pub struct PageState {
    positions: Range<u64>,
    /// This has a bit for each position with a message. It is empty if all have one.
    present: Vec<u8>,
}

impl LogState {
    /// Returns `None` for anything that no broker would have written.
    pub(super) fn decode(queue: u64, data: &[u8]) -> Option<Self> {
        let state: Self = postcard::from_bytes(data).ok()?;
        let pages = state.pages.iter().map(|page| &page.positions);
        let counted = state.delivery_counts.iter().map(|(positions, _)| positions);
        let retried = state.retries.iter().map(|(positions, _)| positions);
        let is_in_a_page = |positions: &Range<u64>| {
            !positions.is_empty()
                && positions.end - positions.start <= SPAN_MAX.into()
                && LogId::of(positions.start) == LogId::of(positions.end)
                && is_possible_place(queue, positions.end)
        };
        let is_valid = pages.chain(counted).chain(retried).chain(&state.parked).all(is_in_a_page);
        is_valid.then_some(state)
    }
}

impl PageState {
    pub fn full(positions: Range<u64>) -> Self {
        Self { positions, present: Vec::new() }
    }

    /// `runs` are the positions that have a message.
    pub fn with_holes(positions: Range<u64>, runs: impl Iterator<Item = Range<u64>>) -> Self {
        let mut present = vec![0; (positions.end - positions.start).div_ceil(8) as usize];
        for position in runs.flatten() {
            let index = (position - positions.start) as usize;
            present[index / 8] |= 1 << (index % 8);
        }
        Self { positions, present }
    }

    pub(super) fn first(&self) -> u64 {
        self.positions.start
    }

    pub(super) fn has_message_at(&self, position: u64) -> bool {
        if !self.positions.contains(&position) {
            return false;
        }
        let index = (position - self.positions.start) as usize;
        self.present.is_empty() || self.present.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
    }
}

/// Appends one message to the data of [`Section::Messages`].
pub fn encode_entry(position: u64, enqueued_at: Timestamp, message: MessageView<'_>, out: &mut Vec<u8>) {
    out.extend_from_slice(&position.to_le_bytes());
    out.extend_from_slice(&enqueued_at.0.to_le_bytes());
    out.extend_from_slice(&(message.size() as u32).to_le_bytes());
    message.pack(out);
}

/// Takes one message off the front of `data`. Returns `None` if that is not a message.
pub(super) fn decode_entry<'a>(data: &mut &'a [u8]) -> Option<(u64, Timestamp, MessageView<'a>)> {
    let position = data.try_get_u64_le().ok()?;
    let enqueued_at = Timestamp(data.try_get_u64_le().ok()?);
    let size = data.try_get_u32_le().ok()?;
    let packed = data.split_off(..size as usize)?;
    Some((position, enqueued_at, MessageView::checked(packed)?))
}
