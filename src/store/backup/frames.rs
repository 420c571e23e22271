//! The header and the frames of a backup file. Each checksum continues the one before it, so a frame that is missing,
//! repeated or out of place is damage too.

use std::io::{self, Read};

use bytes::Buf;
use crc32c::{crc32c, crc32c_append};

use super::{Section, section::decode_entry};
use crate::{
    mail::encode_to,
    store::{FORMAT_VERSION, LogId, StoreError},
};

const MAGIC: &[u8; 16] = b"shardmq backup\n\0";
const BACKUP_VERSION: u32 = 1;
/// The header has the magic, the versions of the backup and of the data format, and a checksum.
const HEADER_SIZE: usize = MAGIC.len() + 12;
/// A frame starts with the payload's size, a checksum of that size, and a checksum of the payload.
const FRAME_SIZE: usize = 12;
/// This fits a frame with the largest message of the default limit. Beyond it, the buffer grows only as bytes arrive.
const RESERVED_MAX: usize = 32 << 20;

#[derive(Debug, thiserror::Error)]
pub enum BackupError {
    #[error("it is not a shardmq backup")]
    NotABackup,
    #[error("it was written by a later release of shardmq (backup format {backup}, data format {data})")]
    NewerFormat { backup: u32, data: u32 },
    #[error("it is cut short after {size} bytes")]
    CutShort { size: u64 },
    #[error("it is damaged at offset {offset}")]
    Damaged { offset: u64 },
    #[error("its definitions are invalid: {0}")]
    Definitions(String),
    #[error("the broker gave up: {0}")]
    Failed(String),
    #[error("it has changed while it was being read")]
    Changed,
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Store(#[from] StoreError),
}

pub struct FrameEncoder {
    checksum: u32,
}

/// Reads a backup's sections in order, and verifies each before it returns it.
pub struct BackupReader<Source> {
    source: Source,
    checksum: u32,
    offset: u64,
    frame_offset: u64,
    buffer: Vec<u8>,
    /// The last section's data begins here in the buffer.
    data_start: usize,
}

impl FrameEncoder {
    /// Also returns the file's header.
    pub fn new() -> (Self, Vec<u8>) {
        let mut header = [&MAGIC[..], &BACKUP_VERSION.to_le_bytes(), &FORMAT_VERSION.to_le_bytes()].concat();
        let checksum = crc32c(&header);
        header.extend_from_slice(&checksum.to_le_bytes());
        (Self { checksum }, header)
    }

    /// Returns the start of the next frame. `data` must follow it in the file.
    pub fn encode(&mut self, section: &Section, data: &[u8]) -> Vec<u8> {
        let mut start = vec![0; FRAME_SIZE];
        encode_to(&mut start, section);
        let size = (start.len() - FRAME_SIZE + data.len()) as u32;
        let of_size = crc32c_append(self.checksum, &size.to_le_bytes());
        self.checksum = crc32c_append(crc32c_append(of_size, &start[FRAME_SIZE..]), data);
        start[..FRAME_SIZE].copy_from_slice([size, of_size, self.checksum].map(u32::to_le_bytes).as_flattened());
        start
    }
}

impl<Source: Read> BackupReader<Source> {
    pub fn new(source: Source) -> Result<Self, BackupError> {
        let mut reader = Self { source, checksum: 0, offset: 0, frame_offset: 0, buffer: Vec::new(), data_start: 0 };
        let filled = reader.fill(HEADER_SIZE);
        if !reader.buffer.iter().zip(MAGIC).all(|(found, expected)| found == expected) {
            return Err(BackupError::NotABackup);
        }
        filled?;
        let mut numbers = &reader.buffer[MAGIC.len()..];
        let (backup, data) = (numbers.get_u32_le(), numbers.get_u32_le());
        reader.checksum = numbers.get_u32_le();
        if crc32c(&reader.buffer[..HEADER_SIZE - 4]) != reader.checksum {
            return Err(reader.damage());
        }
        if backup > BACKUP_VERSION || data > FORMAT_VERSION {
            return Err(BackupError::NewerFormat { backup, data });
        }
        Ok(reader)
    }

    /// Returns the next section. It returns [`Section::End`] only if nothing follows that.
    pub fn next_section(&mut self) -> Result<Section, BackupError> {
        self.frame_offset = self.offset;
        self.fill(FRAME_SIZE)?;
        let mut numbers = &self.buffer[..];
        let (size, of_size, of_payload) = (numbers.get_u32_le(), numbers.get_u32_le(), numbers.get_u32_le());
        // The size is checked first, so that a damaged one cannot fill the memory.
        if crc32c_append(self.checksum, &size.to_le_bytes()) != of_size {
            return Err(self.damage());
        }
        self.fill(size as usize)?;
        if crc32c_append(of_size, &self.buffer) != of_payload {
            return Err(self.damage());
        }
        self.checksum = of_payload;
        let (section, data) = postcard::take_from_bytes(&self.buffer).map_err(|_| self.damage())?;
        self.data_start = self.buffer.len() - data.len();
        match section {
            Section::Failed(reason) => Err(BackupError::Failed(reason)),
            Section::End { .. } if self.source.read(&mut [0])? > 0 => Err(BackupError::Damaged { offset: self.offset }),
            section => Ok(section),
        }
    }

    /// Returns the data of the last section.
    pub(super) fn data(&self) -> &[u8] {
        &self.buffer[self.data_start..]
    }

    /// Whether the entries of the current [`Section::Messages`] are lists of de-duplication keys.
    pub fn is_at_keys(&self) -> bool {
        decode_entry(&mut self.data()).is_some_and(|(position, ..)| LogId::of(position) == LogId::KEYS)
    }

    /// Returns the checksum of all that has been read.
    pub(super) fn checksum(&self) -> u32 {
        self.checksum
    }

    /// Returns the error for a last frame that makes no sense.
    pub(super) fn damage(&self) -> BackupError {
        BackupError::Damaged { offset: self.frame_offset }
    }

    fn fill(&mut self, size: usize) -> Result<(), BackupError> {
        self.buffer.clear();
        self.buffer.reserve_exact(size.min(RESERVED_MAX));
        self.offset += self.source.by_ref().take(size as u64).read_to_end(&mut self.buffer)? as u64;
        if self.buffer.len() < size { Err(BackupError::CutShort { size: self.offset }) } else { Ok(()) }
    }
}
