//! Decides whether a channel may take its next publish during an alarm, or while its node has no lease.
//!
//! A publish that must wait stays in the channel's held frames, with all that follows it. It is checked and routed only
//! when it goes on, so by the catalog of that time.

use std::time::Duration;

use bytes::Buf;

use super::{Channel, ConnectionState, Context, Fault, State, publishing::Incoming};
use crate::{
    amqp::{ContentHeader, Frame, FrameKind, MethodId, Properties, ReplyCode, method::BasicPublish},
    catalog::{LEASE_WAIT_MAX, NO_LEASE, WithoutLease},
    model::Timestamp,
    routing::Copies,
};

/// The publishes in the socket have waited as long as those that were read. This is the time to read and refuse them.
const REFUSAL_TIME: Duration = Duration::from_secs(1);

/// How long the publishes that await an answer have waited for a lease.
#[derive(Clone, Copy)]
pub(super) enum LeaseWait {
    None,
    Until(Timestamp),
    RefusingUntil(Timestamp),
}

/// What to do with a channel's first held frame.
pub(super) enum Gate {
    Open,
    Alarm(&'static str),
    AwaitLease,
    /// The routing keys in the content header decide, and that frame has not come yet.
    AwaitHeader,
    Refuse,
}

impl Channel {
    /// Only publishes are held up, so the connection's consumers can go on making room.
    #[inline]
    pub(super) fn is_gated(&self, frame: Frame<'_>, context: &Context) -> bool {
        context.gates_publishes
            && matches!(self.state, State::Open)
            && frame.kind == FrameKind::Method
            && MethodId::of(frame.payload) == BasicPublish::ID
    }

    pub(super) fn gate(&mut self, link: &mut ConnectionState, context: &Context) -> Gate {
        if context.has_lease {
            self.lease_wait = LeaseWait::None;
        }
        let mut rest = &self.held[..];
        let frame = super::first_frame(&mut rest);
        if !self.is_gated(frame, context) {
            return Gate::Open;
        }
        // With a lease, the frames that outlast their client would have been carried out before the alarm.
        if let Some(reason) = context.alarm.filter(|_| !self.outlasts_client) {
            return Gate::Alarm(reason);
        }
        if context.has_lease {
            return Gate::Open;
        }
        // A frame that is out of place or malformed gets its error at once.
        let Some(Ok(publish)) = BasicPublish::decode(frame.payload).filter(|_| self.incoming.is_none()) else {
            return Gate::Open;
        };
        if rest.is_empty() {
            return if self.abandoned { Gate::Open } else { Gate::AwaitHeader };
        }
        let Ok(vhost) = context.catalog.vhost(&link.vhost) else { return Gate::Open };
        let copies = copies_in(super::first_frame(&mut rest));
        let awaits_answer = self.receipts.confirms() || self.transaction.is_some();
        match vhost.without_lease(publish.exchange, publish.routing_key, &copies.keys) {
            WithoutLease::Send => Gate::Open,
            WithoutLease::SendUnconfirmed if awaits_answer => Gate::Refuse,
            WithoutLease::SendUnconfirmed => Gate::Open,
            // A client that has gone would never learn of a refusal.
            WithoutLease::Hold if awaits_answer && !self.abandoned => self.wait_or_refuse(link, context.now),
            WithoutLease::Hold => Gate::AwaitLease,
        }
    }

    /// The wait for a lease has no end, so the channel gives up all that other clients may need, and keeps only its frames.
    #[cold]
    pub(super) fn outlast_client(&mut self, link: &ConnectionState) {
        self.outlasts_client = true;
        if self.transaction.is_some() {
            // Its publishes must not take effect without its acknowledgements.
            self.fail_transaction(link);
        } else if !self.subscriptions.is_empty() || self.ledger.runs() > 0 {
            self.stop_consuming();
        }
    }

    fn wait_or_refuse(&mut self, link: &mut ConnectionState, now: Timestamp) -> Gate {
        self.lease_wait = match self.lease_wait {
            LeaseWait::Until(end) if end <= now => LeaseWait::RefusingUntil(now + REFUSAL_TIME),
            LeaseWait::Until(end) | LeaseWait::RefusingUntil(end) if now < end => self.lease_wait,
            _ => LeaseWait::Until(now + LEASE_WAIT_MAX),
        };
        let LeaseWait::Until(end) = self.lease_wait else { return Gate::Refuse };
        link.refusal_at = Some(link.refusal_at.map_or(end, |earlier| earlier.min(end)));
        Gate::AwaitLease
    }

    pub(super) fn refuse_held_publish(&mut self, link: &mut ConnectionState, context: &Context) {
        let mut rest = &self.held[..];
        super::first_frame(&mut rest);
        let size = self.held.len() - rest.len();
        self.held.advance(size);
        link.held_size -= size;
        if self.transaction.is_some() {
            self.fail_transaction(link);
        } else {
            self.incoming = Some(Box::new(Incoming::refused(context.now)));
        }
    }

    /// A transaction has no nack, so it fails with its channel.
    fn fail_transaction(&mut self, link: &ConnectionState) {
        let exception = ReplyCode::PreconditionFailed.because(format_args!("transaction rolled back: {NO_LEASE}"));
        self.close_if_open(Fault { exception, method: BasicPublish::ID }, link);
    }

    pub(in crate::protocol::amqp091) fn awaits_lease(&self) -> bool {
        self.awaits_lease
    }
}

/// A bad header gives none, and fails when its message is published.
fn copies_in(frame: Frame<'_>) -> Copies<'_> {
    let header = ContentHeader::decode(frame.payload).ok().filter(|_| frame.kind == FrameKind::Header);
    let headers = header.and_then(|header| Properties::decode(header.properties).ok()?.headers);
    let mut copies = Copies::default();
    match copies.add_from(headers.unwrap_or_default()) {
        Ok(()) => copies,
        Err(_) => Copies::default(),
    }
}
