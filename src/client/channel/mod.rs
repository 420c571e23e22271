//! The handle to a channel, and how its calls get their answers.

mod declaring;
mod publishing;
mod receiving;

use std::{fmt, sync::Arc};

pub use self::{declaring::QueueInfo, publishing::Confirmation};
use super::{
    Connection, Error, Result,
    shared::Shared,
    state::{Answer, ChannelState, Pending},
};
use crate::amqp::{MethodId, Outgoing};

/// An independent conversation on a [`Connection`]. Clones share it, and may be used at the same time.
///
/// The broker answers a refused operation by closing the channel; the connection can then open another. A channel
/// also closes when its last clone, consumer and delivery is dropped. Either way, its unacknowledged deliveries go
/// back to their queues.
#[derive(Clone)]
pub struct Channel(Arc<Handle>);

struct Handle {
    connection: Connection,
    number: u16,
}

impl Channel {
    pub(super) async fn open(connection: Connection) -> Result<Self> {
        let adding = connection.shared().wait_for(RECONNECTION, |state| {
            if state.is_connected()? { state.add_channel().map(Some) } else { Ok(None) }
        });
        let (number, answer) = adding.await?;
        // The handle is created before the wait, so that dropping this future closes the channel.
        let channel = Self(Arc::new(Handle { connection, number }));
        channel.answer(answer).await.map(|_| channel)
    }

    /// Closes the channel, once the broker has received everything sent on it. It fails with the broker's reason if the
    /// broker has closed the channel.
    pub async fn close(&self) -> Result<()> {
        let (was_open, answer) = self.shared().with_state(|state| {
            let was_open = state.usable(self.number()).map(|channel| channel.is_some());
            (was_open, state.close_channel(self.number()))
        });
        match (answer, was_open) {
            (Some(answer), _) => self.answer(answer).await.map(drop),
            (None, Err(Error::Closed)) => Ok(()),
            (None, Err(error)) => Err(error),
            (None, Ok(_)) => Err(Error::lost(std::io::ErrorKind::NotConnected)),
        }
    }

    #[inline]
    pub(super) fn shared(&self) -> &Shared {
        self.0.connection.shared()
    }

    #[inline]
    pub(super) fn number(&self) -> u16 {
        self.0.number
    }

    /// Runs `write` once the connection is up.
    async fn send<T>(&self, mut write: impl FnMut(&mut ChannelState, &mut Vec<u8>) -> Result<T>) -> Result<T> {
        let sending = self.shared().wait_for(RECONNECTION, |state| {
            state.usable(self.number())?.map(|(channel, out)| write(channel, out)).transpose()
        });
        sending.await
    }

    /// Sends a request and waits for its reply. `write` appends the request, and returns the id of the reply method.
    async fn call_with(
        &self,
        mut write: impl FnMut(&mut ChannelState, &mut Vec<u8>) -> Result<MethodId>,
    ) -> Result<Answer> {
        let answer = self.send(|channel, out| write(channel, out).map(|answer| channel.expect(answer))).await?;
        self.answer(answer).await
    }

    async fn call(&self, method: impl Outgoing, answer: MethodId) -> Result<Answer> {
        self.call_with(|_, out| Ok(self.write(&method, answer, out))).await
    }

    fn write(&self, method: &impl Outgoing, answer: MethodId, out: &mut Vec<u8>) -> MethodId {
        method.encode(self.number(), out);
        answer
    }

    pub(super) async fn answer(
        &self,
        answer: impl Future<Output = <Pending<Answer> as Future>::Output>,
    ) -> Result<Answer> {
        self.shared().with_timeout("the broker's answer", async { answer.await.unwrap_or(Err(Error::Closed)) }).await
    }
}

const RECONNECTION: &str = "the connection to come back";

impl Drop for Handle {
    fn drop(&mut self) {
        self.connection.shared().with_state(|state| state.drop_channel(self.number));
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Channel").field(&self.number()).finish()
    }
}
