//! Reads every byte of a stopped broker's journals and segments, and rebuilds the damaged ones.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{ControlFlow, Range},
};

use rangemap::RangeSet;

use super::{
    DAMAGED, Disk, Entry, NewSegment, SegmentId, SegmentSummary, StoreError,
    error::AtPath,
    holes,
    known_files::{KnownFiles, forget_files},
    layout::{JOURNALS, SEGMENTS, is_pack},
    pack,
    record::{Checksummer, FILE_HEADER_SIZE, Record, file_header},
    recovery::journal_paths,
    scan::{Gap, Item, scan, survey_journal},
    segment::{self, Contents},
    takeover::add_journal,
};
use crate::model::MessageView;

#[derive(Default)]
pub struct Findings {
    pub files: usize,
    pub damaged: Vec<Damage>,
    /// These files must exist and do not. See [`give_up_missing_files`](super::give_up_missing_files).
    pub missing: Vec<String>,
    /// Each is a file and an offset. Start-up cuts these tails off, since they hold nothing that was synced.
    pub torn_tails: Vec<(String, u64)>,
    /// These are the ids of the queues that the files mention.
    pub queues: BTreeSet<u64>,
}

pub struct Damage {
    pub path: String,
    pub bytes: Vec<Range<u64>>,
    /// The list may be incomplete, since a journal's damaged bytes may have held more messages.
    pub losses: Vec<Loss>,
    /// In a pack, the damage may have taken the very records that say whose messages are lost.
    pub has_unnamed_losses: bool,
}

/// A message that cannot be read, and of which no other file has a copy or a settlement.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Loss {
    pub queue: u64,
    pub position: u64,
}

/// Checks the folder without changing it.
pub fn check(disk: &dyn Disk) -> Result<Findings, StoreError> {
    let known = KnownFiles::read(disk)?;
    let mut findings = Findings { missing: known.missing.clone(), ..Findings::default() };
    for path in journal_paths(disk)? {
        findings.files += 1;
        let known_length = known.length_of(&path);
        let survey = survey_journal(disk, &path, known_length, |record, _| findings.queues.extend(record.queue()))?;
        if !survey.damage.is_empty() {
            let salvage = salvage_journal(disk, &path, known_length)?;
            findings.queues.extend(salvage.queues);
            findings.damaged.push(Damage::new(path, &survey.damage, salvage.losses));
        } else if let Some((offset, true)) = survey.tail {
            if known.may_be_torn(&path) {
                findings.torn_tails.push((path, offset));
            } else {
                findings.damaged.push(Damage::new(path, &[Gap::blank(offset..survey.file_size)], Vec::new()));
            }
        }
    }
    let mut covered = Covered::default();
    for (id, next_first) in segment::list(disk)? {
        findings.files += 1;
        findings.queues.insert(id.queue);
        let contents = segment::salvage(disk, id, next_first)?;
        if let Some(summary) = &contents.summary {
            covered.add(summary);
        }
        if !contents.gaps.is_empty() {
            findings.damaged.push(Damage::new(id.path(), &contents.gaps, losses_in(&contents)));
        }
    }
    for path in pack_paths(disk)? {
        findings.files += 1;
        let (members, mut gaps) = pack::salvage(disk, &path)?;
        findings.queues.extend(members.iter().map(|member| member.id.queue));
        let has_unnamed_losses = !gaps.is_empty() && !pack::has_every_summary(&members, &gaps);
        for member in &members {
            if let Some(summary) = &member.contents.summary
                && !covered.add(summary)
            {
                // No byte is lost, but start-up refuses a segment that overlaps another.
                gaps.push(Gap::blank(member.bytes.start..member.bytes.start));
            }
        }
        if !gaps.is_empty() {
            scan_intact(disk, &path, |record| findings.queues.extend(record.queue()))?;
            let losses = members.iter().flat_map(|member| losses_in(&member.contents)).collect();
            findings.damaged.push(Damage { has_unnamed_losses, ..Damage::new(path, &gaps, losses) });
        }
    }
    drop_covered_losses(disk, &mut findings.damaged)?;
    Ok(findings)
}

