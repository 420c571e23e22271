//! Copies stored messages for a backup, whether they are delayed, ready, unacknowledged, parked or waiting as dead letters.

use crate::{
    log::Log,
    mail::{BackupCall, BackupRead, BackupReply, Outbox, QueueCall, Reply},
    model::{ChannelAddress, Flags, QueueAddress},
    queue::{Context, levels::Levels},
    store::{LogId, Store, encode_entry},
};

/// A read looks at no more messages than this, so that it takes the shard well under a millisecond.
const MESSAGES_MAX: usize = 8192;

/// These wait for their first message to be loaded.
#[derive(Default)]
pub(super) struct Reads(Vec<(ChannelAddress, BackupRead)>);

impl Reads {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(&mut self, from: ChannelAddress, read: BackupRead) {
        self.0.push((from, read));
    }

    pub(super) fn answer(&mut self, levels: &mut Levels, context: &mut Context<'_>) {
        let queue = levels.queue();
        self.0.retain(|&(from, read)| {
            let Some(reply) = try_to_read(read, queue, levels.log_mut(LogId::of(read.from)), context.store) else {
                return true;
            };
            context.outbox.reply(from, Reply::Backup(Box::new(reply)));
            false
        });
    }

    pub(super) fn take_calls(
        &mut self,
        is_selected: impl Fn(ChannelAddress) -> bool,
    ) -> Vec<(ChannelAddress, QueueCall)> {
        let selected = self.0.extract_if(.., |(from, _)| is_selected(*from));
        selected.map(|(from, read)| (from, QueueCall::Backup(BackupCall::Read(read)))).collect()
    }

    pub(super) fn dismiss(&mut self, outbox: &mut Outbox) {
        for (from, _) in self.0.drain(..) {
            outbox.reply(from, Reply::Gone);
        }
    }
}

/// Reads as far as the messages are in memory. `None` means that the first is being loaded.
fn try_to_read(read: BackupRead, queue: QueueAddress, log: &mut Log, store: &mut Store) -> Option<BackupReply> {
    let (mut entries, mut count) = (Vec::new(), 0);
    let (mut seen, mut seen_size) = (0, 0);
    let mut next = read.from;
    'runs: loop {
        next = log.next_in_durable_page(next).map_or(read.end, |position| position.min(read.end));
        if next == read.end {
            break;
        }
        let must_progress = read.takes_any_size && seen == 0;
        if let Some(size) = log.paged_out_size(next) {
            if must_progress {
                // Each answer may cost a round trip between nodes, so a small load would slow the backup down.
                log.load_page(next, store);
            } else if seen > 0 || size > read.size_max as usize {
                break;
            }
        }
        for entry in log.read(next..read.end, store)?.entries() {
            let message = entry.message;
            seen_size += message.size();
            let is_full = seen == MESSAGES_MAX || seen_size > read.size_max as usize;
            if is_full && (seen > 0 || !must_progress) {
                break 'runs;
            }
            let is_handed_over = message.flags().intersects(Flags::DEAD_LETTERED | Flags::MOVED | Flags::DELAYED);
            if queue.stores(message.is_persistent()) && (is_handed_over || !read.skips_publishes) {
                encode_entry(next, entry.enqueued_at, message, &mut entries);
                count += 1;
            }
            seen += 1;
            next += 1;
        }
    }
    Some(BackupReply::Messages { entries: entries.into(), count, next })
}
