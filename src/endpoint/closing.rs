//! The stages in which an endpoint's consumers end.
//!
//! They are paused first, and cancelled only after their deliveries have gone back. So no consumer that takes over from
//! one of them gets later messages ahead of the requeued ones.

use crate::{
    mail::{Outbox, QueueCall},
    model::{ChannelAddress, ConsumerId, QueueAddress},
};

/// Call [`pause`](Self::pause) and then [`cancel`](Self::cancel), each when the stage before it has finished.
pub(super) struct Closing {
    stage: ClosingStage,
    consumers: Vec<(ConsumerId, QueueAddress)>,
    replies_missing: usize,
    awaits_receipts: bool,
}

#[derive(Clone, Copy)]
pub(super) enum ClosingStage {
    NotBegun,
    Pausing,
    Cancelling,
}

impl Closing {
    pub(super) fn new(awaits_receipts: bool) -> Self {
        Self { stage: ClosingStage::NotBegun, consumers: Vec::new(), replies_missing: 0, awaits_receipts }
    }

    /// Whether the close ends only when every receipt has come.
    pub(super) fn awaits_receipts(&self) -> bool {
        self.awaits_receipts
    }

    /// The present stage, once every queue has replied to it.
    pub(super) fn finished_stage(&self) -> Option<ClosingStage> {
        (self.replies_missing == 0).then_some(self.stage)
    }

    pub(super) fn take_reply(&mut self) {
        self.replies_missing -= 1;
    }

    pub(super) fn pause(
        &mut self,
        consumers: Vec<(ConsumerId, QueueAddress)>,
        from: ChannelAddress,
        outbox: &mut Outbox,
    ) {
        self.consumers = consumers;
        self.stage = ClosingStage::Pausing;
        self.call_each(QueueCall::Pause, from, outbox);
    }

    pub(super) fn cancel(&mut self, from: ChannelAddress, outbox: &mut Outbox) {
        self.stage = ClosingStage::Cancelling;
        self.call_each(QueueCall::Cancel, from, outbox);
    }

    fn call_each(&mut self, call: fn(ConsumerId) -> QueueCall, from: ChannelAddress, outbox: &mut Outbox) {
        for &(consumer, queue) in &self.consumers {
            outbox.call(from, queue, call(consumer));
        }
        self.replies_missing = self.consumers.len();
    }
}
