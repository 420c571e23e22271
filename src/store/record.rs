//! The records that journals and segments are made of, and their checksums. Integers are little-endian.
//!
//! Each record states a fact that stays true, so replay gives the same result in any order, any number of
//! times.

use std::ops::Range;

use bytes::Buf;
use serde::Serialize;

use super::{FORMAT_VERSION, LogId, QueueMetadata, SPAN_MAX, shared_bodies::StoredBodyId};
use crate::{
    mail::encode_to,
    model::{Message, MessageView, Timestamp},
};

const MAGIC: [u8; 8] = *b"shardmq\0";
pub(super) const FILE_HEADER_SIZE: usize = 16;
/// A frame has the payload's size, a checksum of that size and its place, and a checksum of the payload.
pub(super) const FRAME_SIZE: usize = 12;

/// A record adds this much to a message: the frame, the kind, three numbers and the size of the extra fields.
pub const ENQUEUED_OVERHEAD: usize = FRAME_SIZE + 1 + 3 * 8 + 1;

/// No broker gets near this id.
const QUEUE_ID_MAX: u64 = 1 << 44;

/// Returns whether a broker could have put a message there.
pub(super) fn is_possible_place(queue: u64, position: u64) -> bool {
    queue <= QUEUE_ID_MAX && LogId::of(position).could_have(position)
}

/// Calls `visit` with the queue, the position and the bytes of each encoded `Enqueued` record, and adds the rest of
/// `records` to `others`.
pub(super) fn separate_messages(records: &[u8], others: &mut Vec<u8>, mut visit: impl FnMut(u64, u64, &[u8])) {
    let mut rest = records;
    while let Some(size) = rest.first_chunk().copied().map(u32::from_le_bytes) {
        let record;
        (record, rest) = rest.split_at(FRAME_SIZE + size as usize);
        let mut payload = &record[FRAME_SIZE..];
        if matches!(payload.get_u8(), 1 | 2) {
            visit(payload.get_u64_le(), payload.get_u64_le(), record);
        } else {
            others.extend_from_slice(record);
        }
    }
}

/// A queue has this message.
#[derive(Clone)]
pub struct Entry {
    pub message: Message,
    pub enqueued_at: Timestamp,
}

/// This is the hash of a publish's de-duplication key.
pub type DedupKey = [u8; 12];

/// A fact that shares a record with a message, so that a crash leaves both or neither.
#[derive(Clone, Copy, PartialEq)]
pub enum Extra {
    None,
    /// The queue has moved the message here from this position, which is therefore settled.
    Origin(u64),
    Key(DedupKey),
}

impl Extra {
    /// Writes its size, a tag and its value.
    #[inline(always)]
    fn encode(self, out: &mut Vec<u8>) {
        let mut put = |tag: u8, value: &[u8]| {
            out.extend_from_slice(&[1 + value.len() as u8, tag]);
            out.extend_from_slice(value);
        };
        match self {
            Self::None => out.push(0),
            Self::Origin(position) => put(1, &position.to_le_bytes()),
            Self::Key(key) => put(2, &key),
        }
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        Some(match bytes {
            [1, position @ ..] => {
                let position = u64::from_le_bytes(position.try_into().ok()?);
                LogId::of(position).could_have(position).then_some(Self::Origin(position))?
            }
            [2, key @ ..] => Self::Key(key.try_into().ok()?),
            _ => Self::None,
        })
    }
}

#[derive(Clone)]
pub(super) enum Record<'a> {
    /// `None` means the message of the last record that had one.
    Enqueued {
        queue: u64,
        position: u64,
        at: Timestamp,
        message: Option<MessageView<'a>>,
        extra: Extra,
    },
    /// These positions hold no message any more.
    Settled {
        queue: u64,
        positions: Range<u64>,
    },
    /// A client may have seen these, and has returned each at least `returns` times.
    Delivered {
        queue: u64,
        positions: Range<u64>,
        returns: u32,
    },
    /// Everything before `offset` had been synced when this was written.
    Synced {
        offset: u64,
    },
    Padding {
        size: usize,
    },
    /// This is a segment's first record. `persistent` has a bit for each position that the segment covers.
    Summary {
        span: u32,
        count: u32,
        file_size: u64,
        body_size: u64,
        persistent: &'a [u8],
    },
    /// This comes before the summary in a segment of one message that may have a name in several queues.
    SharedBody(StoredBodyId),
    /// This is a WAL record of a Raft group. `serial` gives their order. The catalog's group is queue 0.
    Wal {
        queue: u64,
        serial: u64,
        bytes: &'a [u8],
    },
    Metadata {
        queue: u64,
        metadata: Box<QueueMetadata>,
    },
    /// These are not delivered any more, and wait for an operator or a dead-letter exchange.
    Parked {
        queue: u64,
        positions: Range<u64>,
    },
    /// This is like `Settled`, for each position from `first` on that has its bit set.
    Holes {
        queue: u64,
        first: u64,
        bits: &'a [u8],
    },
    /// This starts a segment in a pack. `following` is the number of segments after it, so that a cut is noticed.
    Member {
        queue: u64,
        first: u64,
        following: u64,
    },
    /// A client has returned these, and they are not delivered again before this time of the wall clock.
    Retried {
        queue: u64,
        positions: Range<u64>,
        due: Timestamp,
    },
}

