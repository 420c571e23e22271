//! Starts consumers, fetches single messages, and extends deliveries.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use super::Channel;
use crate::{
    amqp::method::*,
    client::{
        Consume, Consumer, Delivery, Error, Result,
        delivery::DeliveryData,
        error::short_str,
        millis::check_extension,
        state::{Answer, Pending, Subscription, random},
    },
};

/// Requeues the message if a `get` is cancelled after its reply has arrived.
struct Fetch<'a> {
    channel: &'a Channel,
    answer: Pending<Answer>,
}

impl Channel {
    /// Limits how many unacknowledged deliveries each consumer that starts later may have. Without a limit, or
    /// with 0, the broker sends a consumer its whole queue.
    pub async fn set_prefetch(&self, count: u16) -> Result<()> {
        self.set_qos(count, false).await
    }

    /// Limits the unacknowledged deliveries of all the channel's consumers together. A later
    /// [`set_prefetch`](Self::set_prefetch) lifts this.
    pub async fn set_global_prefetch(&self, count: u16) -> Result<()> {
        self.set_qos(count, true).await
    }

    async fn set_qos(&self, prefetch_count: u16, global: bool) -> Result<()> {
        let setting = self.call_with(|channel, out| {
            if global {
                channel.global_prefetch = prefetch_count;
            } else {
                channel.prefetch = prefetch_count;
                channel.global_prefetch = 0;
            }
            Ok(self.write(&BasicQos { prefetch_size: 0, prefetch_count, global }, BasicQosOk::ID, out))
        });
        setting.await.map(drop)
    }

    /// Starts a consumer, given a queue's name or a [`Consume`].
    pub async fn consume(&self, options: impl Into<Consume>) -> Result<Consumer> {
        let mut options = options.into();
        if let Some(timeout) = options.auto_extend {
            check_extension(timeout)?;
        }
        if options.tag.is_empty() {
            options.tag = format!("shardmq-{:016x}", random());
        }
        let freeing = self.shared().wait_for("an earlier consumer's cancel", |state| {
            let (channel, _) = state.channel(self.number());
            if channel.is_freeing_tag(&options.tag) { Ok(None) } else { Ok(Some(())) }
        });
        freeing.await?;
        let is_batch_stale = Arc::default();
        let starting = self.send(|channel, out| {
            if channel.subscriptions.contains_key(options.tag.as_bytes()) {
                return Err(Error::Invalid(format!("the channel already has a consumer '{}'", options.tag)));
            }
            let answer = options.encode(self.number(), out)?;
            let subscription = Subscription {
                options: options.clone(),
                prefetch: channel.prefetch,
                arrived: VecDeque::new(),
                is_batch_stale: Arc::clone(&is_batch_stale),
                waker: None,
                is_cancelling: false,
                has_handle: true,
                end: None,
            };
            channel.subscriptions.insert(options.tag.as_bytes().into(), subscription);
            if let Some(timeout) = options.auto_extend {
                channel.extensions.add_consumer(timeout);
                self.shared().wake_extender.notify_one();
            }
            Ok(channel.expect(answer))
        });
        let answer = starting.await?;
        // The consumer is created before the wait, so that dropping this future cancels it.
        let consumer = Consumer::new(self.clone(), options, is_batch_stale);
        self.answer(answer).await.map(|_| consumer)
    }

    /// Takes one message if the queue has one ready. A [`consume`](Self::consume) is much faster than many of these.
    pub async fn get(&self, queue: &str) -> Result<Option<Delivery>> {
        let get = BasicGet { queue: short_str("queue name", queue)?, no_ack: false };
        let answer = self.send(|channel, out| Ok(channel.expect(self.write(&get, BasicGetOk::ID, out)))).await?;
        let mut fetch = Fetch { channel: self, answer };
        Ok(match self.answer(&mut fetch.answer).await? {
            Answer::Message(data) => Some(Delivery { data, channel: self.clone() }),
            Answer::Method(_) => None,
        })
    }

    /// Puts all the channel's unacknowledged deliveries back in their queues. Do not settle those afterwards, nor
    /// any that a consumer had received before.
    pub async fn recover(&self) -> Result<()> {
        self.call(BasicRecover { requeue: true }, BasicRecoverOk::ID).await.map(drop)
    }

    /// Returns whether the broker still held the delivery.
    pub(in crate::client) async fn extend(&self, delivery: &DeliveryData, timeout: Duration) -> Result<bool> {
        let (is_current, confirm) = self.shared().with_state(|state| {
            let (is_current, can_extend) = (state.epoch == delivery.epoch, state.can_extend);
            match state.usable(self.number())? {
                Some((channel, out)) if is_current && can_extend => {
                    channel.enable_confirms(out)?;
                    Ok((true, channel.extend(delivery.tag, timeout, out)))
                }
                usable => Ok::<_, Error>((is_current && usable.is_some(), None)),
            }
        })?;
        let Some(confirm) = confirm else { return Ok(is_current) };
        match self.shared().with_timeout("the confirm", async { confirm.await.unwrap_or(Err(Error::Closed)) }).await {
            Ok(()) => Ok(true),
            Err(Error::Nacked) => Ok(false),
            Err(_) if self.shared().with_state(|state| state.epoch != delivery.epoch) => Ok(false),
            Err(error) => Err(error),
        }
    }
}

impl Drop for Fetch<'_> {
    fn drop(&mut self) {
        self.answer.close();
        if let Ok(Ok(Answer::Message(data))) = self.answer.try_recv() {
            // If this fails the channel is closed, which requeues the message too.
            let _ = Delivery { data, channel: self.channel.clone() }.requeue();
        }
    }
}
