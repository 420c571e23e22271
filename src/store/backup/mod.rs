//! Backup files, and how one becomes a data folder. `docs/backup.md` gives the format.

mod contents;
mod frames;
mod restore;
mod section;

pub use self::{
    contents::BackupContents,
    frames::{BackupError, BackupReader, FrameEncoder},
    restore::restore_messages,
    section::{LogState, PageState, Section, encode_entry},
};
