//! Everything on disk. `docs/storage.md` gives the format and the guarantees.
//!
//! A shard's [`Store`] does no I/O: it collects [`Append`]s for its [`JournalWriter`] and [`Job`]s for its
//! segment files, and hears back through [`Report`]s. Those two, recovery and the offline check are plain
//! blocking code over a [`Disk`], so that tests can run them on one that loses power at any step.

mod catalog_file;
mod check;
mod clean_stop;
mod disk;
mod error;
mod giving_up;
mod inherited;
mod job;
mod journal_writer;
mod known_files;
mod layout;
mod loads;
mod manifest;
mod metadata;
mod operation;
mod record;
mod recovery;
mod removals;
mod scan;
mod segment;
mod shard_store;
mod shared_bodies;
mod slots;
mod takeover;
mod windows;

pub use catalog_file::CatalogFile;
pub use check::{Damage, Findings, Loss, check, repair, set_aside};
pub use clean_stop::mark_clean_stop;
pub use disk::{Disk, DiskFile};
pub use error::StoreError;
pub use giving_up::{give_up_queues, has_journals, move_aside, salvage_wal};
pub use inherited::InheritedJournals;
pub use job::{Job, Report};
pub use journal_writer::{Append, JournalWriter, SyncMode};
pub use known_files::{give_up_missing_files, lists_cluster_files};
pub use layout::{CATALOG, CLUSTER, DAMAGED, FOLDERS, FORMAT_VERSION, JournalSeries, SegmentId, is_written_in_place};
pub use manifest::{Manifest, create_manifest};
pub use metadata::{QueueMetadata, StoredLifetime};
pub use operation::{LastSequence, Operation, Proposals};
pub use record::{Entry, first_position, lane_of};
pub use recovery::{RecoveredLane, RecoveredQueue, WalReader, WalRecords, recover, recover_catalog};
pub use removals::Removals;
pub use segment::{SPAN_MAX, SegmentSize, SegmentSummary};
pub use shard_store::{Limits, Store};
pub use shared_bodies::{Footprint, SharedBodyId};
pub use takeover::{Takeover, add_fallback_metadata};
pub use windows::Windows;
