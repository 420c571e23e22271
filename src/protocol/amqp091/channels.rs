//! A connection's channels by number, and the work that concerns all of them.

use std::{collections::hash_map::Entry, time::Duration};

use super::{channel::Channel, context::Context, report::ChannelReport, state::ConnectionState, usage::REVIEW_PERIOD};
use crate::model::{ChannelAddress, IdMap, Timestamp};

#[derive(Default)]
pub(super) struct Channels(IdMap<u16, Box<Channel>>);

impl Channels {
    #[inline]
    pub(super) fn get(&mut self, number: u16) -> Option<&mut Channel> {
        self.0.get_mut(&number).map(Box::as_mut)
    }

    /// Returns `None` if there is no room for a new channel. As in RabbitMQ, `channel_max` limits how many there are,
    /// and not their numbers.
    #[inline]
    pub(super) fn get_or_add(&mut self, number: u16, state: &ConnectionState) -> Option<&mut Channel> {
        let (address, count) = (ChannelAddress { connection: state.id, number }, self.0.len());
        match self.0.entry(number) {
            Entry::Occupied(entry) => Some(entry.into_mut()),
            Entry::Vacant(_) if count >= state.channel_max.into() => None,
            Entry::Vacant(entry) => Some(entry.insert(Box::new(Channel::new(address, state.vhost_id)))),
        }
    }

    pub(super) fn remove(&mut self, number: u16) {
        self.0.remove(&number);
    }

    pub(super) fn numbers(&self) -> Vec<u16> {
        self.0.keys().copied().collect()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn any_is_waiting(&self) -> bool {
        self.0.values().any(|channel| channel.is_waiting())
    }

    pub(super) fn any_awaits_lease(&self) -> bool {
        self.0.values().any(|channel| channel.awaits_lease())
    }

    pub(super) fn any_awaits_alarm(&self, state: &ConnectionState, context: &Context) -> bool {
        self.0.values().any(|channel| channel.awaits_alarm(state, context))
    }

    /// Returns whether a half-received message or a transaction has grown since the last review of the reservations.
    pub(super) fn any_has_grown(&self, now: Timestamp) -> bool {
        self.0.values().any(|channel| channel.has_grown_within(REVIEW_PERIOD, now))
    }

    #[inline]
    pub(super) fn flush(&mut self, state: &mut ConnectionState, context: &mut Context) {
        for number in state.unflushed.drain(..) {
            if let Some(channel) = self.get(number) {
                channel.flush(context);
            }
        }
    }

    pub(super) fn check_acks(&mut self, state: &mut ConnectionState, context: &mut Context) {
        for channel in self.0.values_mut() {
            channel.check_acks(state, context);
        }
        let pause = Duration::from_micros(state.reservations.usage().unacked_runs as u64);
        // A check looks at every run, so with very many of them, deadlines that are close together share one check.
        state.ack_check_at = state.ack_check_at.map(|time| time.max(context.now + pause));
    }

    pub(super) fn check_incoming(&mut self, state: &mut ConnectionState, now: Timestamp) {
        for channel in self.0.values_mut() {
            channel.check_incoming(state, now);
        }
    }

    pub(super) fn reset_stall_timers(&mut self, now: Timestamp) {
        for channel in self.0.values_mut() {
            channel.reset_stall_timer(now);
        }
    }

    pub(super) fn review_access(&mut self, state: &mut ConnectionState, context: &mut Context) {
        for channel in self.0.values_mut() {
            channel.review_access(state, context);
        }
    }

    pub(super) fn forget_quotas(&mut self) {
        for channel in self.0.values_mut() {
            channel.forget_quotas();
        }
    }

    pub(super) fn drop_held_frames(&mut self, state: &mut ConnectionState) {
        for channel in self.0.values_mut() {
            channel.drop_held_frames(state);
        }
    }

    pub(super) fn abandon(&mut self) {
        for channel in self.0.values_mut() {
            channel.abandon();
        }
    }

    pub(super) fn report(&self, now: Timestamp) -> Vec<ChannelReport> {
        self.0.values().filter_map(|channel| channel.report(now)).collect()
    }
}