impl<'a> Record<'a> {
    /// Appends the record. Its checksums are left for [`seal`].
    #[inline]
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        fn put<const COUNT: usize>(out: &mut Vec<u8>, kind: u8, numbers: [u64; COUNT]) {
            out.push(kind);
            out.extend_from_slice(numbers.map(u64::to_le_bytes).as_flattened());
        }
        let start = out.len();
        out.extend_from_slice(&[0; FRAME_SIZE]);
        match *self {
            Self::Enqueued { queue, position, at, message, extra } => {
                put(out, if message.is_some() { 1 } else { 2 }, [queue, position, at.0]);
                extra.encode(out);
                if let Some(message) = message {
                    message.pack(out);
                }
            }
            Self::Settled { queue, ref positions } => put(out, 3, [queue, positions.start, positions.end]),
            Self::Delivered { queue, ref positions, returns } => {
                put(out, 4, [queue, positions.start, positions.end, returns.into()]);
            }
            Self::Synced { offset } => put(out, 5, [offset]),
            Self::Padding { size } => {
                out.push(6);
                out.resize(start + size, 0);
            }
            Self::Summary { span, count, file_size, body_size, persistent } => {
                put(out, 7, [span.into(), count.into(), file_size, body_size]);
                out.extend_from_slice(persistent);
            }
            Self::SharedBody(StoredBodyId(numbers)) => put(out, 8, numbers),
            Self::Wal { queue, serial, bytes } => {
                put(out, 9, [queue, serial]);
                out.extend_from_slice(bytes);
            }
            Self::Metadata { queue, ref metadata } => {
                put(out, 10, [queue]);
                encode_to(out, metadata);
            }
            Self::Parked { queue, ref positions } => put(out, 11, [queue, positions.start, positions.end]),
            Self::Holes { queue, first, bits } => {
                put(out, 12, [queue, first]);
                out.extend_from_slice(bits);
            }
            Self::Member { queue, first, following } => put(out, 13, [queue, first, following]),
            Self::Retried { queue, ref positions, due } => put(out, 14, [queue, positions.start, positions.end, due.0]),
        }
        set_payload_size(&mut out[start..]);
    }

    /// Appends the record with `tail` encoded at its end, which saves a copy of that.
    pub(super) fn encode_with_tail(&self, tail: &impl Serialize, out: &mut Vec<u8>) {
        let start = out.len();
        self.encode(out);
        encode_to(out, tail);
        set_payload_size(&mut out[start..]);
    }

    pub(super) fn queue(&self) -> Option<u64> {
        self.place().map(|(queue, _)| queue)
    }

    /// Returns the queue and the first position that the record is about. No record covers two logs.
    pub(super) fn place(&self) -> Option<(u64, u64)> {
        match self {
            Self::Enqueued { queue, position, .. } => Some((*queue, *position)),
            Self::Settled { queue, positions }
            | Self::Delivered { queue, positions, .. }
            | Self::Retried { queue, positions, .. }
            | Self::Parked { queue, positions } => Some((*queue, positions.start)),
            Self::Holes { queue, first, .. } | Self::Member { queue, first, .. } => Some((*queue, *first)),
            Self::Wal { queue, .. } | Self::Metadata { queue, .. } => Some((*queue, 0)),
            Self::Synced { .. } | Self::Padding { .. } | Self::Summary { .. } | Self::SharedBody(_) => None,
        }
    }

    pub(super) fn decode(mut payload: &'a [u8]) -> Option<Self> {
        let (size, kind) = (payload.len() + FRAME_SIZE, payload.try_get_u8().ok()?);
        let mut number = || payload.try_get_u64_le().ok();
        let record = match kind {
            1 | 2 => {
                let (queue, position, at) = (number()?, number()?, Timestamp(number()?));
                let (&extra_size, rest) = payload.split_first()?;
                let (extra, packed) = rest.split_at_checked(extra_size.into())?;
                let message = if kind == 1 { Some(MessageView::checked(packed)?) } else { None };
                Self::Enqueued { queue, position, at, message, extra: Extra::decode(extra)? }
            }
            3 => Self::Settled { queue: number()?, positions: within_a_log(number()?..number()?)? },
            4 => Self::Delivered {
                queue: number()?,
                positions: within_a_log(number()?..number()?)?,
                returns: number()?.try_into().ok()?,
            },
            5 => Self::Synced { offset: number()? },
            6 => Self::Padding { size },
            7 => {
                let (span, count) = (number()?.try_into().ok()?, number()?.try_into().ok()?);
                let (file_size, body_size) = (number()?, number()?);
                (payload.len() == (span as usize).div_ceil(8) && (1..=SPAN_MAX).contains(&span)).then_some(())?;
                (body_size <= file_size).then_some(())?;
                Self::Summary { span, count, file_size, body_size, persistent: payload }
            }
            8 => Self::SharedBody(StoredBodyId([number()?, number()?, number()?])),
            9 => Self::Wal { queue: number()?, serial: number()?, bytes: payload },
            10 => Self::Metadata { queue: number()?, metadata: postcard::from_bytes(payload).ok()? },
            11 => Self::Parked { queue: number()?, positions: within_a_log(number()?..number()?)? },
            12 => {
                let (queue, first) = (number()?, number()?);
                if payload.len() > SPAN_MAX as usize / 8 {
                    return None;
                }
                Self::Holes { queue, first, bits: payload }
            }
            13 => Self::Member { queue: number()?, first: number()?, following: number()? },
            14 => Self::Retried {
                queue: number()?,
                positions: within_a_log(number()?..number()?)?,
                due: Timestamp(number()?),
            },
            _ => return None,
        };
        record.place().is_none_or(|(queue, position)| is_possible_place(queue, position)).then_some(record)
    }
}

