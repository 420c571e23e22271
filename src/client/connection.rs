//! The handle to a connection.

use std::{fmt, sync::Arc};

use super::{
    Channel, ConnectionFactory, Error, Listener, Result, driver,
    handshake::Wire,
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
    /// The broker takes no publishes for now, for this reason.
    Blocked(String),
    /// The broker takes publishes again.
    Unblocked,
    /// The connection has broken.
    Disconnected(Error),
    /// An attempt to reconnect has failed. Another follows.
    ReconnectFailed(Error),
    /// The broker refused to declare something again. The rest is restored all the same.
    NotRestored(Error),
    /// The connection works again.
    Reconnected,
}

impl Connection {
    /// Connects to the broker at `url`, which is read by [`ConnectionFactory::from_url`].
    pub async fn open(url: &str) -> Result<Self> {
        ConnectionFactory::from_url(url)?.connect().await
    }

    pub(super) fn start(wire: Wire, factory: ConnectionFactory) -> Self {
        let shared = Arc::new(Shared::new(State::new(wire.tuning, factory.reconnects), factory.timeout));
        driver::spawn(wire, shared.clone(), factory);
        Self(Arc::new(Handle(shared)))
    }

    /// Opens a channel.
    pub async fn channel(&self) -> Result<Channel> {
        Channel::open(self.clone()).await
    }

    /// Listens for blocked notices, breaks and reconnections.
    pub fn events(&self) -> Listener<Event> {
        self.shared().change(|state| state.events.add(!matches!(state.status, Status::Closed(_))))
    }

    /// Sends all that is unsent, and closes the connection with its channels. It fails if the connection had
    /// broken, because then not all may have arrived.
    pub async fn close(&self) -> Result<()> {
        let was_broken = self.shared().change(|state| matches!(state.status, Status::Reconnecting));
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
        self.0.change(State::close);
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
