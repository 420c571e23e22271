//! The flume channels that carry batches to the shards.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use flume::r#async::RecvStream;
use futures_lite::Stream;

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
    stream: RecvStream<'static, Batch>,
    /// flume cannot wait without taking, so the batch that ended a wait is kept here.
    taken: Option<Batch>,
}

impl<Batch: 'static> Mesh<Batch> {
    pub fn new(shard_count: usize) -> (Self, Vec<Inbox<Batch>>) {
        let (mesh, inboxes, _) = Self::with_outsider(shard_count);
        (mesh, inboxes)
    }

    /// Gives also what is sent to the address after the last shard, for a thread that is no shard.
    pub fn with_outsider(shard_count: usize) -> (Self, Vec<Inbox<Batch>>, flume::Receiver<Batch>) {
        let (mut senders, inboxes): (Vec<_>, Vec<_>) = (0..shard_count)
            .map(|_| {
                let (sender, receiver) = flume::unbounded();
                (sender, Inbox { stream: receiver.clone().into_stream(), receiver, taken: None })
            })
            .unzip();
        let (sender, outsider) = flume::unbounded();
        senders.push(sender);
        (Self { senders: senders.into() }, inboxes, outsider)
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
        self.taken.take().or_else(|| self.receiver.try_recv().ok())
    }

    pub(crate) fn has_batch(&mut self, context: &mut Context<'_>) -> bool {
        if self.taken.is_none()
            && let Poll::Ready(batch) = Pin::new(&mut self.stream).poll_next(context)
        {
            self.taken = batch;
        }
        self.taken.is_some()
    }
}
