//! Which publishes of a channel the broker has yet to confirm.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, RandomState},
};

use tokio::sync::oneshot;

use crate::client::{Error, Result};

/// A reply that has not arrived yet.
pub(in crate::client) type Pending<T> = oneshot::Receiver<Result<T>>;

#[derive(Default)]
pub(in crate::client) struct Confirms {
    /// The publishes from the oldest unconfirmed one on. `None` marks one that was confirmed out of order.
    waiting: VecDeque<Option<Unconfirmed>>,
    /// `done` counts the publishes before `waiting` on this socket, and `earlier` those on all earlier sockets.
    done: u64,
    earlier: u64,
    /// The first failure that `wait_for_confirms` has not yet reported.
    pub(in crate::client) failure: Option<Error>,
    hasher: RandomState,
}

struct Unconfirmed {
    sender: oneshot::Sender<Result<()>>,
    /// For a mandatory message, these are the hashes of its identity and of its properties.
    fingerprint: Option<(u64, u64)>,
    was_returned: bool,
}

impl Confirms {
    /// Returns the number of publishes, over all sockets.
    pub(in crate::client) fn published(&self) -> u64 {
        self.settled() + self.waiting.len() as u64
    }

    /// Returns the count up to which every publish has been confirmed or has failed.
    pub(in crate::client) fn settled(&self) -> u64 {
        self.earlier + self.done
    }

    /// `mandatory` is the identity and the properties of a message that may be returned.
    #[inline]
    pub(in crate::client) fn add(&mut self, mandatory: Option<([&[u8]; 3], &[u8])>) -> Pending<()> {
        let (sender, receiver) = oneshot::channel();
        let fingerprint = mandatory.map(|(identity, properties)| self.fingerprint(identity, properties));
        self.waiting.push_back(Some(Unconfirmed { sender, fingerprint, was_returned: false }));
        receiver
    }

    /// Matches a `basic.return` to a publish. A return has no sequence number, but it precedes its confirm, so it
    /// belongs to the oldest matching message. The broker may have changed the properties, so they only break ties.
    pub(super) fn record_return(&mut self, identity: [&[u8]; 3], properties: &[u8]) {
        let (loose, exact) = self.fingerprint(identity, properties);
        let find = |is_match: &dyn Fn((u64, u64)) -> bool| {
            let is_candidate = |it: &Unconfirmed| !it.was_returned && it.fingerprint.is_some_and(is_match);
            self.waiting.iter().position(|slot| slot.as_ref().is_some_and(is_candidate))
        };
        let index = find(&|it| it == (loose, exact)).or_else(|| find(&|it| it.0 == loose));
        if let Some(returned) = index.and_then(|index| self.waiting[index].as_mut()) {
            returned.was_returned = true;
        }
    }

    pub(super) fn settle(&mut self, tag: u64, multiple: bool, is_ack: bool) -> Result<()> {
        let end = if multiple && tag == 0 { self.waiting.len() as u64 } else { tag.saturating_sub(self.done) };
        if end > self.waiting.len() as u64 {
            return Err(Error::Protocol(format!("a confirm of publish {tag}, which was never sent")));
        }
        let start = if multiple { 0 } else { end.saturating_sub(1) };
        for index in start..end {
            self.answer(index as usize, if is_ack { Ok(()) } else { Err(Error::Nacked) });
        }
        while let Some(None) = self.waiting.front() {
            self.waiting.pop_front();
            self.done += 1;
        }
        Ok(())
    }

    /// Fails every unconfirmed publish. Sequence numbers restart on the next socket.
    pub(super) fn fail_all(&mut self, error: &Error) {
        for index in 0..self.waiting.len() {
            self.answer(index, Err(error.clone()));
        }
        self.earlier = self.published();
        self.done = 0;
        self.waiting.clear();
    }

    fn answer(&mut self, index: usize, result: Result<()>) {
        let Some(Unconfirmed { sender, was_returned, .. }) = self.waiting[index].take() else { return };
        let result = if was_returned { Err(Error::Unroutable) } else { result };
        if let Err(error) = &result {
            self.failure.get_or_insert_with(|| error.clone());
        }
        // The program may have dropped the confirmation.
        let _ = sender.send(result);
    }

    fn fingerprint(&self, identity: [&[u8]; 3], properties: &[u8]) -> (u64, u64) {
        (self.hasher.hash_one(identity), self.hasher.hash_one(properties))
    }
}
