//! The bytes of the manifest: slots of one size, each of which is free or names one file.
//!
//! A slot lies within a sector and has its own checksum. So it can be overwritten in place, which takes no free space,
//! and a torn write can only lose what the slot said.

pub(super) const SLOT_SIZE: usize = 128;
pub(super) const FREE_SLOT: [u8; SLOT_SIZE] = [0; _];
const CHECKSUM_SIZE: usize = 8;

/// A slot is a line of text, padded with spaces. It is free if the path does not fit, but all of the broker's paths do.
pub(super) fn encode(path: &str, length: u64) -> [u8; SLOT_SIZE] {
    let statement = format!(" {length} {path}");
    let line = format!("{:08x}{statement}", crc32c::crc32c(statement.as_bytes()));
    if line.len() >= SLOT_SIZE {
        return FREE_SLOT;
    }
    let mut slot = [b' '; SLOT_SIZE];
    slot[..line.len()].copy_from_slice(line.as_bytes());
    slot[SLOT_SIZE - 1] = b'\n';
    slot
}

/// Returns the offset, the path and the length in each slot that is intact and in use.
pub(super) fn decode_all(manifest: &[u8]) -> impl Iterator<Item = (u64, &str, u64)> {
    manifest.chunks_exact(SLOT_SIZE).enumerate().filter_map(|(index, slot)| {
        let (path, length) = decode(slot)?;
        Some((offset_of(index), path, length))
    })
}

pub(super) fn offset_of(index: usize) -> u64 {
    (index * SLOT_SIZE) as u64
}

fn decode(slot: &[u8]) -> Option<(&str, u64)> {
    let (checksum, statement) = str::from_utf8(slot).ok()?.trim_end().split_at_checked(CHECKSUM_SIZE)?;
    if u32::from_str_radix(checksum, 16).ok()? != crc32c::crc32c(statement.as_bytes()) {
        return None;
    }
    let (length, path) = statement.trim_start().split_once(' ')?;
    Some((path, length.parse().ok()?))
}
