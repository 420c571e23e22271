//! A connection's state, as a state machine with no I/O.

mod channel;
mod confirms;
mod extensions;
mod inbound;
mod republisher;

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, RandomState},
    mem,
    time::{Duration, Instant},
};

pub(super) use self::{
    channel::{Answer, ChannelState, Subscription, Transaction},
    confirms::Pending,
    extensions::ExtensionGuard,
    republisher::Republisher,
};
use super::{Error, Event, Result, listener::Listeners, topology::Topology};
use crate::amqp::{
    Outgoing,
    method::{ChannelOpen, ChannelOpenOk, ConnectionClose, ConnectionTuneOk},
};

pub(super) const SUCCESS: u16 = 200;
/// Publishers wait while this many bytes are unsent.
const OUTPUT_MAX: usize = 128 << 10;

pub(super) struct State {
    pub(super) status: Status,
    /// Frames for the socket.
    pub(super) out: Vec<u8>,
    pub(super) events: Listeners<Event>,
    /// Only a connection that reconnects records its topology.
    pub(super) topology: Option<Topology>,
    /// Counts the disconnections.
    pub(super) epoch: u64,
    pub(super) tuning: ConnectionTuneOk,
    /// Whether the broker on this socket takes extensions.
    pub(super) can_extend: bool,
    /// No automatic extensions are added to `out` while it has some, or they would pile up behind a stalled socket.
    has_unsent_extensions: bool,
    /// A number stays taken until its handle is dropped and the broker has closed it too.
    channels: BTreeMap<u16, ChannelState>,
}

pub(super) enum Status {
    Open,
    Reconnecting,
    Closing,
    Closed(Error),
}

impl State {
    pub(super) fn new(tuning: ConnectionTuneOk, reconnects: bool) -> Self {
        Self {
            status: Status::Open,
            out: Vec::new(),
            events: Listeners::default(),
            topology: reconnects.then(Topology::default),
            epoch: 0,
            tuning,
            can_extend: false,
            has_unsent_extensions: false,
            channels: BTreeMap::new(),
        }
    }

    /// Returns false while the connection is reconnecting.
    #[inline]
    pub(super) fn is_connected(&self) -> Result<bool> {
        match &self.status {
            Status::Open => Ok(true),
            Status::Reconnecting => Ok(false),
            Status::Closing => Err(Error::Closed),
            Status::Closed(error) => Err(error.clone()),
        }
    }

    #[inline]
    pub(super) fn has_room(&self) -> bool {
        self.out.len() < OUTPUT_MAX
    }

    /// Moves the unsent frames to `batch`, which is empty.
    pub(super) fn take_output(&mut self, batch: &mut Vec<u8>) {
        mem::swap(&mut self.out, batch);
        self.has_unsent_extensions = false;
    }

    /// Returns a channel in any state, and the output buffer. Only the channel's handle may call this.
    #[inline]
    pub(super) fn channel(&mut self, number: u16) -> (&mut ChannelState, &mut Vec<u8>) {
        (self.channels.get_mut(&number).expect("a channel outlasts its handle"), &mut self.out)
    }

    /// Returns the channel if it can send now, or `None` while the connection is reconnecting.
    #[inline]
    pub(super) fn usable(&mut self, number: u16) -> Result<Option<(&mut ChannelState, &mut Vec<u8>)>> {
        let is_connected = self.is_connected();
        let (channel, out) = self.channel(number);
        channel.check_open()?;
        Ok(is_connected?.then_some((channel, out)))
    }

    pub(super) fn add_channel(&mut self) -> Result<(u16, Pending<Answer>)> {
        let mut taken = self.channels.keys();
        let number = (1..=self.tuning.channel_max).find(|number| taken.next() != Some(number));
        let number = number.ok_or_else(|| {
            Error::Invalid(format!("all {} channels that the broker allows are open", self.tuning.channel_max))
        })?;
        ChannelOpen {}.encode(number, &mut self.out);
        Ok((number, self.channels.entry(number).or_insert(ChannelState::new(number)).expect(ChannelOpenOk::ID)))
    }

