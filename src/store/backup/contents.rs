//! The first of a restore's two passes: it verifies a whole backup, and keeps all but the messages.

use std::{collections::BTreeMap, io::Read};

use shardmq_shards::Placement;

use super::{BackupError, BackupReader, LogState, PageState, Section, section::decode_entry};
use crate::{
    catalog::{Catalog, Record},
    mail::decode_all,
    store::{LogId, record::is_possible_place},
};

pub struct BackupContents {
    pub catalog: Catalog,
    /// These are the pages of the last pass, by queue and first position. Each takes at most a bit for each position.
    pages: BTreeMap<(u64, u64), PageState>,
    /// The backup has made this many attempts at its last pass.
    pub(super) attempts: usize,
    pub(super) checksum: u32,
}

impl BackupContents {
    pub fn read(source: impl Read) -> Result<Self, BackupError> {
        let mut reader = BackupReader::new(source)?;
        let (mut records, mut pages) = (Vec::new(), BTreeMap::new());
        let mut log_ends = BTreeMap::new();
        let (mut attempts, mut found) = (0, 0);
        loop {
            match reader.next_section()? {
                Section::Messages { queue, count } => {
                    if count_entries(queue, reader.data(), &mut log_ends) != Some(count) {
                        return Err(reader.damage());
                    }
                    found += count;
                }
                Section::LastPass => {
                    attempts += 1;
                    pages.clear();
                }
                Section::State { queue } => {
                    let state = LogState::decode(queue, reader.data()).ok_or_else(|| reader.damage())?;
                    pages.extend(state.pages.into_iter().map(|page| ((queue, page.first()), page)));
                }
                Section::Definitions => {
                    records.extend(decode_all::<Record>(reader.data()).map_err(|_| reader.damage())?)
                }
                Section::End { next_queue_id, messages, .. } => {
                    let is_known = |(queue, _): &(u64, u64)| *queue < next_queue_id;
                    if messages != found || !is_possible_place(next_queue_id, 0) || !pages.keys().all(is_known) {
                        return Err(reader.damage());
                    }
                    let catalog = catalog_of(records, next_queue_id)?;
                    return Ok(Self { catalog, pages, attempts, checksum: reader.checksum() });
                }
                Section::Progress { .. } | Section::Failed(_) => {}
            }
        }
    }

    /// Whether the message was still in its queue when the backup ended.
    pub(super) fn keeps(&self, queue: u64, position: u64) -> bool {
        let page = self.pages.range((queue, 0)..=(queue, position)).next_back();
        page.is_some_and(|(_, page)| page.has_message_at(position))
    }
}

/// Returns `None` unless all of `data` is messages, each beyond the end of its log so far.
fn count_entries(queue: u64, mut data: &[u8], log_ends: &mut BTreeMap<(u64, LogId), u64>) -> Option<u64> {
    let mut count = 0;
    while !data.is_empty() {
        let (position, ..) = decode_entry(&mut data)?;
        let end = log_ends.entry((queue, LogId::of(position))).or_default();
        if position < *end || !is_possible_place(queue, position) {
            return None;
        }
        *end = position + 1;
        count += 1;
    }
    Some(count)
}

fn catalog_of(mut records: Vec<Record>, next_queue_id: u64) -> Result<Catalog, BackupError> {
    let mut catalog = Catalog::new(Placement::new(1));
    catalog.reserve_queue_ids(next_queue_id);
    records.sort_by_cached_key(Record::key);
    for record in records {
        if matches!(record, Record::Queue { id, .. } if id >= next_queue_id) {
            return Err(BackupError::Definitions("a queue has an id that was never given out".into()));
        }
        catalog.restore(record).map_err(|error| BackupError::Definitions(error.to_string()))?;
    }
    Ok(catalog)
}
