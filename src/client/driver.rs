//! A connection's background task: reads, writes, keeps the heartbeat, extends deliveries, and reconnects.

use std::{
    convert::Infallible,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::BytesMut;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    time::{sleep, timeout},
};

use super::{
    ConnectionFactory, Error, Result,
    handshake::{RawConnection, encoded, read_more},
    shared::Shared,
    state::Status,
};
use crate::amqp::{Frame, FrameKind, method::ConnectionCloseOk};

const READ_SIZE: usize = 256 << 10;
const READ_SIZE_MIN: usize = 32 << 10;
const RETRY_DELAY_MIN: Duration = Duration::from_millis(100);
const RETRY_DELAY_MAX: Duration = Duration::from_secs(5);
/// How long to allow for sending `connection.close-ok` after the broker closes the connection.
const CLOSE_OK_TIMEOUT: Duration = Duration::from_secs(1);

/// Dropping it fails every pending call, even if the runtime is what drops the task.
struct Driver(Arc<Shared>);

pub(super) fn spawn(raw: RawConnection, shared: Arc<Shared>, factory: ConnectionFactory) {
    // The driver is created outside the task, because the runtime may drop the task before it first runs.
    tokio::spawn(drive(Driver(shared), raw, factory));
}

async fn drive(driver: Driver, mut raw: RawConnection, factory: ConnectionFactory) {
    loop {
        let Err(error) = driver.serve(raw).await;
        driver.handle_disconnect(error);
        raw = tokio::select! {
            biased;
            () = driver.until(|status| !matches!(status, Status::Reconnecting)) => return,
            raw = driver.reconnect(&factory) => raw,
        };
    }
}

impl Driver {
    async fn serve(&self, RawConnection { stream, input, tuning, can_extend }: RawConnection) -> Result<Infallible> {
        self.0.with_state(|state| state.can_extend = can_extend);
        let interval = if tuning.heartbeat == 0 { Duration::MAX } else { Duration::from_secs(tuning.heartbeat.into()) };
        let (reader, writer) = tokio::io::split(stream);
        let writing = async {
            let Err(error) = self.write(writer, interval).await;
            // The reader gets time to see the broker's close reason, which explains more than a broken pipe.
            sleep(CLOSE_OK_TIMEOUT).await;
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
            ended = self.extend(), if can_extend => ended,
        }
    }

    async fn extend(&self) -> Result<Infallible> {
        loop {
            let interval = self.0.with_state(|state| state.extend_deliveries(Instant::now()));
            let _ = timeout(interval.unwrap_or(Duration::MAX), self.0.wake_extender.notified()).await;
        }
    }

    async fn read(
        &self,
        mut stream: impl AsyncRead + Unpin,
        mut input: BytesMut,
        interval: Duration,
    ) -> Result<Infallible> {
        loop {
            let received = self.0.with_state(|state| state.receive(&mut input));
            self.0.progress.notify_waiters();
            if let Err(error @ Error::ConnectionClosed { .. }) = &received {
                self.handle_disconnect(error.clone());
                self.0.with_state(|state| state.out = encoded(0, &ConnectionCloseOk {}));
                let _ = timeout(CLOSE_OK_TIMEOUT, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
            }
            received?;
            if input.capacity() - input.len() < READ_SIZE_MIN {
                input.reserve(READ_SIZE);
            }
            let silence =
                || Error::lost(io::Error::new(io::ErrorKind::TimedOut, "the broker's heartbeats have stopped"));
            let reading = timeout(interval.saturating_mul(2), read_more(&mut stream, &mut input));
            let size = reading.await.map_err(|_| silence())??;
            if size >= READ_SIZE_MIN {
                // On a single-threaded runtime, this lets consumers run before more input piles up.
                tokio::task::yield_now().await;
            }
        }
    }

    async fn write(&self, mut stream: impl AsyncWrite + Unpin, interval: Duration) -> Result<Infallible> {
        let mut batch = Vec::new();
        loop {
            self.0.with_state(|state| state.take_output(&mut batch));
            if batch.is_empty() {
                let woken = timeout(interval / 2, self.0.wake_driver.notified()).await;
                if woken.is_ok() {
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

    async fn reconnect(&self, factory: &ConnectionFactory) -> RawConnection {
        let mut delay = RETRY_DELAY_MIN;
        loop {
            // The jitter keeps clients that lost the same broker from all reconnecting at once.
            sleep(delay.mul_f64(1.0 - (super::state::random() % 512) as f64 / 1024.0)).await;
            match self.restore(factory).await {
                Ok(raw) => return raw,
                Err(error) => self.0.with_state(|state| state.events.emit(&super::Event::ReconnectFailed(error))),
            }
            delay = (delay * 2).min(RETRY_DELAY_MAX);
        }
    }

    async fn restore(&self, factory: &ConnectionFactory) -> Result<RawConnection> {
        let mut raw = RawConnection::open(factory).await?;
        let topology = self.0.with_state(|state| state.topology.clone()).unwrap_or_default();
        let refusals = self.0.with_timeout("the declarations", topology.restore(&mut raw)).await?;
        self.0.with_state(|state| state.resume(raw.tuning, refusals))?;
        self.0.progress.notify_waiters();
        Ok(raw)
    }

    async fn until(&self, is_reached: impl Fn(&Status) -> bool) {
        loop {
            let progress = self.0.progress.notified();
            if self.0.with_state(|state| is_reached(&state.status)) {
                return;
            }
            progress.await;
        }
    }

    fn handle_disconnect(&self, error: Error) {
        self.0.with_state(|state| state.handle_disconnect(error));
        self.0.progress.notify_waiters();
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.0.with_state(|state| state.end(Error::lost(io::Error::other("the tokio runtime has shut down"))));
        self.0.progress.notify_waiters();
    }
}
