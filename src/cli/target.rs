//! What the commands that are a broker's clients share.

use anyhow::Context;
use clap::Args;
use tokio::runtime::{Builder, Runtime};

use crate::client::ConnectionFactory;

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
}

/// Runs its tasks on the calling thread, so whatever blocks that thread also stops the heartbeats.
pub(super) fn runtime() -> anyhow::Result<Runtime> {
    Builder::new_current_thread().enable_all().build().context("cannot start the async runtime")
}
