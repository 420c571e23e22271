//! An operator's calls that read through a queue in steps, or that show, take or delete one message.

use super::{
    Context, DropReason, browsing,
    getters::Getters,
    head::{self, HeadTimestamp},
    level::PriorityLevel,
    levels::Levels,
    messages::Messages,
    role::Role,
};
use crate::{
    mail::{Extent, Found, MessageCall, MessageId, MessageReply, Outbox, QueueCall, Reply, Subset, Unavailable},
    model::{Body, ChannelAddress, Message, MessageParts},
    store::{Operation, Store},
};

/// A read covers at most this many positions, so that it takes the shard well under a millisecond.
const READ_POSITIONS_MAX: u64 = 2048;
/// A read ends with the message that passes this size.
const READ_SIZE_MAX: usize = 1 << 20;

/// A call may have to wait for the disk, while the queue goes on.
#[derive(Default)]
pub(super) struct MessageCalls(Vec<OpenCall>);

struct OpenCall {
    from: ChannelAddress,
    call: MessageCall,
    /// The call has deleted its message, and that is not synced yet.
    awaited_append: Option<AwaitedAppend>,
}

#[derive(Clone, Copy)]
struct AwaitedAppend {
    serial: u64,
    /// The deleted message was not synced itself, so a crash could bring back its delayed original. Any other deletion
    /// overtakes the messages that wait for disk space, because it may be what frees some.
    needs_messages: bool,
}

impl MessageCalls {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// [`Browsers`](browsing::Browsers) takes the calls that browse.
    pub(super) fn add(&mut self, from: ChannelAddress, call: MessageCall) {
        self.0.push(OpenCall { from, call, awaited_append: None });
    }

    /// Removes the selected clients' calls that have changed nothing yet, and gives them.
    pub(super) fn take_calls(
        &mut self,
        is_selected: impl Fn(ChannelAddress) -> bool,
    ) -> Vec<(ChannelAddress, QueueCall)> {
        let selected = self.0.extract_if(.., |open| is_selected(open.from) && open.awaited_append.is_none());
        selected.map(|open| (open.from, QueueCall::Message(open.call))).collect()
    }

    /// Tells them that the queue is deleted.
    pub(super) fn dismiss(&mut self, outbox: &mut Outbox) {
        for open in self.0.drain(..) {
            outbox.reply(open.from, Reply::Gone);
        }
    }

    /// Unless it `may_move`, no message is handed out.
    #[cold]
    pub(super) fn answer(
        &mut self,
        may_move: bool,
        messages: &mut Messages,
        getters: &mut Getters,
        context: &mut Context<'_>,
    ) {
        self.0.retain_mut(|open| {
            let Some(reply) = open.advance(may_move, messages, context) else { return true };
            if let MessageReply::Taken(found, _) = &reply {
                getters.note_moving(found.position);
            }
            context.outbox.reply(open.from, Reply::Message(Box::new(reply)));
            false
        });
    }
}

impl OpenCall {
    /// `None` means that the call has to wait.
    fn advance(&mut self, may_move: bool, messages: &mut Messages, context: &mut Context<'_>) -> Option<MessageReply> {
        if let Some(AwaitedAppend { serial, needs_messages }) = self.awaited_append {
            let synced = if needs_messages { context.store.unsynced.synced() } else { context.store.windows.synced() };
            return (synced >= serial).then_some(MessageReply::Deleted);
        }
        let levels = &mut messages.levels;
        Some(match self.call {
            MessageCall::Browse { .. } => unreachable!("the browsers take it"),
            MessageCall::Survey(subset) => MessageReply::Surveyed(survey(subset, levels)),
            MessageCall::Read { subset, extent, with_bodies } => {
                read(subset, extent, with_bodies, levels, context.store)?
            }
            MessageCall::Show(id) => match find(id, levels, context.store)? {
                Ok(found) => MessageReply::Shown(found.message),
                Err(cause) => MessageReply::Unavailable(cause),
            },
            MessageCall::Take(_) if !may_move => return None,
            MessageCall::Take(id) => match take(id, levels, context.store)? {
                Ok((found, subset)) => MessageReply::Taken(found, subset),
                Err(cause) => MessageReply::Unavailable(cause),
            },
            MessageCall::Delete(id) => return self.delete(id, messages, context),
            MessageCall::ReadHead => match head::read_timestamp(levels, context.store) {
                HeadTimestamp::Known(timestamp) => MessageReply::HeadTimestamp(timestamp),
                HeadTimestamp::OnDisk => return None,
            },
        })
    }

