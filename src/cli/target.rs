//! Code shared by the commands that connect to a broker over AMQP.

use std::time::Duration;

use anyhow::{Context, anyhow};
use clap::Args;
use tokio::runtime::{Builder, Runtime};

use crate::client::{Connection, ConnectionFactory, Error, Queue};

/// A broker that has stopped answering should not hold up the exit.
pub(super) const CLOSING_TIME_MAX: Duration = Duration::from_secs(1);

#[derive(Args)]
pub(super) struct Target {
    /// The broker: amqp://user:password@host:port/vhost, or amqps:// for TLS
    // The variable's value is hidden because it may hold a password.
    #[arg(long, env = "AMQP_URL", hide_env_values = true, default_value = "amqp://localhost")]
    url: String,
}

impl Target {
    pub(super) fn factory(&self) -> anyhow::Result<ConnectionFactory> {
        ConnectionFactory::from_url(&self.url).context("check --url or AMQP_URL")
    }

    /// Connects, runs `work`, and closes the connection whatever the outcome.
    pub(super) async fn with_connection(
        &self,
        work: impl AsyncFnOnce(&Connection) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let connection = self.factory()?.connect().await.map_err(|error| match error {
            Error::ConnectionClosed { .. } => {
                anyhow!("{error}\nhelp: check the user, password and vhost in --url or AMQP_URL")
            }
            _ => error.into(),
        })?;
        let outcome = work(&connection).await;
        let _ = tokio::time::timeout(CLOSING_TIME_MAX, connection.close()).await;
        outcome
    }
}

/// Checks for the queue first, because redeclaring it fails unless all its arguments are repeated.
pub(super) async fn declare_if_missing(connection: &Connection, queue: &str) -> anyhow::Result<()> {
    match connection.channel().await?.inspect_queue(queue).await {
        Err(error) if error.code() == Some(404) => {
            connection.channel().await?.declare_queue(Queue::durable(queue)).await?
        }
        found => found?,
    };
    Ok(())
}

/// Runs its tasks on the calling thread, so whatever blocks that thread also stops the heartbeats.
pub(super) fn runtime() -> anyhow::Result<Runtime> {
    Builder::new_current_thread().enable_all().build().context("cannot start the async runtime")
}
