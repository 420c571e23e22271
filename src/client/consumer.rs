//! Three ways to take a queue's messages: as a stream, by pulling with a time-out, and with a callback.

use std::{
    collections::VecDeque,
    fmt,
    future::poll_fn,
    mem, panic,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll},
    time::Duration,
};

use futures_core::Stream;
use tokio::{
    sync::oneshot,
    task::{JoinError, JoinHandle, JoinSet},
};

use super::{
    Channel, Consume, Delivery, Error, Result,
    delivery::DeliveryData,
    state::{Answer, Pending, State},
};

/// A subscription to a queue, and a [`Stream`] of its deliveries.
///
/// It ends after [`cancel`](Self::cancel), or when this program closes the channel. If the broker cancels it or the
/// connection is lost for good, the last item is the error. Dropping it cancels it, and requeues the deliveries that it
/// had not yet yielded.
pub struct Consumer {
    channel: Channel,
    options: Consume,
    /// Deliveries are taken from the connection in batches, to avoid locking for each one.
    batch: VecDeque<DeliveryData>,
    /// This is set when the broker has requeued `batch`. Yielding those deliveries would get them handled twice.
    is_batch_stale: Arc<AtomicBool>,
    has_ended: bool,
}

/// A task that runs a callback on a consumer's deliveries; see [`Consumer::spawn`].
///
/// Awaiting it gives the first error, or `Ok` once the consumer has ended. Dropping it stops it in the background.
#[derive(Debug)]
#[must_use = "dropping a worker stops it"]
pub struct Worker<E> {
    task: JoinHandle<Result<(), E>>,
    stop: Option<oneshot::Sender<()>>,
}

impl Consumer {
    pub(super) fn new(channel: Channel, options: Consume, is_batch_stale: Arc<AtomicBool>) -> Self {
        Self { channel, options, batch: VecDeque::new(), is_batch_stale, has_ended: false }
    }

    /// Waits for the next delivery. Cancelling the wait loses no delivery.
    #[inline]
    pub async fn next(&mut self) -> Option<Result<Delivery>> {
        poll_fn(|context| self.poll(context)).await
    }

    /// Waits for the next delivery, and returns `None` if none arrives within `limit`. It fails once the consumer has
    /// ended.
    pub async fn next_within(&mut self, limit: Duration) -> Result<Option<Delivery>> {
        match tokio::time::timeout(limit, self.next()).await {
            Ok(next) => next.unwrap_or(Err(Error::Closed)).map(Some),
            Err(_) => Ok(None),
        }
    }

    /// Stops further deliveries. Those that were already on their way are still handed out.
    pub async fn cancel(&mut self) -> Result<()> {
        match self.channel.shared().with_state(|state| self.begin_cancelling(state)) {
            Some(answer) => self.channel.answer(answer).await.map(drop),
            None => Ok(()),
        }
    }

    /// Calls `handler` for each delivery, in tasks of its own and at most `concurrency` at a time. A slow handler
    /// holds up nothing else on the connection. With a concurrency of 1, deliveries are handled in order.
    ///
    /// The handler settles its delivery. If one fails or panics, the consumer is cancelled, the other handlers
    /// finish, and the [`Worker`] gives that error or panic.
    ///
    /// ```
    /// # use shardmq::client::{Connection, Error, Queue};
    /// # #[tokio::main]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let broker = shardmq::EmbeddedBroker::start()?;
    /// # let channel = Connection::open(&broker.url()).await?.channel().await?;
    /// # channel.declare_queue(Queue::durable("jobs")).await?;
    /// channel.set_prefetch(16).await?;
    /// let worker = channel.consume("jobs").await?.spawn(8, |job| async move {
    ///     println!("{}", job.text());
    ///     job.ack()?;
    ///     Ok::<_, Error>(())
    /// });
    /// worker.stop().await?;
    /// # Ok(())
    /// # }
    /// ```
    pub fn spawn<Handling, E>(
        mut self,
        concurrency: usize,
        mut handler: impl FnMut(Delivery) -> Handling + Send + 'static,
    ) -> Worker<E>
    where
        Handling: Future<Output = Result<(), E>> + Send + 'static,
        E: From<Error> + Send + 'static,
    {
        let (stop, mut stopped) = oneshot::channel();
        let task = tokio::spawn(async move {
            let mut running = JoinSet::new();
            let mut outcome = loop {
                tokio::select! {
                    biased;
                    _ = &mut stopped => break Ok(Ok(())),
                    Some(handled) = running.join_next() => if !matches!(handled, Ok(Ok(()))) { break handled },
                    next = self.next(), if running.len() < concurrency.max(1) => match next {
                        Some(Ok(delivery)) => {
                            running.spawn(handler(delivery));
                        }
                        Some(Err(error)) => break Ok(Err(error.into())),
                        None => break Ok(Ok(())),
                    },
                }
            };
            drop(self);
            while let Some(handled) = running.join_next().await {
                if matches!(outcome, Ok(Ok(()))) {
                    outcome = handled;
                }
            }
            unless_panicked(outcome)
        });
        Worker { task, stop: Some(stop) }
    }