    fn delete(&mut self, id: MessageId, messages: &mut Messages, context: &mut Context<'_>) -> Option<MessageReply> {
        let queue = messages.levels.queue();
        if let Err(cause) = take(id, &mut messages.levels, context.store)? {
            return Some(MessageReply::Unavailable(cause));
        }
        let needs_messages = id.position >= messages.levels.holding(id.position).log().first_unsynced();
        context.count_drops(queue, DropReason::Purged, 1);
        messages.commit(Operation::Settle(id.position..id.position + 1), context);
        // A leader's session holds the reply until the commit.
        if !queue.is_durable() || !matches!(messages.role(), Role::Local) {
            return Some(MessageReply::Deleted);
        }
        self.awaited_append = Some(AwaitedAppend { serial: context.store.await_messages(queue), needs_messages });
        None
    }
}

fn survey(subset: Subset, levels: &Levels) -> Vec<Extent> {
    let mut extents = Vec::new();
    for level in levels.all() {
        match subset {
            Subset::Ready if level.has_any_at_back() => extents.extend(level.ready_positions()),
            Subset::Ready if level.ready() > 0 => extents.push(level.log().positions()),
            Subset::Ready => {}
            Subset::Parked => {
                let waiting = level.parked.waiting();
                extents.extend(waiting.first().zip(waiting.last()).map(|(first, last)| first.start..last.end));
            }
        }
    }
    extents.into_iter().map(|positions| Extent { from: positions.start, end: positions.end }).collect()
}

/// Reads as far as the messages are in memory. `None` means that the first is being loaded.
fn read(
    subset: Subset,
    Extent { from, end }: Extent,
    with_bodies: bool,
    levels: &mut Levels,
    store: &mut Store,
) -> Option<MessageReply> {
    let (queue, mut messages, mut size) = (levels.queue(), Vec::new(), 0);
    let Some(level) = levels.find(from) else { return Some(MessageReply::Read { messages, next: end }) };
    let start = level.log().next_message(from).map_or(end, |first| first.min(end));
    let covered = start..end.min(start.saturating_add(READ_POSITIONS_MAX));
    for positions in level.positions_among(subset, covered.clone()) {
        let mut next = positions.start;
        while let Some(first) = level.log().next_message(next).filter(|first| *first < positions.end) {
            let is_paged_out = level.log().paged_out_size(first).is_some();
            if size >= READ_SIZE_MAX || (is_paged_out && !messages.is_empty()) {
                return Some(MessageReply::Read { messages, next: first });
            }
            if is_paged_out {
                // Each answer may cost a round trip between nodes, so small loads would slow the reader down.
                level.log_mut().load_page(first, store);
            }
            for mut listed in browsing::list(level.read(first..positions.end, store)?, queue) {
                size += listed.message.view().size();
                next = listed.position + 1;
                if !with_bodies {
                    let parts = MessageParts { body: Body::Copied(&[]), ..listed.message.view().parts() };
                    listed.message = Message::new(&parts);
                }
                messages.push(listed);
                if size >= READ_SIZE_MAX {
                    break;
                }
            }
        }
    }
    Some(MessageReply::Read { messages, next: covered.end })
}

/// Gives the message as it is stored. `None` means that it is being loaded.
fn find(id: MessageId, levels: &mut Levels, store: &mut Store) -> Option<Result<Found, Unavailable>> {
    let (queue, position) = (levels.queue(), id.position);
    let Some(level) = levels.find(position).filter(|level| level.log().next_message(position) == Some(position)) else {
        return Some(Err(Unavailable::Gone));
    };
    let found = level.read(position..position + 1, store)?;
    let entry = found.run.first_entry();
    if !id.names(queue, entry.enqueued_at, entry.message) {
        return Some(Err(Unavailable::Gone));
    }
    Some(Ok(Found { message: entry.message.to_message(), position, redelivered: found.returns.is_some() }))
}

/// Works like [`find`], and hands the message out.
fn take(id: MessageId, levels: &mut Levels, store: &mut Store) -> Option<Result<(Found, Subset), Unavailable>> {
    let found = find(id, levels, store)?;
    Some(found.and_then(|found| {
        let subset = hand_out(&found, levels.holding(id.position))?;
        Ok((found, subset))
    }))
}

fn hand_out(&Found { ref message, position, .. }: &Found, level: &mut PriorityLevel) -> Result<Subset, Unavailable> {
    if level.parked.waiting().contains(&position) {
        level.parked.take(position..position + 1);
        Ok(Subset::Parked)
    } else if !level.positions_among(Subset::Ready, position..position + 1).is_empty() {
        level.take_at(position, message.view());
        Ok(Subset::Ready)
    } else if level.retries.as_ref().is_some_and(|retries| retries.is_waiting(position)) {
        Err(Unavailable::Delayed)
    } else {
        Err(Unavailable::Unacked)
    }
}
