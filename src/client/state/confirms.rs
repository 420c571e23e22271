//! Which publishes of a channel the broker has yet to confirm.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, RandomState},
};

use tokio::sync::oneshot;

use super::republisher::{MessageCopy, Republisher};
use crate::client::{Error, Result};

/// A reply that has not arrived yet.
pub(in crate::client) type Pending<T> = oneshot::Receiver<Result<T>>;

#[derive(Default)]
pub(in crate::client) struct Confirms {
    /// The publishes from the oldest unconfirmed one on. `None` marks one that was confirmed out of order.
    waiting: VecDeque<Option<Unconfirmed>>,
    /// Counts the publishes before `waiting` on this socket.
    done: u64,
    /// Counts the publishes on all sockets. A message that is republished counts once.
    published: u64,
    pub(in crate::client) republisher: Option<Republisher>,
    /// The first failure that `wait_for_confirms` has not yet reported.
    pub(in crate::client) failure: Option<Error>,
    hasher: RandomState,
}

struct Unconfirmed {
    sender: oneshot::Sender<Result<()>>,
    /// For a mandatory message, these are the hashes of its identity and of its properties.
    fingerprint: Option<(u64, u64)>,
    was_returned: bool,
    /// The number of publishes before this one, on all sockets.
    number: u64,
    copy: Option<MessageCopy>,
    /// An extension that fails is no lost message, so `wait_for_confirms` does not report it.
    is_extension: bool,
}

impl Confirms {
    /// Returns the number of publishes, over all sockets.
    pub(in crate::client) fn published(&self) -> u64 {
        self.published
    }

    /// Returns the count up to which every publish has been confirmed or has failed.
    pub(in crate::client) fn settled(&self) -> u64 {
        self.waiting.iter().flatten().next().map_or(self.published, |oldest| oldest.number)
    }

    /// `mandatory` is the identity and the properties of a message that may be returned.
    #[inline]
    pub(in crate::client) fn add(&mut self, frames: &[u8], mandatory: Option<([&[u8]; 3], &[u8])>) -> Pending<()> {
        let fingerprint = mandatory.map(|(identity, properties)| self.fingerprint(identity, properties));
        let copy = self.republisher.as_mut().map(|republisher| republisher.copy(frames));
        let (unconfirmed, confirm) = self.next_publish();
        self.waiting.push_back(Some(Unconfirmed { fingerprint, copy, ..unconfirmed }));
        confirm
    }

    /// An extension has a sequence number like any publish. It is never republished, because its tag would be stale.
    pub(super) fn add_extension(&mut self) -> Pending<()> {
        let (unconfirmed, confirm) = self.next_publish();
        self.waiting.push_back(Some(Unconfirmed { is_extension: true, ..unconfirmed }));
        confirm
    }

    #[inline]
    fn next_publish(&mut self) -> (Unconfirmed, Pending<()>) {
        let ((sender, receiver), number) = (oneshot::channel(), self.published);
        self.published += 1;
        (
            Unconfirmed { sender, fingerprint: None, was_returned: false, number, copy: None, is_extension: false },
            receiver,
        )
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

    /// Fails every unconfirmed publish that will not be republished. Sequence numbers restart on the next socket.
    pub(super) fn interrupt(&mut self, error: &Error, may_republish: bool) {
        for index in 0..self.waiting.len() {
            match &mut self.waiting[index] {
                Some(kept) if may_republish && kept.copy.is_some() => kept.was_returned = false,
                _ => self.answer(index, Err(error.clone())),
            }
        }
        self.waiting.retain(Option::is_some);
        self.done = 0;
    }

    /// Publishes the messages that [`interrupt`](Self::interrupt) has kept, as the first ones of a new socket.
    pub(super) fn republish(&mut self, frame_max: usize, out: &mut Vec<u8>) {
        for index in 0..self.waiting.len() {
            let copy = self.waiting[index].as_ref().and_then(|kept| kept.copy.as_ref());
            let is_sent = copy.is_some_and(|copy| copy.encode(frame_max, out));
            if !is_sent {
                self.answer(index, Err(Error::oversized_properties(frame_max)));
            }
        }
        self.waiting.retain(Option::is_some);
    }

    fn answer(&mut self, index: usize, result: Result<()>) {
        let Some(Unconfirmed { sender, was_returned, copy, is_extension, .. }) = self.waiting[index].take() else {
            return;
        };
        if let (Some(republisher), Some(copy)) = (&mut self.republisher, copy) {
            republisher.release(copy);
        }
        let result = if was_returned { Err(Error::Unroutable) } else { result };
        if let Err(error) = &result
            && !is_extension
        {
            self.failure.get_or_insert_with(|| error.clone());
        }
        // The program may have dropped the confirmation.
        let _ = sender.send(result);
    }

    fn fingerprint(&self, identity: [&[u8]; 3], properties: &[u8]) -> (u64, u64) {
        (self.hasher.hash_one(identity), self.hasher.hash_one(properties))
    }
}
