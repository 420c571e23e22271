//! An AMQP 0-9-1 client, for shardmq and for RabbitMQ.
//!
//! It runs on tokio; [`blocking`] has the same for plain programs. With `default-features = false` the crate is
//! only this client, and builds on any operating system.
//!
//! ```
//! use shardmq::client::{Connection, Message, Queue};
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let broker = shardmq::EmbeddedBroker::start()?;
//! # let url = &broker.url();
//! let channel = Connection::open(url).await?.channel().await?;
//! channel.declare_queue(Queue::durable("jobs")).await?;
//! channel.publish_confirmed(Message::to_queue("jobs", "resize cat.png").persistent()).await?;
//!
//! channel.set_prefetch(10).await?;
//! let mut jobs = channel.consume("jobs").await?;
//! while let Some(job) = jobs.next().await.transpose()? {
//!     println!("{}", job.text());
//!     job.ack()?;
//! #   break;
//! }
//! channel.close().await?;
//! # Ok(())
//! # }
//! ```
//!
//! A [`Connection`] has one background task that reads and writes its socket. Every call that waits for the
//! broker has a [time-out](ConnectionFactory::timeout), may be cancelled by dropping its future, and fails at once
//! with the broker's code and text if its channel or connection closes.

#![warn(missing_docs)]

pub mod blocking;
mod channel;
mod connection;
mod consumer;
mod declarations;
mod delay;
mod delivery;
mod driver;
mod error;
mod factory;
mod handshake;
mod listener;
mod message;
mod millis;
mod retry;
mod rpc;
mod shared;
mod state;
mod table;
mod tls;
pub(crate) mod tls_files;
mod topology;

pub use self::{
    channel::{Channel, Confirmation, QueueInfo},
    connection::{Connection, Event},
    consumer::{Consumer, Worker},
    declarations::{Binding, Consume, Exchange, Queue},
    delivery::{Delivery, Received},
    error::{Error, Result},
    factory::ConnectionFactory,
    listener::Listener,
    message::Message,
    retry::Retry,
    rpc::RpcClient,
    table::{Table, Value},
    tls::Tls,
};
#[cfg(feature = "server")]
pub(crate) use {millis::check_delay, tls::crypto_provider};