    /// Returns the reply to wait for, if there will be one.
    pub(super) fn close_channel(&mut self, number: u16) -> Option<Pending<Answer>> {
        if let Ok(Some((channel, out))) = self.usable(number) {
            return Some(channel.begin_closing(out));
        }
        if matches!(self.status, Status::Reconnecting) {
            self.channel(number).0.end(&Error::Closed);
        }
        None
    }

    pub(super) fn drop_channel(&mut self, number: u16) {
        self.close_channel(number);
        self.channel(number).0.has_handle = false;
        self.forget_if_unused(number);
    }

    fn forget_if_unused(&mut self, number: u16) {
        if self.channels.get(&number).is_some_and(ChannelState::is_unused) {
            self.channels.remove(&number);
        }
    }

    /// Returns false if the delivery arrived on an earlier socket, so that its tag is no longer valid.
    #[inline]
    pub(super) fn settle(&mut self, number: u16, epoch: u64, method: &impl Outgoing) -> Result<bool> {
        let is_current = epoch == self.epoch;
        let Some((channel, out)) = self.usable(number)?.filter(|_| is_current) else {
            self.channel(number).0.transaction.record_lost_work();
            return Ok(false);
        };
        channel.transaction.record_work();
        method.encode(number, out);
        Ok(true)
    }

    /// Sends the automatic extensions that are due. Returns how soon to call it again, if any consumer needs that.
    pub(super) fn extend_deliveries(&mut self, now: Instant) -> Option<Duration> {
        if matches!(self.status, Status::Open) && !self.has_unsent_extensions {
            for channel in self.channels.values_mut().filter(|channel| channel.check_open().is_ok()) {
                for (tag, timeout) in channel.extensions.take_due(now) {
                    channel.extend(tag, timeout, &mut self.out);
                    self.has_unsent_extensions = true;
                }
            }
        }
        self.channels.values().filter_map(|channel| channel.extensions.check_interval()).min()
    }

    /// Forgets an auto-delete queue that has lost the last of this connection's consumers.
    pub(super) fn consumer_ended(&mut self, queue: &str) {
        if let Some(topology) = &mut self.topology
            && topology.queues.get(queue).is_some_and(|queue| queue.auto_delete)
            && !self.channels.values().any(|channel| channel.consumes(queue))
        {
            topology.remove_queue(queue);
        }
    }

    pub(super) fn close(&mut self) {
        match self.status {
            Status::Open => {
                ConnectionClose { reply_code: SUCCESS, ..Default::default() }.encode(0, &mut self.out);
                self.status = Status::Closing;
            }
            Status::Reconnecting => self.end(Error::Closed),
            Status::Closing | Status::Closed(_) => {}
        }
    }

    /// Handles the loss of the socket.
    pub(super) fn handle_disconnect(&mut self, error: Error) {
        self.out = Vec::new();
        match self.status {
            Status::Open if self.topology.is_some() => {
                self.status = Status::Reconnecting;
                self.epoch += 1;
                for channel in self.channels.values_mut() {
                    channel.interrupt(&error);
                }
                self.channels.retain(|_, channel| !channel.is_unused());
                self.events.emit(&Event::Disconnected(error));
            }
            Status::Open => {
                self.events.emit(&Event::Disconnected(error.clone()));
                self.end(error);
            }
            Status::Closing => self.end(error),
            Status::Reconnecting | Status::Closed(_) => {}
        }
    }

    pub(super) fn end(&mut self, error: Error) {
        if !matches!(self.status, Status::Closed(_)) {
            for channel in self.channels.values_mut() {
                channel.end(&error);
            }
            self.status = Status::Closed(error);
            self.events = Listeners::default();
        }
    }

    /// Resumes on a new socket, on which the topology has been redeclared except for `refusals`.
    pub(super) fn resume(&mut self, tuning: ConnectionTuneOk, refusals: Vec<Error>) -> Result<()> {
        self.is_connected()?;
        self.status = Status::Open;
        self.tuning = tuning;
        for channel in self.channels.values_mut() {
            channel.reopen(tuning.frame_max as usize, &mut self.out);
        }
        for refusal in refusals {
            self.events.emit(&Event::NotRestored(refusal));
        }
        self.events.emit(&Event::Reconnected);
        Ok(())
    }
}

/// Returns a number that is random enough for unique names and for jitter.
pub(super) fn random() -> u64 {
    RandomState::new().hash_one(())
}