#[inline]
fn set_payload_size(record: &mut [u8]) {
    let size = (record.len() - FRAME_SIZE) as u32;
    record[..4].copy_from_slice(&size.to_le_bytes());
}

fn within_a_log(positions: Range<u64>) -> Option<Range<u64>> {
    (!positions.is_empty() && LogId::of(positions.start).could_end_at(positions.end)).then_some(positions)
}

pub(super) fn file_header() -> [u8; FILE_HEADER_SIZE] {
    let mut header = [0; FILE_HEADER_SIZE];
    header[..8].copy_from_slice(&MAGIC);
    header[8..12].copy_from_slice(&FORMAT_VERSION.to_le_bytes());
    let checksum = crc32c::crc32c(&header[..12]);
    header[12..].copy_from_slice(&checksum.to_le_bytes());
    header
}

/// Returns the format version, if the header is intact.
pub(super) fn version_in(header: &[u8]) -> Option<u32> {
    let mut numbers = header.strip_prefix(&MAGIC)?;
    let (version, checksum) = (numbers.try_get_u32_le().ok()?, numbers.try_get_u32_le().ok()?);
    (crc32c::crc32c(&header[..12]) == checksum).then_some(version)
}

/// Ties records to one file and one offset, so that stale or misplaced data never passes for a record.
#[derive(Clone, Copy)]
pub(super) struct Checksummer(u32);

impl Checksummer {
    pub(super) fn for_file(path: &str) -> Self {
        Self(crc32c::crc32c(path.rsplit('/').next().unwrap_or(path).as_bytes()))
    }

    /// A shared body's file has many names, so its checksums use a fixed one. That name is part of the data format.
    pub(super) fn for_shared_bodies() -> Self {
        Self::for_file("twins")
    }

    /// Fills in the checksums of encoded records that will be written at `offset`.
    pub(super) fn seal(self, records: &mut [u8], offset: u64) {
        self.seal_at_least(usize::MAX, records, offset);
    }

    /// Like [`seal`](Self::seal), but stops at the end of the record that reaches `size_min`. Gives the bytes done.
    pub(super) fn seal_at_least(self, size_min: usize, records: &mut [u8], offset: u64) -> usize {
        let mut done = 0;
        while done < size_min
            && let Some((frame, rest)) = records[done..].split_first_chunk_mut::<FRAME_SIZE>()
        {
            let size = (&frame[..]).get_u32_le();
            let of_frame = self.of_frame(offset + done as u64, size);
            frame[4..8].copy_from_slice(&of_frame.to_le_bytes());
            frame[8..].copy_from_slice(&crc32c::crc32c_append(of_frame, &rest[..size as usize]).to_le_bytes());
            done += FRAME_SIZE + size as usize;
        }
        done
    }

    /// Returns the payload's size, if a record's frame is at `offset`.
    pub(super) fn payload_size(self, mut frame: &[u8], offset: u64) -> Option<usize> {
        let size = frame.get_u32_le();
        (size > 0 && frame.get_u32_le() == self.of_frame(offset, size)).then_some(size as usize)
    }

    pub(super) fn payload_is_intact(record: &[u8]) -> bool {
        let mut rest = &record[4..];
        let (of_frame, of_payload) = (rest.get_u32_le(), rest.get_u32_le());
        crc32c::crc32c_append(of_frame, rest) == of_payload
    }

    fn of_frame(self, offset: u64, size: u32) -> u32 {
        crc32c::crc32c_append(self.0, [offset, size.into()].map(u64::to_le_bytes).as_flattened())
    }
}
