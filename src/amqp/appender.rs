//! Appends many small pieces to a buffer, with one check of its capacity.

use std::mem::{self, MaybeUninit};

/// The part of a buffer that is reserved, and not written yet.
pub struct Appender<'a> {
    unwritten: &'a mut [MaybeUninit<u8>],
}

/// Appends whatever `write` puts, which must be at most `size_max` bytes.
#[inline(always)]
#[allow(unsafe_code, reason = "zeroing the memory first would touch every message twice")]
pub fn append(out: &mut Vec<u8>, size_max: usize, write: impl FnOnce(&mut Appender<'_>)) {
    out.reserve(size_max);
    let mut appender = Appender { unwritten: &mut out.spare_capacity_mut()[..size_max] };
    write(&mut appender);
    let written = size_max - appender.unwritten.len();
    // SAFETY: only `put` shortens `unwritten`, and it writes every byte that it takes off the front.
    unsafe { out.set_len(out.len() + written) };
}

impl Appender<'_> {
    #[inline(always)]
    pub fn put(&mut self, bytes: &[u8]) {
        assert!(bytes.len() <= self.unwritten.len(), "more is written than was reserved");
        let (place, rest) = mem::take(&mut self.unwritten).split_at_mut(bytes.len());
        // Names and properties are mostly short, and a call of `memcpy` costs more than copying them.
        match bytes.len() {
            0 => {}
            1 => copy_both_ends::<1>(bytes, place),
            2..4 => copy_both_ends::<2>(bytes, place),
            4..8 => copy_both_ends::<4>(bytes, place),
            8..16 => copy_both_ends::<8>(bytes, place),
            16..=32 => copy_both_ends::<16>(bytes, place),
            _ => _ = place.write_copy_of_slice(bytes),
        }
        self.unwritten = rest;
    }
}

/// This copies all of `bytes` if it has between `SIZE` and twice as many.
#[inline(always)]
fn copy_both_ends<const SIZE: usize>(bytes: &[u8], place: &mut [MaybeUninit<u8>]) {
    let last = bytes.len() - SIZE;
    place[..SIZE].write_copy_of_slice(&bytes[..SIZE]);
    place[last..].write_copy_of_slice(&bytes[last..]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_of_every_size_are_written_whole() {
        let bytes = Vec::from_iter(1..=70);
        for size in 0..=bytes.len() {
            let mut out = vec![0xff];
            append(&mut out, size + 5, |out| {
                out.put(&bytes[..size]);
                out.put(&[0xfe]);
            });
            assert_eq!(out, [&[0xff], &bytes[..size], &[0xfe]].concat());
        }
    }
}
