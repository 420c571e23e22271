//! A pack: one file with the small segments of many queues, which then share one sync.
//!
//! Each member is a record that names it, followed by what its own file would have. Like a segment file, a pack appears
//! whole or not at all, and never changes in place.

use std::ops::{ControlFlow, Range};

use super::{
    Disk, Entry, NewSegment, SegmentId, SegmentSize, SegmentSummary, StoreError,
    record::{Checksummer, FILE_HEADER_SIZE, Record, file_header},
    scan::{Gap, Item, scan},
    segment::{self, Contents},
};

/// A segment in a pack.
pub(super) struct Member {
    pub(super) id: SegmentId,
    pub(super) bytes: Range<u64>,
    pub(super) contents: Contents,
    /// The number of members after it.
    following: u64,
}

/// Returns the bytes and the size of each segment.
pub(super) fn write(
    disk: &dyn Disk,
    path: &str,
    segments: &[NewSegment],
) -> Result<Vec<(Range<u64>, SegmentSize)>, StoreError> {
    let (mut file, mut places) = (file_header().to_vec(), Vec::new());
    for (index, segment) in segments.iter().enumerate() {
        let (start, following) = (file.len() as u64, (segments.len() - index - 1) as u64);
        let member = Record::Member { queue: segment.id.queue, first: segment.id.first, following };
        let size = segment.encode(Some(member), file.len(), &mut file);
        places.push((start..file.len() as u64, size));
    }
    Checksummer::for_file(path).seal(&mut file[FILE_HEADER_SIZE..], FILE_HEADER_SIZE as u64);
    segment::replace(disk, path, &[&file], segments.iter().any(|segment| segment.id.durable))?;
    Ok(places)
}

/// Fails unless the whole file is intact.
pub(super) fn read(disk: &dyn Disk, path: &str) -> Result<Vec<(Range<u64>, SegmentSummary, NewSegment)>, StoreError> {
    let (members, gaps) = salvage(disk, path)?;
    if let Some(gap) = gaps.first() {
        return Err(StoreError::Damaged { path: path.into(), offset: gap.bytes.start });
    }
    let whole = members.into_iter().filter_map(|Member { id, bytes, contents, .. }| {
        let summary = contents.summary?;
        let segment = NewSegment { id, span: summary.span, entries: contents.entries };
        Some((bytes, summary, segment))
    });
    Ok(whole.collect())
}

/// Returns what can be read of each member, and the damage.
pub(super) fn salvage(disk: &dyn Disk, path: &str) -> Result<(Vec<Member>, Vec<Gap>), StoreError> {
    let durable = SegmentId::is_in_durable_folder(path);
    let (mut members, mut gaps) = (Vec::<Member>::new(), Vec::new());
    let (mut start, mut expected) = (FILE_HEADER_SIZE as u64, None);
    let file_size = scan(disk, path, |item| {
        let (record, end) = match item {
            Item::Record(record, end) => (record, end),
            Item::Gap(gap) => {
                start = gap.bytes.end;
                gaps.push(gap);
                return ControlFlow::Continue(());
            }
        };
        let fits = if let Record::Member { queue, first, following } = record {
            let id = SegmentId { queue, first, durable };
            members.push(Member { id, bytes: start..end, contents: Contents::default(), following });
            let is_next = expected.is_none_or(|expected| expected == following.saturating_add(1));
            expected = Some(following);
            is_next
        } else {
            members.last_mut().is_some_and(|member| member.add(record, end))
        };
        // The records after a gap may belong to a member whose start is lost.
        if !fits && gaps.is_empty() {
            gaps.push(Gap::blank(start..end));
        }
        start = end;
        ControlFlow::Continue(())
    })?;
    if gaps.is_empty() {
        if expected != Some(0) {
            gaps.push(Gap::blank(file_size..file_size));
        } else if let Some(untrue) = members.iter().find(|member| !member.is_whole()) {
            gaps.push(Gap::blank(untrue.bytes.clone()));
        }
    }
    Ok((members, gaps))
}

/// Returns whether the `members` that were salvaged are all that the pack had, each with its summary.
pub(super) fn has_every_summary(members: &[Member], gaps: &[Gap]) -> bool {
    let Some(first) = members.first() else { return false };
    let is_start_lost =
        gaps.iter().any(|gap| (FILE_HEADER_SIZE as u64 + 1..=first.bytes.start).contains(&gap.bytes.end));
    !is_start_lost
        && first.following == members.len() as u64 - 1
        && members.iter().all(|member| member.contents.summary.is_some())
}

impl Member {
    /// Returns false if the record is not the member's next.
    fn add(&mut self, record: Record<'_>, end: u64) -> bool {
        let Contents { summary, entries, .. } = &mut self.contents;
        match (record, &summary) {
            (record @ Record::Summary { .. }, None) => {
                if let Some(new) = SegmentSummary::of(self.id, &record) {
                    *summary = Some(SegmentSummary { size: SegmentSize { is_packed: true, ..new.size }, ..new });
                }
            }
            (Record::Enqueued { queue, position, at, message: Some(message), .. }, Some(summary))
                if queue == self.id.queue
                    && summary.positions().contains(&position)
                    && entries.last().is_none_or(|(last, _)| *last < position) =>
            {
                entries.push((position, Entry { message: message.to_stored(), enqueued_at: at }));
            }
            _ => return false,
        }
        self.bytes.end = end;
        true
    }

    fn is_whole(&self) -> bool {
        self.contents.summary.as_ref().is_some_and(|summary| {
            summary.size.bytes == self.bytes.end - self.bytes.start && summary.is_true_of(&self.contents.entries)
        })
    }
}