/// Returns the persistent messages that a segment's summary names, and that cannot be read.
fn losses_in(contents: &Contents) -> Vec<Loss> {
    let Some(summary) = &contents.summary else { return Vec::new() };
    let is_missing = |position: &u64| contents.entries.binary_search_by_key(position, |entry| entry.0).is_err();
    summary.live_positions().filter(is_missing).map(|position| Loss { queue: summary.id.queue, position }).collect()
}

/// The positions that segments cover, for each queue.
#[derive(Default)]
struct Covered(BTreeMap<u64, RangeSet<u64>>);

impl Covered {
    /// Returns false if the segment overlaps an earlier one.
    fn add(&mut self, summary: &SegmentSummary) -> bool {
        let of_queue = self.0.entry(summary.id.queue).or_default();
        let is_apart = !of_queue.overlaps(&summary.positions());
        of_queue.insert(summary.positions());
        is_apart
    }
}

pub(super) fn pack_paths(disk: &dyn Disk) -> Result<impl Iterator<Item = String>, StoreError> {
    Ok(disk.list(SEGMENTS).at(SEGMENTS)?.into_iter().filter(|path| is_pack(path)))
}

/// A journal and a segment often both have a message, and a settled one is no loss.
fn drop_covered_losses(disk: &dyn Disk, damaged: &mut [Damage]) -> Result<(), StoreError> {
    let mut lost: BTreeSet<_> = damaged.iter().flat_map(|damage| damage.losses.iter().copied()).collect();
    let segments = segment::list(disk)?.into_iter().map(|(id, _)| id.path());
    for path in journal_paths(disk)?.chain(segments).chain(pack_paths(disk)?) {
        if lost.is_empty() {
            break;
        }
        let mut cover = |queue, positions: Range<u64>| {
            let covered = Loss { queue, position: positions.start }..Loss { queue, position: positions.end };
            lost.extract_if(covered, |_| true).for_each(drop);
        };
        scan_intact(disk, &path, |record| match record {
            Record::Enqueued { queue, position, .. } => cover(queue, position..position + 1),
            Record::Settled { queue, positions } => cover(queue, positions),
            Record::Holes { queue, first, bits } => {
                for positions in holes::runs(first, bits) {
                    cover(queue, positions);
                }
            }
            _ => {}
        })?;
    }
    for damage in damaged {
        damage.losses.retain(|loss| lost.contains(loss));
    }
    Ok(())
}

/// Copies the file to the folder for damaged ones, which must exist, and replaces it with its intact records.
/// Returns the copy's path.
pub fn repair(disk: &dyn Disk, damage: &Damage) -> Result<String, StoreError> {
    let known_length = KnownFiles::read(disk)?.length_of(&damage.path);
    let copy = set_aside(disk, &damage.path)?;
    forget_files(disk, |path| path == damage.path)?;
    match segment::list(disk)?.into_iter().find(|(id, _)| id.path() == damage.path) {
        Some((id, next_first)) => repair_segment(disk, id, next_first)?,
        None if is_pack(&damage.path) => repair_pack(disk, &damage.path)?,
        None => replace_journal(disk, &damage.path, salvage_journal(disk, &damage.path, known_length)?.records)?,
    }
    [JOURNALS, SEGMENTS].into_iter().try_for_each(|folder| disk.sync_folder(folder).at(folder))?;
    Ok(copy)
}

pub(super) fn replace_journal(disk: &dyn Disk, path: &str, mut records: Vec<u8>) -> Result<(), StoreError> {
    Record::Synced { offset: (FILE_HEADER_SIZE + records.len()) as u64 }.encode(&mut records);
    Checksummer::for_file(path).seal(&mut records, FILE_HEADER_SIZE as u64);
    segment::replace(disk, path, &[&file_header(), &records], true)
}

/// Copies a file to the folder for damaged ones, beside any earlier copy.
pub fn set_aside(disk: &dyn Disk, path: &str) -> Result<String, StoreError> {
    let bytes = disk.read(path).at(path)?;
    let number = disk.list(DAMAGED).at(DAMAGED)?.len() + 1;
    let copy = format!("{DAMAGED}/{number}-{}", path.rsplit('/').next().unwrap_or(path));
    segment::replace(disk, &copy, &[&bytes], true)?;
    disk.sync_folder(DAMAGED).at(DAMAGED).map(|()| copy)
}

