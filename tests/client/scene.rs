//! A broker, a connection to it, and a queue and an exchange name that no other test uses.

use std::{
    env,
    sync::{Arc, Mutex, Weak},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use shardmq::{
    EmbeddedBroker,
    client::{Channel, Connection, Consumer, Delivery, Message, Queue, blocking},
};

use crate::support::PATIENCE;

/// For a wait that is meant to end with nothing.
pub const MOMENT: Duration = Duration::from_millis(50);

pub struct Scene {
    pub connection: Connection,
    pub channel: Channel,
    /// A durable queue, declared and empty.
    pub queue: String,
    pub site: Site,
}

/// Where a test works. Dropping it removes what has the names that it gave out.
pub struct Site {
    pub url: String,
    names: Mutex<Vec<String>>,
    embedded: Option<Arc<EmbeddedBroker>>,
}

impl Scene {
    pub async fn new() -> Result<Self> {
        Self::at(Site::new()?, |queue| queue).await
    }

    /// This ignores `AMQP_URL`, for the features that only shardmq has. `options` adds them to the queue.
    pub async fn on_shardmq(options: impl FnOnce(Queue) -> Queue) -> Result<Self> {
        Self::at(Site::embedded()?, options).await
    }

    async fn at(site: Site, options: impl FnOnce(Queue) -> Queue) -> Result<Self> {
        let connection = Connection::open(&site.url).await?;
        let channel = connection.channel().await?;
        let queue = channel.declare_queue(options(Queue::durable(site.name()))).await?.name;
        Ok(Self { connection, channel, queue, site })
    }

    /// The queue has the messages "0", "1" and so on.
    pub async fn with_messages(count: usize) -> Result<Self> {
        let scene = Self::new().await?;
        let channel = scene.connection.channel().await?;
        channel.enable_confirms().await?;
        for body in numbers(count) {
            channel.publish(scene.message(&body)).await?;
        }
        channel.wait_for_confirms().await?;
        Ok(scene)
    }

    pub fn message<'a>(&'a self, body: &'a (impl AsRef<[u8]> + ?Sized)) -> Message<'a> {
        Message::to_queue(&self.queue, body)
    }

    pub async fn get(&self) -> Result<Delivery> {
        self.channel.get(&self.queue).await?.context("the queue is empty")
    }

    /// Waits until the queue has this many ready messages, and this many consumers.
    pub async fn reaches(&self, messages: u32, consumers: u32) -> Result<()> {
        let channel = self.connection.channel().await?;
        until(async || {
            let info = channel.inspect_queue(&self.queue).await?;
            Ok((info.messages, info.consumers) == (messages, consumers))
        })
        .await
    }
}

impl Site {
    pub fn new() -> Result<Self> {
        match env::var("AMQP_URL") {
            Ok(url) => Ok(Self { url, names: Mutex::default(), embedded: None }),
            Err(_) => Self::embedded(),
        }
    }

    fn embedded() -> Result<Self> {
        let broker = shared_broker()?;
        Ok(Self { url: broker.url(), names: Mutex::default(), embedded: Some(broker) })
    }

    /// For a queue or an exchange.
    pub fn name(&self) -> String {
        let name = format!("client-test-{:016x}", rand::random::<u64>());
        self.names.lock().unwrap().push(name.clone());
        name
    }

    fn remove_names(&self) -> Result<()> {
        let channel = blocking::Connection::open(&self.url)?.channel()?;
        for name in self.names.lock().unwrap().iter() {
            channel.delete_queue(name)?;
            channel.delete_exchange(name)?;
        }
        Ok(())
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        if self.embedded.is_none() {
            // The blocking client needs a thread that is outside the test's runtime.
            let removal = thread::scope(|scope| scope.spawn(|| self.remove_names()).join());
            assert!(thread::panicking() || matches!(removal, Ok(Ok(()))), "{removal:?}");
        }
    }
}

/// Tests that overlap share it. A static would never be dropped, and so would leave its folder behind.
fn shared_broker() -> Result<Arc<EmbeddedBroker>> {
    static RUNNING: Mutex<Weak<EmbeddedBroker>> = Mutex::new(Weak::new());
    let mut running = RUNNING.lock().unwrap();
    let broker = running.upgrade().map_or_else(|| EmbeddedBroker::start().map(Arc::new), Ok)?;
    *running = Arc::downgrade(&broker);
    Ok(broker)
}

pub fn numbers(count: usize) -> Vec<String> {
    (0..count).map(|number| number.to_string()).collect()
}

/// Turns a hang into a failure.
pub async fn soon<T>(work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.expect("the wait ends")
}

pub async fn until(mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    soon(async {
        while !holds().await? {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
        Ok(())
    })
    .await
}

pub async fn next(consumer: &mut Consumer) -> Result<Delivery> {
    consumer.next_within(PATIENCE).await?.context("no delivery came")
}

/// Empties `queue`, and gives the bodies in order.
pub async fn drain(channel: &Channel, queue: &str) -> Result<Vec<String>> {
    let mut bodies = Vec::new();
    while let Some(delivery) = channel.get(queue).await? {
        bodies.push(delivery.text().into());
        delivery.ack()?;
    }
    Ok(bodies)
}

/// Fails unless the result is an error that fits the pattern.
macro_rules! assert_fails {
    ($result:expr, $error:pat $(if $guard:expr)?) => {
        match $result {
            Err($error) $(if $guard)? => {}
            other => panic!("expected {}, got {other:?}", stringify!($error)),
        }
    };
}
pub(crate) use assert_fails;
