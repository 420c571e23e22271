//! The meeting point of a connection's handles and its background task.

use std::{
    pin::pin,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use tokio::sync::Notify;

use super::{Error, Result, state::State};

pub(super) struct Shared {
    state: Mutex<State>,
    /// For the background task: there is output, or the connection is to close.
    pub(super) wanted: Notify,
    /// For the handles: there is room for output, a confirm has come, or the status has changed.
    pub(super) progress: Notify,
    pub(super) timeout: Duration,
}

impl Shared {
    pub(super) fn new(state: State, timeout: Duration) -> Self {
        Self { state: Mutex::new(state), wanted: Notify::new(), progress: Notify::new(), timeout }
    }

    /// No handle may be dropped inside `change`, because dropping one takes the lock.
    #[inline]
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let was_idle = state.out.is_empty();
        let result = change(&mut state);
        let has_new_output = was_idle && !state.out.is_empty();
        drop(state);
        if has_new_output {
            self.wanted.notify_one();
        }
        result
    }

    /// Tries until `attempt` gives something, or the time-out has passed. `what` is named in that error.
    pub(super) async fn wait_for<T>(
        &self,
        what: &'static str,
        mut attempt: impl FnMut(&mut State) -> Result<Option<T>>,
    ) -> Result<T> {
        let attempts = async {
            loop {
                let progress = pin!(self.progress.notified());
                match self.change(&mut attempt)? {
                    Some(result) => return Ok(result),
                    None => progress.await,
                }
            }
        };
        self.in_time(what, attempts).await
    }

    pub(super) async fn in_time<T>(&self, what: &'static str, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::time::timeout(self.timeout, work).await.unwrap_or(Err(Error::Timeout(what)))
    }
}
