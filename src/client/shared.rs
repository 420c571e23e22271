//! The state that a connection's handles share with its background task.

use std::{
    pin::pin,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use tokio::sync::Notify;

use super::{Error, Result, state::State};

pub(super) struct Shared {
    state: Mutex<State>,
    /// Wakes the background task when there is output, or the connection is to close.
    pub(super) wake_driver: Notify,
    /// Wakes the background task when a consumer starts whose deliveries it must extend.
    pub(super) wake_extender: Notify,
    /// Wakes the handles when there is room for output, a confirm has arrived, or the status has changed.
    pub(super) progress: Notify,
    pub(super) timeout: Duration,
}

impl Shared {
    pub(super) fn new(state: State, timeout: Duration) -> Self {
        Self {
            state: Mutex::new(state),
            wake_driver: Notify::new(),
            wake_extender: Notify::new(),
            progress: Notify::new(),
            timeout,
        }
    }

    /// Runs a closure under the lock. It must not drop a handle, because dropping one takes the lock.
    #[inline]
    pub(super) fn with_state<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let was_idle = state.out.is_empty();
        let result = change(&mut state);
        let has_new_output = was_idle && !state.out.is_empty();
        drop(state);
        if has_new_output {
            self.wake_driver.notify_one();
        }
        result
    }

    /// Retries `attempt` until it returns `Some`, or the time-out passes. The time-out error names `what`.
    pub(super) async fn wait_for<T>(
        &self,
        what: &'static str,
        mut attempt: impl FnMut(&mut State) -> Result<Option<T>>,
    ) -> Result<T> {
        let attempts = async {
            loop {
                let progress = pin!(self.progress.notified());
                match self.with_state(&mut attempt)? {
                    Some(result) => return Ok(result),
                    None => progress.await,
                }
            }
        };
        self.with_timeout(what, attempts).await
    }

    pub(super) async fn with_timeout<T>(&self, what: &'static str, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::time::timeout(self.timeout, work).await.unwrap_or(Err(Error::Timeout(what)))
    }
}
