//! An operator's calls about a queue's delayed messages, including those that wait for a retry.

use std::collections::VecDeque;

use super::{
    Delays,
    moves::with_due,
    schedule::{Pending, Place, Schedule},
};
use crate::{
    catalog::QueueSettings,
    mail::{DelayedCall, DelayedHandle, Found, Outbox, QueueCall, Reply},
    model::{ChannelAddress, Due, Timestamp, for_consumer},
    queue::{
        Context, DropReason, browsing::SIZE_MAX, level::PriorityLevel, levels::Levels, messages::Messages, role::Role,
    },
    store::{LogId, Operation},
};

/// A call may have to wait for the disk, while the queue goes on.
#[derive(Default)]
pub(in crate::queue) struct DelayedCalls(Vec<OpenCall>);

struct OpenCall {
    from: ChannelAddress,
    call: DelayedCall,
    stage: Stage,
}

enum Stage {
    New,
    Browsing(Box<Browser>),
    /// The change is made, and is in the append with this serial.
    Syncing(u64),
}

/// It reads from a copy of the schedule, so it misses the messages that move meanwhile. Sorting waits for it if it can.
struct Browser {
    schedule: Schedule,
    retries: VecDeque<Place>,
    skip: u64,
    count: usize,
    found: Vec<Found>,
    size: usize,
}

impl DelayedCalls {
    pub(in crate::queue) fn add(&mut self, from: ChannelAddress, call: DelayedCall) {
        self.0.push(OpenCall { from, call, stage: Stage::New });
    }

    /// Removes the selected clients' calls that have changed nothing yet, and gives them.
    pub(in crate::queue) fn take_calls(
        &mut self,
        is_selected: impl Fn(ChannelAddress) -> bool,
    ) -> Vec<(ChannelAddress, QueueCall)> {
        let selected = self.0.extract_if(.., |open| is_selected(open.from) && !matches!(open.stage, Stage::Syncing(_)));
        selected.map(|open| (open.from, QueueCall::Delayed(open.call))).collect()
    }

    /// Tells them that the queue is deleted.
    pub(in crate::queue) fn dismiss(&mut self, outbox: &mut Outbox) {
        for open in self.0.drain(..) {
            outbox.reply(open.from, Reply::Gone);
        }
    }

    /// Returns when to call it again, if no dispatch comes before.
    pub(in crate::queue) fn answer(
        &mut self,
        delays: &mut Delays,
        may_move: bool,
        messages: &mut Messages,
        settings: &QueueSettings,
        context: &mut Context<'_>,
    ) -> Timestamp {
        self.0.retain_mut(|open| {
            let Ok(reply) = open.advance(delays, may_move, messages, settings, context) else { return true };
            context.outbox.reply(open.from, reply);
            false
        });
        delays.sorter.is_browsed = self.0.iter().any(|open| matches!(open.stage, Stage::Browsing(_)));
        if context.budget == 0 && !self.0.is_empty() { context.now } else { Timestamp::NEVER }
    }
}

impl OpenCall {
    fn advance(
        &mut self,
        delays: &mut Delays,
        may_move: bool,
        messages: &mut Messages,
        settings: &QueueSettings,
        context: &mut Context<'_>,
    ) -> Result<Reply, Pending> {
        loop {
            let was_there = match (&mut self.stage, self.call) {
                (Stage::Browsing(browser), _) => {
                    browser.read(&mut messages.levels, context)?;
                    let ready = delays.count() + messages.levels.retrying();
                    return Ok(Reply::Found { messages: std::mem::take(&mut browser.found), ready });
                }
                (Stage::Syncing(serial), _) if context.store.unsynced.synced() < *serial => return Err(Pending),
                (Stage::Syncing(_), _) => return Ok(Reply::Done),
                (Stage::New, DelayedCall::Browse { skip, count }) => {
                    let schedule = delays.copy_of_schedule(&mut messages.levels, context.store)?;
                    self.stage = Stage::Browsing(Box::new(Browser::new(schedule, skip, count, &messages.levels)));
                    continue;
                }
                (Stage::New, DelayedCall::Deliver(_)) if !may_move => return Err(Pending),
                (Stage::New, DelayedCall::Deliver(handle)) => deliver(handle, delays, messages, settings, context)?,
                (Stage::New, DelayedCall::Cancel(handle)) => cancel(handle, delays, messages, context)?,
            };
            let queue = messages.levels.queue();
            if !was_there {
                return Ok(Reply::Empty);
            }
            // A leader's session holds the reply until the commit.
            if !queue.is_durable() || !matches!(messages.role(), Role::Local) {
                return Ok(Reply::Done);
            }
            self.stage = Stage::Syncing(context.store.await_messages(queue));
        }
    }
}

