//! The bytes of a page's small messages, end to end.
//!
//! An allocation for each message would scatter a queue over the heap, and every read or removal would miss the cache.

use std::mem;

use smallvec::SmallVec;

use super::prefetch::{CACHE_LINE_SIZE, prefetch_spare};
use crate::model::{Flags, MessageView, PackedRun};

/// One unsettled message can keep this much from being freed.
const CHUNK_SIZE_MAX: usize = 16 << 10;
/// Roughly what the allocator and the list add to a chunk.
const CHUNK_OVERHEAD: usize = 40;

/// A chunk never grows or moves, and is freed with its last message.
#[derive(Default)]
pub(super) struct Chunks {
    all: SmallVec<[Chunk; 1]>,
    /// The next chunk has this size, within the limits.
    wanted_size: u16,
}

struct Chunk {
    bytes: Vec<u8>,
    live: u16,
}

/// Where a message is. It has enough besides that counting or removing the message does not read it.
#[derive(Clone, Copy)]
pub(super) struct Place {
    chunk: u16,
    offset: u16,
    pub(super) size: u16,
    pub(super) body_size: u16,
    pub(super) flags: Flags,
}

impl Place {
    #[inline(always)]
    pub(super) fn shares_chunk_with(self, other: Self) -> bool {
        self.chunk == other.chunk
    }
}

impl Chunks {
    /// `expected_size` is a guess at the bytes that will come.
    pub(super) fn new(expected_size: u16) -> Self {
        Self { all: SmallVec::new(), wanted_size: expected_size }
    }

    /// Copies in the first of the `run`'s messages, and those after it that fit in the same chunk, up to `count_max`.
    /// It takes them off the run, calls `placed` for each, and gives the memory that they took.
    #[inline(always)]
    pub(super) fn add(
        &mut self,
        run: &mut PackedRun<'_>,
        count_max: usize,
        size_max: usize,
        mut placed: impl FnMut(Place),
    ) -> usize {
        let first_size = run.first().map_or(0, MessageView::size);
        let mut added = 0;
        if first_size > self.spare_size() {
            added = self.add_chunk(first_size, run.as_bytes().len(), size_max);
        }
        let index = self.all.len() - 1;
        let chunk = &mut self.all[index];
        let (start, flags) = (chunk.bytes.len(), run.flags());
        let (mut end, mut count) = (start, 0);
        for message in run.messages().take(count_max) {
            if end + message.size() > chunk.bytes.capacity() {
                break;
            }
            let (size, body_size) = (message.size() as u16, message.body_size() as u16);
            placed(Place { chunk: index as u16, offset: end as u16, size, body_size, flags });
            end += message.size();
            count += 1;
        }
        chunk.live += count;
        chunk.bytes.extend_from_slice(&run.as_bytes()[..end - start]);
        if count == 1 {
            // Messages that come singly alternate with those of other queues, so the processor sees no pattern.
            prefetch_spare(&mut chunk.bytes, first_size + CACHE_LINE_SIZE);
        }
        run.advance(count.into(), end - start);
        added
    }

    /// Each chunk is twice the size of the last, unless one has been freed since. So a growing backlog gets large chunks,
    /// and a queue that stays short keeps small ones.
    fn add_chunk(&mut self, first_size: usize, run_size: usize, size_max: usize) -> usize {
        let size = run_size.max(self.wanted_size.into()).min(CHUNK_SIZE_MAX).min(size_max).max(first_size);
        self.wanted_size = 2 * size as u16;
        self.all.push(Chunk { bytes: Vec::with_capacity(size), live: 0 });
        self.spare_size() + CHUNK_OVERHEAD
    }

    /// Gives the messages from `first` to `last`, which are in one chunk.
    #[inline(always)]
    pub(super) fn bytes(&self, first: Place, last: Place) -> &[u8] {
        &self.all[usize::from(first.chunk)].bytes[first.offset.into()..usize::from(last.offset + last.size)]
    }

    /// Gives the memory that this has freed.
    #[inline(always)]
    pub(super) fn remove(&mut self, place: Place) -> usize {
        let chunk = &mut self.all[usize::from(place.chunk)];
        chunk.live -= 1;
        if chunk.live > 0 {
            return 0;
        }
        self.wanted_size = self.wanted_size.min(chunk.bytes.len() as u16);
        mem::take(&mut chunk.bytes).capacity()
    }

    /// Gives the bytes that the last chunk has room for.
    #[inline(always)]
    pub(super) fn spare_size(&self) -> usize {
        self.all.last().map_or(0, |last| last.bytes.capacity() - last.bytes.len())
    }

    /// Gives a size for the first chunk of the log's next page.
    pub(super) fn wanted_size(&self) -> u16 {
        self.wanted_size
    }
}
