//! The errors that make stored data unusable.

use std::io;

use super::{CATALOG, FORMAT_VERSION};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{path}: {error}")]
    Io { path: String, error: io::Error },
    #[error("{path} is damaged at offset {offset}")]
    Damaged { path: String, offset: u64 },
    #[error("{path} is missing; the broker left it there")]
    Missing { path: String },
    #[error("{path} is cut short at offset {size}; the broker had synced {known_length} bytes of it")]
    Short { path: String, size: u64, known_length: u64 },
    #[error("{CATALOG} is locked: another program has it open\nhelp: end that program; the file is not damaged")]
    CatalogLocked,
    #[error("{CATALOG} is damaged: {0}")]
    CatalogDamaged(String),
    #[error("{0}")]
    ReplicaDamaged(String),
    #[error("{path} has messages of queue {queue}, which {CATALOG} does not know: it is missing or out of date")]
    UnknownQueue { path: String, queue: u64 },
    #[error(
        "{path} has format version {version}, but this shardmq reads only up to {FORMAT_VERSION}\n\
         help: run the release that wrote it, or a later one"
    )]
    NewerFormat { path: String, version: u32 },
    /// The bytes are as they were written, so this is not damage, and neither a repair nor a rebuild may drop them.
    #[error(
        "cannot decode {what}: {cause}\n\
         help: if a later release of shardmq wrote it, run that release; otherwise report this as a bug"
    )]
    Undecodable { what: String, cause: String },
}

impl StoreError {
    pub fn undecodable(what: impl ToString, cause: impl ToString) -> Self {
        Self::Undecodable { what: what.to_string(), cause: cause.to_string() }
    }

    /// Returns whether a running broker must stop. It retries after any other error.
    pub fn is_fatal(&self) -> bool {
        self.is_damage() || matches!(self, Self::Undecodable { .. })
    }

    pub fn is_disk_full(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Self::Io { error, .. } if matches!(error.kind(), StorageFull | QuotaExceeded))
    }

    /// Returns whether `shardmq check --repair` is the remedy.
    pub fn is_damage(&self) -> bool {
        matches!(
            self,
            Self::Damaged { .. }
                | Self::ReplicaDamaged(_)
                | Self::Missing { .. }
                | Self::Short { .. }
                | Self::CatalogDamaged(_)
                | Self::UnknownQueue { .. }
        )
    }
}

pub(super) trait AtPath<T> {
    fn at(self, path: &str) -> Result<T, StoreError>;
}

impl<T> AtPath<T> for io::Result<T> {
    fn at(self, path: &str) -> Result<T, StoreError> {
        self.map_err(|error| StoreError::Io { path: path.into(), error })
    }
}
