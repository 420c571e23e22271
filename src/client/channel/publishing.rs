//! Publishes, with confirms or in transactions.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::time::{Sleep, sleep};

use super::Channel;
use crate::{
    amqp::method::*,
    client::{
        Error, Listener, Message, Received, Result,
        state::{Pending, Republisher, State, Transaction},
    },
};

/// The publisher confirm for one message. Await it, or drop it.
///
/// It fails with [`Error::Nacked`] or [`Error::Unroutable`], or with the cause if the channel or connection ends
/// first. On a channel without [confirms](Channel::enable_confirms) it is [`Error::Invalid`].
#[derive(Debug)]
pub struct Confirmation {
    answer: Option<Pending<()>>,
    timeout: Duration,
    /// The timer starts on the first poll, so that a dropped confirmation costs no timer.
    timer: Option<Pin<Box<Sleep>>>,
}

impl Channel {
    /// Queues a message for sending. It waits only while the output buffer is full, the connection is down, or
    /// [republishing](Self::enable_republishing) has no room.
    ///
    /// Only a confirm says that the broker has the message. There are three ways to get one:
    ///
    /// ```
    /// # use shardmq::client::{Connection, Message, Queue};
    /// # #[tokio::main]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let broker = shardmq::EmbeddedBroker::start()?;
    /// # let channel = Connection::open(&broker.url()).await?.channel().await?;
    /// # channel.declare_queue(Queue::durable("jobs")).await?;
    /// let message = Message::to_queue("jobs", "hello").persistent();
    ///
    /// // Wait for each.
    /// channel.publish_confirmed(message).await?;
    ///
    /// // Wait for a batch.
    /// channel.enable_confirms().await?;
    /// for _ in 0..100 {
    ///     channel.publish(message).await?;
    /// }
    /// channel.wait_for_confirms().await?;
    ///
    /// // Keep a future for each, and go on.
    /// let confirmation = channel.publish(message).await?;
    /// confirmation.await?;
    /// # assert_eq!(channel.inspect_queue("jobs").await?.messages, 102);
    /// # Ok(())
    /// # }
    /// ```
    #[inline]
    pub async fn publish(&self, message: Message<'_>) -> Result<Confirmation> {
        let attempt = |state: &mut State| self.try_publish(&message, state);
        let answer = match self.shared().with_state(attempt)? {
            Some(answer) => answer,
            // The slow path is boxed, so that the future stays small in the usual case.
            None => Box::pin(self.shared().wait_for("the broker to take publishes", attempt)).await?,
        };
        Ok(Confirmation { answer, timeout: self.shared().timeout, timer: None })
    }

    #[inline]
    fn try_publish(&self, message: &Message<'_>, state: &mut State) -> Result<Option<Option<Pending<()>>>> {
        let (has_room, frame_max) = (state.has_room(), state.tuning.frame_max as usize);
        let Some((channel, out)) = state.usable(self.number())?.filter(|_| has_room) else { return Ok(None) };
        let start = out.len();
        let properties = match channel.confirms.as_mut().and_then(|confirms| confirms.republisher.as_mut()) {
            Some(republisher) if !republisher.has_room() => return Ok(None),
            Some(republisher) if !message.has_id() => {
                message.message_id(&republisher.next_id()).encode(self.number(), frame_max, out)?
            }
            _ => message.encode(self.number(), frame_max, out)?,
        };
        channel.transaction.record_work();
        let mandatory = message.is_mandatory.then(|| (message.identity(), &out[properties]));
        Ok(Some(channel.confirms.as_mut().map(|confirms| confirms.add(&out[start..], mandatory))))
    }

    /// Publishes, and waits until the broker has the message. It turns confirms on.
    pub async fn publish_confirmed(&self, message: Message<'_>) -> Result<()> {
        self.enable_confirms().await?;
        self.publish(message).await?.await
    }

    /// Has the broker confirm every later publish on this channel.
    pub async fn enable_confirms(&self) -> Result<()> {
        self.send(|channel, out| channel.enable_confirms(out).map(drop)).await
    }

