//! The client for programs without async. A connection has one background thread.
//!
//! Do not use these types inside a tokio runtime.
//!
//! ```
//! use shardmq::client::{Message, Queue, blocking::Connection};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let broker = shardmq::EmbeddedBroker::start()?;
//! # let url = &broker.url();
//! let channel = Connection::open(url)?.channel()?;
//! channel.declare_queue(Queue::durable("jobs"))?;
//! channel.publish_confirmed(Message::to_queue("jobs", "resize cat.png").persistent())?;
//!
//! for job in channel.consume("jobs")?.take(1) {
//!     let job = job?;
//!     println!("{}", job.text());
//!     job.ack()?;
//! }
//! channel.close()?;
//! # Ok(())
//! # }
//! ```

use std::{sync::Arc, time::Duration};

use tokio::runtime::{Builder, Runtime};

use super::{
    Binding, ConnectionFactory, Consume, Delivery, Error, Event, Exchange, Listener, Message, Queue, QueueInfo,
    Received, Result,
};

/// The blocking form of [`super::Connection`]. [`close`](Self::close) it, or the last messages may stay unsent.
#[derive(Debug, Clone)]
pub struct Connection {
    inner: super::Connection,
    runtime: Arc<Runtime>,
}

/// The blocking form of [`super::Channel`].
#[derive(Debug, Clone)]
pub struct Channel {
    inner: super::Channel,
    runtime: Arc<Runtime>,
}

/// The blocking form of [`super::Consumer`], and an iterator over its deliveries.
#[derive(Debug)]
pub struct Consumer {
    inner: super::Consumer,
    runtime: Arc<Runtime>,
}

macro_rules! forward {
    ($owner:ident: $(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        #[doc = concat!("See [`super::", stringify!($owner), "::", stringify!($name), "`].")]
        pub fn $name(&self, $($argument: $type),*) -> Result<$output> {
            self.runtime.block_on(self.inner.$name($($argument),*))
        }
    )*};
}

impl Connection {
    /// Connects to the broker at `url`, which is read by [`ConnectionFactory::from_url`].
    pub fn open(url: &str) -> Result<Self> {
        Self::connect(&ConnectionFactory::from_url(url)?)
    }

    /// Connects with these settings.
    pub fn connect(factory: &ConnectionFactory) -> Result<Self> {
        let runtime = Builder::new_multi_thread().worker_threads(1).thread_name("shardmq-client").enable_all().build();
        let runtime = runtime.map_err(|error| Error::Invalid(format!("cannot start the client's thread: {error}")))?;
        Ok(Self { inner: runtime.block_on(factory.connect())?, runtime: Arc::new(runtime) })
    }

    /// Opens a channel.
    pub fn channel(&self) -> Result<Channel> {
        Ok(Channel { inner: self.runtime.block_on(self.inner.channel())?, runtime: self.runtime.clone() })
    }

    /// See [`super::Connection::events`]. Read them with [`Listener::try_next`].
    pub fn events(&self) -> Listener<Event> {
        self.inner.events()
    }

    /// Waits for any future of the async client, such as [`Delivery::reply`], [`Delivery::extend`] or a call of an
    /// [`RpcClient`](super::RpcClient) made on [`as_async`](Self::as_async).
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime.block_on(future)
    }

    /// The async connection behind this one.
    pub fn as_async(&self) -> &super::Connection {
        &self.inner
    }

    forward! { Connection: fn close() -> (); }
}

impl Channel {
    /// Queues a message for sending; see [`super::Channel::publish`]. [`wait_for_confirms`](Self::wait_for_confirms)
    /// tells whether it arrived.
    pub fn publish(&self, message: Message<'_>) -> Result<()> {
        self.runtime.block_on(self.inner.publish(message)).map(drop)
    }

    /// See [`super::Channel::consume`].
    pub fn consume(&self, options: impl Into<Consume>) -> Result<Consumer> {
        Ok(Consumer { inner: self.runtime.block_on(self.inner.consume(options))?, runtime: self.runtime.clone() })
    }

    /// See [`super::Channel::returns`]. Read them with [`Listener::try_next`].
    pub fn returns(&self) -> Listener<Received> {
        self.inner.returns()
    }

    forward! { Channel:
        fn declare_queue(queue: Queue) -> QueueInfo;
        fn inspect_queue(name: &str) -> QueueInfo;
        fn purge_queue(name: &str) -> u32;
        fn delete_queue(name: &str) -> u32;
        fn delete_queue_if(name: &str, unused: bool, empty: bool) -> u32;
        fn declare_exchange(exchange: Exchange) -> ();
        fn inspect_exchange(name: &str) -> ();
        fn delete_exchange(name: &str) -> ();
        fn delete_exchange_if(name: &str, unused: bool) -> ();
        fn bind(binding: Binding) -> ();
        fn unbind(binding: Binding) -> ();
        fn publish_confirmed(message: Message<'_>) -> ();
        fn enable_confirms() -> ();
        fn enable_republishing() -> ();
        fn wait_for_confirms() -> ();
        fn enable_transactions() -> ();
        fn commit() -> ();
        fn rollback() -> ();
        fn set_prefetch(count: u16) -> ();
        fn set_global_prefetch(count: u16) -> ();
        fn get(queue: &str) -> Option<Delivery>;
        fn recover() -> ();
        fn close() -> ();
    }
}

impl Consumer {
    /// See [`super::Consumer::next_within`].
    pub fn next_within(&mut self, limit: Duration) -> Result<Option<Delivery>> {
        self.runtime.block_on(self.inner.next_within(limit))
    }

    /// See [`super::Consumer::cancel`].
    pub fn cancel(&mut self) -> Result<()> {
        self.runtime.block_on(self.inner.cancel())
    }
}

impl Iterator for Consumer {
    type Item = Result<Delivery>;

    fn next(&mut self) -> Option<Result<Delivery>> {
        self.runtime.block_on(self.inner.next())
    }
}
