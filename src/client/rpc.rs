//! Requests and their replies, over direct reply-to.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::{sync::oneshot, task::JoinHandle};

use super::{Channel, Connection, Consume, Consumer, Error, Event, Listener, Message, Received, Result};

const REPLY_TO: &str = "amq.rabbitmq.reply-to";

/// Sends requests and matches each reply to its request. Any number of calls may be open at once.
///
/// The other side answers with [`Delivery::reply`](super::Delivery::reply).
///
/// ```
/// # use std::time::Duration;
/// # use shardmq::client::{Connection, Error, Message, Queue, RpcClient};
/// # #[tokio::main]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let broker = shardmq::EmbeddedBroker::start()?;
/// # let connection = Connection::open(&broker.url()).await?;
/// let channel = connection.channel().await?;
/// channel.declare_queue(Queue::durable("shout")).await?;
/// let server = channel.consume("shout").await?.spawn(1, |request| async move {
///     request.reply(&request.text().to_uppercase()).await?;
///     request.ack()?;
///     Ok::<_, Error>(())
/// });
///
/// let rpc = RpcClient::new(&connection).await?;
/// let reply = rpc.call(Message::to_queue("shout", "hello"), Duration::from_secs(5)).await?;
/// assert_eq!(reply.text(), "HELLO");
/// # Ok(())
/// # }
/// ```
pub struct RpcClient {
    channel: Channel,
    calls: Arc<Mutex<Calls>>,
    dispatcher: JoinHandle<()>,
}

#[derive(Default)]
struct Calls {
    /// The pending calls, by correlation id.
    open: HashMap<String, oneshot::Sender<Result<Received>>>,
    made: u64,
}

/// Removes its call from the pending ones when dropped, however the call ends.
struct OpenCall<'a> {
    id: String,
    calls: &'a Mutex<Calls>,
}

impl RpcClient {
    /// Opens a channel of its own on `connection`.
    pub async fn new(connection: &Connection) -> Result<Self> {
        let (channel, calls) = (connection.channel().await?, Arc::default());
        channel.enable_confirms().await?;
        let replies = channel.consume(Consume::queue(REPLY_TO).auto_ack()).await?;
        Ok(Self {
            channel,
            dispatcher: tokio::spawn(dispatch(replies, connection.events(), Arc::clone(&calls))),
            calls,
        })
    }

    /// Publishes `request`, and waits up to `limit` for its reply. This sets `reply_to` and `correlation_id`.
    ///
    /// A request that reaches no queue fails at once with [`Error::Unroutable`]. One that times out may still be
    /// served; give it an [`expiration`](Message::expiration) if it should not be.
    pub async fn call(&self, request: Message<'_>, limit: Duration) -> Result<Received> {
        let (sender, reply) = oneshot::channel();
        let call = OpenCall::new(&self.calls, sender);
        let calling = async {
            let confirmation =
                self.channel.publish(request.mandatory().reply_to(REPLY_TO).correlation_id(&call.id)).await?;
            tokio::select! {
                Err(error) = confirmation => Err(error),
                reply = reply => reply.unwrap_or(Err(Error::Closed)),
            }
        };
        tokio::time::timeout(limit, calling).await.unwrap_or(Err(Error::Timeout("the reply")))
    }
}

async fn dispatch(mut replies: Consumer, mut events: Listener<Event>, calls: Arc<Mutex<Calls>>) {
    let fail_all = |error: Error| {
        for (_, call) in lock(&calls).open.drain() {
            let _ = call.send(Err(error.clone()));
        }
    };
    loop {
        tokio::select! {
            biased;
            reply = replies.next() => match reply.unwrap_or(Err(Error::Closed)) {
                Ok(reply) => {
                    // A reply that comes after its time-out finds no call.
                    let call = reply.correlation_id().and_then(|id| lock(&calls).open.remove(&*id));
                    if let Some(call) = call {
                        let _ = call.send(Ok(reply.data.message));
                    }
                }
                Err(error) => return fail_all(error),
            },
            // The reply-to address dies with its socket, even if the client reconnects.
            Some(event) = events.next() => if let Event::Disconnected(error) = event {
                fail_all(error);
            },
        }
    }
}

fn lock(calls: &Mutex<Calls>) -> MutexGuard<'_, Calls> {
    calls.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<'a> OpenCall<'a> {
    fn new(calls: &'a Mutex<Calls>, sender: oneshot::Sender<Result<Received>>) -> Self {
        let mut locked = lock(calls);
        locked.made += 1;
        let id = locked.made.to_string();
        locked.open.insert(id.clone(), sender);
        Self { id, calls }
    }
}

impl Drop for OpenCall<'_> {
    fn drop(&mut self) {
        lock(self.calls).open.remove(&self.id);
    }
}

impl Drop for RpcClient {
    fn drop(&mut self) {
        self.dispatcher.abort();
    }
}

impl fmt::Debug for RpcClient {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("RpcClient").field(&self.channel).finish()
    }
}
