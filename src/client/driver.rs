//! A connection's background task: reads, writes, keeps the heartbeat, and reconnects.

use std::{convert::Infallible, io, mem, sync::Arc, time::Duration};

use bytes::BytesMut;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    time::{sleep, timeout},
};

use super::{
    ConnectionFactory, Error, Result,
    handshake::{Wire, encoded, read_more},
    shared::Shared,
    state::Status,
};
use crate::amqp::{Frame, FrameKind, method::ConnectionCloseOk};

const READ_SIZE: usize = 256 << 10;
const READ_SIZE_MIN: usize = 32 << 10;
const RETRY_DELAY_MIN: Duration = Duration::from_millis(100);
const RETRY_DELAY_MAX: Duration = Duration::from_secs(5);
/// How long the answer to the broker's close may take to get out.
const FAREWELL_LIMIT: Duration = Duration::from_secs(1);

/// Fails whatever still waits, also if the runtime drops the task.
struct Driver(Arc<Shared>);

pub(super) fn spawn(wire: Wire, shared: Arc<Shared>, factory: ConnectionFactory) {
    // The driver is made out here, because the runtime may drop the task before it has ever run.
    tokio::spawn(drive(Driver(shared), wire, factory));
}

async fn drive(driver: Driver, mut wire: Wire, factory: ConnectionFactory) {
    loop {
        let Err(error) = driver.serve(wire).await;
        driver.lose(error);
        wire = tokio::select! {
            biased;
            () = driver.until(|status| !matches!(status, Status::Reconnecting)) => return,
            wire = driver.reconnect(&factory) => wire,
        };
    }
}

impl Driver {
    async fn serve(&self, Wire { stream, input, tuning }: Wire) -> Result<Infallible> {
        let interval = if tuning.heartbeat == 0 { Duration::MAX } else { Duration::from_secs(tuning.heartbeat.into()) };
        let (reader, writer) = tokio::io::split(stream);
        let writing = async {
            let Err(error) = self.write(writer, interval).await;
            // What the broker said before it stopped listening explains more than a broken pipe.
            sleep(FAREWELL_LIMIT).await;
            Err(error)
        };
        let closing = async {
            self.until(|status| matches!(status, Status::Closing)).await;
            sleep(self.0.timeout).await;
            Err(Error::Timeout("the connection to close"))
        };
        tokio::select! {
            ended = self.read(reader, input, interval) => ended,
            ended = writing => ended,
            ended = closing => ended,
        }
    }

    async fn read(
        &self,
        mut stream: impl AsyncRead + Unpin,
        mut input: BytesMut,
        interval: Duration,
    ) -> Result<Infallible> {
        loop {
            let received = self.0.change(|state| state.receive(&mut input));
            self.0.progress.notify_waiters();
            if let Err(error @ Error::ConnectionClosed { .. }) = &received {
                self.lose(error.clone());
                self.0.change(|state| state.out = encoded(0, &ConnectionCloseOk {}));
                let _ = timeout(FAREWELL_LIMIT, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
            }
            received?;
            if input.capacity() - input.len() < READ_SIZE_MIN {
                input.reserve(READ_SIZE);
            }
            let silence =
                || Error::lost(io::Error::new(io::ErrorKind::TimedOut, "the broker's heartbeats have stopped"));
            let reading = timeout(interval.saturating_mul(2), read_more(&mut stream, &mut input));
            if reading.await.map_err(|_| silence())?? >= READ_SIZE_MIN {
                // On a runtime with one thread, consumers get their turn before more piles up.
                tokio::task::yield_now().await;
            }
        }
    }

    async fn write(&self, mut stream: impl AsyncWrite + Unpin, interval: Duration) -> Result<Infallible> {
        let mut batch = Vec::new();
        loop {
            self.0.change(|state| mem::swap(&mut state.out, &mut batch));
            if batch.is_empty() {
                if timeout(interval / 2, self.0.wanted.notified()).await.is_ok() {
                    continue;
                }
                Frame { kind: FrameKind::Heartbeat, channel: 0, payload: &[] }.encode(&mut batch);
            }
            self.0.progress.notify_waiters();
            stream.write_all(&batch).await.map_err(Error::lost)?;
            stream.flush().await.map_err(Error::lost)?;
            batch.clear();
            batch.shrink_to(4 * READ_SIZE);
        }
    }

    async fn reconnect(&self, factory: &ConnectionFactory) -> Wire {
        let mut delay = RETRY_DELAY_MIN;
        loop {
            // Clients that lost the same broker should not all come back at once.
            sleep(delay.mul_f64(1.0 - (super::state::random() % 512) as f64 / 1024.0)).await;
            match self.restore(factory).await {
                Ok(wire) => return wire,
                Err(error) => self.0.change(|state| state.events.tell(&super::Event::ReconnectFailed(error))),
            }
            delay = (delay * 2).min(RETRY_DELAY_MAX);
        }
    }

    async fn restore(&self, factory: &ConnectionFactory) -> Result<Wire> {
        let mut wire = Wire::open(factory).await?;
        let topology = self.0.change(|state| state.topology.clone()).unwrap_or_default();
        let refusals = self.0.in_time("the declarations", topology.restore(&mut wire)).await?;
        self.0.change(|state| state.resume(wire.tuning, refusals))?;
        self.0.progress.notify_waiters();
        Ok(wire)
    }

    async fn until(&self, is_reached: impl Fn(&Status) -> bool) {
        loop {
            let progress = self.0.progress.notified();
            if self.0.change(|state| is_reached(&state.status)) {
                return;
            }
            progress.await;
        }
    }

    fn lose(&self, error: Error) {
        self.0.change(|state| state.lose(error));
        self.0.progress.notify_waiters();
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.0.change(|state| state.end(Error::lost(io::Error::other("the tokio runtime has shut down"))));
        self.0.progress.notify_waiters();
    }
}
