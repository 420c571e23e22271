//! Answers the clients that ask a queue for messages: with `basic.get`, or as an operator who moves them.

use std::{collections::VecDeque, ops::Range};

use rangemap::RangeSet;

use super::{
    Context,
    deliveries::Deliveries,
    held::{HeldMail, Mail},
    level::{Front, PriorityLevel},
    levels::Levels,
};
use crate::{
    mail::{Found, QueueCall, Reply, cost_of_get},
    model::{ChannelAddress, ClientKind, Flow, for_consumer},
    store::Store,
};

#[derive(Clone, Copy)]
pub enum Wanted {
    One {
        no_ack: bool,
    },
    UpTo(u32),
    /// Up to this many parked messages.
    Parked(u32),
}

impl Wanted {
    fn front(self) -> Front {
        if matches!(self, Self::One { .. }) { Front::Deliverable } else { Front::Oldest }
    }
}

/// A getter waits while its message is being loaded, or while flow control has no room for it.
#[derive(Default)]
pub(super) struct Getters {
    pub(super) waiting: VecDeque<(ChannelAddress, Wanted)>,
    /// The first waits for flow control.
    pub(super) is_blocked: bool,
    /// The queue is paused, so a connection's get finds nothing.
    pub(super) are_paused: bool,
    /// An operator has taken these to move them, and has not settled them yet.
    moving: RangeSet<u64>,
}

impl Getters {
    pub(super) fn has_moving(&self) -> bool {
        !self.moving.is_empty()
    }

    /// An operator has taken this message by its id.
    pub(super) fn note_moving(&mut self, position: u64) {
        self.moving.insert(position..position + 1);
    }

    /// Returns whether an operator had taken any of these.
    #[inline]
    pub(super) fn settled(&mut self, positions: &Range<u64>) -> bool {
        let were_moving = self.has_moving() && self.moving.overlaps(positions);
        if were_moving {
            self.moving.remove(positions.clone());
        }
        were_moving
    }

    /// Returns whether the first getter has got its answer.
    pub(super) fn answer_first(
        &mut self,
        levels: &mut Levels,
        deliveries: &mut Deliveries,
        context: &mut Context<'_>,
    ) -> bool {
        let Some(&(channel, wanted)) = self.waiting.front() else { return false };
        let reply = match wanted {
            Wanted::Parked(count) => take_parked(count, levels, context.store),
            _ if levels.first(wanted.front()).is_none() || (self.are_paused && is_connection(channel, context)) => {
                deliveries.meter.add(Flow::GetEmpty, matches!(wanted, Wanted::One { .. }).into(), context.now);
                Some(Reply::Empty)
            }
            _ if !self.has_room(channel, wanted.front(), levels, context) => None,
            Wanted::UpTo(count) => take_ready(count, levels, context),
            Wanted::One { no_ack } => {
                // This reply may have to wait for the delivery window, so `get_one` sends it.
                let has_got = get_one(channel, no_ack, levels, deliveries, context);
                if has_got {
                    self.waiting.pop_front();
                }
                return has_got;
            }
        };
        let Some(reply) = reply else { return false };
        if let Reply::Found { messages, .. } = &reply {
            self.moving.extend(messages.iter().map(|found| found.position..found.position + 1));
        }
        context.outbox.reply(channel, reply);
        self.waiting.pop_front();
        true
    }

    /// Removes the selected getters, and gives the calls that they made.
    pub(super) fn take_calls(
        &mut self,
        is_selected: impl Fn(ChannelAddress) -> bool,
    ) -> Vec<(ChannelAddress, QueueCall)> {
        let mut calls = Vec::new();
        for (from, wanted) in std::mem::take(&mut self.waiting) {
            match wanted {
                _ if !is_selected(from) => self.waiting.push_back((from, wanted)),
                Wanted::One { no_ack } => calls.push((from, QueueCall::Get { no_ack })),
                Wanted::UpTo(count) => calls.push((from, QueueCall::Take(count))),
                Wanted::Parked(count) => calls.push((from, QueueCall::TakeParked(count))),
            }
        }
        calls
    }

    /// Whether flow control lets the next message go to this getter.
    fn has_room(
        &mut self,
        channel: ChannelAddress,
        front: Front,
        levels: &mut Levels,
        context: &mut Context<'_>,
    ) -> bool {
        let queue = levels.queue();
        let Some(level) = levels.first(front).filter(|_| is_connection(channel, context)) else { return true };
        let size = level.paged_out_size(front).or_else(|| Some(level.front(front, context.store)?.first_size()));
        if size.map_or(0, cost_of_get) == 0 {
            return true;
        }
        if !self.is_blocked {
            self.is_blocked = !context.flow_control.has_room_to_get(queue, &context.store.limits);
        }
        !self.is_blocked
    }
}

