//! Notices that a program may listen to.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures_core::Stream;
use tokio::sync::mpsc;

/// A stream of notices, from when it was made until their source closes. Unread ones pile up in memory.
#[derive(Debug)]
pub struct Listener<Notice>(mpsc::UnboundedReceiver<Notice>);

pub(super) struct Listeners<Notice>(Vec<mpsc::UnboundedSender<Notice>>);

impl<Notice> Listener<Notice> {
    /// Waits for the next notice.
    pub async fn next(&mut self) -> Option<Notice> {
        self.0.recv().await
    }

    /// The next notice, if it is already here.
    pub fn try_next(&mut self) -> Option<Notice> {
        self.0.try_recv().ok()
    }
}

impl<Notice> Stream for Listener<Notice> {
    type Item = Notice;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Notice>> {
        self.0.poll_recv(context)
    }
}

impl<Notice> Default for Listeners<Notice> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<Notice: Clone> Listeners<Notice> {
    /// If the source has already closed, the new listener ends at once.
    pub(super) fn add(&mut self, is_open: bool) -> Listener<Notice> {
        let (sender, receiver) = mpsc::unbounded_channel();
        if is_open {
            self.0.push(sender);
        }
        Listener(receiver)
    }

    pub(super) fn emit(&mut self, notice: &Notice) {
        self.0.retain(|listener| listener.send(notice.clone()).is_ok());
    }
}
