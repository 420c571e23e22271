//! Everything on disk. `docs/storage.md` gives the format and the guarantees.
//!
//! A shard's [`Store`] does no I/O: it collects [`Append`]s for its [`JournalWriter`] and [`Job`]s for its
//! segment files, and hears back through [`Report`]s. Those two, recovery and the offline check are plain
//! blocking code over a [`Disk`], so that tests can run them on one that loses power at any point.

mod backup;
mod catalog_backend;
mod catalog_file;
mod check;
mod clean_stop;
mod disk;
mod error;
mod holes;
mod inherited;
mod job;
mod job_queue;
mod journal_file;
mod journal_writer;
mod known_files;
mod layout;
mod load;
mod loads;
mod manifest;
mod metadata;
mod on_reserve;
mod operation;
mod pack;
mod packs;
mod position;
mod purge;
mod quarantine;
mod record;
mod recovered;
mod recovery;
mod reserve;
mod scan;
mod segment;
mod shard_store;
mod shared_bodies;
mod slots;
mod space;
mod takeover;
mod unsynced;
mod windows;

pub use backup::{
    BackupContents, BackupError, BackupReader, FrameEncoder, LogState, PageState, Section, encode_entry,
    restore_messages,
};
pub use catalog_file::CatalogFile;
pub use check::{Damage, Findings, Loss, check, repair, set_aside};
pub use clean_stop::mark_clean_stop;
pub use disk::{Disk, DiskFile, write_zeros};
pub use error::StoreError;
pub use holes::Holes;
pub use inherited::InheritedJournals;
pub use job::{Job, Report, SegmentReport, SegmentResult};
pub use job_queue::JobQueue;
pub use journal_writer::{Append, JournalWriter, SyncMode};
pub use known_files::{forget_cluster_files, give_up_missing_files, lists_cluster_files};
pub use layout::{
    CATALOG, CLUSTER, DAMAGED, FOLDERS, FORMAT_VERSION, JournalSeries, RESERVE, SegmentId, is_written_in_place,
};
pub use load::{Bookmark, Loaded, Wanted};
pub use loads::LOAD_SIZE_MIN;
pub use manifest::{Manifest, create_manifest};
pub use metadata::{QueueMetadata, StoredLifetime};
pub use operation::{LastSequence, Operation, OperationCow, Proposals};
pub use position::LogId;
pub use purge::Purge;
pub use quarantine::{has_journals, move_aside, quarantine_queues, salvage_wal};
pub use record::{DedupKey, ENQUEUED_OVERHEAD, Entry, Extra};
pub use recovered::{RecoveredItem, RecoveredQueue, raise};
pub use recovery::{WalPlace, WalReader, WalRecords, recover, recover_catalog, salvage_catalog};
pub use reserve::{Reserve, ReserveSize};
pub use segment::{NewSegment, SPAN_MAX, SegmentSize, SegmentSummary};
pub use shard_store::{Limits, Store};
pub use shared_bodies::{Footprint, SharedBodyId};
pub use space::{DiskSpace, SpaceGauge};
pub use takeover::{Takeover, add_fallback_metadata, add_operations};
pub use unsynced::UnsyncedQueues;
pub use windows::Windows;