/// Only connections have flow control windows. A remote client has a channel number if it stands for a connection.
fn is_connection(channel: ChannelAddress, context: &Context<'_>) -> bool {
    match context.outbox.kind_of(channel.connection) {
        ClientKind::Connection => true,
        ClientKind::Remote => channel.number != 0,
        ClientKind::Operator => false,
    }
}

/// Returns false if the message is being loaded.
fn get_one(
    channel: ChannelAddress,
    no_ack: bool,
    levels: &mut Levels,
    deliveries: &mut Deliveries,
    context: &mut Context<'_>,
) -> bool {
    let Some(level) = levels.first(Front::Deliverable) else { return false };
    let Some(front) = level.front(Front::Deliverable, context.store) else { return false };
    let (redelivered, is_durable) = (front.returns.is_some(), front.run.is_durable);
    let message = for_consumer(front.run.first_entry().message, front.returns.unwrap_or(0)).into_owned();
    let cost = if is_connection(channel, context) { cost_of_get(message.view().size()) } else { 0 };
    if cost > 0 {
        context.flow_control.spend(channel.connection, cost);
    }
    deliveries.meter.add(Flow::get(no_ack), 1, context.now);
    deliveries.meter.add(Flow::Redeliver, redelivered.into(), context.now);
    let position = level.take(Front::Deliverable, 1).start;
    if is_durable {
        deliveries.window.hand_out(&mut level.window, position + 1);
    }
    let must_wait = is_durable && position >= level.deliverable_end();
    let reply = Reply::Got { message, position, redelivered, remaining: levels.ready() };
    if must_wait || !deliveries.held.is_empty() {
        let mail = Mail::Got { reply, position, no_ack, cost };
        deliveries.held.push(HeldMail { to: channel, last: is_durable.then_some(position), mail });
    } else {
        context.outbox.reply(channel, reply);
    }
    true
}

/// No client sees what an operator moves, so that needs no delivery window. `None` means that it is being loaded.
fn take_ready(count: u32, levels: &mut Levels, context: &mut Context<'_>) -> Option<Reply> {
    let (mut messages, mut size) = (Vec::new(), 0);
    // Blocked messages come one at a time, so a queue with groups gives several runs.
    let takes_several_runs = levels.has_groups();
    while messages.len() < count as usize
        && (messages.is_empty() || (takes_several_runs && size < context.store.limits.page))
        && let Some(level) = levels.first(Front::Oldest)
    {
        let Some(front) = level.front(Front::Oldest, context.store) else {
            if messages.is_empty() {
                return None;
            }
            break;
        };
        let (redelivered, before) = (front.returns.is_some(), messages.len());
        for (position, entry) in (front.run.first..).zip(front.unexpired(context.now)).take(count as usize - before) {
            size += entry.message.size();
            messages.push(Found { message: entry.message.to_message(), position, redelivered });
        }
        if messages.len() == before {
            break;
        }
        level.take(Front::Oldest, (messages.len() - before) as u32);
    }
    Some(Reply::Found { messages, ready: levels.ready() })
}

/// `None` means that the first parked message is being loaded.
#[cold]
fn take_parked(count: u32, levels: &mut Levels, store: &mut Store) -> Option<Reply> {
    let messages = match levels.all_mut().iter_mut().find(|level| level.parked.count() > 0) {
        Some(level) => take_parked_of_level(count, level, store)?,
        None => Vec::new(),
    };
    Some(Reply::Found { messages, ready: levels.parked() })
}

/// Takes about a page at most, so that the reply pins little memory.
fn take_parked_of_level(count: u32, level: &mut PriorityLevel, store: &mut Store) -> Option<Vec<Found>> {
    let (mut messages, mut size) = (Vec::new(), 0);
    while messages.len() < count as usize
        && size < store.limits.page
        && let Some(position) = level.parked.waiting().first().map(|positions| positions.start)
    {
        let Some(found) = level.read(position..position + 1, store) else {
            return Some(messages).filter(|messages| !messages.is_empty());
        };
        size += found.first_size();
        messages.push(Found { message: found.run.first_entry().message.to_message(), position, redelivered: true });
        level.parked.take(position..position + 1);
    }
    Some(messages)
}
