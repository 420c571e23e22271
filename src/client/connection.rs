//! The handle to a connection.

use std::{fmt, sync::Arc};

use super::{
    Channel, ConnectionFactory, Error, Listener, Result, driver,
    handshake::RawConnection,
    shared::Shared,
    state::{State, Status},
};

/// One socket to a broker, which carries any number of independent [`Channel`]s.
///
/// Clones share the socket. It closes in the background when the last clone, channel, consumer and delivery is
/// dropped. A program that is about to end should [`close`](Self::close) it, or it may end before all is sent.
#[derive(Clone)]
pub struct Connection(Arc<Handle>);

struct Handle(Arc<Shared>);

/// Something that has happened to a [`Connection`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Event {
    /// The broker has blocked publishes, for this reason.
    Blocked(String),
    /// The broker accepts publishes again.
    Unblocked,
    /// The connection has broken.
    Disconnected(Error),
    /// An attempt to reconnect has failed. Another follows.
    ReconnectFailed(Error),
    /// The broker refused a redeclaration after a reconnect. The rest of the topology is still restored.
    NotRestored(Error),
    /// The connection works again.
    Reconnected,
}

impl Connection {
    /// Connects to the broker at `url`, which is read by [`ConnectionFactory::from_url`].
    pub async fn open(url: &str) -> Result<Self> {
        ConnectionFactory::from_url(url)?.connect().await
    }

    pub(super) fn start(raw: RawConnection, factory: ConnectionFactory) -> Self {
        let shared = Arc::new(Shared::new(State::new(raw.tuning, factory.reconnects), factory.timeout));
        driver::spawn(raw, shared.clone(), factory);
        Self(Arc::new(Handle(shared)))
    }

    /// Opens a channel.
    pub async fn channel(&self) -> Result<Channel> {
        Channel::open(self.clone()).await
    }

    /// Listens for blocked notices, disconnections and reconnections.
    pub fn events(&self) -> Listener<Event> {
        self.shared().with_state(|state| state.events.add(!matches!(state.status, Status::Closed(_))))
    }

    /// Flushes unsent output, and closes the connection and its channels. It fails if the connection had broken,
    /// because some output may then have been lost.
    pub async fn close(&self) -> Result<()> {
        let was_broken = self.shared().with_state(|state| matches!(state.status, Status::Reconnecting));
        self.0.close();
        let ended = self.shared().wait_for("the connection to close", |state| match &state.status {
            Status::Closed(Error::Closed) if was_broken => Err(Error::lost(std::io::ErrorKind::NotConnected)),
            Status::Closed(Error::Closed) => Ok(Some(())),
            Status::Closed(error) => Err(error.clone()),
            _ => Ok(None),
        });
        ended.await
    }

    #[inline]
    pub(super) fn shared(&self) -> &Shared {
        &self.0.0
    }
}

impl Handle {
    fn close(&self) {
        self.0.with_state(State::close);
        self.0.progress.notify_waiters();
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Connection").finish_non_exhaustive()
    }
}
