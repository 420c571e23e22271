//! Which publishes of a channel the broker has yet to confirm.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, RandomState},
};

use tokio::sync::oneshot;

use crate::client::{Error, Result};

/// An answer that is on its way.
pub(in crate::client) type Pending<T> = oneshot::Receiver<Result<T>>;

#[derive(Default)]
pub(in crate::client) struct Confirms {
    /// From the oldest unconfirmed publish on. Those confirmed out of order are None.
    waiting: VecDeque<Option<Unconfirmed>>,
    /// How many came before `waiting` on this socket, and how many on all earlier sockets.
    done: u64,
    earlier: u64,
    /// The first failure that no batch has reported.
    pub(in crate::client) failure: Option<Error>,
    hasher: RandomState,
}

struct Unconfirmed {
    sender: oneshot::Sender<Result<()>>,
    /// Of a mandatory message: a hash without its properties, and one with them.
    fingerprint: Option<(u64, u64)>,
    was_returned: bool,
}

impl Confirms {
    /// Counts over all sockets.
    pub(in crate::client) fn published(&self) -> u64 {
        self.settled() + self.waiting.len() as u64
    }

    /// All publishes up to this count have their answer.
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

    /// A return has no number. It comes before its confirm, so it is that of the oldest such message. The broker
    /// may have changed the properties, which therefore only break ties.
    pub(super) fn note_return(&mut self, identity: [&[u8]; 3], properties: &[u8]) {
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
        for index in if multiple { 0 } else { end.saturating_sub(1) }..end {
            self.answer(index as usize, if is_ack { Ok(()) } else { Err(Error::Nacked) });
        }
        while self.waiting.pop_front_if(|slot| slot.is_none()).is_some() {
            self.done += 1;
        }
        Ok(())
    }

    /// Numbering starts again on the next socket.
    pub(super) fn fail_all(&mut self, error: &Error) {
        (0..self.waiting.len()).for_each(|index| self.answer(index, Err(error.clone())));
        (self.earlier, self.done) = (self.published(), 0);
        self.waiting.clear();
    }

    fn answer(&mut self, index: usize, result: Result<()>) {
        let Some(Unconfirmed { sender, was_returned, .. }) = self.waiting[index].take() else { return };
        let result = if was_returned { Err(Error::Unroutable) } else { result };
        if let Err(error) = &result {
            self.failure.get_or_insert_with(|| error.clone());
        }
        // The program need not keep a confirmation.
        let _ = sender.send(result);
    }

    fn fingerprint(&self, identity: [&[u8]; 3], properties: &[u8]) -> (u64, u64) {
        (self.hasher.hash_one(identity), self.hasher.hash_one(properties))
    }
}
