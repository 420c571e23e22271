//! The positions of a page or a segment that have no message.

use std::{iter, ops::Range};

/// This has one bit for each position, counted from the page's first. It takes no memory while there is no hole.
#[derive(Clone, Default)]
pub struct Holes(Box<[u8]>);

impl Holes {
    pub fn from_fn(span: u32, is_hole: impl Fn(usize) -> bool) -> Self {
        let mut holes = Self::default();
        for index in (0..span as usize).filter(|index| is_hole(*index)) {
            holes.insert(index, span);
        }
        holes
    }

    /// `present` has a bit for each position that is no hole. It must be just long enough for `span`.
    pub(super) fn complement_of(present: &[u8], span: u32) -> Self {
        let mut bits: Box<[u8]> = present.iter().map(|byte| !byte).collect();
        if let Some(last) = bits.last_mut() {
            *last &= u8::MAX >> (8 * present.len() - span as usize);
        }
        if bits.iter().all(|byte| *byte == 0) { Self::default() } else { Self(bits) }
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    #[inline]
    pub fn contains(&self, index: usize) -> bool {
        is_set(&self.0, index)
    }

    pub fn count(&self) -> u32 {
        self.0.iter().map(|byte| byte.count_ones()).sum()
    }

    /// Returns whether the hole is new.
    #[inline]
    pub fn insert(&mut self, index: usize, span: u32) -> bool {
        if self.0.is_empty() {
            self.0 = vec![0; span.div_ceil(8) as usize].into();
        }
        let is_new = !self.contains(index);
        self.0[index / 8] |= 1 << (index % 8);
        is_new
    }
}

/// Returns the runs of holes in the stored `bits` of a page that begins at `first`.
pub(super) fn runs(first: u64, bits: &[u8]) -> impl Iterator<Item = Range<u64>> {
    let (mut next, end) = (0, 8 * bits.len());
    iter::from_fn(move || {
        let start = (next..end).find(|index| is_set(bits, *index))?;
        next = (start..end).find(|index| !is_set(bits, *index)).unwrap_or(end);
        Some(first + start as u64..first + next as u64)
    })
}

#[inline]
fn is_set(bits: &[u8], index: usize) -> bool {
    bits.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
}
