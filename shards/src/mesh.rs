//! The flume channels that carry batches to the shards.

use std::{sync::Arc, task::Waker};

use atomic_waker::AtomicWaker;

/// Sends to any shard, from any thread. Batches from one sender arrive in order.
///
/// A send never waits, because shards that wait on each other deadlock: the sender bounds what is in
/// flight. Waking a sleeping shard takes a system call, so send batches, not single items.
pub struct Mesh<Batch> {
    senders: Arc<[(flume::Sender<Batch>, Arc<AtomicWaker>)]>,
}

/// One shard's end of the [`Mesh`].
pub struct Inbox<Batch> {
    receiver: flume::Receiver<Batch>,
    /// This holds a waker only while the shard sleeps, and the first sender takes it.
    sleeper: Arc<AtomicWaker>,
}

impl<Batch> Mesh<Batch> {
    pub fn new(shard_count: usize) -> (Self, Vec<Inbox<Batch>>) {
        let (mesh, inboxes, _) = Self::with_extra_receiver(shard_count);
        (mesh, inboxes)
    }

    /// Also returns a receiver for the address after the last shard, which belongs to a thread that is not a shard.
    pub fn with_extra_receiver(shard_count: usize) -> (Self, Vec<Inbox<Batch>>, flume::Receiver<Batch>) {
        let (senders, mut inboxes): (Vec<_>, Vec<_>) = (0..=shard_count)
            .map(|_| {
                let ((sender, receiver), sleeper) = (flume::unbounded(), Arc::new(AtomicWaker::new()));
                ((sender, sleeper.clone()), Inbox { receiver, sleeper })
            })
            .unzip();
        let extra = inboxes.pop().expect("there is one more inbox than there are shards");
        (Self { senders: senders.into() }, inboxes, extra.receiver)
    }

    pub fn shard_count(&self) -> usize {
        self.senders.len() - 1
    }

    /// A shard that has stopped drops what it is sent.
    pub fn send(&self, shard: usize, batch: Batch) {
        let (sender, sleeper) = &self.senders[shard];
        let _ = sender.send(batch);
        sleeper.wake();
    }
}

impl<Batch> Clone for Mesh<Batch> {
    fn clone(&self) -> Self {
        Self { senders: self.senders.clone() }
    }
}

impl<Batch> Inbox<Batch> {
    pub fn take(&mut self) -> Option<Batch> {
        self.receiver.try_recv().ok()
    }

    /// Has the next batch wake `waker`. Returns false, and arranges nothing, if a batch is here already.
    pub(crate) fn prepare_to_sleep(&self, waker: &Waker) -> bool {
        // The waker comes first, or a batch that arrives between the two steps would wake nobody.
        self.sleeper.register(waker);
        let is_empty = self.receiver.is_empty();
        if !is_empty {
            self.sleeper.take();
        }
        is_empty
    }

    /// Returns whether a batch has come during the sleep.
    pub(crate) fn end_sleep(&self) -> bool {
        self.sleeper.take().is_none()
    }
}

#[cfg(test)]
mod tests {
    use std::{
        sync::atomic::{AtomicUsize, Ordering::Relaxed},
        task::Wake,
    };

    use super::*;

    #[derive(Default)]
    struct WakeCount(AtomicUsize);

    impl Wake for WakeCount {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    #[test]
    fn only_the_first_batch_of_a_sleep_wakes_the_shard() {
        let ((mesh, mut inboxes), wakes) = (Mesh::new(1), Arc::new(WakeCount::default()));
        let (inbox, waker) = (&mut inboxes[0], Waker::from(wakes.clone()));
        assert!(inbox.prepare_to_sleep(&waker) && !inbox.end_sleep());
        mesh.send(0, 1);
        assert!(!inbox.prepare_to_sleep(&waker));
        mesh.send(0, 2);
        assert_eq!((inbox.take(), inbox.take(), wakes.0.load(Relaxed)), (Some(1), Some(2), 0));

        assert!(inbox.prepare_to_sleep(&waker));
        mesh.send(0, 3);
        mesh.send(0, 4);
        assert!(inbox.end_sleep());
        assert_eq!(wakes.0.load(Relaxed), 1);
    }
}