/// Returns whether the message was delayed.
fn deliver(
    handle @ DelayedHandle { position, .. }: DelayedHandle,
    delays: &mut Delays,
    messages: &mut Messages,
    settings: &QueueSettings,
    context: &mut Context<'_>,
) -> Result<bool, Pending> {
    if let Some(level) = take_retry(handle, &mut messages.levels) {
        level.requeue(position..position + 1);
        return Ok(true);
    }
    let was_there = delays.take_by_handle(handle, &mut messages.levels, context.store)?;
    if was_there && settings.is_of_delayed_exchange {
        delays.brought_forward.push(position);
    } else if was_there {
        delays.make_ready(position, messages, settings, context);
    }
    Ok(was_there)
}

/// Returns whether the message was delayed.
fn cancel(
    handle @ DelayedHandle { position, .. }: DelayedHandle,
    delays: &mut Delays,
    messages: &mut Messages,
    context: &mut Context<'_>,
) -> Result<bool, Pending> {
    let levels = &mut messages.levels;
    let was_there = take_retry(handle, levels).is_some() || delays.take_by_handle(handle, levels, context.store)?;
    if was_there {
        context.count_drops(levels.queue(), DropReason::Purged, 1);
        messages.commit(Operation::Settle(position..position + 1), context);
    }
    Ok(was_there)
}

fn take_retry(DelayedHandle { position, due }: DelayedHandle, levels: &mut Levels) -> Option<&mut PriorityLevel> {
    let time = levels.all().iter().find_map(|level| level.retries.as_ref()?.stored().get(&position).copied());
    if time == Some(due) { levels.take_retry(position) } else { None }
}

impl Browser {
    fn new(schedule: Schedule, skip: u64, count: u32, levels: &Levels) -> Self {
        let wanted = skip.saturating_add(count.into()).try_into().unwrap_or(usize::MAX);
        let mut retries = Vec::new();
        for waiting in levels.all().iter().filter_map(|level| Some(level.retries.as_ref()?.waiting())) {
            let places = waiting.flat_map(|(positions, at)| {
                positions.map(move |position| Place { due: Due { at, ..Due::default() }, position })
            });
            retries.extend(places.take(wanted));
        }
        retries.sort_unstable();
        Self { schedule, retries: retries.into(), skip, count: count as usize, found: Vec::new(), size: 0 }
    }

    fn read(&mut self, levels: &mut Levels, context: &mut Context<'_>) -> Result<(), Pending> {
        while self.found.len() < self.count && self.size < SIZE_MAX {
            context.budget = context.budget.checked_sub(1).ok_or(Pending)?;
            let (retry, logs) = (self.retries.front().copied(), &mut levels.internal);
            let time = retry.map_or(Timestamp::NEVER, |retry| retry.due.at);
            if let Some(place) = self.schedule.find(&mut Place::default(), time, |_| true, logs, context.store)? {
                self.schedule.take(place, logs);
                self.add(place, levels);
            } else if let Some(mut retry) = retry {
                let (position, level) = (retry.position, levels.holding(retry.position));
                if level.log().next_message(position) == Some(position) {
                    let found = level.read(position..position + 1, context.store).ok_or(Pending)?;
                    retry.due.returns = found.returns.unwrap_or(0);
                    self.add(retry, levels);
                }
                self.retries.pop_front();
            } else {
                break;
            }
        }
        Ok(())
    }

    /// The message's envelope tells the operator when it is due.
    fn add(&mut self, Place { due, position }: Place, levels: &mut Levels) {
        if self.skip > 0 {
            self.skip -= 1;
            return;
        }
        let shown = for_consumer(levels.message_in_memory(position), due.returns);
        let message = with_due(shown.view().parts(), Some(due), &mut Vec::new()).into_owned();
        self.size += message.view().size();
        let redelivered = due.returns > 0 || !LogId::of(position).is_internal();
        self.found.push(Found { message, position, redelivered });
    }
}