    /// After a reconnect, publishes this channel's unconfirmed messages again, in order and before any new one. Their
    /// confirmations stay pending meanwhile. It turns confirms on, and needs a connection that
    /// [reconnects](crate::client::ConnectionFactory::reconnect).
    ///
    /// The broker may already have some of those messages. A queue drops the duplicates if its
    /// [`dedup_window`](crate::client::Queue::dedup_window) is longer than the outage, so a message that has no id
    /// is given a unique one.
    ///
    /// The channel keeps a copy of each later message until its confirm. A publish waits while those take 16 MiB.
    pub async fn enable_republishing(&self) -> Result<()> {
        if self.shared().with_state(|state| state.topology.is_none()) {
            return Err(Error::Invalid("republishing needs a connection with ConnectionFactory::reconnect".into()));
        }
        let enabling = self.send(|channel, out| {
            channel.enable_confirms(out)?.republisher.get_or_insert_with(Republisher::new);
            Ok(())
        });
        enabling.await
    }

    /// Waits for the confirms of all publishes so far. It fails if any has failed since the last call.
    pub async fn wait_for_confirms(&self) -> Result<()> {
        let mut published = None;
        let waiting = self.shared().wait_for("the confirms", |state| {
            let confirms = state.channel(self.number()).0.confirms.as_mut().ok_or_else(confirms_are_off)?;
            let target = *published.get_or_insert(confirms.published());
            if confirms.settled() < target {
                return Ok(None);
            }
            match confirms.failure.take() {
                Some(error) => Err(error),
                None => Ok(Some(())),
            }
        });
        waiting.await
    }

    /// Listens for the [mandatory](Message::mandatory) messages that reached no queue.
    pub fn returns(&self) -> Listener<Received> {
        self.shared().with_state(|state| {
            let channel = state.channel(self.number()).0;
            channel.returns.add(channel.check_open().is_ok())
        })
    }

    /// From now on, this channel's publishes and settlements take effect only at a [`commit`](Self::commit).
    pub async fn enable_transactions(&self) -> Result<()> {
        let selecting = self.call_with(|channel, out| {
            if channel.confirms.is_some() {
                return Err(Error::Invalid("a channel cannot have both confirms and transactions".into()));
            }
            if channel.transaction == Transaction::Off {
                channel.transaction = Transaction::Empty;
            }
            Ok(self.write(&TxSelect {}, TxSelectOk::ID, out))
        });
        selecting.await.map(drop)
    }

    /// Makes the transaction take effect, and starts the next. If the connection has broken since it began, it is
    /// rolled back and this fails.
    pub async fn commit(&self) -> Result<()> {
        match self.end_transaction(true).await? {
            Transaction::Lost => {
                Err(Error::lost(std::io::Error::other("the transaction was cut short, and is rolled back")))
            }
            _ => Ok(()),
        }
    }

    /// Discards the transaction's publishes and settlements, and starts the next. The deliveries that it had settled
    /// stay unacknowledged until [`recover`](Self::recover) is called or the channel closes.
    pub async fn rollback(&self) -> Result<()> {
        self.end_transaction(false).await.map(drop)
    }

    async fn end_transaction(&self, commits: bool) -> Result<Transaction> {
        let mut ended = Transaction::Off;
        let ending = self.call_with(|channel, out| {
            ended = channel.transaction;
            if ended == Transaction::Off {
                return Err(Error::Invalid("call enable_transactions first".into()));
            }
            channel.transaction = Transaction::Empty;
            if commits && ended != Transaction::Lost {
                Ok(self.write(&TxCommit {}, TxCommitOk::ID, out))
            } else {
                Ok(self.write(&TxRollback {}, TxRollbackOk::ID, out))
            }
        });
        ending.await?;
        Ok(ended)
    }
}

impl Future for Confirmation {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { answer, timeout, timer } = &mut *self;
        if let Poll::Ready(answer) = Pin::new(answer.as_mut().ok_or_else(confirms_are_off)?).poll(context) {
            return Poll::Ready(answer.unwrap_or(Err(Error::Closed)));
        }
        ready!(timer.get_or_insert_with(|| Box::pin(sleep(*timeout))).as_mut().poll(context));
        Poll::Ready(Err(Error::Timeout("the confirm")))
    }
}

fn confirms_are_off() -> Error {
    Error::Invalid("confirms are off; call enable_confirms before publishing".into())
}
