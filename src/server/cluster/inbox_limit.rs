//! Bounds the controller's inbox, which nothing empties while the catalog's disk hangs.

use std::{cell::Cell, convert::Infallible, io, time::Duration};

use tokio::{sync::Notify, time::sleep};

/// Heartbeats and lease polls take many minutes to fill this.
const INPUTS_MAX: usize = 20_000;
const POLL_PERIOD: Duration = Duration::from_millis(100);

/// Each link has one. Closing the link at once would also cut off the shards, which still work.
pub(super) struct InboxLimit<'a, Input> {
    inbox: &'a flume::Sender<Input>,
    has_dropped: Cell<bool>,
    first_drop: Notify,
}

impl<'a, Input> InboxLimit<'a, Input> {
    pub(super) fn new(inbox: &'a flume::Sender<Input>) -> Self {
        Self { inbox, has_dropped: Cell::new(false), first_drop: Notify::new() }
    }

    /// Refuses every packet after the first that it has refused, so that the controller sees no gap.
    pub(super) fn admits_packet(&self) -> bool {
        if !self.has_dropped.get() && self.inbox.len() >= INPUTS_MAX {
            self.has_dropped.set(true);
            self.first_drop.notify_one();
        }
        !self.has_dropped.get()
    }

    /// Fails once the controller works again after a drop. A new link makes both nodes send what was lost.
    pub(super) async fn watch(&self) -> io::Result<Infallible> {
        self.first_drop.notified().await;
        while self.inbox.len() >= INPUTS_MAX {
            sleep(POLL_PERIOD).await;
        }
        Err(io::Error::other("packets were dropped while this node's disk hung"))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_link_that_overflowed_the_inbox_ends_once_the_inbox_has_room() {
        let (inbox, inputs) = flume::unbounded();
        let (limit, quiet_link) = (InboxLimit::new(&inbox), InboxLimit::new(&inbox));
        for _ in 0..2 * INPUTS_MAX {
            if limit.admits_packet() {
                inbox.send(()).unwrap();
            }
        }
        let mut end = Box::pin(limit.watch());
        assert!(end.as_mut().now_or_never().is_none());
        assert_eq!(inputs.drain().count(), INPUTS_MAX);

        assert!(!limit.admits_packet());
        assert!(end.await.is_err());
        assert!(quiet_link.admits_packet() && quiet_link.watch().now_or_never().is_none());
    }
}
