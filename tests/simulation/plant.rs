//! Faults that are planted on purpose, to show that the checks can fail. They act on mail, disk jobs and output.

use shardmq::internals::{
    amqp::{Frame, FrameKind, MethodId, method::BasicAck},
    mail::{Batch, ConfirmTo, Event, Outbox, Outcome, QueueCall, Request, Settlement},
    model::{QueueAddress, QueueKind},
    store::Job,
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Plant {
    EarlyConfirm,
    DroppedRequeue,
    RequeuedAck,
    SwappedPublishes,
    LoosePrefetch,
    LostReceipt,
    LeakedCredit,
    KeptSegment,
    RepeatedConfirm,
    AlteredBody,
    MissingMark,
    NeedlessMark,
    /// The shards of a cluster read a clock that stands still.
    EndlessLease,
}

impl Plant {
    pub fn tamper_with(self, batch: &mut Batch) {
        for request in &mut batch.requests {
            match (self, request) {
                (Self::EarlyConfirm, Request::Receipt { is_stored, .. }) => *is_stored = false,
                (
                    Self::DroppedRequeue,
                    Request::Settle(Settlement {
                        outcome: outcome @ (Outcome::Requeued | Outcome::Nacked | Outcome::Failed),
                        ..
                    }),
                ) => {
                    *outcome = Outcome::Taken;
                }
                (Self::RequeuedAck, Request::Settle(Settlement { outcome: outcome @ Outcome::Acked, .. })) => {
                    *outcome = Outcome::Requeued;
                }
                (Self::LoosePrefetch, Request::Call { call: QueueCall::Consume(_, options), .. }) => {
                    options.prefetch += u16::from(options.prefetch > 0);
                }
                (Self::LeakedCredit, Request::Drained { cost, .. }) => *cost -= 1,
                _ => {}
            }
        }
        match self {
            Self::LostReceipt => batch.events.retain(|(_, event)| !matches!(event, Event::Receipt { barrier: 3 })),
            Self::MissingMark | Self::NeedlessMark => {
                for (_, event) in &mut batch.events {
                    if let Event::Deliver(delivery) = event {
                        delivery.redelivered = self == Self::NeedlessMark;
                    }
                }
            }
            Self::SwappedPublishes => swap_first_publishes(batch),
            _ => {}
        }
    }

    pub fn tamper_with_output(self, output: &mut Vec<u8>) {
        let mut frames = &std::mem::take(output)[..];
        while let Ok(Some(frame)) = Frame::take(&mut frames, usize::MAX) {
            frame.encode(output);
            match (self, frame.kind) {
                (Self::RepeatedConfirm, FrameKind::Method) if MethodId::of(frame.payload) == BasicAck::ID => {
                    frame.encode(output);
                }
                (Self::AlteredBody, FrameKind::Body) => {
                    output.iter_mut().nth_back(1).into_iter().for_each(|it| *it ^= 1)
                }
                _ => {}
            }
        }
    }

    pub fn swallows(self, job: &Job) -> bool {
        self == Self::KeptSegment && matches!(job, Job::Remove(_))
    }
}

fn swap_first_publishes(batch: &mut Batch) {
    let Some(Request::Publish { count: 2.., .. }) = batch.requests.first() else { return };
    let mut messages: Vec<_> = batch.published.take().collect();
    messages.swap(0, 1);
    let mut outbox = Outbox::new(0, 1);
    for message in messages {
        outbox.publish(
            &message.view().parts(),
            &[QueueAddress::new(0, 0, QueueKind::Transient)],
            ConfirmTo::Unconfirmed,
        );
    }
    batch.published = outbox.take_own_mail().expect("it has the messages").published;
}
