//! The flume channels that carry batches to the shards.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use flume::r#async::RecvFut;

/// Sends to any shard, from any thread. Batches from one sender arrive in order.
///
/// A send never waits, because shards that wait on each other deadlock: the sender bounds what is in
/// flight. Waking a sleeping executor takes a global lock, so send batches, not single items.
pub struct Mesh<Batch> {
    senders: Arc<[flume::Sender<Batch>]>,
}

/// One shard's end of the [`Mesh`].
pub struct Inbox<Batch: 'static> {
    receiver: flume::Receiver<Batch>,
    /// A future that flume has woken is never reused. Each poll would add it to flume's waiters once more, and a batch
    /// that arrived just before that would wake nobody.
    wait: Option<RecvFut<'static, Batch>>,
    /// flume cannot wait without receiving, so the batch that ended a wait is kept here.
    taken: Option<Batch>,
}

impl<Batch: 'static> Mesh<Batch> {
    pub fn new(shard_count: usize) -> (Self, Vec<Inbox<Batch>>) {
        let (mesh, inboxes, _) = Self::with_extra_receiver(shard_count);
        (mesh, inboxes)
    }

    /// Also returns a receiver for the address after the last shard, which belongs to a thread that is not a shard.
    pub fn with_extra_receiver(shard_count: usize) -> (Self, Vec<Inbox<Batch>>, flume::Receiver<Batch>) {
        let (mut senders, inboxes): (Vec<_>, Vec<_>) = (0..shard_count)
            .map(|_| {
                let (sender, receiver) = flume::unbounded();
                (sender, Inbox { receiver, wait: None, taken: None })
            })
            .unzip();
        let (sender, receiver) = flume::unbounded();
        senders.push(sender);
        (Self { senders: senders.into() }, inboxes, receiver)
    }

    pub fn shard_count(&self) -> usize {
        self.senders.len() - 1
    }

    /// A shard that has stopped drops what it is sent.
    pub fn send(&self, shard: usize, batch: Batch) {
        let _ = self.senders[shard].send(batch);
    }
}

impl<Batch> Clone for Mesh<Batch> {
    fn clone(&self) -> Self {
        Self { senders: self.senders.clone() }
    }
}

impl<Batch> Inbox<Batch> {
    pub fn take(&mut self) -> Option<Batch> {
        let batch = self.taken.take().or_else(|| self.receiver.try_recv().ok())?;
        self.wait = None;
        Some(batch)
    }

    pub(crate) fn has_batch(&mut self, context: &mut Context<'_>) -> bool {
        if self.taken.is_none() {
            let wait = self.wait.get_or_insert_with(|| self.receiver.clone().into_recv_async());
            if let Poll::Ready(batch) = Pin::new(wait).poll(context) {
                self.taken = batch.ok();
                self.wait = None;
            }
        }
        self.taken.is_some()
    }
}

#[cfg(test)]
mod tests {
    use std::{
        sync::atomic::{AtomicUsize, Ordering::Relaxed},
        task::{Wake, Waker},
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
    fn each_batch_wakes_once_however_often_the_shard_has_slept() {
        let ((mesh, mut inboxes), wakes) = (Mesh::new(1), Arc::new(WakeCount::default()));
        let waker = Waker::from(wakes.clone());
        for batch in 1..=3 {
            assert!((0..100).all(|_| !inboxes[0].has_batch(&mut Context::from_waker(&waker))));
            mesh.send(0, batch);
            assert_eq!((inboxes[0].take(), wakes.0.load(Relaxed)), (Some(batch), batch));
        }
    }
}