    #[inline]
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Delivery>>> {
        if self.is_batch_stale.load(Ordering::Relaxed) {
            self.batch.clear();
        }
        if self.batch.is_empty() && !self.has_ended {
            let end = self.channel.shared().with_state(|state| {
                let subscription =
                    state.channel(self.channel.number()).0.subscriptions.get_mut(self.options.tag.as_bytes());
                let subscription = subscription.expect("a subscription outlasts its handle");
                mem::swap(&mut self.batch, &mut subscription.arrived);
                self.is_batch_stale.store(false, Ordering::Relaxed);
                subscription.waker = self.batch.is_empty().then(|| context.waker().clone());
                subscription.end.clone().filter(|_| self.batch.is_empty())
            });
            if let Some(end) = end {
                self.has_ended = true;
                return Poll::Ready(end.err().map(Err));
            }
        }
        match self.batch.pop_front() {
            Some(data) => Poll::Ready(Some(Ok(Delivery { data, channel: self.channel.clone() }))),
            None if self.has_ended => Poll::Ready(None),
            None => Poll::Pending,
        }
    }

    fn begin_cancelling(&self, state: &mut State) -> Option<Pending<Answer>> {
        let (number, tag) = (self.channel.number(), &self.options.tag);
        let answer = match state.usable(number) {
            Ok(Some((channel, out))) => channel.cancel(tag, out),
            _ => {
                state.channel(number).0.end_subscription(tag.as_bytes(), Ok(()));
                None
            }
        };
        state.consumer_ended(&self.options.queue);
        answer
    }
}

impl Stream for Consumer {
    type Item = Result<Delivery>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.poll(context)
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        let (mut unseen, tag) = (mem::take(&mut self.batch), self.options.tag.as_bytes());
        self.channel.shared().with_state(|state| {
            self.begin_cancelling(state);
            let (epoch, is_connected) = (state.epoch, state.is_connected().unwrap_or(false));
            let (channel, out) = state.channel(self.channel.number());
            let Some(subscription) = channel.subscriptions.get_mut(tag) else { return };
            subscription.has_handle = false;
            unseen.append(&mut subscription.arrived);
            if subscription.end.is_some() {
                channel.subscriptions.remove(tag);
            }
            for delivery in &unseen {
                if is_connected && delivery.epoch == epoch {
                    channel.requeue(delivery, out);
                }
            }
        });
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Consumer").field(&self.options).finish()
    }
}

impl<E: From<Error>> Worker<E> {
    /// Cancels the consumer, and waits for the handlers that are running.
    pub async fn stop(mut self) -> Result<(), E> {
        self.stop = None;
        self.await
    }
}

impl<E: From<Error>> Future for Worker<E> {
    type Output = Result<(), E>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.task).poll(context).map(unless_panicked)
    }
}

fn unless_panicked<E: From<Error>>(joined: Result<Result<(), E>, JoinError>) -> Result<(), E> {
    joined.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(payload) => panic::resume_unwind(payload),
        Err(_) => Err(Error::Closed.into()),
    })
}
