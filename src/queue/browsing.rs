//! Shows an operator a queue's ready or parked messages, and leaves them as they are.

use std::ops::Range;

use super::{
    Context,
    level::{PriorityLevel, UniformRun},
    levels::Levels,
};
use crate::{
    log::Log,
    mail::{Listed, MessageCall, MessageReply, Outbox, QueueCall, Reply, Subset},
    model::{ChannelAddress, QueueAddress},
    store::{LogId, Store},
};

/// An answer ends with the message that passes this size, so that it pins little memory.
pub(super) const SIZE_MAX: usize = 32 << 20;

/// A browser may have to wait for messages from the disk, while the queue goes on.
#[derive(Default)]
pub(super) struct Browsers(Vec<Browser>);

struct Browser {
    from: ChannelAddress,
    call: QueueCall,
    subset: Subset,
    skip: u64,
    count: usize,
    /// The position of the message that it waits for.
    resume_at: Option<u64>,
    found: Vec<Listed>,
    size: usize,
}

impl Browsers {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add(&mut self, from: ChannelAddress, subset: Subset, skip: u64, count: u32) {
        let call = match subset {
            Subset::Ready => QueueCall::Browse { skip, count },
            Subset::Parked => QueueCall::BrowseParked { skip, count },
        };
        self.push(from, call, subset, skip, count);
    }

    /// The answer has what the messages' ids are made from.
    pub(super) fn add_with_ids(&mut self, from: ChannelAddress, subset: Subset, skip: u64, count: u32) {
        self.push(from, QueueCall::Message(MessageCall::Browse { subset, skip, count }), subset, skip, count);
    }

    fn push(&mut self, from: ChannelAddress, call: QueueCall, subset: Subset, skip: u64, count: u32) {
        let count = count as usize;
        self.0.push(Browser { from, call, subset, skip, count, resume_at: None, found: Vec::new(), size: 0 });
    }

    /// Removes the selected browsers, and gives the calls that they made.
    pub(super) fn take_calls(
        &mut self,
        is_selected: impl Fn(ChannelAddress) -> bool,
    ) -> Vec<(ChannelAddress, QueueCall)> {
        self.0.extract_if(.., |browser| is_selected(browser.from)).map(|browser| (browser.from, browser.call)).collect()
    }

    pub(super) fn answer(&mut self, levels: &mut Levels, context: &mut Context<'_>) {
        let (queue, ready, parked) = (levels.queue(), levels.ready(), levels.parked());
        let is_done =
            |browser: &mut Browser| levels.all_mut().iter_mut().all(|level| browser.read(queue, level, context.store));
        for browser in self.0.extract_if(.., is_done) {
            let total = if browser.subset == Subset::Parked { parked } else { ready };
            let reply = if matches!(browser.call, QueueCall::Message(_)) {
                Reply::Message(Box::new(MessageReply::Browsed { messages: browser.found, total }))
            } else {
                Reply::Found { messages: browser.found.iter().map(Listed::to_found).collect(), ready: total }
            };
            context.outbox.reply(browser.from, reply);
        }
    }

    /// Tells them that the queue is deleted.
    pub(super) fn dismiss(&mut self, outbox: &mut Outbox) {
        for browser in self.0.drain(..) {
            outbox.reply(browser.from, Reply::Gone);
        }
    }
}

impl Browser {
    /// Returns false if it has to wait.
    fn read(&mut self, queue: QueueAddress, level: &mut PriorityLevel, store: &mut Store) -> bool {
        self.remaining(level).into_iter().all(|positions| self.read_among(positions, queue, level, store))
    }

    /// Gives the level's positions that it has yet to read, in order.
    fn remaining(&self, level: &PriorityLevel) -> Vec<Range<u64>> {
        let id = level.log().id();
        if self.resume_at.is_some_and(|position| LogId::of(position) < id) {
            return Vec::new();
        }
        let mut runs: Vec<_> = match self.subset {
            Subset::Ready => level.ready_positions().collect(),
            Subset::Parked => level.parked.waiting().iter().cloned().collect(),
        };
        let Some(start) = self.resume_at.filter(|position| LogId::of(*position) == id) else { return runs };
        // Messages that were requeued at the back are not in order of position.
        if let Some(index) = runs.iter().position(|run| run.contains(&start)) {
            runs.drain(..index);
            runs[0].start = start;
        } else {
            runs.retain(|run| run.start >= start);
        }
        runs
    }

    /// Returns false if it has to wait.
    fn read_among(
        &mut self,
        positions: Range<u64>,
        queue: QueueAddress,
        level: &mut PriorityLevel,
        store: &mut Store,
    ) -> bool {
        let mut next = self.skip_among(positions.clone(), level.log());
        while !self.is_satisfied()
            && let Some(first) = level.log().next_message(next).filter(|first| *first < positions.end)
        {
            let Some(messages) = level.read(first..positions.end, store) else {
                self.resume_at = Some(first);
                return false;
            };
            for listed in list(messages, queue) {
                self.size += listed.message.view().size();
                next = listed.position + 1;
                self.found.push(listed);
                if self.is_satisfied() {
                    break;
                }
            }
        }
        true
    }

    /// Gives the position after the messages that it skips. They need not be in memory.
    fn skip_among(&mut self, positions: Range<u64>, log: &Log) -> u64 {
        if self.skip == 0 {
            return positions.start;
        }
        for (page, measure) in log.measure(positions.clone()) {
            if measure.messages > self.skip {
                let mut in_page = log.runs_among(page.start.max(positions.start)..positions.end).flatten();
                return in_page.nth(std::mem::take(&mut self.skip) as usize).unwrap_or(positions.end);
            }
            self.skip -= measure.messages;
        }
        positions.end
    }

    fn is_satisfied(&self) -> bool {
        self.found.len() >= self.count || self.size >= SIZE_MAX
    }
}

/// Copies the messages for an operator.
pub(super) fn list(messages: UniformRun<'_>, queue: QueueAddress) -> impl Iterator<Item = Listed> {
    (messages.run.first..).zip(messages.run.entries()).map(move |(position, entry)| Listed {
        message: entry.message.to_message(),
        position,
        returns: messages.returns,
        enqueued_at: (!queue.is_replicated()).then_some(entry.enqueued_at),
    })
}
