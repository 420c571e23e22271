//! Large messages that several of a shard's queues have. Each is in memory once, and on the disk once.
//!
//! Such a message has a page to itself in each queue. The shared body counts as resident for as long as any of those
//! pages is in memory. Their segments are hard links to one file, so the file system knows when the last is gone.

use std::num::NonZeroU64;

use super::{Entry, SegmentId};
use crate::model::IdMap;

/// Below this, a file for each message costs more than a copy for each queue.
const SIZE_MIN: usize = 256 << 10;

/// This identifies a shared body within one shard and one run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SharedBodyId(pub(super) NonZeroU64);

/// This identifies a shared body across all shards and all runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct StoredBodyId(pub(super) [u64; 3]);

/// This says how to make the segment of a shared body.
pub struct SharedFile {
    pub(super) id: SharedBodyId,
    /// The new segment links to this one, if it is still there.
    pub(super) earlier: Option<SegmentId>,
}

/// A page adds these amounts to the [`Store`](super::Store)'s figures of the same names.
#[derive(Clone, Copy)]
pub struct Footprint {
    pub resident: usize,
    pub evicting: usize,
}

pub struct SharedBodies {
    pub size_min: usize,
    in_memory: IdMap<SharedBodyId, Shared>,
    by_address: IdMap<usize, SharedBodyId>,
    recovered: IdMap<StoredBodyId, SharedBodyId>,
    issued: u64,
}

struct Shared {
    entry: Entry,
    size: usize,
    pages: usize,
    pages_leaving: usize,
    /// These are the last segment written to the spill folder, and the last durable one. Only the latter is synced.
    segments: [Option<SegmentId>; 2],
}

impl SharedBodies {
    pub(super) fn new(page_size: usize) -> Self {
        let (in_memory, by_address, recovered) = Default::default();
        Self { size_min: SIZE_MIN.min(page_size), in_memory, by_address, recovered, issued: 0 }
    }

    pub(super) fn issue(&mut self) -> SharedBodyId {
        self.issued += 1;
        SharedBodyId(NonZeroU64::MIN.saturating_add(self.issued))
    }

    pub(super) fn find(&self, entry: &Entry) -> Option<SharedBodyId> {
        let id = *self.by_address.get(&entry.message.address())?;
        (self.entry(id)?.enqueued_at == entry.enqueued_at).then_some(id)
    }

    pub fn recovered(&mut self, stored: StoredBodyId) -> SharedBodyId {
        let new = self.issue();
        *self.recovered.entry(stored).or_insert(new)
    }

    pub fn end_recovery(&mut self) {
        self.recovered = IdMap::default();
    }

    /// Returns `None` unless some queue has the body in memory.
    pub fn entry(&self, id: SharedBodyId) -> Option<&Entry> {
        self.in_memory.get(&id).map(|shared| &shared.entry)
    }

    pub fn file(&mut self, id: SharedBodyId, segment: SegmentId) -> SharedFile {
        let last = self.in_memory.get_mut(&id).map(|shared| &mut shared.segments[usize::from(segment.durable)]);
        SharedFile { id, earlier: last.and_then(|last| last.replace(segment)) }
    }

    /// Turns the change in one page's footprint into the change for all the pages that share its body. `entry` is what
    /// the page has now.
    #[cold]
    pub fn account(
        &mut self,
        id: SharedBodyId,
        entry: Option<&Entry>,
        before: Footprint,
        after: Footprint,
    ) -> (Footprint, Footprint) {
        if let Some(entry) = entry.filter(|_| after.resident > 0 && !self.in_memory.contains_key(&id)) {
            self.by_address.insert(entry.message.address(), id);
            let (entry, size) = (entry.clone(), after.resident);
            self.in_memory.insert(id, Shared { entry, size, pages: 0, pages_leaving: 0, segments: [None; 2] });
        }
        let Some(shared) = self.in_memory.get_mut(&id) else { return (before, after) };
        let all_before = shared.footprint();
        shared.pages = shared.pages + after.resident.min(1) - before.resident.min(1);
        shared.pages_leaving = shared.pages_leaving + after.evicting.min(1) - before.evicting.min(1);
        let all_after = shared.footprint();
        if shared.pages == 0 {
            self.by_address.remove(&shared.entry.message.address());
            self.in_memory.remove(&id);
        }
        (all_before, all_after)
    }
}

impl Shared {
    fn footprint(&self) -> Footprint {
        let resident = if self.pages > 0 { self.size } else { 0 };
        Footprint { resident, evicting: if self.pages_leaving == self.pages { resident } else { 0 } }
    }
}
