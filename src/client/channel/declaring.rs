//! Declares, binds, purges and deletes.

use super::Channel;
use crate::{
    amqp::{Method, method::*},
    client::{
        Binding, Error, Exchange, Queue, Result,
        error::short_str,
        state::{Answer, random},
        topology::Topology,
    },
};

/// What the broker says about a queue.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueInfo {
    /// The queue's name, which may have been generated.
    pub name: String,
    /// The messages that are ready. Unacknowledged ones do not count.
    pub messages: u32,
    /// The number of consumers.
    pub consumers: u32,
}

impl Channel {
    /// Creates a queue, or checks that the existing queue of that name is equivalent.
    pub async fn declare_queue(&self, mut queue: Queue) -> Result<QueueInfo> {
        if queue.name.is_empty() && self.shared().with_state(|state| state.topology.is_some()) {
            queue.name = format!("shardmq.gen-{:016x}{:016x}", random(), random());
        }
        let info = queue_info(self.call_with(|_, out| queue.encode(false, self.number(), out)).await?)?;
        self.record(|topology| {
            topology.queues.insert(info.name.clone(), queue);
        });
        Ok(info)
    }

    /// Returns a queue's counts. If the queue does not exist, the broker closes the channel with 404.
    pub async fn inspect_queue(&self, name: &str) -> Result<QueueInfo> {
        queue_info(self.call_with(|_, out| Queue::transient(name).encode(true, self.number(), out)).await?)
    }

    /// Drops a queue's ready messages, and returns how many there were.
    pub async fn purge_queue(&self, name: &str) -> Result<u32> {
        message_count(
            self.call(QueuePurge { queue: short_str("queue name", name)?, nowait: false }, QueuePurgeOk::ID).await?,
        )
    }

    /// Deletes a queue if it exists, and returns the number of messages that it had.
    pub async fn delete_queue(&self, name: &str) -> Result<u32> {
        self.delete_queue_if(name, false, false).await
    }

    /// Deletes a queue only if it has no consumer (`unused`) or no ready message (`empty`). Otherwise the broker
    /// closes the channel with 406.
    pub async fn delete_queue_if(&self, name: &str, unused: bool, empty: bool) -> Result<u32> {
        let delete =
            QueueDelete { queue: short_str("queue name", name)?, if_unused: unused, if_empty: empty, nowait: false };
        let answer = self.call(delete, QueueDeleteOk::ID).await?;
        self.record(|topology| topology.remove_queue(name));
        message_count(answer)
    }

    /// Creates an exchange, or checks that the existing exchange of that name is equivalent.
    pub async fn declare_exchange(&self, exchange: Exchange) -> Result<()> {
        self.call_with(|_, out| exchange.encode(false, self.number(), out)).await?;
        self.record(|topology| topology.add_exchange(exchange));
        Ok(())
    }

    /// Checks that an exchange exists. If it does not, the broker closes the channel with 404.
    pub async fn inspect_exchange(&self, name: &str) -> Result<()> {
        self.call_with(|_, out| Exchange::direct(name).encode(true, self.number(), out)).await.map(drop)
    }

    /// Deletes an exchange, if it exists, with its bindings.
    pub async fn delete_exchange(&self, name: &str) -> Result<()> {
        self.delete_exchange_if(name, false).await
    }

    /// Deletes an exchange only if nothing is bound to it (`unused`). Otherwise the broker closes the channel
    /// with 406.
    pub async fn delete_exchange_if(&self, name: &str, unused: bool) -> Result<()> {
        let delete = ExchangeDelete { exchange: short_str("exchange name", name)?, if_unused: unused, nowait: false };
        self.call(delete, ExchangeDeleteOk::ID).await?;
        self.record(|topology| topology.remove_exchange(name));
        Ok(())
    }

    /// Adds a binding, unless it exists.
    pub async fn bind(&self, binding: Binding) -> Result<()> {
        self.set_binding(binding, true).await
    }

    /// Removes a binding, if it exists.
    pub async fn unbind(&self, binding: Binding) -> Result<()> {
        self.set_binding(binding, false).await
    }

    async fn set_binding(&self, binding: Binding, exists: bool) -> Result<()> {
        self.call_with(|_, out| binding.encode(exists, self.number(), out)).await?;
        self.record(|topology| topology.set_binding(binding, exists));
        Ok(())
    }

    fn record(&self, change: impl FnOnce(&mut Topology)) {
        self.shared().with_state(|state| {
            if let Some(topology) = &mut state.topology {
                change(topology);
            }
        });
    }
}

fn queue_info(answer: Answer) -> Result<QueueInfo> {
    read(answer, |method| {
        let Method::QueueDeclareOk(ok) = method else { return None };
        Some(QueueInfo { name: ok.queue.to_string(), messages: ok.message_count, consumers: ok.consumer_count })
    })
}

fn message_count(answer: Answer) -> Result<u32> {
    read(answer, |method| match method {
        Method::QueuePurgeOk(QueuePurgeOk { message_count })
        | Method::QueueDeleteOk(QueueDeleteOk { message_count }) => Some(message_count),
        _ => None,
    })
}

fn read<T>(answer: Answer, pick: impl FnOnce(Method<'_>) -> Option<T>) -> Result<T> {
    let picked = if let Answer::Method(payload) = answer { Method::decode(&payload).ok().and_then(pick) } else { None };
    picked.ok_or_else(|| Error::Protocol("an answer of the wrong kind".into()))
}
