//! Faults that are planted on purpose, to show that the checks can fail. They act on input, mail, disk jobs and output.

use std::collections::VecDeque;

use shardmq::internals::{
    amqp::{Frame, FrameKind, MethodId, method::BasicAck},
    mail::{Batch, ConfirmTo, Event, Outbox, Outcome, QueueCall, Request, Settlement},
    model::{Flags, Message, MessageParts, QueueAddress, QueueKind},
    store::Job,
};

use crate::topology::DEDUP_WINDOW;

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
    IgnoredDueTime,
    /// A failure counts as a nack, which a queue of the retry type `failed` does not delay.
    SkippedBackOff,
    IgnoredAckTimeout,
    IgnoredExtension,
    IgnoredGroups,
    ShortDedupWindow,
    LongDedupWindow,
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
                (
                    Self::SkippedBackOff,
                    Request::Settle(Settlement { outcome: outcome @ (Outcome::Failed | Outcome::Requeued), .. }),
                ) => {
                    *outcome = Outcome::Nacked;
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
            Self::IgnoredDueTime => drop_delays(batch),
            Self::SwappedPublishes => swap_first_publishes(batch),
            _ => {}
        }
    }

    /// Changes a name or a value in what a client has sent, so that the broker does not do what the model expects.
    pub fn tamper_with_input(self, input: &mut VecDeque<u8>) {
        let window = |time: i32| [&b"x-dedup-windowI"[..], &time.to_be_bytes()].concat();
        let usual_window = || window(DEDUP_WINDOW.as_millis() as i32);
        let (sent, read) = match self {
            Self::IgnoredAckTimeout => (b"x-ack-timeout".into(), b"x-ack-ignored".into()),
            Self::IgnoredExtension => (b"shardmq.extend".into(), b"shardmq.ignore".into()),
            Self::IgnoredGroups => (b"header:order".into(), b"header:other".into()),
            Self::ShortDedupWindow => (usual_window(), window(1)),
            Self::LongDedupWindow => (usual_window(), window(60_000)),
            _ => return,
        };
        let input = input.make_contiguous();
        while let Some(start) = input.windows(sent.len()).position(|bytes| bytes == sent) {
            input[start..][..read.len()].copy_from_slice(&read);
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

fn drop_delays(batch: &mut Batch) {
    for message in std::mem::take(&mut batch.published).read() {
        let parts = message.parts();
        batch.published.push(Message::new(&MessageParts { flags: parts.flags - Flags::ASKS_FOR_DELAY, ..parts }));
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
