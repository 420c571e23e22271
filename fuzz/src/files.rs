//! Writes journals and segments as `docs/storage.md` gives their format, with sound checksums around any contents.

use crc32c::{crc32c, crc32c_append};

const HEADER_SIZE: usize = 16;
const FRAME_SIZE: usize = 12;

/// A stored message with nothing but a body.
pub fn message(is_persistent: bool, body: &[u8]) -> Vec<u8> {
    [&[is_persistent.into(), 0, 0, 2, 0, 0, 0, 0, 0], body].concat()
}

pub fn record(kind: u8, numbers: &[u64], rest: &[u8]) -> Vec<u8> {
    [kind].into_iter().chain(numbers.iter().flat_map(|number| number.to_le_bytes())).chain(rest.to_vec()).collect()
}

pub fn enqueued(queue: u64, position: u64, message: &[u8]) -> Vec<u8> {
    record(1, &[queue, position, 1 << 40], &[&[0], message].concat())
}

/// For a segment with these `others` beside it. `persistent` has a bit for each position of the `span`.
pub fn summary(span: u64, body_size: u64, persistent: &[u8], others: &[Vec<u8>]) -> Vec<u8> {
    let count = others.iter().filter(|record| record.first() == Some(&1)).count() as u64;
    let with_size = |file_size| record(7, &[span, count, file_size as u64, body_size], persistent);
    with_size(HEADER_SIZE + others.iter().chain([&with_size(0)]).map(|record| FRAME_SIZE + record.len()).sum::<usize>())
}

pub fn segment_path(queue: u64, first: u64) -> String {
    format!("segments/{queue}-{first:016x}.segment")
}

pub fn file(path: &str, records: &[Vec<u8>]) -> Vec<u8> {
    let mut bytes = b"shardmq\0\x03\0\0\0".to_vec();
    bytes.extend(crc32c(&bytes).to_le_bytes());
    let is_shared = path.ends_with(".segment") && records.first().is_some_and(|record| record.first() == Some(&8));
    let of_name = crc32c(if is_shared { "twins" } else { path.rsplit('/').next().unwrap_or(path) }.as_bytes());
    for record in records {
        let place = [bytes.len(), record.len()].map(|number| (number as u64).to_le_bytes());
        let of_frame = crc32c_append(of_name, place.as_flattened());
        bytes.extend(
            [record.len() as u32, of_frame, crc32c_append(of_frame, record)].map(u32::to_le_bytes).as_flattened(),
        );
        bytes.extend(record);
    }
    bytes
}