impl Findings {
    pub fn is_intact(&self) -> bool {
        self.damaged.is_empty() && self.missing.is_empty()
    }
}

impl Damage {
    fn new(path: String, gaps: &[Gap], losses: Vec<Loss>) -> Self {
        Self { path, bytes: gaps.iter().map(|gap| gap.bytes.clone()).collect(), losses, has_unnamed_losses: false }
    }
}

/// Calls `visit` with each intact record, and with its message even if it only refers to an earlier one.
pub(super) fn scan_intact(disk: &dyn Disk, path: &str, mut visit: impl FnMut(Record<'_>)) -> Result<(), StoreError> {
    let mut last_message = None;
    scan(disk, path, |item| {
        match item {
            Item::Record(Record::Enqueued { queue, position, at, message, extra }, _) => {
                last_message = message.map(MessageView::to_message).or(last_message.take());
                if let Some(message) = &last_message {
                    visit(Record::Enqueued { queue, position, at, message: Some(message.view()), extra });
                }
            }
            Item::Record(record, _) => visit(record),
            Item::Gap(_) => last_message = None,
        }
        ControlFlow::Continue(())
    })
    .map(drop)
}

/// Recovery trusts a segment over the journals, so what only they still have must go into it now.
fn repair_segment(disk: &dyn Disk, id: SegmentId, next_first: u64) -> Result<(), StoreError> {
    let contents = segment::salvage(disk, id, next_first)?;
    let seen = contents.entries.last().map_or(1, |(position, _)| (position - id.first + 1) as u32);
    let span = contents.summary.map_or(seen, |summary| (summary.positions().end.min(next_first) - id.first) as u32);
    let mut entries = BTreeMap::from_iter(contents.entries);
    for path in journal_paths(disk)? {
        scan_intact(disk, &path, |record| {
            if let Record::Enqueued { queue, position, at, message: Some(message), .. } = record
                && queue == id.queue
                && (id.first..id.first + u64::from(span)).contains(&position)
            {
                entries.entry(position).or_insert_with(|| Entry { message: message.to_message(), enqueued_at: at });
            }
        })?;
    }
    segment::write(disk, &NewSegment { id, span, entries: Vec::from_iter(entries) }).map(drop)
}

/// A journal needs no summaries, so the intact messages go to one. Recovery then also takes the lost ones from any
/// other journal that still has them.
fn repair_pack(disk: &dyn Disk, path: &str) -> Result<(), StoreError> {
    let mut records = Vec::new();
    scan_intact(disk, path, |record| {
        if matches!(record, Record::Enqueued { message: Some(message), .. } if message.is_persistent()) {
            record.encode(&mut records);
        }
    })?;
    add_journal(disk, records)?;
    disk.remove(path).at(path)
}

#[derive(Default)]
struct JournalSalvage {
    records: Vec<u8>,
    losses: Vec<Loss>,
    queues: BTreeSet<u64>,
}

fn salvage_journal(disk: &dyn Disk, path: &str, known_length: u64) -> Result<JournalSalvage, StoreError> {
    let tail = survey_journal(disk, path, known_length, |_, _| {})?.tail;
    let (mut salvage, mut has_last_message) = (JournalSalvage::default(), false);
    scan(disk, path, |item| {
        match item {
            Item::Gap(gap) if tail.is_some_and(|(offset, _)| gap.bytes.start >= offset) => {
                return ControlFlow::Break(());
            }
            Item::Gap(gap) => {
                has_last_message = false;
                salvage.losses.extend(gap.seems_to_hold.map(|(queue, position)| Loss { queue, position }));
            }
            Item::Record(Record::Enqueued { queue, position, message: None, .. }, _) if !has_last_message => {
                salvage.losses.push(Loss { queue, position });
            }
            Item::Record(Record::Synced { .. } | Record::Padding { .. }, _) => {}
            Item::Record(record, _) => {
                has_last_message |= matches!(record, Record::Enqueued { .. });
                salvage.queues.extend(record.queue());
                record.encode(&mut salvage.records);
            }
        }
        ControlFlow::Continue(())
    })?;
    Ok(salvage)
}
